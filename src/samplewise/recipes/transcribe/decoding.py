"""From a CTC model's scores to text: the best path, or a beam search with a language model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from samplewise.recipes.transcribe.text import BLANK, spelled

HIGHEST_ORDER = 6
MOST_NGRAMS = 200_000
EDGE = "\n"
"""Stands before and after each transcript."""
_UNLIKELY = 20.0
"""A letter is not tried at a frame where it is this many nats behind the best."""


def best_path(scores: np.ndarray, alphabet: Sequence[str]) -> str:
    """Take each frame's best symbol, and drop repeats and then blanks.

    >>> best_path(np.eye(3)[[1, 1, 0, 2, 0, 2]], "se")
    'see'
    """
    return spelled((symbol for symbol, _ in groupby(scores.argmax(1).tolist()) if symbol != BLANK), alphabet)


def count_ngrams(texts: Iterable[str]) -> dict[str, int]:
    """Count the character n-grams of the highest order that has few enough to be kept with the run."""
    counts: Counter[str] = Counter()
    for text in texts:
        padded = EDGE * (HIGHEST_ORDER - 1) + text + EDGE
        counts.update(padded[start : start + HIGHEST_ORDER] for start in range(len(text) + 1))
    while len(counts) > MOST_NGRAMS:
        longer, counts = counts, Counter()
        for ngram, count in longer.items():
            counts[ngram[1:]] += count
    return dict(sorted(counts.items()))


class LanguageModel:
    """Character n-grams with Witten-Bell interpolation, so that any spelling stays possible.

    P(c | h) = (count(h c) + kinds(h) P(c | h less its first letter)) / (count(h) + kinds(h)),
    where kinds(h) is the number of different letters seen after h.
    """

    def __init__(self, ngrams: Mapping[str, int], alphabet: Sequence[str]) -> None:
        self.context = len(next(iter(ngrams))) - 1
        self._symbols = {letter: number for number, letter in enumerate([EDGE, *alphabet])}
        self._followers: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for ngram, count in ngrams.items():
            for start in range(len(ngram)):
                self._followers[ngram[start:-1]][ngram[-1]] += count
        self._after = lru_cache(1 << 16)(self._interpolated)

    def probabilities(self, text: str) -> np.ndarray:
        """Return the probability of the end, and then of each letter, after `text`."""
        return self._after((EDGE * self.context + text)[len(text) :])

    def _interpolated(self, history: str) -> np.ndarray:
        size = len(self._symbols)
        shorter = self._after(history[1:]) if history else np.full(size, 1 / size)
        if not (followers := self._followers.get(history)):
            return shorter
        counts: np.ndarray = len(followers) * shorter
        counts[[self._symbols[letter] for letter in followers]] += list(followers.values())
        counts /= followers.total() + len(followers)
        return counts


class Decoder:
    """CTC prefix beam search. A text's score is the log of the sum over its paths, plus the language model's."""

    def __init__(self, alphabet: Sequence[str], ngrams: Mapping[str, int], beam: int, lm_weight: float) -> None:
        self.alphabet, self.beam, self.lm_weight = alphabet, beam, lm_weight
        self.language = LanguageModel(ngrams, alphabet)
        self._letters = ["", *alphabet]
        self._symbols = {letter: symbol for symbol, letter in enumerate(self._letters)}
        self._gains = lru_cache(1 << 16)(self._gains_after)

    def __call__(self, scores: np.ndarray) -> str:
        """Return the best text for log-probabilities of shape [frames, symbols]."""
        # For each text, the score of its paths that end in a blank, and of those that end in its last letter.
        texts, in_blank, in_letter = [""], np.zeros(1), np.full(1, -np.inf)
        for frame in self._worth_trying(scores):
            texts, in_blank, in_letter = self._advanced(texts, in_blank, in_letter, frame)
        ends = [self._gains(self._history(text))[0] for text in texts]
        return " ".join(texts[int((np.logaddexp(in_blank, in_letter) + ends).argmax())].split())

    def _worth_trying(self, scores: np.ndarray) -> np.ndarray:
        """Rule out the letters that are far behind at each frame."""
        ranks = np.argsort(-scores, kind="stable").argsort()
        is_tried = (ranks <= self.beam) & (scores > scores.max(1, keepdims=True) - _UNLIKELY)
        is_tried[:, BLANK] = True
        return np.where(is_tried, scores.astype(np.float64), -np.inf)

    def _advanced(
        self, texts: list[str], in_blank: np.ndarray, in_letter: np.ndarray, frame: np.ndarray
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        rows, either = np.arange(len(texts)), np.logaddexp(in_blank, in_letter)
        last = np.array([self._symbols[text[-1:]] for text in texts])
        longer = either[:, None] + frame  # [texts, symbols]
        longer[rows, last] = in_blank + frame[last]  # a double letter needs a blank between
        longer += np.array([self._gains(self._history(text)) for text in texts])
        # The blank's column is for the texts as they are.
        longer[:, BLANK] = in_letter + frame[last]
        row_of = {text: row for row, text in enumerate(texts)}
        if twice := [(row, row_of[text[:-1]]) for row, text in enumerate(texts) if text and text[:-1] in row_of]:
            own, shorter = np.array(twice).T
            longer[own, BLANK] = np.logaddexp(longer[own, BLANK], longer[shorter, last[own]])
            longer[shorter, last[own]] = -np.inf
        totals, in_blank = longer.copy(), either + frame[BLANK]
        totals[:, BLANK] = np.logaddexp(in_blank, longer[:, BLANK])

        alive = np.flatnonzero(totals != -np.inf)
        rows, symbols = np.divmod(alive[np.argsort(-totals.take(alive), kind="stable")[: self.beam]], len(frame))
        texts = [
            texts[row] + self._letters[symbol] for row, symbol in zip(rows.tolist(), symbols.tolist(), strict=True)
        ]
        return texts, np.where(symbols == BLANK, in_blank[rows], -np.inf), longer[rows, symbols]

    def _history(self, text: str) -> str:
        return text[max(0, len(text) - self.language.context) :]

    def _gains_after(self, history: str) -> np.ndarray:
        """Adding the entropy makes the expected gain 0, so that the language model does not favour short texts."""
        probabilities = self.language.probabilities(history)
        logs = np.log(probabilities)
        gains: np.ndarray = self.lm_weight * (logs - probabilities @ logs)
        return gains
