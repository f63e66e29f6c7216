"""Action classification with 3-D convolutions. `training.py` is the place to start reading."""

from samplewise.recipes.video.networks import build_model, export
from samplewise.recipes.video.scoring import evaluate, predict
from samplewise.recipes.video.settings import PredictOptions, Settings
from samplewise.recipes.video.training import train

__all__ = ["PredictOptions", "Settings", "build_model", "evaluate", "export", "predict", "train"]
