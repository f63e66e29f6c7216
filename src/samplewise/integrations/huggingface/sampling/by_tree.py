"""Decoding on a CPU: a prompt's keys are read once for all of its answers, and a finished answer costs nothing."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samplewise.integrations.huggingface.attention import Layout, Mask, Scoring, as_bias
from samplewise.integrations.huggingface.heads import wide
from samplewise.integrations.huggingface.sampling.drawing import Drawing
from samplewise.integrations.huggingface.sampling.prompts import prefill
from samplewise.integrations.huggingface.ways import base_of, ways_of


def by_tree(model: Any, prompts: list[np.ndarray], drawing: Drawing) -> None:
    logits, lengths, layers = prefill(model, prompts, shares=True)
    answers, room = len(drawing.rooms), drawing.rooms.max()
    caches = [[_cache(each, answers, room) for each in layers.pop(0)] for _ in range(len(layers))]
    # Packing costs more than a few steps save.
    with ways_of(model).lean_layers.packed(model, answers) if room > 16 else nullcontext():
        _continue(model, caches, lengths, logits.repeat_interleave(answers // len(prompts), 0), drawing)


class _Cache(NamedTuple):
    """One layer's keys or values."""

    prompts: Tensor
    """[prompts, heads, longest prompt, width]"""
    answers: Tensor
    """[unfinished answers, heads, room, width]"""


def _cache(prompts: Tensor, answers: int, room: int) -> _Cache:
    """In 16 bits, each step's new shapes would have their own kernels generated."""
    prompts = wide(prompts).contiguous()
    return _Cache(prompts, prompts.new_empty(answers, prompts.shape[1], room, prompts.shape[-1]))


class _Step(Layout):
    """One more token of each unfinished answer."""

    def __init__(self, caches: list[list[_Cache]], lengths: Tensor, count: int, rows: Tensor, step: int) -> None:
        super().__init__()
        self._caches, self._slots, self._rows, self._step = iter(caches), len(lengths) * count, rows, step
        self._lengths = lengths[rows // count, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        keys, values = next(self._caches)
        step, (rows, heads), longest = self._step, keys.answers.shape[:2], keys.prompts.shape[2]
        keys.answers[:, :, step], values.answers[:, :, step] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        queries = (wide(query[0]).transpose(0, 1) * scoring.scale).reshape(rows, heads, -1, query.shape[-1])
        products = [self._times(queries, keys.prompts.mT), queries @ keys.answers[:, :, : step + 1].mT]
        if not mask.kept:
            places, own = torch.arange(longest).expand(rows, -1), self._lengths + torch.arange(step + 1)
            sees = mask.sees(self._lengths + step, torch.cat([places, own], 1))
            sees[:, :longest] &= places < self._lengths
            mask.kept[None] = as_bias(sees, queries)[:, None, None, None]
        weights = scoring.weights(torch.cat(products, -1)[..., None, :], mask.kept[None])[..., 0, :]
        output = weights[..., longest:] @ values.answers[:, :, : step + 1]
        output += self._times(weights[..., :longest], values.prompts)
        return output.to(query.dtype).view(1, rows, -1, output.shape[-1])

    def _times(self, own: Tensor, shared: Tensor) -> Tensor:
        """Multiply each answer's rows, [answers, heads, group, m], by its prompt's matrix, [prompts, heads, m, n]."""
        is_full = len(own) == self._slots
        slots = own if is_full else own.new_zeros(self._slots, *own.shape[1:]).index_copy_(0, self._rows, own)
        stacked = slots.unflatten(0, (len(shared), -1)).transpose(1, 2).flatten(2, 3)
        products: Tensor = (stacked @ shared).unflatten(2, (-1, own.shape[2])).transpose(1, 2).flatten(0, 1)
        return products if is_full else products[self._rows]


def _continue(model: Any, caches: list[list[_Cache]], lengths: Tensor, logits: Tensor, drawing: Drawing) -> None:
    config, rows, count = base_of(model).config, np.arange(len(logits)), len(logits) // len(lengths)
    for step in range(drawing.rooms.max()):
        tokens, goes_on = drawing.draw(logits, rows, step)
        if not goes_on.any():
            return
        if not goes_on.all():
            # The last answers move into the places of those that have ended, so little is copied.
            kept, order = int(goes_on.sum()), np.arange(len(rows))
            gaps, movers = np.flatnonzero(~goes_on[:kept]), kept + np.flatnonzero(goes_on[kept:])
            order[gaps] = movers
            tokens, rows = tokens[order[:kept]], rows[order[:kept]]
            for pair in caches:
                for place, cache in enumerate(pair):
                    cache.answers[gaps, :, :step] = cache.answers[movers, :, :step]
                    pair[place] = cache._replace(answers=cache.answers[:kept])
        going = torch.from_numpy(rows)
        next_step = _Step(caches, lengths, count, going, step)
        logits = next_step.run(model, config, tokens, lengths[going // count] + step).logits[0]
