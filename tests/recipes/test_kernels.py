"""The hand-written passes give the values and gradients of PyTorch's own layers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from samplewise.recipes._shared import recurrence, softmax
from tests.support import assert_same


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def with_gradients(outputs, inputs):
    """Weigh every output differently, so that no mistake can cancel."""
    total = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(total, inputs)]


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (5, 1), (1, 2), (300, 700)])
def test_the_output_layers_loss_is_the_cross_entropy(rows, columns, monkeypatch):
    monkeypatch.setattr(softmax, "_LOGITS_AT_ONCE", 1000)
    monkeypatch.setattr(softmax, "_LOGITS_IN_CACHE", 20_000)
    inputs, targets = leaves((rows, 4), (columns, 4), (columns,)), torch.randint(columns, (rows,))
    choice, logits = softmax.output_choice(*inputs, targets), F.linear(*inputs)
    expected = F.cross_entropy(logits, targets, reduction="none")
    assert_same(with_gradients([choice.losses], inputs), with_gradients([expected], inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_ties_go_to_the_first_column_and_large_logits_do_no_harm(dtype):
    logits, targets = (200 * torch.randint(-1, 2, (200, 4))).to(dtype), torch.randint(4, (200,))
    choice = softmax.choice_among(logits, targets)
    assert torch.equal(choice.is_likeliest, logits.argmax(1) == targets)
    expected = F.cross_entropy(logits.float(), targets, reduction="none")
    torch.testing.assert_close(choice.losses, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("time", [1, 2, 7])
def test_the_gru_is_pytorchs(time):
    layer, given = recurrence.GRU(3, 5).double(), leaves((4, time, 3), (1, 4, 5))
    inputs = [*given, *layer.parameters()]
    assert_same(with_gradients(layer(*given), inputs), with_gradients(nn.GRU.forward(layer, *given), inputs))


def test_the_lstms_steps_are_pytorchs():
    layer, (values, hidden, cell) = nn.LSTM(3, 5).double(), leaves((7, 4, 3), (4, 5), (4, 5))
    inputs = [values, hidden, cell, *layer.parameters()]
    given = F.linear(values, layer.weight_ih_l0, layer.bias_ih_l0 + layer.bias_hh_l0)
    states, (_, last) = layer(values, (hidden[None], cell[None]))
    found = recurrence.LSTMSteps.apply(given, hidden, cell, layer.weight_hh_l0)
    assert_same(with_gradients(found, inputs), with_gradients([states, last[0]], inputs))


@pytest.mark.parametrize("kind", [recurrence.GRU, recurrence.LSTM])
def test_in_bfloat16_they_differ_by_rounding(kind):
    layer, values, first = kind(8, 320), torch.randn(4, 6, 8, requires_grad=True), torch.randn(2, 1, 4, 320)

    def results(is_narrow):
        with torch.autocast("cpu", torch.bfloat16, is_narrow):
            states, last = layer(values, tuple(first) if kind is recurrence.LSTM else first[0])
        return with_gradients([states.float(), *(each.float() for each in last)], [values, *layer.parameters()])

    for narrow, wide in zip(results(True), results(False), strict=True):
        assert 0 < (narrow - wide).norm() < 0.02 * wide.norm()
