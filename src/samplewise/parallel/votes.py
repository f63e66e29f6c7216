"""What one worker has noticed, and all must act on at the same step: a signal, the time, or a call of `stop`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

from samplewise.parallel.workers import Workers

OUT_OF_TIME, SAVE, STOP, SIGINT, SIGTERM = 1, 2, 4, 8, 16
SIGNALLED = SIGINT | SIGTERM


class Abandoned(BaseException):
    """Ends a validation that a signal has cut short, past any `except Exception` in the user's function."""


class Votes:
    """Votes travel with each update's gradients, so agreeing costs no exchange of its own."""

    def __init__(self, workers: Workers) -> None:
        self.requests = 0
        """This worker's votes, other than signals."""
        self.signals = 0
        self._workers = workers
        self._counted = 0
        self._may_abandon = False

    def cast(self) -> int:
        """All workers call this. Under tensor parallelism, one process speaks for several."""
        own, processes = self.requests | self.signals, self._workers.processes
        return own if processes is self._workers else _united(processes, own)

    def count(self, votes: Iterable[int]) -> None:
        for vote in votes:
            self._counted |= vote

    def gather(self) -> None:
        self._counted |= _united(self._workers, self.cast())

    def agreed(self) -> int:
        """Return the votes that all workers know of."""
        return self._counted if self._workers.processes.count > 1 else self.requests | self.signals

    def clear(self) -> None:
        self.requests = self.signals = self._counted = 0

    def withdraw(self, votes: int) -> None:
        self.requests &= ~votes
        self._counted &= ~votes

    def wants_to_abandon(self) -> bool:
        return self._may_abandon and bool((self.signals | self.agreed()) & SIGNALLED)

    def abandon_if_signalled(self) -> None:
        """All workers call this before a validation, and at the end of their share of each of its evaluations."""
        if self._may_abandon:
            self.gather()
            if self.agreed() & SIGNALLED:
                raise Abandoned

    @contextmanager
    def abandoning_evaluation(self) -> Iterator[None]:
        self._may_abandon = True
        try:
            yield
        finally:
            self._may_abandon = False


def _united(workers: Workers, votes: int) -> int:
    return reduce(or_, b"".join(workers.gather_bytes(bytes([votes]), lambda a, b: bytes([a[0] | b[0]]))))
