"""Evaluation and prediction: shared out among the workers, exact, and in input order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samplewise import seeds, torch_private
from samplewise.clock import Clock
from samplewise.data.batches import Batches
from samplewise.data.source import MicroBatch, Reader, Source
from samplewise.engine.context import Context, Pass
from samplewise.errors import UserError
from samplewise.objective.calling import Objective, Output
from samplewise.objective.coupled import Rows, copy_of, join
from samplewise.objective.scalars.reader import SPLIT_WOULD_CHANGE_IT, ScalarReader
from samplewise.objective.scalars.study import Study
from samplewise.objective.scalars.tracing import Tape
from samplewise.objective.scalars.trials import Split, splits
from samplewise.objective.totals import Sums, Totals
from samplewise.parallel.workers import Workers
from samplewise.tensors import map_tensors, to_device

_OTHER_BRANCHES = (
    "the objective computes a scalar in one way for some batches and in another way for others, so it has no value "
    "over all the data; give the same terms each time, as in sw.mean(values, mask=mask)"
)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if not torch_private.is_about_missing_graph(error):
            raise
        raise UserError("evaluation runs without gradients; take yours under `with torch.enable_grad():`") from error
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


class _Scorer:
    """One objective's metrics over one pass of the data."""

    def __init__(
        self, context: Context, clock: Clock, objective: Objective, scalars: ScalarReader, source: Source
    ) -> None:
        self._context, self._clock, self._objective, self._source = context, clock, objective, source
        self._scalars = scalars
        self._scalars.folds = {}
        self._by_slot: dict[int, Sums] = {}
        self._unread: deque[tuple[Sums, Callable[[], list[Sums]]]] = deque()
        self._carried: dict[int, Any] = {}
        self._encoded: list[tuple[int, int, int, Rows]] = []
        self._collected: list[tuple[int, str, tuple[Any, ...]]] = []
        self._functions: dict[str, Callable[..., Any]] = {}

    def take(self, place: int, micro_batch: MicroBatch) -> None:
        if self._objective.is_coupled:
            rows = to_device(copy_of(self._objective.encode(micro_batch)), seeds.CPU)
            batch = place if micro_batch.batch is None else micro_batch.batch
            self._encoded.append((place, batch, micro_batch.examples, rows))
            return
        carried = self._carried.get(micro_batch.number)
        output = None if self._scalars.is_needed else self._objective(micro_batch, self._clock, carried)
        if output is None or output.has_scalars:
            output = self._traced(place, micro_batch, carried)
        self._add(place, micro_batch.examples, output)
        if self._source.carries_state:
            self._carried[micro_batch.number] = output.state

    def metrics(self, prefix: str) -> dict[str, float]:
        workers = self._context.workers
        if self._objective.is_coupled:
            self._couple()
        self._read(but=0)
        whole = Sums.of(workers.in_order(self._by_slot))
        folds = self._scalars.share(workers)
        if any(
            name in theirs and theirs[name] != fold for theirs in folds for name, fold in self._scalars.folds.items()
        ):
            raise UserError(_OTHER_BRANCHES)
        if not whole.means:
            raise UserError("there is nothing to evaluate: the data gave no batch; a generator can be read only once")
        metrics = self._scalars.fold(whole).metrics(self._objective.formulas, prefix)
        collected = _gathered_by_place(workers, self._collected)
        for metric, function in self._functions.items():
            columns = _concatenate([rows for _, name, rows in collected if name == metric], f"the metric {metric!r}")
            metrics[prefix + metric] = float(function(*columns))
        return metrics

    def _traced(self, place: int, micro_batch: MicroBatch, carried: Any) -> Output:
        context, scalars, earlier = self._context, self._scalars, dict(self._scalars.folds)

        def call(tape: Tape) -> Any:
            context.seeder.with_own(seeds.Purpose.EVALUATE, place)
            with tape:
                return self._objective.call(micro_batch, self._clock, carried)

        def study() -> tuple[Study, Iterable[Split]]:
            sampler = partial(self._source.sample, Reader(context.seeder.seed, context.workers, context.device))
            method = Study(self._objective, self._clock, context.device, trains=False, may_differentiate=False)
            return method, splits(micro_batch, (), sampler)

        scalars.is_needed = True
        output = scalars(call, micro_batch, micro_batch.examples, study)
        if any(scalars.folds[name] != fold for name, fold in earlier.items()):
            raise UserError(_OTHER_BRANCHES)
        if scalars.cannot_split_loss and micro_batch.batch not in (None, place):  # a batch has been cut
            raise UserError(SPLIT_WOULD_CHANGE_IT)
        return output

    def _couple(self) -> None:
        context = self._context
        for batch, group in groupby(_gathered_by_place(context.workers, self._encoded), key=itemgetter(1)):
            if batch % context.workers.count == context.workers.rank:
                _, _, sizes, parts = zip(*group, strict=True)
                context.seeder(seeds.Purpose.EVALUATE, batch, -1)
                self._add(batch, sum(sizes), self._objective.couple(join(parts, context.device), sum(sizes)))

    def _add(self, place: int, examples: int, output: Output) -> None:
        totals = Totals()
        totals.add(examples, output.samples, output.means)
        sums = self._by_slot.setdefault(self._context.strategy.slot(place), Sums())
        self._unread.append((sums, totals.start_reading(self._context.device)))
        self._read(but=1)
        for metric, collected in (output.collected or {}).items():
            self._functions[metric] = collected.function
            self._collected.append((place, metric, map_tensors(_for_the_host, collected.rows)))

    def _read(self, but: int) -> None:
        """Leaving out the latest micro-batch lets the host load the next while a GPU works on it."""
        while len(self._unread) > but:
            sums, wait = self._unread.popleft()
            sums.add(*wait())


