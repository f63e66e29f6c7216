"""Ordinary PyTorch habits work, or are refused at once."""

import copy

import pytest
import schedulefree
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader, TensorDataset

import samplewise as sw
from samplewise.parallel import process
from tests.optimizers import Sharpness
from tests.problems import mlp, regression, sgd, squared_error
from tests.support import assert_same, assert_same_bits, logged, weights_of

BATCHES = sw.Batches(regression(40), 10)


def plain_loop(model, optimizer, batches, objective=squared_error, after_step=lambda step: None):
    for step, batch in enumerate(batches, start=1):

        def closure(batch=batch):
            optimizer.zero_grad()
            objective(model, batch).mean().backward()

        closure()
        optimizer.step(closure) if isinstance(optimizer, Sharpness) else optimizer.step()
        after_step(step)


@pytest.mark.parametrize("pieces", [1, 2])
def test_an_outlier_that_would_spoil_batch_norm_is_skipped(pieces):
    model, (inputs, targets) = mlp(noisy=True).float(), (part.float() for part in regression(8))
    before, inputs[5, 0] = copy.deepcopy(model.state_dict()), 9.96921e36  # NetCDF's fill value
    with pytest.warns(sw.SamplewiseWarning, match=r"buffer 1\.running_var is not finite at step 1"):
        sw.Trainer(model, squared_error, sgd(model)).step(
            *zip(inputs.chunk(pieces), targets.chunk(pieces), strict=True)
        )
    assert_same_bits(model.state_dict(), before)


def test_a_buffer_that_grows_without_end_is_refused():
    def objective(model, batch):
        model.seen = torch.cat([model.seen, batch[1]])
        return squared_error(model, batch)

    model = mlp()
    model.register_buffer("seen", torch.zeros(0).double())
    with pytest.raises(sw.UserError, match="'seen' changes its shape in every forward pass"):
        sw.Trainer(model, objective, sgd(model)).step(regression(3), regression(3))


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_the_average_keeps_a_spectral_norm_of_one_and_a_mask_of_zeros_and_ones(normalise):
    model = mlp()
    normalise(model[0])
    trainer = sw.Trainer(model, squared_error, torch.optim.Adam(model.parameters(), 0.1), average="9 steps")
    pruning = sw.Every("8 steps", lambda _: prune.l1_unstructured(model[2], "weight", 2))
    trainer.fit(BATCHES, until="20 steps", callbacks=[pruning])
    with trainer.evaluating():
        model(regression()[0])
        assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(1, abs=1e-3)
        assert sorted(model[2].weight_mask.flatten().tolist()) == [0] * 4 + [1] * 4


def test_every_kind_of_parameter_is_averaged():
    model, outside = nn.ParameterDict({"complex": torch.ones((), dtype=torch.complex128)}), nn.Parameter(torch.ones(()))
    optimizer, history = torch.optim.SGD([model["complex"], outside], 0.1), []
    trainer = sw.Trainer(model, lambda model, _: (model["complex"] - 1j).abs() + outside, optimizer, average="1 step")
    for _ in range(2):
        trainer.step(torch.ones(1))
        history.append([model["complex"].item(), outside.item()])
    with trainer.evaluating():
        expected = [(first + 2 * second) / 3 for first, second in zip(*history, strict=True)]
        assert [model["complex"].item(), outside.item()] == pytest.approx(expected)


def replace_moment(model, optimizer):
    optimizer.state[model[3].bias]["exp_avg"] = torch.ones(1, dtype=torch.float64)


def restart_count(model, optimizer):
    optimizer.state[model[3].bias]["step"] = torch.tensor(0.0)


def swap_data(model, optimizer):
    model[3].weight.data = model[3].weight.data / 2
    optimizer.state[model[3].weight]["exp_avg"].data = torch.zeros(1, 16, dtype=torch.float64)


def replace_layer(model, optimizer):
    model[3].bias = optimizer.param_groups[0]["params"][-1] = nn.Parameter(torch.ones(1, dtype=torch.float64))


