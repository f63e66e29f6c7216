import copy
import math

import pytest
import torch
from torch import nn, optim

import samplewise as sw
from samplewise import torch_private
from samplewise.learners import fused
from tests.problems import mlp, regression, squared_error
from tests.support import assert_same

FUSED = [
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.Adam, {"weight_decay": 0.01}),
    (optim.Adam, {"amsgrad": True, "betas": (0.5, 0.6)}),
    (optim.AdamW, {"lr": 0.01}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "weight_decay": 0.01}),
]
OTHERS = [
    (optim.RMSprop, {"momentum": 0.5, "eps": 1e-3}),
    (optim.Adadelta, {}),
    (optim.NAdam, {}),
    (optim.Adam, {"fused": False}),
]


class Branching(nn.Module):
    """Channels-last, with a branch that only some steps use."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.sometimes, self.output = nn.Linear(5, 5), nn.Linear(5, 1)

    def forward(self, images):
        hidden = self.convolution(images).tanh().mean((2, 3))
        return self.output(self.sometimes(hidden) if len(images) % 2 else hidden)[:, 0] ** 2


def against_stock(kind, options, dtype, device="cpu"):
    """Return whether the stock `step` was spared, after checking that the results are its own."""
    model = Branching().to(device, dtype)
    reference = copy.deepcopy(model)
    ours, stock = (
        kind(
            [
                {"params": each.convolution.parameters(), "lr": 0.02},
                {"params": [*each.sometimes.parameters(), *each.output.parameters()]},
            ],
            **options,
        )
        for each in (model, reference)
    )
    learner, stock_steps = sw.Learner(ours, clip=sw.GlobalNorm(0.05)), []
    learner._stock_step = lambda *_: stock_steps.append(ours.step())
    trainer = sw.Trainer(model, lambda model, images: model(images), learner, device=device)
    for size in (5, 4, 4, 3, 6, 7):
        images = torch.randn(size, 3, 4, 4, dtype=dtype, device=device)
        trainer.step(images)
        stock.zero_grad()
        reference(images).mean().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
        stock.step()
    tolerance = {"rtol": 0, "atol": 1e-12 if dtype is torch.float64 else 1e-5, "check_device": False}
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerance)
    states = [{key: state for key, state in each.state_dict()["state"].items() if state} for each in (ours, stock)]
    torch.testing.assert_close(*states, **tolerance)
    assert ours.state_dict()["param_groups"] == stock.state_dict()["param_groups"]
    return not stock_steps


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "options"), FUSED + OTHERS)
def test_results_and_state_are_the_stock_optimizers(kind, options, dtype):
    assert against_stock(kind, options, dtype) == ((kind, options) in FUSED)


def test_a_momentum_that_starts_at_zero_and_returns_to_it_gives_the_stock_optimizers_weights():
    def weights(fused):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.02, fused=fused)
        learner = sw.Learner(optimizer, momentum=lambda clock: 0.9 * (clock.steps % 6 > 2))
        sw.Trainer(model, squared_error, learner).fit(sw.Batches(regression(), 8), until="12 steps")
        return model.state_dict()

    assert_same(weights(None), weights(False))


def test_a_torch_without_the_kernel_falls_back(monkeypatch):
    monkeypatch.setattr(torch_private, "fused_kernel", lambda name: None)
    monkeypatch.setattr(fused, "_kernel_agrees", fused._kernel_agrees.__wrapped__)
    assert not against_stock(optim.Adam, {}, torch.float64)


def test_optimizer_hooks_run():
    model, calls = mlp(), []
    optimizer = optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    sw.Trainer(model, squared_error, optimizer).step(regression())
    assert calls == [1]


def test_lbfgs_gets_its_closure():
    model, reference, batch = mlp(), mlp(), regression()
    sw.Trainer(model, squared_error, optim.LBFGS(model.parameters(), max_iter=4)).fit(
        sw.Batches(batch, 37, 5), until="1 step"
    )
    stock = optim.LBFGS(reference.parameters(), max_iter=4)

    def closure():
        stock.zero_grad()
        loss = squared_error(reference, batch).mean()
        loss.backward()
        return loss

    stock.step(closure)
    assert_same(model.state_dict(), reference.state_dict())


def on_constant_slope(sizes, kind=optim.SGD, slope=(1.0,), options=None, **settings):
    """Step on a loss whose gradient is `slope` for every sample, and return the weights and the learner."""
    model = nn.Linear(len(slope), 1, bias=False).double()
    nn.init.zeros_(model.weight)
    learner = sw.Learner(kind(model.parameters(), **options or {}), **settings)
    trainer = sw.Trainer(model, lambda model, batch: model(batch)[:, 0], learner)
    for size in sizes:
        trainer.step(torch.tensor(slope, dtype=torch.float64).expand(size, -1))
    return model.weight[0].tolist(), learner


@pytest.mark.parametrize("sizes", [[64], [16] * 4, [1, 63]])
def test_a_rate_per_sample_ignores_the_batch_size(sizes):
    assert on_constant_slope(sizes, lr=sw.per_sample(0.01))[0] == pytest.approx([-0.64])


@pytest.mark.parametrize("sizes", [[64], [16] * 4, [1, 63]])
def test_a_half_life_is_a_momentum_with_unit_gain(sizes):
    _, learner = on_constant_slope(sizes, lr=0.1, momentum=sw.half_life("32 samples"))
    (state,) = learner.optimizer.state.values()
    assert state["momentum_buffer"].item() == pytest.approx(0.75)


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
def test_unit_gain_settles_on_the_plain_step(kind):
    def last_step(**settings):
        return on_constant_slope([8] * 61, kind, **settings)[0][0] - on_constant_slope([8] * 60, kind, **settings)[0][0]

    plain = {"alpha": 0.5} if kind is optim.RMSprop else {}
    assert last_step(lr=0.1, momentum=sw.half_life("16 samples"), **plain) == pytest.approx(-0.1, rel=1e-6)


def test_adams_betas_ignore_a_short_batch():
    _, learner = on_constant_slope([32, 32, 3], optim.Adam, betas=(0.9, sw.half_life("32 samples")))
    assert learner.optimizer.param_groups[0]["betas"] == (0.9, 0.5)


def test_an_optimizer_may_ask_for_the_samples():
    class Counting(optim.SGD):
        def step(self, closure=None, samples=0):
            seen.append(samples)

    seen = []
    on_constant_slope([5, 3], Counting)
    assert seen == [5, 3]


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (sw.GlobalNorm(1), [-0.6, 0.8]),
        (sw.GlobalNorm(10), [-3, 4]),
        (sw.TensorNorm(2.5), [-1.5, 2]),
        (sw.Value(3.5), [-3, 3.5]),
        (lambda gradients: [gradient.sign() for gradient in gradients], [-1, 1]),
    ],
)
def test_clipping_sees_the_mean_gradient(clip, expected):
    assert on_constant_slope([7], slope=(3.0, -4.0), lr=1.0, clip=clip)[0] == pytest.approx(expected)


def test_groups_keep_their_ratios():
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1e-4, "weight_decay": 0}]
    learner = sw.Learner(optim.AdamW(groups), lr=lambda clock: 0.5 + clock.steps, weight_decay=0.2)
    trainer = sw.Trainer(model, squared_error, learner)
    for _ in range(2):
        trainer.step(regression())
    assert [
        group[name] for group in learner.optimizer.param_groups for name in ("lr", "weight_decay")
    ] == pytest.approx([1.5, 0.2, 0.15, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": sw.per_sample(0.1)}, "divides out"),
        ({"beta": 0.9}, "did you mean 'betas'"),
        ({"betas": 0.9}, "a pair"),
        ({"clip": 1.0}, r"sw.GlobalNorm\(1.0\)"),
        ({"until": "5 min"}, "wall time"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(sw.UserError, match=message):
        sw.Learner(optim.Adam(mlp().parameters()), **settings)


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (sw.constant(2, warmup="10 steps"), {0: 0, 5: 1, 99: 2}),
        (sw.piecewise(3, {"20 steps": 1, "10 steps": 2}, warmup="2 steps"), {1: 1.5, 9: 3, 10: 2, 20: 1}),
        (sw.step_decay(1, 0.1, at=["1 epoch", "25 steps"]), {9: 1, 10: 0.1, 25: 0.01}),
        (sw.exponential(1, 0.5, every="10 steps"), {5: 0.5**0.5, 20: 0.25}),
        (sw.exponential(1, 0.5, every="0.1 epochs", staircase=True), {0: 1, 3: 0.125}),
        (sw.inverse_time(1, 1, every="10 steps", staircase=True), {9: 1, 19: 0.5}),
        (sw.inverse_sqrt(1, warmup="4 steps"), {2: 0.5, 4: 1, 16: 0.5}),
        (sw.linear(1, over="10 steps", final=0.5), {0: 1, 5: 0.75, 50: 0.5}),
        (
            sw.cosine(1, over="10 epochs", warmup="80 samples"),
            {5: 0.25, 20: 1, 40: (1 + math.sqrt(0.5)) / 2, 100: 0, 200: 0},
        ),
    ],
)
def test_schedules(schedule, values):
    assert {step: schedule(sw.Clock(step, 2 * step, 4 * step, step / 10)) for step in values} == pytest.approx(values)
