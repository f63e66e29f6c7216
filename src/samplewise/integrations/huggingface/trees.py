"""A batch's rows as one prefix tree, in which a beginning that rows share stands once."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

IGNORE = -100
LABELS = frozenset({"labels", "shift_labels"})
# A flattening collator says the same in these as in `position_ids`.
_LAYOUT = frozenset(
    {"input_ids", "attention_mask", "position_ids", "use_cache", "seq_idx"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
)


class Span(NamedTuple):
    """The columns of a row that hold one sequence."""

    row: int
    start: int
    stop: int


class Branch(NamedTuple):
    """The tokens that one sequence adds to the tree."""

    size: int
    depth: int
    """How many ancestors its first token has."""
    pieces: list[int]
    """The pieces of the tree that hold its ancestors and itself, in order."""


class Tree:
    """Each sequence is an array of shape [length, 2]: its tokens, and their positions.

    The nodes lie in depth-first order, so each branch is one stretch of them. Unless it `shares`, the sequences lie
    end to end, in their order.

    >>> tree = Tree([np.array([*zip(tokens, range(9))]) for tokens in ([5, 6, 7], [8], [5, 6, 9, 9])])
    >>> tree.tokens.tolist(), [path.tolist() for path in tree.paths]
    ([5, 6, 7, 9, 9, 8], [[0, 1, 2], [5], [0, 1, 3, 4]])
    """

    def __init__(self, sequences: Sequence[np.ndarray], *, shares: bool = True) -> None:
        self.paths: list[np.ndarray] = [*sequences]
        """The nodes of each sequence."""
        added, grown, size = [], [], 0
        previous, path = np.zeros((0, 2), np.int64), np.zeros(0, np.int64)
        # Sorted, each sequence has the most in common with the one before it.
        for number in sorted(range(len(sequences)), key=lambda each: sequences[each].tobytes() if shares else each):
            sequence = sequences[number]
            depth = in_common(previous, sequence) if shares else 0
            path = np.concatenate([path[:depth], np.arange(size, size := size + len(sequence) - depth)])
            self.paths[number], previous = path, sequence
            if depth < len(sequence):
                added.append(sequence[depth:])
                grown.append((depth, path))
        self.tokens, self.positions = np.ascontiguousarray(np.concatenate(added).T)

        forks = {int(path[depth - 1]) + 1 for depth, path in grown if depth}
        edges = np.array(sorted({size, *forks, *(int(path[depth]) for depth, path in grown)}))
        self.piece_sizes: list[int] = np.diff(edges).tolist()
        """The nodes are cut wherever a branch begins or forks off, so that every path is a few whole pieces."""
        self.branches = [
            Branch(len(path) - depth, depth, np.flatnonzero(np.isin(edges, path)).tolist()) for depth, path in grown
        ]


def in_common(first: np.ndarray, second: np.ndarray) -> int:
    """Count the items with which both begin."""
    length = min(len(first), len(second))
    differ = np.nonzero(first[:length] != second[:length])[0]
    return int(differ[0]) if len(differ) else length


def next_tokens(batch: Mapping[str, Any], length: int | None = None) -> Tensor:
    """Return each position's target. Logits may be longer than the labels, by a learned prompt in front."""
    labels: Tensor = batch["shift_labels"] if "shift_labels" in batch else batch["labels"]
    labels = F.pad(labels, ((length or labels.shape[1]) - labels.shape[1], 0), value=IGNORE)
    return labels if "shift_labels" in batch else F.pad(labels[:, 1:], (0, 1), value=IGNORE)


def is_flattened(batch: Mapping[str, Any]) -> bool:
    """Whether only `position_ids` tell the sequences of a row apart."""
    positions = batch.get("position_ids")
    return positions is not None and positions.ndim == 2 and batch.get("attention_mask") is None


def spans_of(batch: Mapping[str, Any], is_needed: np.ndarray) -> list[Span] | None:
    """Find the batch's sequences, each up to its last needed column, since a causal model never looks ahead.

    Return None for a batch that is more than such sequences, such as one with pictures or with holes in its mask.
    """
    if "input_ids" not in batch or batch.keys() - _LAYOUT - LABELS:
        return None
    given, positions = batch.get("attention_mask"), positions_of(batch)
    mask = np.ones_like(is_needed) if given is None else given.numpy(force=True)
    if not mask.shape == positions.shape == is_needed.shape or mask.max() > 1 or (is_needed & (mask == 0)).any():
        return None
    spans = []
    for row, (real, needed) in enumerate(zip(map(np.flatnonzero, mask), is_needed, strict=True)):
        if not len(real):
            continue
        if real[-1] - real[0] >= len(real):
            return None
        restarts = np.flatnonzero(np.diff(positions[row]) != 1) + 1 if is_flattened(batch) else ()
        for start, stop in pairwise([real[0], *restarts, real[-1] + 1]):
            if len(places := np.flatnonzero(needed[start:stop])):
                spans.append(Span(row, int(start), int(start + places[-1]) + 1))
    # With nothing to score, the model must still run: the loss needs a graph, and other workers may be waiting.
    return spans or [Span(0, 0, 1)]


def positions_of(batch: Mapping[str, Any]) -> np.ndarray:
    """A model that is given none counts the columns, padding included."""
    shape, given = batch["input_ids"].shape, batch.get("position_ids")
    positions = np.arange(shape[1]) if given is None else given.numpy(force=True)
    return np.broadcast_to(positions, shape) if positions.ndim <= 2 else positions
