"""The settings of `group-activity`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired

import samplewise as sw
from samplewise.formats.video.scenes import Layout
from samplewise.recipes._shared.image_backbone import BackboneSettings
from samplewise.recipes._shared.learners import OptimizerName
from samplewise.recipes._shared.splits import SplitFacts


@dataclass(frozen=True)
class Settings(BackboneSettings):
    """Label people and their group. --data is a folder of Volleyball or Collective Activity annotations."""

    may_change = ("loaders", "test_videos")
    old_names: ClassVar = {"hidden": "width"}

    optimizer: OptimizerName = "adamw"
    """The optimizer. Each has its own default --lr. For CNTK's optimizers, --lr is per sample and constant."""
    batch: int = 32
    """Clips per optimizer step, over all workers."""
    frames: int = 10
    """The steps of a clip, with its key frame in the middle."""
    stride: int | None = None
    """Frames from one step of a clip to the next. By default 1 for Volleyball, and 50 for Collective Activity."""
    model: Literal["auto", "pooled", "recurrent"] = "auto"
    """A linear layer on the boxes' features, pooled over time and people, or a GRU that also reads pictures.
    By default pooled for Collective Activity without pictures, and else recurrent."""
    width: int = 24
    """The recurrent model's features per person, and units in each direction of its GRU."""
    dropout: float = 0.2
    """The share of the person and group features that are dropped in training."""
    person_weight: float = 1.0
    """The loss is the mean over clips plus this times the mean over people."""
    lr: float = 6e-3
    weight_decay: float = 1.0
    """AdamW's weight decay."""
    schedule: str = "5 epochs"
    balance: bool = True
    """Draw each activity equally often in training, and long videos no more often than short ones."""
    augment: bool = True
    """Mirror and stretch the training clips at random. The pooled model also sees parts of a crowd."""
    pixels: Literal["auto", "on", "off"] = "auto"
    """Whether a CNN reads each person's crop. By default it does if any training clip has a picture."""
    crop_size: tuple[int, int] = (48, 24)
    """The height and width to which a crop is resized. A backbone wants more, such as 112 56."""
    channels: tuple[int, ...] = (16, 32, 32)
    """The channels of each layer of the CNN. Each layer halves the crop."""
    test_videos: tuple[str, ...] = ()
    """The sequences or matches to test on, in place of the data set's own choice."""
    validation_videos: tuple[str, ...] = ()
    """The sequences or matches to validate on, in place of the data set's own choice."""
    validation_share: float | None = None
    """The share of the training videos that is held out, if none is for validation. With 0, the last weights count.
    By default 0.15, or 0 for the pooled model, which gains more from the videos than from a choice of checkpoint."""
    loaders: int = 0
    """Background processes that read pictures, like a DataLoader's num_workers."""
    confusion: Path | None = None
    """For eval: draw the confusion matrix of the scored clips' activities in this file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("frames", "stride", "width", "crop_size", "channels")
        for name in ("person_weight", "lr", "weight_decay", "loaders"):
            self.check_range(name, 0)
        for name in ("dropout", "validation_share"):
            self.check_range(name, 0, 1)
        if self.backbone and self.pixels == "off":
            raise sw.UserError("--backbone reads pictures, and --pixels off hides them; leave out one")
        if self.model == "pooled" and (self.backbone or self.pixels == "on"):
            raise sw.UserError("--model pooled reads no pictures; for --backbone or --pixels on, use --model recurrent")
        if not self.channels:
            raise sw.UserError("--channels is empty; give one number or more, or use --pixels off")

    @property
    def may_read_pictures(self) -> bool:
        return self.pixels != "off" and self.model != "pooled"

    def is_pooled(self, layout: Layout, *, has_pictures: bool) -> bool:
        return layout.is_majority and not has_pictures if self.model == "auto" else self.model == "pooled"


@dataclass(frozen=True)
class PredictOptions(sw.StandardPredictOptions):
    """Write groups.csv, people.csv and the labelled frames into the folder --out: by default, predictions."""

    inputs_are = "Data set folders, annotation files, or folders of a match or a clip. By default, the test videos."


class Facts(SplitFacts):
    layout: str
    window: list[int]
    pixels: bool
    training_videos: list[str]
    validation_videos: list[str]
    held_out_videos: NotRequired[list[str]]
    """The test videos, if they were cut from the training data."""
    pictures: NotRequired[str]
    """The digest of the training clips' pictures."""
    clips: int
    checksum: int
    backbone: NotRequired[dict[str, Any]]
