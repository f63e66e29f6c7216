"""A scalar loss, written as for a plain loop, gives that loop's whole-batch result under any split, or is refused."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import samplewise as sw
from tests.support import assert_same, logged

IGNORED, CLASSES = -100, 5
WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5, 2.0], dtype=torch.float64)


def data(count=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, 3, generator=generator, dtype=torch.float64)
    lengths = torch.randint(7, (count, 1), generator=generator)  # some rows have nothing to score
    labels = torch.randint(CLASSES, (count, 6), generator=generator)
    return inputs, labels.masked_fill(torch.arange(6) >= lengths, IGNORED)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, CLASSES)).double()
    model.log_variance = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
    return model


def tokens(scores, labels, **options):
    return F.cross_entropy(scores.transpose(1, 2), labels, **options)


def in_place(model, scores, labels):
    loss = tokens(scores, labels)
    loss += 0.1 * scores.square().mean()
    loss /= 3
    return loss


def quotient(count):
    return lambda model, scores, labels: (scores[..., 0].square() * (labels >= 0)).sum() / count(labels >= 0)


FORMS = {
    "ignore_index": lambda model, scores, labels: tokens(scores, labels),
    "class weights": lambda model, scores, labels: tokens(scores, labels, weight=WEIGHTS, label_smoothing=0.1),
    "module": lambda model, scores, labels: nn.NLLLoss(WEIGHTS)(scores.log_softmax(2).flatten(0, 1), labels.flatten()),
    "soft targets": lambda model, scores, labels: F.cross_entropy(scores[:, 0], scores[:, 1].detach().softmax(1)),
    "sum": lambda model, scores, labels: tokens(scores, labels, reduction="sum") / 50,
    "mse": lambda model, scores, labels: F.mse_loss(scores[..., 0], labels.clamp(min=0).double()),
    "bce": lambda model, scores, labels: F.binary_cross_entropy_with_logits(scores[..., 1], (labels > 1).double()),
    "selected l1": lambda model, scores, labels: F.l1_loss(scores[labels > 0], torch.ones_like(scores)[labels > 0]),
    "batchmean": lambda model, scores, labels: F.kl_div(
        scores.log_softmax(2), torch.full_like(scores, 0.2), reduction="batchmean"
    ),
    "selected": lambda model, scores, labels: scores[labels >= 0].square().mean(),
    "by tensor": quotient(lambda mask: mask.sum()),
    "by item": quotient(lambda mask: mask.sum().item()),
    "by clamp": quotient(lambda mask: mask.double().sum().clamp(min=1)),
    "by max": quotient(lambda mask: max(int(mask.sum()), 1)),
    "by epsilon": quotient(lambda mask: mask.double().sum() + 1e-3),
    "by length": quotient(len),
    "by size": quotient(lambda mask: 2 * mask.numel()),
    "columns first": lambda model, scores, labels: scores.square().mean(0).sum(),
    "loop": lambda model, scores, labels: sum(row.square().mean() for row in scores) / len(scores),
    "stacked rows": lambda model, scores, labels: torch.stack([row.square().sum().sqrt() for row in scores]).mean(),
    "stacked tasks": lambda model, scores, labels: torch.stack([tokens(scores, labels), scores.abs().mean()]).sum(),
    "mean times size": lambda model, scores, labels: scores.square().mean() * len(scores) / 9,
    "penalty": lambda model, scores, labels: 0.01 * sum(each.square().sum() for each in model.parameters()),
    "norm penalty": lambda model, scores, labels: model[0].weight.norm() / 7,
    "learned weight": lambda model, scores, labels: (
        (-model.log_variance).exp() * tokens(scores, labels) + model.log_variance
    ),
    "detached": lambda model, scores, labels: 1 - scores.mean() - tokens(scores, labels).detach(),
    "in place": in_place,
}


def objective_of(*weighted):
    def objective(model, batch):
        scores = model(batch[0])
        return sum(weight * form(model, scores, batch[1]) for weight, form in weighted)

    return objective


def plain_loop(objective, examples, size):
    model, losses = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in zip(*(column.split(size) for column in examples), strict=True):
        optimizer.zero_grad()
        (loss := objective(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, float(np.mean(losses))


def check_against_a_plain_loop(objective, micro_size, seed=0, **options):
    examples, model = data(seed=seed), network()
    trainer = sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), 0.05), **options)
    reported = trainer.fit(sw.Batches(examples, 12, micro_size, shuffle=False), until="1 epoch")
    expected, loss = plain_loop(objective, examples, 12)
    assert_same(model.state_dict(), expected.state_dict())
    assert reported["loss"] == pytest.approx(loss, abs=1e-12)
    return trainer, examples


@pytest.mark.parametrize("micro_size", [1, 5])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_plain_loops_weights_and_loss(form, micro_size):
    objective = objective_of((1, FORMS[form]))
    trainer, examples = check_against_a_plain_loop(objective, micro_size)
    if form != "by max":  # a number cannot say that it stands for no samples
        expected = objective(trainer.model, examples).item()
        assert trainer.evaluate(sw.Batches(examples, 7, micro_size))["loss"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_random_sums_of_the_forms_under_random_splits(seed):
    draw = random.Random(seed)
    weighted = [(draw.uniform(-0.5, 1), FORMS[name]) for name in draw.sample(sorted(FORMS), draw.randint(1, 4))]
    check_against_a_plain_loop(objective_of(*weighted), draw.randint(1, 10), seed)


@pytest.mark.parametrize("form", ["ignore_index", "by length", "sum", "in place", "loop"])
def test_steps_on_micro_batches_of_any_sizes(form):
    objective, examples, model = objective_of((1, FORMS[form]), (1, FORMS["penalty"])), data(12), network()
    trainer = sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), 0.05))
    metrics = trainer.step(*zip(*(column.split([1, 7, 4]) for column in examples), strict=True))
    expected, loss = plain_loop(objective, examples, 12)
    assert_same(model.state_dict(), expected.state_dict())
    assert metrics["loss"] == pytest.approx(loss, abs=1e-12)


def test_a_compiled_objective(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **options: compile(*given, backend="aot_eager", **options))

    def objective(model, batch):
        scores, mask = model(batch[0]), batch[1] >= 0
        return tokens(scores, batch[1]) + (scores[..., 0].square() * mask).sum() / mask.sum()

    check_against_a_plain_loop(objective, 1, compile=True)


def with_metrics(model, batch):
    scores, labels = model(batch[0]), batch[1]
    loss, is_right = tokens(scores, labels), scores.argmax(2) == labels
    return {
        "loss": sw.mean(scores.square()) + loss,
        "accuracy": is_right[labels >= 0].double().mean(),
        "right": is_right.sum(),
        "exp": loss.exp(),
        "perplexity": sw.perplexity(loss),
        "rmse": scores.square().mean().sqrt(),
    }


def test_scalar_metrics_are_exact_in_the_log_and_in_evaluation(tmp_path):
    for micro_size in (None, 5):
        model = network()
        trainer = sw.Trainer(
            model, with_metrics, torch.optim.SGD(model.parameters()), run_dir=tmp_path / f"{micro_size}"
        )
        trainer.fit(sw.Batches(data(), 12, micro_size), until="2 epochs")
    ((whole,), (split,)) = logged(tmp_path / "None"), logged(tmp_path / "5")
    assert split["clock"] == whole["clock"] and split["metrics"] == pytest.approx(whole["metrics"], abs=1e-12)
    loader = DataLoader(torch.utils.data.TensorDataset(*data()), 5)
    assert trainer.evaluate(loader) == pytest.approx(trainer.evaluate(sw.Batches(data(), 24)), abs=1e-12)
    assert trainer.evaluate(loader)["right"] == with_metrics(model, data())["right"]


class HiddenMean(torch.autograd.Function):
    @staticmethod
    def forward(context, values, mask):
        context.slope = mask / mask.sum()
        return torch.from_numpy(np.asarray(values.numpy()[mask.numpy()].mean()))

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope, None


CHANGED_BY_A_SPLIT = {
    "rmse": lambda scores, labels: scores.square().mean().sqrt(),
    "largest": lambda scores, labels: scores.max(),
    "dice": lambda scores, labels: scores.sigmoid()[labels > 1].sum() / scores.sigmoid().sum(),
    "contrastive": lambda scores, labels: F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(scores))),
    "centred": lambda scores, labels: (scores - scores.mean(0)).square().mean(),
    "product": lambda scores, labels: scores.exp().mean() * scores.square().mean(),
    # Its values are all alike, so only its gradient gives it away.
    "hidden count": lambda scores, labels: HiddenMean.apply((scores - scores.detach())[..., 0] + 1, labels != 0),
}


@pytest.mark.parametrize("name", CHANGED_BY_A_SPLIT)
def test_any_other_scalar_is_refused_before_the_first_step_and_only_if_the_batch_is_split(name):
    model = network()
    before = copy.deepcopy(model.state_dict())

    def objective(model, batch):
        return CHANGED_BY_A_SPLIT[name](model(batch[0]), batch[1])

    trainer = sw.Trainer(model, objective, torch.optim.SGD(model.parameters()))
    with pytest.raises(sw.UserError, match=r"sw\.whole_batch"):
        trainer.fit(sw.Batches(data(), 12, 4), until="1 step")
    assert_same(model.state_dict(), before)
    trainer.fit(sw.Batches(data(), 12), until="1 step", validation=sw.Batches(data(), 12))


@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: torch.from_numpy(np.random.rand(*x.shape))])
def test_dropout_batch_norm_and_noise_are_no_reason_to_refuse(noise):
    def train(reduce):
        torch.manual_seed(0)
        layers = [nn.TransformerEncoderLayer(3, 1, 4, batch_first=True), nn.BatchNorm1d(6), nn.Dropout(0.3)]
        model = nn.Sequential(*layers, nn.Linear(3, CLASSES)).double()

        def objective(model, batch):
            return reduce(tokens(model(batch[0] + noise(batch[0])), batch[1], reduction="none"), batch[1] >= 0)

        sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), 0.1)).fit(
            sw.Batches(data(), 12, 4), until="3 steps"
        )
        return model.state_dict()

    assert_same(train(lambda losses, mask: losses.sum() / mask.sum()), train(sw.mean))


def test_carried_state():
    def train(micro_size):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(7, 4), nn.GRU(4, 7, batch_first=True)]).double()

        def objective(model, batch, state):
            scores, state = model[1](model[0](batch[0]), state)
            return {"loss": tokens(scores, batch[1], ignore_index=3), "state": state}

        streams = sw.Streams(torch.randint(7, (201,)), 4, 5, micro_size)
        sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), 0.5)).fit(streams, until="6 steps")
        return model.state_dict()

    assert_same(train(1), train(None))


def test_means_over_fixed_shapes_cost_no_second_pass():
    calls, objective, model = [], objective_of((1, FORMS["mse"]), (1, FORMS["bce"]), (1, FORMS["sum"])), network()
    trainer = sw.Trainer(
        model, lambda *given: calls.append(1) or objective(*given), torch.optim.SGD(model.parameters())
    )
    forget = sw.Every("1 epoch", lambda trainer: calls.clear() if trainer.clock.epochs == 1 else None)
    trainer.fit(sw.Batches(data(), 12, 4), until="2 epochs", callbacks=[forget])
    assert len(calls) == 6
