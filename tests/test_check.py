"""`check` on a planted example of each fault, and on clean models."""

import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import samplewise as sw
from samplewise.checking import processes
from tests import problems
from tests.processes import in_a_process
from tests.recipes import tiny
from tests.support import assert_same_bits, cli

PAD = 0


def serve(environment, *arguments):
    os.environ.update(environment)  # the trial in a new interpreter has to get one thread too
    processes.serve(*arguments)


@pytest.fixture(autouse=True)
def _forked(request, monkeypatch):
    """A check's process starts at once if it is forked. The command's tests, and the manual's, start a real one."""

    def run(command, env, **_):
        finished = in_a_process(serve, env, Path(command[-2]), int(command[-1]))
        return SimpleNamespace(returncode=finished.status, stderr=finished.err)

    if "command" not in request.node.name:
        monkeypatch.setattr(processes, "subprocess", SimpleNamespace(run=run))


class Tagger(nn.Module):
    def __init__(self, dropout=0.0, looks_ahead=False):
        super().__init__()
        self.embedding, self.drop = nn.Embedding(9, 6), nn.Dropout(dropout)
        self.rnn = nn.GRU(6, 6, batch_first=True, bidirectional=looks_ahead)
        self.out = nn.Linear(12 if looks_ahead else 6, 9)

    def forward(self, tokens):
        return self.out(self.rnn(self.drop(self.embedding(tokens)))[0])


def sentences():
    sw.setup(0)
    rows = [torch.randint(1, 9, (int(torch.randint(3, 30, ())),)) for _ in range(70)]
    return sw.Batches([(row[:-1], row[1:]) for row in rows], 32, collate=sw.pad(PAD))


def per_token(model, batch):
    logits = model(batch[0]).float()  # as mixed-precision code does; it must not cost the check its digits
    return sw.mean(F.cross_entropy(logits.transpose(1, 2), batch[1], reduction="none"), mask=batch[1] != PAD)


def points():
    sw.setup(0)
    inputs = torch.randn(70, 4)
    return inputs, inputs.sum(1, keepdim=True).sin()


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def scalar_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


class Noisy:
    def __init__(self, noise):
        self.points, self.noise = TensorDataset(*points()), noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, target = self.points[index]
        return inputs + self.noise(), target


def only(findings):
    [finding] = findings
    return finding


def test_a_clean_model_raises_no_alarm_and_is_left_as_it_was(capsys):
    data, model = sentences(), Tagger()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    learner = sw.Learner(torch.optim.AdamW(model.parameters()), lr=sw.cosine(0.01, over="9 steps", warmup="2 steps"))
    verdict = sw.check(model, per_token, data, learner)
    assert verdict and not verdict.notes
    assert verdict.distances["run again"] == verdict.distances["stopped and resumed"] == 0
    assert len(verdict.distances) == 4 and max(verdict.distances.values()) < 1e-9
    assert "the promises hold" in capsys.readouterr().out
    assert_same_bits(model.state_dict(), before)


def test_a_scalar_mean_over_examples_and_seeded_augmentation_raise_no_alarm():
    def collate(examples):
        return *default_collate(examples), [float(target.abs()) for _, target in examples]

    def objective(model, batch):
        return (torch.tensor(batch[2]) * (head(model(batch[0])) - batch[1])[:, 0] ** 2).mean()

    loader = DataLoader(Noisy(lambda: random.random() + np.random.rand()), 8, shuffle=True, collate_fn=collate)
    model, head = mlp(), nn.Linear(1, 1)
    verdict = sw.check(model, objective, loader, torch.optim.Adam([*model.parameters(), *head.parameters()], lr=1e-5))
    assert verdict and len(verdict.distances) == 4 and "a larger batch" in only(verdict.notes)


def test_a_scalar_mean_over_tokens_holds_behind_dropout_and_padding():
    def objective(model, batch):
        return F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], ignore_index=PAD)

    data = sentences()
    verdict = sw.check(Tagger(dropout=0.2, looks_ahead=True), objective, data)
    assert verdict and "drop (Dropout)" in verdict.notes[0] and "sees the padding" in verdict.notes[1]


def test_a_scalar_mean_over_randomly_masked_tokens_holds():
    def objective(model, batch):
        hidden = (torch.rand(batch[0].shape) < 0.3) & (batch[0] != PAD)
        return F.cross_entropy(model(batch[0].masked_fill(hidden, 1))[hidden], batch[0][hidden])

    verdict = sw.check(nn.Embedding(9, 9), objective, sentences())
    assert verdict and "drawn by the objective" in only(verdict.notes)


