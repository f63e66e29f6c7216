"""Beam search, a token at a time, on cached keys and values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from samplewise.recipes._shared.kernels import mostly_unfinished, row_max
from samplewise.recipes._shared.sentences.rows import END, PAD, START
from samplewise.recipes.transformer.attention import Past, over_source
from samplewise.recipes.transformer.model import Transformer

_FEW = 8


class Hypothesis(NamedTuple):
    score: float
    """The log-probability over length ** `length_penalty`."""
    tokens: list[int]
    ended: bool
    """False if it was stopped at its limit."""


class Decoder:
    """Holds the keys and values of some sources, and of the hypotheses for each."""

    def __init__(self, model: Transformer, source: Tensor) -> None:
        self._model, self._real, self._time = model, source != PAD, 0
        self._sources = model.sources_by_head(source)
        self._pasts = [Past(model.heads) for _ in self._sources]

    def logits_after(self, tokens: Tensor) -> Tensor:
        """Add `tokens` [sources, hypotheses], and return [sources, hypotheses, vocabulary]."""
        model, self._time = self._model, self._time + 1
        states = model.embed(tokens, self._time, -1)
        return model.logits(model.decode(states, self._pasts, over_source(self._real, model.heads), self._sources))

    def keep(self, sources: Tensor, parents: Tensor) -> None:
        """Go on with these sources. `parents` numbers the hypotheses that theirs continue, across all sources."""
        if len(sources) < len(self._real):
            self._real, self._sources = self._real[sources], [each.index_select(1, sources) for each in self._sources]
        for past in self._pasts:
            past.parents = parents.flatten()


def beam_search(
    model: Transformer, source: Tensor, limits: list[int], *, beam: int, length_penalty: float
) -> list[Hypothesis]:
    """Return the best output for each row of `source`, of at most its limit in tokens. A beam of 1 is greedy.

    A hypothesis that ends takes its place in the beam with it, and a row is done when it has none left.
    So no result depends on the other rows.
    """
    decoder, device = Decoder(model, source), source.device
    finished: list[list[Hypothesis]] = [[] for _ in source]
    rows, longest = torch.arange(len(source), device=device), source.new_tensor(limits)
    places = torch.full_like(rows, beam)
    prefixes = source.new_full((len(rows), 1, 1), START)  # [rows, hypotheses, time]
    scores = torch.zeros(len(rows), 1, device=device)
    while len(rows):
        _, width, length = prefixes.shape
        logits = decoder.logits_after(prefixes[:, :, -1]).float()
        logits[:, :, PAD] = logits[:, :, START] = -math.inf
        scores, choices = _best((scores[:, :, None] + logits.log_softmax(2)).flatten(1), beam)
        parents = choices // logits.shape[2] + width * torch.arange(len(rows), device=device)[:, None]
        tokens = choices % logits.shape[2]
        prefixes = torch.cat([prefixes.flatten(0, 1)[parents], tokens[:, :, None]], dim=2)

        alive = (torch.arange(scores.shape[1], device=device) < places[:, None]) & (scores != -math.inf)
        stops = alive & ((tokens == END) | (length > longest[rows, None]))
        for row, score, prefix in zip(
            rows[stops.nonzero()[:, 0]].tolist(), scores[stops].tolist(), prefixes[stops].tolist(), strict=True
        ):
            finished[row].append(Hypothesis(score / length**length_penalty, prefix[1:-1], prefix[-1] == END))

        alive &= ~stops
        kept = mostly_unfinished(alive.any(1))
        rows, places, prefixes = rows[kept], (places - stops.sum(1))[kept], prefixes[kept]
        scores = scores.masked_fill(~alive, -math.inf)[kept]
        decoder.keep(kept, parents[kept])
    return [max(found, key=lambda each: (each.ended, each.score)) for found in finished]


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which overwrites `scores`. On the CPU, a few passes of `argmax` cost less than its partial sort."""
    if count > _FEW or not scores.is_cpu or count > scores.shape[1]:
        return scores.topk(min(count, scores.shape[1]))
    values, places = [], []
    for _ in range(count):
        value, place = row_max(scores)
        scores.scatter_(1, place[:, None], -math.inf)
        values.append(value)
        places.append(place)
    return torch.stack(values, 1), torch.stack(places, 1)
