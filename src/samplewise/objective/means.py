"""Means that keep their denominators, so that any split of a batch adds up to the same value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samplewise.errors import UserError
from samplewise.tensors import Number

_NARROW = (torch.float16, torch.bfloat16)


class Term(NamedTuple):
    """`weight * total / denominator`. With none, `total` is a scalar as the objective has computed it."""

    weight: float
    total: Number
    denominator: Number | None
    samples: Number | None


class Mean:
    """A sum and its denominator. `samples` advances the clock where `count` is no count, as with weights.

    Means may be scaled, and added to each other and to scalars. Each term keeps its own denominator.

    >>> float(2 * Mean(torch.tensor(6.0), 3) + Mean(torch.tensor(1.0), 4))
    4.25
    """

    __slots__ = ("terms",)
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to us

    def __init__(self, total: Number, count: Number, samples: Number | None = None) -> None:
        for name, value in (("total", total), ("count", count), ("samples", samples)):
            if isinstance(value, Tensor) and value.ndim:
                raise UserError(
                    f"a Mean's {name} is a scalar, not of shape {list(value.shape)}; sum it, or use sw.mean"
                )
        if isinstance(count, Tensor) and count.requires_grad:
            raise UserError("a mean's denominator cannot be differentiated across micro-batches; detach the weights")
        self.terms: tuple[Term, ...] = (Term(1.0, total, count, count if samples is None else samples),)

    def __add__(self, other: "Mean | Number") -> "Mean":
        if isinstance(other, int) and other == 0:  # the start of `sum`
            return self
        return _from_terms(self.terms + terms_of(other, "a term of the sum"))

    def __radd__(self, other: Number) -> "Mean":
        terms = (self + other).terms
        is_per_sample = isinstance(other, Tensor) and other.ndim == 1
        return _from_terms(terms[-1:] + terms[:-1] if is_per_sample else terms)

    def __mul__(self, factor: Number) -> "Mean":
        if isinstance(factor, Mean) or (isinstance(factor, Tensor) and factor.ndim):
            raise UserError("a mean can be scaled only by a scalar; for a function of means, see sw.derived")
        if isinstance(factor, Tensor):
            return _from_terms(tuple(term._replace(total=term.total * factor) for term in self.terms))
        return _from_terms(tuple(Term(weight * factor, *rest) for weight, *rest in self.terms))  # type: ignore[arg-type]

    __rmul__ = __mul__

    def __truediv__(self, divisor: Number) -> "Mean":
        return self * (divisor if isinstance(divisor, Mean) else 1 / divisor)

    def __neg__(self) -> "Mean":
        return self * -1

    def __sub__(self, other: "Mean | Number") -> "Mean":
        return self + -other

    def __rsub__(self, other: Number) -> "Mean":
        return (-self).__radd__(other)

    def tensor(self) -> Tensor:
        """Return the value over this micro-batch alone, as a plain loop would compute it."""
        parts = [
            weight * total / (1 if count is None else count + (count == 0)) for weight, total, count, _ in self.terms
        ]
        return torch.as_tensor(sum(parts))

    def __float__(self) -> float:
        return float(self.tensor().detach())


@dataclass(frozen=True)
class Derived:
    function: Callable[..., float]
    means: tuple[Any, ...]


@dataclass(frozen=True)
class Collected:
    function: Callable[..., Any]
    rows: tuple[Any, ...]


def mean(values: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Mean:
    """The mean of all of `values` where `mask` is true, weighted by `weights`. Each such value is a sample.

    `mask` and `weights` have as many dimensions as `values`; those of size 1 are broadcast.

    >>> float(mean(torch.tensor([[1.0, 3.0], [5.0, math.nan]]), mask=torch.tensor([[1, 1], [1, 0]])))
    3.0
    """
    if mask is None and weights is None:
        return Mean(total_of(values), values.numel())
    samples: Number = values.numel()
    if mask is not None:
        if mask.is_floating_point():
            raise UserError("mask must be true or false; write mask=mask.bool(), or pass it as weights=")
        mask = _fitted("mask", mask, values).bool()
        samples = mask.sum()
        if weights is None:
            # A product with the mask would let a NaN in the padding through.
            return Mean(total_of(torch.where(mask, values, 0)), samples)
    assert weights is not None
    weights = _fitted("weights", weights, values)
    weights = weights if mask is None else torch.where(mask, weights, 0)
    return Mean(total_of(torch.where(weights != 0, values, 0) * weights), total_of(weights), samples)


def derived(function: Callable[..., float], *means: Mean | Tensor) -> Derived:
    """A metric that is no mean: `function` of the exact `means`, taken over all the data first."""
    return Derived(function, means)


def collected(function: Callable[..., Any], *tensors: Any) -> Collected:
    """A metric that needs every row, such as AUROC: `function` of the `tensors`, each joined over all the data.

    They arrive on the CPU, in the data's order; lists are joined too. Only evaluation computes it.
    """
    if not callable(function) or not tensors:
        raise UserError("collected takes a function and then its arguments; write sw.collected(auroc, scores, labels)")
    return Collected(function, tensors)


def perplexity(loss: Mean | Tensor) -> Derived:
    """The exponential of a mean loss in nats."""
    return derived(lambda nats: math.inf if nats > 700 else math.exp(nats), loss)


def f1(predicted: Tensor, actual: Tensor, mask: Tensor | None = None) -> Derived:
    """The F1 score of true-or-false predictions. It is 0 if nothing is predicted or actual."""
    predicted, actual = predicted.bool(), _fitted("actual", actual, predicted).bool()
    rates = [mean(values, mask) for values in (predicted & actual, predicted, actual)]
    return derived(lambda hits, claimed, real: 2 * hits / (claimed + real) if hits else 0.0, *rates)


def total_of(values: Tensor) -> Tensor:
    return values.sum(dtype=torch.float32) if values.dtype in _NARROW else values.sum()


def terms_of(value: Any, name: str) -> tuple[Term, ...]:
    """Read any form of objective value."""
    if isinstance(value, Mean):
        return value.terms
    if isinstance(value, Tensor):
        if value.ndim == 1:
            return (Term(1.0, total_of(value), value.shape[0], value.shape[0]),)
        if value.ndim == 0:
            return (Term(1.0, value, None, None),)
        raise UserError(
            f"{name} has shape {list(value.shape)}, and [batch, time] tokens look like [batch, features]; "
            "write sw.mean(values, mask=...) if each value is a sample, or reduce it to one value per sample"
        )
    if isinstance(value, int | float) or hasattr(value, "__float__"):
        return (Term(1.0, float(value), None, None),)
    raise UserError(f"{name} is a {type(value).__name__}; return a 1-D tensor, a scalar or sw.mean(...)")


def _from_terms(terms: tuple[Term, ...]) -> Mean:
    combined = object.__new__(Mean)
    combined.terms = terms
    return combined


def _fitted(name: str, tensor: Tensor, values: Tensor) -> Tensor:
    if tensor.shape == values.shape:
        return tensor
    if tensor.ndim != values.ndim or any(
        own not in (1, size) for own, size in zip(tensor.shape, values.shape, strict=True)
    ):
        raise UserError(
            f"{name} has shape {list(tensor.shape)}, and the values {list(values.shape)}; "
            f"give it the same dimensions, as in {name}[..., None]"
        )
    return tensor.expand_as(values)
