"""Speaker verification: how well the cosine of two vectors tells whether one speaker said both."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw


class Trials:
    """Every pair of utterances."""

    def __init__(self, vectors: Tensor, speakers: Sequence[str]) -> None:
        directions = F.normalize(vectors.float(), dim=1)
        numbers = np.unique(speakers, return_inverse=True)[1]
        self.speakers = speakers
        self._pairs = ~np.tri(len(speakers), dtype=bool)
        self.scores = (directions @ directions.T).numpy()[self._pairs]
        self.same = (numbers[:, None] == numbers)[self._pairs]
        self.equal_error_rate, self._threshold = equal_error_rate(self.scores, self.same)

    def interval(self, name: str, *, by_speaker: bool) -> dict[str, float]:
        """Bound the equal error rate with 95% confidence. A draw is an utterance or a speaker, and never a pair.

        Each draw gets the error rate of its own pairs. A mean over pairs of two draws varies twice as much as those
        rates suggest (Hoeffding, 1948). The interval errs on the wide side.
        """
        # Each kind of pair makes up half of the rate, times the number of draws in such a pair.
        weights = np.where(self.same, (1 if by_speaker else 2) / self.same.sum(), 2 / (~self.same).sum()) / 2
        is_wrong = (self.scores >= self._threshold) != self.same
        errors, counts = self._by_utterance(weights * is_wrong), self._by_utterance(weights)
        bounds = sw.interval(name, errors, counts, groups=self.speakers if by_speaker else None, most=1)
        reaches = {key: weights.sum() * (end - errors.sum() / counts.sum()) for key, end in bounds.items()}
        return {key: float(np.clip(self.equal_error_rate + reach, 0, 1)) for key, reach in reaches.items()}

    def _by_utterance(self, values: np.ndarray) -> np.ndarray:
        table = np.zeros(self._pairs.shape)
        table[self._pairs] = values
        sums: np.ndarray = table.sum(0) + table.sum(1)
        return sums


def equal_error_rate(scores: np.ndarray, same: np.ndarray) -> tuple[float, float]:
    """Return the rate at which false acceptances and false rejections meet as the threshold rises, and that threshold.

    >>> equal_error_rate(np.array([0.1, 0.4, 0.3, 0.9]), np.array([False, False, True, True]))
    (0.5, 0.4)
    """
    thresholds = np.append(np.unique(scores), np.inf)
    rejected = np.sort(scores[same]).searchsorted(thresholds) / same.sum()
    accepted = 1 - np.sort(scores[~same]).searchsorted(thresholds) / (~same).sum()
    return float(np.interp(0, rejected - accepted, rejected)), float(thresholds[np.abs(rejected - accepted).argmin()])
