import json

import numpy as np
import onnxruntime
import pytest
import torch

from samplewise.recipes.forecast import motion, outputs
from tests.recipes.test_forecast import scores
from tests.support import assert_same_bits, cli, weights_of

SMALL = ("--channels", 4, "--steps-in", 3, "--steps-out", 2, "--dropout", 0, "--lr", 0.03, "--precision", "fp32")


def showers(count, shape, velocity, *, seed=0, fading=1.0):
    """Round showers that cross the frame at `velocity`, in columns and rows, and leave it on one side for the other."""
    random, (rows, columns) = np.random.default_rng(seed), np.indices(shape)
    frames = np.zeros((count, *shape), np.float32)
    starts, ages = random.random((12, 2)) * shape, random.integers(8, size=12)
    for time, frame in enumerate(frames):
        for (row, column), age in zip(starts + time * np.flip(velocity), (ages + time) % 8, strict=True):
            distances = (
                ((axis - at) / side + 0.5) % 1 - 0.5
                for axis, at, side in zip((rows, columns), (row, column), shape, strict=True)
            )
            frame += fading**age * np.exp(-150 * sum(each**2 for each in distances))
    return frames


def weighted(frames):
    values = torch.as_tensor(frames, dtype=torch.float32)
    return torch.stack([values, values.isfinite().float()], 1)


def train(data, run, until, *options):
    schedule = ("--schedule", "30 steps", "--validate-every", "30 steps", "--until", f"{until} steps")
    return cli("train", "forecast", "--data", data, "--run", run, *schedule, *SMALL, *options)


@pytest.fixture(autouse=True, scope="module")
def no_picture():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outputs, "draw", lambda *arguments: None)
        yield


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    frames = showers(30, (51, 61), (6, -4), fading=0.85)
    frames[:, 20, 30] = frames[9, :10] = np.nan
    np.save(path := tmp_path_factory.mktemp("rain") / "rain.npy", frames)
    return path


@pytest.fixture(scope="module")
def trained(rain):
    assert "followed by optical flow" in train(rain, rain.with_name("run"), 30).err
    return rain.with_name("run")


@pytest.mark.parametrize("seed", range(6))
def test_the_flow_finds_the_velocity_in_any_unit_and_on_any_grid(seed):
    random = np.random.default_rng(seed)
    shape, velocity, unit = tuple(random.integers(90, 130, 2)), random.uniform(-6, 6, 2), 10.0 ** random.integers(-4, 5)
    frames, cell = weighted(unit * showers(3, shape, velocity, seed=seed)), 1 + seed % 2
    found = cell * motion.track(frames[None, :2], torch.tensor(0.0), cell)[2]
    assert found.flatten(2).median(2).values[0].tolist() == pytest.approx(velocity, abs=0.3)
    forecast = motion.extrapolated(frames[None, :2], torch.tensor(0.0), cell, 1)[0, 0]
    assert (forecast - frames[2, 0])[8:-8, 8:-8].norm() < 0.15 * (frames[1, 0] - frames[2, 0]).norm()


def test_only_a_scene_that_moves_gets_cells_and_a_faster_one_larger_ones():
    noise = np.random.default_rng(0).normal(size=(12, 96, 96))
    still = [noise, noise.cumsum(0), noise * 0, noise * np.nan, showers(12, (96, 96), (0, 0), fading=0.8) + noise / 50]
    assert [motion.cell_for(weighted(frames)) for frames in still] == [None] * 5
    assert [motion.cell_for(weighted(showers(12, (96, 96), (speed, 0)))) for speed in (2, 8)] == [1, 2]
    assert motion.cell_for(weighted(noise * 0), is_sure=True) == 1


def test_the_network_improves_on_the_flow_and_the_flow_on_the_rest(trained):
    result = scores(trained)
    assert result["rmse"] < result["optical_flow_rmse"] < 0.7 * result["persistence_rmse"]
    assert result["baseline_rmse"] < result["optical_flow_rmse"] and result["rmse_step_1"] < result["rmse_step_2"]


def test_a_resume_gives_the_same_bits_and_a_split_the_same_weights(rain, tmp_path):
    for run, until, size in (("whole", 4, 8), ("parts", 2, 8), ("parts", 4, 8), ("split", 4, 3)):
        train(rain, tmp_path / run, until, "--micro-batch", size)
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))
    torch.testing.assert_close(weights_of(tmp_path / "split"), weights_of(tmp_path / "whole"), rtol=0, atol=1e-4)


def test_the_exported_model_follows_the_motion_as_predict_does(rain, trained, tmp_path):
    assert json.loads((trained / "facts.json").read_text())["cell"] == 2
    cli("export", trained, "--out", tmp_path)
    cli("predict", trained, rain, "--start", "next", "--out", tmp_path)
    values, seasons = np.load(rain)[None, -3:], np.zeros((1, 5), int)
    feed = {
        "values": values,
        "weights": np.ones_like(values),
        "seasons": seasons[:, :3],
        "seasons_ahead": seasons[:, 3:],
    }
    (forecast,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    expected = np.load(tmp_path / "forecasts.npy")
    np.testing.assert_allclose(forecast[np.isfinite(expected)], expected[np.isfinite(expected)], atol=1e-4)
