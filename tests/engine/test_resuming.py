"""A resume restores the run as it had become, and a divergence costs no good state."""

import json
import math
import signal
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune

import samplewise as sw
from tests.problems import mlp, regression, sgd, squared_error
from tests.support import assert_same, assert_same_bits, cli, logged, weights_of

BATCHES = sw.Batches(regression(40), 10, 5)


def at(step, change):
    return sw.Every("1 step", lambda trainer: trainer.clock.steps == step and change(trainer))


def thaw(trainer):
    trainer.model[0].requires_grad_(True)


def add_group(trainer):
    thaw(trainer)
    trainer.learners[0].optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.002})


def join_group(trainer):
    thaw(trainer)
    trainer.learners[0].optimizer.param_groups[0]["params"].append(trainer.model[0].weight)


def prune_head(trainer):
    prune.l1_unstructured(trainer.model[4], "weight", 0.5)


def prune_for_good(trainer):
    prune_head(trainer)
    prune.remove(trainer.model[4], "weight")


def widen_head(trainer):
    for parameter in trainer.model[4].parameters():
        parameter.data = torch.cat([parameter.data, -parameter.data])
        trainer.learners[0].optimizer.state.pop(parameter)


def add_buffer(trainer):
    trainer.model[4].register_buffer("history", torch.arange(3.0))


def calm_dropout(trainer):
    trainer.model[2].eval()


def first_output(model, batch):
    return (model(batch[0]).view(len(batch[0]), -1)[:, 0] - batch[1]) ** 2


@pytest.mark.parametrize(
    "change", [thaw, add_group, join_group, prune_head, prune_for_good, widen_head, add_buffer, calm_dropout]
)
def test_what_a_callback_has_changed_stays_changed(tmp_path, change):
    def run(folder, until):
        model = mlp(noisy=True)
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam((model if change is thaw else model[1:]).parameters(), 0.01)
        learner = sw.Learner(optimizer, lr=sw.linear(0.01, over="20 steps"))
        trainer = sw.Trainer(model, first_output, learner, run_dir=tmp_path / folder, average="3 steps")
        trainer.fit(BATCHES, until=until, callbacks=[at(3, change)])
        return model.state_dict(), weights_of(tmp_path / folder)

    run("stopped", "5 steps")
    assert_same_bits(run("stopped", "9 steps"), run("whole", "9 steps"))


def test_an_edited_script_decides_what_is_frozen(tmp_path):
    for until, is_frozen in (("4 steps", True), ("8 steps", False)):
        trainer = sw.Trainer(model := mlp(), squared_error, sgd(model), run_dir=tmp_path)
        model[0].requires_grad_(not is_frozen)
        trainer.fit(BATCHES, until=until)
        assert torch.equal(model[0].weight, mlp()[0].weight) == is_frozen


def lower_rate(trainer):
    trainer.learners[0].optimizer.param_groups[0]["lr"] /= 3


@pytest.mark.parametrize(
    "between", [sw.Trainer.load_best, add_group, prune_head, lower_rate, lambda t: (t.load_best(), t.save())]
)
def test_code_between_two_fits_counts_once(tmp_path, between):
    def script(folder, fails_at=None):
        model = mlp(noisy=True)
        model[0].requires_grad_(False)
        trainer = sw.Trainer(model, squared_error, sgd(model[1:]), run_dir=tmp_path / folder)
        trainer.fit(BATCHES, until="2 epochs", validation=BATCHES)
        between(trainer)
        fail = at(fails_at, lambda _: 1 / 0)
        trainer.fit(BATCHES, until="4 epochs", validation=BATCHES, checkpoint_every="1 step", callbacks=[fail])
        return model.state_dict()

    with pytest.raises(ZeroDivisionError):
        script("stopped", fails_at=11)
    assert_same_bits(script("stopped"), script("whole"))


