"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import samplewise as sw
from samplewise.recipes._shared.images import ImageFacts
from samplewise.recipes._shared.learners import LearnerSettings, OptimizerName
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes._shared.splits import Grouping
from samplewise.recipes._shared.table_flags import PathColumn

CNTK_TUTORIAL = {
    "model": "shallow",
    "noise": 100,
    "width": 128,
    "optimizer": "fsadagrad",
    "lr": 5e-5,
    "batch": 1024,
    "discriminator_updates": 2,
    "schedule": "40000 steps",
}


GRID_SAMPLES = 100


@dataclass(frozen=True)
class Settings(Grouping, PathColumn, LearnerSettings):
    """Generate images. --data is a folder of IDX files, a .npz file or a folder of pictures; by default, 8x8 digits."""

    may_change = ("samples",)
    old_names: ClassVar = {"hidden": "width", "form": "model"}
    presets: ClassVar = {"cntk": CNTK_TUTORIAL}
    rates: ClassVar = {}

    preset: Literal["cntk"] | None = None
    """CNTK's basic GAN: one hidden layer of 128 in each network, and FSAdaGrad on batches of 1,024."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    validate_every: str = "500 steps"
    """How often to log a grid of samples, and their scores."""
    model: Literal["convolutional", "dense", "shallow"] = "convolutional"
    """The kind of both networks."""
    noise: int = 32
    """The length of the generator's random input."""
    width: int = 256
    """Units in a dense layer. The dense model adds a layer of twice as many."""
    channels: tuple[int, ...] = (32, 64)
    """The channels of each convolutional block, from the image inwards. Each block halves the image."""
    optimizer: OptimizerName = "adam"
    """The optimizer of both networks."""
    lr: float | None = None  # type: ignore[assignment]
    """The learning rate. By default 5e-4 for Adam, 1e-4 per sample for FSAdaGrad, and each other optimizer's own."""
    discriminator_updates: int = 1
    """Updates of the discriminator on each batch, before the generator's one."""
    average: str = "10k examples"
    """The half-life of the moving average (EMA) of the weights, from which samples are drawn."""
    image_size: int | None = None
    """Picture files are resized to this square. By default, to the first one's size, at most 64."""
    classifier: Path | None = None
    """A trained run of the image recipe. It adds the scores smallest_class_share and confidence."""
    samples: int = 10_000
    """How many images eval draws and scores."""
    schedule: str = AUTO
    """The length of the run, over which the learning rate falls to 0, except under CNTK's optimizers.
    By default 5000 steps, at a constant learning rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("noise", "width", "channels", "discriminator_updates", "image_size", "samples")
        self.check_spans("average")
        if not self.channels:
            raise sw.UserError("--channels is empty; give one number or more, or use --model dense")


@dataclass(frozen=True)
class PredictOptions(sw.StandardPredictOptions):
    """Draw images, and write them as one grid to --out: by default, samples.png."""

    inputs_are = "A GAN takes no input."

    count: int = GRID_SAMPLES
    """How many images to draw."""
    seed: int = 0
    """Another seed gives other images."""


class Facts(ImageFacts):
    pixel_range: list[float]
