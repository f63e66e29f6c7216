"""Sentences as the rows of a padded tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.language import vocabulary
from samplewise.formats.language.corpus import Corpus

PAD, START, END = map(vocabulary.SPECIALS.index, (vocabulary.PAD, vocabulary.START, vocabulary.END))

_TOKENS_AT_ONCE = 2048
_HYPOTHESES_TOKENS_AT_ONCE = 8192


def padded(corpus: Corpus, lines: np.ndarray) -> Tensor:
    """Return the chosen lines: [lines, longest]."""
    starts, stops = corpus.offsets[lines, None], corpus.offsets[lines + 1, None]
    places = starts + np.arange((stops - starts).max())
    return torch.from_numpy(np.where(places < stops, corpus.tokens.take(places, mode="clip"), PAD).astype(np.int64))


def previous_tokens(targets: Tensor) -> Tensor:
    """Return what a decoder has seen when it is to write each of `targets`."""
    return torch.cat([torch.full_like(targets[:, :1], START), targets[:, :-1]], dim=1)


def map_lines(
    trainer: sw.Trainer, corpus: Corpus, function: Callable[[Any, Tensor], Sequence[Any] | Tensor], *, beam: int = 1
) -> Any:
    """Return `function(model, rows)` for all lines, in their order. Lines of like length are computed together.

    A search holds `beam` hypotheses for each line, so a wide one gets fewer lines at once.
    """
    order = np.argsort(corpus.lengths, kind="stable")
    batches = sw.Batches(
        order.tolist(),
        lengths=corpus.lengths[order],
        total_length=min(_TOKENS_AT_ONCE, math.ceil(_HYPOTHESES_TOKENS_AT_ONCE / beam)),
        collate=lambda lines: padded(corpus, np.array(lines)),
    )
    results, places = trainer.predict(batches, function), np.argsort(order)
    return results[places] if isinstance(results, Tensor) else [results[place] for place in places]
