"""How near outputs are to their references. An output may have several."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.language.corpus import Split

_PARTS = 20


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
    sacrebleu = require("sacrebleu", extra="text")
    columns = list(zip_longest(*references))
    return {
        "bleu": sacrebleu.BLEU(force=True).corpus_score(outputs, columns).score,
        "chrf": sacrebleu.CHRF().corpus_score(outputs, columns).score,
    }


def translation_intervals(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Neither score is a mean over sentences, so its spread is taken from the scores of some parts of the set."""
    ends = np.linspace(0, len(outputs), min(_PARTS, len(outputs)) + 1).astype(int)
    parts = [translation_scores(outputs[start:stop], references[start:stop]) for start, stop in pairwise(ends)]
    intervals: dict[str, float] = {}
    for name, score in translation_scores(outputs, references).items():
        own = np.array([part[name] for part in parts])
        intervals |= sw.interval(name, (own - own.mean() + score) / 100, most=1)
    return {name: 100 * max(0.0, value) for name, value in intervals.items()}
