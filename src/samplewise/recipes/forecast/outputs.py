"""What `predict` writes, a window at a time: forecasts, losses and a picture."""

import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.outputs import claim
from samplewise.formats.rasters.gdal import write_geotiff
from samplewise.formats.rasters.grid import Grid
from samplewise.formats.tables.writing import write_table
from samplewise.recipes.forecast.convlstm import Network
from samplewise.recipes.forecast.picture import Row, draw
from samplewise.recipes.forecast.scores import squared_error
from samplewise.recipes.forecast.windows import Window, Windows

PICTURE_ROWS = 4


class PictureAtEnd(sw.Callback):
    """Draw some of `windows` with the last weights when training ends, if matplotlib is installed."""

    def __init__(self, path: Path, windows: Windows, labels: list[str]) -> None:
        self.path, self.windows, self.labels = path, windows, labels

    def on_end(self, trainer: sw.Trainer) -> None:
        model = trainer.model
        assert isinstance(model, Network)
        with trainer.evaluating(), trainer.autocast():
            if trainer.workers.is_leader and find_spec("matplotlib"):
                rows = []
                for index, step in sorted(_to_show(self.windows)):
                    window, label = self.windows[index], self.labels[self.windows.firsts[index] + step]
                    frame = _forecast(model, window)[step].numpy()
                    rows.append(Row(label, step + 1, frame, window.future[step].numpy()))
                self.path.parent.mkdir(exist_ok=True)
                draw(self.path, rows, trainer.clock.steps)


def write_forecasts(out: Path, model: Network, windows: Windows, labels: list[str], grid: Grid | None) -> None:
    """Write GeoTIFFs if there is a `grid` to keep, and otherwise one array of all windows."""
    require("matplotlib", extra="video")
    for name in ("losses.csv", "forecast.png"):  # before the work
        claim(out / name)
    out.mkdir(parents=True, exist_ok=True)
    stack = None
    if grid is None:
        shape = (len(windows), windows.steps_out, *windows.frames.shape[2:])
        stack = np.lib.format.open_memmap(claim(out / "forecasts.npy"), "w+", np.float32, shape)
    shown, pictured, losses = _to_show(windows), [], []
    for index, first in enumerate(windows.firsts):
        window, names = windows[index], labels[first : first + windows.steps_out]
        forecast = _forecast(model, window)
        losses.append([names[0], names[-1], *_losses(model, forecast, window)])
        is_known = model.climate.observed.cpu() | (window.past[:, 1] > 0).any(0)
        frames = forecast.where(is_known, math.nan).numpy()
        if stack is not None:
            stack[index] = frames
        for step, (name, frame) in enumerate(zip(names, frames, strict=True)):
            if grid is not None:
                (out / f"step_{step + 1}").mkdir(exist_ok=True)
                write_geotiff(out / f"step_{step + 1}" / f"{name}.tif", frame, grid)
            if (index, step) in shown:
                truth = window.future[step].numpy() if step < len(window.future) else None
                pictured.append(Row(name, step + 1, frame, truth))
    if stack is not None:
        stack.flush()
    write_table(out / "losses.csv", ["first", "last", "loss", "rmse", "weight"], losses)
    draw(out / "forecast.png", pictured)


@torch.no_grad()
def _forecast(model: Network, window: Window) -> torch.Tensor:
    forecasts: torch.Tensor = model(Window(*(part[None].to(model.climate.normal.device) for part in window)))
    return forecasts[0].cpu()


def _losses(model: Network, forecast: torch.Tensor, window: Window) -> list[float | None]:
    """Score the steps that have a truth. A window with no usable pixel has no loss, which is not a loss of 0."""
    weight = float(window.future[:, 1].sum())
    if not weight:
        return [None, None, 0]
    error = float(squared_error(forecast[: len(window.future)], window.future))
    return [
        float(f"{number:.7g}") for number in (error / float(model.climate.anomaly_deviation) ** 2, error**0.5, weight)
    ]


def _to_show(windows: Windows) -> set[tuple[int, int]]:
    """Return windows and steps, spread evenly over those that have a truth, if any have."""
    last_window, last_step = max(0, len(windows) - 1 - windows.steps_out), windows.steps_out - 1
    return {(round(share * last_window), round(share * last_step)) for share in np.linspace(0, 1, PICTURE_ROWS)}