@pytest.mark.filterwarnings("ignore:.*(quantization|reduce_range|ao\\.).*")
@pytest.mark.parametrize("micro_size", [None, 5])
def test_quantization_observers_take_their_shapes_and_resume(tmp_path, micro_size):
    def run(folder, until):
        model = nn.Sequential(quantization.QuantStub(), *mlp().float(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
        batches = sw.Batches(tuple(part.float() for part in regression(40)), 10, micro_size)
        trainer = sw.Trainer(model, squared_error, sgd(model), run_dir=tmp_path / folder, average="2 steps")
        return trainer.fit(batches, until=until, validation=batches, validate_every="4 steps"), model.state_dict()

    first = run("stopped", "4 steps")[0]
    metrics, weights = run("whole", "16 steps")
    assert_same_bits(run("stopped", "16 steps"), (metrics, weights))
    assert metrics["loss"] < first["loss"]
    assert weights["1.weight_fake_quant.scale"].shape == (8,)
    assert all(value.isfinite().all() for value in weights.values())


def test_optimizer_state_follows_the_names_and_other_parameters_are_refused(tmp_path):
    def run(folder, until, layers):
        model = nn.Sequential(*mlp()[:2], nn.Linear(8, 8), nn.Linear(8, 8), *mlp()[2:]).double().requires_grad_(False)
        optimizer = torch.optim.Adam([p for layer in layers for p in model[layer].requires_grad_().parameters()])
        sw.Trainer(model, squared_error, optimizer, run_dir=tmp_path / folder).fit(BATCHES, until=until)
        return model.state_dict()

    run("stopped", "3 steps", [2, 3])
    assert_same(run("stopped", "6 steps", [3, 2]), run("whole", "6 steps", [2, 3]))
    with pytest.raises(sw.UserError, match=r"3\.weight: in parameter group 0 in the run, in no optimizer here"):
        run("whole", "9 steps", [2, 4])


class KeepsFloat32(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            exact = self.state[parameter].setdefault("exact", parameter.detach().float())
            parameter.copy_(exact.sub_(parameter.grad.float(), alpha=1e-3))


def test_float32_state_of_bfloat16_weights_stays_float32(tmp_path):
    def run(folder, until):
        optimizer = KeepsFloat32((model := mlp().bfloat16()).parameters())
        batches = sw.Batches(tuple(part.bfloat16() for part in regression()), 10)
        sw.Trainer(model, squared_error, optimizer, run_dir=tmp_path / folder).fit(batches, until=until)
        return optimizer.state_dict()["state"]

    run("stopped", "3 steps")
    assert_same_bits(run("stopped", "6 steps"), run("whole", "6 steps"))


def train(folder, until="8 steps", lr=0.05, dtype=torch.float32, callbacks=(), **options):
    optimizer = torch.optim.SGD((model := mlp().to(dtype)).parameters(), lr, momentum=0.5)
    trainer = sw.Trainer(model, squared_error, optimizer, run_dir=folder, **options)
    batches = sw.Batches(tuple(part.to(dtype) for part in regression(40)), 10)
    trainer.fit(batches, until=until, checkpoint_every="2 steps", callbacks=callbacks)
    return trainer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"precision": "bf16"}, "precision was fp32 in the run, which goes on in bf16"),
        ({"dtype": torch.float64}, "type of 0.weight was torch.float32"),
    ],
)
def test_a_changed_precision_is_named(tmp_path, change, message):
    train(tmp_path, "4 steps", callbacks=[at(2, lower_rate)])
    train(tmp_path, "6 steps")  # that the run has lowered its own rate is no change
    with pytest.warns(sw.SamplewiseWarning, match=message):
        assert train(tmp_path, **change).learners[0].last_update["lr"] == 0.05 / 3


def status(folder):
    return json.loads((folder / "summary.json").read_text())["status"]


def test_an_edited_rate_is_followed_and_one_that_the_run_lowered_is_kept(tmp_path):
    train(tmp_path, "4 steps", callbacks=[at(2, lower_rate)])
    assert train(tmp_path, "6 steps").learners[0].last_update["lr"] == 0.05 / 3
    assert train(tmp_path, lr=0.001).learners[0].last_update["lr"] == 0.001


def test_the_checkpoint_that_a_divergence_names_is_there_with_keep_1(tmp_path):
    def objective(model, batch, clock):
        return squared_error(model, batch) * (torch.nan if clock.steps >= 10 else 1)

    model = mlp()
    trainer = sw.Trainer(model, objective, sgd(model), run_dir=tmp_path, keep=1)
    with warnings.catch_warnings(action="ignore"), pytest.raises(sw.RunError, match="step-000000005"):
        trainer.fit(sw.Batches(regression(), 8), until="99 steps", checkpoint_every="5 steps")
    assert (tmp_path / "checkpoints/step-000000005").is_dir()


def test_after_a_divergence_a_lower_rate_goes_on_from_a_healthy_checkpoint(tmp_path):
    def ramp_up(trainer):
        trainer.learners[0].scale = 10

    quietly = warnings.catch_warnings(action="ignore", category=sw.SamplewiseWarning)
    with quietly, pytest.raises(sw.RunError, match=r"lower the learning rate.*last healthy checkpoint, step-0000000"):
        train(tmp_path, "900 steps", lr=0.2, callbacks=[at(9, ramp_up)])
    assert status(tmp_path) == "diverged"
    trainer = train(tmp_path, "90 steps", lr=0.002)
    assert trainer.learners[0].optimizer.param_groups[0]["lr"] == 0.002
    assert logged(tmp_path)[-1]["metrics"]["loss"] < 1
    assert list(tmp_path.glob("checkpoints/diverged-*"))