def test_batch_norm_and_draws_are_notes_that_name_their_layers():
    def objective(model, batch):
        return scalar_error(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    data = sw.Batches(points(), 16)
    verdict = sw.check(mlp(nn.BatchNorm1d(8), nn.Dropout()), objective, data)
    assert verdict and verdict.distances["whole against split"] > 1e-3 > 1e-6 > verdict.distances["on two workers"]
    statistics, draws = verdict.notes
    assert "1 (BatchNorm1d)" in statistics and "the objective, 2 (Dropout)" in draws


def test_padding_that_the_model_sees_is_a_note():
    data = sentences()
    verdict = sw.check(Tagger(looks_ahead=True), per_token, data)
    assert verdict and "sees the padding" in only(verdict.notes)


def test_examples_that_interact_break_a_promise():
    def objective(model, batch):
        return (model(batch[0] - batch[0].mean(0)) - batch[1])[:, 0] ** 2

    assert "depends on the other examples" in only(sw.check(mlp(), objective, sw.Batches(points(), 16)).broken)


def test_unseeded_randomness_is_placed():
    data = sw.Batches(Noisy(lambda: np.random.default_rng().random()), 16)
    assert "unseeded randomness in the data" in only(sw.check(mlp(), scalar_error, data).broken)


def test_state_outside_the_checkpoint_is_named():
    def objective(model, batch, clock):
        model[0].annealed.add(clock.steps)
        return scalar_error(model, (batch[0] * len(model[0].annealed), batch[1]))

    data, model = sw.Batches(points(), 16), mlp()
    model[0].annealed = set()
    assert "outside the checkpoint, likely model.0.annealed:" in only(sw.check(model, objective, data).broken)


def test_block_momentum_is_a_note():
    data, model = sw.Batches(points(), 16), mlp()
    learner = sw.Learner(torch.optim.SGD(model.parameters(), lr=0.1), sync=sw.BlockMomentum("2 steps"))
    verdict = sw.check(model, scalar_error, data, learner)
    assert verdict and "block momentum" in only(verdict.notes)


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(sw.UserError, match="cannot be copied"):
        sw.check(mlp(), scalar_error, (batch for batch in [points()]))
    with pytest.raises(sw.UserError, match="did not move"):
        sw.check(mlp(), lambda model, batch: 0 * scalar_error(model, batch), sw.Batches(points(), 16))


RECIPE = """
from dataclasses import dataclass
import numpy as np, torch, samplewise as sw

@dataclass(frozen=True)
class Settings(sw.Settings): ...

def train(run):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.bias, np.random.default_rng().random())
    trainer = run.trainer(model, lambda model, x: model(x)[:, 0] ** 2, torch.optim.SGD(model.parameters()))
    run.fit(trainer, run.batches(torch.randn(99, 1)), until="1M steps")
"""


def test_the_command_exits_with_1_for_a_broken_promise_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(RECIPE)
    assert "unseeded randomness in the initial weights" in cli("check", "mine.py", status=1).out
    assert {path.name for path in tmp_path.iterdir()} <= {"mine.py", "__pycache__"}


def test_a_mistake_in_the_recipe_is_no_broken_promise(tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE.replace("model(x)", "modle(x)"))
    err = cli("check", tmp_path / "mine.py", status=2).err
    assert 'mine.py", line 11' in err and err.count("NameError") == 1 and "engine" not in err


@pytest.mark.parametrize("recipe", ["gan", "ppo", "transformer"])
def test_the_command_passes_phases_an_own_loop_and_batches_by_length(recipe, tmp_path):
    flags, _ = tiny.make(recipe, tmp_path)
    out = cli("check", recipe, *flags).out
    assert "whole against split" in out and "the promises hold" in out


def test_a_scalar_metric_that_is_no_mean_is_named_even_behind_dropout():
    def objective(model, batch):
        scores = model(batch[0])[:, 0]
        return {"loss": (scores - batch[1][:, 0]) ** 2, "range": scores.max() - scores.min(), "mean": scores.mean()}

    verdict = sw.check(mlp(nn.Dropout()), objective, sw.Batches(points(), 16))
    assert "the metric 'range' differs with the micro-batch size" in only(verdict.broken)


class Annealing(sw.Callback):
    every, calls = "1 step", 0

    def on_period(self, trainer):
        self.calls += 1
        trainer.learners[0].scale = 1 / self.calls


def test_a_callback_that_saves_no_state_is_named():
    verdict = sw.check(mlp(), scalar_error, sw.Batches(points(), 16), callbacks=[Annealing()])
    assert "outside the checkpoint, likely Annealing.calls" in only(verdict.broken)


def test_what_never_ran_leaves_the_verdict_open_and_a_coupled_loss_or_a_thawed_layer_is_no_fault():
    model = problems.Towers()
    model.right.requires_grad_(False)
    callbacks = [sw.Every("1 step", lambda trainer: trainer.model.requires_grad_(True)), sw.Histograms("9 epochs")]
    objective = sw.whole_batch(problems.encode_pairs, problems.contrastive)
    verdict = sw.check(model, objective, sw.Batches(problems.pairs(), 8), callbacks=[*callbacks, sw.Plateau()])
    assert verdict and "the callback Histograms, the callback Plateau never ran" in only(verdict.inconclusive)
    assert "inconclusive" in str(verdict) and "the promises hold" not in str(verdict)


class Unshared(IterableDataset):
    def __iter__(self):
        return zip(*points(), strict=True)


def test_a_stream_that_each_loader_process_reads_whole_is_duplicated_data():
    verdict = sw.check(mlp(), scalar_error, DataLoader(Unshared(), 8, num_workers=2))
    assert "duplicated data: 50% of an epoch's batches" in only(verdict.broken)