@pytest.mark.parametrize("driver", ["fit", "step"])
@pytest.mark.parametrize(
    "change",
    [
        replace_moment,
        restart_count,
        swap_data,
        replace_layer,
        lambda model, optimizer: optimizer.state.pop(model[3].weight),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: optimizer.state[model[3].bias]["step"].zero_(),
        lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda model, optimizer: model.to(memory_format=torch.channels_last),
        lambda model, optimizer: model[0].requires_grad_(False),
        lambda model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.6), maximize=True),
        lambda model, optimizer: optimizer.register_step_post_hook(
            lambda *_: model[3].bias.data.zero_() is None or None
        ),
    ],
)
def test_the_fused_path_follows_torch_after_any_change(change, driver):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1), nn.Flatten(0)).double()
        return model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)

    batches = sw.Batches((torch.randn(24, 3, 3, 3).double(), torch.randn(24).double()), 4)
    (reference, stock), (model, optimizer) = build(), build()
    plain_loop(reference, stock, batches.epoch(), after_step=lambda step: step == 4 and change(reference, stock))
    trainer = sw.Trainer(model, squared_error, optimizer)
    if driver == "fit":
        trainer.fit(batches, until="1 epoch", callbacks=[sw.Every("4 steps", lambda _: change(model, optimizer))])
    for batch in batches.epoch() if driver == "step" else ():
        trainer.step(batch)
        if trainer.clock.steps == 4:
            change(model, optimizer)
    assert_same(model.state_dict(), reference.state_dict())


def test_a_parameter_that_outgrows_its_state_gets_torchs_own_error():
    def objective(model, batch, clock):
        if clock.steps == 3:
            model.weight.data = torch.zeros(100_000, 16)
        return model(batch).sum(1)

    trainer = sw.Trainer(model := nn.Embedding(10, 16), objective, torch.optim.Adam(model.parameters()))
    with pytest.raises(RuntimeError, match="size"):
        trainer.fit(sw.Batches(torch.arange(10), 2), until="5 steps")


def test_a_closure_sees_the_weights_as_the_optimizer_has_moved_them():
    model, reference = mlp(), mlp()
    sw.Trainer(model, squared_error, Sharpness(model.parameters())).fit(
        sw.Batches(regression(40), 10, 3), until="1 epoch"
    )
    plain_loop(reference, Sharpness(reference.parameters()), BATCHES.epoch())
    assert_same(model.state_dict(), reference.state_dict())


def test_a_schedule_free_optimizer_is_evaluated_and_saved_in_eval_mode(tmp_path):
    def run(folder, until, **options):
        optimizer = schedulefree.AdamWScheduleFree((model := mlp()).parameters(), 0.05)
        trainer = sw.Trainer(model, squared_error, optimizer, run_dir=tmp_path / folder)
        return trainer, trainer.fit(BATCHES, until=until, **options)

    run("stopped", "3 steps", validation=BATCHES)
    trainer, metrics = run("stopped", "2 epochs", validation=BATCHES)
    run("whole", "2 epochs")
    assert_same_bits(weights_of(tmp_path / "stopped"), weights_of(tmp_path / "whole"))

    optimizer = schedulefree.AdamWScheduleFree((reference := mlp()).parameters(), 0.05)
    optimizer.train()
    plain_loop(reference, optimizer, [*BATCHES.epoch(0), *BATCHES.epoch(1)])
    optimizer.eval()
    assert_same(weights_of(tmp_path / "whole"), reference.state_dict())
    assert_same(metrics["loss"], squared_error(reference, regression(40)).mean().item())
    trainer.load_best()
    assert trainer.evaluate(BATCHES)["loss"] == min(
        line["metrics"]["loss"] for line in logged(tmp_path / "stopped")[1::2]
    )


def with_scheduler(build, until="3 epochs", callback=None, saved=False, **options):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    scheduler = build(optimizer)
    trainer = sw.Trainer(model, squared_error, optimizer, state={"scheduler": scheduler} if saved else None, **options)
    trainer.fit(BATCHES, until=until, callbacks=[sw.Every("1 epoch", lambda _: callback(scheduler))] * bool(callback))


def test_a_scheduler_that_nobody_steps_or_saves_is_refused(tmp_path):
    with pytest.raises(sw.UserError, match=r"nobody steps the optimizer's StepLR.*scheduler=scheduler"):
        with_scheduler(lambda optimizer: StepLR(optimizer, 1), until="1 step")
    with pytest.raises(sw.UserError, match="nobody has stepped the StepLR in 12 updates"):
        with_scheduler(lambda optimizer: StepLR(optimizer, 1), callback=lambda _: None)
    with pytest.raises(sw.UserError, match="stays at 0;"):
        with_scheduler(lambda optimizer: LambdaLR(optimizer, lambda step: step / 9), "2 steps", lambda _: None)
    with pytest.raises(sw.UserError, match="StepLR is in no checkpoint"):
        with_scheduler(lambda optimizer: StepLR(optimizer, 1), callback=StepLR.step, run_dir=tmp_path / "unsaved")
    with_scheduler(lambda optimizer: StepLR(optimizer, 1), callback=StepLR.step, saved=True, run_dir=tmp_path / "saved")


