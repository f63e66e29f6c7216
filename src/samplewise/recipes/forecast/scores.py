"""The loss, and the errors that `eval` reports."""

import math
from typing import Any

import torch
from torch import Tensor

import samplewise as sw
from samplewise.recipes._shared.intervals import bounds, stretches
from samplewise.recipes.forecast.climate import departure
from samplewise.recipes.forecast.convlstm import Network
from samplewise.recipes.forecast.model import Nowcaster
from samplewise.recipes.forecast.motion import extrapolated
from samplewise.recipes.forecast.regression import Regression
from samplewise.recipes.forecast.windows import Window


def squared_error(forecast: Tensor, future: Tensor) -> sw.Mean:
    """The weighted mean over all pixels. Each one with a weight is a sample."""
    values, weights = future.unbind(-3)
    return sw.mean(departure(values, weights, forecast) ** 2, mask=weights > 0, weights=weights)


def objective(model: Network, window: Window) -> dict[str, Any]:
    error = squared_error(model(window), window.future)
    # In units of the anomalies' variance, so that clipping and Adam's epsilon suit data of any scale.
    return {"loss": error / model.climate.anomaly_deviation**2, "rmse": sw.derived(math.sqrt, error)}


@torch.no_grad()
def comparison(model: Network, window: Window, *, regressions: dict[str, Regression]) -> dict[str, Any]:
    """Score the baselines on the same pixels, and each step ahead on its own."""
    forecast = model(window)
    errors = {"rmse": squared_error(forecast, window.future)}
    with torch.autocast(forecast.device.type, enabled=False):
        rivals = {name: regression(window) for name, regression in regressions.items()}
        rivals |= {f"{name}_rmse": baseline for name, baseline in model.climate.baselines(window).items()}
        if isinstance(model, Nowcaster):
            rivals["optical_flow_rmse"] = extrapolated(window.past, model.climate.mean, model.cell, forecast.shape[1])
    errors |= {name: squared_error(rival, window.future) for name, rival in rivals.items()}
    if forecast.shape[1] > 1:
        for step in range(forecast.shape[1]):
            errors[f"rmse_step_{step + 1}"] = squared_error(forecast[:, step], window.future[:, step])
    roots = {name: sw.derived(math.sqrt, error) for name, error in errors.items()}
    weight = window.future[:, :, 1].sum()[None]  # a batch is one window
    roots |= bounds("rmse", errors["rmse"].tensor() * weight, weight, groups=stretches, through=math.sqrt)
    return {"loss": errors["rmse"] / model.climate.anomaly_deviation**2} | roots
