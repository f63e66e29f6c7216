"""Sharded tensors in a checkpoint. Each worker's rows are stored as a tensor of their own, named `NAME@shardRANK`.

Each worker writes its large ones itself, in the background, and then leaves a receipt with their checksums. The
leader completes the checkpoint once it has all receipts, so the writers need no collective.
"""

import json
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from samplewise.errors import RunError
from samplewise.parallel.workers import Workers
from samplewise.runs import encoding, files

NEEDS_SHARED_FOLDER = "each worker of a sharded model reads and writes its own part, so use a folder that all share"
_LONGEST_WAIT_SECONDS = 1800.0
MARK = "@shard"
_SHARD = re.compile(rf"(.*){MARK}(\d+)", re.DOTALL)
_GRACE_SECONDS = 2

Listing = dict[str, dict[str, str]]
"""The checksums of the large tensors, by the checkpoint's part and by name."""
Join = Callable[[Sequence[Tensor]], Tensor]


def take_out(tensors: dict[str, Any], rank: int) -> dict[str, Tensor]:
    """Remove the snapshots of sharded tensors, and return them under their stored names."""
    names = [name for name, value in tensors.items() if isinstance(value, encoding.Shard)]
    return {f"{name}{MARK}{rank}": tensors.pop(name).as_subclass(Tensor) for name in names}


def own_rows(
    weights: dict[str, Any], learned: object, rank: int
) -> tuple[dict[str, dict[str, Tensor]], tuple[dict[str, Tensor], ...]]:
    """Return the large shards of a worker other than the leader, by part. Then its small ones, which it sends."""
    encoding.encode({"learned": learned}, tensors := dict[str, Tensor](), "worker0")
    parts = {"weights": take_out(weights, rank), "tensors": take_out(tensors, rank)}
    small = ({key: each.pop(key) for key in [*each] if not encoding.is_large(each[key])} for each in parts.values())
    return parts, tuple(small)


def grouped(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[Tensor]]]:
    """Return the entries that are whole, and the shards of each other one in order."""
    plain, shards = {}, defaultdict[str, dict[int, Tensor]](dict)
    for name, value in tensors.items():
        if match := _SHARD.fullmatch(name):
            shards[match[1]][int(match[2])] = value
        else:
            plain[name] = value
    return plain, {name: [by_rank[rank] for rank in sorted(by_rank)] for name, by_rank in shards.items()}


def joined(tensors: Mapping[str, Any], join: Join) -> dict[str, Any]:
    plain, shards = grouped(tensors)
    return plain | {name: join(pieces) for name, pieces in shards.items()}


class Receipts(NamedTuple):
    """Those of one checkpoint."""

    token: str
    """Tells them from what the workers of a killed job may still write."""
    workers: int
    timeout: float

    @classmethod
    def agreed_by(cls, workers: Workers) -> "Receipts":
        timeout = workers.timeout.total_seconds() if workers.timeout else _LONGEST_WAIT_SECONDS
        return cls(workers.from_leader(lambda: secrets.token_hex(8)), workers.count, timeout)

    def leave(self, folder: Path, rank: int, listing: Listing) -> None:
        files.replace_text(self._path(folder, rank), json.dumps(listing))

    def collect(self, folder: Path, has_failed: threading.Event) -> list[Listing] | None:
        """Wait for the other workers. Return None if the job fails meanwhile."""
        paths, deadline = [self._path(folder, rank) for rank in range(1, self.workers)], time.monotonic() + self.timeout
        while missing := [rank for rank, path in enumerate(paths, start=1) if not path.exists()]:
            if has_failed.is_set():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() > deadline:
                if has_failed.is_set():
                    return None
                raise RunError(
                    f"worker {missing[0]} has not written its part of {folder} within {self.timeout:g} s; see that it "
                    "can write there, or raise SAMPLEWISE_TIMEOUT. Earlier checkpoints are intact"
                )
            time.sleep(0.01)
        listings = [json.loads(path.read_bytes()) for path in paths]
        for path in paths:
            path.unlink()
        return listings

    def _path(self, folder: Path, rank: int) -> Path:
        return folder / f"receipt-{self.token}-{rank}.json"
