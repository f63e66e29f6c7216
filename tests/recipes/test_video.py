import csv
import gc
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import samplewise as sw
from samplewise.recipes import video
from samplewise.recipes.video import clips, features, scoring
from samplewise.recipes.video import model as networks
from samplewise.recipes.video.baseline import logistic_regression
from tests.formats.test_video_files import write_video
from tests.recipes.tiny.video import SMALL, STEPS, drifting, write_set
from tests.support import assert_same_bits, cli, logged, weights_of


def train(data, run, *flags, status=0):
    places = ("--data", data, "--run", run, "--cache", run.parent / "cache")
    return cli("train", "video", *places, *SMALL, *flags, status=status)


def scores(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    write_set(root / "train", 10)
    write_set(root / "test", 6, seed=1)
    return root


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    train(data, run, "--schedule", "15 epochs", "--lr", 0.01)
    return run


def test_the_network_uses_time(trained, tmp_path):
    metrics = scores(trained, "--confusion", tmp_path / "test.png")
    assert metrics["accuracy_low"] < metrics["accuracy"] <= metrics["accuracy_high"]
    assert metrics["accuracy"] >= 0.9 and metrics["videos"] == 24
    assert (tmp_path / "test.png").is_file() and (trained / "pictures" / "confusion.png").is_file()
    # The test videos again, with the same frames in the opposite order.
    write_set(tmp_path / "backwards" / "test", 6, seed=1, change=lambda frames: frames[::-1])
    assert scores(trained, "--data", tmp_path / "backwards")["accuracy"] <= 0.1


@pytest.mark.parametrize("seen", ["differences", "pixels"])
def test_the_convolutions_find_the_direction_without_optical_flow(data, tmp_path, seen):
    train(data, tmp_path / "run", "--features", seen, "--schedule", "25 epochs", "--lr", 0.02)
    assert scores(tmp_path / "run")["accuracy"] >= 0.9


def test_optical_flow_is_in_pixels_per_frame(monkeypatch):
    monkeypatch.setattr(features, "_FAINT_GRADIENT", 1e-3)  # which shortens the flow on purpose
    time, row, column = torch.meshgrid(torch.arange(3), torch.arange(34), torch.arange(34), indexing="ij")
    waves = 100 + 40 * torch.sin((column - 0.5 * time) / 3) + 40 * torch.sin((row + 0.25 * time) / 3)
    flow = features.optical_flow(waves[None, None]).mean(dim=(0, 2, 3, 4))
    torch.testing.assert_close(flow, torch.tensor([0.5, -0.25]), atol=0.01, rtol=0)
    assert not features.motion(torch.zeros(1, 1, 3, 8, 8)).any()


def test_resume_gives_the_same_bits_even_without_the_cache(data, tmp_path):
    flags = ("--flip", "--validate-every", "1 epoch")
    train(data, tmp_path / "whole", *flags, "--until", "10 steps")
    train(data, tmp_path / "parts", *flags, "--until", "3 steps")
    shutil.rmtree(tmp_path / "cache")
    train(data, tmp_path / "parts", *flags, "--until", "10 steps")
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))


def test_two_workers_equal_one_and_name_a_broken_file_once(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data/train/up/3.mp4").write_text("no video")
    flags = ("--micro-batch", 4, "--until", "5 steps")
    two = train(tmp_path / "data", tmp_path / "two", *flags, "--workers", 2)
    one = train(tmp_path / "data", tmp_path / "one", *flags)
    assert one.err.count("up/3.mp4 cannot be decoded") == two.err.count("up/3.mp4 cannot be decoded") == 1
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(tmp_path / "one"))


def test_predict_gives_the_top_classes_per_file(trained, tmp_path):
    random = np.random.default_rng(2)
    write_video(tmp_path / "in/a.mkv", drifting("up", random, 40).repeat(3, axis=1).repeat(2, axis=2))
    (tmp_path / "in/broken.mp4").write_text("no video")
    write_video(tmp_path / "in/short.avi", drifting("left", random, 5))
    finished = cli("predict", trained, tmp_path / "in")
    rows = [line.split("\t") for line in finished.out.splitlines()]
    assert [row[:2] for row in rows] == [[f"{tmp_path}/in/a.mkv", "up"], [f"{tmp_path}/in/short.avi", "left"]]
    assert len(rows[0]) == 7 and "broken.mp4 cannot be decoded" in finished.err

    cli("predict", trained, tmp_path / "in/a.mkv", "--top", 9, "--out", tmp_path / "out.csv")
    header, row = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:3] == ["path", "class_1", "probability_1"]
    chances = [float(cell) for cell in row[2::2]]
    assert set(row[1::2]) == set(STEPS) and chances == sorted(chances, reverse=True)
    assert sum(chances) == pytest.approx(1, abs=1e-3)

    failed = cli("predict", trained, tmp_path / "in/broken.mp4", "--out", tmp_path / "out.csv", status=2)
    assert "broken.mp4 cannot be decoded" in failed.err and "a.mkv" in (tmp_path / "out.csv").read_text()


