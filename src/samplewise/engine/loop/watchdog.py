"""Ending a process that hangs, when it is asked twice.

A Python signal handler waits until the main thread runs Python again, which a thread stuck in a collective or a
driver never does. The interpreter's wake-up socket hears of a signal at once.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Slurm signals every process of a job, and torchrun passes its own signal on, so one request arrives twice.
_ECHO_SECONDS = 0.25
_GRACE_SECONDS = 5.0
_watchers: list["Watchdog"] = []


class Watchdog:
    def __init__(self) -> None:
        self.patience = threading.RLock()
        """Hold this while saving: after a SIGTERM, a checkpoint is let finish."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        listener, speaker = socket.socketpair()
        speaker.setblocking(False)
        previous, ended = signal.set_wakeup_fd(speaker.fileno(), warn_on_full_buffer=False), threading.Event()
        _watchers.append(self)
        threading.Thread(target=self._listen, args=(listener, ended), name="samplewise-watchdog", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            _watchers.remove(self)
            signal.set_wakeup_fd(previous)
            with speaker:
                speaker.shutdown(socket.SHUT_WR)  # a forked loader may hold it open

    def _listen(self, listener: socket.socket, ended: threading.Event) -> None:
        first_heard: dict[int, float] = {}
        with listener:
            while heard := listener.recv(1):
                number, now = heard[0], time.monotonic()
                if (
                    number in (signal.SIGTERM, signal.SIGINT)
                    and now - first_heard.setdefault(number, now) > _ECHO_SECONDS
                ):
                    self._exit_unless(ended, number)

    def _exit_unless(self, ended: threading.Event, number: int) -> None:
        if ended.wait(_GRACE_SECONDS):
            return
        with self.patience:
            pass
        if not ended.wait(1.0):
            os.write(2, b"samplewise: signalled twice and still stuck, so leaving without a new checkpoint\n")
            os._exit(128 + number)


def _forget_in_child() -> None:
    """A loader's own signals are not the trainer's."""
    if _watchers:
        _watchers.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
