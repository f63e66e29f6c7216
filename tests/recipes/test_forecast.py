import csv
import json
import shutil
import tracemalloc
from datetime import date

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from PIL import Image

import samplewise as sw
from samplewise.formats.rasters import read_series
from samplewise.recipes.forecast import Settings, outputs
from samplewise.recipes.forecast.climate import Climate
from samplewise.recipes.forecast.convlstm import ConvLSTM
from samplewise.recipes.forecast.timeline import split_of
from samplewise.recipes.forecast.windows import Window, Windows, firsts_within
from tests.formats.raster_files import save_geotiff, save_netcdf, save_with_gdal
from tests.formats.test_rasters import save_folder
from tests.recipes.tiny.forecast import DATES, SMALL, scene
from tests.support import assert_same_bits, cli, logged, shared, weights_of

WEIGHTS = np.array([1, 0.5, 0, 0])


def save_stack(path, values, codes, dates=DATES):
    np.savez(path, ndvi=np.where(values == -3000, -32768, values), reliability=codes, date=[*map(str, dates)])
    return path


def train(data, run, until, *options, status=0):
    return cli("train", "forecast", "--data", data, "--run", run, "--until", until, *SMALL, *options, status=status)


def scores(run, *options):
    return json.loads(cli("eval", run, "--json", *options).out)


def losses(out):
    return list(csv.DictReader((out / "losses.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return save_stack(tmp_path_factory.mktemp("data") / "stack.npz", *scene())


@pytest.fixture(scope="module")
def folder(stack):
    return save_folder(stack.with_name("scene"), *scene(), DATES)


@pytest.fixture(scope="module")
def trained(folder):
    train(folder, folder.with_name("run"), "7 steps")
    return folder.with_name("run")


@pytest.fixture(autouse=True)
def no_picture(monkeypatch):
    """Drawing takes longer than all the rest of a command."""
    monkeypatch.setattr(outputs, "draw", lambda *arguments: None)


def test_the_convlstm_and_its_gradient_are_those_of_the_plain_equations():
    torch.manual_seed(0)
    layer, frames = ConvLSTM(2, 3, 3), torch.randn(4, 2, 5, 6, 2, requires_grad=True)
    hidden, cell, states = torch.zeros(2, 3, 5, 6), 0, []
    for frame in frames.movedim(-1, 2):
        admit, keep, emit, candidate = layer.gates(torch.cat([frame, hidden], 1)).chunk(4, 1)
        cell = (keep + 1).sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        states.append(hidden := emit.sigmoid() * cell.tanh())
    direction, inputs = torch.randn(4, 2, 5, 6, 3), [frames, *layer.parameters()]
    results = layer(frames), torch.stack(states).movedim(2, -1)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs, direction)) for each in results))


def test_resume_gives_the_same_bits(stack, trained, tmp_path):
    train(stack, tmp_path, "4 steps")
    train(stack, tmp_path, "7 steps")
    assert_same_bits(weights_of(tmp_path), weights_of(trained))
    assert logged(tmp_path)[-1] == logged(trained)[-1]


def test_bfloat16_resumes_to_the_same_bits_and_leaves_the_baselines_exact(stack, trained, tmp_path):
    for run, until in (("whole", 7), ("parts", 4), ("parts", 7)):
        train(stack, tmp_path / run, f"{until} steps", "--precision", "bf16")
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))
    ours, exact = scores(tmp_path / "whole"), scores(trained)
    assert ours["rmse"] == pytest.approx(exact["rmse"], rel=0.01) and ours["baseline_rmse"] == exact["baseline_rmse"]
    cli("predict", tmp_path / "whole", "--out", tmp_path / "out")
    table = np.array([[row["loss"], row["weight"]] for row in losses(tmp_path / "out")[:-1]], float)
    assert np.average(table[:, 0], weights=table[:, 1]) == pytest.approx(ours["loss"], rel=1e-6)


def test_two_workers_equal_one(stack, tmp_path):
    options = ("--micro-batch", 3, "--dropout", 0.3)
    train(stack, tmp_path / "one", "5 steps", *options)
    train(stack, tmp_path / "two", "5 steps", *options, "--workers", 2)
    assert weights_of(tmp_path / "two")["head.weight"].abs().max() > 0.01  # it starts at zero
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(tmp_path / "one"), rtol=0, atol=1e-5)
    assert scores(tmp_path / "two") == pytest.approx(scores(tmp_path / "one"), rel=1e-5)


