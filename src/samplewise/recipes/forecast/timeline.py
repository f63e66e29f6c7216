"""Where each frame lies in time: its part of the split, and its season."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

import samplewise as sw
from samplewise.formats.rasters import Series, times
from samplewise.formats.rasters.dates import following, spelled, usual_step
from samplewise.formats.rasters.times import DAY, STANDARD, Time, days_in_a_year, label_of, like, parse_label
from samplewise.recipes.forecast.settings import Settings

TEST_YEARS, VALIDATION_YEARS, LONG_SERIES_YEARS = 4, 3, 12
HELD_OUT_SHARE = 0.15
MOST_SEASONS = 46
# With fewer, a season's mean would be little more than the training target itself.
FEWEST_CYCLES = 3
MINUTES_A_DAY = 1440


class Calendar(NamedTuple):
    """A run's year: `seasons` equal parts, the first of them centred on the first training frame.

    In a series with several frames a day, the day takes the place of the year.
    """

    seasons: int
    dates: list[str] | None
    """Those of the frames before the test split."""
    period: int | None
    calendar: str | None

    @property
    def is_of_a_day(self) -> bool:
        return self.dates is not None and "T" in self.dates[0]

    def labels_of(self, series: Series, ahead: int = 0) -> list[str]:
        """Return the date or else the number of each frame, and of `ahead` more."""
        if self.dates is None or series.dates is None:
            return [str(number) for number in range(len(series) + ahead)]
        # A short series alone cannot show that its composites start anew each January.
        earlier = [day for day in self._dates_like(series.dates[0]) if day < series.dates[0]]
        every = series.dates + following(earlier + series.dates, ahead)
        return [label_of(day, with_hour=self.is_of_a_day) for day in every]

    def seasons_of(self, series: Series, ahead: int = 0, first_frame: int = 0) -> np.ndarray:
        """Return the season of each frame, and of `ahead` more. `first_frame` places a series with no dates."""
        place_of = int if self.dates is None else self._place_of
        return np.array([self.season_at(first_frame + place_of(label)) for label in self.labels_of(series, ahead)])

    def season_at(self, place: int) -> int:
        """Return the season of a day of the year, of a minute of the day, or else of a frame number."""
        if self.dates is None:
            return place * self.seasons // (self.period or 1) % self.seasons
        cycle = MINUTES_A_DAY if self.is_of_a_day else days_in_a_year(self.calendar or STANDARD)
        return round((place - self._place_of(self.dates[0])) / cycle * self.seasons) % self.seasons

    def check_fits(self, series: Series) -> None:
        if (self.dates is None) != (series.dates is None):
            has, cure = ("no dates", "add an array 'date'") if self.dates else ("dates", "train on it in a new run")
            raise sw.UserError(f"{series.source} has {has}, unlike the training series; {cure}")
        if series.dates and self.calendar not in (None, found := times.calendar_of(series.dates[0])):
            raise sw.UserError(
                f"{series.source} has the {found} calendar, and the run the {self.calendar} one; convert it"
            )
        if self.dates and series.dates and (len(series) > 2 or self.is_of_a_day):
            step = usual_step(series.dates)
            trained = usual_step([parse_label(label, self.calendar or STANDARD) for label in self.dates])
            if not 0.75 < step / trained < 1.25:
                raise sw.UserError(
                    f"{series.source} has a frame every {spelled(step)}, and the training series every "
                    f"{spelled(trained)}; give a series with the same spacing"
                )

    def _dates_like(self, other: Time) -> list[Time]:
        return [like(parse_label(label, times.calendar_of(other)), other) for label in self.dates or ()]

    def _place_of(self, label: str) -> int:
        time = parse_label(label, self.calendar or STANDARD)
        return int(60 * time.hour + time.minute if self.is_of_a_day else time.timetuple().tm_yday)


def calendar_of(series: Series, validation_start: int, test_start: int, period: int | None) -> Calendar:
    if series.dates is None:
        if period is not None and validation_start < FEWEST_CYCLES * period:
            raise sw.UserError(
                f"{series.source} has {validation_start} training frames, and a climatology needs {FEWEST_CYCLES} "
                f"times --period={period}; leave --period out"
            )
        return Calendar(min(period or 1, MOST_SEASONS), None, period, None)
    if period is not None:
        raise sw.UserError(f"{series.source} has dates, which give the season; leave --period out")
    dates = series.dates[:test_start]
    calendar, is_of_a_day = times.calendar_of(dates[0]), usual_step(dates) < DAY
    cycle = DAY if is_of_a_day else days_in_a_year(calendar) * DAY
    per_cycle = max(1, round(cycle * (len(dates) - 1) / (dates[-1] - dates[0])))
    seasons = min(per_cycle, MOST_SEASONS) if validation_start >= FEWEST_CYCLES * per_cycle else 1
    return Calendar(seasons, [label_of(day, with_hour=is_of_a_day) for day in dates], None, calendar)


def split_of(series: Series, settings: Settings) -> tuple[int, int]:
    """Return the first frame of the validation split, and that of the test split."""
    dates, held_out = series.dates, max(settings.steps_out, round(HELD_OUT_SHARE * len(series)))
    years = [day.year for day in dates] if dates and dates[-1].year - dates[0].year + 1 >= LONG_SERIES_YEARS else None
    if settings.test_from is not None:
        test = frame_at(series, settings.test_from, "--test-from")
    else:
        test = bisect_left(years, years[-1] - TEST_YEARS + 1) if years else len(series) - held_out
    if settings.validation_from is not None:
        validation = frame_at(series, settings.validation_from, "--validation-from")
    else:
        test_year = years[min(test, len(years) - 1)] if years else 0
        validation = bisect_left(years, test_year - VALIDATION_YEARS) if years else test - held_out
    sizes = [validation, test - validation, len(series) - test]
    needed = [settings.steps_in + settings.steps_out, settings.steps_out, settings.steps_out]
    for part, size, least in zip(("training", "validation", "test"), sizes, needed, strict=True):
        if size < least:
            raise sw.UserError(
                f"{series.source} has {len(series)} frames, which leaves {max(0, size)} for {part}, and it needs "
                f"{least}; add frames, lower --steps-in or --steps-out, or move --validation-from or --test-from"
            )
    return validation, test


def frame_at(series: Series, text: str, flag: str) -> int:
    """Return the first frame at or after a year or a date, or the frame of a number if there are no dates."""
    try:
        if series.dates is None:
            return range(len(series) + 1).index(min(int(text), len(series)))  # refuses a negative number
        first = series.dates[0]
        return bisect_left(series.dates, like(parse_label(text, times.calendar_of(first)), first))
    except ValueError as error:
        kind = (
            "has no dates; give a frame number"
            if series.dates is None
            else "has dates; write 2021, 2021-03-06 or 2021-03-06T18:00"
        )
        raise sw.UserError(f"{flag}={text!r} is not a frame of {series.source}, which {kind}") from error
