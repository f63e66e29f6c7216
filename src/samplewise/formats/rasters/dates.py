"""The dates of a series: in file names, with gaps, and beyond its end."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from samplewise.errors import UserError
from samplewise.formats.rasters.times import (
    DAY,
    Time,
    months_after,
)

TIME_NAMES = ("date", "dates", "time", "times")

_YEAR = r"(?<!\d)(?P<year>(?:19|20)\d\d)"
_FORMS = [
    re.compile(form + r"(?!\d)")
    for form in (
        r"(?:(?<=\.A)|(?<=doy))" + _YEAR + r"(?P<day_of_year>\d{3})(?:\d{6})?",
        _YEAR + r"(?P<mark>[-_.]?)(?P<month>\d\d)(?P=mark)(?P<day>\d\d)",
        _YEAR + r"[-_.]?(?P<day_of_year>\d{3})",
        _YEAR + r"[-_.]?(?P<month>\d\d)",
        r"(?<!\d[-_.])" + _YEAR,  # not the end of 01-02-2021, which has two meanings
    )
]


_WITH_HOUR = re.compile(
    _YEAR
    + r"(?P<mark>[-_.]?)(\d\d)(?P=mark)(\d\d)[T_ .-]?([01]\d|2[0-3])(?:[-_:.h]?([0-5]\d)(?:[-_:.]?[0-5]\d)?)?(?!\d)"
)


def time_in_name(path: Path) -> date:
    """Return the date, with the time of day if one follows it.

    >>> [str(time_in_name(Path(name))) for name in ("t2m_2021030618.tif", "2021-03-06T06-30.tif", "2021-03-06.tif")]
    ['2021-03-06 18:00:00', '2021-03-06 06:30:00', '2021-03-06']
    """
    if (match := _WITH_HOUR.search(path.stem)) and not _FORMS[0].search(path.stem):
        year, _, month, day, hour, minute = match.groups()
        with suppress(ValueError):
            return datetime(int(year), int(month), int(day), int(hour), int(minute or 0))
    return date_in_name(path)


def date_in_name(path: Path) -> date:
    """Return the first date of the fullest form. A later one is when the file was processed.

    >>> [str(date_in_name(Path(name))) for name in ("MOD13Q1.A2000049.061.2020041152555.tif", "ndvi_2000-02.tif")]
    ['2000-02-18', '2000-02-01']
    """
    day, _ = split_date(path.stem, str(path))
    if day is None:
        raise UserError(f"{path} has no date in its name; add one, as in 2021-03-06, 20210306 or A2021065")
    return day


def split_date(name: str, place: str) -> tuple[date | None, str]:
    """Return the date in a name, if it has one, and the rest of the name.

    >>> split_date("2000_02_18_NDVI", "stack.tif")
    (datetime.date(2000, 2, 18), 'NDVI')
    """
    match = next(filter(None, (form.search(name) for form in _FORMS)), None)
    if match is None:
        return None, name
    parts = {part: int(text) for part, text in match.groupdict().items() if part != "mark"}
    try:
        day = date(parts["year"], parts.get("month", 1), parts.get("day", 1))
    except ValueError:
        day = date.min
    day += timedelta(max(0, parts.get("day_of_year", 1) - 1))
    if day.year != parts["year"] or parts.get("day_of_year") == 0:
        raise UserError(f"{place}: {match[0]} is not a date; write it as in 2021-03-06, 20210306 or A2021065")
    return day, (name[: match.start()] + name[match.end() :]).strip("_-. ")


def usual_step(dates: Sequence[Time]) -> timedelta:
    """Return the time from one frame to the next."""
    step: timedelta = median_low([later - earlier for earlier, later in pairwise(dates)] or [DAY])
    return step


def spelled(step: timedelta) -> str:
    return f"{step / DAY:g} days" if step >= DAY else f"{24 * step / DAY:g} hours"


def without_gaps(dates: Sequence[Time], source: Path, *, fill: bool) -> list[Time]:
    """Return `dates` with those that they lack, or name the gaps if there is to be no `fill`."""
    for number, (earlier, later) in enumerate(pairwise(dates), 1):
        if later <= earlier:
            raise UserError(
                f"{source}: frame {number} is dated {later}, and the one before it {earlier}; "
                "sort the frames by date, with one for each time at most"
            )
    step, whole, gaps = usual_step(dates), list(dates[:1]), []
    for earlier, later in pairwise(dates):
        # Months differ in length, and composites start anew each January: half a step of slack allows for both.
        steps = max(1, round((later - earlier) / step))
        spans = ((later - earlier) * part / steps for part in range(1, steps + 1))
        whole += [earlier + (span if step < DAY else timedelta(span.days)) for span in spans]
        if steps > 1:
            gaps.append(f"between {earlier} and {later}")
    if gaps and not fill:
        others = f" and {len(gaps) - 5} more" * (len(gaps) > 5)
        raise UserError(
            f"{source} has a frame every {spelled(step)}, but a gap {', '.join(gaps[:5])}{others}; "
            "add the frames, or pass --fill-gaps to count them as missing"
        )
    return whole


def following(dates: Sequence[Time], count: int) -> list[Time]:
    """Return the next `count` dates. A series that keeps to the same days each year goes on doing so.

    >>> str(following([date(year, 1, 1) + timedelta(day) for year in (2023, 2024) for day in range(0, 365, 16)], 1)[0])
    '2025-01-01'
    """
    last, step = dates[-1], usual_step(dates).days
    if step and len({later - earlier for earlier, later in pairwise(dates)}) > 1:
        januaries = [last.replace(year=last.year + ahead, month=1, day=1) for ahead in range(count + 1)]
        days_of_month, days_of_year = {day.day for day in dates}, {day.timetuple().tm_yday for day in dates}
        calendar = []
        if step <= 31 and len(days_of_month) == round(30.4 / step) and max(days_of_month) <= 28:
            calendar = [
                each.replace(month=month, day=day)
                for each in januaries
                for month in range(1, 13)
                for day in days_of_month
            ]
        elif 28 <= step <= 31 and all(later.month == earlier.month % 12 + 1 for earlier, later in pairwise(dates)):
            # Monthly means are dated in the middle or at the end of their month.
            firsts = [months_after(last.replace(day=1), ahead) for ahead in range(1, count + 2)]
            calendar = [min(first + (last.day - 1) * DAY, after - DAY) for first, after in pairwise(firsts)]
            calendar = [after - DAY for after in firsts[1:]] if min(days_of_month) >= 28 else calendar
        elif step > 1 and len(days_of_year) <= 366 / step + 1 and last.year > dates[0].year:
            calendar = [each + timedelta(day - 1) for each in januaries for day in days_of_year]
        upcoming = sorted(day for day in calendar if day > last)[:count]
        if upcoming and (upcoming[0] - last).days < 1.5 * step:
            return upcoming
    return [last + usual_step(dates) * ahead for ahead in range(1, count + 1)]