def test_the_micro_batch_size_changes_nothing_though_cloud_differs(stack, tmp_path):
    for size in (8, 3):
        train(stack, tmp_path / str(size), "5 steps", "--micro-batch", size, "--dropout", 0)
    torch.testing.assert_close(weights_of(tmp_path / "3"), weights_of(tmp_path / "8"), rtol=0, atol=1e-5)


def test_cloud_and_the_future_teach_nothing(trained, tmp_path):
    values, codes = scene()
    values[codes >= 2] = 30_000
    values[20:] //= 2
    train(save_stack(tmp_path / "a.npz", values, codes), tmp_path / "run", "7 steps")
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(trained))


def test_the_network_alone_learns_motion_that_no_baseline_can(tmp_path):
    texture = np.random.default_rng(0).normal(size=(6, 130))
    np.save(tmp_path / "drift.npy", np.stack([texture[:, step : step + 10] for step in range(120)]))
    options = (
        "--steps-out",
        2,
        "--lr",
        0.03,
        "--channels",
        8,
        "--dropout",
        0,
        "--crop-size",
        10,
        "--schedule",
        "80 steps",
    )
    train(
        tmp_path / "drift.npy",
        tmp_path / "run",
        "80 steps",
        *options,
        "--validate-every",
        "80 steps",
        "--motion",
        "off",
    )
    result = scores(tmp_path / "run")
    assert result["rmse_step_1"] < result["rmse_step_2"] < 0.7 * result["damped_anomaly_rmse"]


def test_eval_agrees_with_numpy(trained):
    values, codes = scene()
    values, weights = values * 1e-4, WEIGHTS[codes]
    years, masses = (values * weights)[:20].reshape(5, 4, 6, 7), weights[:20].reshape(5, 4, 6, 7)
    normal = np.tile(years.sum(0) / masses.sum(0).clip(min=1e-9), (4, 1, 1))

    def rmse(forecast):
        return pytest.approx(np.average((forecast - values[32:]) ** 2, weights=weights[32:]) ** 0.5, rel=1e-5)

    result = scores(trained)
    assert list(result) == [
        "loss",
        "rmse",
        "rmse_low",
        "rmse_high",
        "baseline_rmse",
        "persistence_rmse",
        "climatology_rmse",
        "damped_anomaly_rmse",
    ]
    assert result["persistence_rmse"] == rmse(values[31:-1])
    assert result["climatology_rmse"] == rmse(normal)


@pytest.mark.parametrize(("peak", "most"), [(0, 0.7), (50, 1.001)])
def test_smoothing_removes_noise_from_the_normals_and_keeps_a_sharp_season(peak, most):
    torch.manual_seed(0)
    truth, climate = peak * (torch.arange(12) == 5)[:, None, None], Climate(12, 20, 20)
    values = truth.repeat(4, 1, 1) + torch.randn(48, 20, 20)
    climate.fit(torch.stack([values, torch.ones_like(values)], 1), [*range(12)] * 4)
    year = Window(values[None], values[:0], torch.arange(12)[None], torch.zeros(1, 2, dtype=torch.long))
    smoothed = climate.normal_in(year, climate.best_smoothing(years=4))
    assert (smoothed - truth).square().mean() < most * (climate.normal - truth).square().mean()


def test_a_run_that_began_with_four_inputs_keeps_them(stack, tmp_path, monkeypatch):
    remember = sw.Run.remember
    with monkeypatch.context() as earlier:
        earlier.setattr(sw.Run, "remember", lambda run, **facts: remember(run, **facts | {"context": False}))
        train(stack, tmp_path, "2 steps")
    train(stack, tmp_path, "4 steps")
    gates, inputs = weights_of(tmp_path)["layers.0.gates.weight"].shape[:2]
    assert inputs == 4 + gates // 4 and scores(tmp_path)["rmse"] > 0


