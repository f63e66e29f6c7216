"""From a traced scalar and its reading to totals and counts, and from their sums back to the scalar."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from samplewise.objective.scalars.readings import Kind, Reading, total_and_count
from samplewise.objective.scalars.tracing import Node, needs_gradient
from samplewise.objective.totals import Sum, Terms
from samplewise.tensors import Number


class NotLinear(Exception):
    """The whole batch's gradient of this scalar is no weighted sum of the micro-batches' gradients."""


class Sizes(NamedTuple):
    own: int
    """The examples of the micro-batch."""
    whole: int
    """Those of its batch, over all workers."""


@dataclass
class _Form:
    """A sum of quotients, of a mean over the examples, and of what is the same in every micro-batch."""

    quotients: list[tuple[Number, Number]] = field(default_factory=list)
    per_example: list[Number] = field(default_factory=list)
    fixed: list[Number] = field(default_factory=list)

    def __add__(self, other: "_Form") -> "_Form":
        return _Form(self.quotients + other.quotients, self.per_example + other.per_example, self.fixed + other.fixed)

    def __mul__(self, factor: Number) -> "_Form":
        quotients = [(total * factor, count) for total, count in self.quotients]
        return _Form(quotients, [each * factor for each in self.per_example], [each * factor for each in self.fixed])


def loss_terms(reading: Reading, node: Node, sizes: Sizes) -> Terms:
    """Return terms whose whole-batch means add up to the scalar. There are as few as can be."""
    form = _linear(reading, node, sizes)
    if len(form.quotients) == 1 and not form.per_example:
        # Any weights that add up to one serve a penalty, so it needs no denominator of its own.
        ((total, count),) = form.quotients
        return [(1.0, total + sum(form.fixed) * count if form.fixed else total, count)]
    rest = [*form.per_example, *form.fixed]
    terms: Terms = [(1.0, total, count) for total, count in form.quotients]
    return [*terms, (sizes.own, sum(rest), sizes.own)] if rest else terms


def _linear(reading: Reading, node: Node, sizes: Sizes) -> _Form:
    if reading.kind is Kind.FIXED:
        return _Form(fixed=[node.value])
    if reading.kind is Kind.MEAN:
        return _Form([total_and_count(reading, node, sizes.own)])
    if reading.kind is Kind.PER_EXAMPLE:
        return _Form(per_example=[node.value])
    if reading.kind is not Kind.ARITHMETIC:
        return _Form(per_example=[_share(reading, node, sizes) * (sizes.whole / sizes.own)])
    pairs = [*zip(reading.operands, node.operands, strict=True)]
    if not needs_gradient(node) and any(map(needs_gradient, node.operands)):
        with torch.no_grad():  # the objective has detached it
            return _arithmetic(reading.operation, pairs, sizes) * 1.0
    return _arithmetic(reading.operation, pairs, sizes)


def _arithmetic(operation: str | None, pairs: Sequence[tuple[Reading, Node]], sizes: Sizes) -> _Form:
    if operation in ("add", "sub"):
        first, *others = (_linear(*pair, sizes) for pair in pairs)
        return sum(others, first) if operation == "add" else first + others[0] * -1
    if scaled := _scaled(operation, pairs):
        return _linear(*scaled[0], sizes) * scaled[1]
    if operation != "div" or needs_gradient(pairs[1][1]):
        raise NotLinear
    total, count = (_share(*pair, sizes) for pair in pairs)
    is_floor = pairs[1][0].kind is Kind.TOTAL and not isinstance(count, Tensor) and count == 1 and total == 0
    return _Form([(total, 0 if is_floor else count)])  # as of `max(count, 1)`, with nothing to count


def _share(reading: Reading, node: Node, sizes: Sizes) -> Number:
    """Return this micro-batch's part of a value that is a sum over the micro-batches."""
    if reading.kind in (Kind.TOTAL, Kind.EXAMPLES):
        return total_and_count(reading, node, sizes.own)[0]
    if reading.kind is Kind.FIXED:
        return node.value * (sizes.own / sizes.whole)
    if reading.kind is not Kind.ARITHMETIC:
        raise NotLinear
    if not needs_gradient(node) and any(map(needs_gradient, node.operands)) and torch.is_grad_enabled():
        with torch.no_grad():
            return _share(reading, node, sizes) * 1.0
    pairs = [*zip(reading.operands, node.operands, strict=True)]
    if reading.operation in ("add", "sub"):
        first, *others = (_like(_share(*pair, sizes), node.value) for pair in pairs)
        return sum(others, first) if reading.operation == "add" else first - others[0]
    if scaled := _scaled(reading.operation, pairs):
        return _like(_share(*scaled[0], sizes), node.value) * scaled[1]
    floor = node.operands[-1].value
    if reading.operation == "clamp_min" and not needs_gradient(node) and not isinstance(floor, Tensor) and floor <= 1:
        return _share(*pairs[0], sizes)  # it only guards against a count of zero
    raise NotLinear


def _scaled(operation: str | None, pairs: Sequence[tuple[Reading, Node]]) -> tuple[tuple[Reading, Node], Number] | None:
    """Return the operand and the factor, if the operation only scales one operand."""
    if operation == "neg":
        return pairs[0], -1
    if operation in ("mul", "div") and pairs[1][0].kind is Kind.FIXED:
        factor = pairs[1][1].value
        return pairs[0], factor if operation == "mul" else 1 / _like(factor, pairs[0][1].value)
    return (pairs[1], pairs[0][1].value) if operation == "mul" and pairs[0][0].kind is Kind.FIXED else None


def _like(number: Number, model: Number) -> Number:
    """An integer tensor would otherwise turn into float32, whatever the precision of the run."""
    if isinstance(number, Tensor) and isinstance(model, Tensor):
        return number.to(torch.promote_types(number.dtype, model.dtype))
    return number


class Fold(NamedTuple):
    """Computes a reported scalar from the sums of its leaves."""

    readings: tuple[Reading, ...]
    weights: tuple[float, ...]

    def __call__(self, leaves: Sequence[Sum], examples: float) -> float:
        means = (torch.tensor(each.total, dtype=torch.float64, device="cpu") / each.count for each in leaves)
        pairs = zip(self.weights, self.readings, strict=True)
        return sum(weight * float(reading.value(means, examples)) for weight, reading in pairs)
