"""The learners as a part of the run's state. Their state is matched to the parameters by name."""

import copy
import math
import re
from numbers import Number
from typing import Any, NamedTuple

from samplewise.clock import Clock
from samplewise.digests import digest
from samplewise.engine.inventory import Inventory
from samplewise.errors import UserError
from samplewise.learners.learner import Learner
from samplewise.tensors import placed_like

Groups = list[list[str]]
"""The names of the parameters in each group of an optimizer."""


class _Schedule(NamedTuple):
    """A learner's scheduler as the script has built it, with the options that it has set."""

    state: Any
    options: list[dict[str, Any]]
    digest: str

    @classmethod
    def of(cls, learner: Learner) -> "_Schedule":
        groups = learner.optimizer.param_groups
        options = [{name: value for name, value in group.items() if _is_numeric(value)} for group in groups]
        if not learner.scheduler:
            return cls(None, options, "")
        state = copy.deepcopy(learner.scheduler.state_dict())
        return cls(state, options, digest(type(learner.scheduler).__name__, re.sub(" at 0x[0-9a-f]+", "", repr(state))))


class Optimizers:
    def __init__(self, inventory: Inventory, learners: list[Learner]) -> None:
        self._inventory, self._learners = inventory, learners
        self._built_groups = self._first_groups = self._groups()
        self._built_options = self._first_options = [_options(learner) for learner in learners]
        self._built_schedules = [*map(_Schedule.of, learners)]
        self._first_schedulers = [each.digest for each in self._built_schedules]
        self.is_edited = False
        """Whether the script gives other options or another scheduler than the run had."""

    def conflicts(self, saved: dict[str, Any], *, may_regroup: bool) -> dict[str, str]:
        """The script may build the groups as the run first had them, or as it has them now.

        Until training begins, it may still add a group itself, and so nobody else `may_regroup`.
        """
        if len(saved["learners"]) != len(self._learners):
            return {}
        problems: dict[str, str] = {}
        known = self._inventory.parameters()
        for here, now, first, built in zip(
            self._groups(), saved["groups"], saved["first_groups"], self._built_groups, strict=True
        ):
            if _same(here, now) or (known.keys() >= _places(now).keys() if may_regroup else _same(built, first)):
                continue
            there, ours = _places(now), _places(here)
            problems |= {
                name: f"{there.get(name, 'in no optimizer')} in the run, {ours.get(name, 'in no optimizer')} here"
                for name in there | ours
                if there.get(name) != ours.get(name)
            }
        return problems | {
            name: f"shape {list(values.shape)} in the run, shape {list(known[name].shape)} here"
            for name, values in zip(self._inventory.outside(), saved["outside"], strict=False)
            if values.shape != known[name].shape
        }

    def follow_script(self, saved: dict[str, Any], clock: Clock, *, is_fork: bool) -> None:
        """After a load, take what the script now builds otherwise than it first did, in place of the run's."""
        parts = zip(self._learners, self._first_options, self._built_options, saved["learners"], strict=True)
        for number, (learner, olds, news, theirs) in enumerate(parts):
            groups, built = learner.optimizer.param_groups, self._built_schedules[number]
            edits = [
                (group, name, old[name], value)
                for group, old, new in zip(groups, olds, news, strict=False)
                for name, value in new.items()
                if old.get(name, value) != value
            ]
            is_rescheduled = self._first_schedulers[number] != built.digest
            self.is_edited |= bool(edits) or is_rescheduled
            if (learner.scheduler or theirs["scheduler"]) and (edits or is_rescheduled or is_fork):
                for group, options in zip(groups, built.options, strict=False):
                    group.update(options)
                if learner.scheduler:
                    learner.scheduler.load_state_dict(copy.deepcopy(built.state))
                learner.catch_up_scheduler(
                    theirs["scheduler"]["updates"] if theirs["scheduler"] else clock.steps, clock
                )
            else:
                _edit(learner, edits)
        self._first_options = self._built_options
        self._first_schedulers = [each.digest for each in self._built_schedules]

    def state_dict(self) -> dict[str, Any]:
        return {
            "learners": [learner.state_dict() for learner in self._learners],
            "outside": [*self._inventory.outside().values()],
            "groups": self._groups(),
            "first_groups": self._first_groups,
            "first_options": self._first_options,
            "first_schedulers": self._first_schedulers,
        }

    def load_state_dict(self, state: dict[str, Any], *, may_regroup: bool = True) -> bool:
        """Say whether all learners were loaded. Unless this `may_regroup` them, those with other groups are not."""
        for parameter, values in zip(self._inventory.outside().values(), state["outside"], strict=False):
            parameter.detach().copy_(placed_like(parameter, values))
        self._first_groups, self._first_options, is_whole = state["first_groups"], state["first_options"], True
        self._first_schedulers = state["first_schedulers"]
        for number, (learner, saved) in enumerate(zip(self._learners, state["learners"], strict=True)):
            if self._first_schedulers[number] != self._built_schedules[number].digest:  # it may be of another class
                saved = saved | {"scheduler": None}
            groups = state["groups"][number]
            if not _same(self._groups()[number], groups):
                if not may_regroup:
                    is_whole = False
                    continue
                self._regroup(learner, groups)
            learner.load_state_dict(_reordered(saved, groups, self._groups()[number]))
        return is_whole

    def _groups(self) -> list[Groups]:
        names = {parameter: name for name, parameter in self._inventory.parameters().items()}
        return [[[names[p] for p in g["params"]] for g in each.optimizer.param_groups] for each in self._learners]

    def _regroup(self, learner: Learner, groups: Groups) -> None:
        known, optimizer = self._inventory.parameters(), learner.optimizer
        del optimizer.param_groups[len(groups) :]
        for group, names in zip(optimizer.param_groups, groups, strict=False):
            group["params"] = [known[name] for name in names]
        for names in groups[len(optimizer.param_groups) :]:
            is_named = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group({"params": [(name, known[name]) if is_named else known[name] for name in names]})


