import csv
import gc
import json
import shutil
import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import samplewise as sw
from samplewise.formats.image.images import read_image
from samplewise.formats.video import collective, volleyball
from samplewise.formats.video.scenes import Scenes, Window
from samplewise.recipes.group_activity import objective_with
from samplewise.recipes.group_activity.deployed import Deployed
from samplewise.recipes.group_activity.examples import Example, Examples, Training, collate, narrowed, varied
from samplewise.recipes.group_activity.geometry import describe, summarize
from samplewise.recipes.group_activity.model import GroupNetwork, Guess, PooledNetwork, both_ways, crop_network
from tests.formats.test_scenes import write_rows
from tests.recipes.tiny.group_activity import SMALL, write_matches, write_streets
from tests.support import assert_same, assert_same_bits, cli, logged, shared, weights_of


def train(run, data, *more, **options):
    flags = [*SMALL, "--validate-every", "20 steps", "--stride", 1 if (data / "videos").exists() else 10]
    return cli("train", "group-activity", "--run", run, "--data", data, *flags, *more, **options)


def scores(run, *more):
    return json.loads(cli("eval", run, "--json", *more).out)


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streets")
    train(folder / "run", write_streets(folder / "data"), "--validation-share", 0.15)
    return folder


@pytest.fixture(scope="module")
def matches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matches")
    train(folder / "run", write_matches(folder / "data"), "--no-augment", "--micro-batch", 4)
    return folder


def example_of(people, seed=0):
    random = np.random.RandomState(seed)
    corners = random.uniform(0, 300, (people, 5, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 90, (people, 5, 2))], -1).astype(np.float32)
    boxes[0, :2] = boxes[:, 4] = np.nan
    pictured = ~np.isnan(boxes[..., 0])
    crops = random.randint(0, 256, (pictured.sum(), 3, 8, 4), dtype=np.uint8)
    return Example(boxes, pictured, crops, seed % 3, random.randint(-1, 4, people))


def network():
    sw.setup(0, device="cpu")
    return GroupNetwork(3, 4, 6, 0.0, crop_network((8, 4), (4,), 6)).double()


def pooled_network():
    sw.setup(0, device="cpu")
    model = PooledNetwork(3, 4, 0.0).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


both_networks = pytest.mark.parametrize("network", [network, pooled_network])


def probabilities(model, *examples):
    return [guess.probabilities() for guess in model(*collate(list(examples))[:3])]


@both_networks
def test_shuffling_the_people_changes_nothing(network):
    model, example, order = network(), example_of(5), [3, 0, 4, 2, 1]
    crops = np.zeros((5, 5, 3, 8, 4), np.uint8)
    crops[example.pictured] = example.crops
    pictured = example.pictured[order]
    shuffled = Example(example.boxes[order], pictured, crops[order][pictured], 0, example.actions[order])
    group, people = probabilities(model, example)
    assert_same(probabilities(model, shuffled), [group, people[:, order]])


@pytest.mark.parametrize("count", [1, 3])
@both_networks
def test_padding_changes_nothing(network, count):
    model, example = network(), example_of(count)
    group, people = probabilities(model, example, example_of(7, seed=1))
    assert_same([group[:1], people[:1, :count]], probabilities(model, example))


@pytest.mark.parametrize("describe", [describe, summarize])
def test_the_features_ignore_the_cameras_zoom_and_aim(describe):
    boxes = torch.from_numpy(example_of(4).boxes)[None].double()
    seen = ~boxes[..., 0].isnan()
    assert_same(describe(3 * boxes + torch.tensor([50, -20, 50, -20]), seen), describe(boxes, seen))


def test_probabilities_are_averaged_over_the_steps_seen():
    guess = Guess(torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.01, 0.99]]).log(), torch.tensor([True, True, False]))
    torch.testing.assert_close(guess.probabilities(), torch.tensor([0.6, 0.4]))
    torch.testing.assert_close(guess.loss(torch.tensor(0)), -torch.tensor([0.9, 0.3]).log().mean())


