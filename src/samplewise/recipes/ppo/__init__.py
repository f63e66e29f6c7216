"""Proximal policy optimization on a Gymnasium environment. `training.py` is the place to start reading."""

from samplewise.recipes.ppo.agent import build_model
from samplewise.recipes.ppo.deployment import export
from samplewise.recipes.ppo.playing import evaluate, predict
from samplewise.recipes.ppo.settings import PredictOptions, Settings
from samplewise.recipes.ppo.training import train

__all__ = ["PredictOptions", "Settings", "build_model", "evaluate", "export", "predict", "train"]
