"""A PyTorch training engine that gives the same run however it is split or interrupted."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samplewise.checking import check
    from samplewise.clock import Clock, Span
    from samplewise.data.batches import Batches
    from samplewise.data.collation import pad
    from samplewise.data.lazy.mixture import mix
    from samplewise.data.lazy.tokens import Tokens
    from samplewise.data.shards.rows import Shards
    from samplewise.data.streams import Streams
    from samplewise.digests import digest
    from samplewise.engine.callbacks import EarlyStopping, Every, Histograms, Plateau
    from samplewise.engine.loop.hooks import Callback
    from samplewise.engine.trainer import Trainer
    from samplewise.engine.update.phase import Phase
    from samplewise.errors import Interrupted, RunError, SamplewiseWarning, UserError
    from samplewise.learners.clipping import GlobalNorm, TensorNorm, Value
    from samplewise.learners.learner import Learner
    from samplewise.learners.schedules import (
        Schedule,
        constant,
        cosine,
        exponential,
        inverse_sqrt,
        inverse_time,
        linear,
        piecewise,
        step_decay,
    )
    from samplewise.learners.units import half_life, per_sample
    from samplewise.objective.calling import with_counts
    from samplewise.objective.coupled import whole_batch
    from samplewise.objective.means import Mean, collected, derived, f1, mean, perplexity
    from samplewise.parallel.all_reduce import AllReduce
    from samplewise.parallel.block_momentum import BlockMomentum
    from samplewise.parallel.ordered import Ordered
    from samplewise.parallel.pending import whole
    from samplewise.parallel.process import setup
    from samplewise.parallel.sharded.options import Sharding
    from samplewise.recipe.export import Export, ExportFolder
    from samplewise.recipe.hold_out import HoldOut
    from samplewise.recipe.intervals import interval
    from samplewise.recipe.run import Run
    from samplewise.recipe.settings import PredictOptions, Settings, StandardPredictOptions, StandardSettings
    from samplewise.runs.reading import load_weights

__all__ = [
    "AllReduce",
    "Batches",
    "BlockMomentum",
    "Callback",
    "Clock",
    "EarlyStopping",
    "Every",
    "Export",
    "ExportFolder",
    "GlobalNorm",
    "Histograms",
    "HoldOut",
    "Interrupted",
    "Learner",
    "Mean",
    "Ordered",
    "Phase",
    "Plateau",
    "PredictOptions",
    "Run",
    "RunError",
    "SamplewiseWarning",
    "Schedule",
    "Settings",
    "Sharding",
    "Shards",
    "Span",
    "StandardPredictOptions",
    "StandardSettings",
    "Streams",
    "TensorNorm",
    "Tokens",
    "Trainer",
    "UserError",
    "Value",
    "check",
    "collected",
    "constant",
    "cosine",
    "derived",
    "digest",
    "exponential",
    "f1",
    "half_life",
    "interval",
    "inverse_sqrt",
    "inverse_time",
    "linear",
    "load_weights",
    "mean",
    "mix",
    "pad",
    "per_sample",
    "perplexity",
    "piecewise",
    "setup",
    "step_decay",
    "whole",
    "whole_batch",
    "with_counts",
]

# Imported on first use, so that `samplewise --help` does not wait for torch.
_MODULES = (
    "clock",
    "errors",
    "digests",
    "recipe.hold_out",
    "recipe.intervals",
    "parallel.pending",
    "parallel.process",
    "parallel.all_reduce",
    "parallel.block_momentum",
    "parallel.ordered",
    "parallel.sharded.options",
    "runs.reading",
    "data.batches",
    "data.collation",
    "data.streams",
    "learners.clipping",
    "learners.learner",
    "learners.schedules",
    "learners.units",
    "engine.loop.hooks",
    "engine.callbacks",
    "recipe.export",
    "objective.means",
    "objective.coupled",
    "objective.calling",
    "engine.update.phase",
    "recipe.run",
    "recipe.settings",
    "engine.trainer",
    "data.lazy.mixture",
    "data.lazy.tokens",
    "data.shards.rows",
    "checking",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            for module in _MODULES:
                members = vars(importlib.import_module(f"samplewise.{module}"))
                if name in members:
                    return globals().setdefault(name, members[name])
        raise AttributeError(f"module 'samplewise' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