def test_one_loop_for_both_directions_is_the_gru():
    gru, inputs = network().recurrent, torch.randn(7, 5, 6, dtype=torch.float64, requires_grad=True)
    ours, stock = both_ways(gru, inputs), gru(inputs)[0]
    assert_same(ours, stock)
    assert_same(*(torch.autograd.grad(each.sin().sum(), [inputs, *gru.parameters()]) for each in (ours, stock)))


def test_a_narrower_view_keeps_neighbours_with_their_actions():
    np.random.seed(0)
    example, counts = example_of(7)._replace(actions=np.arange(7)), set()
    places = example.boxes[:, 2, 0].argsort().argsort()
    for view in (narrowed(example) for _ in range(40)):
        np.testing.assert_equal(view.boxes, example.boxes[view.actions])
        assert (np.diff(places[view.actions]) == 1).all()
        counts.add(len(view.actions))
    assert counts == {2, 3, 4, 5}


@both_networks
def test_the_loss_is_the_group_mean_plus_the_weighted_person_mean_however_it_is_split(network):
    examples = [example_of(people, seed) for seed, people in enumerate([1, 6, 2, 4])]
    batch, expected = collate(examples), network()
    group, people = expected(*batch[:3])
    (group.loss(batch.activities).mean() + 0.3 * people.loss(batch.actions)[batch.actions >= 0].mean()).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    model = network()
    trainer = sw.Trainer(model, objective_with(0.3), torch.optim.SGD(model.parameters(), 0.1))
    trainer.step(collate(examples[:1]), collate(examples[1:]))
    assert_same(model.state_dict(), expected.state_dict())


def test_a_mirror_turns_boxes_crops_and_label_together():
    example, outcomes = example_of(2), set()
    for _ in range(20):
        other = varied(example, volleyball.LAYOUT)
        before, after = (each.boxes[:, 2, ::2].sum(1).argmax() for each in (example, other))
        np.testing.assert_equal(other.crops, example.crops if before == after else example.crops[..., ::-1])
        outcomes.add((bool(before == after), volleyball.ACTIVITIES[other.activity]))
    assert outcomes == {(True, "l_pass"), (False, "r_pass")}


def test_balance_draws_the_activities_equally_often(tmp_path):
    scenes = Scenes(collective.find_videos(write_streets(tmp_path, (1, 2, 3, 7), 9)), Window(1, 10))
    examples = Examples(scenes, np.arange(len(scenes)), None)
    for balance, waiting in {False: 9, True: 18}.items():
        drawn = Training(examples, collective.LAYOUT, balance=balance, augment=False)
        assert [collective.ACTIVITIES[drawn[index].activity] for index in range(36)].count("waiting") == waiting


def test_dense_crops_give_what_the_list_of_crops_does():
    model, batch = network(), collate([example_of(2), example_of(4, seed=1)])
    crops = torch.full((2, 4, 5, 3, 8, 4), 99, dtype=torch.uint8).index_put((batch.pictured,), batch.crops)
    expected = [guess.probabilities() for guess in model(*batch[:3])]
    assert_same(Deployed(model)(batch.boxes, crops, batch.pictured), expected)


def test_the_exported_model_labels_as_predict_does(streets, tmp_path):
    cli("export", streets / "run", "--out", tmp_path)
    cli("predict", streets / "run", "--out", tmp_path)
    clip = Scenes(collective.find_videos(streets / "data/annotations/5_annotations.txt"), Window(3, 10))[0]
    activities, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"boxes": clip.boxes[None]})
    names, row = (tmp_path / "activities.txt").read_text().split(), table(tmp_path / "groups.csv")[0]
    assert activities[0, names.index(row["activity"])] == pytest.approx(float(row["probability"]), abs=1e-4)


def test_it_learns_from_motion(streets, tmp_path):
    metrics = scores(streets / "run", "--confusion", tmp_path / "test.png")
    assert metrics["group_accuracy"] == 1 and metrics["person_accuracy"] > 0.9
    assert metrics["baseline_group_accuracy"] == 1 and metrics["baseline_person_accuracy"] > 0.9
    assert metrics["loss"] == pytest.approx(metrics["group_loss"] + metrics["person_loss"])
    assert read_image(tmp_path / "test.png").shape == read_image(streets / "run/pictures/confusion.png").shape
    facts = json.loads((streets / "run/facts.json").read_text())
    assert sorted(facts["training_videos"] + facts["validation_videos"]) == ["1", "2", "3", "4"]


