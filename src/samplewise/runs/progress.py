"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from samplewise.clock import Clock

if TYPE_CHECKING:
    import rich.progress

_LINE_SECONDS = 10.0


def describe(clock: Clock, metrics: Mapping[str, float]) -> str:
    """Return one line about a moment of a run.

    >>> describe(Clock(steps=1200, epochs=1.5), {"loss": 0.123456})
    'step 1,200  epoch 1.50  loss 0.1235'
    """
    epoch = [f"epoch {clock.epochs:.2f}"] if clock.epochs else []
    return "  ".join([f"step {clock.steps:,}", *epoch, *(f"{name} {value:.4g}" for name, value in metrics.items())])


def describe_speed(timing: Mapping[str, float]) -> str:
    """
    >>> describe_speed({"samples_per_second": 1234.5, "peak_memory_gb": 12.34})
    '1,234 samples/s  12.3 GB'
    """
    speed, memory = timing["samples_per_second"], timing.get("peak_memory_gb")
    return f"{speed:,.{0 if speed >= 100 else 1}f} samples/s" + ("" if memory is None else f"  {memory:.1f} GB")


class ProgressBar:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: rich.progress.Progress | None = None
        self._last_line = 0.0

    def start(self, done: float) -> None:
        self._last_line = time.monotonic()
        if self._enabled and sys.stderr.isatty():
            from rich import console, progress, table

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.TaskProgressColumn(),
                progress.TextColumn("ETA"),
                progress.TimeRemainingColumn(),
                progress.TextColumn(
                    "{task.description}", markup=False, table_column=table.Column(ratio=1, no_wrap=True)
                ),
                console=console.Console(stderr=True),
                auto_refresh=False,  # a refresh thread would fight a small model's step for the interpreter
                transient=True,
                expand=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bar.update(self._bar.add_task("", total=1.0), completed=done)
            self._bar.start()
            self._bar.console.show_cursor(True)  # a killed run could not bring it back

    def show(self, done: float, status: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, description=status, refresh=True)
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            self.print(f"{done:4.0%}  {status}")

    def print(self, line: str) -> None:
        if self._bar is not None:
            self._bar.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self._enabled:
            print(line, file=sys.stderr, flush=True)

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
