"""Phases: several objectives on one batch, each with its own learners."""

from collections.abc import Callable, Sequence
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samplewise.clock import Clock
from samplewise.data.source import check_size
from samplewise.engine.context import Context
from samplewise.errors import UserError, warn
from samplewise.learners.learner import Learner

Learners = Learner | Optimizer | Sequence[Learner | Optimizer]
_NARROW = (torch.bfloat16, torch.float16)


class Phase:
    """An objective and the learners that it feeds. It differentiates only their parameters.

    In each step it makes `repeat` updates on the batch, if `when(clock)` is true.
    """

    def __init__(
        self,
        name: str,
        objective: Callable[..., Any],
        learners: Learners,
        *,
        repeat: int = 1,
        when: Callable[[Clock], bool] | None = None,
    ) -> None:
        self.name = name
        self.objective = objective
        self.learners = list(learners) if isinstance(learners, Sequence) else [learners]
        self.repeat = check_size("repeat", repeat)
        self.when = when


class Roster:
    """Which of a phase's learners are active, and so which parameters it differentiates."""

    def __init__(self, learners: list[Learner], context: Context) -> None:
        self._candidates, self._context = learners, context
        self._takes_turns = any(learner.start is not None or learner.until is not None for learner in learners)
        self.learners: list[Learner] = []
        self._is_settled = False
        self._others: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._narrow: list[Tensor] = []
        self._widens = False
        context.inventory.watchers.append(self._unsettle)

    def active(self, clock: Clock) -> list[Learner]:
        if self._takes_turns or not self._is_settled:
            active = [learner for learner in self._candidates if learner.is_active(clock)]
            if active != self.learners or not self._is_settled:
                self.narrow_to(*active)
                self._is_settled = True
        return self.learners

    def narrow_to(self, *learners: Learner) -> None:
        """Train only these, until `active` is next called."""
        model, everyone = self._context.model, self._context.learners
        check_disjoint(learners, model)
        trained = {parameter for learner in learners for parameter in learner.parameters}
        known = dict.fromkeys(chain(model.parameters(), *(each.parameters for each in everyone)))
        self._is_settled, self.learners, self._others = False, [*learners], [p for p in known if p not in trained]
        self._narrow = [p for p in trained if type(p) is nn.Parameter and p.dtype is p.grad_dtype in _NARROW]

    def _unsettle(self) -> None:
        self._is_settled = False

    def differentiating(self, *, widens: bool) -> "Roster":
        """Inside `with`, the learners start with no gradient, and nothing else gets one. `widens` is to float32."""
        self._widens = widens
        return self

    def __enter__(self) -> None:
        for learner in self.learners:
            for parameter in learner.parameters:
                parameter.grad = None
        # Freezing the others saves their backward pass, and unlike `inputs=` it suits activation checkpointing.
        self._frozen = self._others and [other.requires_grad_(False) for other in self._others if other.requires_grad]
        for parameter in self._narrow if self._widens else ():  # a 16-bit sum stops growing after some hundred terms
            parameter.grad_dtype = torch.float32

    def __exit__(self, *_: object) -> None:
        for parameter in self._frozen:
            parameter.requires_grad_(True)
        for parameter in self._narrow if self._widens else ():
            wide, parameter.grad = parameter.grad, None
            parameter.grad_dtype = parameter.dtype
            parameter.grad = None if wide is None else wide.to(parameter.dtype)


def learners_by_phase(phases: Sequence[Phase], model: nn.Module) -> list[list[Learner]]:
    """Wrap bare optimizers, each only once, and check that the learners fit the model and each other."""
    names = [phase.name for phase in phases]
    if len(set(names)) < len(names):
        raise UserError(f"the phases {names} repeat a name; give each its own")
    wrapped: dict[int, Learner] = {}
    for given in (given for phase in phases for given in phase.learners):
        if id(given) not in wrapped:
            wrapped[id(given)] = given if isinstance(given, Learner) else Learner(given)
    by_phase = [[wrapped[id(given)] for given in phase.learners] for phase in phases]

    for learners in by_phase:
        for first, second in combinations(learners, 2):
            if _surely_overlap(first, second):
                check_disjoint([first, second], model)
    covered = {id(parameter) for learner in wrapped.values() for parameter in learner.parameters}
    left_out = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in covered]
    if left_out and wrapped:
        warn(
            f"no learner updates {', '.join(left_out[:5])}{' and others' * (len(left_out) > 5)}; "
            "add them to an optimizer, or freeze them with requires_grad_(False)"
        )
    return by_phase


def check_disjoint(learners: Sequence[Learner], model: nn.Module) -> None:
    seen: set[int] = set()
    for parameter in (parameter for learner in learners for parameter in learner.parameters):
        if id(parameter) in seen:
            raise UserError(
                f"the parameter {_name(parameter, model)} would be updated twice, by learners that are active "
                "together; give it to one of them, or separate them with start= and until="
            )
        seen.add(id(parameter))


def _name(parameter: Tensor, model: nn.Module) -> str:
    names = (name for name, candidate in model.named_parameters() if candidate is parameter)
    return next(names, f"of shape {list(parameter.shape)}")


def _surely_overlap(first: Learner, second: Learner) -> bool:
    """Bounds in different units are compared once the run reaches them."""

    def starts_before_end(one: Learner, other: Learner) -> bool:
        if other.until is None:
            return True
        if one.start is None:
            return other.until.amount > 0
        return one.start.unit == other.until.unit and one.start.amount < other.until.amount

    return starts_before_end(first, second) and starts_before_end(second, first)
