import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import samplewise as sw
from samplewise.recipes.flow import mixture
from samplewise.recipes.flow.model import Flow
from tests.recipes.tiny.flow import SMALL, two_clusters, write
from tests.support import assert_same, assert_same_bits, cli, logged, shared, weights_of


def bent_flow(columns, layers=4, components=1):
    """A flow that is far from the Gaussian that it starts as."""
    torch.manual_seed(0)
    flow = Flow(columns, layers, hidden=8, bins=5, components=components).requires_grad_(False)
    flow.start_as_gaussian(torch.randn(50, columns).double().cumsum(1) * 3 + 10)
    for parameter in flow.parameters():
        parameter.normal_(0, 0.3)
    return flow


def train(data, run, *options, status=0):
    return cli("train", "flow", "--data", data, "--run", run, *SMALL, *options, status=status)


def nll(run, *options):
    return json.loads(cli("eval", run, "--json", *options).out)["nll"]


def predicted(*arguments):
    header, *lines = cli("predict", *arguments).out.splitlines()
    return header, np.loadtxt(lines, delimiter=",", ndmin=2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "rows.csv", two_clusters(800))


@pytest.fixture(scope="module")
def trained(data):
    train(data, data.with_name("run"))
    return data.with_name("run")


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_it_inverts_in_the_tails_too(columns):
    flow = bent_flow(columns)
    noise = torch.randn(500, columns).double() * 3
    torch.testing.assert_close(flow.to_noise(flow.from_noise(noise))[0], noise, rtol=0, atol=1e-9)


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_the_log_determinant_is_the_jacobians(columns):
    flow = bent_flow(columns)
    for row in flow.from_noise(torch.randn(4, columns).double() * 3):
        jacobian = torch.autograd.functional.jacobian(lambda row: flow.to_noise(row[None])[0][0], row)
        torch.testing.assert_close(flow.to_noise(row[None])[1][0], jacobian.logdet())


@pytest.mark.parametrize(("columns", "points", "components"), [(1, 5000, 1), (2, 400, 1), (2, 400, 3)])
def test_the_density_integrates_to_one_and_has_its_samples_mean(columns, points, components):
    flow = bent_flow(columns, layers=2, components=components)
    samples = flow.sample((torch.randn(20_000, columns).double(), torch.rand(20_000).double()))
    axes = [torch.linspace(each.min() - 2, each.max() + 2, points).double() for each in samples.T]
    density = flow(grid := torch.cartesian_prod(*axes).view(-1, columns)).exp()
    assert ((density @ grid / density.sum() - samples.mean(0)).abs() < 0.03 * samples.std(0)).all()
    assert float(density.sum() * math.prod(axis[1] - axis[0] for axis in axes)) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("most_products", [0, 10**6])
def test_a_new_flow_is_the_mixture_that_the_criterion_picks(monkeypatch, most_products):
    monkeypatch.setattr(mixture, "_MOST_PRODUCTS", most_products)
    rows = torch.tensor(two_clusters(600)) @ torch.tensor([[1.0, 3], [0, 1]]).double()
    best, _ = max(mixture.mixtures(rows), key=lambda fit: fit[1])
    assert sorted(best.means[:, 0].tolist()) == pytest.approx([-5, 5], abs=0.2)
    parts = torch.distributions.MultivariateNormal(best.means, scale_tril=best.roots)
    expected = (parts.log_prob(rows[:, None]) + best.shares.log()).logsumexp(1)
    flow = Flow(2, 2, 8, 5, components=2)
    flow.start_as_gaussian(rows)
    flow.start_as(best)
    torch.testing.assert_close((flow(rows), best.log_density(rows)), (expected, expected))


def test_a_trained_density_integrates_to_one_in_the_datas_units(trained, tmp_path):
    points = np.stack(np.meshgrid(np.arange(-20, 20, 0.2), np.arange(850, 1150, 3.0)), axis=-1).reshape(-1, 2)
    _, rows = predicted(trained, write(tmp_path / "grid.csv", points))
    assert np.exp(rows[:, 2]).sum() * 0.2 * 3 == pytest.approx(1, abs=0.01)


def test_it_comes_close_to_the_true_density(trained):
    entropy = math.log(2 * math.pi * math.e * 20) + math.log(2)  # one Gaussian is 0.94 worse
    assert nll(trained) == pytest.approx(entropy, abs=0.25)


def test_eval_agrees_with_the_scores_of_the_test_rows(data, trained):
    header, rows = predicted(trained, data)
    assert header == "length,wait,log_density"
    np.testing.assert_array_equal(rows[:, :2], two_clusters(800))
    rule = sw.HoldOut(**json.loads((trained / "facts.json").read_text())["hold_out"])
    test = rule.rows(sw.HoldOut.keys(rows[:, :2]))["test"]
    assert 160 < len(test) < 240 and nll(trained) == pytest.approx(-rows[test, 2].mean())


@pytest.mark.filterwarnings("default::samplewise.errors.SamplewiseWarning")
def test_another_file_is_scored_whole_with_its_columns_found_by_name(trained, tmp_path):
    rows = two_clusters(10, seed=1)
    swapped = write(tmp_path / "swapped.csv", rows[:, ::-1], "Wait,Length")
    scored = predicted(trained, write(tmp_path / "bare.csv", rows, header=""))[1]
    finished = cli("eval", trained, "--json", "--data", swapped)
    assert json.loads(finished.out)["nll"] == pytest.approx(-scored[:, 2].mean())
    assert "all 10 examples" in finished.err


