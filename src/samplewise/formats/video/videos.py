"""Decoding videos with PyAV, timed and turned as FFmpeg plays them. Only the one local file is ever opened."""

import math
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samplewise.errors import UserError, require
from samplewise.formats import limits
from samplewise.formats.kinds import kind_of

SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".flv", ".wmv", ".ogv", ".y4m", ".gif"),
}
# FFmpeg goes by a file's contents, not its name, and would follow a playlist called "a.mp4" to other files or hosts.
_SELF_CONTAINED = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegvideo,mpegts,flv,asf,ogg,yuv4mpegpipe,gif",
    "protocol_whitelist": "none",
}
# These state their duration. Of others, FFmpeg may only estimate it.
_TIMED = ("mov", "matroska")
# In a stream that may be joined from recordings, FFmpeg takes a longer step for a new start of the clock.
_JUMP_SECONDS = 10
_USUAL_RATE = 25


class Undecodable(UserError):
    """A file that is no whole video."""


class Decoding(NamedTuple):
    """What every video is brought to."""

    channels: int
    """1 for grey, 3 for RGB."""
    height: int
    width: int
    rate: float
    """Frames per second."""


class _Orientation(NamedTuple):
    """What brings the stored picture upright: a transposition, and then a step of 1 or -1 along each axis."""

    rotation: int
    is_transposed: bool = False
    down: int = 1
    across: int = 1


def read_frames(path: Path, decoding: Decoding) -> Iterator[np.ndarray]:
    """Yield upright uint8 frames of shape [channels, height, width], one at a time, at the rate asked for."""
    av = require("av", extra="video")
    if not path.is_file():
        raise Undecodable(f"{path} is not a regular file")
    size = 0
    try:
        # Given a name, FFmpeg would read one such as "http:a.mp4" as an address.
        with path.open("rb") as file, av.open(file, container_options=_SELF_CONTAINED, **_lenient(av)) as video:
            scaler, orientation = av.video.reformatter.VideoReformatter(), None
            for frame, copies in _at_rate(_timed_frames(path, video, av), decoding.rate):
                # A false time stamp must not fill the disk with copies.
                size += copies * decoding.channels * decoding.height * decoding.width
                limits.check_unpacked(path, size)
                if orientation is None or orientation.rotation != frame.rotation:
                    orientation = _orientation(frame)
                yield from repeat(_pixels(frame, orientation, scaler, decoding), copies)
    except UserError as error:
        raise Undecodable(str(error)) from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Undecodable(f"{path} cannot be decoded ({_reason(error, path)}); replace or remove it") from error


def _lenient(av: Any) -> dict[str, str]:
    """PyAV before 19 refuses a title that is no UTF-8 unless told not to. Later ones accept it, and lack the option."""
    return {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


def _reason(error: Exception, path: Path) -> str:
    if not path.stat().st_size:
        return "it is empty"
    if (kind := kind_of(path)) and not kind.startswith("a video") and "GIF" not in kind:
        return f"it is {kind}"
    reason = str(getattr(error, "strerror", None) or error)
    return "its format is unknown, or is a playlist" if reason == "Invalid argument" else reason


def _timed_frames(path: Path, video: Any, av: Any) -> Iterator[tuple[float, Any]]:
    """Yield each frame with the seconds for which it is shown."""
    stream = _main_stream(video, av)
    limits.check_pixels(path, _area(stream))
    # PyAV has FFmpeg invent the time stamps that AVI lacks, and gets them wrong where frames are reordered.
    video.flags &= ~av.container.Flags.gen_pts.value
    may_jump = bool(video.format.flags & av.format.Flags.ts_discont.value)
    usual = 1 / float(stream.guessed_rate or stream.average_rate or _USUAL_RATE)
    previous, previous_time, step, shown, end = None, None, 0.0, 0.0, 0.0

    def own_duration(frame: Any) -> float:
        """Containers that store no durations give one tick, or none. FFmpeg then repeats the last step."""
        return float(frame.duration * stream.time_base) if frame.duration > 1 else step or usual

    for packet in video.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        for frame in packet.decode():
            # The packet at a join counts as corrupt, though its frame is whole.
            if frame.is_corrupt or (packet.is_corrupt and not may_jump):
                raise ValueError(f"it is damaged near {frame.time or 0:.1f} s")
            stamp = frame.best_effort_timestamp
            time = None if stamp is None else float(stamp * stream.time_base)
            if previous is not None:
                gap = 0.0 if time is None or previous_time is None else time - previous_time
                is_jump = gap <= 0 or (may_jump and gap > _JUMP_SECONDS)
                step = own_duration(previous) if is_jump else gap
                shown += step
                yield step, previous
            previous, previous_time = frame, time
    if previous is None:
        raise ValueError("it has no frames")
    claimed = (video.duration or 0) / av.time_base
    if video.format.name.startswith(_TIMED) and end + 2 * usual < 0.9 * claimed:
        raise ValueError(f"it is cut off after {end:.1f} of {claimed:.1f} s")
    last = own_duration(previous)
    if previous.duration <= 1 and stream.duration:  # the container's length is better than that guess
        last = min(last, max(float(stream.duration * stream.time_base) - shown, min(usual, float(stream.time_base))))
    yield last, previous


def _main_stream(video: Any, av: Any) -> Any:
    """FFmpeg's choice: the default stream, or else the largest. Cover art is none."""
    marks = av.stream.Disposition
    streams = [each for each in video.streams.video if each.codec_context and not each.disposition & marks.attached_pic]
    if not streams:
        raise ValueError("it has no video stream")
    return max(streams, key=lambda each: (bool(each.disposition & marks.default), _area(each)))


def _area(stream: Any) -> int:
    return int(stream.codec_context.width * stream.codec_context.height)


def _at_rate(timed: Iterator[tuple[float, Any]], rate: float) -> Iterator[tuple[Any, int]]:
    """Yield each frame that is on screen at a tick, with its number of ticks.

    >>> list(_at_rate(iter([(0.1, "a"), (0.1, "b"), (0.4, "c")]), 5))
    [('a', 1), ('c', 2)]
    """
    ticks, end = 0, 0.0
    for seconds, frame in timed:
        end += seconds
        # Matroska rounds times to milliseconds, which must not decide between two frames.
        reached = max(1, math.ceil((end - 1e-3) * rate))
        if reached > ticks:
            yield frame, reached - ticks
            ticks = reached


def _orientation(frame: Any) -> _Orientation:
    """Phones store the picture as the sensor lay, with a matrix that turns it, and mirrors a selfie."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return _Orientation(frame.rotation)
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(stored), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    down, across = (b, c) if is_transposed else (d, a)
    return _Orientation(frame.rotation, is_transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)


def _pixels(frame: Any, orientation: _Orientation, scaler: Any, decoding: Decoding) -> np.ndarray:
    height, width = (
        (decoding.width, decoding.height) if orientation.is_transposed else (decoding.height, decoding.width)
    )
    method = require("av.video.reformatter", extra="video").Interpolation
    scaled = scaler.reformat(
        frame,
        width,
        height,
        "gray" if decoding.channels == 1 else "rgb24",
        # The fast rounding draws stripes over dark pictures, and differs between processors.
        interpolation=method.AREA | method.ACCURATE_RND | method.BITEXACT,
        dst_color_range="JPEG",
        threads=1,
    )
    pixels: np.ndarray = np.atleast_3d(scaled.to_ndarray())
    pixels = pixels.transpose(2, 1, 0) if orientation.is_transposed else pixels.transpose(2, 0, 1)
    return pixels[:, :: orientation.down, :: orientation.across]
