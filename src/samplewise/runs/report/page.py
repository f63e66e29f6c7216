"""What the page shows of some runs. The template escapes every value, so users' text stays text."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from importlib.resources import files
from os.path import commonprefix
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from samplewise.runs.report import charts
from samplewise.runs.report.pictures import read_pictures
from samplewise.runs.report.records import Record

_PALETTE = ("#2f6fde", "#e8710a", "#1a9c6b", "#d63f6c", "#8a5cd6", "#0fa3b8", "#a8841c", "#7b8494")
_LONGEST_LABEL, _LAST_WORD = 30, re.compile(r"[^\W_]*(?:\.[^\W_]*)*$")
_USES_OF_TIME = ("compute", "data", "communication", "validation", "checkpoints", "other")


def render(runs: Sequence[Record]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"short": short, "duration": duration, "whole": "{:,.0f}".format}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template, sections = environment.from_string(_resource("page.html")), charts.sections(runs)
    scripts = [get_plotlyjs()] * any(sections.values()) + [_resource("charts.js")]
    chosen_by = {run.scores.goal.partition(" ")[2] for run in runs if run.scores and run.scores.goal}
    scored = _in_order(name for run in runs if run.scores for name in run.scores.metrics)
    settings = {
        name: [_setting(run.settings.get(name)) for run in runs]
        for name in _in_order(name for run in runs for name in run.settings)
    }
    labels = told_apart([run.name for run in runs])
    return template.render(
        runs=runs,
        written_at=datetime.now().astimezone(),
        styles=[{"name": name, "colour": _colour(number)} for number, name in enumerate(labels)],
        labels=labels,
        winners=_winners(runs),
        scored=sorted((name for name in scored if not charts.is_of_learner(name)), key=lambda n: n not in chosen_by),
        sections=sections,
        style_sheet=_resource("page.css"),
        scripts=scripts,
        # The page's policy lets the browser run these scripts and no other.
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        differing={name: values for name, values in settings.items() if len(set(values)) > 1},
        common={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
        uses=_in_order([*_USES_OF_TIME, *(use for run in runs for use in run.seconds)]),
        pictures=[read_pictures(run) for run in runs],
    )


def told_apart(names: Sequence[str]) -> list[str]:
    """Shorten long names by the words that all begin and end with.

    >>> told_apart([f"a-long-name-of-a-sweep-lr{rate}-and-more-of-its-settings" for rate in (10, 100)])
    ['...lr10...', '...lr100...']
    """
    if len(names) < 2 or max(map(len, names)) <= _LONGEST_LABEL:
        return [*names]
    start = len(_LAST_WORD.sub("", commonprefix(names)))
    end = len(_LAST_WORD.sub("", commonprefix([name[start:][::-1] for name in names])))
    return [f"{'...' * bool(start)}{name[start : len(name) - end]}{'...' * bool(end)}" for name in names]


def _winners(runs: Sequence[Record]) -> list[int]:
    """Return the runs with the best score, if there are several to compare by one metric."""
    standings = {number: run.scores for number, run in enumerate(runs) if run.scores and run.scores.goal}
    if len(standings) < 2 or len(goals := {str(each.goal) for each in standings.values()}) > 1:
        return []
    direction, _, metric = goals.pop().partition(" ")
    scores = {number: each.metrics.get(metric, math.nan) for number, each in standings.items()}
    best = (max if direction == "max" else min)(filter(math.isfinite, scores.values()), default=None)
    return [number for number, score in scores.items() if score == best]


def duration(seconds: float) -> str:
    """Return a time in the units that suit it.

    >>> [duration(seconds) for seconds in (4.26, 119.7, 7500)]
    ['4.3 s', '2 min 0 s', '2 h 5 min']
    """
    if seconds < 60:
        return f"{seconds:.1f} s"
    if seconds < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{} h {} min".format(*divmod(round(seconds / 60), 60))


def short(value: float) -> str:
    """Return a number in few characters.

    >>> [short(value) for value in (0.123456, 2500, 60_000, 1.5e6, 3e-5, math.nan)]
    ['0.1235', '2.5k', '60k', '1.5M', '3e-5', 'not finite']
    """
    if not math.isfinite(value):
        return "not finite"
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}".replace("e-0", "e-").replace("e+", "e")


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _setting(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _colour(number: int) -> str:
    return _PALETTE[number] if number < len(_PALETTE) else f"hsl({number * 137.5 % 360:.0f}, 55%, 50%)"


def _in_order(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
