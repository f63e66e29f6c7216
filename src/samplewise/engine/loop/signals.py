"""Turning SIGTERM and Ctrl-C into votes, so that all workers save and stop at the same step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from samplewise.engine.loop.watchdog import Watchdog
from samplewise.errors import Interrupted
from samplewise.parallel.votes import SIGINT, SIGTERM, Votes


class Signals:
    def __init__(self, votes: Votes, *, speaks: bool) -> None:
        self._votes, self._speaks = votes, speaks
        self._watchdog = Watchdog()
        self._process = os.getpid()

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Only the main thread can catch signals."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            with self._watchdog.watching() if numbers else nullcontext():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def saving(self) -> AbstractContextManager[object]:
        """Inside, a second signal lets the checkpoint finish."""
        return self._watchdog.patience

    def interruption(self) -> Interrupted:
        return Interrupted(signal.SIGINT if self._votes.agreed() & SIGINT else signal.SIGTERM)

    def _note(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a forked loader has inherited this handler
            return
        if number == signal.SIGINT and self._votes.signals & SIGINT:
            os._exit(128 + number)  # a checkpoint is whole or absent, so leaving now is safe
        if number == signal.SIGINT and self._speaks:
            os.write(2, b"\nsamplewise: saving at the next step; press Ctrl-C again to leave at once\n")
        self._votes.signals |= SIGINT if number == signal.SIGINT else SIGTERM
