"""Cutting clips from cached videos."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.video.clip_cache import ClipCache, default_folder
from samplewise.formats.video.video_lists import Video
from samplewise.formats.video.videos import Decoding
from samplewise.recipes.video.model import colour_channels
from samplewise.recipes.video.settings import Settings

_OPEN_VIDEOS = 200  # each map holds a file open


class Clips:
    """An example is (uint8 clips [clips, channels, time, height, width], class number, weight in the loss).

    In training it has one random clip of the video, and otherwise several evenly spaced ones.
    """

    def __init__(self, run: sw.Run[Settings], videos: Sequence[Video], *, training: bool = False) -> None:
        self.settings, self.videos = run.settings, videos
        self.frames = lru_cache(_OPEN_VIDEOS if training else 0)(open_cache(run.settings).frames)
        self.cut = random_clip if training else spaced_clips
        numbers = {name: number for number, name in enumerate(run.facts["classes"])}
        self.targets = [numbers[video.label] for video in videos]
        # Holding out whole groups leaves the classes uneven.
        balances = training and not run.settings.preset
        self.weights = {
            target: len(videos) / len(numbers) / count if balances else 1.0
            for target, count in Counter(self.targets).items()
        }

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> tuple[Tensor, int, np.float32]:
        frames, target = self.frames(self.videos[index].path), self.targets[index]
        return self.cut(frames, self.settings), target, np.float32(self.weights[target])


def random_clip(frames: np.ndarray, settings: Settings) -> Tensor:
    clip = _clip(frames, [np.random.randint(room + 1) for room in _room(frames, settings)], settings)
    return (clip.flip(-1) if settings.flip and np.random.randint(2) else clip)[None]


def spaced_clips(frames: np.ndarray, settings: Settings) -> Tensor:
    """Central crops, from the start of the video to its end. A single one comes from the middle."""
    last, rows, columns = _room(frames, settings)
    starts = np.linspace(0, last, settings.clips) if settings.clips > 1 else [last / 2]
    return torch.stack([_clip(frames, [round(start), rows // 2, columns // 2], settings) for start in starts])


def _room(frames: np.ndarray, settings: Settings) -> list[int]:
    length, _, height, width = frames.shape
    return [max(0, whole - part) for whole, part in zip((length, height, width), settings.clip_shape, strict=True)]


def _clip(frames: np.ndarray, corner: list[int], settings: Settings) -> Tensor:
    (start, top, left), (length, height, width) = corner, settings.clip_shape
    # A short video is padded with its last frame, since black or a loop would add motion.
    times = np.arange(start, start + length).clip(max=len(frames) - 1)
    return torch.from_numpy(np.asarray(frames)[times, :, top : top + height, left : left + width]).transpose(0, 1)


def open_cache(settings: Settings, folder: Path | None = None) -> ClipCache:
    return ClipCache(folder or settings.cache or default_folder(), decoding_of(settings))


def decoding_of(settings: Settings) -> Decoding:
    assert settings.image_size is not None
    return Decoding(colour_channels(settings), *settings.image_size, settings.frame_rate)
