"""The flags of this recipe, and what its runs remember."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NotRequired

import samplewise as sw
from samplewise.formats.tables import Decimal
from samplewise.recipes._shared.learners import LearnerSettings
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes._shared.splits import (
    Grouping,
    SplitFacts,
)


@dataclass(frozen=True)
class Settings(Grouping, LearnerSettings):
    """Fit a density to the rows of a table. --data is a table of numbers; by default, two moons."""

    may_change = ("decimal", "header_line", "skip_bad")
    old_names: ClassVar = {"hidden": "width", "drop_incomplete": "skip_bad"}
    presets: ClassVar = {
        "cntk": {
            "optimizer": "cntk-adam",
            "lr": 5e-3,
            "batch": 512,
            "schedule": "500 steps",
            "components": 1,
            "jitter": 0.0,
            "smoothing": 0.0,
        }
    }

    preset: Literal["cntk"] | None = None
    """The training of the CNTK original: its Adam with momentum 0.99 per sample, on 512 rows with no noise."""
    batch: int = 128
    """Rows per optimizer step, over all workers."""
    validate_every: str = "50 steps"
    """How often to validate, as in '500 steps' or '2 epochs'."""
    built_in: Literal["moons", "blobs"] = "moons"
    """The data to fit if there is no --data."""
    columns: tuple[str, ...] = ()
    """The columns to fit, by name or by number from 1. By default, all that hold numbers, except row numbers."""
    decimal: Decimal | None = None
    """The file's decimal mark, if its numbers do not show it."""
    header_line: int | None = None
    """The line that holds the column names, or 0 for none. By default, it is worked out."""
    skip_bad: bool = False
    """Leave out the rows that lack a value or cannot be read, and count them."""
    test_every: int = 4
    """Put about one row in N in the test split, by its content. With 0, there is no test split."""
    validation_share: float = 0.15
    """The share of the other rows that is held out to pick the best checkpoint."""
    layers: int = 4
    """Coupling layers. Each changes half of the columns."""
    width: int = 32
    """Units in each of the two hidden layers of a coupling layer's network."""
    bins: int = 8
    """The bins of each spline."""
    components: int = 32
    """The most Gaussians in the base distribution, of which the data choose. With 1, it is the standard normal."""
    jitter: float = 1.0
    """Uniform noise on the training rows that undoes rounding, in units of the usual gap between a column's values."""
    smoothing: float = 2.0
    """Gaussian noise on the training rows, in units of the data's spread over the square root of their number."""
    lr: float = 5e-3
    schedule: str = AUTO
    """The length of the run. By default 50 epochs, but from 1,000 to 20,000 steps."""
    average: str = "50 steps"
    """The half-life of the moving average (EMA) of the weights, which is validated and saved."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("layers", "width", "bins", "components")
        for name in ("lr", "jitter", "smoothing", "header_line", "test_every"):
            self.check_range(name, 0)
        self.check_range("validation_share", 0, 1)
        self.check_spans("average")
        if self.test_every == 1:
            raise sw.UserError("--test-every=1 leaves no rows to train on; give 2 or more, or 0 for no test split")
        if self.columns and self.data is None:
            raise sw.UserError("--columns chooses from a file; give --data too")


@dataclass(frozen=True)
class PredictOptions(sw.StandardPredictOptions):
    """Score the rows of tables, or with no input draw new rows. An --out such as density.png gets a plot."""

    inputs_are = "Tables with the columns that the flow was trained on."

    old_names: ClassVar = {"drop_incomplete": "skip_bad"}

    count: int = 1000
    """How many rows to draw."""
    seed: int = 0
    """Another seed gives other rows."""
    axes: tuple[str, ...] = ()
    """The one or two columns to plot. By default, the first two."""
    decimal: Decimal | None = None
    """The inputs' decimal mark, if their numbers do not show it."""
    header_line: int | None = None
    """The line of the inputs that holds the column names, or 0 for none. By default, it is worked out."""
    skip_bad: bool = False
    """Leave out the rows that lack a value or cannot be read, and count them."""


class Facts(SplitFacts):
    columns: list[str]
    units: NotRequired[dict[str, str]]
    components: int
