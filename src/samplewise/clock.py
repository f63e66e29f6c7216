"""The clock of a run, and amounts of it."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from samplewise.errors import UserError, suggest

# Epochs are fractions, and 0.1 + 0.2 of them must count as 0.3.
_ROUNDING = 1e-9
_SMALLEST, _LARGEST = 1e-8, 1e30
_MULTIPLES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "B": 10**9}
_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SPAN = re.compile(
    r"((?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?:\s*([kKMGB])(?=\s+\w)|([kM])|)\s*([A-Za-z]*)",
    re.ASCII,
)


class _Uncounted(float):
    pass


UNCOUNTED: float = _Uncounted()
"""The epochs of a step on data of unknown size: zero, but an error for a span that would wait for them."""


class Clock(NamedTuple):
    """How far a run has come, over all workers. It also measures the size of one update."""

    steps: int = 0
    examples: int = 0
    samples: int = 0
    epochs: float = 0.0


@dataclass(frozen=True)
class Span:
    """An amount of one of the clock's units, or of wall time in seconds.

    >>> Span.parse("10M samples")
    Span(amount=10000000.0, unit='samples')
    >>> Span.parse("15 min")
    Span(amount=900.0, unit='seconds')
    """

    amount: float
    unit: str

    @classmethod
    def parse(cls, text: "str | Span", name: str = "span", *, wall_time: bool = True, zero: bool = True) -> "Span":
        """Read a span. `name` is the argument that an error blames."""
        span = text if isinstance(text, Span) else _parse(" ".join(str(text).split()), f"{name}={text!r}")
        if span.unit == "seconds" and not wall_time:
            raise UserError(
                f"{name}={text!r} is wall time, which would make the result depend on the machine; "
                "write it in steps, examples, samples or epochs"
            )
        if span.amount == 0 and not zero:
            raise UserError(f"{name}={text!r} is empty; give an amount above zero")
        return span

    def read(self, clock: Clock) -> float:
        """Return the clock's reading in this span's unit."""
        reading: float = getattr(clock, self.unit)
        if reading is UNCOUNTED:
            raise UserError(f"{self} would never pass: this loop counts no epochs; pass epoch_size= to Trainer")
        return reading

    def fraction(self, clock: Clock, seconds: float = 0.0) -> float:
        """Return how many of this span have passed."""
        passed = seconds if self.unit == "seconds" else self.read(clock)
        return passed / self.amount if self.amount else math.inf

    def reached(self, clock: Clock, seconds: float = 0.0) -> bool:
        passed = seconds if self.unit == "seconds" else self.read(clock)
        return passed + _ROUNDING >= self.amount

    def periods(self, clock: Clock) -> int:
        """Return how many whole spans have passed."""
        return int((self.read(clock) + _ROUNDING) // self.amount)

    def crossed(self, before: Clock, after: Clock) -> bool:
        """Say whether a multiple of this span lies between two readings."""
        return self.periods(after) > self.periods(before)

    def __str__(self) -> str:
        return f"{self.amount:.12g} {'s' if self.unit == 'seconds' else self.unit}"


def parse_limits(until: str | Span, name: str = "until") -> tuple[Span, ...]:
    """Read one span, or several joined by "or", of which the first one reached counts."""
    parts = re.split(r"\sor\s", until, flags=re.IGNORECASE) if isinstance(until, str) else [until]
    return tuple(Span.parse(part, name) for part in parts)


def _parse(text: str, blame: str) -> Span:
    match = _SPAN.fullmatch(text)
    # Without a space, the "M" of "15MIN" or "15Min" is part of the unit.
    if match and match[3] and match[4].lower().startswith("in"):
        match = _SPAN.fullmatch(text.lower())
    if not match:
        raise UserError(
            f"{blame} is not a span; write an amount and a unit, "
            "such as '500 steps', '2.5 epochs', '10M samples' or '15 min'"
        )
    amount = float(match[1]) * _MULTIPLES[match[2] or match[3] or ""]
    word = match[4].lower()
    if amount > _LARGEST:
        raise UserError(f"{blame} is too large; give an amount up to {_LARGEST:g}")
    if 0 < amount < _SMALLEST:
        raise UserError(f"{blame} is too small to count; give an amount from {_SMALLEST:g} up")
    if not word:
        raise UserError(f"{blame} has no unit; write '{text} steps', '{text} samples' or '{text} epochs'")
    singular = word if word == "s" else word.removesuffix("s")
    if singular in _SECONDS:
        return Span(amount * _SECONDS[singular], "seconds")
    if singular + "s" not in Clock._fields:
        raise UserError(f"{blame} has an unknown unit; {suggest(word, [*Clock._fields, 's', 'min', 'h'])}")
    return Span(amount, singular + "s")
