import json

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samplewise.recipes.gan.distance import Slices
from samplewise.recipes.gan.model import ToPixels
from samplewise.recipes.gan.samples import grid
from tests.recipes.tiny.gan import SMALL, bars, write_bars
from tests.support import assert_same_bits, cli, logged, weights_of


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_bars(tmp_path_factory.mktemp("data") / "bars.npz")


@pytest.fixture(scope="module")
def classifier(data):
    run = data.with_name("classifier")
    options = ("--channels", 4, "--width", 16, "--batch", 16, "--schedule", "60 steps", "--lr", 0.02)
    cli("train", "image", "--data", data, "--run", run, *options)
    return run


@pytest.fixture(scope="module")
def trained(data):
    run = data.with_name("gan")
    train(data, run, "5 steps", "--validate-every", "2 steps")
    return run


def train(data, run, until, *options, status=0):
    return cli("train", "gan", "--data", data, "--run", run, "--until", until, *SMALL, *options, status=status)


def scores(run, *options):
    return json.loads(cli("eval", run, "--json", "--samples", 400, *options).out)


@pytest.mark.parametrize(
    "options",
    [("--lr", 2e-3), ("--model", "dense", "--optimizer", "fsadagrad", "--lr", 1e-3)],
    ids=["convolutional adam", "dense fsadagrad"],
)
def test_it_learns_to_draw_both_classes(data, classifier, trained, tmp_path, options):
    train(data, tmp_path, "300 steps", *options)
    learned, untrained = (scores(run, "--classifier", classifier) for run in (tmp_path, trained))
    assert learned["smallest_class_share"] > 0.3
    assert learned["confidence"] > 0.9
    for name in ("distance", "confidence", "smallest_class_share"):
        assert learned[f"{name}_low"] < learned[name] < learned[f"{name}_high"]
    assert learned["distance"] < untrained["distance"] / 2


@pytest.mark.parametrize("optimizer", ["adam", "fsadagrad"])
def test_resuming_gives_the_same_bits(data, tmp_path, optimizer):
    options = ("--optimizer", optimizer, "--validate-every", "4 steps", "--discriminator-updates", 2)
    train(data, tmp_path / "whole", "16 steps", *options)
    for until in ("7 steps", "16 steps"):
        train(data, tmp_path / "parts", until, *options)
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))
    parts, whole = (
        [line for line in logged(tmp_path / name) if line["split"] == "samples"] for name in ("parts", "whole")
    )
    assert len(whole) == 4
    assert parts == whole


def test_two_workers_give_the_same_weights(data, tmp_path):
    options = ("--micro-batch", 8, "--validate-every", "2 steps")
    train(data, tmp_path / "one", "5 steps", *options)
    train(data, tmp_path / "two", "5 steps", *options, "--workers", 2)
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(tmp_path / "one"))


def test_a_classifier_scores_the_training_without_changing_it(data, classifier, trained, tmp_path):
    train(data, tmp_path, "5 steps", "--validate-every", "2 steps", "--classifier", classifier)
    assert_same_bits(weights_of(tmp_path), weights_of(trained))
    assert any("confidence" in line["metrics"] for line in logged(tmp_path))


def test_eval_is_repeatable_and_needs_no_classifier(trained):
    metrics = scores(trained)
    assert set(metrics) == {
        *("distance", "distance_low", "distance_high"),
        "baseline_distance",
        "discriminator/loss",
        "discriminator/accuracy",
        "generator/loss",
    }
    assert scores(trained) == metrics


def test_tensorboard_has_a_grid_for_each_period_and_the_end(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload().Images("samples")
    assert [(event.step, event.height, event.width) for event in events] == [(2, 71, 81), (4, 71, 81), (5, 71, 81)]


def test_predict_writes_a_grid_that_follows_the_seed(trained, tmp_path):
    def picture(seed):
        cli("predict", trained, "--out", tmp_path / "new" / "grid.png", "--count", 5, "--seed", seed)
        return np.array(Image.open(tmp_path / "new" / "grid.png"))

    assert picture(0).shape == (2 * 7 + 1, 3 * 8 + 1)
    assert np.array_equal(picture(0), picture(0))
    assert not np.array_equal(picture(0), picture(1))


def test_colour_pictures_need_no_labels(tmp_path):
    (tmp_path / "pictures").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 9, 5, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "pictures" / f"{number}.png")
    train(tmp_path / "pictures", tmp_path / "run", "2 steps")
    assert scores(tmp_path / "run")["distance"] > 0
    cli("predict", tmp_path / "run", "--out", tmp_path / "grid.png", "--count", 1)
    assert np.array(Image.open(tmp_path / "grid.png")).shape == (11, 7, 3)


