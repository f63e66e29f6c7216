"""The Transformer's rival: a translation memory, which answers with the target of the most similar training source."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from samplewise.errors import require
from samplewise.formats.language.corpus import Split
from samplewise.formats.language.pairs import Pair

_MOST_PAIRS = 200_000
_KINDS = 256
"""Tokens are counted in this many groups, which can only raise the bound."""
_SLACK = 1e-6
_FIRST_SHARE = 0.85
"""The texts whose bound is this near the highest are compared first, to set the bar for the rest."""


def recalled(training: Iterable[Pair], sources: Sequence[str], split: Split) -> list[str]:
    # One character a token, since rapidfuzz compares strings fastest.
    codes: dict[str, str] = defaultdict(lambda: chr(len(codes) % 0x110000))

    def coded(text: str) -> str:
        return "".join(codes[token] for token in split(text))

    targets = {coded(source.text): target.text for source, target in islice(training, _MOST_PAIRS)}
    memory = _Memory(list(targets))
    return [targets[memory.nearest(coded(source))] for source in sources]


class _Memory:
    """The likeness of two texts is their longest common subsequence over their total length.

    That subsequence is no longer than the number of tokens that they share in any order. This bound is a few sums of
    bytes, and rules out nearly all texts.
    """

    def __init__(self, texts: list[str]) -> None:
        self._fuzz = require("rapidfuzz", extra="text")
        self._texts, lengths = np.array(texts, object), np.array([*map(len, texts)])
        self._order = lengths.argsort(kind="stable")
        self._lengths, self._starts, sizes = np.unique(lengths[self._order], return_index=True, return_counts=True)
        self._groups = [slice(start, start + size) for start, size in zip(self._starts, sizes, strict=True)]
        kinds = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4") % _KINDS
        self._counts = np.zeros((kinds.max() + 1, len(texts)), np.min_scalar_type(lengths.max()))
        np.add.at(self._counts, (kinds, np.repeat(self._order.argsort(), lengths)), 1)
        self._more_than = lru_cache(_KINDS)(lambda kind, count: (self._counts[kind] > count).view(np.uint8))

    def nearest(self, query: str) -> str:
        shared, totals = np.zeros_like(self._counts[0]), self._lengths + len(query)
        for kind, count in Counter(ord(token) % _KINDS for token in query).items():
            for seen in range(min(count, self._lengths[-1]) if kind < len(self._counts) else 0):
                shared += self._more_than(kind, seen)
        most = np.maximum.reduceat(shared, self._starts)

        def best_that_may_reach(likeness: float) -> tuple[str, float]:
            needed = np.ceil(likeness * totals - _SLACK)
            groups = ((self._groups[each], int(needed[each])) for each in np.flatnonzero(most >= needed))
            places = np.sort(np.concatenate([self._order[group][shared[group] >= least] for group, least in groups]))
            texts = self._texts[places].tolist()
            text, percent, _ = self._fuzz.process.extractOne(query, texts, scorer=self._fuzz.fuzz.ratio)
            return text, percent / 200

        return best_that_may_reach(best_that_may_reach(_FIRST_SHARE * (most / totals).max())[1])[0]
