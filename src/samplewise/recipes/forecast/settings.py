"""The settings of `forecast`."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar, Literal, NotRequired, TypedDict

import samplewise as sw
from samplewise.formats.rasters import Reading
from samplewise.recipes._shared.learners import LearnerSettings


@dataclass(frozen=True)
class Settings(LearnerSettings):
    """Forecast the next frames of a series. --data holds GeoTIFFs, NetCDF files, or a .npz or .npy stack."""

    may_change = ("layer", "quality_layer", "quality", "fill_gaps")
    old_names: ClassVar = {"crop": "crop_size"}

    batch: int = 8
    """Windows per optimizer step, over all workers."""
    steps_in: int = 8
    """The frames that a forecast sees."""
    steps_out: int = 1
    """The frames that it forecasts."""
    channels: tuple[int, ...] = (16, 16)
    """The channels of each ConvLSTM layer."""
    kernel: int = 3
    """The side of the convolutions; an odd number."""
    dropout: float = 0.1
    """The share of each layer's output channels that are dropped in training."""
    motion: Literal["auto", "on", "off"] = "auto"
    """Follow a scene that moves, such as rain, by optical flow. 'auto' does if that helps on the training frames."""
    crop_size: int | None = None
    """Training windows are cut at random to this many pixels a side: by default 20, or more if the scene moves.
    Validation and forecasts use whole frames."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    lr: float = 5e-3
    schedule: str = "10 epochs"
    validate_every: str = "2 epochs"
    """How often to validate, as in '500 steps' or '2 epochs'."""
    validation_from: str | None = None
    """The first date, or frame number, of the validation split. By default, 3 years or 15% before the test split."""
    test_from: str | None = None
    """The first date, or frame number, of the test split. By default, the last 4 calendar years, or the last 15%."""
    period: int | None = None
    """Frames per year, for a series without dates."""
    layer: str | None = None
    """Which values to read, if there are several: the name of an array, variable or band, or a part of the paths."""
    quality_layer: str | None = None
    """Which quality codes or weights to read. By default, those named weight, reliability, quality, qa or qc."""
    quality_weights: tuple[float, ...] | None = None
    """The weights of the quality codes 0, 1, ... By default 1 0.5 0 0, for MODIS's good, marginal, snow and cloud."""
    scale: float | None = None
    """Multiplies the stored values. By default the file's own; without one, 0.0001 for integers and 1 for floats."""
    nodata: float | None = None
    """A stored value that marks a missing pixel, besides NaN and the file's own."""
    fill_gaps: bool = False
    """Count the frames that the dates lack as missing, in place of refusing the series."""
    offset: float | None = None
    """Added to the values after --scale. By default the file's own, unless --scale is given."""
    quality: bool = True
    """Weigh the pixels by the quality layer, if there is one."""
    quality_bits: tuple[int, ...] | None = None
    """Read the quality layer as a bit field: a pixel with any of these bits set has no weight, as in 0 1 2 3 4
    for Landsat's QA_PIXEL. With --quality-weights, these bits form the code, lowest first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("steps_in", "steps_out", "channels", "kernel", "crop_size", "period")
        self.check_range("dropout", 0, 1)
        if self.motion == "on" and self.steps_in == 1:
            raise sw.UserError("one frame shows no motion; give --steps-in 2 or more, or leave --motion out")
        if not self.channels:
            raise sw.UserError("--channels is empty; give a number for each layer, as in --channels 16 16")
        if self.kernel % 2 == 0:
            raise sw.UserError(f"--kernel={self.kernel} has no centre; give an odd number")
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise sw.UserError(f"--scale={self.scale} is out of range; give a number above 0")
        if not all(0 <= weight <= 1 for weight in self.quality_weights or ()):
            raise sw.UserError(f"--quality-weights={self.quality_weights} is out of range; give numbers from 0 to 1")
        if self.offset is not None and not math.isfinite(self.offset):
            raise sw.UserError(f"--offset={self.offset} is out of range; give a finite number")
        bits = self.quality_bits or ()
        if not all(0 <= bit < 32 for bit in bits) or len(set(bits)) < len(bits):
            raise sw.UserError(f"--quality-bits={bits} is out of range; give different numbers from 0 to 31")

    def reading(self, *, stated_scale: bool = True, modis_divides: bool = True) -> Reading:
        own = {field.name: getattr(self, field.name) for field in fields(Reading) if hasattr(self, field.name)}
        return Reading(**own, stated_scale=stated_scale, modis_divides=modis_divides)


@dataclass(frozen=True)
class PredictOptions(sw.StandardPredictOptions):
    """Write forecasts, the loss of each window and a picture into the folder --out; by default, RUN/predictions."""

    inputs_are: ClassVar[str] = "A series of the training scene. By default, the one that the run was trained on."

    start: str | None = None
    """The first date or frame number to forecast, or 'next' for only what follows the series.
    By default, the start of the test split, or as early as can be if a series is named."""
    first_frame: int | None = None
    """For a series with --period and no dates: the number that its first frame has in the training series."""


class Facts(TypedDict):
    shape: list[int]
    seasons: int
    dates: list[str] | None
    calendar: str | None
    """That of the dates. A run that has none takes any."""
    period: int | None
    validation_from: str
    test_from: str
    has_quality: bool
    checksum: int
    context: bool
    """Whether the network sees smoothed and regional inputs."""
    cell: int | None
    """If the scene moves, the side in pixels of the cells in which the network sees it."""
    transform: list[float]
    slack: float
    """By how many pixels the place on the map may be off."""
    scaling: list[float] | None
    uses_stated_scale: bool
    modis_divides: bool
    unit: NotRequired[str]
    level: NotRequired[list[float]]
    """The mean and the deviation of the training values."""
