"""What a run folder says about its run. It takes no lock, and leaves out with a warning what it cannot read."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, NamedTuple

from samplewise.errors import UserError, warn, without_secrets
from samplewise.runs.report.log import Curve, Numbers, read_log
from samplewise.runs.toml import parse_toml

_SIGNS_OF_A_RUN = ("metrics.jsonl", "summary.json", ".lock")
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
_LARGEST_DOCUMENT = 1 << 24
_SECRET = re.compile(r"(^|_)(token|(api)?key|secret|password|passwd|credentials?|auth|connection_string)(_|$)", re.I)


class Standing(NamedTuple):
    of: str
    steps: float
    metrics: Numbers
    is_best: bool = False
    goal: str | None = None
    """What made these the best, as in "max accuracy"."""


@dataclass
class Record:
    name: str
    folder: Path
    status: str = "running"
    clock: Numbers = field(default_factory=dict)
    scores: Standing | None = None
    """The metrics that stand for the run."""
    seconds: Numbers = field(default_factory=dict)
    """The time so far, by what it was spent on."""
    settings: dict[str, Any] = field(default_factory=dict)
    curves: dict[tuple[str, str], Curve] = field(default_factory=dict)
    """By split and metric."""
    logged_at: datetime | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, path: Path, problem: str) -> None:
        warn(f"{path}: {problem}")
        self.notes.append(
            f"{path.relative_to(self.folder).as_posix()}: {problem}".replace(f"{self.folder}{os.sep}", "")
        )

    def holds(self, path: Path) -> bool:
        """Reports get passed on, so a run folder from elsewhere must not draw its reader's files into one."""
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.folder)):
            self.note(path, "is a link that leads out of the run, and is left out")
            return False
        return True


def read_runs(given: Sequence[Path]) -> list[Record]:
    """Read each run once, and name it by the part of its path that the others do not share."""
    folders = {Path(os.path.abspath(run)): run for folder in given for run in _runs_in(folder)}  # noqa: PTH100
    levels = zip(*(path.parent.parts for path in folders), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [_read_run("/".join(path.parts[shared:]), folder) for path, folder in folders.items()]


def _runs_in(folder: Path) -> list[Path]:
    def is_run(path: Path) -> bool:
        return any((path / name).exists() for name in _SIGNS_OF_A_RUN)

    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; give the folder that a training run wrote")
    runs = [folder] if is_run(folder) else sorted(filter(is_run, folder.iterdir()), key=_by_numbers)
    if not runs:
        raise UserError(f"{folder} has no metrics.jsonl, and holds no runs; give the folder that a training run wrote")
    return runs


def _by_numbers(path: Path) -> str:
    """Put batch-32 before batch-128."""
    return re.sub(r"(?<![\d.])\d+", lambda number: number[0].zfill(20), path.name)


def _read_run(name: str, folder: Path) -> Record:
    record = Record(name, folder)
    readers: dict[str, Callable[[Record, BinaryIO], None]] = {
        "config.toml": _read_settings,
        "metrics.jsonl": _read_log,
        "summary.json": _read_summary,
    }
    for file_name, read in readers.items():
        path = folder / file_name
        try:
            if os.path.lexists(path) and record.holds(path):  # a script has no settings, and a young run no log
                if not path.is_file():
                    raise ValueError("it is not a regular file")
                with path.open("rb") as file:
                    read(record, file)
        except _UNREADABLE as error:
            record.note(path, f"cannot be read ({type(error).__name__}: {error!s:.100}), and is left out")
    return record


def _read_settings(record: Record, file: BinaryIO) -> None:
    stored = parse_toml(file.read(_LARGEST_DOCUMENT).decode("utf-8-sig"))
    record.settings = {name: _public(name, value) for name, value in stored.items()}


def _public(name: str, value: Any) -> Any:
    """Reports get passed on, so they name a file without its folders, and hide a secret.

    >>> _public("data", ["/home/me/rows.csv", "data/rows.csv"]), _public("api_key", "abc"), _public("tokens", "words")
    (['.../rows.csv', 'data/rows.csv'], '(hidden)', 'words')
    """
    if isinstance(value, list):
        return [_public(name, item) for item in value]
    if isinstance(value, dict):
        return {inner: _public(inner, item) for inner, item in value.items()}
    if not isinstance(value, str):
        return value
    if value and _SECRET.search(name):
        return "(hidden)"
    path = PureWindowsPath(value)  # it knows both kinds of slash
    return f".../{path.name}" if path.root else without_secrets(value)


def _read_log(record: Record, file: BinaryIO) -> None:
    record.logged_at = datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime).astimezone()
    log = read_log(file)
    record.curves, record.seconds = log.curves, _spent(log.seconds)
    if log.latest:
        record.clock = max(log.latest.values(), key=lambda line: line.number).clock
    for split, of in (("train", "training"), ("validation", "last validation")):
        if line := log.latest.get(split):
            record.scores = Standing(of, line.clock["steps"], line.metrics)
    if log.damaged:
        more = f", nor can {len(log.damaged) - 1:,} more" if len(log.damaged) > 1 else ""
        record.note(Path(file.name), f"line {log.damaged[0]:,} cannot be read{more}; the curves go on without")


def _read_summary(record: Record, file: BinaryIO) -> None:
    summary = json.loads(file.read(_LARGEST_DOCUMENT))
    status, clock, seconds = str(summary["status"]), _clock(summary["clock"]), _numbers(summary.get("seconds", {}))
    is_current = clock["steps"] >= record.clock.get("steps", 0)  # or else the run has gone on, and its log knows better
    # While a run goes on, each new best is written.
    if (best := summary.get("best")) and (is_current or status == "running"):
        steps, goal = _clock(best["clock"])["steps"], str(summary.get("goal") or "") or None
        record.scores = Standing("best validation", steps, _numbers(best["metrics"]), is_best=True, goal=goal)
    if is_current:
        record.status, record.clock, record.seconds = status, clock, _spent(seconds)


def _spent(seconds: Numbers) -> Numbers:
    """Return the uses of the time, with what the total has beyond them as "other"."""
    uses = {name: value for name, value in seconds.items() if name != "total"}
    uses["other"] = seconds.get("total", 0.0) - sum(uses.values())
    return {name: value for name, value in uses.items() if 0 < value < 1e15}


def _numbers(values: Any) -> Numbers:
    return {name: math.nan if value is None else float(value) for name, value in values.items()}


def _clock(values: Any) -> Numbers:
    clock = {unit: float(values[unit]) for unit in ("steps", "samples", "epochs")}
    if not all(0 <= amount < 1e30 for amount in clock.values()):
        raise ValueError(f"{clock} is not a valid count of steps, samples and epochs")
    return clock
