"""The basecaller's flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired

import samplewise as sw
from samplewise.formats.nanopore.mapped import Labelling
from samplewise.formats.nanopore.model_json import read_model_json
from samplewise.recipes._shared.learners import RATES, OptimizerName
from samplewise.recipes._shared.settings import AUTO, RecipeSettings
from samplewise.recipes._shared.splits import SplitFacts

_PRESETS: dict[str | None, dict[str, Any]] = {
    "fast": {
        "head": "crf",
        "model": "lstm",
        "layers": 3,
        "width": 96,
        "channels": 64,
        "stride": 3,
        "window": 384,
        "batch": 32,
        "optimizer": "muon",
        "decay": "linear",
        "schedule": "34000 steps",
        "max_grad_norm": 50.0,
        "focal_gamma": 0.0,
    },
    "chiron": {
        "head": "ctc",
        "model": "lstm",
        "layers": 3,
        "width": 100,
        "channels": 256,
        "stride": 1,
        "window": 400,
        "batch": 64,
        "optimizer": "adam",
        "decay": "steps",
        "schedule": "10000 steps",
        "focal_gamma": 0.0,
    },
}
_RATES = RATES | {
    "muon": 4e-3,
    "adam": 4e-3,
    "adamw": 4e-3,
    "nesterov": 1e-4,
    "rmsprop": 1e-3,
    "sgd": 1e-3,
    "momentum": 1e-4,
}
_JSON_NAMES = {"cell": "model"}
_FROM_JSON = ("model", "layers", "width", "optimizer", "focal_gamma")
SIMULATED = 0.85
_BEAM = 5
_WIDEST_BEAM = 128


@dataclass(frozen=True)
class Settings(RecipeSettings):
    """Train a nanopore basecaller. --data holds POD5 and a mapped BAM, or Bonito's or Chiron's files.

    Many defaults follow from --preset.
    """

    may_change = ("beam", "flow_cell", "sample_rate")
    inherited = ("head", "state_bases", "layers", "width", "activation", "residual")
    old_names: ClassVar = {"cell": "model", "clip": "max_grad_norm"}

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    validation: Path | None = None
    """Labelled signal of other reads, in either format. By default the data's own part, or one read in 20."""
    rna: bool = False
    """The reads are RNA. Labels follow the signal, from 3' to 5', and calls are reversed and have U for T."""
    preset: Literal["fast", "chiron"] | None = None
    """By default the fast network, or with --model-json, Chiron's."""
    model_json: Path | None = None
    """A Chiron model.json, for the cell, layers, width, optimizer and focal gamma. Flags override it."""
    model: Literal["lstm", "gru", "none"] | None = None
    """The recurrent cell. With none, the network is convolutions alone."""
    layers: int | None = None
    """Recurrent layers."""
    width: int | None = None
    """Units per recurrent layer and direction."""
    channels: int | None = None
    """Channels of the convolutions."""
    stride: int | None = None
    """Samples per frame. There should be about three frames to a base."""
    activation: Literal["sine", "silu"] = "sine"
    """What follows the fast network's first convolution. Sines of many frequencies tell close levels apart sooner."""
    residual: bool = True
    """Add each recurrent layer's input to its output, in the fast network."""
    window: int | None = None
    """Samples per training window. Bonito's chunks keep their own length."""
    batch: int | None = None  # type: ignore[assignment]
    """Windows per optimizer step, over all workers."""
    focal_gamma: float | None = None
    """Weigh each window's loss L by (1 - exp(-L))^gamma. 0 leaves it as it is."""
    optimizer: Literal["muon", OptimizerName] | None = None
    """The optimizer. Muon leaves the biases and the outer layers to Adam. Momentum is Nesterov's here, at 0.9."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. By default, one that suits the optimizer."""
    max_grad_norm: float | None = None
    """Gradient clipping: the largest norm. By default 50, and for Chiron's preset no limit."""
    clip_by: Literal["global", "tensor"] = "global"
    """Clip the norm of the whole gradient, or that of each tensor, as Chiron does."""
    schedule: str = AUTO
    """The length of the run, and of the learning rate's decay."""
    decay: Literal["linear", "steps"] | None = None
    """The learning rate's schedule: a warm-up and a linear decay to 0, or a tenfold drop at each of --drops."""
    drops: tuple[float, ...] = (0.66, 0.83)
    """The fractions of --schedule at which --decay steps lowers the learning rate."""
    simulated: float | None = None
    """The share of windows that are simulated; 1 pre-trains. By default 0.85, given a genome and a pore model."""
    genome: Path | None = None
    """The FASTA file that the simulator draws from. By default, the one in the data's reference folder."""
    pore_model: Path | None = None
    """The simulator's table of k-mer levels. By default, the one in the data's pore_model folder."""
    validate_every: str = "1000 steps"
    """How often to validate, as in '500 steps' or '2 epochs'."""
    beam: int = _BEAM
    """The beam width of eval. 1 is greedy."""
    head: Literal["ctc", "crf"] | None = None
    """A CRF scores moves from one k-mer to the next, as in Bonito. CTC, Chiron's head, scores each frame alone."""
    state_bases: int = 4
    """The bases in a CRF's state. Each one more makes the head four times as large."""
    bam: Path | None = None
    """The mapped calls of the raw reads in --data, with move tables: a BAM file or a folder. By default, in --data."""
    reference: Path | None = None
    """The FASTA file that the BAM was mapped to. By default the one in the data's reference folder, or the MD tags."""
    max_reads: int = Labelling.max_reads
    """The most reads that are taken from the BAM."""
    min_identity: float = Labelling.min_identity
    """Training leaves out a read whose mapped call has a lower identity."""
    flow_cell: str | None = None
    """The flow cell of Bonito's or Chiron's files, such as FLO-MIN106. Calling refuses reads from another pore."""
    sample_rate: int | None = None
    """The sample rate of Bonito's or Chiron's files. By default, it and --flow-cell are those of the raw reads."""

    def __post_init__(self) -> None:
        self._fill({"preset": "fast" if self.model_json is None else "chiron"})
        # A run's saved settings are complete, so it does not need the file again.
        if self.model_json is not None and any(getattr(self, name) is None for name in _FROM_JSON):
            self._fill({_JSON_NAMES.get(name, name): value for name, value in read_model_json(self.model_json).items()})
        self._fill(_PRESETS[self.preset])
        if self.preset == "chiron" and self.genome is None and self.pore_model is None:
            self._fill({"simulated": 0.0})
        self._fill({"lr": _RATES[str(self.optimizer)]})

        super().__post_init__()
        self.check_sizes("width", "channels", "stride", "window", *(() if self.model == "none" else ("layers",)))
        for name in ("layers", "lr", "focal_gamma"):
            self.check_range(name, 0)
        self.check_range("max_grad_norm", 1e-12)
        self.check_sizes("max_reads", "sample_rate")
        self.check_range("min_identity", 0, 1)
        self.check_range("state_bases", 1, 6)
        _check_beam(self.beam)
        if not all(0 < share < 1 for share in self.drops):
            raise sw.UserError(f"--drops={self.drops} is out of range; give shares between 0 and 1, as in 0.66 0.83")
        if self.simulated is not None and not 0 <= self.simulated <= 1:
            raise sw.UserError(f"--simulated={self.simulated} is out of range; give a share from 0 to 1")
        if self.rna and (self.simulated or self.genome or self.pore_model):
            raise sw.UserError("the simulator makes DNA alone; with --rna, leave out its settings")

    def labelling(self) -> Labelling:
        return Labelling(self.bam, self.reference, self.rna, self.max_reads, self.min_identity)

    def _fill(self, defaults: dict[str, Any]) -> None:
        for name, value in defaults.items():
            if getattr(self, name) in (None, AUTO):
                object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PredictOptions(sw.StandardPredictOptions):
    """Call reads. Without --out, print them."""

    inputs_are = "POD5, FAST5 or .signal files, or folders of them."

    format: Literal["fastq", "fasta", "bam"] | None = None
    """By default FASTA or BAM if --out is named so, and otherwise FASTQ."""
    beam: int = _BEAM
    """The beam width of a CTC model. 1 is greedy."""
    rna: bool = False
    """Reverse the calls and write U for T, which a model trained with --rna always does."""
    window: int = 1800
    """Samples per window."""
    overlap: int = 120
    """Samples that a window shares with the next."""
    batch: int = 32
    """Windows per forward pass."""

    def __post_init__(self) -> None:
        _check_beam(self.beam)
        if self.batch < 1:
            raise sw.UserError(f"--batch={self.batch} is out of range; give a number from 1 up")
        if not 0 <= self.overlap < self.window:
            raise sw.UserError(
                f"--overlap={self.overlap} does not fit --window={self.window}; give one from 0 up, below the window"
            )


def _check_beam(beam: int) -> None:
    if not 1 <= beam <= _WIDEST_BEAM:
        raise sw.UserError(f"--beam={beam} is out of range; give a width from 1 to {_WIDEST_BEAM}")


class Facts(SplitFacts):
    train: str
    valid: str
    """Each split's size and checksum."""
    chemistries: list[list[Any]]
    normalisation: Literal["median", "range"]
    simulated: float
    simulator: str | None
    borrows_closest: NotRequired[bool]
    model_json: NotRequired[dict[str, Any]]
