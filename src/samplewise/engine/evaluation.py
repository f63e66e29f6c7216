"""Evaluation and prediction: shared out among the workers, exact, and in input order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.data.source import MicroBatch, Reader, Source
from samplewise.engine.context import Context
from samplewise.engine.metrics import Tally, sum_rows
from samplewise.engine.objective import Objective
from samplewise.errors import UserError
from samplewise.tensors import read, to_device


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise UserError("evaluation runs without gradients; take yours under `with torch.enable_grad():`") from error
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


def evaluate(context: Context, objectives: Mapping[str, Objective], source: Source, clock: Clock) -> dict[str, float]:
    """Return the metrics of each objective, named with its key as a prefix."""
    tallies = {prefix: Tally() for prefix in objectives}
    states: dict[tuple[str, int], Any] = {}
    for _, micro_batch in _seeded(context, source):
        for prefix, objective in objectives.items():
            output = objective(micro_batch, clock, states.get((prefix, micro_batch.number)))
            tallies[prefix].add(output.layout, sum_rows(read(output.numbers, context.device), output.layout, 1))
            if source.carries_state:
                states[prefix, micro_batch.number] = output.state

    metrics: dict[str, float] = {}
    shares = context.workers.gather(tallies)
    for prefix, objective in objectives.items():
        whole = Tally()
        for layout, sums in (item for share in shares for item in share[prefix].sums.items()):
            whole.add(layout, sums)
        if not whole.sums:
            raise UserError("there is nothing to evaluate: the data gave no batch; a generator can be read only once")
        metrics |= whole.metrics(objective.formulas, prefix)
    # A worker that had no batch has never seen the functions of the derived metrics.
    return max(context.workers.gather(metrics), key=len)


def predict(context: Context, function: Callable[[Any, Any], Any], source: Source) -> Any:
    own = [
        (place, to_device(function(context.model, micro_batch.data), seeds.CPU))
        for place, micro_batch in _seeded(context, source)
    ]
    outputs = sorted((item for share in context.workers.gather(own) for item in share), key=lambda item: item[0])
    if not outputs:
        raise UserError("there is nothing to predict: the data gave no batch; a generator can be read only once")
    return _concatenate([output for _, output in outputs])


def call_model(model: nn.Module, batch: Any) -> Any:
    """The default prediction: the model's output for a tensor, a tuple's first item, or a dict as keywords."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if type(batch) in (tuple, list) else batch)


def _seeded(context: Context, source: Source) -> Iterator[tuple[int, MicroBatch]]:
    with closing(source.in_order(Reader(context.seed, context.workers, context.device))) as micro_batches:
        for place, micro_batch in micro_batches:
            seeds.reseed(seeds.derive(context.seed, seeds.Purpose.EVALUATE, place), context.device)
            yield place, micro_batch


def _concatenate(outputs: Sequence[Any]) -> Any:
    """Join along the first axis. Tensors that were padded differently become a list of rows."""
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: _concatenate([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        return tuple(_concatenate(column) for column in zip(*outputs, strict=True))
    if not isinstance(first, Tensor | np.ndarray | list) or getattr(first, "ndim", 1) == 0:
        raise UserError(
            f"a prediction is a {type(first).__name__} with no rows; "
            "return a tensor or list with one row per example, or a tuple or dict of them"
        )
    if isinstance(first, list) or any(output.shape[1:] != first.shape[1:] for output in outputs):
        return [row for output in outputs for row in output]
    return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
