"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired

import samplewise as sw
from samplewise.recipes._shared.image_backbone import BackboneSettings
from samplewise.recipes._shared.images import ImageFacts
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes._shared.table_flags import LabelColumn, PathColumn


@dataclass(frozen=True)
class Settings(PathColumn, LabelColumn, BackboneSettings):
    """Classify images. --data is IDX files, a .npz file, a folder per class or a table; by default, 8x8 digits."""

    may_change = ("histograms_every",)
    old_names: ClassVar = {"hidden": "width"}

    batch: int = 128
    """Images per optimizer step, over all workers."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    channels: tuple[int, ...] = (32, 64)
    """The channels of each convolutional block. Each block halves the image."""
    width: int = 1024
    """Units in the dense layer."""
    dropout: float = 0.3
    """The share of the dense layer's units that are dropped in training."""
    lr: float = 2e-3
    schedule: str = AUTO
    """The length of the run, and of the learning rate's cosine decay: 6 epochs, or 30 for under 10,000 images."""
    shift: float = 0.08
    """Training images are moved at random by up to this share of their side, in whole pixels."""
    validation_share: float = 0.05
    """The share of the training split that is held out, if the data have no validation split."""
    group_by: str | None = None
    """Hold out whole groups: a column of the table, such as site or camera, or 'folder' for each picture's folder."""
    image_size: int | None = None
    """Picture files are resized to this square. By default a backbone's own, or the first one's, at most 64."""
    histograms_every: str | None = None
    """How often to log histograms of the weights and gradients."""
    confusion: Path | None = None
    """For eval: draw the confusion matrix of the scored part in this file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("channels", "width", "image_size")
        self.check_spans("histograms_every")
        for name in ("dropout", "shift", "validation_share"):
            self.check_range(name, 0, 1)


@dataclass(frozen=True)
class PredictOptions(PathColumn, sw.StandardPredictOptions):
    """Print a line per picture: its path, its class and that class's probability. --out writes them as a table."""

    inputs_are = "Picture files, folders of them, or tables that list them."


class Facts(ImageFacts):
    classes: list[str]
    backbone: NotRequired[dict[str, Any]]
