"""The forecaster as it is exported: plain tensors in, and any number of steps."""

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.recipes.forecast.model import Forecaster
from samplewise.recipes.forecast.settings import Settings
from samplewise.recipes.forecast.timeline import Calendar
from samplewise.recipes.forecast.windows import Window


class Deployed(nn.Module):
    """Takes whole frames and their weights, [batch, time, height, width], and returns [batch, ahead, height, width]."""

    def __init__(self, model: Forecaster) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: Tensor, weights: Tensor, seasons: Tensor, seasons_ahead: Tensor) -> Tensor:
        past = torch.stack([values, weights.masked_fill(values.isnan(), 0)], dim=2)
        corner = seasons.new_zeros(1, 2)
        forecast: Tensor = self.model(Window(past, past[:, :0], torch.cat([seasons, seasons_ahead], dim=1), corner))
        return forecast


def export_of(model: Forecaster, calendar: Calendar, settings: Settings) -> sw.Export:
    climate, steps = model.cpu().climate, settings.steps_in
    seasons = (torch.arange(steps + settings.steps_out) + torch.arange(2)[:, None]) % calendar.seasons
    normal = climate.normal[seasons[:, :steps]]
    values, weights = normal + climate.anomaly_deviation * torch.randn_like(normal), torch.rand_like(normal)
    inputs = {
        "values": values.where(weights > 0.1, torch.nan),
        "weights": weights,
        "seasons": seasons[:, :steps],
        "seasons_ahead": seasons[:, steps:],
    }
    dynamic = {name: {0: "batch", 1: "ahead" if name == "seasons_ahead" else "time"} for name in inputs}
    documents = {"seasons.csv": _season_table(calendar)}
    return sw.Export(Deployed(model), inputs=inputs, outputs=["forecast"], dynamic=dynamic, documents=documents)


def _season_table(calendar: Calendar) -> str:
    column, places = ("day_of_year", range(1, 367)) if calendar.dates else ("frame", range(calendar.period or 1))
    return "".join([f"{column},season\n", *(f"{place},{calendar.season_at(place)}\n" for place in places)])
