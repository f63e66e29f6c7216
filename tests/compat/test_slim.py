"""What the golden trajectories leave out of `compat.slim`."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samplewise as sw
from samplewise.compat import slim
from tests import problems
from tests.compat.replay import PROBLEM, Affine, flat, row_loss
from tests.support import assert_same, assert_same_bits, logged


def trained(*, until="6 steps", micro_size=None, objective=row_loss, **options):
    trainer = slim.optimize_loss(Affine(), objective, **{"learning_rate": 0.05, "optimizer": "SGD"} | options)
    data = sw.Batches((PROBLEM["x"], PROBLEM["y"]), size=7, micro_size=micro_size)
    trainer.fit(data, until=until, report_every="4 steps")
    return flat(trainer.model)


def test_a_factory_may_compute_with_a_scheduled_rate():
    halving = trained(
        learning_rate=lambda clock: 0.1 / (1 + clock.steps), optimizer=lambda rate: slim.AdamOptimizer(rate / 2)
    )
    assert_same_bits(halving, trained(optimizer="Adam", learning_rate_decay_fn=lambda rate, step: rate / (1 + step)))


def test_a_factory_without_a_rate_gets_no_argument():
    assert_same_bits(trained(learning_rate=None, optimizer=lambda: slim.GradientDescentOptimizer(0.05)), trained())


def test_variables_and_multipliers_may_be_parameters_or_names():
    model = Affine()
    trainer = slim.optimize_loss(model, row_loss, 0.1, "SGD", variables=[model.W], gradient_multipliers={model.W: 0.5})
    trainer.fit(sw.Batches((PROBLEM["x"], PROBLEM["y"]), size=7), until="6 steps")
    assert_same(flat(model), trained(variables=["W:0"], gradient_multipliers={"b": 3.0, "unknown": 2.0}))
    assert torch.equal(model.b, PROBLEM["b"])
    assert model.b.requires_grad


@pytest.mark.parametrize(
    ("variables", "expected"),
    [("gen", ["gen.weight", "gen2.weight", "gen2.bias"]), (["gen/", "gen2.b"], ["gen.weight", "gen2.bias"])],
)
def test_variables_may_be_the_start_of_trainable_parameters_names(variables, expected):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in ("gen", "gen2", "judge")})
    model.gen.bias.requires_grad_(False)
    before = {name: parameter.item() for name, parameter in model.named_parameters()}

    def loss(model, rows):
        return sum(layer(rows)[:, 0] for layer in model.values())

    slim.optimize_loss(model, loss, 0.1, "SGD", variables=variables).step(torch.ones(2, 1))
    assert [name for name, parameter in model.named_parameters() if parameter.item() != before[name]] == expected


def test_a_clipping_function_may_reorder_and_drop_pairs():
    assert_same_bits(trained(clip_gradients=reversed), trained())
    assert_same_bits(trained(clip_gradients=lambda pairs: pairs[:1]), trained(variables=["W"]))


def test_noise_is_truncated_and_comes_before_the_multipliers():
    model = torch.nn.Linear(100, 100, bias=False)
    start = flat(model)
    options = {"gradient_noise_scale": 0.5, "gradient_multipliers": {"weight": 2.0}}
    slim.optimize_loss(model, lambda model, batch: model(batch).sum(1), 1.0, "SGD", **options).step(torch.zeros(3, 100))
    noise = flat(model) - start
    assert 1.9 < noise.abs().max() <= 2 + 1e-6
    assert noise.std() == pytest.approx(0.88, rel=0.05)


def test_fit_resumes_with_noise_and_summaries_and_ignores_the_split(tmp_path):
    options = {"optimizer": "Adam", "gradient_noise_scale": 0.1, "clip_gradients": 1.0, "micro_size": 3}
    expected = trained(run_dir=tmp_path / "whole", **options)
    trained(run_dir=tmp_path / "parts", until="4 steps", **options)
    assert_same_bits(trained(run_dir=tmp_path / "parts", **options), expected)
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert_same(trained(**options | {"micro_size": None}), expected)


def test_summaries_reach_tensorboard_under_slims_tags(tmp_path):
    trained(
        run_dir=tmp_path,
        name="train_op",
        summaries=slim.OPTIMIZER_SUMMARIES,
        clip_gradients=1.0,
        learning_rate=lambda clock: 0.05,
        learning_rate_decay_fn=lambda rate, step: rate / (1 + step),
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {tag.removeprefix("train_op/") for tag in events.Tags()["scalars"] if tag.startswith("train_op/")} == {
        "loss",
        "learning_rate",
        "global_norm/gradient_norm",
        "global_norm/clipped_gradient_norm",
        "gradient_norm/W_0",
        "gradient_norm/b_0",
    }
    assert sorted(events.Tags()["histograms"]) == ["train_op/gradients/W_0", "train_op/gradients/b_0"]
    rates = {event.step: event.value for event in events.Scalars("train_op/learning_rate")}
    assert rates == pytest.approx({4: 0.05 / 4, 6: 0.05 / 6})


def test_a_skipped_step_has_no_summaries():
    trainer = slim.optimize_loss(Affine(), row_loss, 0.1, "SGD")
    assert trainer.summaries() == {}
    trainer.step((PROBLEM["x"], PROBLEM["y"]))
    with pytest.warns(sw.SamplewiseWarning, match="not finite"):
        trainer.step((PROBLEM["x"], PROBLEM["y"] / 0))
    assert trainer.summaries() == {}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from PyTorch's own Adagrad
@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "Adagrad"])
@pytest.mark.parametrize("clip", [0.1, lambda pairs: [(slim.clip_by_norm(g, 0.1), v) for g, v in pairs]])
def test_sparse_gradients_agree_with_dense_ones(optimizer, clip):
    def run(sparse):
        model = problems.Tagger(sparse=True)
        model.embedding.sparse = sparse
        options = {"clip_gradients": clip, "gradient_multipliers": {"embedding.weight": 3.0}}
        trainer = slim.optimize_loss(model, problems.tagging, 0.1, optimizer, summaries=["gradient_norm"], **options)
        for tokens in ([[1, 2, 2]], [[3, 4]]):
            trainer.step((torch.tensor(tokens), torch.tensor(tokens)))
        return flat(model), trainer.summaries()

    assert_same(run(sparse=True), run(sparse=False))


def test_clip_by_norm():
    values = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    assert_same_bits(slim.clip_by_norm(values, 10), values)
    torch.testing.assert_close(slim.clip_by_norm(values, 1.0, axes=[0]), torch.tensor([[1.0, 1.0], [0.0, 0.0]]))
    assert_same_bits(slim.clip_by_norm(values[1], 1.0), values[1])


def test_the_momentum_class_has_no_default():
    with pytest.raises(TypeError, match="momentum"):
        trained(optimizer=slim.MomentumOptimizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "choose from Adagrad, Adam"),
        ({"optimizer": "Adadelta"}, "slim.AdadeltaOptimizer"),
        ({"optimizer": None}, "takes a name"),
        ({"optimizer": torch.optim.Adam}, "write sw.Trainer"),
        ({"optimizer": lambda rate: rate}, "takes a name"),
        ({"optimizer": slim.AdagradOptimizer(0.1, 0.0)}, "initial_accumulator_value=0.0"),
        ({"optimizer": slim.FtrlOptimizer(0.1, 0.5)}, "learning_rate_power=0.5"),
        ({"learning_rate": None}, "needs a learning rate"),
        ({"learning_rate": None, "optimizer": slim.AdamOptimizer}, "needs a learning rate"),
        ({"learning_rate": -0.1}, "learning_rate=-0.1"),
        ({"learning_rate": 1}, "learning_rate=1 "),
        ({"learning_rate": lambda clock: 0.02 - 0.01 * clock.steps}, "at step 3"),
        ({"learning_rate": lambda clock: slim.exponential_decay(0.1, clock, 10, 0.5)}, "clock.steps"),
        ({"learning_rate_decay_fn": lambda rate, step: slim.exponential_decay(rate, step, 0, 0.5)}, "decay_steps=0"),
        ({"clip_gradients": 5}, "clip_gradients=5 "),
        ({"clip_gradients": 0.0}, "erase the gradient"),
        ({"clip_gradients": lambda pairs: [gradient for gradient, _ in pairs]}, "must return"),
        ({"gradient_noise_scale": -1.0}, "gradient_noise_scale=-1.0"),
        ({"summaries": ["los"]}, "did you mean 'loss'"),
        ({"variables": ["V"]}, "'V', which is neither a parameter"),
        ({"variables": []}, "no variables"),
        (
            {"variables": ["b"], "objective": lambda model, batch: model.W.sum()},
            "no learner's parameter got a gradient",
        ),
        ({"global_step": 0}, "clock.steps"),
    ],
)
@pytest.mark.filterwarnings("ignore:the learning rate is 0", "ignore:.*got a gradient")
def test_bad_input(options, message):
    with pytest.raises(sw.UserError, match=message):
        trained(**options)
