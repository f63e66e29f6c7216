"""A ConvLSTM that forecasts the next frames of a satellite or radar series, and learns nothing from cloud."""

from functools import partial
from pathlib import Path

import torch

import samplewise as sw
from samplewise.formats import paths
from samplewise.formats.rasters import Series
from samplewise.recipes._shared.baselines import if_possible, strongest
from samplewise.recipes._shared.intervals import known
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes.forecast.climate import Climate
from samplewise.recipes.forecast.convlstm import Network
from samplewise.recipes.forecast.deployed import export_of
from samplewise.recipes.forecast.model import Forecaster, Nowcaster
from samplewise.recipes.forecast.motion import cell_for
from samplewise.recipes.forecast.outputs import PictureAtEnd, write_forecasts
from samplewise.recipes.forecast.regression import Predictors, Regression, along_the_flow, anomalies
from samplewise.recipes.forecast.scene import (
    check_usable,
    continues_training,
    read_same_scene,
    read_scene,
    remember_scene,
    say_what_was_read,
    stored_calendar,
)
from samplewise.recipes.forecast.scores import comparison, objective
from samplewise.recipes.forecast.settings import Facts, PredictOptions, Settings
from samplewise.recipes.forecast.timeline import calendar_of, frame_at, split_of
from samplewise.recipes.forecast.windows import Windows, firsts_within

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

CROP_PIXELS, CROP_CELLS = 20, 48


