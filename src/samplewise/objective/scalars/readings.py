"""What a traced scalar stands for: how its value on the whole batch follows from the micro-batches'."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import filterfalse
from typing import NamedTuple

import torch
from torch import Tensor

from samplewise.objective.scalars.tracing import OPERATIONS, Node, needs_gradient
from samplewise.tensors import Number, summing_dtype

# A value that is zero but for rounding, as a divergence is at first, has no digits to compare.
_SMALLEST_SCALE = 1e-2


class Kind(Enum):
    FIXED = auto()
    """The same in every micro-batch, as a constant or a weight penalty is."""
    MEAN = auto()
    """A mean whose count is known."""
    TOTAL = auto()
    """A sum over the micro-batch."""
    EXAMPLES = auto()
    """The number of examples."""
    PER_EXAMPLE = auto()
    """A mean over the examples."""
    ARITHMETIC = auto()


class Reading(NamedTuple):
    kind: Kind
    operation: str | None = None
    """What a node's has to be for this reading to fit. None takes any."""
    operands: tuple["Reading", ...] = ()

    def fits(self, node: Node) -> bool:
        if self.kind is not Kind.ARITHMETIC:
            return self.operation in (None, node.operation)
        is_alike = self.operation == node.operation and len(self.operands) == len(node.operands)
        return is_alike and all(map(Reading.fits, self.operands, node.operands))

    def leaves(self, node: Node) -> Iterator[tuple["Reading", Node]]:
        if self.kind is not Kind.ARITHMETIC:
            yield self, node
        for reading, operand in zip(self.operands, node.operands, strict=False):
            yield from reading.leaves(operand if needs_gradient(node) else _detached(operand))

    def value(self, means: Iterator[Tensor], examples: float) -> Tensor:
        """Return the whole batch's value, from the mean of each leaf's `total_and_count`."""
        if self.kind is Kind.ARITHMETIC:
            return OPERATIONS[str(self.operation)](*(operand.value(means, examples) for operand in self.operands))
        return next(means) * examples if self.kind in (Kind.TOTAL, Kind.EXAMPLES) else next(means)


def total_and_count(leaf: Reading, node: Node, examples: int) -> tuple[Number, Number]:
    value = node.value
    if isinstance(value, Tensor) and value.is_floating_point():
        value = value.to(summing_dtype(value))
    if leaf.kind is not Kind.MEAN:
        return value if leaf.kind in (Kind.TOTAL, Kind.EXAMPLES) else value * examples, examples
    if isinstance(node.count, Tensor):  # the mean of nothing is NaN
        return torch.where(node.count != 0, value, 0) * node.count, node.count
    return value * node.count if node.count else 0.0, node.count


