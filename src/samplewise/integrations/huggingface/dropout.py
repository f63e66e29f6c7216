"""Dropout on sequences that lie end to end, with the masks that their padded rows would have drawn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from samplewise.integrations.huggingface.lean.modules import Repeats, is_checkpointed
from samplewise.integrations.huggingface.trees import Span


class RowDraws(TorchFunctionMode):
    """Draws each mask in the `shape` of the rows, and keeps the `spans`. So the layout does not change a run."""

    def __init__(self, shape: Sequence[int], spans: list[Span]) -> None:
        self._rows, self._columns = shape
        self._spans = spans
        places = [row * self._columns + np.arange(start, stop) for row, start, stop in spans]
        self._places = torch.from_numpy(np.concatenate(places))
        self._state = torch.get_rng_state()
        self._has_graph = torch.is_grad_enabled()
        self._is_repeated_here = False
        self.are_all = True
        """Whether the pass drew nothing else. Other draws, such as a router's noise, may depend on the layout."""

    @contextmanager
    def used(self, repeats: Repeats) -> Iterator[None]:
        with self, repeats.inside(self._in_both_passes):
            yield
        self._check_state()

    def of_attention(self, heads: int, rate: float) -> list[Tensor]:
        """Return which weights each sequence keeps, in the shape [heads, queries, keys]."""
        kept = self._drawn((self._rows, heads, self._columns, self._columns), rate)
        return [kept[row, :, start:stop, start:stop] for row, start, stop in self._spans]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        call: Callable[..., Any] = self._dropout if function is F.dropout else function
        return call(*arguments, **keywords or {})

    def _dropout(self, values: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        has_tokens = values.ndim >= 2 and values.shape[:-1].numel() == len(self._places)
        # Someone else's activation checkpointing would call the layer again outside this mode, and draw other masks.
        is_lost = self._has_graph and not self._is_repeated_here and (is_checkpointed() or not torch.is_grad_enabled())
        if not (training and 0 < p < 1 and has_tokens) or inplace or is_lost:
            return F.dropout(values, p, training, inplace)
        kept = self._drawn((self._rows * self._columns, values.shape[-1]), p).index_select(0, self._places)
        return dropped(values, kept.view(values.shape), p)

    def _drawn(self, shape: Sequence[int], rate: float) -> Tensor:
        self._check_state()
        kept = torch.empty(shape, dtype=torch.uint8).bernoulli_(1 - rate)  # the type does not change the draws
        self._state = torch.get_rng_state()
        return kept

    def _check_state(self) -> None:
        self.are_all &= torch.equal(self._state, torch.get_rng_state())

    @contextmanager
    def _in_both_passes(self, _: object) -> Iterator[None]:
        self._is_repeated_here = True
        try:
            with self:
                yield
        finally:
            self._is_repeated_here = False


def dropped(values: Tensor, kept: Tensor, rate: float) -> Tensor:
    """The scale is no part of the mask, since 16 bits would round it the same way for every value."""
    return (values * kept.to(values.dtype)).mul_(1 / (1 - rate))
