"""Products through oneDNN are those of PyTorch's own choice, up to rounding."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import samplewise as sw
from samplewise import products, torch_private

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Any processor counts as one that gains."""
    made, linear = [], torch_private.onednn_linear
    monkeypatch.setattr(products, "is_mkl_slow", lambda: True)
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *given: made.append(given[0].shape) or linear(*given))
    return made


def faster():
    return products.Products(nn.Linear(128, 128), torch.device("cpu"))


def laid_out(choose, rows, columns):
    return choose(
        [
            lambda: torch.randn(rows, columns),
            lambda: torch.randn(columns, rows).T,
            lambda: torch.randn(rows, 2 * columns + 1)[:, 1::2],
            lambda: torch.randn(rows + 1, columns + 3)[1:, 3:],
            lambda: torch.randn(columns).expand(rows, -1),
            lambda: torch.randn(()).expand(rows, columns),
        ]
    )()


def test_factors_of_any_layout_give_the_product(calls):
    choose = random.Random(0).choice
    for _ in range(120):
        rows, inner, columns = (choose([16, 144, 301, 640]) for _ in range(3))
        left, right = laid_out(choose, rows, inner), laid_out(choose, inner, columns)
        bias = choose([torch.randn(2 * columns)[::2], torch.randn(rows, columns), torch.randn(())])
        factors = choose([{}, {}, {"alpha": 2}, {"beta": 0}])
        with faster():
            found = left @ right, torch.addmm(bias, left, right, **factors)
        wide = bias.double(), left.double(), right.double()
        for one, other in zip(found, (wide[1] @ wide[2], torch.addmm(*wide, **factors)), strict=True):
            assert one.is_contiguous()
            assert (one - other).abs().max() < 2e-5 * other.abs().max()
    assert len(calls) > 40


def test_a_mistake_in_the_shapes_keeps_its_message():
    with faster(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.ones(256, 256) @ torch.ones(264, 256)


def test_other_threads_and_later_code_keep_their_library(calls):
    square = torch.ones(256, 256)
    with faster(), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.mm, square, square).result()
    torch.mm(square, square)
    assert not calls


def test_a_gradient_penalty_trains_as_in_a_plain_loop(calls):
    def objective(model, inputs):
        inputs = inputs.clone().requires_grad_()
        [slopes] = torch.autograd.grad((scores := model(inputs)).sum(), inputs, create_graph=True)
        return F.softplus(scores).mean(1) + slopes.square().mean(1)

    model, inputs = nn.Sequential(nn.Linear(256, 192), nn.Tanh(), nn.Linear(192, 128)), torch.randn(256, 256)
    plain = copy.deepcopy(model).double()
    objective(plain, inputs.double()).mean().backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), lr=1)).step(inputs)
    assert len(calls) >= 9
    torch.testing.assert_close(model.double().state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
