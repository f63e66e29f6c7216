"""What the network sees of a song: how alike each pair of lines is, and a few facts about each line.

An export holds a copy of this file, so it imports nothing from its own package.
"""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

Similarity = Literal["string", "rhyme", "length"]

_RHYME_LETTERS = 3
_LAST_MARKS = (".。।", "!?", ";", ":", ",、", "-\u2013\u2014")
_CLOSERS = "\"')]\u2019\u201d\u00bb "
_STANZA_LENGTHS = np.arange(2, 11)
LINE_FEATURES = 5 + len(_LAST_MARKS) + 2 * len(_STANZA_LENGTHS)


def similarity_matrices(lines: Sequence[str], kinds: Sequence[Similarity]) -> np.ndarray:
    """Return [kinds, lines, lines], from 0 to 1. Letter case and punctuation do not count.

    string: 1 - Levenshtein distance / the longer length.
    rhyme: the share of the last three letters that two lines end in alike.
    length: the shorter length / the longer, to the fourth power. It stands for the metre, which verses share.

    >>> similarity_matrices(["The night,", "the light!"], ["string", "rhyme", "length"])[:, 0, 1].round(2)
    array([0.89, 1.  , 1.  ], dtype=float32)
    """
    import rapidfuzz as fuzz

    words = [_words(line) for line in lines]
    endings = [line[-_RHYME_LETTERS:] for line in words]
    lengths = np.array([len(line) + 1 for line in words])
    matrices: dict[str, Callable[[], Any]] = {
        "string": lambda: fuzz.process.cdist(words, words, scorer=fuzz.distance.Levenshtein.normalized_similarity),
        "rhyme": lambda: fuzz.process.cdist(endings, endings, scorer=fuzz.distance.Postfix.normalized_similarity),
        "length": lambda: (np.minimum.outer(lengths, lengths) / np.maximum.outer(lengths, lengths)) ** 4,
    }
    return np.stack([matrices[kind]() for kind in kinds], dtype=np.float32)


def line_features(lines: Sequence[str]) -> np.ndarray:
    """Return [lines, LINE_FEATURES]: each line's length, first letter, last mark, and place in the song."""
    # The compatible form turns an ellipsis and the wide marks of Chinese into plain ones.
    lines = [unicodedata.normalize("NFKC", line).strip() for line in lines]
    sizes = np.log1p([len(line) for line in lines])
    last = [line.rstrip(_CLOSERS)[-1:] or " " for line in lines]
    so_far = np.arange(1, len(lines) + 1)[:, None]
    columns: list[ArrayLike] = [
        np.ones(len(lines)),  # tells a line from the padding around the song
        sizes - 3.5,
        4 * (sizes - sizes.mean()),
        [line[:1].isupper() for line in lines],
        [line.endswith(tuple(_CLOSERS)) for line in lines],
        [[mark in marks for marks in _LAST_MARKS] for mark in last],
        # Whether stanzas of each length would end here, counted from the first line and from the last.
        so_far % _STANZA_LENGTHS == 0,
        (len(lines) - so_far) % _STANZA_LENGTHS == 0,
    ]
    return np.column_stack(columns).astype(np.float32)


def without_marks(line: str) -> str:
    """Drop the punctuation at the end of a line, as most lyrics sites do.

    >>> without_marks("Abide with me; fast falls the eventide;")
    'Abide with me; fast falls the eventide'
    """
    end = len(line)
    while end and unicodedata.category(line[end - 1])[0] in "PZ":
        end -= 1
    return line[:end] or line


class _Letters(dict[int, str]):
    """A table for `str.translate`. It keeps letters, digits and the vowel signs that some scripts write on them."""

    def __missing__(self, code: int) -> str:
        each = chr(code)
        self[code] = each if unicodedata.category(each)[0] in "LMN" else " " * (each not in "'\u2019")
        return self[code]


_LETTERS = _Letters()


def _words(line: str) -> str:
    return " ".join(line.translate(_LETTERS).split()).casefold()