def test_a_group_above_the_given_rate_is_named_and_logged(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": 1e-5}, {"params": model[2].parameters()}], 1e-3
    )
    with pytest.warns(sw.SamplewiseWarning, match="group 0 at 1, group 1 at 100 times the rate given"):
        learner = sw.Learner(optimizer, lr=1e-4)
    sw.Trainer(model, squared_error, learner, run_dir=tmp_path).fit(BATCHES, until="1 step")
    assert [logged(tmp_path)[0]["metrics"][name] for name in ("lr", "lr/group1")] == pytest.approx([1e-4, 1e-2])


def test_a_pretrained_part_wakes_but_a_teacher_and_frozen_layers_do_not():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)).eval()
    teacher, lora = copy.deepcopy(base).requires_grad_(False), peft.LoraConfig(fan_in_fan_out=True)
    trunk = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).requires_grad_(False)).eval()
    parts = {"teacher": teacher, "student": peft.get_peft_model(base, lora), "trunk": trunk}
    model = nn.ModuleDict(parts | {"layer": nn.BatchNorm1d(2).eval()})
    sw.Trainer(model, squared_error, torch.optim.SGD(model.parameters()))
    assert all(each.training for each in model.student.modules()) and trunk[0].training
    assert not any(each.training for each in (*teacher.modules(), trunk[1], model.layer))


def test_the_micro_batches_of_bfloat16_parameters_add_up_in_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    trainer = sw.Trainer(model, lambda model, batch: model(batch)[:, 0], torch.optim.SGD(model.parameters(), 0))
    trainer.step(*torch.ones(512, 1, 1, dtype=torch.bfloat16))
    assert trainer.learners[0].last_update["gradient_norm"] == 1  # a sum in bfloat16 stops at 256
    assert model.weight.grad.dtype is torch.bfloat16


