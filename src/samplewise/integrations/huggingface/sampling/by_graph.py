"""Decoding on a GPU, where launching a step's kernels takes far longer than running them.

Every step has the same shapes and addresses, so that one CUDA graph serves for all.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from samplewise import capture
from samplewise.integrations.huggingface.attention import Layout, Mask, Scoring, as_bias
from samplewise.integrations.huggingface.sampling.drawing import Drawing
from samplewise.integrations.huggingface.sampling.prompts import prefill
from samplewise.integrations.huggingface.ways import base_of, ways_of

# cuDNN plans its attention anew for each length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ALIGNMENT = 16
_FEWEST_STEPS = 8
"""A capture costs as much as a few steps."""


def by_graph(model: Any, prompts: list[np.ndarray], drawing: Drawing) -> None:
    rows, count, room = np.arange(len(drawing.rooms)), len(drawing.rooms) // len(prompts), int(drawing.rooms.max())
    with sdpa_kernel(_KERNELS):
        logits, lengths, layers = prefill(model, prompts, shares=False)
        logits, positions = (each.repeat_interleave(count, 0) for each in (logits, lengths))
        size = -(-(max(map(len, prompts)) + room) // _ALIGNMENT) * _ALIGNMENT
        caches = [[_cache(each, count, size) for each in layers.pop(0)] for _ in range(len(layers))]
        tokens, config = torch.zeros_like(positions), base_of(model).config

        def next_logits(checks: bool = False) -> Any:
            return _Step(caches, positions, checks=checks).run(model, config, tokens, positions).logits[0]

        advance: Callable[[], Tensor] = next_logits
        for step in range(room):
            drawn, goes_on = drawing.draw(logits[rows], rows, step)
            if not goes_on.any():
                return
            tokens[rows], rows = drawn, rows[goes_on]
            if step:  # a finished answer stays where it is, which may be the end of the context
                positions[rows] += 1
            logits = advance() if step else next_logits(checks=True)
            if not step and room >= _FEWEST_STEPS and _lies_on_one_device(model):
                advance = _replayed(next_logits, logits)


def _cache(prompts: Tensor, count: int, size: int) -> Tensor:
    return F.pad(prompts, (0, 0, 0, size - prompts.shape[2])).repeat_interleave(count, 0)


def _lies_on_one_device(model: Any) -> bool:
    return not ways_of(model).lean_layers.is_sharded(model) and len({each.device for each in model.parameters()}) == 1


def _replayed(function: Callable[[], Tensor], expected: Tensor) -> Callable[[], Tensor]:
    """Return `function` as a graph, if it can be one. A kernel that is launched on another stream would be missing."""

    def replay() -> Tensor:
        graph.replay()
        return result

    with suppress(capture.CannotCapture):
        with capture.capturing(capture.new_pool()) as graph:
            result = function()
        if torch.equal(replay(), expected):
            return replay
        function()  # mends the caches
    return function


class _Step(Layout):
    """One more token of each answer. The caches have the shape [answers, heads, places, width]."""

    def __init__(self, caches: list[list[Tensor]], positions: Tensor, *, checks: bool) -> None:
        super().__init__()
        self._caches, self._positions, self._checks = iter(caches), positions[:, None], checks

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        keys, values = next(self._caches)
        (rows, heads, size, _), positions = keys.shape, self._positions
        for cache, new in (keys, key), (values, value):
            own = new.transpose(0, 2)
            cache.scatter_(2, positions[..., None, None].expand_as(own), own)
        if not mask.kept:
            if self._checks:
                with _OnHost():  # on a GPU, an index beyond a table would end the process
                    mask.sees(beyond := torch.tensor([[rows + size]], device="cpu"), beyond)
            places = torch.arange(size, device=keys.device).expand(rows, -1)
            mask.kept[None] = as_bias(mask.sees(positions, places) & (places <= positions), query)[:, None, None]
        # The query heads that share a key head stand in for a sequence of queries, so that no key is copied.
        queries, bias = query.transpose(0, 2).reshape(rows, heads, -1, query.shape[-1]), mask.kept[None]
        if scoring.softcap or scoring.sinks is not None:
            products = (queries * scoring.scale @ keys.mT)[..., None, :]
            output = scoring.weights(products, bias[:, None])[..., 0, :] @ values
        else:
            output = F.scaled_dot_product_attention(queries, keys, values, bias, scale=scoring.scale)
        return output.reshape(1, rows, -1, output.shape[-1])


class _OnHost(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return function(*_on_host(arguments), **options or {})


def _on_host(value: Any) -> Any:
    return tuple(map(_on_host, value)) if type(value) is tuple else value.cpu() if isinstance(value, Tensor) else value
