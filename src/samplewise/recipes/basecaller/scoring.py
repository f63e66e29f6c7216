"""Comparing calls with the truth."""

import re
from dataclasses import dataclass, field

import numpy as np

from samplewise.errors import require
from samplewise.formats.nanopore.sequences import spell
from samplewise.recipes._shared.intervals import median_interval

_QUALITIES = 64


def edit_distance(called: np.ndarray, truth: np.ndarray) -> int:
    if not len(called) or not len(truth):
        return len(called) + len(truth)
    return int(require("edlib", extra="nanopore").align(_bytes(truth), _bytes(called))["editDistance"])


def align(called: np.ndarray, truth: np.ndarray) -> tuple[int, np.ndarray]:
    """Align the whole truth inside the call, whose ends hold the adapters and are free.

    Return the first called base that is aligned, and a letter per column: = for a match, X for a mismatch,
    I for a base of the call alone, and D for one of the truth alone.
    """
    if not len(called):
        return 0, np.full(len(truth), "D")
    found = require("edlib", extra="nanopore").align(_bytes(truth), _bytes(called), mode="HW", task="path")
    # edlib's query is the truth, so its insertions are the call's deletions.
    counts, letters = zip(*re.findall(r"(\d+)(\D)", found["cigar"].translate(str.maketrans("ID", "DI"))), strict=True)
    return found["locations"][0][0] or 0, np.repeat(letters, list(map(int, counts)))


def identity(called: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean(align(called, truth)[1] == "="))


@dataclass
class Identities:
    identities: list[float] = field(default_factory=list)
    columns: dict[str, int] = field(default_factory=lambda: dict.fromkeys("=XID", 0))
    bases: np.ndarray = field(default_factory=lambda: np.zeros(_QUALITIES))
    """The aligned bases of each predicted quality."""
    errors: np.ndarray = field(default_factory=lambda: np.zeros(_QUALITIES))
    """How many of those are mismatches or insertions."""

    def add(self, called: np.ndarray, qualities: np.ndarray, truth: np.ndarray) -> None:
        first, columns = align(called, truth)
        self.identities.append(float(np.mean(columns == "=")))
        for letter in self.columns:
            self.columns[letter] += int(np.sum(columns == letter))
        is_wrong = columns[columns != "D"] != "="
        aligned = qualities[first : first + len(is_wrong)]
        self.bases += np.bincount(aligned, minlength=_QUALITIES)
        self.errors += np.bincount(aligned, is_wrong, minlength=_QUALITIES)

    def metrics(self) -> dict[str, float]:
        """Identity is the median over reads. The rates are shares of all the alignments' columns."""
        total = sum(self.columns.values())
        return {
            "identity": float(np.median(self.identities)),
            **median_interval("identity", self.identities, least=0, most=1),
            "mismatch_rate": self.columns["X"] / total,
            "insertion_rate": self.columns["I"] / total,
            "deletion_rate": self.columns["D"] / total,
            "reads": len(self.identities),
        }


def _bytes(bases: np.ndarray) -> bytes:
    return spell(bases).encode()
