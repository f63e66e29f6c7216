"""Checkpoints' names and what they refer to: all that pruning and uploading need to know."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

MODEL, STATE, MANIFEST = "model.safetensors", "state.json", "manifest.json"
SUMMARY, TENSORS = "summary.json", "tensors"
NAME = re.compile(r"step-(\d+)(?:-(\d+))?")


class References(NamedTuple):
    checkpoints: frozenset[str] = frozenset()
    """The best and the healthy checkpoint."""
    tensors: frozenset[str] = frozenset()
    """The checksums of the large tensors."""


def references_in(state: bytes) -> References:
    """Read them from a `state.json`. A damaged one refers to nothing."""
    try:
        content: Any = json.loads(state)
        names = frozenset(str(content[key]) for key in ("best", "healthy") if content.get(key))
        return References(names, frozenset(key for part in content.get("large", {}).values() for key in part.values()))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return References()


def oldest_first(names: Iterable[str]) -> list[str]:
    """Sort the names of checkpoints, and drop all others.

    >>> oldest_first(["step-10", "tensors", "step-9-2", "step-9"])
    ['step-9', 'step-9-2', 'step-10']
    """
    matches = filter(None, map(NAME.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: (int(match[1]), int(match[2] or 0)))]


def to_keep(names: Sequence[str], keep: int, references_of: Callable[[str], References]) -> set[str]:
    """Return the last few, and the best and the healthy one as they stood for each, in case the run falls back."""
    recent = names[-keep:]
    kept = set(recent).union(*(references_of(name).checkpoints for name in recent))
    return kept.union(*(references_of(name).checkpoints for name in kept))
