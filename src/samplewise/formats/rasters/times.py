"""A frame's time: a date, a date with a time of day, or either in a climate model's own calendar."""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Any

from samplewise.errors import require

Time = Any
"""A `date`, a `datetime` or a `cftime.datetime`. All the times of a series are of one kind."""
STANDARD = "standard"
DAY = timedelta(1)
_DAYS_IN_A_YEAR = {"360_day": 360, "noleap": 365, "all_leap": 366}
_LABEL = re.compile(r"(\d{4})(?:-?(\d\d)-?(\d\d)(?:[T ](\d\d)(?::?(\d\d)(?::?(\d\d))?)?)?)?")


def calendar_of(time: Time) -> str:
    return STANDARD if isinstance(time, date) else str(time.calendar)


def days_in_a_year(calendar: str) -> float:
    return _DAYS_IN_A_YEAR.get(calendar, 365.25)


def from_cf(amounts: Sequence[float], units: str, calendar: str) -> list[Time]:
    """Return the times of an axis that follows the CF conventions, as in "days since 2000-01-01"."""
    cftime = require("cftime", extra="video")
    unit, _, origin = units.partition(" since ")
    if months := {"month": 1, "year": 12}.get(unit.strip().lower().removeprefix("calendar_").removesuffix("s")):
        # These have no fixed length. Those who write them count the calendar's own.
        start = cftime.num2date(0, f"days since {origin}", calendar)
        times = [months_after(start, math.floor(amount * months + 1e-3)) for amount in amounts]
    else:
        times = list(cftime.num2date(amounts, units, calendar))
    # Fractions of a day are seldom exact.
    times = [(time + timedelta(seconds=30)).replace(second=0, microsecond=0) for time in times]
    if times[0].calendar in _DAYS_IN_A_YEAR:
        return times
    return [datetime(time.year, time.month, time.day, time.hour, time.minute) for time in times]


def months_after(time: Time, count: int) -> Time:
    year, month = divmod(12 * time.year + time.month - 1 + count, 12)
    return time.replace(year=year, month=month + 1, day=min(time.day, 28))


def of_one_kind(times: Sequence[Time]) -> list[Time]:
    """Keep the times of day only if they tell frames apart, so that a daily mean at noon is known by its date."""
    exact = [datetime(time.year, time.month, time.day) if type(time) is date else time for time in times]
    days = [time.date() if isinstance(time, datetime) else time.replace(hour=0, minute=0, second=0) for time in exact]
    return exact if len(set(days)) < len(set(exact)) else days


def label_of(time: Time, *, with_hour: bool = False) -> str:
    """Write a time so that it can name a file.

    >>> label_of(date(2021, 3, 6)), label_of(datetime(2021, 3, 6, 18), with_hour=True)
    ('2021-03-06', '2021-03-06T1800')
    """
    day = f"{time.year:04}-{time.month:02}-{time.day:02}"
    return f"{day}T{time.hour:02}{time.minute:02}" if with_hour else day


def parse_label(text: str, calendar: str = STANDARD) -> Time:
    """Read a year, a date, or a date with a time of day. The result has a time of day. Raise ValueError otherwise."""
    if not (match := _LABEL.fullmatch(text)):
        raise ValueError(text)
    year, month, day, hour, minute = (int(part or usual) for part, usual in zip(match.groups(), "11100", strict=False))
    if calendar == STANDARD:
        return datetime(year, month, day, hour, minute)
    return require("cftime", extra="video").datetime(year, month, day, hour, minute, calendar=calendar)


def like(time: Time, other: Time) -> Time:
    """Return a time from `parse_label` as one that compares with `other`."""
    return time.date() if type(other) is date else time
