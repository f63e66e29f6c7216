"""The update rules as plain optimizers, with no trainer."""

import copy
import io

import pytest
import torch
from torch import nn

import samplewise as sw
from samplewise import torch_private
from samplewise.learners import rules
from tests.compat.replay import CASES, Affine, assert_follows, flat, micro_batches, row_loss
from tests.support import assert_same, assert_same_bits

RULES = [getattr(rules, name) for name in rules.__all__]
each_rule = pytest.mark.parametrize("rule", RULES)


def tensors(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype)) for shape in shapes]


def descend(optimizer, steps, parameters=None):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(parameter.sin().sum() for parameter in parameters or optimizer.param_groups[0]["params"]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("name_ftrl", lambda parameters: rules.Ftrl(parameters, 0.3)),
        ("name_rmsprop", lambda parameters: rules.ClassicRMSProp(parameters, 0.05)),
        ("adagrad_plain", lambda parameters: rules.NormalizedAdagrad(parameters, 0.2, normalize=False)),
    ],
)
def test_a_plain_loop_follows_the_original(name, build):
    case, model, results = CASES[name], Affine(), []
    optimizer = build(model.parameters())
    for call in case["runs"][0]:
        optimizer.zero_grad()
        getattr(row_loss(model, *micro_batches(call)), case["loss"])().backward()
        optimizer.step()
        results.append({"params": flat(model)})
    assert_follows(results, case["runs"][0], case["atol"])


@each_rule
def test_each_parameter_moves_as_it_would_alone(rule):
    """Their groups, shapes and precisions differ, and one joins late."""
    together = [*tensors((3, 2), (), (4,)), *tensors((5,), dtype=torch.float32)]
    alone = copy.deepcopy(together)
    optimizer = rule([{"params": together[:1], "lr": 0.02}, {"params": together[1:]}], lr=0.01)
    descend(optimizer, 2, [together[0], *together[2:]])
    descend(optimizer, 3, together)
    for parameter, rate, steps in zip(alone, [0.02, 0.01, 0.01, 0.01], [5, 3, 5, 5], strict=True):
        descend(rule([parameter], lr=rate), steps)
    assert_same_bits(together, alone)


@each_rule
def test_needs_no_private_kernel(rule, monkeypatch):
    descend(rule(expected := tensors((3, 2), (4,))), 3)
    monkeypatch.setattr(torch_private, "foreach", lambda name: torch_private._each(getattr(torch.Tensor, name)))
    descend(rule(actual := tensors((3, 2), (4,))), 3)
    assert_same(actual, expected)


@each_rule
def test_state_survives_torch_save(rule):
    optimizer = rule(parameters := tensors((3, 2), (4,)))
    descend(optimizer, 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    restored = rule(copies := copy.deepcopy(parameters))
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    descend(optimizer, 3)
    descend(restored, 3)
    assert_same_bits(copies, parameters)


@each_rule
def test_takes_a_closure_and_leaves_the_gradient_alone(rule):
    (weight,) = tensors((4,))
    before = weight.detach().clone()

    def closure():
        (loss := weight.square().sum()).backward()
        return loss

    assert rule([weight]).step(closure) == before.square().sum()
    assert_same_bits(weight.grad, 2 * before)
    assert not torch.equal(weight, before)


@each_rule
def test_a_zero_gradient_gives_no_nan(rule):
    (weight,) = tensors((4,), dtype=torch.float32)
    weight.grad = torch.zeros(4)
    rule([weight], **({"initial_accumulator_value": 0.0} if rule is rules.Ftrl else {})).step()
    assert weight.isfinite().all()


@each_rule
def test_sparse_gradients(rule):
    """A lazy rule treats each row as a parameter of its own; the others see zeros."""
    (table,), (dense,) = tensors((4, 2)), tensors((4, 2))
    rows = [nn.Parameter(row.clone()) for row in table.detach()]
    optimizers = [rule(parameters, lr=0.1) for parameters in ([table], [dense], rows)]
    for lookup in ([0, 1, 1], [2], [0, 2]):
        for optimizer in optimizers:
            optimizer.zero_grad()
        looked_up = nn.functional.embedding(torch.tensor(lookup), table, sparse=True)
        torch.cat([looked_up, dense[lookup], torch.stack([rows[row] for row in lookup])]).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(table, torch.stack(rows) if rule.is_lazy else dense)


@pytest.mark.parametrize(
    ("rule", "stock", "settings"),
    [
        (rules.LazyMomentum, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (rules.LazyAdadelta, torch.optim.Adadelta, {"rho": 0.8, "eps": 1e-3}),
        (rules.ClassicAdam, torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 0.0}),
    ],
)
def test_agrees_with_pytorch_where_the_rules_coincide(rule, stock, settings):
    ours, theirs = tensors((3, 2)), tensors((3, 2))
    descend(rule(ours, lr=0.1, **settings), 6)
    descend(stock(theirs, lr=0.1, **settings), 6)
    assert_same(ours, theirs)


def test_fsadagrads_velocity_rests_without_momentum():
    optimizer = rules.FSAdaGrad(parameters := tensors((4,)))
    descend(optimizer, 2)
    velocity = optimizer.state[parameters[0]]["velocity"].clone()
    optimizer.param_groups[0]["betas"] = (0.0, 0.999)
    descend(optimizer, 2)
    assert_same_bits(optimizer.state[parameters[0]]["velocity"], velocity)


def test_ftrl_with_every_option():
    weight = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    weight.grad = torch.tensor(-3.0, dtype=torch.float64)
    options = {"power": 1.0, "initial_accumulator_value": 1.0, "l1": 1.0, "l2": 0.25, "l2_shrinkage": 0.5, "beta": 2.0}
    rules.Ftrl([weight], 0.5, **options).step()
    linear = -3 + 2 * 0.5 * 2 - 2 * (10 - 1) / 0.5
    assert weight.item() == pytest.approx((-1 - linear) / ((10 + 2) / 0.5 + 2 * 0.25))


@each_rule
def test_takes_native_schedules_from_a_warm_up_at_zero(rule):
    model = Affine()
    start = flat(model)
    trainer = sw.Trainer(model, row_loss, sw.Learner(rule(model.parameters()), lr=sw.constant(0.01, warmup="1 step")))
    trainer.step(*micro_batches({"rows": [0, 8]}))
    assert_same_bits(flat(model), start)
    trainer.step(*micro_batches({"rows": [0, 8]}))
    assert 0 < (flat(model) - start).norm() < 2


@pytest.mark.parametrize(
    ("rule", "settings", "message"),
    [
        (rules.Ftrl, {"lr": -1.0}, "lr=-1.0 is out of range"),
        (rules.ClassicAdam, {"betas": (0.9, 1.0)}, r"betas=.* in \[0, 1\)"),
        (rules.UnitGainMomentum, {"momentum": "0.9"}, "momentum='0.9'"),
        (rules.SignRMSProp, {"largest": 0.01}, "swap them"),
    ],
)
def test_bad_settings(rule, settings, message):
    with pytest.raises(sw.UserError, match=message):
        rule(tensors((2,)), **settings)


def test_complex_parameters_are_refused():
    (weight,) = tensors((2,), dtype=torch.complex64)
    weight.grad = torch.ones_like(weight)
    with pytest.raises(sw.UserError, match="complex"):
        rules.ClassicAdam([weight]).step()
