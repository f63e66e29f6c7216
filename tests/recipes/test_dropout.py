"""The recipes' dropout has the statistics of PyTorch's, and follows its generator."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from samplewise.recipes._shared.dropout import Dropout, with_fast_dropout


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.5, 0.9])
def test_units_are_dropped_independently_at_the_rate_and_the_mean_stays(rate):
    torch.manual_seed(0)
    output = Dropout(rate)(torch.ones(100_000, 4))
    dropped = (output == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert (torch.corrcoef(dropped.T) - torch.eye(4)).abs().max() < 0.015
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 7, 5)])
def test_the_seed_fixes_the_mask_in_any_type_and_the_gradient_has_that_mask(shape):
    masks = []
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        torch.manual_seed(1)
        values = torch.ones(shape, dtype=dtype, requires_grad=True)
        output = Dropout(0.5)(values)
        output.sum().backward()
        assert output.dtype is dtype and torch.equal(values.grad, output)
        masks.append(output.tolist())
    assert masks[0] == masks[1] == masks[2]


def test_evaluation_and_the_extreme_rates():
    values = torch.randn(50)
    assert torch.equal(Dropout(0.5).eval()(values), values) and torch.equal(Dropout(0.0)(values), values)
    assert not Dropout(1.0)(values).any()


@pytest.mark.parametrize(("facts", "kind"), [({}, Dropout), ({"stock_dropout": True}, nn.Dropout)])
def test_a_run_keeps_the_masks_that_it_began_with(facts, kind):
    model = nn.Sequential(nn.Sequential(nn.Dropout(0.2).eval()), nn.Dropout2d())
    with_fast_dropout(model, SimpleNamespace(facts=facts))
    assert (type(model[0][0]), model[0][0].p, model[0][0].training, type(model[1])) == (kind, 0.2, False, nn.Dropout2d)
