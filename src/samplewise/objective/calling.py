"""Calling the user's objective, and reading what it returns."""

import functools
import inspect
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from samplewise.clock import Clock
from samplewise.data.source import MicroBatch
from samplewise.errors import UserError
from samplewise.objective.coupled import Rows, WholeBatch, as_rows
from samplewise.objective.means import Collected, Derived, Term, terms_of
from samplewise.objective.totals import LOSS, Name, Terms
from samplewise.parallel.workers import Workers
from samplewise.tensors import Number, map_tensors, summing_dtype

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
Function = TypeVar("Function", bound=Callable[..., Any])
is_on_host: Callable[[Tensor], bool] = operator.attrgetter("is_cpu")


def with_counts(counts: Callable[[Any], Sequence[Number]]) -> Callable[[Function], Function]:
    """Declare the denominator of each term of an objective's loss, as a function of a micro-batch.

    A loss with several denominators needs them before its first backward pass. Without this, the engine
    learns them by running the objective twice. A scalar term counts the micro-batch's examples.
    """

    def declare(objective: Function) -> Function:
        objective.declared_counts = counts  # type: ignore[attr-defined]
        return objective

    return declare


@dataclass(slots=True)
class Output:
    """What the objective returned for one micro-batch."""

    loss: Terms
    """Its totals can be differentiated."""
    samples: Number
    means: dict[Name, Terms]
    """The loss and the metrics, detached."""
    state: Any = None
    collected: dict[str, Collected] | None = None
    has_scalars: bool = False
    """Whether a scalar tensor has been taken for a mean over the examples. `ScalarReader` finds what it is."""

    def counts(self) -> list[Number]:
        return [count for _, _, count in self.loss]

    def gradients(self, divisors: Sequence[Number], scale: float) -> tuple[list[Tensor], list[Tensor]]:
        """Return the arguments of `backward` that differentiate each total, divided by its divisor."""
        totals, slopes = [], []
        for place, (weight, total, _) in enumerate(self.loss):
            if isinstance(total, Tensor) and total.requires_grad:
                totals.append(total)
                slopes.append(_slope(weight * scale, divisors[place], total))
        return totals, slopes


