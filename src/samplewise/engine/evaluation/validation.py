"""What a loop validates on: data, a function, or several of either by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from samplewise import seeds
from samplewise.clock import Span
from samplewise.data.content import Content
from samplewise.data.iterables import as_source
from samplewise.data.source import Reader, Source
from samplewise.engine.context import Context
from samplewise.engine.evaluation.goals import Goal
from samplewise.engine.evaluation.scoring import Evaluator
from samplewise.errors import UserError
from samplewise.objective.calling import Objective

_OF_NO_ACCOUNT = ("kind", "shuffled", "grouped", "shuffle windows")


class Validation:
    def __init__(
        self,
        given: Any,
        every: Span,
        best: str | None,
        context: Context,
        objectives: Mapping[str, Objective],
        evaluating: Callable[[], AbstractContextManager[Evaluator]],
    ) -> None:
        are_sets = isinstance(given, Mapping) and not any(isinstance(v, Tensor | np.ndarray) for v in given.values())
        self.sets = {name: _checked(each) for name, each in (given if are_sets else {"": given}).items()}
        if not self.sets:
            raise UserError("validation={} holds nothing to validate on; name a data set, or leave it out")
        first = next((name for name, each in self.sets.items() if isinstance(each, Source)), next(iter(self.sets)))
        self.every, self.goal = every, Goal.parse(best or f"min {_named(first, next(iter(objectives)) + 'loss')}")
        self._context, self._objectives, self._evaluating = context, objectives, evaluating
        self._is_one_shot = any(isinstance(each, Iterator) for each in (given.values() if are_sets else [given]))

    @property
    def has_functions(self) -> bool:
        return not all(isinstance(each, Source) for each in self.sets.values())

    def identities(self, content_of: Callable[[Source], Content]) -> dict[str, tuple[Any, Content]]:
        """Return what each set's score depends on. A function has nothing to show."""
        sources = {name: each for name, each in self.sets.items() if isinstance(each, Source)}
        # Whether the examples are shuffled or grouped changes no score.
        own = {
            name: {k: v for k, v in each.identity().items() if k not in _OF_NO_ACCOUNT}
            for name, each in sources.items()
        }
        identities = self._context.workers.gather(own)[0]
        return {name: (identities[name], content_of(source)) for name, source in sources.items()}

    def check(self, watched: Iterable[object]) -> None:
        """Find empty data and a wrong metric's name before training, and not after it."""
        context = self._context
        sources = {name: each for name, each in self.sets.items() if isinstance(each, Source)}
        for name, source in sources.items():
            with seeds.preserved(context.device):
                if source.is_empty(Reader(context.seeder.seed, context.workers, context.device)):
                    raise UserError(
                        f"the validation data{f' {name!r}' * bool(name)} are empty; check their split, and drop_last"
                    )
        known = {_named(name, f"{prefix}loss") for name in sources for prefix in self._objectives}
        of_functions = tuple(name for name in self.sets if name not in sources)
        goals = [each for each in (self.goal, *watched) if isinstance(each, Goal) and each.metric not in known]
        goals = [goal for goal in goals if not goal.metric.startswith(of_functions)]
        # An objective that reads the clock may return other metrics later on.
        if goals and not self._is_one_shot and not any(each.takes_clock for each in self._objectives.values()):
            with self._evaluating() as evaluator:
                for name, source in sources.items():
                    known |= {_named(name, each) for each in evaluator.first_metrics(self._objectives, source)}
            if any(goal.metric not in known for goal in goals):  # a later batch may have it
                metrics = self.run()
                for goal in goals:
                    goal.cost(metrics)

    def run(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        with self._evaluating() as evaluator:
            for name, each in self.sets.items():
                scores = evaluator.evaluate(self._objectives, each) if isinstance(each, Source) else each()
                if isinstance(scores, Mapping):
                    metrics |= {_named(name, metric): float(value) for metric, value in scores.items()}
                elif name and hasattr(scores, "__float__"):
                    metrics[name] = float(scores)
                else:
                    raise UserError(
                        f"the validation function returned a {type(scores).__name__}; return a dict of numbers"
                    )
        return metrics


def _checked(given: Any) -> Source | Callable[[], Any]:
    is_function = callable(given) and not isinstance(given, Iterable | Source)
    return given if is_function else as_source(given)


def _named(validation_set: str, metric: str) -> str:
    return f"{validation_set}/{metric}" if validation_set else metric
