"""How near outputs are to their references. An output may have several."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.language.corpus import Split

_RESAMPLES = 200


def forced_scores(logits: Tensor, targets: Tensor, real: Tensor, smoothing: float) -> dict[str, Any]:
    """Return the loss and the other teacher-forced metrics, over the `real` targets."""
    log_probabilities = logits.log_softmax(2)  # [batch, time, tokens]
    surprise = -log_probabilities.gather(2, targets[:, :, None])[:, :, 0]
    return {
        "loss": sw.mean((1 - smoothing) * surprise - smoothing * log_probabilities.mean(2), mask=real),
        "perplexity": sw.perplexity(sw.mean(surprise, mask=real)),
        "token_accuracy": sw.mean(log_probabilities.argmax(2) == targets, mask=real),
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


def translation_scores(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return BLEU and chrF with sacreBLEU's defaults, on its scale of 0 to 100."""
    return {name: score.score for name, score in _corpus_scores(outputs, references, 1).items()}


def translation_intervals(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Neither score is a mean over sentences, so these are sacreBLEU's 95% intervals, from a seeded bootstrap."""
    intervals = {}
    for name, score in _corpus_scores(outputs, references, _RESAMPLES).items():
        intervals[f"{name}_low"] = max(0.0, score.score - float(score._ci))
        intervals[f"{name}_high"] = min(100.0, score.score + float(score._ci))
    return intervals


def _corpus_scores(outputs: Sequence[str], references: Sequence[Sequence[str]], resamples: int) -> dict[str, Any]:
    sacrebleu, columns = require("sacrebleu", extra="text"), list(zip_longest(*references))
    metrics = {"bleu": sacrebleu.BLEU(force=True), "chrf": sacrebleu.CHRF()}
    return {name: metric.corpus_score(outputs, columns, n_bootstrap=resamples) for name, metric in metrics.items()}
