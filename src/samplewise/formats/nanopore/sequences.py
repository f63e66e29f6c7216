"""Bases as numbers, and FASTA and FASTQ files. A, C, G and T or U are 1 to 4, and 0 is anything else."""

from pathlib import Path

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.paths import existing
from samplewise.formats.text import read_lines

FASTA_SUFFIXES = (".fasta", ".fa", ".fna")
_CODES = np.zeros(256, np.uint8)
_CODES[list(b"ACGTUacgtu")] = [1, 2, 3, 4, 4] * 2
_COMPLEMENTS = np.array([0, 4, 3, 2, 1], np.uint8)
_PHRED_OFFSET = 33


def encode(letters: str) -> np.ndarray:
    """Return a code for each letter.

    >>> encode("ACgtUN").tolist()
    [1, 2, 3, 4, 4, 0]
    """
    return _CODES[np.frombuffer(letters.encode("ascii", "replace"), np.uint8)]


def spell(bases: np.ndarray, *, rna: bool = False) -> str:
    return np.frombuffer(b"NACGU" if rna else b"NACGT", np.uint8).take(bases).tobytes().decode()


def reverse_complement(bases: np.ndarray) -> np.ndarray:
    """Return the other strand.

    >>> spell(reverse_complement(encode("AACGN")))
    'NCGTT'
    """
    return _COMPLEMENTS.take(bases[::-1])


def kmer_numbers(bases: np.ndarray, k: int) -> np.ndarray:
    """Number each run of `k` bases by its place in alphabetical order. An unknown base counts as a T.

    >>> kmer_numbers(encode("AACT"), 2).tolist()
    [0, 1, 7]
    >>> kmer_numbers(encode("AC"), 3).tolist()
    []
    """
    if len(bases) < k:  # `correlate` would swap its arguments
        return np.zeros(0, np.int64)
    return np.correlate((bases - 1) & 3, 4 ** np.arange(k - 1, -1, -1, dtype=np.int64))


def read_fasta(path: Path) -> dict[str, np.ndarray]:
    """Return the bases of each record by the first word of its header. The file may be gzipped."""
    records: dict[str, list[str]] = {}
    parts = None
    for number, line in enumerate(read_lines(existing(path)), 1):
        line = line.strip()
        if line.startswith(">"):
            name = (line[1:].split() or [""])[0]
            if name in records:
                raise UserError(f"{path}, line {number}: a second record is named {name!r}; rename or remove it")
            parts = records[name] = []
        elif line and not line.startswith(";"):
            letters = "".join(line.split())
            if parts is None or not (letters.isascii() and letters.isalpha()):
                if parts is None and line.startswith("@"):
                    raise UserError(
                        f"{path} is FASTQ or SAM, not FASTA; convert it, as seqtk seq -a or samtools fasta do"
                    )
                wanted = "a header such as '>name'" if parts is None else "letters alone"
                raise UserError(f"{path}, line {number}: {line[:40]!r} is not FASTA; write {wanted} here")
            parts.append(letters)
    if not records:
        raise UserError(f"{path} holds no sequence; give a FASTA file")
    return {name: encode("".join(parts)) for name, parts in records.items()}


def record(name: str, letters: str, qualities: np.ndarray | None = None) -> str:
    r"""Return a FASTQ record, or without Phred `qualities`, a FASTA one.

    >>> record("read 1", "AC", np.array([0, 40]))
    '@read_1\nAC\n+\n!I\n'
    """
    name = "_".join(name.split())
    if qualities is None:
        return f">{name}\n{letters}\n"
    return f"@{name}\n{letters}\n+\n{(qualities + _PHRED_OFFSET).astype(np.uint8).tobytes().decode()}\n"
