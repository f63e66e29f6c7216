"""A run folder answers only for its own job, and a fork or a roll-back follows the script."""

import json
import math
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import samplewise as sw
from samplewise.data import content
from tests.parallel.forks import on_workers
from tests.problems import mlp, regression, sgd, squared_error
from tests.support import assert_same_bits, logged


class Rows(Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(4) / 9, self.targets[index]


KINDS = {
    "tensors": lambda *columns: sw.Batches(columns, 8),
    "arrays": lambda *columns: sw.Batches(tuple(each.numpy() for each in columns), 8),
    "list": lambda *columns: sw.Batches([*zip(*columns, strict=True)], 8),
    "data set": lambda *columns: sw.Batches(Rows(*columns), 8),
    "mixture": lambda *columns: sw.Batches(sw.mix([Rows(*columns), Rows(*regression(16))], [1, 1]), 8),
    "loader": lambda *columns: DataLoader(TensorDataset(*columns), 8, shuffle=True),
    "batches": lambda *columns: [*zip(*(each.split(8) for each in columns), strict=True)],
}


def train(folder, data=None, until="4 steps", objective=squared_error, learner=sgd, **options):
    model = mlp()
    fit_options = {
        name: options.pop(name) for name in ("validation", "callbacks", "checkpoint_every") if name in options
    }
    trainer = sw.Trainer(model, objective, learner(model), run_dir=folder, **options)
    trainer.fit(sw.Batches(regression(32), 8) if data is None else data, until=until, **fit_options)
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_one_corrected_value_makes_other_data_and_rounding_does_not(kind, tmp_path):
    inputs, targets = regression(32)
    train(tmp_path, KINDS[kind](inputs, targets))
    train(tmp_path, KINDS[kind](inputs * (1 + 1e-7), targets), "5 steps")
    targets[17] += 0.1
    for until in ("5 steps", "9 steps"):
        with pytest.raises(sw.UserError, match="other examples"):
            train(tmp_path, KINDS[kind](inputs, targets), until)


@pytest.mark.parametrize(
    "fold",
    [
        lambda rows, kept: DataLoader(Subset(rows, kept), 8),
        lambda rows, kept: DataLoader(rows, 8, sampler=SubsetRandomSampler(kept)),
    ],
)
def test_the_next_fold_is_other_data(fold, tmp_path):
    train(tmp_path, fold(Rows(*regression(32)), range(24)))
    with pytest.raises(sw.UserError, match="other examples"):
        train(tmp_path, fold(Rows(*regression(32)), range(8, 32)))


def test_data_with_noise_that_cannot_be_seeded_still_resume(tmp_path):
    class Unseeded(Rows):
        def __getitem__(self, index):
            return self.inputs[index] + int.from_bytes(os.urandom(2)) / 1e5, self.targets[index]

    for until in ("2 steps", "4 steps"):
        assert train(tmp_path, sw.Batches(Unseeded(*regression(32)), 8), until).clock.steps == int(until[0])


def test_little_is_read_of_an_array_beyond_memory(tmp_path, monkeypatch):
    array = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.int32, (1 << 20, 1 << 10))
    read, add = [], content._Sketcher._add_part
    monkeypatch.setattr(content._Sketcher, "_add_part", lambda self, part: read.append(part.nbytes) or add(self, part))
    before = content.content_of(array)
    assert sum(read) <= array.nbytes / 100
    array[-1, 5] = 1
    assert not content.are_same(before, content.content_of(array))


def weighted(weight):
    return lambda model, batch: weight * squared_error(model, batch)


def helped(helper):
    return lambda model, batch: helper(squared_error(model, batch))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (squared_error, lambda model, batch: squared_error(model, batch).abs()),
        (weighted(1), weighted(2)),
        (helped(lambda errors: errors + 1), helped(lambda errors: errors * 2)),
    ],
)
def test_a_finished_run_refuses_another_objective_but_may_go_on_with_it(first, second, tmp_path):
    train(tmp_path, objective=first)
    train(tmp_path, objective=first)
    with pytest.raises(sw.UserError, match="another objective"):
        train(tmp_path, objective=second)
    assert train(tmp_path, objective=second, until="6 steps").clock.steps == 6


def plain(*rates, schedule=None):
    def build(model):
        groups = [
            {"params": part.parameters(), "lr": rate} for part, rate in zip((model[0], model[2]), rates, strict=True)
        ]
        optimizer = torch.optim.SGD(groups)
        return sw.Learner(optimizer, scheduler=schedule and schedule(optimizer))

    return build


def rates_of(trainer):
    return [group["lr"] * trainer.learners[0].scale for group in trainer.learners[0].optimizer.param_groups]


def test_an_edited_rate_is_used_and_a_finished_run_does_not_answer_for_it(tmp_path):
    train(tmp_path, learner=plain(0.1, 0.1))
    with pytest.raises(sw.UserError, match="other options for its optimizer"):
        train(tmp_path, learner=plain(0.1, 0.01))
    assert rates_of(train(tmp_path, learner=plain(0.1, 0.01), until="5 steps")) == [0.1, 0.01]
    assert rates_of(train(tmp_path, learner=plain(0.1, 0.01), until="5 steps")) == [0.1, 0.01]


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        (None, 1),
        (lambda optimizer: ExponentialLR(optimizer, 0.5), 0.5**6),
        (lambda optimizer: CosineAnnealingLR(optimizer, 12), 0.5),
    ],
)
def test_a_fork_follows_its_own_scheduler_and_rates(schedule, factor, tmp_path):
    train(tmp_path / "main", learner=plain(0.1, 0.1, schedule=lambda optimizer: ExponentialLR(optimizer, 0.9)))
    options = {"learner": plain(0.02, 0.04, schedule=schedule), "fork_from": tmp_path / "main"}
    train(tmp_path / "fork", until="5 steps", **options)
    assert rates_of(train(tmp_path / "fork", until="6 steps", **options)) == pytest.approx(
        [0.02 * factor, 0.04 * factor]
    )


