"""What the callbacks for experiment trackers share: one remote run per run folder, fed by a thread.

`metrics.jsonl` is the record. Each start sends what the tracker lacks of it, so no kill or outage leaves a gap.
"""

import atexit
import json
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import samplewise as sw
from samplewise.errors import warn, without_secrets

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 30.0
_WARN_EVERY_SECONDS = 600.0
_LINES_AT_ONCE = 200

Ending = Literal["finished", "stopped", "failed"]


class Line(NamedTuple):
    """A line of `metrics.jsonl`."""

    number: int
    clock: Mapping[str, float]
    metrics: Mapping[str, float]
    """By names such as "train/loss"."""
    time: float


class Tracker(sw.Callback):
    """A subclass talks to its service in `open`, `write` and `close`, which run in one thread and may be retried."""

    service: ClassVar[str]
    id_file: ClassVar[str]
    """The file in the run folder that ties it to its remote run."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._key = uuid.uuid4().hex
        self._count = 0
        self._is_open = False
        self._work: deque[Line | Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None
        self._problem: str | None = None

    def open(self, key: str, name: str, earlier: Sequence[Line]) -> None:
        """Find or create the remote run that belongs to `key`, and send what it lacks of the `earlier` lines."""
        raise NotImplementedError

    def write(self, lines: Sequence[Line]) -> None:
        raise NotImplementedError

    def close(self, ending: Ending) -> None:
        raise NotImplementedError

    def on_start(self, trainer: sw.Trainer) -> None:
        if not trainer.workers.is_leader:
            return
        if (folder := trainer.folder) is None:
            self._begin(f"run-{self._key[:8]}", None)
        else:
            self._adopt_key(folder.path, folder.write_text)
            self._begin(folder.url or folder.path.name, folder.path)

    def on_report(self, trainer: sw.Trainer, split: str, metrics: Mapping[str, float]) -> None:
        if self._is_open:
            self._count += 1
            self._add(_line(self._count, trainer.clock._asdict(), split, metrics))

    def on_end(self, trainer: sw.Trainer) -> None:
        self._end(ending="finished")

    def on_failure(self, trainer: sw.Trainer, error: BaseException) -> None:
        is_stopped = not isinstance(error, Exception) or type(error).__name__ == "TrialPruned"  # Optuna's
        self._end(ending="stopped" if is_stopped else "failed")

    def send(self, run: str | os.PathLike[str]) -> None:
        """Send the log of a run folder on this machine whose training has ended, as far as the tracker lacks it."""
        folder = Path(run)
        if not (folder / "metrics.jsonl").is_file():
            raise sw.UserError(f"{run} has no metrics.jsonl; give the folder that a training run wrote")
        self._adopt_key(folder, lambda name, text: (folder / name).write_text(text))
        self.open(self._key, folder.absolute().name, _read_log(folder))
        self.close(ending="finished")

    def _adopt_key(self, folder: Path, write_text: Callable[[str, str], object]) -> None:
        # Not in `state_dict`: a run may be killed before its first checkpoint, and a fork is a run of its own.
        name = self.id_file
        if not (folder / name).exists():
            write_text(name, uuid.uuid4().hex + "\n")
        self._key = (folder / name).read_text(errors="replace").strip()
        if not (self._key.isascii() and self._key.isalnum()):
            raise sw.UserError(
                f"{folder / name} is damaged; restore it, or delete it to start a new {self.service} run"
            )

    def _begin(self, name: str, folder: Path | None) -> None:
        if self._is_open:  # the last loop was left early
            self._add(partial(self.close, "stopped"))
        earlier = [] if folder is None else _read_log(folder)
        self._count, self._is_open = earlier[-1].number if earlier else 0, True
        self._hurry.clear()
        self._add(partial(self.open, self._key, name, earlier))
        atexit.unregister(self._end)
        atexit.register(self._end, ending="stopped")

    def _end(self, ending: Ending) -> None:
        if not self._is_open:
            return
        self._is_open = False
        atexit.unregister(self._end)
        self._add(partial(self.close, ending))
        self._hurry.set()
        with self._changed:
            if not self._changed.wait_for(lambda: not self._work, self._patience):
                warn(
                    f"{self.service} lacks the end of this run ({self._problem or 'it is slow'}); the run folder has "
                    f"all of it, so call {type(self).__name__}(...).send(folder) later"
                )

    def _add(self, item: Line | Callable[[], None]) -> None:
        with self._changed:
            self._work.append(item)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=f"samplewise-{self.service}", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        pause, warned_at = _PAUSE_SECONDS, -math.inf
        while (work := self._next()) is not None:
            action, count = work
            try:
                action()
            except Exception as error:  # each service's client has its own kinds
                self._problem = without_secrets(f"{type(error).__name__}: {error}")
                if time.monotonic() > warned_at + _WARN_EVERY_SECONDS:
                    warned_at = time.monotonic()
                    with suppress(sw.SamplewiseWarning):  # a filter that makes it an error must not end the thread
                        warn(f"cannot log to {self.service} ({self._problem}); training goes on, and this is retried")
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            pause, self._problem = _PAUSE_SECONDS, None
            with self._changed:
                for _ in range(count):
                    self._work.popleft()
                self._changed.notify_all()
            if len(self._work) < _LINES_AT_ONCE:
                self._hurry.wait(_PAUSE_SECONDS)  # lines gather meanwhile, and go in one request

    def _next(self) -> tuple[Callable[[], None], int] | None:
        """Return what to do, and how many items of the queue that settles. With none left, the thread ends."""
        with self._changed:
            if not self._work:
                self._thread = None
                return None
            if not isinstance(first := self._work[0], Line):
                return first, 1
            lines: list[Any] = list(takewhile(lambda item: isinstance(item, Line), islice(self._work, _LINES_AT_ONCE)))
            return partial(self.write, lines), len(lines)


def _line(number: int, clock: Mapping[str, float], split: str, metrics: Mapping[str, float | None]) -> Line:
    values = {f"{split}/{name}": math.nan if value is None else float(value) for name, value in metrics.items()}
    return Line(number, clock, values, time.time())


def _read_log(folder: Path) -> list[Line]:
    lines = []
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for number, text in enumerate(file, 1):
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):  # a damaged line
                line = json.loads(text)
                clock = dict(line["clock"], steps=int(line["clock"]["steps"]))
                lines.append(_line(number, clock, line["split"], line["metrics"]))
    return lines
