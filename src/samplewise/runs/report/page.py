"""What the page shows of some runs. The template escapes every value, so users' text stays text."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2

from samplewise.runs.report import charts
from samplewise.runs.report.pictures import read_pictures
from samplewise.runs.report.records import Points, Record

_PALETTE = ("#2f6fde", "#e8710a", "#1a9c6b", "#d63f6c", "#8a5cd6", "#0fa3b8", "#a8841c", "#7b8494")
_OF_LEARNERS = ("lr", "decayed_lr", "gradient_norm", "clipped_gradient_norm")
_USES_OF_TIME = ("compute", "data", "communication", "validation", "checkpoints", "other")


def render(runs: Sequence[Record]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"short": charts.short, "duration": duration, "whole": "{:,.0f}".format}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    scored = _in_order(name for run in runs if run.scores for name in run.scores.metrics)
    settings = {
        name: [_setting(run.settings.get(name)) for run in runs]
        for name in _in_order(name for run in runs for name in run.settings)
    }
    return template.render(
        runs=runs,
        written_at=datetime.now().astimezone(),
        colours=[_colour(number) for number in range(len(runs))],
        scored=[name for name in scored if not _is_of_learner(name)],
        sections=_charts(runs),
        plot=charts,
        differing={name: values for name, values in settings.items() if len(set(values)) > 1},
        common={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
        uses=_in_order([*_USES_OF_TIME, *(use for run in runs for use in run.seconds)]),
        pictures=[read_pictures(run) for run in runs],
    )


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


def _charts(runs: Sequence[Record]) -> dict[str, list[charts.Chart]]:
    """Training and validation share a metric's chart. Any other split has its own."""
    metrics: dict[tuple[str, str], dict[tuple[int, str], Points]] = {}
    for number, run in enumerate(runs):
        for (split, name), points in run.curves.items():
            metrics.setdefault((name, "" if split in ("train", "validation") else split), {})[number, split] = points
    sections: dict[str, list[charts.Chart]] = {"Metrics": [], "Learners and speed": []}
    validated_first = sorted(metrics, key=lambda key: all(split != "validation" for _, split in metrics[key]))
    for name, split in validated_first:
        section = "Learners and speed" if split == "timing" or _is_of_learner(name) else "Metrics"
        title = name if split in ("", "timing") else f"{name} ({split})"
        samples = max(runs[number].clock["samples"] for number, _ in metrics[name, split])
        sections[section].append(charts.chart(title, metrics[name, split], samples))
    return sections


def _is_of_learner(metric: str) -> bool:
    return metric.rpartition("/")[2] in _OF_LEARNERS


def _setting(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _colour(number: int) -> str:
    return _PALETTE[number] if number < len(_PALETTE) else f"hsl({number * 137.5 % 360:.0f} 55% 50%)"


def _in_order(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
