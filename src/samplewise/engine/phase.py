"""Phases: several objectives on one batch, each with its own learners."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from samplewise.clock import Clock
from samplewise.data.source import check_size
from samplewise.errors import UserError, warn
from samplewise.learners.learner import Learner

Learners = Learner | Optimizer | Sequence[Learner | Optimizer]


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
