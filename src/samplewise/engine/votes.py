"""What one worker has noticed, and all must act on at the same step: signals and the time."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

OUT_OF_TIME, SAVE, STOP, SIGINT, SIGTERM = 1, 2, 4, 8, 16
SIGNALLED = SIGINT | SIGTERM


class Signals:
    def __init__(self) -> None:
        self.votes = 0
        self._process = os.getpid()

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Turn SIGTERM and the first Ctrl-C into votes. Only the main thread can catch signals."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a forked loader has inherited this handler
            return
        if number == signal.SIGINT and self.votes & SIGINT:
            os._exit(128 + number)  # a checkpoint is whole or absent, so leaving now is safe
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nsamplewise: saving at the next step; press Ctrl-C again to leave at once\n")
        self.votes |= SIGINT if number == signal.SIGINT else SIGTERM


def signal_number(votes: int) -> int:
    return signal.SIGINT if votes & SIGINT else signal.SIGTERM
