"""How well sentences are restored, by the model or by copying the corrupted input."""

from collections.abc import Sequence

import samplewise as sw

Sentences = Sequence[Sequence[int]]


def word_error(outputs: Sentences, originals: Sentences) -> float:
    """Return the edits that turn the outputs into the originals, per original word.

    >>> word_error([[1, 3, 9]], [[1, 2, 3, 4]])
    0.5
    """
    return sum(map(_edits, outputs, originals)) / sum(map(len, originals))


def word_error_interval(outputs: Sentences, originals: Sentences) -> dict[str, float]:
    return sw.interval("word_error", [*map(_edits, outputs, originals)], [*map(len, originals)])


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


def _edits(output: Sequence[int], original: Sequence[int]) -> int:
    """Levenshtein's distance. It is written out so that this recipe needs no extra."""
    row = list(range(len(original) + 1))
    for count, word in enumerate(output, 1):
        above, row = row, [count]
        for place, wanted in enumerate(original):
            row.append(min(above[place] + (word != wanted), above[place + 1] + 1, row[-1] + 1))
    return row[-1]
