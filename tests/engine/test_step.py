"""What the step decides once gives the bits of deciding it anew each time."""

import inspect
import math
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import samplewise as sw
from tests import problems
from tests.problems import mlp, regression, squared_error
from tests.support import assert_same_bits, logged


def with_metrics(model, batch):
    errors = squared_error(model, batch)
    return {"loss": sw.mean(errors, mask=batch[1] > 0.8), "worst": sw.perplexity(errors)}


def draws_late(model, batch, clock):
    return squared_error(model, batch) * (np.random.rand() if clock.steps > 5 else 1)


def draws_once(model, batch, clock):
    return squared_error(model, batch) * (random.random() if clock.steps == 8 else 1)


def has_a_nan(model, batch, clock):
    return squared_error(model, batch) * (math.nan if clock.steps == 7 else 1)


def leaves_a_layer_out(model, batch, clock):
    return squared_error(model if clock.steps % 5 != 3 else lambda inputs: model[0](inputs).sum(1), batch)


def gains_a_term(model, batch, clock):
    return squared_error(model, batch) if clock.steps < 7 else squared_error(model, batch) + sw.mean(model(batch[0]))


def thaws_a_layer(model, batch, clock):
    model[0].requires_grad_(clock.steps >= 5)
    return squared_error(model, batch)


LEARNERS = [
    lambda groups: sw.Learner(torch.optim.Adam(groups), clip=sw.GlobalNorm(0.5)),
    lambda groups: sw.Learner(
        torch.optim.SGD(groups), lr=sw.per_sample(sw.linear(1e-3, over="9 epochs")), momentum=sw.half_life("30 samples")
    ),
]


@pytest.mark.parametrize("build", LEARNERS)
@pytest.mark.parametrize(
    "objective",
    [squared_error, with_metrics, draws_late, draws_once, has_a_nan, leaves_a_layer_out, gains_a_term, thaws_a_layer],
)
def test_same_bits_and_logs(tmp_path, monkeypatch, build, objective):
    def run(folder, *more_callbacks):
        model, data = mlp(noisy=True).float(), sw.Batches(tuple(part.float() for part in regression()), 8)
        learner = build([{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.0005}])
        callbacks = [sw.Plateau(min_delta=9), sw.Every("13 steps", lambda _: model[1].requires_grad_(False))]
        with warnings.catch_warnings(action="ignore", category=sw.SamplewiseWarning):
            sw.Trainer(model, objective, learner, run_dir=tmp_path / folder).fit(
                data,
                until="6 epochs",
                validation=data,
                validate_every="2 epochs",
                report_every="3 steps",
                callbacks=[*callbacks, *more_callbacks],
            )
        return model.state_dict(), learner.optimizer.state_dict()["state"]

    decided_once = run("once")
    # A callback makes the engine look at everything again.
    assert_same_bits(decided_once, run("anew", sw.Every("1 step", lambda trainer: None)))
    assert logged(tmp_path / "once") == logged(tmp_path / "anew")


@pytest.mark.parametrize("objective", [squared_error, with_metrics, gains_a_term])
def test_reading_all_sums_in_one_transfer_gives_the_same_run(objective):
    def run(device):
        model, data = mlp(noisy=True).float(), sw.Batches(tuple(part.float() for part in regression()), 8, 3)
        trainer = sw.Trainer(model, objective, problems.sgd(model, clip=sw.GlobalNorm(0.5)), device=device)
        return trainer.fit(data, until="2 epochs", validation=data), model.state_dict()

    # Any device but the plain CPU takes an accelerator's way of reading.
    torch.testing.assert_close(run("cpu:0"), run("cpu"))


def test_a_data_set_that_draws_does_not_cost_a_second_pass():
    model, calls = mlp(), []
    trainer = sw.Trainer(model, lambda *given: calls.append(1) or squared_error(*given), problems.sgd(model))
    trainer.fit(sw.Batches(problems.Augmented(), 4), until="9 steps")
    assert len(calls) == 9


@pytest.mark.parametrize("micro_size", [None, 3])
def test_a_reader_gets_from_fit_to_backward_in_six_frames_of_four_files(micro_size):
    model, stacks = mlp(), []
    model[0].weight.register_hook(lambda _: stacks.append([Path(frame.filename) for frame in inspect.stack(0)]))
    sw.Trainer(model, squared_error, problems.sgd(model)).fit(sw.Batches(regression(), 8, micro_size), until="1 step")
    ours = [file for file in stacks[0] if file.is_relative_to(Path(sw.__file__).parent)]
    assert len(ours) <= 6
    assert len(set(ours)) <= 4
