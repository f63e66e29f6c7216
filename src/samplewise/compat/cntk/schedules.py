"""CNTK's schedules: lists of values, each meant for a minibatch of a reference size."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from samplewise.errors import UserError

IGNORE = 0
"""As a `minibatch_size`: the value is meant for one minibatch, whatever its size."""

Values = float | Sequence[float | tuple[int, float]]


class EmptySchedule(UserError, RuntimeError):
    """CNTK raises a RuntimeError for this, and ported code may catch it."""


class Elapsed(NamedTuple):
    samples: int = 0
    sweeps: int = 0


class Schedule(NamedTuple):
    entries: tuple[tuple[int, float], ...]
    """How many periods each value lasts. The last one holds for ever."""
    minibatch_size: int | None
    """The reference size, or None to take the learner's."""
    epoch_size: int | None
    """The samples in a period. Without it, a period is a sweep."""

    def at(self, position: Elapsed) -> float:
        periods = position.samples // self.epoch_size if self.epoch_size else position.sweeps
        for count, value in self.entries:
            periods -= count
            if periods < 0:
                return value
        return self.entries[-1][1]

    def minibatches_in(self, samples: int) -> float:
        """Return how many minibatches of the reference size an update of this many samples is worth."""
        return samples / self.minibatch_size if self.minibatch_size else 1.0


def learning_parameter_schedule(
    schedule: "Values | Schedule", minibatch_size: int | None = None, epoch_size: int | None = None
) -> Schedule:
    """A number, or a list whose entries last `epoch_size` samples each; a pair `(k, value)` lasts k times as long.

    >>> learning_parameter_schedule([(2, 0.1), 0.01], epoch_size=100).at(Elapsed(samples=199))
    0.1
    """
    sizes = whole_number("minibatch_size", minibatch_size), whole_number("epoch_size", epoch_size)
    if isinstance(schedule, Schedule):
        return Schedule(
            schedule.entries, *(old if new is None else new for old, new in zip(schedule[1:], sizes, strict=True))
        )
    if isinstance(schedule, tuple):
        raise UserError(f"{schedule!r} might be values or one (count, value) pair; write a schedule as a list")
    entries = tuple(map(_entry, schedule if isinstance(schedule, list) else [schedule]))
    if not entries:
        raise EmptySchedule("the schedule is an empty list; give it at least one value")
    return Schedule(entries, *sizes)


def learning_parameter_schedule_per_sample(schedule: "Values | Schedule", epoch_size: int | None = None) -> Schedule:
    """A rate on the summed gradient."""
    return learning_parameter_schedule(schedule, 1, epoch_size)


def momentum_schedule(
    momentum: "Values | Schedule", epoch_size: int | None = None, minibatch_size: int | None = None
) -> Schedule:
    """A momentum per minibatch of `minibatch_size` samples."""
    return checked_momentum(learning_parameter_schedule(momentum, minibatch_size, epoch_size))


def momentum_schedule_per_sample(momentum: "Values | Schedule", epoch_size: int | None = None) -> Schedule:
    """A momentum that an update of n samples raises to the power n."""
    return momentum_schedule(momentum, epoch_size, 1)


def momentum_as_time_constant_schedule(momentum: "Values | Schedule", epoch_size: int | None = None) -> Schedule:
    """A momentum, given as the number of samples over which a gradient's weight falls to 1/e.

    >>> momentum_as_time_constant_schedule(1100).at(Elapsed())
    0.9990913221888589
    """
    if isinstance(momentum, Schedule):
        return learning_parameter_schedule(momentum, epoch_size=epoch_size)
    constants = learning_parameter_schedule_per_sample(momentum, epoch_size)
    entries = tuple((count, math.exp(-1 / samples) if samples else 0.0) for count, samples in constants.entries)
    return constants._replace(entries=entries)


def for_learner(given: "Values | Schedule", minibatch_size: int | None, epoch_size: int | None) -> Schedule:
    """Fill in what a learner's own `minibatch_size` and `epoch_size` say about one of its arguments."""
    if not isinstance(given, Schedule):
        return learning_parameter_schedule(given, minibatch_size, epoch_size)
    return given if given.minibatch_size is not None else learning_parameter_schedule(given, minibatch_size)


def checked_momentum(schedule: Schedule) -> Schedule:
    for _, value in schedule.entries:
        if value >= 1:
            raise UserError(
                f"a momentum lies in [0, 1), and {value!r} does not; "
                "for a number of samples, write momentum_as_time_constant_schedule"
            )
    return schedule


def whole_number(name: str, number: Any) -> int | None:
    if number is not None and not (_is_amount(number) and number == int(number)):
        raise UserError(f"{name}={number!r} is not a number of samples; give a whole number from 0 up")
    return None if number is None else int(number)


def _entry(item: Any) -> tuple[int, float]:
    count, value = item if isinstance(item, tuple | list) and len(item) == 2 else (1, item)
    if not _is_amount(value) or not isinstance(count, Integral):
        raise UserError(
            f"{item!r} cannot be part of a CNTK schedule; give a finite number from 0 up, or a pair (count, number)"
        )
    if int(count) < 1:
        raise EmptySchedule(f"the schedule's entry {item!r} would never apply; give a count from 1 up")
    return int(count), float(value)


def _is_amount(number: Any) -> bool:
    return isinstance(number, Real) and 0 <= float(number) < math.inf
