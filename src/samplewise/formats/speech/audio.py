"""Audio files, through libsndfile: WAV, FLAC, Ogg, MP3, NIST SPHERE and more."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samplewise import digests
from samplewise.errors import UserError, require
from samplewise.formats.kinds import misnamed
from samplewise.formats.limits import check_unpacked
from samplewise.formats.summary import listed

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".aif", ".aiff", ".au", ".caf")
LOWEST_RATE, HIGHEST_RATE = 4000, 768_000
# Kaldi's extract-segments lets a segment end this many seconds after its recording.
_OVERSHOOT = 0.5
# libsndfile reads what is left of a truncated file, and says so only in its log.
_CUT_SHORT = re.compile(r"^ *(?:data|SSND) : (?P<claimed>\d+) \(should be (?P<held>\d+)\)|lacks an end-of-stream", re.M)
# A program that writes to a pipe cannot know the length, and claims this many bytes or more.
_UNKNOWN_LENGTH = 0x7FFF0000


class Audio(NamedTuple):
    """A stretch of a file, counted in its own samples. Only `read` decodes it."""

    path: Path
    rate: int
    start: int
    stop: int
    channels: int = 1
    channel: int | None = None
    """The one to read. By default, their mean."""

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / self.rate

    def length(self, rate: int) -> int:
        """Return the number of samples that `read` gives."""
        return (self.stop - self.start) * rate // self.rate

    def between(self, start: float, end: float | None, place: str) -> "Audio":
        """Return the part from `start` to `end`, in seconds."""
        end = self.seconds if end is None else end
        if not 0 <= start < min(end, self.seconds) or not end <= self.seconds + _OVERSHOOT:
            raise UserError(
                f"{place}: {start:g} to {end:g} s is not within {self.path}, which lasts {self.seconds:g} s; "
                "correct the times"
            )
        first, last = (self.start + math.floor(time * self.rate + 0.5) for time in (start, end))
        return self._replace(start=first, stop=min(last, self.stop))

    def check_size(self, rate: int) -> None:
        check_unpacked(self.path, 4 * max((self.stop - self.start) * self.channels, self.length(rate)))

    def read(self, rate: int) -> np.ndarray:
        """Return one channel at `rate`, as float32 with a full scale of 1."""
        self.check_size(rate)
        with _opened(self.path) as file:
            file.seek(self.start)
            values = file.read(self.stop - self.start, dtype="float32", always_2d=True)
        if len(values) < self.stop - self.start:
            raise _truncated(self.path)
        if not np.isfinite(values).all():
            raise UserError(f"{self.path} holds NaN or infinity; write it again")
        samples = values.mean(1) if self.channel is None else values[:, self.channel]
        return samples if rate == self.rate else _fitted(resample(samples, self.rate, rate), self.length(rate))


def open_audio(path: Path) -> Audio:
    """Read the header and the last sample, which shows a truncated file before any training is lost to it."""
    with _opened(path) as file:
        audio = Audio(path, file.samplerate, 0, file.frames, file.channels)
        if not LOWEST_RATE <= audio.rate <= HIGHEST_RATE:
            raise UserError(f"{path}: its header claims a sample rate of {audio.rate:,} Hz; write it again")
        if not audio.stop:
            raise UserError(f"{path} holds no samples; record it again")
        cut = _CUT_SHORT.search(file.extra_info)
        if cut and (cut["claimed"] is None or int(cut["held"]) < int(cut["claimed"]) < _UNKNOWN_LENGTH):
            raise _truncated(path)
        if file.format == "NIST" and _sphere_count(path) > audio.stop:
            raise _truncated(path)
        file.seek(audio.stop - 1)
        if not len(file.read(1)):
            raise _truncated(path)
    return audio


def audio_keys(stretches: Iterable[Audio]) -> np.ndarray:
    """Hash each stretch by its file's bytes and its place in them, since decoders differ in the last bit."""
    file_key = cache(digests.key)
    return digests.keys(f"{file_key(each.path)} {each.start} {each.stop} {each.channel or 0}" for each in stretches)


def resample(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    resampled: np.ndarray = require("soxr", extra="speech").resample(samples, rate, new_rate)
    return resampled


def describe_audio(stretches: Sequence[Audio], rate: int) -> str:
    """Say what the files' rates and channels are, and what becomes of them."""
    rates = Counter(each.rate for each in stretches)
    others = listed(f"{count:,} from {own:,} Hz" for own, count in rates.most_common() if own != rate)
    mixed = sum(each.channels > 1 and each.channel is None for each in stretches)
    return f"{rate:,} Hz" + f"; resampled: {others}" * bool(others) + f"; {mixed:,} mixed to one channel" * bool(mixed)


def _fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(0, length - len(samples))))


def _sphere_count(path: Path) -> int:
    """libsndfile goes by the size of a SPHERE file, and passes over the count in its header."""
    with path.open("rb") as file:
        count = re.search(rb"sample_count -i (\d{1,18})", file.read(1024))
    return int(count[1]) if count else 0


def _truncated(path: Path) -> UserError:
    return UserError(f"{path} ends before its header says that it does; copy or download it again")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = require("soundfile", extra="speech")
    try:
        # By descriptor, so that the contents decide the format, and the name never does.
        with path.open("rb", buffering=0) as raw, soundfile.SoundFile(os.dup(raw.fileno())) as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} cannot be opened ({error.strerror}); check the path") from error
    except soundfile.LibsndfileError as error:
        cure = "convert it to WAV or FLAC, as with ffmpeg, or copy it again"
        raise misnamed(path, "an audio file", cure) or UserError(
            f"{path} is damaged, or not audio that libsndfile reads ({error.error_string.rstrip('.')}); {cure}"
        ) from error
