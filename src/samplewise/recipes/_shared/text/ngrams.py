"""The language models' rival: n-grams with interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998)."""

import numpy as np


def kneser_ney_loss(training: np.ndarray, scored: np.ndarray, size: int, order: int) -> float:
    """Return the mean loss in nats of `scored[1:]`, under a vocabulary of `size` tokens.

    >>> text = np.tile([0, 1, 2], 50)
    >>> kneser_ney_loss(text, text[:9], size=3, order=3) < 0.1
    True
    """
    tokens, end = np.concatenate([training, scored]).astype(np.int64), len(training)
    probabilities = np.full(len(scored) - 1, 1 / size)
    grams, contexts = _extended(np.zeros_like(tokens), tokens, size)
    for length in range(1, order + 1):
        longer = _extended(grams, tokens, size) if length < order else None
        # Below the top order, an n-gram counts once for each different token before it.
        counted = grams[:end]
        if longer is not None:
            suffixes = np.full(len(longer[1]), -1)
            suffixes[longer[0][:end]] = counted
            counted = suffixes[suffixes >= 0]
        counts = np.bincount(counted, minlength=len(contexts))
        discounts = _discounts(counts)[counts.clip(max=3)]
        totals, spare = np.bincount(contexts, counts), np.bincount(contexts, discounts)
        gram = grams[end + 1 :]
        total, mass = totals[contexts[gram]], counts[gram] - discounts[gram] + spare[contexts[gram]] * probabilities
        np.divide(mass, total, out=probabilities, where=total > 0)
        grams, contexts = longer or (grams, contexts)
    return float(-np.log(probabilities).mean())


def _extended(grams: np.ndarray, tokens: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the n-grams that are one token longer. Return the one that ends at each place, and each one's context."""
    keys, numbers = _numbered(np.append(0, grams[:-1] + 1) * size + tokens)
    return numbers, keys // size


def _numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. Sorting keys with their places in the low bits is far faster than `argsort`."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        return np.unique(keys, return_inverse=True)
    both = np.sort(keys << bits | np.arange(len(keys)))
    ordered, numbers = both >> bits, np.empty_like(keys)
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    numbers[both & (1 << bits) - 1] = is_new.cumsum() - 1
    return ordered[is_new], numbers


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Return what is taken off a count of 0, 1, 2, and 3 or more."""
    ranks = np.arange(1, 4)
    often = np.bincount(counts.clip(max=5), minlength=6)[1:5] + 1
    estimates = ranks - (ranks + 1) * often[0] / (often[0] + 2 * often[1]) * often[1:] / often[:-1]
    return np.append(0, estimates.clip(0.1, ranks))