@pytest.mark.parametrize(("model", "has_gru"), [("auto", False), ("recurrent", True)])
def test_only_the_recurrent_model_holds_videos_out_by_default(streets, tmp_path, model, has_gru):
    train(tmp_path, streets / "data", "--model", model)
    assert any(name.startswith("recurrent") for name in weights_of(tmp_path)) == has_gru
    assert bool(json.loads((tmp_path / "facts.json").read_text())["validation_videos"]) == has_gru
    assert scores(tmp_path)["group_accuracy"] == 1


def test_it_learns_from_crops(matches, tmp_path):
    metrics = scores(matches / "run")
    assert (metrics["group_accuracy"], metrics["person_accuracy"], metrics["baseline_group_accuracy"]) == (1, 1, 0.5)
    train(tmp_path, matches / "data", "--no-augment", "--pixels", "off")
    assert scores(tmp_path)["group_accuracy"] == 0.5


def test_it_resumes_to_the_same_bits_and_never_reads_the_social_columns(streets, tmp_path):
    train(tmp_path / "run", streets / "data", "--validation-share", 0.15, "--until", "5 steps")
    for file in (streets / "data/annotations").iterdir():
        rows = [[*row[:6], 0, row[7], 0] for row in map(str.split, file.read_text().splitlines())]
        write_rows(tmp_path / "data/annotations" / file.name, rows)
    train(tmp_path / "run", tmp_path / "data", "--until", "40 steps")
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(streets / "run"))


def test_two_workers_equal_one(matches, tmp_path):
    train(tmp_path, matches / "data", "--no-augment", "--micro-batch", 4, "--workers", 2, "--loaders", 1)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(matches / "run"), rtol=0, atol=1e-4)


def test_predict_needs_no_labels(streets, tmp_path):
    rows = [row.split() for row in (streets / "data/annotations/5_annotations.txt").read_text().splitlines()]
    file = write_rows(tmp_path / "new_annotations.txt", [[*row[:5], "?", "?", row[7], "?"] for row in rows])
    cli("predict", streets / "run", file, "--out", tmp_path / "out")
    groups, people = table(tmp_path / "out/groups.csv"), table(tmp_path / "out/people.csv")
    assert [list(row.values())[:3] for row in groups] == [["new", str(frame), "walking"] for frame in range(1, 81, 10)]
    assert sorted(list(row.values())[1:7] for row in people) == sorted([row[0], row[7], *row[1:5]] for row in rows)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["groups.csv", "people.csv"]


def test_predict_draws_on_the_test_frames(matches, tmp_path):
    cli("predict", matches / "run", "--out", tmp_path)
    assert [row["activity"] for row in table(tmp_path / "groups.csv")] == ["l_spike", "l_set"] * 4
    assert [row["action"] for row in table(tmp_path / "people.csv")[:4]] == ["spiking"] * 2 + ["standing"] * 2
    original = read_image(matches / "data/videos/4/10/10.jpg")
    change = abs(read_image(tmp_path / "frames/4/10.jpg").astype(int) - original).max(0)
    assert change[45:75, 10].mean() > 50 and change[10:25, 10:60].mean() > 50 and change[60:, 50:70].max() < 20


@pytest.mark.filterwarnings("always::samplewise.errors.SamplewiseWarning")
def test_missing_and_unfit_pictures_are_named(matches, tmp_path):
    data = shutil.copytree(matches / "data", tmp_path / "data")
    cli("predict", matches / "run", data, "--out", tmp_path / "out")
    before = (tmp_path / "out/groups.csv").read_text()
    Image.new("RGB", (64, 48)).save(data / "videos/4/20/21.jpg")
    refusal = cli("predict", matches / "run", data, "--out", tmp_path / "out", status=2)
    assert "21.jpg has 64x48 pixels" in refusal.err and (tmp_path / "out/groups.csv").read_text() == before
    shutil.rmtree(data / "videos/4/20")
    assert "1 of 8 clips have no picture" in cli("eval", matches / "run", "--data", data).err


