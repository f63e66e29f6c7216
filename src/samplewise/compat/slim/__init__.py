"""TF-Slim's `optimize_loss` and TensorFlow 1's optimizers, with their names, arguments, defaults and numbers."""

from samplewise.compat.slim.gradients import clip_by_norm
from samplewise.compat.slim.optimize import exponential_decay, optimize_loss
from samplewise.compat.slim.optimizers import (
    OPTIMIZER_CLS_NAMES,
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    FtrlOptimizer,
    GradientDescentOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
)
from samplewise.compat.slim.summaries import OPTIMIZER_SUMMARIES

__all__ = [
    "OPTIMIZER_CLS_NAMES",
    "OPTIMIZER_SUMMARIES",
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "FtrlOptimizer",
    "GradientDescentOptimizer",
    "MomentumOptimizer",
    "RMSPropOptimizer",
    "clip_by_norm",
    "exponential_decay",
    "optimize_loss",
]
