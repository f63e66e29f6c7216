"""The forecaster as it is exported: plain tensors in, and any number of steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.recipes.forecast.convlstm import Network
from samplewise.recipes.forecast.settings import Settings
from samplewise.recipes.forecast.timeline import MINUTES_A_DAY, Calendar
from samplewise.recipes.forecast.windows import Window


class Deployed(nn.Module):
    """Takes whole frames and their weights, [batch, time, height, width], and returns [batch, ahead, height, width]."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: Tensor, weights: Tensor, seasons: Tensor, seasons_ahead: Tensor) -> Tensor:
        past = torch.stack([values, weights.masked_fill(values.isnan(), 0)], dim=2)
        corner = seasons.new_zeros(1, 2)
        forecast: Tensor = self.model(Window(past, past[:, :0], torch.cat([seasons, seasons_ahead], dim=1), corner))
        return forecast


def export_of(model: Network, calendar: Calendar, settings: Settings, facts: Mapping[str, Any]) -> sw.Export:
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
    usage = _instructions(settings, facts)
    return sw.Export(
        Deployed(model), inputs=inputs, outputs=["forecast"], dynamic=dynamic, documents=documents, instructions=usage
    )


def _instructions(settings: Settings, facts: Mapping[str, Any]) -> str:
    """GDAL turns a NetCDF file's rows so that north is up, which other libraries do not."""
    rows = "The rows and columns lie as in the training arrays."
    if transform := facts["transform"]:
        top, left = "north" if transform[4] < 0 else "south", "west" if transform[0] > 0 else "east"
        rows = (
            f"Row 0 is the {top}ernmost, and column 0 the {left}ernmost, with their corner at x = {transform[2]:.10g}, "
            f"y = {transform[5]:.10g}. Many NetCDF files store their rows the other way round."
        )
    scale, offset = facts["scaling"] or (1, 0)
    unit = f" The result is in {facts['unit']}." if facts.get("unit") else ""
    return (
        f"- `values` holds the last {settings.steps_in} frames of the training scene, oldest first, with NaN for a "
        f"missing pixel. {rows}\n"
        f"- Multiply the files' stored numbers by {scale:g}, and add {offset:g}, as in training.{unit}\n"
        "- `weights` runs from 0 for a cloudy pixel to 1 for a clear one. Without a quality layer, give ones.\n"
        "- `seasons` has each frame's season, and `seasons_ahead` that of each frame to forecast. `seasons.csv` gives "
        "it by the day of the year (1 January is 1), the minute of the day, or the frame's number modulo the table's "
        "length, as its header says.\n"
        "- `forecast` has the layout and the unit of `values`."
    )


def _season_table(calendar: Calendar) -> str:
    column, places = ("day_of_year", range(1, 367)) if calendar.dates else ("frame", range(calendar.period or 1))
    if calendar.is_of_a_day:
        column, places = "minute_of_day", range(MINUTES_A_DAY)
    return "".join([f"{column},season\n", *(f"{place},{calendar.season_at(place)}\n" for place in places)])