def test_choosing_the_videos(streets, tmp_path):
    train(tmp_path, streets / "data", "--test-videos", 1, "--validation-videos", 2, 5, "--until", "1 step")
    facts = json.loads((tmp_path / "facts.json").read_text())
    assert (facts["training_videos"], facts["validation_videos"]) == (["3", "4", "6"], ["2", "5"])
    cli("predict", tmp_path, "--out", tmp_path / "out")
    assert {row["video"] for row in table(tmp_path / "out/groups.csv")} == {"1"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pixels", "on"], "no picture of any training clip"),
        (["--pixels", "on", "--model", "pooled"], "use --model recurrent"),
        (["--test-videos", 9], "names '9', which is not in the data"),
        (["--test-videos", 1, "--validation-videos", 1], "is in both"),
        (["--test-videos", 1, 2, 3, 4, 5, 6], "no labelled clip outside"),
        (["--person-weight", -1], "--person-weight=-1"),
    ],
)
def test_bad_settings(streets, tmp_path, flags, message):
    assert message in train(tmp_path / "run", streets / "data", *flags, status=2).err
    assert not (tmp_path / "run").exists()


def test_bad_data(streets, matches, tmp_path):
    run, data = streets / "run", streets / "data"
    assert "give --data" in cli("train", "group-activity", "--run", tmp_path / "run", status=2).err
    assert "no known layout" in train(tmp_path / "run", tmp_path, status=2).err
    assert "holds Volleyball data" in cli("eval", run, "--data", matches / "data", status=2).err
    assert "both give frame 1" in cli("predict", run, data, data, "--out", tmp_path, status=2).err
    assert "give --out a folder" in cli("predict", run, "--out", run / "new.json", status=2).err
    assert "trained on other data" in train(run, write_streets(tmp_path / "other", frames=9), status=2).err


@pytest.mark.usefixtures("streets")  # so that imports do not count
def test_the_heap_is_flat_at_ten_times_the_data(tmp_path):
    def peak(sequences):
        data, run = write_streets(tmp_path / f"data{sequences}", range(1, 1 + sequences), 40), tmp_path / f"{sequences}"
        gc.collect()
        tracemalloc.start()
        try:
            train(run, data, "--frames", 40, "--until", "2 steps", "--validation-share", 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # In the heap, the boxes of the larger set alone would take 2 MB.
    small, large = peak(3), peak(30)
    assert large - small < 200_000


def test_crops_of_the_public_sample():
    scenes = Scenes(volleyball.find_videos(shared("data", "volleyball_sample", "videos", "7", "38025")), Window(2))
    example = Examples(scenes, np.arange(1), (149, 41))[0]
    assert example.pictured.shape == (12, 2) and example.pictured.all()
    np.testing.assert_equal(example.crops[1], read_image(scenes.pictures_of(0)[1])[:, 382:531, 1054:1095])


def test_eval_scores_the_part_that_is_asked_for(streets):
    run = streets / "run"
    validations = [line["metrics"]["loss"] for line in logged(run) if line["split"] == "validation"]
    assert any(scores(run, "--split", "validation")["loss"] == pytest.approx(loss) for loss in validations)
    assert len({scores(run, "--split", part)["loss"] for part in ("train", "validation", "test")}) == 3


def test_a_videos_name_never_becomes_a_formula(streets, tmp_path):
    shutil.copy(streets / "data/annotations/1_annotations.txt", tmp_path / "=1+1_annotations.txt")
    cli("predict", streets / "run", tmp_path, "--out", tmp_path / "out")
    assert {row["video"] for name in ("groups", "people") for row in table(tmp_path / f"out/{name}.csv")} == {"'=1+1"}
    cli("predict", streets / "run", tmp_path, "--out", tmp_path / "out/a.tsv")
    assert (tmp_path / "out/a.people.tsv").read_text() == (tmp_path / "out/people.csv").read_text().replace(",", "\t")
