"""What the golden trajectories leave out of `compat.cntk`."""

import pytest
import torch

import samplewise as sw
from samplewise.compat import cntk
from tests import problems
from tests.compat.replay import CASES, PROBLEM, Affine, assert_follows, flat, micro_batches, row_loss, trainer_for
from tests.support import assert_same, assert_same_bits, logged

per_sample = cntk.learning_parameter_schedule_per_sample


def trained(build, *, size=7, micro_size=None, until="6 steps", objective=row_loss, **options):
    model = Affine()
    data = sw.Batches((PROBLEM["x"], PROBLEM["y"]), size=size, micro_size=micro_size)
    sw.Trainer(model, objective, build(model.parameters()), **options).fit(data, until=until)
    return flat(model)


def test_arguments_by_position():
    by_name = trained(lambda p: cntk.momentum_sgd(p, 0.1, 0.9, unit_gain=False, l2_regularization_weight=0.2))
    assert_same_bits(trained(lambda p: cntk.momentum_sgd(p, 0.1, 0.9, False, 0.0, 0.2)), by_name)
    assert cntk.momentum_schedule([0.9], 100, 8) == cntk.learning_parameter_schedule([0.9], 8, 100)


def test_a_scalar_loss_is_a_mean():
    def build(parameters):
        return cntk.sgd(parameters, per_sample(0.01))

    assert_same(trained(build, objective=lambda model, batch: row_loss(model, batch).mean()), trained(build))


@pytest.mark.parametrize("mean_mode", [{"minibatch_size": cntk.IGNORE}, {"use_mean_gradient": True}])
def test_mean_mode_scales_a_rate_with_a_reference_size(mean_mode):
    rate = cntk.learning_parameter_schedule(0.1, minibatch_size=14)
    expected = trained(lambda p: torch.optim.Adam(p, lr=0.05, eps=0))
    assert_same(trained(lambda p: cntk.adam(p, rate, 0.9, variance_momentum=0.999, epsilon=0, **mean_mode)), expected)


def test_the_learners_epoch_size_is_for_bare_lists_only():
    expected = trained(lambda p: cntk.sgd(p, 0.1))
    assert_same_bits(trained(lambda p: cntk.sgd(p, cntk.learning_parameter_schedule([0.1, 0]), epoch_size=7)), expected)
    assert_same_bits(
        trained(lambda p: cntk.sgd(p, [0.1, 0], epoch_size=7)), trained(lambda p: cntk.sgd(p, 0.1), until="1 step")
    )


def test_scale_multiplies_the_rate_and_the_log_shows_it(tmp_path):
    def halved(parameters):
        learner = cntk.sgd(parameters, per_sample(0.02), l1_regularization_weight=0.5)
        learner.scale = 0.5
        return learner

    expected = trained(lambda p: cntk.sgd(p, per_sample(0.01), l1_regularization_weight=0.5))
    assert_same(trained(halved, run_dir=tmp_path), expected)
    assert logged(tmp_path)[-1]["metrics"]["lr"] == pytest.approx(0.07)


def test_noise_has_its_deviation():
    model = torch.nn.Linear(100, 100, bias=False)
    start = flat(model)
    learner = cntk.sgd(model.parameters(), 0.1, gaussian_noise_injection_std_dev=0.5)
    sw.Trainer(model, lambda model, batch: model(batch).sum(1), learner).step(torch.zeros(3, 100))
    assert (flat(model) - start).std() == pytest.approx(0.5, rel=0.05)


def test_fit_resumes_with_noise_and_sweeps_and_ignores_the_split(tmp_path):
    def build(parameters):
        return cntk.fsadagrad(parameters, [0.3, 0.1, 0.05], 0.9, gaussian_noise_injection_std_dev=[0.01, 0.001])

    expected = trained(build, size=50, micro_size=16, until="3 epochs")
    trained(build, size=50, micro_size=16, until="4 steps", run_dir=tmp_path)
    assert_same_bits(trained(build, size=50, micro_size=16, until="3 epochs", run_dir=tmp_path), expected)
    assert_same(trained(build, size=50, until="3 epochs"), expected)


