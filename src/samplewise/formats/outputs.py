"""The guard on what a command writes: it replaces a file only if an earlier command wrote that very content there.

Like the readers' policy, the guard holds for the whole process, so every writer reaches it without an argument.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from samplewise import home
from samplewise.digests import digest
from samplewise.errors import UserError

RUN_OUTPUTS = ("export", "predictions", "pictures")
"""The folders in a run that belong to its commands, wherever the run is moved."""


@dataclass
class _Guard:
    run: Path
    inputs: set[Path]
    claimed: set[Path] = field(default_factory=set)
    ledgers: dict[Path, set[str]] = field(default_factory=dict)

    def wrote(self, path: Path) -> bool:
        if path.parent not in self.ledgers:
            self.ledgers[path.parent] = home.recorded(_ledger(path.parent))
        return digest(path.name, path) in self.ledgers[path.parent]

    def is_in_run(self, path: Path) -> bool:
        return any(path.is_relative_to(self.run / name) for name in RUN_OUTPUTS)


_guards: list[_Guard] = []


@contextmanager
def guarding(run: Path, inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Check each `claim` inside the block, and afterwards record what was written."""
    _guards.append(guard := _Guard(_real(run), set(map(_real, inputs))))
    try:
        yield
    finally:
        _guards.pop()
        written = defaultdict(list)
        for path in guard.claimed:
            if path.is_file() and not guard.is_in_run(path):
                written[path.parent].append(digest(path.name, path))
        for folder, entries in written.items():
            home.record(_ledger(folder), entries)


def claim(path: Path, *, content: Path | None = None) -> Path:
    """Refuse to replace a file of the user's, or else return `path`. Call it before writing there.

    A file that already equals the new `content` loses nothing.
    """
    if not _guards or (real := _real(path)) in (guard := _guards[-1]).claimed:
        return path
    if path.is_symlink() and not path.exists():
        raise UserError(f"{path} is a link to {real}, which does not exist; remove the link")
    if real.is_file() and real.stat().st_size:
        if real in guard.inputs:
            raise UserError(f"{path} is an input, and would be replaced; choose another name for the output")
        if not (guard.is_in_run(real) or guard.wrote(real) or (content and digest(content) == digest(real))):
            raise UserError(
                f"{path} was not written by samplewise, or has been edited since, and would be replaced; "
                "delete it, or choose another name for the output"
            )
    guard.claimed.add(real)
    return path


def _ledger(folder: Path) -> str:
    return f"written-{digest(str(folder))}"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