def test_samples_resemble_the_data_and_follow_the_seed(trained):
    header, rows = predicted(trained, "--count", 2000)
    assert (header, rows.shape) == ("length,wait", (2000, 2))
    assert (abs(abs(rows[:, 0]) - 5) < 3).mean() > 0.9
    assert (rows[:, 1].mean(), rows[:, 1].std()) == pytest.approx((1000, 20), abs=4)
    np.testing.assert_array_equal(predicted(trained, "--count", 3)[1].round(6), rows[:3].round(6))
    assert not np.allclose(predicted(trained, "--count", 3, "--seed", 1)[1], rows[:3])


def test_the_plot_shows_two_clusters_along_the_axis_asked_for(trained, tmp_path):
    def dark_pixels(*options):
        cli("predict", trained, "--out", tmp_path / "density.png", *options)
        red, _, blue, _ = np.array(Image.open(tmp_path / "density.png"), dtype=int)[:, :440].transpose(2, 0, 1)
        return np.nonzero(blue - red > 90)

    def has_gap(places):
        return np.diff(np.unique(places)).max() > 40

    assert [has_gap(places) for places in dark_pixels()] == [False, True]
    assert [has_gap(places) for places in dark_pixels("--axes", "wait", "length")] == [True, False]


@pytest.mark.parametrize("columns", [1, 3])
def test_other_numbers_of_columns_train_and_plot(tmp_path, columns):
    data = write(tmp_path / "rows.csv", np.random.default_rng(0).normal(size=(400, columns)), header="")
    train(data, tmp_path / "run", "--until", "3 steps")
    assert nll(tmp_path / "run") == pytest.approx(columns * math.log(2 * math.pi * math.e) / 2, abs=0.3)
    cli("predict", tmp_path / "run", data, "--out", tmp_path / "density.png")
    assert Image.open(tmp_path / "density.png").size == (550, 420)


@pytest.mark.parametrize(("name", "gaussian"), [("moons", 1.88), ("blobs", 4.25)])
def test_the_built_in_data_need_no_file(tmp_path, name, gaussian):
    cli("train", "flow", "--built-in", name, "--run", tmp_path, *SMALL)
    assert nll(tmp_path) < gaussian - 0.2


def test_resuming_gives_the_same_bits_even_from_a_spreadsheets_copy(data, trained, tmp_path):
    copy = tmp_path / "copy.csv"
    copy.write_text("\ufeffGeyser\r\n" + data.read_text().replace(",", ";").replace(".", ","), encoding="utf-8")
    train(data, tmp_path / "run", "--until", "50 steps")
    assert "left out as titles" in train(copy, tmp_path / "run", "--until", "100 steps").err
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(trained))
    assert logged(tmp_path / "run") == logged(trained)


def test_any_split_of_the_batch_gives_the_same_weights(data, tmp_path):
    train(data, tmp_path / "whole", "--until", "5 steps")
    train(data, tmp_path / "split", "--until", "5 steps", "--micro-batch", 7, "--workers", 2)
    assert_same(weights_of(tmp_path / "split"), weights_of(tmp_path / "whole"))


def test_changed_data_are_refused_on_resume(trained, tmp_path):
    assert "other data" in train(write(tmp_path / "other.csv", two_clusters(800, seed=1)), trained, status=2).err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\n3,5\n", (), "has 2 examples"),
        ("a,b\n" + "".join(f"{row},7\n" for row in range(20)), (), "'b' is 7 in every training row"),
        ("a,b\n1,2\n3,NA\n", (), "line 3: the value of 'b' is missing"),
        ("a,b\n1,2\n", ("--columns", "c"), "no column 'c'"),
        ("a,b\n1,2\n", ("--test-every", 1), "--test-every"),
    ],
)
def test_bad_data_get_a_message_and_leave_no_run(tmp_path, content, options, message):
    (tmp_path / "bad.csv").write_text(content)
    assert message in train(tmp_path / "bad.csv", tmp_path / "run", *options, status=2).err
    assert not (tmp_path / "run").exists()


def test_bad_predictions_get_a_message(data, trained, tmp_path):
    other = write(tmp_path / "other.csv", two_clusters(3), "length,width")
    assert "no column 'wait'" in cli("predict", trained, other, status=2).err
    assert "would be replaced" in cli("predict", trained, "--out", data, status=2).err
    assert "did you mean" in cli("predict", trained, "--out", tmp_path / "a.png", "--axes", "wiat", status=2).err


def test_old_faithful(tmp_path):
    header, *rows = shared("data", "old_faithful", "faithful.csv").read_text().splitlines(keepends=True)
    # The published baselines test on every fourth row.
    (tmp_path / "train.csv").write_text("".join([header, *(row for at, row in enumerate(rows) if at % 4 != 3)]))
    (tmp_path / "test.csv").write_text("".join([header, *rows[3::4]]))
    cli("train", "flow", "--data", tmp_path / "train.csv", "--test-every", 0, "--run", tmp_path / "run")
    assert nll(tmp_path / "run", "--data", tmp_path / "test.csv") <= 4.15