def test_another_validation_set_starts_the_search_and_early_stopping_anew(tmp_path):
    inputs, targets = regression(32)
    train(tmp_path, validation=sw.Batches((inputs, targets), 8), until="3 epochs", callbacks=[sw.EarlyStopping(1)])
    harder = sw.Batches((inputs.repeat(2, 1), torch.cat([targets + 9, targets - 9])), 8)
    trainer = train(tmp_path, validation=harder, until="5 epochs", callbacks=[sw.EarlyStopping(1)])
    assert (
        trainer.clock.epochs == 5
        and json.loads((tmp_path / "summary.json").read_text())["best"]["metrics"]["loss"] > 80
    )


def test_a_fork_of_a_stopped_run_trains_on_and_has_its_own_patience(tmp_path):
    def options(loss):
        return {"validation": lambda: {"loss": loss}, "callbacks": [sw.EarlyStopping(2)], "until": "9 epochs"}

    assert train(tmp_path / "main", **options(1)).clock.epochs == 3
    assert train(tmp_path / "fork", fork_from=tmp_path / "main", **options(2)).clock.epochs == 6


def ruining(at):
    def ruin(trainer):
        if trainer.clock.steps == at:
            trainer.model[2].weight.data.mul_(1e200)

    return [sw.Every("1 step", ruin)]


@pytest.mark.filterwarnings("ignore::samplewise.SamplewiseWarning")
@pytest.mark.parametrize("keep", [1, 3])
def test_a_roll_back_and_a_fork_start_from_the_last_healthy_weights(keep, tmp_path):
    options = {"until": "40 steps", "checkpoint_every": "2 steps", "keep": keep}
    with pytest.raises(sw.RunError, match="step-000000004"):
        train(tmp_path / "main", callbacks=ruining(6), **options)
    expected = train(None, until="40 steps").model.state_dict()
    assert_same_bits(train(tmp_path / "fork", fork_from=tmp_path / "main", **options).model.state_dict(), expected)
    assert_same_bits(train(tmp_path / "main", **options).model.state_dict(), expected)


@pytest.mark.filterwarnings("ignore::samplewise.SamplewiseWarning")
def test_a_roll_back_keeps_the_best_checkpoint(tmp_path):
    def run(losses, callbacks):
        losses = iter(losses)
        train(
            tmp_path,
            until="10 epochs",
            validation=lambda: {"loss": next(losses, 5)},
            callbacks=callbacks,
            keep=2,
            checkpoint_every="4 steps",
        )

    with pytest.raises(sw.RunError):
        run([1, 2, 2, 0.5], ruining(16))
    run([], [])
    sw.load_weights(model := mlp(), tmp_path)
    assert_same_bits(model.state_dict(), train(None).model.state_dict())
    assert all(math.isfinite(line["metrics"]["loss"]) for line in logged(tmp_path))


@pytest.mark.filterwarnings("ignore::samplewise.SamplewiseWarning")
@pytest.mark.parametrize("link_tensors", [False, True])
def test_a_run_leaves_the_files_of_a_linked_checkpoint_and_survives_their_loss(link_tensors, tmp_path):
    def run(name, until):
        torch.manual_seed(0)
        return train(tmp_path / name, until=until, state={"teacher": nn.Linear(256, 256)}, checkpoint_every="1 step")

    run("first", "2 steps" if link_tensors else "1 step")
    ours, theirs = tmp_path / "second/checkpoints", tmp_path / "first/checkpoints"
    ours.mkdir(parents=True)
    for path in (max(theirs.glob("step-*")), *[theirs / "tensors"] * link_tensors):
        (ours / path.name).symlink_to(path)
    before = sorted(theirs.rglob("*"))
    run("second", "8 steps")
    assert sorted(theirs.rglob("*")) == before
    next(ours.glob("tensors/*")).unlink()
    assert run("second", "9 steps").resumed


def test_a_stream_that_has_shrunk_is_noticed(tmp_path):
    class Examples:
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            return zip(*(each[: self.count] for each in regression(80)), strict=True)

    def fit(count, until):
        model = mlp()
        batches = sw.Batches(Examples(count), 8, shuffle=False)
        sw.Trainer(model, squared_error, sgd(model), run_dir=tmp_path).fit(batches, until=until)

    fit(80, "6 steps")
    with pytest.raises(sw.UserError, match="48 examples"):
        fit(20, "9 steps")


def split_without_a_seed():
    sw.setup(0)
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    part, _ = torch.utils.data.random_split(TensorDataset(*regression(40)), [30, 10], generator)
    with pytest.raises(sw.UserError, match="the workers hold different training data") as refusal:
        sw.Trainer(model := mlp(), squared_error, sgd(model)).fit(sw.Batches(part, 8), until="1 step")
    return "random_split" in str(refusal.value)


def test_workers_that_have_split_their_data_differently_are_refused():
    assert on_workers(2, split_without_a_seed) == [True, True]
