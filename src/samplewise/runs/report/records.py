"""What a run folder says about its run. It takes no lock, and leaves out with a warning what it cannot read."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from samplewise.errors import UserError, warn

_SIGNS_OF_A_RUN = ("metrics.jsonl", "summary.json", ".lock")
_UNREADABLE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
_SECONDS = "_seconds"

Numbers = dict[str, float]
Points = list[tuple[float, float]]


class Scores(NamedTuple):
    of: str
    steps: float
    metrics: Numbers


@dataclass
class Record:
    name: str
    folder: Path
    status: str = "running"
    clock: Numbers = field(default_factory=dict)
    scores: Scores | None = None
    """The metrics that stand for the run."""
    seconds: Numbers = field(default_factory=dict)
    """The time so far, by what it was spent on."""
    settings: dict[str, Any] = field(default_factory=dict)
    curves: dict[tuple[str, str], Points] = field(default_factory=dict)
    """Samples and values, by split and metric. A value that was not finite is NaN."""
    logged_at: datetime | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, path: Path, problem: str) -> None:
        warn(f"{path}: {problem}")
        self.notes.append(f"{path.relative_to(self.folder).as_posix()}: {problem}")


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
        raise UserError(f"{folder} is no folder; give the folder that a training run wrote")
    runs = [folder] if is_run(folder) else sorted(filter(is_run, folder.iterdir()), key=_by_numbers)
    if not runs:
        raise UserError(f"{folder} has no metrics.jsonl, and holds no runs; give the folder that a training run wrote")
    return runs


def _by_numbers(path: Path) -> str:
    """Put batch-32 before batch-128."""
    return re.sub(r"(?<![\d.])\d+", lambda number: number[0].zfill(20), path.name)


def _read_run(name: str, folder: Path) -> Record:
    record = Record(name, folder)
    readers: dict[str, Callable[[Record, Path], None]] = {
        "config.toml": _read_settings,
        "metrics.jsonl": _read_log,
        "summary.json": _read_summary,
    }
    for file, read in readers.items():
        try:
            read(record, folder / file)
        except FileNotFoundError:  # a script has no settings, and a young run no log
            continue
        except _UNREADABLE as error:
            record.note(folder / file, f"cannot be read ({type(error).__name__}: {error!s:.100}), and is left out")
    return record


def _read_settings(record: Record, path: Path) -> None:
    record.settings = tomllib.loads(path.read_bytes().decode("utf-8-sig"))


def _read_log(record: Record, path: Path) -> None:
    damaged = []
    with path.open("rb") as file:
        record.logged_at = datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime).astimezone()
        for number, line in enumerate(file, 1):
            try:
                _add_line(record, json.loads(line))
            except _UNREADABLE:
                if not line.endswith(b"\n"):  # the run is writing it, and its rest is no line of its own
                    break
                if line.strip():
                    damaged.append(number)
    if damaged:
        more = f", nor can {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        record.note(path, f"line {damaged[0]:,} cannot be read{more}; the curves go on without")


def _add_line(record: Record, line: Any) -> None:
    split, clock = str(line["split"]), _clock(line["clock"])
    metrics, timing = _numbers(line["metrics"]), _numbers(line.get("timing", {}))
    seconds = {name.removesuffix(_SECONDS): timing.pop(name) for name in list(timing) if name.endswith(_SECONDS)}
    record.clock, record.seconds = clock, _spent(seconds) or record.seconds
    for kind, values in ((split, metrics), ("timing", timing)):
        for name, value in values.items():
            record.curves.setdefault((kind, name), []).append((clock["samples"], value))
    if split == "validation":
        record.scores = Scores("last validation", clock["steps"], metrics)
    elif split == "train" and (record.scores is None or record.scores.of == "training"):
        record.scores = Scores("training", clock["steps"], metrics)


def _read_summary(record: Record, path: Path) -> None:
    summary = json.loads(path.read_bytes())
    status, clock, seconds = str(summary["status"]), _clock(summary["clock"]), _numbers(summary.get("seconds", {}))
    if clock["steps"] < record.clock.get("steps", 0):  # the run has gone on since, so its log knows better
        return
    if best := summary.get("best"):
        record.scores = Scores("best validation", _clock(best["clock"])["steps"], _numbers(best["metrics"]))
    total = seconds.pop("total", 0.0)
    record.status, record.clock = status, clock
    record.seconds = _spent(seconds | {"other": total - sum(seconds.values())})


def _spent(seconds: Numbers) -> Numbers:
    return {name: value for name, value in seconds.items() if 0 < value < 1e15}


def _numbers(values: Any) -> Numbers:
    return {name: math.nan if value is None else float(value) for name, value in values.items()}


def _clock(values: Any) -> Numbers:
    clock = {unit: float(values[unit]) for unit in ("steps", "samples", "epochs")}
    if not all(0 <= amount < 1e30 for amount in clock.values()):
        raise ValueError(f"{clock} is no reading of a clock")
    return clock