def test_sparse_frozen_and_unused_parameters():
    def run(sparse):
        model = problems.Tagger(sparse=True)
        model.embedding.sparse = sparse
        learner = cntk.adadelta(
            model.parameters(), l2_regularization_weight=0.1, gradient_clipping_threshold_per_sample=0.1
        )
        trainer = sw.Trainer(model, problems.tagging, learner)
        for tokens in ([[1, 2, 2]], [[3, 4]]):
            trainer.step((torch.tensor(tokens), torch.tensor(tokens)))
        assert learner.total_number_of_samples_seen == 5
        return model

    model, untrained = run(sparse=True), problems.Tagger(sparse=True)
    assert_same(flat(model), flat(run(sparse=False)))
    assert_same_bits([flat(model.frozen), flat(model.unused)], [flat(untrained.frozen), flat(untrained.unused)])


def test_a_wrapped_learner_still_steers_and_counts():
    model = Affine()
    local = cntk.sgd(model.parameters(), per_sample(0.01))
    distributed = cntk.data_parallel_distributed_learner(local)
    trainer = sw.Trainer(model, row_loss, distributed)
    local.reset_learning_rate(per_sample([0.5, 0.25], epoch_size=4))
    assert distributed.learning_rate() == 0.5
    trainer.step(*micro_batches({"rows": [0, 4]}))
    assert (local.total_number_of_samples_seen, distributed.learning_rate()) == (4, 0.25)
    assert isinstance(distributed, sw.Learner)
    assert not hasattr(local, "set_as_metric_aggregator")


def test_an_empty_minibatch_changes_nothing():
    case = CASES["adam_per_minibatch_rate"]
    trainer, results = trainer_for(case), []
    for call in case["runs"][0]:
        trainer.step()
        trainer.step((PROBLEM["x"][:0], PROBLEM["y"][:0]))
        trainer.step(*micro_batches(call))
        results.append({"params": flat(trainer.model)})
    assert_follows(results, case["runs"][0], case["atol"])


def test_one_worker_has_no_block_momentum_by_default():
    def blockwise(parameters):
        return cntk.block_momentum_distributed_learner(cntk.sgd(parameters, 0.1), block_size=20)

    assert_same(trained(blockwise, until="7 steps"), trained(lambda p: cntk.sgd(p, 0.1), until="7 steps"))


def test_a_native_learners_run_is_not_taken_over(tmp_path):
    trained(lambda p: torch.optim.SGD(p, 0.1), run_dir=tmp_path)
    with pytest.raises(sw.UserError, match="another folder"):
        trained(lambda p: cntk.sgd(p, 0.1), run_dir=tmp_path)


@pytest.mark.parametrize("values", [[], [(0, 0.1), 0.2]])
def test_an_empty_schedule_is_cntks_error_too(values):
    with pytest.raises(RuntimeError) as caught:
        cntk.learning_parameter_schedule(values)
    assert isinstance(caught.value, sw.UserError)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: cntk.sgd([], 0.1), "needs a list of parameters"),
        (lambda p: cntk.sgd(Affine().parameters, 0.1), "with its parentheses"),
        (lambda p: cntk.sgd(p + p, 0.1), "same parameter twice"),
        (lambda p: cntk.sgd(p, -0.1), "from 0 up"),
        (lambda p: cntk.sgd(p, sw.constant(0.1)), "cannot be part of a CNTK schedule"),
        (lambda p: cntk.sgd(p, (2, 0.1)), "as a list"),
        (lambda p: cntk.sgd(p, [0.1], epoch_size=2.5), "epoch_size=2.5"),
        (lambda p: cntk.sgd(p, 0.1, minibatch_size=-1), "minibatch_size=-1"),
        (lambda p: cntk.sgd(p, 0.1, l2_regularization_weight=-1), "l2_regularization_weight=-1"),
        (lambda p: cntk.sgd(p, 0.1, gradient_clipping_threshold_per_sample=0), "erase the gradient"),
        (lambda p: cntk.momentum_sgd(p, 0.1, 1100), "momentum_as_time_constant_schedule"),
        (lambda p: cntk.data_parallel_distributed_learner(torch.optim.SGD(p)), "not a SGD"),
        (lambda p: cntk.data_parallel_distributed_learner(cntk.sgd(p, 0.1), 0, 1), "num_quantization_bits"),
        (lambda p: cntk.block_momentum_distributed_learner(cntk.sgd(p, 0.1), 0), "block_size=0"),
        (lambda p: cntk.block_momentum_distributed_learner(cntk.sgd(p, 0.1), 8, -1), "time_constant=-1"),
        (lambda p: [cntk.sgd(p, 0.1), cntk.adagrad(p[:1], 0.1)], "updated twice"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(sw.UserError, match=message):
        trained(lambda parameters: build(list(parameters)))
