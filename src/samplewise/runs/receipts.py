"""How the leader learns that all workers have written their bundles, with no collective in the writers' threads.

The workers form a binary tree. Each waits for the receipts of its two children, and leaves one with their checksums
and its own. So no worker handles more than three, however many there are.
"""

import json
import secrets
import threading
import time
from pathlib import Path
from typing import NamedTuple

from samplewise.errors import RunError
from samplewise.parallel.workers import Workers
from samplewise.runs import files

NEEDS_SHARED_FOLDER = "each worker of a sharded model reads and writes its own part, so use a folder that all share"
_LONGEST_WAIT_SECONDS = 1800.0
_GRACE_SECONDS = 2


class Receipts(NamedTuple):
    """Those of one checkpoint, as one worker sees them."""

    token: str
    """Tells them from what the workers of a killed job may still write."""
    rank: int
    workers: int
    timeout: float

    @classmethod
    def agreed_by(cls, workers: Workers) -> "Receipts":
        timeout = workers.timeout.total_seconds() if workers.timeout else _LONGEST_WAIT_SECONDS
        return cls(workers.from_leader(lambda: secrets.token_hex(8)), workers.rank, workers.count, timeout)

    def leave(self, folder: Path, checksums: dict[str, str]) -> None:
        files.replace_text(self._path(folder, self.rank), json.dumps(checksums))

    def collect(self, folder: Path, has_failed: threading.Event) -> dict[str, str] | None:
        """Return the checksums of the workers below this one, or None if the job fails meanwhile."""
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.workers))
        paths, deadline = {rank: self._path(folder, rank) for rank in children}, time.monotonic() + self.timeout
        while missing := [rank for rank, path in paths.items() if not path.exists()]:
            if has_failed.is_set():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() > deadline:
                if has_failed.is_set():
                    return None
                raise RunError(
                    f"worker {missing[0]}, or one that it waits for, has not written its part of {folder} within "
                    f"{self.timeout:g} s; see that all can write there, or raise SAMPLEWISE_TIMEOUT. Earlier "
                    "checkpoints are intact"
                )
            time.sleep(0.01)
        checksums: dict[str, str] = {}
        for path in paths.values():
            checksums |= json.loads(path.read_bytes())
            path.unlink()
        return checksums

    def _path(self, folder: Path, rank: int) -> Path:
        return folder / f"receipt-{self.token}-{rank}.json"
