"""What samplewise keeps in the user's home folder: caches, and ledgers of what this user has done.

Only the user may read either, since a cache holds the data that it was made from.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """Return where caches of a kind lie. The folder above them is made, and closed to other users."""
    return _private("XDG_CACHE_HOME", ".cache") / kind


def recorded(ledger: str) -> set[str]:
    try:
        return set(_ledger(ledger).read_text(errors="replace").split())
    except OSError:
        return set()


def record(ledger: str, entries: Iterable[str]) -> None:
    """Add words to a ledger. Without a writable home nothing is recorded, and later commands ask more of the user."""
    if new := set(entries) - recorded(ledger):
        # One write in append mode, so that commands may run side by side.
        with suppress(OSError), _ledger(ledger).open("ab", buffering=0) as file:
            file.write("".join(f"{entry}\n" for entry in new).encode())


def _ledger(name: str) -> Path:
    return _private("XDG_STATE_HOME", ".local/state") / name


def _private(variable: str, usual: str) -> Path:
    folder = Path(os.environ.get(variable) or Path.home() / usual, "samplewise")
    with suppress(OSError):  # whoever writes there reports it
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    return folder
