"""Decoded videos on disk, one file each, read through memory maps."""

import hashlib
import os
import struct
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.video import videos
from samplewise.home import cache_folder

# The source's size and its two times of change, then the number of frames, which follow as raw bytes.
_HEADER = struct.Struct("<4q")
_VERSION = 3  # raise it when decoding gives other pixels


def default_folder() -> Path:
    return cache_folder("clips")


class ClipCache:
    """An entry appears whole or not at all, so runs may share a folder, and it may be deleted at any time."""

    def __init__(self, folder: Path, decoding: videos.Decoding) -> None:
        self.folder, self.decoding = folder, decoding

    def frames(self, source: Path) -> np.ndarray:
        """Map the video as uint8 [time, channels, height, width]. Decode it first if it is new or has changed."""
        try:
            status = source.stat()
        except OSError as error:
            raise videos.Undecodable(f"{source} cannot be read ({error.strerror})") from error
        # A copy can keep the modification time, but not the time of the status change.
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = ascii((_VERSION, str(source.resolve()), *map(float, self.decoding)))
        entry = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.frames"
        with suppress(OSError, struct.error):
            return self._mapped(entry, stamp)
        try:
            self._write(source, entry, stamp)
            return self._mapped(entry, stamp)
        except OSError as error:
            raise UserError(
                f"{self.folder} cannot hold the decoded videos ({error.strerror}); choose another folder with --cache"
            ) from error

    def _mapped(self, entry: Path, stamp: tuple[int, int, int]) -> np.ndarray:
        channels, height, width, _ = self.decoding
        with entry.open("rb") as file:
            *written_for, count = _HEADER.unpack(file.read(_HEADER.size))
            is_whole = os.fstat(file.fileno()).st_size == _HEADER.size + count * channels * height * width
            if tuple(written_for) != stamp or not is_whole or count < 1:
                raise OSError(0, f"{entry.name} is out of date")
            return np.memmap(file, np.uint8, "r", _HEADER.size, (count, channels, height, width))

    def _write(self, source: Path, entry: Path, stamp: tuple[int, int, int]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            # The frames are as readable as their video, and no more.
            unfinished.touch(source.stat().st_mode & 0o044 | 0o600)
            with unfinished.open("wb") as file:
                file.seek(_HEADER.size)
                count = 0
                for frame in videos.read_frames(source, self.decoding):
                    file.write(frame.tobytes())
                    count += 1
                file.seek(0)
                file.write(_HEADER.pack(*stamp, count))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(entry)
        finally:
            unfinished.unlink(missing_ok=True)