def test_the_baseline_is_fitted_on_the_runs_own_training_videos(data, trained):
    assert scores(trained)["baseline_accuracy"] > 0.9
    finished = cli("eval", trained, "--data", data / "test")
    assert "baseline_accuracy" not in finished.out and "there is no baseline" in finished.err


def test_predict_honours_the_suffix_and_writes_no_formula(data, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "test/up/0.mp4", "=1+1.mp4")
    for name in ("out.csv", "out.jsonl"):
        cli("predict", trained, "=1+1.mp4", "--top", 1, "--out", name)
    assert (tmp_path / "out.csv").read_text().startswith("path,class_1,probability_1\n'=1+1.mp4,up,")
    assert json.loads((tmp_path / "out.jsonl").read_text()).items() >= {"path": "=1+1.mp4", "class_1": "up"}.items()
    assert "is not a file name for a table" in cli("predict", trained, "=1+1.mp4", "--out", "out.png", status=2).err


def test_videos_of_other_classes_are_listed_or_left_out(data, trained, tmp_path):
    shutil.copytree(data / "test", tmp_path / "test")
    (tmp_path / "test/up").rename(tmp_path / "test/jump")
    assert cli("eval", trained, "--data", tmp_path, status=2).err.count("'jump' is not among") == 6
    assert scores(trained, "--data", tmp_path, "--skip-bad")["videos"] == 18


def test_training_crops_at_random_and_evaluation_evenly():
    settings = video.Settings(frames=4, image_size=(8, 8), crop_share=0.5, channels=(4,), clips=3)
    places = np.stack(np.meshgrid(range(10), range(8), range(8), indexing="ij"), axis=1).astype(np.uint8)
    np.random.seed(0)
    corners = torch.stack([clips.random_clip(places, settings)[0, :, 0, 0, 0] for _ in range(200)])
    assert [set(column.tolist()) for column in corners.T] == [set(range(7)), set(range(5)), set(range(5))]
    assert clips.spaced_clips(places, settings)[:, :, 0, 0, 0].tolist() == [[0, 2, 2], [3, 2, 2], [6, 2, 2]]
    assert clips.random_clip(places[:2], settings)[0, 0, :, 0, 0].tolist() == [0, 1, 1, 1]


def test_the_probabilities_of_a_videos_clips_are_averaged():
    logits = torch.tensor([[[0.9, 0.1], [0.3, 0.7]]]).log()
    torch.testing.assert_close(scoring.log_probabilities(lambda x: x, logits).exp(), torch.tensor([[0.6, 0.4]]))


def test_a_list_is_split_by_group_and_keeps_a_test_share(data, tmp_path):
    rows = [f"{file},{file.parent.name},person {int(file.stem) // 2}\n" for file in data.glob("train/*/*.mp4")]
    (tmp_path / "list.csv").write_text("".join(["path,label,group\n", *rows]))
    flags = ["--until", "1 step", "--group-by", "group"]
    assert "train       32 videos\n  validation  none" in train(tmp_path / "list.csv", tmp_path / "few", *flags).err
    finished = train(tmp_path / "list.csv", tmp_path / "run", "--validation-share", 0.2, *flags)
    assert "train       24 videos\n  validation  8 videos of the groups person" in finished.err
    assert [scores(tmp_path / "run", "--split", part)["videos"] for part in ("train", "test")] == [24, 8]
    assert scores(tmp_path / "run", "--split", "validation")["loss"] == pytest.approx(
        logged(tmp_path / "run")[-1]["metrics"]["loss"]
    )
    (tmp_path / "list.csv").write_text("".join(["path,label,group\n", *rows[1:]]))
    assert "was trained on other data" in train(tmp_path / "list.csv", tmp_path / "run", *flags, status=2).err


def test_without_validation_all_videos_train(data, tmp_path):
    finished = train(data, tmp_path / "run", "--validation-share", 0, "--until", "1 step")
    assert "train       40 videos\n  validation  none" in finished.err
    assert scores(tmp_path / "run")["videos"] == 24


