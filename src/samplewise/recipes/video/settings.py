"""The settings of the video recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import samplewise as sw
from samplewise.recipes._shared.learners import AdamWSettings
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes._shared.splits import SplitFacts
from samplewise.recipes._shared.table_flags import LabelColumn, PathColumn

_LIGHT = {
    "batch": 16,
    "features": "motion",
    "frames": 17,
    "image_size": (48, 64),
    "channels": (16, 32, 64),
    "dropout": 0.3,
    "schedule": "40 epochs",
}
_CNTK = {
    "batch": 2,
    "features": "pixels",
    "frames": 16,
    "image_size": (128, 128),
    "channels": (64, 96, 128, 128),
    "dropout": 0.5,
    "schedule": "30 epochs",
}


@dataclass(frozen=True)
class Settings(PathColumn, LabelColumn, AdamWSettings):
    """Classify videos. --data is a folder per class, or a list. Many defaults follow from --preset."""

    may_change = ("clips",)
    presets: ClassVar = {"cntk": {"optimizer": "cntk-momentum", "lr": 0.01}}
    old_names: ClassVar = {"crop": "crop_share", "frame_size": "image_size"}

    preset: Literal["cntk"] | None = None
    """CNTK's VGG-style network on 112x112 pixels, with momentum SGD and its per-sample rates. It wants a GPU."""
    batch: int | None = None  # type: ignore[assignment]
    """Clips per optimizer step, over all workers: 16, or 2 in the preset."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    features: Literal["motion", "differences", "pixels"] | None = None
    """What the network sees: by default optical flow, which hides the background; frame differences; or colours."""
    frames: int | None = None
    """Frames in a clip: 17, or 16 in the preset."""
    frame_rate: float = 10.0
    """Frames per second. Every video is brought to this rate."""
    image_size: tuple[int, int] | None = None
    """Every video is scaled to this height and width: 48 64, or 128 128 in the preset."""
    crop_share: float = 0.875
    """The share of the height and width that a clip shows."""
    flip: bool = False
    """Mirror half of the training clips. Leave it off if a class depends on left and right."""
    clips: int = 5
    """Evenly spaced clips of a video whose probabilities are averaged in validation, eval and predict."""
    channels: tuple[int, ...] | None = None
    """The channels of each block: 16 32 64, or 64 96 128 128 in the preset."""
    dropout: float | None = None
    """The share of units dropped before the last layer: 0.3, or 0.5 after each dense layer in the preset."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate, 0.003; in the preset, the first rate per sample, 0.01."""
    schedule: str = AUTO
    """The length of the run, and of the learning rate's cosine decay: 40 epochs.
    In the preset 30 epochs, and the learning rate drops tenfold after each third."""
    validate_every: str = "10 epochs"
    """How often to validate, as in '500 steps' or '2 epochs'."""
    validation_share: float | None = None
    """The share of the training videos that is held out, in whole groups, if there is no validation split.
    By default 0.2, or 0 if most classes have fewer than 5 groups."""
    group_by: str | None = None
    """The list's column that names each clip's recording, scene or person: by default, group.
    Give 'file' if no two videos share a recording. Without groups, nothing is held out."""
    cache: Path | None = None
    """Where decoded videos are kept. By default, ~/.cache/samplewise/clips."""
    confusion: Path | None = None
    """For eval: draw the confusion matrix of the scored part in this file."""

    def __post_init__(self) -> None:
        for name, value in (_CNTK if self.preset else _LIGHT).items():
            if getattr(self, name) in (None, AUTO):
                object.__setattr__(self, name, value)
        super().__post_init__()
        if self.lr is None:
            object.__setattr__(self, "lr", 3e-3)
        self.check_sizes("frames", "image_size", "clips", "channels")
        self.check_range("frame_rate", 0.01, 1000)
        for name in ("dropout", "validation_share"):
            self.check_range(name, 0, 1)
        if not 0 < self.crop_share <= 1:
            raise sw.UserError(
                f"--crop-share={self.crop_share!r} is out of range; give a number above 0, and at most 1"
            )
        if not self.channels:
            raise sw.UserError("--channels is empty; give one number for each block, as in --channels 16 32 64")
        least = 2 ** len(self.channels)
        frames, height, width = self.clip_shape
        if min(frames, height, width) < least:
            raise sw.UserError(
                f"a clip of {frames} frames of {height}x{width} is too small for {len(self.channels)} blocks, which "
                f"need {least} each way; raise --frames or --image-size, or give fewer --channels"
            )

    @property
    def clip_shape(self) -> tuple[int, int, int]:
        """Frames, height and width."""
        assert self.frames is not None and self.image_size is not None
        height, width = (round(self.crop_share * side) for side in self.image_size)
        return self.frames, height, width


@dataclass(frozen=True)
class PredictOptions(PathColumn, sw.StandardPredictOptions):
    """Print a line per video: its path, then the likeliest classes, each with its probability."""

    inputs_are = "Video files, folders of them, or tables that list them."

    top: int = 3
    """How many classes to give."""


class Facts(SplitFacts):
    classes: list[str]
    training_videos: int
