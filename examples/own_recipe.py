"""A recipe of your own: `samplewise train examples/own_recipe.py --width 32`, then `eval` and `predict`."""

from dataclasses import dataclass

import torch
from torch import nn

import samplewise as sw


@dataclass(frozen=True)
class Settings(sw.Settings):
    """Learn the sine function."""

    width: int = 64
    """Units in the hidden layer."""
    lr: float = 0.03
    """Adam's peak rate."""


def examples(count):
    angles = torch.linspace(-3, 3, count)[:, None]
    return angles, angles.sin()


def build_model(run):
    width = run.settings.width
    return nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))


def objective(model, batch):
    angles, sines = batch
    return sw.mean((model(angles) - sines) ** 2)


def train(run):
    model = build_model(run)
    learner = sw.Learner(torch.optim.Adam(model.parameters()), lr=sw.cosine(run.settings.lr, over="20 epochs"))
    trainer = run.trainer(model, objective, learner)
    run.fit(trainer, run.batches(examples(1000)), until="20 epochs", validation=run.batches(examples(77)))


def evaluate(run):
    return run.evaluator(run.load(build_model(run)), objective).evaluate(run.batches(examples(123)))


def predict(run, options):
    model = run.load(build_model(run))
    for angle in options.inputs:
        print(angle, model(torch.tensor([float(angle)], device=run.device)).item())
