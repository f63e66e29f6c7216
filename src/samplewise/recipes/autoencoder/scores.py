"""How well sentences are restored, by the model or by copying the corrupted input."""

from collections.abc import Sequence

import samplewise as sw

Sentences = Sequence[Sequence[int]]


def word_error(outputs: Sentences, originals: Sentences) -> dict[str, float]:
    """Return the edits that turn the outputs into the originals, per original word, and the interval of that.

    >>> word_error([[1, 3, 9]], [[1, 2, 3, 4]])
    {'word_error': 0.5}
    """
    counts, lengths = [*map(edits, outputs, originals)], [*map(len, originals)]
    return {"word_error": sum(counts) / sum(lengths)} | sw.interval("word_error", counts, lengths)


def copying_accuracy(corrupted: Sentences, originals: Sentences) -> float:
    """Return the teacher-forced accuracy of always guessing the first input word that has not yet come, or the end.

    >>> copying_accuracy([[2, 1, 4]], [[1, 2, 3, 4]])
    0.6
    """
    right = 0
    for given, original in zip(corrupted, originals, strict=True):
        waiting = list(given)
        for word in original:
            right += waiting[:1] == [word]
            if word in waiting[:2]:  # a swap moves a word by one place
                waiting.remove(word)
        right += not waiting
    return right / sum(len(original) + 1 for original in originals)


def edits(output: Sequence[int], original: Sequence[int]) -> int:
    """Levenshtein's distance, by the bit vectors of Myers (1999). It is written out so that this recipe needs no extra.

    Bit i of `rises` or `falls` says that the table's newest column does so from row i to the next.
    """
    places: dict[int, int] = {}
    for place, word in enumerate(original):
        places[word] = places.get(word, 0) | 1 << place
    every = (1 << len(original)) - 1
    rises, falls = every, 0
    for word in output:
        matches = places.get(word, 0) | falls
        as_diagonal = ((matches & rises) + rises) ^ rises | matches
        grows, shrinks = (falls | ~(as_diagonal | rises)) << 1 | 1, (rises & as_diagonal) << 1
        rises, falls = (shrinks | ~(as_diagonal | grows)) & every, grows & as_diagonal & every
    return len(output) + rises.bit_count() - falls.bit_count()
