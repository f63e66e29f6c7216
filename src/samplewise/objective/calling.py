"""Calling the user's objective, and reading what it returns."""

import functools
import inspect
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
from samplewise.tensors import Number, map_tensors

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
Function = TypeVar("Function", bound=Callable[..., Any])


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
        self._eager = autocast(eager)
        self._model = model

    def __call__(self, micro_batch: MicroBatch, clock: Clock, state: Any = None) -> Output:
        returned = self._function(self._model, micro_batch.data, **self._extras(clock, state))
        return self.read(returned, micro_batch.examples)

    def trial_pass(self, micro_batch: MicroBatch, clock: Clock) -> object:
        """Return the tensors of a pass that only measures memory. Compiling each size that is tried would be slow."""
        if self.is_coupled:
            return self._eager(self._model, micro_batch.data)
        return self.read(
            self._eager(self._model, micro_batch.data, **self._extras(clock, None)), micro_batch.examples
        ).loss

    def encode(self, micro_batch: MicroBatch) -> Rows:
        """With `couple`, this takes the place of a call if the objective `is_coupled`."""
        return as_rows(self._encode(self._model, micro_batch.data))

    def couple(self, rows: Sequence[Tensor], examples: int) -> Output:
        return self.read(self._function(self._model, *rows), examples)

    def read(self, returned: Any, examples: int) -> Output:
        if type(returned) is Tensor or not isinstance(returned, Mapping):
            return _read_loss(returned, examples)
        if "loss" not in returned:
            raise UserError(f"the objective returned {list(returned)}; add the key 'loss'")
        output = _read_loss(returned["loss"], examples)
        for metric, value in returned.items():
            if metric == "state":
                output.state = map_tensors(Tensor.detach, value)
            elif isinstance(value, Derived):
                self.formulas[metric] = value.function
                for argument, mean in enumerate(value.means):
                    output.means[Name(metric, argument)] = _read_metric(mean, metric, examples)
            elif isinstance(value, Collected) and metric != "loss":
                output.collected = (output.collected or {}) | {metric: value}
            elif metric != "loss":
                output.means[Name(metric)] = _read_metric(value, metric, examples)
        return output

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


def _read_loss(loss: Any, examples: int) -> Output:
    if type(loss) is Tensor and loss.ndim == 1 and loss.dtype is torch.float32:
        # A sum in the graph would cost a small model 4% of its step.
        count = loss.shape[0]
        return Output([(1.0, loss, count)], count, {LOSS: [(1.0, loss.detach(), count)]})
    terms = terms_of(loss, "the loss")
    samples, counted = terms[0].samples, _counted(terms, examples)
    return Output(counted, examples if samples is None else samples, {LOSS: _detached(counted)})


def _read_metric(value: Any, metric: str, examples: int) -> Terms:
    return _detached(_counted(terms_of(value, f"the metric {metric!r}"), examples))


def _counted(terms: Sequence[Term], examples: int) -> Terms:
    """A scalar is a mean over the examples: its total is the scalar times their number."""
    return [
        (weight * examples, total, examples) if count is None else (weight, total, count)
        for weight, total, count, _ in terms
    ]


def _detached(terms: Terms) -> Terms:
    return [(weight, total.detach() if isinstance(total, Tensor) else total, count) for weight, total, count in terms]


def _slope(weight: float, divisor: Number, total: Tensor) -> Tensor:
    """Return `weight / divisor` like `total`, or zero for a term with no samples."""
    if type(divisor) is not int and isinstance(divisor, Tensor) and not divisor.is_cpu:
        return torch.where(divisor != 0, weight / divisor.to(total.dtype), 0).expand_as(total)
    slope = weight / float(divisor) if divisor else 0.0
    return _constant(slope, total.dtype, total.shape) if total.is_cpu else torch.full_like(total, slope)


@functools.lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu").expand(shape)
