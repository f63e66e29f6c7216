"""A recipe's settings, each of which is a flag."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from samplewise.clock import Span, parse_limits
from samplewise.data.source import check_size
from samplewise.errors import UserError
from samplewise.parallel.process import check_seed
from samplewise.parallel.sharded.options import Sharding

MAY_CHANGE = {"may_change": True}
"""The metadata of a common setting that may differ when a run is resumed or evaluated."""


class Flags:
    """A dataclass whose fields are flags. A subclass that only gives a field another default keeps its help."""

    old_names: ClassVar[Mapping[str, str]] = {}
    """Renamed settings, as in {"hidden": "width"}, so that runs which stored the old name still open."""


@dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """The settings of every recipe. A subclass adds its own; each becomes a flag and a line of `config.toml`."""

    may_change: ClassVar[tuple[str, ...]] = ()
    """A recipe's own settings that may differ when a run is resumed or evaluated. Paths always may."""
    inherited: ClassVar[tuple[str, ...]] = ()
    """The settings whose defaults are those of the run that `--init-from` names, such as its model's."""
    outputs: ClassVar[tuple[str, ...]] = ()
    """Settings that name a file to write. They hold for one command, and are never taken from a run folder."""
    caches: ClassVar[tuple[str, ...]] = ()
    """Settings that name a folder to fill. A run folder's value counts only if this user has given it before."""
    needs_trust: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Settings that name code to run or a file to pass on, each with the commands that do so.
    Those refuse a run folder's value, unless this user has given it before."""

    data: Path | None = None
    """The data set: a file or a folder."""
    until: str | None = None
    """When to stop, in total: '500 steps', '3 epochs or 15 min'. By default, at the end of the recipe's schedule."""
    batch: int = 64
    """The global batch size: examples per optimizer step, over all workers."""
    micro_batch: int | Literal["auto"] | None = None
    """Examples per forward pass, with gradient accumulation up to --batch, or 'auto' for the most that fit in memory.
    By default, each worker takes its share of the batch in one pass."""
    seed: int = 0
    """Fixes the initial weights, the order of the data and every random draw."""
    validate_every: str = "1 epoch"
    """How often to validate, as in '500 steps' or '2 epochs'."""
    checkpoint_every: str = "5 min"
    """How often to save a checkpoint, as in '500 steps' or '10 min'."""
    init_from: Path | None = None
    """Start a new run from the weights of this run folder or weights file."""
    device: str | None = None
    """'cpu' or 'cuda'. By default, a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """bf16 and fp16 train in mixed precision, fp16 with loss scaling. 'auto' is bf16 where the device computes it
    natively, and else fp32. A run keeps what it chose."""
    compile: Literal["off", "on", "graphs", "max", "auto"] = "off"
    """'on' uses torch.compile, 'graphs' uses CUDA graphs, and 'max' uses both. 'auto' uses CUDA graphs where they
    work and there is memory to spare."""
    keep: int = field(default=3, metadata=MAY_CHANGE)
    """How many of the latest checkpoints to keep, besides the best."""
    same_bits: bool = field(default=False, metadata=MAY_CHANGE)
    """Reach bit-identical weights on any number of workers. It needs --micro-batch, and uses one CPU thread each."""
    shard: bool = field(default=False, metadata=MAY_CHANGE)
    """Shard the weights, gradients and optimizer state over the workers, for a model too large for one device."""
    replicas: int = field(default=1, metadata=MAY_CHANGE)
    """Shard within this many groups of workers, such as one for each machine, which each hold a copy of the model."""
    tensor_parallel: int = field(default=1, metadata=MAY_CHANGE)
    """Shard, and let this many workers share each micro-batch, by a transformers model's plan of tensor parallelism."""
    offload: bool = field(default=False, metadata=MAY_CHANGE)
    """Shard, and keep the shards and the optimizer state in host memory."""
    deterministic: bool = field(default=False, metadata=MAY_CHANGE)
    """On a GPU, use only deterministic kernels, so that a resumed run ends with bit-identical weights."""

    def __post_init__(self) -> None:
        if self.until is not None:
            parse_limits(self.until, "--until")
        self.check_spans("validate_every")
        Span.parse(self.checkpoint_every, "--checkpoint-every", zero=False)
        check_seed(self.seed)
        self.check_sizes(
            "batch", *["micro_batch"] * (self.micro_batch != "auto"), "keep", "replicas", "tensor_parallel"
        )

    def sharding(self) -> Sharding | Literal[False]:
        """Return what `Trainer` takes as `shard`."""
        chosen = Sharding(replicas=self.replicas, tensor=self.tensor_parallel, offload=self.offload)
        return chosen if self.shard or chosen != Sharding() else False

    def fixed_micro_batch(self) -> int | None:
        """Return `micro_batch` for a recipe that cuts its batches itself, and so cannot take 'auto'."""
        if self.micro_batch == "auto":
            raise UserError("this recipe cannot find a micro-batch size by itself; give --micro-batch a number")
        return self.micro_batch

    def check_sizes(self, *names: str) -> None:
        """Refuse settings that are not whole numbers from 1 up, or tuples of them."""
        for name in names:
            value = getattr(self, name)
            for size in () if value is None else value if isinstance(value, tuple) else (value,):
                check_size(_flag(name), size)

    def check_spans(self, *names: str) -> None:
        """Refuse settings that are no spans of the clock: wall time, or an amount of zero."""
        for name in names:
            if (value := getattr(self, name)) is not None:
                Span.parse(value, _flag(name), wall_time=False, zero=False)

    def check_range(self, name: str, low: float, high: float = math.inf) -> None:
        """Refuse a setting outside [low, high)."""
        value = getattr(self, name)
        if value is not None and not low <= value < high:
            bounds = f"from {low} up" + (f" and below {high}" if high < math.inf else "")
            raise UserError(f"{_flag(name)}={value!r} is out of range; give a number {bounds}")


@dataclass(frozen=True, kw_only=True)
class _Reading:
    skip_bad: bool = field(default=False, metadata=MAY_CHANGE)
    """Skip the files or rows that cannot be used, and count them. Without this flag, an error lists them."""
    raise_limits: float = field(default=1.0, metadata=MAY_CHANGE)
    """Multiply the limits on an input's unpacked size, pixels and nesting by this, for files that you trust."""
    encoding: str | None = field(default=None, metadata=MAY_CHANGE)
    """The encoding of the text files, such as cp1251 or shift_jis. By default Unicode, or else Windows-1252."""


@dataclass(frozen=True, kw_only=True)
class StandardSettings(_Reading, Settings):
    """Adds the settings that all built-in recipes have, and that a recipe must carry out itself."""

    split: Literal["train", "validation", "test"] = field(default="test", metadata=MAY_CHANGE)
    """The split that eval scores."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_range("raise_limits", 1)


@dataclass(frozen=True)
class PredictOptions(Flags):
    """The arguments of `samplewise predict`. A recipe's subclass adds its own."""

    inputs_are: ClassVar[str] = "What to predict on."
    """The help for `inputs`."""

    inputs: list[str] = field(default_factory=list)
    out: Path | None = None
    """Where to write the result."""


@dataclass(frozen=True)
class StandardPredictOptions(_Reading, PredictOptions):
    """Apply the run's best checkpoint."""


def old_names(kind: type) -> dict[str, str]:
    """Return the present name for each old one that `kind` or its bases declare."""
    return {old: new for base in reversed(kind.__mro__) for old, new in vars(base).get("old_names", {}).items()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