def test_the_baseline_finds_a_linear_rule_in_the_training_part_alone(tmp_path):
    """Each pixel repeats its value of three frames before, but stands still in the test split of `other`."""
    same = np.tile(np.random.default_rng(0).normal(size=(3, 6, 7)), (20, 1, 1))
    np.save(tmp_path / "same.npy", same)
    np.save(tmp_path / "other.npy", np.concatenate([same[:51], same[[50] * 9]]))
    train(tmp_path / "same.npy", tmp_path / "run", "1 step")
    result = scores(tmp_path / "run")
    assert result["baseline_rmse"] < 1e-4 and result["damped_anomaly_rmse"] > 0.5
    result = scores(tmp_path / "run", "--data", tmp_path / "other.npy")
    assert result["persistence_rmse"] == 0 and result["baseline_rmse"] > 0.5


def test_eval_uses_the_best_checkpoint(stack, tmp_path):
    values, codes = scene()
    train(stack, tmp_path / "run", "6 steps", "--lr", 0.5, "--validate-every", "1 step")
    validations = [line["metrics"]["loss"] for line in logged(tmp_path / "run") if line["split"] == "validation"]
    assert min(validations) < validations[-1]
    # The validation years, with the frames before them, moved to where the test split lies.
    moved = save_stack(tmp_path / "moved.npz", values[16:32], codes[16:32], DATES[28:44])
    assert scores(tmp_path / "run", "--data", moved)["loss"] == pytest.approx(min(validations))


def test_predict_writes_geotiffs_losses_and_a_picture(folder, trained, tmp_path, monkeypatch):
    monkeypatch.undo()
    cli("predict", trained, "--out", tmp_path)
    files, rows = sorted(tmp_path.glob("step_1/*.tif")), losses(tmp_path)
    assert [file.stem for file in files] == [row["first"] for row in rows] == [*map(str, DATES[32:]), "2022-01-01"]
    assert read_series(files[-1]).grid == read_series(folder).grid
    forecasts = np.stack([tifffile.imread(file) for file in files])
    assert np.argwhere(np.isnan(forecasts).any(0)).tolist() == [[0, 0]]

    values, codes = scene()
    squares, weights = np.nan_to_num(forecasts[:-1] - values[32:] * 1e-4) ** 2, WEIGHTS[codes[32:]]
    per_window = np.average(squares, axis=(1, 2), weights=weights) ** 0.5
    assert [float(row["rmse"]) for row in rows[:-1]] == pytest.approx(per_window, rel=1e-5)
    assert rows[-1]["loss"] == ""
    result, table = scores(trained), np.array([[row["loss"], row["weight"]] for row in rows[:-1]], float)
    assert np.average(squares, weights=weights) ** 0.5 == pytest.approx(result["rmse"], rel=1e-5)
    assert np.average(table[:, 0], weights=table[:, 1]) == pytest.approx(result["loss"], rel=1e-5)
    for path in (tmp_path / "forecast.png", trained / "pictures" / "forecast.png"):
        with Image.open(path) as picture:
            assert len(picture.getcolors(1 << 24)) > 100


def test_a_forecast_sees_only_the_past(stack, tmp_path):
    values, codes = scene()
    train(stack, tmp_path / "run", "5 steps", "--steps-out", 3)
    cli("predict", tmp_path / "run", "--start", 2019, "--out", tmp_path / "all")
    recent = save_stack(tmp_path / "recent.npz", values[33:36], codes[33:36], DATES[33:36])
    cli("predict", tmp_path / "run", recent, "--start", "next", "--out", tmp_path / "next")
    whole, alone = (np.load(tmp_path / name / "forecasts.npy") for name in ("all", "next"))
    assert (whole.shape, alone.shape) == ((13, 3, 6, 7), (1, 3, 6, 7))
    np.testing.assert_array_equal(alone[0], whole[0])
    assert [(row["first"], row["last"]) for row in losses(tmp_path / "next")] == [("2019-01-01", "2019-07-04")]


