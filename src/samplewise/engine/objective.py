"""Calling the user's objective, and reading what it returns."""

import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from samplewise.clock import Clock
from samplewise.data.source import MicroBatch
from samplewise.engine.means import Derived, Term, terms_of
from samplewise.engine.precision import Precision
from samplewise.errors import UserError
from samplewise.parallel.workers import Workers
from samplewise.tensors import Number, map_tensors

Function = TypeVar("Function", bound=Callable[..., Any])

Layout = tuple[tuple[str, int, int], ...]
"""For each mean: its metric's name, its place among a derived metric's arguments (or -1), and its terms."""

ONE_LOSS: Layout = (("loss", -1, 1),)


class Output(NamedTuple):
    loss: list[tuple[float, Number, Number]]
    """The weight, total and count of each term of the loss."""
    layout: Layout
    numbers: list[Number]
    """The examples and the samples, and then the weight, total and count of every term in the layout."""
    state: Any


def with_counts(counts: Callable[[Any], Sequence[Number]]) -> Callable[[Function], Function]:
    """Declare the denominator of each term of an objective's loss, as a function of a micro-batch.

    A loss with several denominators needs them before its first backward pass. Without this, the engine
    learns them by running the objective twice. A scalar term counts the micro-batch's examples.
    """

    def declare(objective: Function) -> Function:
        objective.declared_counts = counts  # type: ignore[attr-defined]
        return objective

    return declare


class Objective:
    def __init__(self, function: Callable[..., Any], model: nn.Module, precision: Precision, compile: bool) -> None:
        if not callable(function):
            raise UserError(f"the objective is a function of (model, batch), not a {type(function).__name__}")
        arguments = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        self.takes_clock = "clock" in arguments
        self.takes_state = "state" in arguments
        self.declared_counts: Callable[[Any], Sequence[Number]] | None = getattr(function, "declared_counts", None)
        self.formulas: dict[str, Callable[..., float]] = {}
        """The function of each derived metric that this worker has seen."""
        self.function = precision.autocast(torch.compile(function) if compile else function)
        self._model = model

    def __call__(self, micro_batch: MicroBatch, clock: Clock, state: Any = None) -> Output:
        return self.read(self.run(micro_batch, clock, state), micro_batch.examples)

    def run(self, micro_batch: MicroBatch, clock: Clock, state: Any = None) -> Any:
        extras: dict[str, Any] = {"clock": clock} if self.takes_clock else {}
        if self.takes_state:
            extras["state"] = state
        return self.function(self._model, micro_batch.data, **extras)

    def share_formulas(self, workers: Workers) -> None:
        """Give them to workers that have had no micro-batch, so that all report the same metrics."""
        copies = {}
        for name, formula in self.formulas.items():
            with suppress(pickle.PicklingError, TypeError, RuntimeError):  # a metric should not cost a run
                copies[name] = cloudpickle.dumps(formula)
        for share in workers.gather(copies):
            self.formulas |= {name: pickle.loads(copy) for name, copy in share.items() if name not in self.formulas}

    def read(self, returned: Any, examples: int) -> Output:
        values = returned if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in values:
            raise UserError(f"the objective returned {list(values)}; add the key 'loss'")

        terms = terms_of(values["loss"], "the loss")
        samples = terms[0].samples
        loss = _resolved(terms, examples)
        numbers: list[Number] = [examples, examples if samples is None else samples]
        layout: Layout = (("loss", -1, len(terms)),)
        _add_detached(numbers, loss)
        for name, value in values.items():
            if name == "loss" or name == "state":
                continue
            arguments = [(-1, value)]
            if isinstance(value, Derived):
                self.formulas[name], arguments = value.function, list(enumerate(value.means))
            for place, argument in arguments:
                terms = terms_of(argument, f"the metric {name!r}")
                layout += ((name, place, len(terms)),)
                _add_detached(numbers, _resolved(terms, examples))
        state = map_tensors(Tensor.detach, values["state"]) if "state" in values else None
        return Output(loss, layout, numbers, state)


def _resolved(terms: Sequence[Term], examples: int) -> list[tuple[float, Number, Number]]:
    """A scalar is a mean over the examples: its total is the scalar times their number."""
    return [
        (weight * examples, total, examples) if count is None else (weight, total, count)
        for weight, total, count, _ in terms
    ]


def _add_detached(numbers: list[Number], terms: list[tuple[float, Number, Number]]) -> None:
    for weight, total, count in terms:
        numbers += (weight, total.detach() if isinstance(total, Tensor) else total, count)
