"""What the user lets the readers do: `--skip-bad`, `--raise-limits`, `--encoding`, and the columns.

The policy holds for the whole process, so that it reaches every reader, and every loader thread, without an argument.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Policy:
    skip_bad: bool = False
    raise_limits: float = 1.0
    """Multiplies every limit in `limits`."""
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """The header that the user has named for a role, such as "label" or "group"."""
    encodings: dict[str, str] = field(default_factory=dict)
    """By name, the files that were found to be in another encoding than UTF-8."""
    said: set[str] = field(default_factory=set)
    """What has been printed. A file may be read several times, and is reported once."""


_policies = [Policy()]


def current() -> Policy:
    return _policies[-1]


@contextmanager
def reading(**flags: Any) -> Iterator[None]:
    """Read under these flags inside the block."""
    _policies.append(Policy(**flags))
    try:
        yield
    finally:
        _policies.pop()