def train(run: sw.Run[Settings]) -> None:
    settings = run.settings
    series = read_scene(run, _given(settings.data))
    validation_start, test_start = split_of(series, settings)
    check_usable(series, firsts_within(0, validation_start, settings).start, validation_start, "training")
    check_usable(series, validation_start, test_start, "validation")
    calendar = calendar_of(series, validation_start, test_start, settings.period)
    labels = calendar.labels_of(series)
    if not run.resumes:
        run.remember(cell=run.workers.from_leader(lambda: cell_of(series, validation_start, settings)))
    run.remember(context=run.facts.get("context", True))
    remember_scene(run, series, calendar, validation_start, test_start)
    say_what_was_read(series, labels, validation_start, test_start, run.facts["cell"])

    seasons = calendar.seasons_of(series)
    model = build_model(run)
    rate = sw.cosine(settings.lr, over=settings.schedule, warmup="5%")
    learner = build_learner(settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, clip=sw.GlobalNorm(1.0))
    trainer = run.trainer(model, objective, learner)
    if not trainer.resumed:  # only now, since --init-from brings another series' climate with its weights
        model.climate.fit(torch.from_numpy(series.frames), seasons[:validation_start].tolist())
        if isinstance(model, Forecaster) and model.smoothing is not None:
            model.smoothing.fill_(model.climate.best_smoothing(validation_start / calendar.seasons))
    crop, crops = crops_of(run)
    firsts = firsts_within(0, validation_start, settings)
    training = Windows(series.frames, seasons, firsts, settings, crop=crop, crops=crops)
    validation = Windows(series.frames, seasons, firsts_within(validation_start, test_start, settings), settings)
    picture = PictureAtEnd(run.folder / "pictures" / "forecast.png", validation, labels)
    run.fit(
        trainer,
        run.batches(training),
        until=settings.schedule,
        validation=sw.Batches(validation, 1),
        callbacks=[picture],
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    settings, part = run.settings, run.settings.split
    series, calendar = read_same_scene(run, _given(settings.data))
    if series.dates is None and not continues_training(run, series):
        raise sw.UserError(
            f"{series.source} has no dates, and does not begin with the frames that the run was trained on, so its "
            f"{part} split is unknown; give that series, with any new frames at its end"
        )
    validation, test = (frame_at(series, run.facts[name], name) for name in ("validation_from", "test_from"))
    start, stop = {"train": (0, validation), "validation": (validation, test), "test": (test, len(series))}[part]
    firsts = firsts_within(start, stop, settings)
    if not firsts:
        raise sw.UserError(
            f"{series.source} has no whole window in the {part} split; validation starts at "
            f"{run.facts['validation_from']} and the test at {run.facts['test_from']}, so give {settings.steps_out} "
            f"or more frames of that part, after {settings.steps_in} earlier ones"
        )
    check_usable(series, firsts.start, stop, part)
    model, seasons, regressions = run.load(build_model(run)), calendar.seasons_of(series), {}
    with if_possible():
        if not (training := firsts_within(0, validation, settings)):
            raise sw.UserError(f"{series.source} has no window before {run.facts['validation_from']}")
        fitted = Windows(series.frames, seasons, training, settings)
        regressions = {name: Regression(model.climate, fitted, each) for name, each in predictors_for(model).items()}
    windows = Windows(series.frames, seasons, firsts, settings)
    metrics = run.evaluator(model, partial(comparison, regressions=regressions)).evaluate(sw.Batches(windows, 1))
    baseline = strongest({name: {"rmse": metrics.pop(name)} for name in regressions}, lower=["rmse"])
    return {name: metrics[name] for name in ("loss", "rmse")} | baseline | known(metrics)


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    if len(options.inputs) > 1:
        raise sw.UserError(f"there are {len(options.inputs)} inputs; name one file, or one folder")
    settings, out = run.settings, options.out or run.folder / "predictions"
    source = Path(options.inputs[0]) if options.inputs else _given(settings.data)
    paths.check_folder_name(out, "the forecasts, their losses and a picture")
    if out.resolve().is_relative_to(source.resolve()):
        raise sw.UserError(f"forecasts in {out} would be read as part of {source}; give --out a folder outside it")
    series, calendar = read_same_scene(run, source)
    if len(series) < settings.steps_in:
        raise sw.UserError(
            f"{source} has {len(series)} frames, and a forecast sees {settings.steps_in}; add earlier frames"
        )
    if series.dates is not None and options.first_frame is not None:
        raise sw.UserError(f"{source} has dates, which place its frames; leave --first-frame out")
    if calendar.period and options.first_frame is None and not continues_training(run, series):
        raise sw.UserError(
            f"{source} has no dates, and is not the training series continued, so its seasons are unknown; "
            "give --first-frame the number that its first frame has in that series"
        )
    start = options.start or (None if options.inputs else run.facts["test_from"])
    first = 0 if start is None else len(series) if start == "next" else frame_at(series, start, "--start")
    firsts = range(max(first, settings.steps_in), len(series) + 1)
    seasons = calendar.seasons_of(series, settings.steps_out, options.first_frame or 0)
    windows = Windows(series.frames, seasons, firsts, settings)
    labels = calendar.labels_of(series, settings.steps_out)
    with run.autocast():
        write_forecasts(out, run.load(build_model(run)), windows, labels, series.grid)
    print(f"{out}: forecasts from {labels[firsts.start]} to {labels[-1]}")


def export(run: sw.Run[Settings]) -> sw.Export:
    return export_of(run.load(build_model(run)), stored_calendar(run), run.settings, run.facts)


def build_model(run: sw.Run[Settings]) -> Network:
    climate = Climate(run.facts["seasons"], *run.facts["shape"])
    if cell := run.facts["cell"]:
        return Nowcaster(run.settings, climate, cell)
    return Forecaster(run.settings, climate, context=run.facts["context"])


def cell_of(series: Series, validation_start: int, settings: Settings) -> int | None:
    if settings.motion == "off" or settings.steps_in == 1:
        return None
    return cell_for(torch.from_numpy(series.frames[:validation_start]), is_sure=settings.motion == "on")


def crops_of(run: sw.Run[Settings]) -> tuple[int, int]:
    """Return a crop's side, and their number for each date. Radar has few dates, so its crops cover the frame."""
    if not (cell := run.facts["cell"]):
        return run.settings.crop_size or CROP_PIXELS, 1
    side, (height, width) = run.settings.crop_size or CROP_CELLS * cell, run.facts["shape"]
    return side, round(max(1, height / side) * max(1, width / side))


def predictors_for(model: Network) -> dict[str, Predictors]:
    predictors: dict[str, Predictors] = {"a linear regression": anomalies}
    if isinstance(model, Nowcaster):
        predictors["a linear regression along the optical flow"] = partial(along_the_flow, cell=model.cell)
    elif isinstance(model, Forecaster) and model.smoothing:
        predictors["a linear regression on the smoothed normals"] = partial(anomalies, smoothing=model.smoothing)
    return predictors


def _given(data: Path | None) -> Path:
    if data is None:
        raise sw.UserError("forecast needs a series; give --data dated GeoTIFFs, NetCDF files, or a .npz or .npy stack")
    return data