def test_the_scale_of_the_pixels_does_not_matter(classifier, trained, tmp_path):
    np.savez(tmp_path / "unit.npz", x_train=bars(200)[0] / 255, x_test=bars(40, seed=1)[0] / 255)
    train(tmp_path / "unit.npz", tmp_path / "run", "5 steps")
    expected = scores(trained, "--classifier", classifier)
    assert scores(tmp_path / "run", "--classifier", classifier) == pytest.approx(expected, abs=0.01)


def test_a_grid_keeps_each_image_in_its_place():
    sheet = grid(torch.tensor([-1.0, 1.0, 0.5]).view(3, 1, 1, 1))[0]
    assert sheet[1::2, 1::2].tolist() == [[0, 255], [191, 128]]


def test_the_distance_sees_a_collapse_that_keeps_the_mean():
    real, alike = torch.randn(2, 2000, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    assert Slices(alike).distance(Slices(real)) < 0.1
    assert Slices(torch.zeros_like(real)).distance(Slices(real)) == pytest.approx((2 / np.pi) ** 0.5, abs=0.03)


@pytest.mark.parametrize(("count", "copies", "scale"), [(5, 1, 1), (30, 1, 1), (30, 1, 3), (10, 20, 1), (400, 1, 1.5)])
def test_the_interval_holds_the_distance_between_the_distributions(count, copies, scale):
    generator, true, held = torch.Generator().manual_seed(0), (scale - 1) * (2 / np.pi) ** 0.5, 0
    samples = Slices(scale * torch.randn(500, 30, generator=generator))
    for _ in range(10):
        real = torch.randn(count, 30, generator=generator).repeat(copies, 1)
        low, high = samples.interval(Slices(real, np.tile(np.arange(count), copies).astype(str))).values()
        held += low <= true <= high
        assert high - low < 8 / count**0.5
    assert held >= 9
    assert samples.interval(Slices(real[:1])) == {}


def test_a_wrong_classifier_is_refused_before_training(data, classifier, trained, tmp_path):
    run = tmp_path / "run"
    assert "is not a folder" in train(data, run, "1 step", "--classifier", tmp_path / "absent", status=2).err
    assert "a run of the recipe 'gan'" in train(data, run, "1 step", "--classifier", trained, status=2).err
    assert "[1, 8, 8]" in cli("train", "gan", "--run", run, "--classifier", classifier, status=2).err
    assert not run.exists()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x_train": np.zeros((9, 4, 4)), "x_test": np.zeros((2, 4, 4))}, (), "every pixel is 0"),
        ({"x_test": bars(9)[0]}, (), "no training split"),
        ({"x_train": bars(1)[0]}, (), "too few to hold out"),
        ({"x_train": bars(9)[0]}, ("--micro-batch", 1), "batch norm"),
        ({"x_train": bars(9)[0]}, ("--discriminator-updates", 0), "--discriminator-updates"),
    ],
)
def test_bad_training_input_gets_a_message(tmp_path, arrays, options, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    assert message in train(tmp_path / "bad.npz", tmp_path / "run", "1 step", *options, status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["grid.png"], "use --out"), (["--count", 0], "--count"), (["--out", "grid.txt"], "end it in .png")],
)
def test_bad_predict_options_get_a_message(trained, options, message):
    assert message in cli("predict", trained, *options, status=2).err


def test_a_schedule_is_the_length_of_the_run_and_lowers_the_rate(tmp_path):
    flags = ["--data", write_bars(tmp_path / "bars.npz"), *SMALL]
    cli("train", "gan", *flags, "--run", tmp_path / "falling", "--schedule", "4 steps")
    cli("train", "gan", *flags, "--run", tmp_path / "constant", "--until", "4 steps")
    assert logged(tmp_path / "falling")[-1]["clock"]["steps"] == 4
    with pytest.raises(AssertionError):
        assert_same_bits(weights_of(tmp_path / "falling"), weights_of(tmp_path / "constant"))


@pytest.mark.parametrize("colours", [1, 3])
def test_the_last_layer_is_a_transposed_convolution(colours):
    layer, maps = ToPixels(5, colours).double(), torch.randn(2, 5, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(layer(maps), torch.nn.ConvTranspose2d.forward(layer, maps))
