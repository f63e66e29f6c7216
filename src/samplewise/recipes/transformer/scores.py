"""How near outputs are to their references. An output may have several."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.language.corpus import Split
from samplewise.recipes._shared.softmax import Choice

_PARTS = 20


def forced_scores(choice: Choice, mean_logits: Tensor, real: Tensor, smoothing: float) -> dict[str, Any]:
    """Return the loss and the other teacher-forced metrics, over the `real` targets."""
    surprise = choice.losses
    return {
        "loss": sw.mean(surprise + smoothing * (choice.own - mean_logits), mask=real),
        "perplexity": sw.perplexity(sw.mean(surprise, mask=real)),
        "token_accuracy": sw.mean(choice.is_likeliest, mask=real),
    }


def error_rates(outputs: Sequence[str], references: Sequence[Sequence[str]], split: Split) -> dict[str, float]:
    """Count the edits from each output to its closest reference, which is the shortest among equals.

    >>> error_rates(["a b", "a x c"], [["a", "a b"], ["a b c"]], str.split)
    {'token_error': 0.2, 'sequence_error': 0.5}
    """
    edits, lengths = _edits(outputs, references, split)
    return {"token_error": sum(edits) / sum(lengths), "sequence_error": sum(map(bool, edits)) / len(edits)}


def error_intervals(outputs: Sequence[str], references: Sequence[Sequence[str]], split: Split) -> dict[str, float]:
    edits, lengths = _edits(outputs, references, split)
    return sw.interval("token_error", edits, lengths) | sw.interval("sequence_error", [*map(bool, edits)])


def _edits(outputs: Sequence[str], references: Sequence[Sequence[str]], split: Split) -> tuple[list[int], list[int]]:
    distance = require("rapidfuzz.distance.Levenshtein", extra="text").distance
    closest = [
        min((distance(list(split(output)), tokens), len(tokens)) for tokens in map(list, map(split, accepted)))
        for output, accepted in zip(outputs, references, strict=True)
    ]
    return [edits for edits, _ in closest], [length for _, length in closest]


class TranslationScores:
    """BLEU and chrF with sacreBLEU's defaults, on its scale of 0 to 100. It counts the references' n-grams once."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        sacrebleu, columns = require("sacrebleu", extra="text"), list(zip_longest(*references))
        self._references = references
        self._metrics = {
            "bleu": sacrebleu.BLEU(force=True, references=columns),
            "chrf": sacrebleu.CHRF(references=columns),
        }

    def of(self, outputs: Sequence[str]) -> dict[str, float]:
        return {name: metric.corpus_score(outputs, None).score for name, metric in self._metrics.items()}

    def with_intervals(self, outputs: Sequence[str]) -> dict[str, float]:
        """Neither score is a mean over sentences, so its spread is taken from the scores of some parts of the set."""
        ends = np.linspace(0, len(outputs), min(_PARTS, len(outputs)) + 1).astype(int)
        parts = [
            TranslationScores(self._references[start:stop]).of(outputs[start:stop]) for start, stop in pairwise(ends)
        ]
        scores, intervals = self.of(outputs), dict[str, float]()
        for name, score in scores.items():
            own = np.array([part[name] for part in parts])
            intervals |= sw.interval(name, (own - own.mean() + score) / 100, most=1)
        return scores | {name: 100 * max(0.0, value) for name, value in intervals.items()}
