"""Which tensors a run has. The user's code may change that between any two steps."""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import methodcaller
from typing import Any

from torch import Tensor, nn

from samplewise import torch_private
from samplewise.learners.learner import Learner
from samplewise.parallel.strategy import Strategy
from samplewise.tensors import forms, named_parameters


class Inventory:
    """Whatever keeps a list of the model's tensors joins the `watchers`, and `refresh` tells it when to list anew."""

    def __init__(self, model: nn.Module, learners: list[Learner], strategy: Strategy) -> None:
        self.watchers: list[Callable[[], None]] = [strategy.buffers.follow]
        self._model, self._learners, self._strategy = model, learners, strategy
        self._watch()

    def refresh(self) -> None:
        """Notice if the model has gained, lost or reshaped a part, or a learner a parameter."""
        self._strategy.settle()
        if self._fingerprint() != self._known:
            self._watch()
            for watcher in self.watchers:
                watcher()

    def parameters(self) -> dict[str, Tensor]:
        return named_parameters(self._model) | self.outside()

    def outside(self) -> dict[str, Tensor]:
        """Return the learners' parameters that are not the model's. They have only their order for a name."""
        inside = set(self._model.parameters())
        others = dict.fromkeys(p for learner in self._learners for p in learner.parameters if p not in inside)
        return {f"(outside the model) {place}": parameter for place, parameter in enumerate(others)}

    def trained(self) -> dict[str, Tensor]:
        trained = {parameter for learner in self._learners for parameter in learner.parameters}
        return {name: each for name, each in self.parameters().items() if each in trained and each.requires_grad}

    def members(self) -> Iterator[Any]:
        """Return what the modules of the latest `refresh` now hold: parameters, children, buffers, and None."""
        return chain.from_iterable(map(methodcaller("values"), chain(self._tables, self._buffer_tables)))

    def _watch(self) -> None:
        # Held, so that no new module or parameter gets the id of an old one.
        self.modules, self._parameters = [*self._model.modules()], [*self._model.parameters()]
        self._tables = [table for module in self.modules for table in torch_private.member_tables(module)]
        self._buffer_tables = [*map(torch_private.buffer_table, self.modules)]
        self._known = self._fingerprint()

    def _fingerprint(self) -> tuple[Any, ...]:
        """Walking the modules again would cost a large model a millisecond at every `step`."""
        return (
            [*map(id, chain(*(table.values() for table in self._tables)))],
            forms(self._parameters),
            [name for table in self._buffer_tables for name, buffer in table.items() if buffer is not None],
            [[*map(id, group["params"])] for learner in self._learners for group in learner.optimizer.param_groups],
        )