def test_the_preset_has_the_layers_of_the_original():
    with torch.device("meta"):
        model = networks.Classifier(video.Settings(preset="cntk"), 11)
    weights = [tuple(weight.shape[:2]) for weight in model.parameters() if weight.ndim > 1]
    convolutions = [(64, 3), (96, 64), (96, 96), (128, 96), (128, 128), (128, 128), (128, 128)]
    assert weights == [*convolutions, (1024, 128 * 2 * 7 * 7), (1024, 1024), (11, 1024)]


def test_the_preset_has_the_rates_of_the_original():
    settings, model = video.Settings(preset="cntk"), torch.nn.Linear(1, 1)
    learner = video.build_learner(settings, model, sw.Span.parse(settings.schedule, "schedule"), videos=2)
    trainer, rates = sw.Trainer(model, lambda model, batch: model(batch)[:, 0], learner, epoch_size=2), []
    for _ in range(30):
        rates.append(learner.learning_rate())
        trainer.step(torch.ones(settings.batch, 1))
    assert rates == pytest.approx([0.01] * 10 + [0.001] * 10 + [0.0001] * 10)
    assert learner.optimizer.param_groups[0]["momentum"] == pytest.approx(0.9997558891748972**2, abs=1e-9)


def test_the_preset_trains_and_resumes(data, tmp_path):
    for run, until in (("whole", 4), ("parts", 2), ("parts", 4)):
        train(data, tmp_path / run, "--preset", "cntk", "--image-size", 8, 8, "--until", f"{until} steps")
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))
    assert logged(tmp_path / "parts")[-1] == logged(tmp_path / "whole")[-1]


def test_the_heap_stays_flat_at_ten_times_the_data(tmp_path):
    source = write_video(tmp_path / "source.mp4", drifting("up", np.random.default_rng(0), 30))

    def peak(name, count):
        for number in range(count):
            folder = tmp_path / name / "ab"[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / f"{number}.mp4")
        gc.collect()
        tracemalloc.start()
        flags = ("--image-size", 96, 96, "--crop-share", 0.25, "--validation-share", 0, "--until", "1 epoch")
        train(tmp_path / name, tmp_path / f"{name}-run", *flags)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak("imports", 6)
    small, large = peak("small", 6), peak("large", 60)
    added_pixels = (60 - 6) * 30 * 96 * 96
    assert large - small < 0.01 * added_pixels


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--frames", 2), "too small for 2 blocks"),
        (("--crop-share", 1.5), "--crop-share=1.5 is out of range"),
        (("--frame-rate", 0), "--frame-rate"),
        (("--preset", "cntk", "--schedule", "9 steps"), "epochs or samples"),
    ],
)
def test_bad_settings(data, trained, flags, message):
    assert message in train(data, trained.parent / "bad", *flags, status=2).err
    assert not (trained.parent / "bad").exists()


def test_bad_data(data, trained, tmp_path):
    run, root = tmp_path / "run", tmp_path / "data"
    assert "give --data" in cli("train", "video", "--run", run, status=2).err
    (root / "test/jump").mkdir(parents=True)
    assert "holds no labelled videos" in train(root, run, status=2).err
    shutil.copy(data / "test/up/0.mp4", root / "test/jump")
    assert "add the training videos" in train(root, run, status=2).err
    assert "'jump' is not among the training videos" in cli("eval", trained, "--data", root, status=2).err
    shutil.copytree(root / "test", root / "train")
    assert "only the class 'jump'" in train(root, run, status=2).err
    shutil.copytree(root / "test/jump", root / "train/sit")
    assert "no group can be held out" in train(root, run, "--validation-share", 0.2, status=2).err
    for file in root.glob("train/*/*"):
        file.write_text("no video")
    assert "none of the 2 training videos can be used" in train(root, run, status=2).err
    assert not run.exists()


@pytest.mark.parametrize("classes", [2, 5])
def test_the_baselines_regression_is_scikit_learns(classes):
    random = np.random.default_rng(classes)
    targets = np.minimum(random.integers(classes + 2, size=300), classes - 1)
    rows = random.normal(size=(300, 8)) + random.normal(size=(classes, 8))[targets]
    expected = LogisticRegression(C=0.1, class_weight="balanced", tol=1e-8).fit(rows, targets).predict_proba(rows)
    logits = np.c_[rows, np.ones(300)] @ logistic_regression(rows, targets)
    np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), expected, atol=1e-4)
