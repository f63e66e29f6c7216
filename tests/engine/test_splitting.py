"""Promise 1: any micro-batch size gives the same weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samplewise as sw
from tests import problems
from tests.problems import PAD, Tagger, mlp, regression, sgd, squared_error
from tests.support import assert_same, assert_same_bits

seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)
OBJECTIVES = [problems.tagging, problems.two_denominators, problems.declared, problems.regularised]


def tag(objective, examples, size, micro_size, **options):
    model = Tagger()
    learner = sw.Learner(torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3), clip=sw.GlobalNorm(0.5))
    trainer = sw.Trainer(model, objective, learner)
    batches = sw.Batches(examples, size, micro_size, collate=sw.pad(0, PAD), **options)
    metrics = trainer.fit(batches, until="2 epochs", validation=batches)
    return model.state_dict(), metrics, tuple(trainer.clock)


@pytest.mark.parametrize("objective", OBJECTIVES)
@seeded
@given(size=st.integers(2, 16), micro_size=st.integers(1, 7), seed=st.integers(0, 99), grouped=st.booleans())
def test_variable_lengths_ignore_the_split(objective, size, micro_size, seed, grouped):
    examples = problems.sentences(seed=seed, masked=range(0, 29, 3))
    lengths = [len(tokens) for tokens, _ in examples] if grouped else None
    split, whole = (tag(objective, examples, size, micro, lengths=lengths) for micro in (micro_size, None))
    assert_same(split, whole)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_fully_masked_micro_batch_adds_nothing(objective):
    examples = problems.sentences(masked=range(4))
    assert_same(tag(objective, examples, 12, 4, shuffle=False), tag(objective, examples, 12, None, shuffle=False))


def test_frozen_and_unused_parameters_get_no_update_not_even_weight_decay():
    weights, fresh = tag(problems.tagging, problems.sentences(), 8, 3)[0], Tagger().state_dict()
    for name in fresh:
        assert torch.equal(weights[name], fresh[name]) == name.startswith(("frozen", "unused", "summary")), name


@seeded
@given(micro_size=st.integers(1, 9), loaders=st.sampled_from([0, 0, 2]))
def test_augmentation_ignores_the_split_and_the_loaders(micro_size, loaders):
    def weights(**options):
        model = mlp()
        sw.Trainer(model, squared_error, sgd(model)).fit(
            sw.Batches(problems.Augmented(), 10, **options), until="2 epochs"
        )
        return model.state_dict()

    assert_same(weights(micro_size=micro_size, loaders=loaders), weights())


@pytest.mark.parametrize("micro_size", [None, 3])
@pytest.mark.parametrize("objective", [problems.two_denominators, problems.declared])
def test_fit_ends_with_the_weights_of_a_plain_loop(objective, micro_size):
    examples, model = problems.sentences(), Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    for epoch in range(2):
        for tokens, targets in sw.Batches(examples, 8, collate=sw.pad(0, PAD)).epoch(epoch):
            optimizer.zero_grad()
            logits, summary = model(tokens)
            (0.7 * F.cross_entropy(logits.transpose(1, 2), targets) + 0.3 * summary.pow(2).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert_same(tag(objective, examples, 8, micro_size)[0], model.state_dict())


def pixel_weights(model, batch):
    return sw.mean(squared_error(model, batch), weights=batch[0][:, 0].abs())


def own_denominator(model, batch):
    weights = batch[0][:, 0].abs()
    return sw.Mean((squared_error(model, batch) * weights).sum(), weights.sum(), samples=len(weights))


def scalar(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def growing(model, batch, clock):
    loss = sw.mean(squared_error(model, batch))
    return loss - sw.mean(model(batch[0]), mask=batch[1] > 0) / 10 if clock.steps % 3 else loss


def penalised(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return squared_error(model, batch) + sw.mean(slope**2)


def regress(objective, micro_size, model=None, **options):
    model = model or mlp()
    trainer = sw.Trainer(model, objective, sgd(model), **options)
    metrics = trainer.fit(sw.Batches(regression(), 10, micro_size), until="2 epochs")
    assert trainer.clock == (8, 74, 74, 2.0)
    return model.state_dict(), metrics


@pytest.mark.parametrize("objective", [pixel_weights, own_denominator, scalar, growing, penalised])
def test_every_form_of_loss_ignores_the_split(objective):
    assert_same(regress(objective, 3), regress(objective, None))


def test_forms_of_one_loss_agree():
    assert_same(regress(scalar, 3), regress(squared_error, None))
    assert_same(regress(pixel_weights, 3), regress(own_denominator, None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    def objective(model, batch):
        return (checkpoint(model, batch[0].requires_grad_(), use_reentrant=reentrant) - batch[1]) ** 2

    assert_same_bits(regress(objective, 3), regress(squared_error, 3))


def test_gradient_hooks_run():
    model, accumulated = mlp(), []
    model[0].weight.register_hook(torch.zeros_like)
    model[0].bias.register_post_accumulate_grad_hook(accumulated.append)
    weights, _ = regress(squared_error, None, model)
    assert torch.equal(weights["0.weight"], mlp()[0].weight)
    assert len(accumulated) == 8


def test_declared_counts_spare_the_second_pass_and_are_checked():
    calls = []

    def objective(model, batch):
        calls.append(1)
        return problems.two_denominators(model, batch)

    sw.with_counts(problems.declared.declared_counts)(objective)
    tag(objective, problems.sentences(24), 12, 4)
    assert len(calls) == 2 * 6 + 2 * 6 + 1  # training, validation, and finding that there are two terms
    sw.with_counts(lambda batch: (5, 5))(objective)
    with pytest.raises(sw.UserError, match="correct with_counts"):
        tag(objective, problems.sentences(24), 12, 4)


def test_buffers_move_once_per_step_by_the_weighted_mean():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1), torch.nn.Flatten(0)).double()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    inputs, targets = regression(10)
    sw.Trainer(model, squared_error, sgd(model)).step((inputs[:3], targets[:3]), (inputs[3:], targets[3:]))
    assert_same(model[0].running_mean, 0.1 * inputs.mean(0))
    assert model[0].num_batches_tracked == 1
    assert model.mask.tolist() == [0.0, -torch.inf]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_mixed_precision_keeps_the_promise_up_to_its_rounding(precision, tolerance):
    def weights(micro_size, precision):
        model, (inputs, targets) = mlp().float(), regression()
        trainer = sw.Trainer(
            model, lambda model, batch: 50 * squared_error(model, batch), sgd(model, 1e-3), precision=precision
        )
        trainer.fit(sw.Batches((inputs.float(), targets.float()), 10, micro_size), until="2 epochs")
        return model.state_dict()

    # The loss is large enough to overflow fp16 at the first scale; a skipped update would be a warning.
    whole = weights(None, precision)
    torch.testing.assert_close(weights(3, precision), whole, rtol=0, atol=tolerance)
    torch.testing.assert_close(weights(None, "fp32"), whole, rtol=0, atol=tolerance)
    assert not torch.equal(whole["0.weight"], weights(None, "fp32")["0.weight"])


def test_a_compiled_objective_keeps_the_promise():
    assert_same(regress(pixel_weights, 5, compile=True), regress(pixel_weights, None))


@pytest.mark.parametrize("micro_size", [1, 2, 4])
def test_streams_ignore_the_split(micro_size):
    def run(micro_size):
        model = problems.Recurrent()
        streams = sw.Streams(problems.token_stream(), 6, 5, micro_size, ignore=PAD)
        trainer = sw.Trainer(model, problems.next_token, sgd(model))
        return trainer.fit(streams, until="2 epochs", validation=streams), model.state_dict(), trainer.clock.samples

    assert_same(run(micro_size), run(None))
    assert run(micro_size)[2] == 2 * 202