class Objective:
    """`function(model, batch)`, under `autocast`, and `compiled` if that is asked for."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, autocast: Wrapper, compiled: Wrapper) -> None:
        if not callable(function):
            raise UserError(f"the objective is a function of (model, batch), not a {type(function).__name__}")
        if hasattr(function, "for_model"):  # an objective that serves many kinds of model has its own form for some
            function = function.for_model(model)
        arguments = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        self.takes_clock = "clock" in arguments
        self.takes_state = "state" in arguments
        self.declared_counts: Callable[[Any], Sequence[Number]] | None = getattr(function, "declared_counts", None)
        self.formulas: dict[str, Callable[..., float]] = {}
        """The function of each derived metric that this worker has seen."""
        eager = function.encode if isinstance(function, WholeBatch) else function
        self.is_coupled = isinstance(function, WholeBatch)
        if isinstance(function, WholeBatch):
            self._encode, function = autocast(compiled(function.encode)), function.loss
        self._function = autocast(compiled(function))
        self._plain, self._eager = eager, autocast(eager)
        self.model = model

    def __call__(self, micro_batch: MicroBatch, clock: Clock, state: Any = None) -> Output:
        return self.read(self.call(micro_batch, clock, state), micro_batch.examples)

    def call(self, micro_batch: MicroBatch, clock: Clock, state: Any = None) -> Any:
        return self._function(self.model, micro_batch.data, **self._extras(clock, state))

    def uncompiled(self, micro_batch: MicroBatch, clock: Clock) -> Any:
        """For trials, since compiling each size that is tried would be slow."""
        return self._eager(self.model, micro_batch.data, **self._extras(clock, None))

    def plain(self, micro_batch: MicroBatch, clock: Clock) -> Any:
        """For trials, without autocast too."""
        return self._plain(self.model, micro_batch.data, **self._extras(clock, None))

    def trial_pass(self, micro_batch: MicroBatch, clock: Clock) -> object:
        """Return the tensors of a pass that only measures memory."""
        returned = self.uncompiled(micro_batch, clock)
        return returned if self.is_coupled else self.read(returned, micro_batch.examples).loss

    def encode(self, micro_batch: MicroBatch) -> Rows:
        """With `couple`, this takes the place of a call if the objective `is_coupled`."""
        return as_rows(self._encode(self.model, micro_batch.data))

    def couple(self, rows: Sequence[Tensor], examples: int) -> Output:
        return self.read(self._function(self.model, *rows), examples)

    def read(self, returned: Any, examples: int) -> Output:
        if type(returned) is Tensor and returned.ndim == 1 and returned.dtype is torch.float32:
            # A sum in the graph would cost a small model 4% of its step.
            count = returned.shape[0]
            return Output([(1.0, returned, count)], count, {LOSS: [(1.0, returned.detach(), count)]})
        terms = self.terms_in(returned)
        loss, samples = counted(terms[LOSS], examples), terms[LOSS][0].samples
        means = {name: detached(loss if name == LOSS else counted(each, examples)) for name, each in terms.items()}
        output = Output(loss, examples if samples is None else samples, means)
        output.has_scalars = any(
            term.denominator is None and isinstance(term.total, Tensor)
            for name, each in terms.items()
            if name != LOSS or self.declared_counts is None
            for term in each
        )
        for metric, value in returned.items() if isinstance(returned, Mapping) else ():
            if metric == "state":
                output.state = map_tensors(Tensor.detach, value)
            elif isinstance(value, Derived):
                self.formulas[metric] = value.function
            elif isinstance(value, Collected):
                output.collected = (output.collected or {}) | {metric: value}
        return output

    @staticmethod
    def terms_in(returned: Any) -> dict[Name, Sequence[Term]]:
        """Return the terms of the loss, and then those of each metric or argument of a derived one."""
        if not isinstance(returned, Mapping):
            return {LOSS: terms_of(returned, "the loss")}
        if "loss" not in returned:
            raise UserError(f"the objective returned {list(returned)}; add the key 'loss'")
        terms: dict[Name, Sequence[Term]] = {LOSS: terms_of(returned["loss"], "the loss")}
        for metric, value in returned.items():
            if isinstance(value, Derived):
                for argument, mean in enumerate(value.means):
                    terms[Name(metric, argument)] = terms_of(mean, f"the metric {metric!r}")
            elif metric not in ("loss", "state") and not isinstance(value, Collected):
                terms[Name(metric)] = terms_of(value, f"the metric {metric!r}")
        return terms

    def _extras(self, clock: Clock, state: Any) -> dict[str, Any]:
        extras: dict[str, Any] = {"clock": clock} if self.takes_clock else {}
        if self.takes_state:
            extras["state"] = state
        return extras

    def share_formulas(self, workers: Workers) -> None:
        """Give them to workers that have had no micro-batch, so that all report the same metrics."""
        copies = {}
        for name, formula in self.formulas.items():
            with suppress(pickle.PicklingError, TypeError, RuntimeError):  # a metric should not cost a run
                copies[name] = cloudpickle.dumps(formula)
        for share in workers.gather(copies):
            self.formulas |= {name: pickle.loads(copy) for name, copy in share.items() if name not in self.formulas}


def counted(terms: Sequence[Term], examples: int) -> Terms:
    """A scalar counts as a mean over the examples: its total is the scalar times their number."""
    return [
        (weight * examples, total, examples) if count is None else (weight, total, count)
        for weight, total, count, _ in terms
    ]


def detached(terms: Terms) -> Terms:
    return [(weight, total.detach() if isinstance(total, Tensor) else total, count) for weight, total, count in terms]


def _slope(weight: float, divisor: Number, total: Tensor) -> Tensor:
    """Return `weight / divisor` like `total`, or zero for a term with no samples.

    What is too large for a 16-bit total becomes infinite, so that the loss scale backs off.
    """
    if type(divisor) is not int and isinstance(divisor, Tensor) and not is_on_host(divisor):
        slopes = torch.where(divisor != 0, weight / divisor.to(summing_dtype(total)), 0)
        return slopes.to(total.dtype).expand_as(total)
    slope = weight / float(divisor) if divisor else 0.0
    if is_on_host(total):
        return _constant(slope, total.dtype, total.shape)
    return torch.full_like(total, slope, dtype=summing_dtype(total)).to(total.dtype)


@functools.lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu").expand(shape)