@dataclass(frozen=True)
class Evaluator:
    """Passes over data, for a model that is in its evaluation mode."""

    context: Context
    clock: Clock
    micro_size: int | None
    """What "auto" has come to mean in training."""
    scalars: dict[Objective, ScalarReader]
    """These outlast the evaluator, so that an objective's scalars are studied once."""

    def evaluate(self, objectives: Mapping[str, Objective], source: Source) -> dict[str, float]:
        """Return the metrics of each objective, named with its key as a prefix."""
        scorers = {
            prefix: _Scorer(self.context, self.clock, objective, self._scalars_of(objective), source)
            for prefix, objective in objectives.items()
        }
        for place, micro_batch in self._seeded(source, self._passes_of(objectives)):
            for scorer in scorers.values():
                scorer.take(place, micro_batch)
        own = {name: value for prefix, scorer in scorers.items() for name, value in scorer.metrics(prefix).items()}
        # A worker that had no batch has never seen the functions of the derived and collected metrics.
        return {name: value for share in reversed(self.context.workers.gather(own)) for name, value in share.items()}

    def first_metrics(self, objectives: Mapping[str, Objective], source: Source) -> set[str]:
        """Name the metrics that the objectives return for each worker's first micro-batch."""
        names = set()
        with closing(self._seeded(source, self._passes_of(objectives))) as micro_batches:
            for _, micro_batch in islice(micro_batches, 1):
                for prefix, objective in objectives.items():
                    if objective.is_coupled:
                        output = objective.couple(objective.encode(micro_batch), micro_batch.examples)
                    else:
                        output = objective(micro_batch, self.clock)
                    metrics = (*(each.metric for each in output.means), *(output.collected or ()))
                    names |= {prefix + name for name in metrics}
        return set().union(*self.context.workers.gather(names))

    def predict(self, function: Callable[[Any, Any], Any], source: Source) -> Any:
        def call(micro_batch: MicroBatch) -> Any:
            return function(self.context.model, micro_batch.data)

        own = [(place, to_device(call(micro_batch), seeds.CPU)) for place, micro_batch in self._seeded(source, [call])]
        outputs = _gathered_by_place(self.context.workers, own)
        if not outputs:
            raise UserError("there is nothing to predict: the data gave no batch; a generator can be read only once")
        return _concatenate([output for _, output in outputs], "a prediction")

    def _scalars_of(self, objective: Objective) -> ScalarReader:
        return self.scalars.setdefault(objective, ScalarReader(objective, trains=False))

    def _passes_of(self, objectives: Mapping[str, Objective]) -> list[Pass]:
        return [partial(objective.trial_pass, clock=self.clock) for objective in objectives.values()]

    def _seeded(self, source: Source, passes: list[Pass]) -> Generator[tuple[int, MicroBatch], None, None]:
        context, size = self.context, self.micro_size
        if size is None and isinstance(source, Batches) and source.finds_micro_size:
            size = context.memory.find_micro_size(passes, source, trains=False)
        reader = Reader(context.seeder.seed, context.workers, context.device, micro_size=size)
        with closing(source.in_order(reader)) as micro_batches:
            for place, micro_batch in micro_batches:
                context.seeder.with_own(seeds.Purpose.EVALUATE, place)
                yield place, micro_batch
                if context.votes.wants_to_abandon():
                    break
        context.votes.abandon_if_signalled()


def call_model(model: nn.Module, batch: Any) -> Any:
    """The default prediction: the model's output for a tensor, a tuple's first item, or a dict as keywords."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if type(batch) in (tuple, list) else batch)


def _gathered_by_place(workers: Workers, own: Sequence[Any]) -> list[Any]:
    """Return all workers' items, each of which starts with its place in the data."""
    return sorted((item for share in workers.gather(own) for item in share), key=itemgetter(0))


def _for_the_host(tensor: Tensor) -> Tensor:
    """NumPy, and so scikit-learn, has no bfloat16."""
    return tensor.detach().to("cpu", torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype, copy=True)


def _concatenate(outputs: Sequence[Any], what: str) -> Any:
    """Join along the first axis. Tensors that were padded differently become a list of rows."""
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: _concatenate([output[key] for output in outputs], what) for key in first}
    if isinstance(first, tuple):
        return tuple(_concatenate(column, what) for column in zip(*outputs, strict=True))
    if not isinstance(first, Tensor | np.ndarray | list) or getattr(first, "ndim", 1) == 0:
        raise UserError(
            f"{what} holds a {type(first).__name__} with no rows; "
            "give a tensor or list with one row per example, or a tuple or dict of them"
        )
    if isinstance(first, list) or any(output.shape[1:] != first.shape[1:] for output in outputs):
        return [row for output in outputs for row in output]
    return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
