"""The progress of a calling job on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from typing import Self

from rich import console, progress

_LINE_SECONDS = 10.0


class CallingProgress:
    """The bar counts files, since the reads in them are not known until they are opened."""

    def __init__(self, files: int) -> None:
        self.reads = self.samples = 0
        self._started = self._last_line = time.monotonic()
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("files  {task.description}"),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=files)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __str__(self) -> str:
        seconds = max(time.monotonic() - self._started, 1e-6)
        return f"{self.reads:,} reads, {self.reads / seconds:,.1f} reads/s, {self.samples / seconds:,.0f} samples/s"

    def count_file(self) -> None:
        self._bar.advance(self._task)

    def count_read(self, samples: int) -> None:
        self.reads += 1
        self.samples += samples
        self._bar.update(self._task, description=str(self))
        if self._bar.disable and time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            print(self, file=sys.stderr, flush=True)
