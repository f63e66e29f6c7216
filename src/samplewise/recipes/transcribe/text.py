"""Transcripts as they are learned and scored."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise

from samplewise.errors import require

BLANK = 0
"""CTC's blank. The letters of an alphabet are numbered from 1."""

_TAG = re.compile(r"\[[^\[\]]*\]|<[^<>]*>")
_LOOSE_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")


def normalised(text: str, verbatim: bool = False) -> str:
    """Return the words in lower case, without punctuation and tags.

    >>> normalised("[noise] 'Well,' I DON'T half-know <unk>.")
    "well i don't half know"
    """
    text = unicodedata.normalize("NFC", text)
    if not verbatim:
        text = _TAG.sub(" ", text).lower().replace("\u2019", "'")
        text = "".join(" " if each != "'" and unicodedata.category(each)[0] == "P" else each for each in text)
        text = _LOOSE_APOSTROPHE.sub(" ", text)
    return " ".join(text.split())


def letters_of(texts: Iterable[str]) -> list[str]:
    return sorted({" ", *"".join(texts)})


def frames_needed(text: str) -> int:
    """CTC spends a frame on each letter, and a blank between two that are the same.

    >>> frames_needed("three")
    6
    """
    return len(text) + sum(first == second for first, second in pairwise(text))


def spelled(symbols: Iterable[int], alphabet: Sequence[str]) -> str:
    return " ".join("".join(alphabet[symbol - 1] for symbol in symbols).split())


def word_errors(guesses: Iterable[str], truths: Sequence[str]) -> tuple[int, int]:
    """Return the substitutions, insertions and deletions, and the number of true words."""
    return _edits(map(str.split, guesses), [truth.split() for truth in truths])


def character_errors(guesses: Iterable[str], truths: Sequence[str]) -> tuple[int, int]:
    return _edits(guesses, truths)


def _edits(guesses: Iterable[Sequence[str]], truths: Sequence[Sequence[str]]) -> tuple[int, int]:
    distance = require("rapidfuzz.distance", extra="speech").Levenshtein.distance
    return sum(distance(guess, truth) for guess, truth in zip(guesses, truths, strict=True)), sum(map(len, truths))