def _edit(learner: Learner, edits: list[tuple[dict[str, Any], str, Any, Any]]) -> None:
    """A scheduler that the script steps itself goes on from the rates in its own state, so those are scaled."""
    ratios = [new / old if old else math.inf for _, name, old, new in edits if name == "initial_lr"]
    if ratios:
        if (
            len(ratios) < len(learner.optimizer.param_groups)
            or not math.isclose(min(ratios), max(ratios))
            or math.inf in ratios
        ):
            raise UserError(
                "the groups' learning rates were changed by different factors, under a scheduler that the script steps "
                "itself; change all by one factor, or write sw.Learner(optimizer, scheduler=scheduler)"
            )
        learner.scale *= ratios[0]
    for group, name, _, new in edits:
        if name != "initial_lr":
            group[name] = new


def _same(one: Groups, other: Groups) -> bool:
    return [*map(sorted, one)] == [*map(sorted, other)]


def _places(groups: Groups) -> dict[str, str]:
    return {name: f"in parameter group {number}" for number, names in enumerate(groups) for name in names}


def _reordered(learner: dict[str, Any], saved: Groups, here: Groups) -> dict[str, Any]:
    """An optimizer gives each of a group's parameters the state that is listed in its place."""
    if saved == here:
        return learner
    groups = []
    for group, theirs, ours in zip(learner["optimizer"]["param_groups"], saved, here, strict=True):
        place = {name: number for number, name in enumerate(theirs)}
        lists = [key for key in ("params", "param_names") if key in group]
        groups.append(group | {key: [group[key][place[name]] for name in ours] for key in lists})
    return learner | {"optimizer": learner["optimizer"] | {"param_groups": groups}}


def _options(learner: Learner) -> list[dict[str, Any]]:
    """Return each group's numbers that only the optimizer was given. A scheduler leaves the rate in `initial_lr`."""
    options = []
    for group in learner.optimizer.param_groups:
        driven = {*learner.driven_options(), "params", *(["lr"] if "initial_lr" in group else [])}
        options.append({name: value for name, value in group.items() if name not in driven and _is_numeric(value)})
    return options


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else isinstance(value, Number)