NARROW_OPTIMIZERS = [
    lambda weights: torch.optim.AdamW(weights, 2e-5),
    lambda weights: torch.optim.Adagrad(weights, 1e-4),
    lambda weights: torch.optim.RMSprop(weights, 2e-5),
    lambda weights: schedulefree.AdamWScheduleFree(weights, 2e-5),
    lambda weights: sw.Learner(torch.optim.SGD(weights, 1e-4, momentum=0.5), clip=sw.TensorNorm(1)),
    lambda weights: sw.Learner(torch.optim.SGD(weights, 1e-4), sync=sw.BlockMomentum("3 steps")),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", NARROW_OPTIMIZERS)
def test_16_bit_weights_follow_the_float32_run_through_a_resume(build, dtype, tmp_path):
    def train(dtype, *limits):
        for limit in limits:
            model = nn.Linear(64, 1, bias=False, dtype=dtype)
            model.weight.data.copy_(torch.arange(64) / 128)
            optimizer, folder = build([model.weight]), tmp_path / f"{dtype}{len(limits)}"
            trainer = sw.Trainer(model, lambda model, x: model(x.to(model.weight))[:, 0], optimizer, run_dir=folder)
            trainer.fit(sw.Batches(torch.ones(4, 64), 4), until=f"{limit} steps")
        return model.weight.detach()

    wide = train(torch.float32, 150)
    assert (wide.to(dtype) != torch.arange(64) / 128).float().mean() > 0.2
    assert_same_bits(train(dtype, 60, 150), train(dtype, 150))
    assert (train(dtype, 150) == wide.to(dtype)).float().mean() > 0.95


def test_a_16_bit_weight_that_the_script_changes_keeps_that_change():
    model = nn.Linear(2, 1, bias=False).bfloat16()
    trainer = sw.Trainer(model, lambda model, x: model(x)[:, 0], torch.optim.SGD(model.parameters(), 1e-6))
    for _ in range(2):
        model.weight.data[0, 0] = 3
        trainer.step(torch.ones(1, 2).bfloat16())
        model.weight.data[0, 0] = 5
        trainer.step(torch.ones(1, 2).bfloat16())
        assert model.weight[0, 0] == 5


def test_the_seed_is_that_of_torch_manual_seed_unless_setup_has_given_one(monkeypatch):
    monkeypatch.setattr(process, "_process", type(process._process)())
    for seed in (1, 2):
        torch.manual_seed(seed)
        model, state = nn.Linear(1, 1), torch.get_rng_state()
        assert sw.Trainer(model).seed == seed and torch.equal(state, torch.get_rng_state())
    sw.setup(7)
    torch.manual_seed(3)
    assert sw.Trainer(model).seed == 7


@pytest.mark.parametrize("micro_size", [None, 4])
def test_a_generator_in_the_state_resumes(micro_size, tmp_path):
    def train(folder, until, seed=1):
        generator, model = torch.Generator().manual_seed(seed), mlp()

        def objective(model, batch):
            return squared_error(model, batch) * torch.rand(len(batch[0]), generator=generator)

        trainer = sw.Trainer(model, objective, sgd(model), run_dir=tmp_path / folder, state={"noise": generator})
        batches = sw.Batches(regression(40), 10, micro_size)
        trainer.fit(batches, until=until, validation=batches)
        return model.state_dict()

    train("resumed", "3 steps")
    assert_same_bits(train("resumed", "7 steps"), whole := train("whole", "7 steps"))
    assert not torch.equal(train("other", "7 steps", seed=2)["0.bias"], whole["0.bias"])


def test_a_run_without_any_gradient_is_refused():
    with pytest.raises(sw.UserError, match="at step 1, no learner's parameter got a gradient"):
        trainer_of(lambda model, batch: squared_error(model, batch).detach()).fit(BATCHES, until="3 steps")
    with pytest.raises(sw.UserError, match="ever got a gradient"):
        sw.Trainer(model := mlp().requires_grad_(False), squared_error, sgd(model)).fit(BATCHES, until="3 steps")


def shifting(queue, rows):
    queue.copy_(torch.cat([rows, queue])[: len(queue)])


def overwriting(queue, rows):
    queue[: len(rows)] = rows


@pytest.mark.parametrize("write", [shifting, overwriting])
def test_a_queue_is_refused_only_if_the_batch_is_split(write):
    def objective(model, batch):
        write(model.queue, batch[0])
        return squared_error(model, batch)

    (model := mlp()).register_buffer("queue", torch.zeros(20, 4).double())
    with pytest.raises(sw.UserError, match="'queue' takes a row for each example"):
        sw.Trainer(model, objective, sgd(model)).fit(sw.Batches(regression(40), 10, 5), until="1 step")
    sw.Trainer(model, objective, sgd(model)).fit(BATCHES, until="2 steps")


def trainer_of(objective=squared_error, **options):
    return sw.Trainer(model := mlp(), objective, sgd(model), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": DataLoader(TensorDataset(*regression(5)), 8, drop_last=True)}, "validation data are empty"),
        ({"validation": {"a": BATCHES, "b": []}}, "validation data 'b' are empty"),
        ({"validation": BATCHES, "best": "accuracy"}, "no metric 'accuracy'"),
        ({"validation": {"dev": BATCHES}, "best": "loss"}, "did you mean 'dev/loss'"),
        ({"validation": BATCHES, "callbacks": [sw.EarlyStopping(metric="f1")]}, "no metric 'f1'"),
    ],
)
def test_a_validation_that_cannot_work_is_refused_before_training(options, message):
    trainer = trainer_of()
    with pytest.raises(sw.UserError, match=message):
        trainer.fit(BATCHES, until="2 epochs", **options)
    assert trainer.clock.steps == 0


def test_a_wrong_name_for_a_functions_metric_costs_no_training(tmp_path):
    with pytest.raises(sw.UserError, match="did you mean 'bleu'"):
        trainer_of(run_dir=tmp_path).fit(BATCHES, until="2 epochs", validation=lambda: {"bleu": 1}, best="max blue")
    trainer = trainer_of(run_dir=tmp_path)
    assert trainer.clock.steps == 4
    trainer.fit(BATCHES, until="2 epochs", validation=lambda: {"bleu": 1}, best="bleu")
    assert [line["clock"]["steps"] for line in logged(tmp_path) if line["split"] == "validation"] == [4, 8]


def test_a_metric_that_only_a_later_batch_has_may_pick_the_best():
    def objective(model, batch):
        return {"loss": squared_error(model, batch)} | ({"short_error": 1.0} if len(batch[0]) < 10 else {})

    validation = sw.Batches(regression(15), 10)
    assert trainer_of(objective).fit(BATCHES, until="1 step", validation=validation, best="short_error")["short_error"]
