"""The update rules of CNTK and TensorFlow 1 that PyTorch lacks. Each is a `torch.optim.Optimizer`."""

from samplewise.learners.rules.adagrad import Ftrl, LazyAdadelta, NormalizedAdagrad
from samplewise.learners.rules.adam import ClassicAdam, FSAdaGrad
from samplewise.learners.rules.momentum import LazyMomentum, UnitGainMomentum
from samplewise.learners.rules.rmsprop import ClassicRMSProp, SignRMSProp

__all__ = [
    "ClassicAdam",
    "ClassicRMSProp",
    "FSAdaGrad",
    "Ftrl",
    "LazyAdadelta",
    "LazyMomentum",
    "NormalizedAdagrad",
    "SignRMSProp",
    "UnitGainMomentum",
]