def test_the_exported_model_forecasts_as_predict_does(stack, trained, tmp_path):
    cli("export", trained, "--out", tmp_path)
    cli("predict", trained, stack, "--start", "next", "--out", tmp_path)
    season_of = dict(np.loadtxt(tmp_path / "seasons.csv", int, delimiter=",", skiprows=1))
    values, weights = read_series(stack).frames[None, -3:].transpose(2, 0, 1, 3, 4)
    seasons = [[season_of[day.timetuple().tm_yday] for day in DATES[-3:]]]
    feed = {"values": values, "weights": weights, "seasons": seasons, "seasons_ahead": [[season_of[1]]]}
    (forecast,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    expected = np.load(tmp_path / "forecasts.npy")
    np.testing.assert_allclose(forecast[..., 1:, :], expected[..., 1:, :], atol=1e-6)  # without the corner never seen


def test_a_period_gives_an_undated_series_its_seasons(tmp_path):
    np.save(tmp_path / "a.npy", np.where(scene()[1] % 4 == 3, np.nan, scene()[0] * 1e-4))
    for name, options in {"flat": (), "seasonal": ("--period", 4)}.items():
        train(tmp_path / "a.npy", tmp_path / name, "1 step", *options)
    assert scores(tmp_path / "seasonal")["climatology_rmse"] < 0.04 < scores(tmp_path / "flat")["climatology_rmse"]

    run, recent, predict = tmp_path / "seasonal", tmp_path / "recent.npy", ("--start", "next", "--out")
    np.save(recent, np.load(tmp_path / "a.npy")[33:])
    assert "test split is unknown" in cli("eval", run, "--data", recent, status=2).err
    assert "seasons are unknown" in cli("predict", run, recent, status=2).err
    cli("predict", run, *predict, tmp_path / "whole")
    cli("predict", run, recent, "--first-frame", 33, *predict, tmp_path / "part")
    np.testing.assert_array_equal(*(np.load(next((tmp_path / name).glob("*.npy"))) for name in ("whole", "part")))


def test_the_split_is_by_time(stack, tmp_path):
    series = read_series(stack)
    assert [DATES[start].isoformat() for start in split_of(series, Settings())] == ["2015-01-01", "2018-01-01"]
    assert split_of(series, Settings(validation_from="2017-02-01", test_from="2020")) == (29, 40)
    values, codes = scene()
    assert split_of(read_series(save_stack(tmp_path / "a.npz", values[:40], codes[:40], DATES[:40])), Settings()) == (
        28,
        34,
    )
    settings = Settings(steps_in=3, steps_out=2)
    assert (firsts_within(0, 20, settings), firsts_within(20, 32, settings)) == (range(3, 19), range(20, 31))


def test_windows_are_views(stack):
    frames = read_series(stack).frames
    window = Windows(frames, np.zeros(len(frames), int), range(8, 20), Settings(), crop=4)[3]
    assert np.shares_memory(window.past.numpy(), frames[3:11])
    assert np.shares_memory(window.future.numpy(), frames[11])


def test_the_heap_stays_flat_at_ten_times_the_data(trained, tmp_path):
    def peak(frames):
        data, run = tmp_path / f"{frames}.npz", tmp_path / str(frames)
        np.savez_compressed(data, ndvi=np.resize(scene()[0], (frames, 80, 80)))
        tracemalloc.start()
        try:
            train(data, run, "1 step", "--channels", 1, "--steps-in", 1)
            cli("eval", run)
            cli("predict", run)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small, large = peak(30), peak(300)
    assert large - small < 0.15 * 270 * 80 * 80 * 2  # of the added frames, even as int16


def test_the_modis_baselines(tmp_path):
    train(shared("data", "modis_ndvi", "stack.npz"), tmp_path, "1 step", "--channels", 1, "--steps-in", 1)
    result = scores(tmp_path)
    baselines = [round(result[f"{name}_rmse"], 4) for name in ("persistence", "climatology", "damped_anomaly")]
    assert baselines == [0.0615, 0.0479, 0.0418]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--steps-in", 30), "leaves 20 for training, and it needs 31"),
        (("--test-from", 2030), "leaves 0 for test"),
        (("--test-from", "soon"), "--test-from='soon' is not a frame"),
        (("--kernel", 4), "odd number"),
        (("--period", 4), "leave --period out"),
        (("--layer", "nvdi"), "did you mean 'ndvi'"),
        (("--quality-weights", 0, 0, 0, 0), "no pixel of the training split"),
    ],
)
def test_bad_settings_touch_no_run(stack, tmp_path, options, message):
    assert message in train(stack, tmp_path / "run", "1 step", *options, status=2).err
    assert not (tmp_path / "run").exists()