@pytest.mark.parametrize("spoils_weights", [True, False])
def test_what_is_not_finite_is_never_saved(tmp_path, spoils_weights):
    def spoil(trainer):
        weight = trainer.model[0].weight
        (weight.data if spoils_weights else trainer.learners[0].optimizer.state[weight]["momentum_buffer"])[0] = (
            math.nan
        )

    with pytest.raises(sw.RunError, match=r"0\.weight is not finite after step 8, so it was not saved"):
        train(tmp_path / "run", callbacks=[at(8, spoil)])
    assert not (tmp_path / "run/model.safetensors").exists()
    assert_same_bits(train(tmp_path / "run").model.state_dict(), train(tmp_path / "whole").model.state_dict())


def test_a_rate_that_is_not_finite_never_reaches_the_weights():
    learner = sw.Learner(torch.optim.SGD((model := mlp()).parameters()), lr=lambda clock: math.nan)
    with pytest.raises(sw.RunError, match="learning rate is nan at step 1"):
        sw.Trainer(model, squared_error, learner).fit(BATCHES, until="1 step")
    assert_same_bits(model.state_dict(), mlp().state_dict())


def test_a_parameter_that_holds_infinities_on_purpose_is_saved(tmp_path):
    model = mlp()
    model.forbidden = nn.Parameter(torch.tensor([0, -math.inf]))
    sw.Trainer(model, squared_error, sgd(model), run_dir=tmp_path).fit(BATCHES, until="1 step")
    assert weights_of(tmp_path)["forbidden"].tolist() == [0, -math.inf]


@pytest.mark.parametrize("until", ["3 epochs", "1 epoch", "3 steps"])
def test_a_signal_does_not_wait_for_the_validation_which_a_resume_makes_up(tmp_path, until):
    def run(folder, signals=False):
        def objective(model, batch):
            if signals and not model.training:
                validated.append(signal.raise_signal(signal.SIGTERM) if not validated else None)
            return squared_error(model, batch)

        trainer = sw.Trainer(model := mlp(), objective, sgd(model), run_dir=tmp_path / folder)
        callbacks = [sw.Plateau(min_delta=9), sw.Every("1 epoch", lower_rate)]
        trainer.fit(BATCHES, until=until, validation=BATCHES, callbacks=callbacks)
        return model.state_dict()

    validated = []
    with pytest.raises(sw.Interrupted):
        run("stopped", signals=True)
    assert len(validated) == 1
    assert_same_bits(run("stopped"), run("whole"))
    assert logged(tmp_path / "stopped") == logged(tmp_path / "whole")


def test_a_fork_takes_the_whole_state_and_leaves_the_other_run_alone(tmp_path):
    train(tmp_path / "first", "6 steps", average="2 steps")
    before = {path: path.read_bytes() for path in (tmp_path / "first").rglob("*") if path.is_file()}
    whole = train(tmp_path / "whole", "12 steps", average="2 steps")
    for name, origin in (("newest", "first"), ("earlier", "first/checkpoints/step-000000004")):
        for until in ("9 steps", "12 steps"):  # the second call resumes the fork itself
            fork = train(tmp_path / name, until, average="2 steps", fork_from=tmp_path / origin)
        assert_same_bits(weights_of(tmp_path / name), weights_of(tmp_path / "whole"))
        assert fork.clock == whole.clock
    assert before == {path: path.read_bytes() for path in before}


def test_a_fork_may_have_another_rate_seed_and_data(tmp_path):
    first = train(tmp_path / "first", "6 steps", dtype=torch.float64)
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.001, momentum=0.5)
    fork = sw.Trainer(model, squared_error, optimizer, run_dir=tmp_path / "fork", fork_from=tmp_path / "first", seed=7)
    assert_same_bits(optimizer.state_dict()["state"], first.learners[0].optimizer.state_dict()["state"])
    fork.fit(sw.Batches(regression(20), 10), until="8 steps")
    assert [(line["clock"]["steps"], line["metrics"]["lr"]) for line in logged(tmp_path / "fork")] == [(8, 0.001)]
    with pytest.raises(sw.UserError, match="holds no checkpoint"):
        train(None, fork_from=tmp_path / "absent")


RECIPE = """
from dataclasses import dataclass
import torch, samplewise as sw

@dataclass(frozen=True)
class Settings(sw.Settings):
    lr: float = 1.2

def train(run):
    model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
    optimizer = torch.optim.SGD(model.parameters(), run.settings.lr)
    trainer = run.trainer(model, lambda model, x: (model(x)[:, 0] - x.sum(1)) ** 2, optimizer)
    run.fit(trainer, run.batches(inputs), until="300 steps")
"""


def test_the_command_line_takes_a_lower_rate_only_after_a_divergence(tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE)
    command = ["train", tmp_path / "mine.py", "--run", tmp_path / "run", "--checkpoint-every", "2 steps"]
    assert "last healthy checkpoint" in cli(*command, status=1).err
    cli(*command, "--lr", 0.1)
    assert logged(tmp_path / "run")[-1]["metrics"]["loss"] < 1e-6
    assert "--lr: 0.1 in the run" in cli(*command, "--lr", 0.2, status=2).err