@dataclass(frozen=True)
class Evidence:
    """One scalar in a trial: of two micro-batches apart, and then of both together."""

    nodes: tuple[Node, ...]
    examples: tuple[int, ...]
    tolerance: float | None
    """None if the passes drew random numbers, so that their values cannot be compared."""
    are_unlike: bool
    """Whether the two hold different examples. Otherwise, any function of their mean passes for a mean."""

    def candidates(self) -> Iterator[Reading]:
        """Yield the readings that agree with the trial, the one that rests most on the expression first."""
        operations = {(node.operation, len(node.operands)) for node in self.nodes}
        operation = self.nodes[0].operation if len(operations) == 1 else None
        if self._is_fixed():
            yield Reading(Kind.FIXED, operation)
            return
        if operation == "number" and tuple(node.value for node in self.nodes) == self.examples:
            yield Reading(Kind.EXAMPLES, operation)
        yield from filter(self.agrees_with, self._by_expression(operation))
        if self.tolerance is not None or operation == "number":
            kinds = (Kind.PER_EXAMPLE, Kind.TOTAL) if self.are_unlike else (Kind.TOTAL,)
            # Where the operands differ, as those of a loop over the examples do, so may the last operation.
            yield from filter(
                self.agrees_with, (Reading(kind, operation if operation != "number" else None) for kind in kinds)
            )

    def agrees_with(self, reading: Reading) -> bool:
        if self.tolerance is None and self.nodes[0].operation != "number":
            return True
        predicted, values = float(self.predicted(reading).detach()), [*map(_float, self.nodes)]
        scale = max(_SMALLEST_SCALE, *(abs(value) for value in values if math.isfinite(value)), 0)
        is_empty = math.isnan(predicted) and math.isnan(values[-1])
        return is_empty or predicted == values[-1] or abs(predicted - values[-1]) <= (self.tolerance or 1e-6) * scale

    def predicted(self, reading: Reading) -> Tensor:
        """Return the value of the two together, from those of the two apart. It can be differentiated."""
        apart = [
            [total_and_count(leaf, each, examples) for leaf, each in reading.leaves(node)]
            for node, examples in zip(self.nodes[:2], self.examples[:2], strict=True)
        ]
        means = (
            (_wide(total) + _wide(other_total)) / (_wide(count) + _wide(other_count))
            for (total, count), (other_total, other_count) in zip(*apart, strict=True)
        )
        return reading.value(means, self.examples[-1])

    def _by_expression(self, operation: str | None) -> Iterator[Reading]:
        if operation == "mean":
            first, second, both = (float(node.count) for node in self.nodes)
            if math.isclose(first + second, both, rel_tol=1e-2):
                yield Reading(Kind.MEAN, operation)
        elif operation == "sum":
            yield Reading(Kind.TOTAL, operation)
        elif operation in OPERATIONS:
            parts = zip(*(node.operands for node in self.nodes), strict=True)
            options = [[*Evidence(each, self.examples, self.tolerance, self.are_unlike).candidates()] for each in parts]
            if all(options):
                yield Reading(Kind.ARITHMETIC, operation, tuple(each[0] for each in options))
                # An operand may be linear in the examples and not in its own operands, as a mean times a size is.
                straight = (next(filterfalse(_is_curved, each), each[0]) for each in options)
                yield Reading(Kind.ARITHMETIC, operation, (*straight,))

    def _is_fixed(self) -> bool:
        sizes = [_sizes(node) for node in self.nodes]
        values = [*map(_float, self.nodes)]
        return sizes[0] == sizes[1] == sizes[2] and all(math.isclose(each, values[0], rel_tol=1e-7) for each in values)


def without_trial(node: Node, is_divided: bool = False) -> Reading | None:
    """Read only what cannot be misread: means, constants, and a sum that is divided by a sum."""
    if node.operation in ("mean", "number", "given"):
        return Reading(Kind.MEAN if node.operation == "mean" else Kind.FIXED, node.operation)
    if node.operation == "sum" and is_divided:
        return Reading(Kind.TOTAL, "sum")
    if node.operation not in OPERATIONS:
        return None
    is_divided |= node.operation == "div" and all("sum" in _operations(each) for each in node.operands)
    operands = [without_trial(operand, is_divided) for operand in node.operands]
    if all(each is not None and each.kind is Kind.FIXED for each in operands):
        return Reading(Kind.FIXED, node.operation)
    return Reading(Kind.ARITHMETIC, node.operation, (*filter(None, operands),)) if all(operands) else None


def _is_curved(reading: Reading) -> bool:
    varying = [operand.kind is not Kind.FIXED for operand in reading.operands]
    is_linear = reading.operation in ("add", "sub", "neg", "div") or (reading.operation == "mul" and not all(varying))
    return reading.kind is Kind.ARITHMETIC and (not is_linear or any(map(_is_curved, reading.operands)))


def walk(node: Node) -> Iterator[Node]:
    waiting, seen = [node], set()
    while waiting:
        if id(node := waiting.pop()) not in seen:
            seen.add(id(node))
            waiting += node.operands
            yield node


def _operations(node: Node) -> set[str]:
    return {each.operation for each in walk(node)}


def _sizes(node: Node) -> Sequence[object]:
    """Return what grows with the batch in an expression that depends on it. An empty selection equals no other."""
    return [
        object()
        if each.operation in ("mean", "sum") and not float(each.count)
        else float(each.count)
        if each.operation != "number"
        else each.value
        for each in walk(node)
    ]


def _detached(node: Node) -> Node:
    return replace(node, value=node.value.detach()) if isinstance(node.value, Tensor) else node


def _float(node: Node) -> float:
    return float(node.value.detach() if isinstance(node.value, Tensor) else node.value)


def _wide(number: Number) -> Tensor:
    return torch.as_tensor(number, dtype=torch.float64, device="cpu")