def test_other_data_are_refused(folder, trained, tmp_path):
    values, codes = scene()
    assert "give --data" in cli("train", "forecast", "--run", tmp_path / "run", status=2).err
    changed = save_stack(tmp_path / "changed.npz", values // 2, codes)
    assert "trained on other data" in train(changed, trained, "9 steps", status=2).err
    early = save_stack(tmp_path / "early.npz", values[:9], codes[:9], DATES[:9])
    assert "no whole window in the test split" in cli("eval", trained, "--data", early, status=2).err
    assert "would be read as part of" in cli("predict", trained, "--out", folder / "new", status=2).err
    assert "give --out a folder" in cli("predict", trained, "--out", tmp_path / "a.npy", status=2).err

    np.save(tmp_path / "undated.npy", values)
    for source, message in {
        save_stack(tmp_path / "narrow.npz", values[:, :4], codes[:, :4]): "4x7 pixels, and the run 6x7",
        save_stack(tmp_path / "short.npz", values[:2], codes[:2], DATES[:2]): "2 frames, and a forecast sees 3",
        save_stack(tmp_path / "sparse.npz", values[::2], codes[::2], DATES[::2]): "the same spacing",
        save_geotiff(tmp_path / "moved" / "2020-01-01.tif", values[0], east=0.0).parent: "elsewhere on the map",
        tmp_path / "undated.npy": "has no dates",
    }.items():
        assert message in cli("predict", trained, source, status=2).err


def test_netcdf_trains_as_the_stack_does_and_says_what_was_read(trained, tmp_path):
    values, codes = scene()
    days = [(day - date(2020, 1, 1)).days for day in DATES]
    path = save_netcdf(tmp_path / "a.nc", {"ndvi": values, "qa": codes}, days=days, scale_factor=1e-4, _FillValue=-3000)
    said = " ".join(train(path, tmp_path / "run", "7 steps").err.split())
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(trained))
    assert "values ndvi in a.nc, 6x7 pixels" in said and "scale 0.0001 (stated in the files)" in said
    assert "test 16 frames, 2018-01-01 to 2021-10-04" in said


def test_a_run_of_version_1_goes_on_without_the_files_own_scale(trained, tmp_path):
    for values, codes, day in zip(*scene(), DATES, strict=True):
        save_with_gdal(tmp_path / f"scene/{day}.tif", values[None], nodata=-3000, attributes={"scales": [0.001]})
        save_with_gdal(tmp_path / f"scene/qa/{day}.tif", codes[None])
    old = shutil.copytree(trained, tmp_path / "old")
    facts = json.loads((old / "facts.json").read_text())
    for name in ("format_version", "transform", "scaling", "slack", "uses_stated_scale"):
        del facts[name]
    (old / ".facts.sha256").unlink()
    (old / "facts.json").write_text(json.dumps(facts | {"grid": [250, 250, 0, 0, 0, 0, 500_000, 2_900_000, 0]}))
    assert scores(old, "--data", tmp_path / "scene") == scores(trained)
    train(tmp_path / "scene", old, "8 steps")


def test_eval_scores_the_part_that_is_asked_for(trained):
    best = min(line["metrics"]["loss"] for line in logged(trained) if line["split"] == "validation")
    assert scores(trained, "--split", "validation")["loss"] == pytest.approx(best)
    assert len({scores(trained, "--split", part)["rmse"] for part in ("train", "validation", "test")}) == 3


def test_a_forgotten_quality_layer_is_pointed_out(folder, trained):
    assert "no quality layer" in cli("eval", trained, "--data", folder / "ndvi").err


def test_init_from_keeps_the_new_series_climate(trained, tmp_path):
    values, codes = scene()
    train(save_stack(tmp_path / "a.npz", values * 2, codes), tmp_path / "run", "1 step", "--init-from", trained)
    torch.testing.assert_close(
        *(weights_of(run)["climate.normal"] * n for run, n in [(tmp_path / "run", 1), (trained, 2)])
    )
