"""Trials: passes over a few examples apart and together, in which nothing but the split may change the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from samplewise.data.source import MicroBatch

Sampler = Callable[[Sequence[int]], MicroBatch | None]
"""Makes a micro-batch of some of four unlike examples, or gives None if the data cannot."""

_MOST_EXAMPLES = 4
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_TAKE_A_DROPOUT_RATE = ("lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward")
_NORMAL_DRAWS = ("randn", "randn_like", "normal_")
_OTHER_DRAWS = ("rand", "rand_like", "uniform_", "randint", "randint_like", "random_", "bernoulli_", "exponential_")


class Split(NamedTuple):
    micro_batches: tuple[MicroBatch, MicroBatch, MicroBatch]
    """Two apart, and then both together."""
    are_unlike: bool = True


class _CannotCut(Exception):
    pass


def splits(own: MicroBatch, others: Sequence[MicroBatch], sampler: Sampler | None) -> Iterator[Split]:
    """Yield ways to try a split, the cheapest and most telling first.

    Cutting one micro-batch comes before collating two, which would pad them differently.
    """
    places = range(min(_MOST_EXAMPLES, max(2, own.examples)))
    makers: list[Callable[[], Split]] = []
    if sampler is not None and (sample := sampler(places)) is not None and sample.examples == len(places):
        makers += [lambda: _halves(sample, 1), lambda: _collated(sampler, places, sample)]
    makers += [
        lambda: _halves(_rows(own, 0, min(_MOST_EXAMPLES, own.examples)), 1),
        lambda: _pair(own, next((each for each in others if each is not own), None)),
        lambda: _halves(own, own.examples // 2),
        lambda: _pair(own, own)._replace(are_unlike=False),
    ]
    for make in makers:
        try:
            split = make()
        except _CannotCut:
            continue
        yield split


def _halves(whole: MicroBatch, middle: int) -> Split:
    if whole.examples < 2:
        raise _CannotCut
    return Split((_rows(whole, 0, middle), _rows(whole, middle, whole.examples), whole))


def _collated(sampler: Sampler, places: range, whole: MicroBatch) -> Split:
    if (first := sampler(places[:1])) is None or (rest := sampler(places[1:])) is None:
        raise _CannotCut
    return Split((first, rest, whole))


def _pair(first: MicroBatch, second: MicroBatch | None) -> Split:
    if second is None:
        raise _CannotCut

    def join(one: Any, other: Any) -> Any:
        if isinstance(one, list):
            return one + other
        if one.shape[1:] != other.shape[1:] or len(other) != second.examples:
            raise _CannotCut
        return torch.cat([one, other]) if isinstance(one, Tensor) else np.concatenate([one, other])

    both = _map_columns(join, first.examples, first.data, second.data)
    return Split((first, second, MicroBatch(0, first.examples + second.examples, both)))


def _rows(whole: MicroBatch, start: int, stop: int) -> MicroBatch:
    return MicroBatch(0, stop - start, _map_columns(lambda column: column[start:stop], whole.examples, whole.data))


def _map_columns(function: Callable[..., Any], examples: int, nest: Any, *others: Any) -> Any:
    """Apply `function` to whatever has a row per example. Anything that may have them elsewhere cannot be cut."""
    if nest is None or isinstance(nest, str | int | float):
        return nest
    if isinstance(nest, Tensor | np.ndarray):
        if not nest.ndim or len(nest) != examples or getattr(nest, "layout", torch.strided) is not torch.strided:
            raise _CannotCut
        return function(nest, *others)
    if isinstance(nest, Mapping):
        items = {key: _map_columns(function, examples, nest[key], *(each[key] for each in others)) for key in nest}
        return items if type(nest) is dict or not hasattr(nest, "data") else type(nest)(items)  # type: ignore[call-arg]
    if not isinstance(nest, tuple | list):
        raise _CannotCut
    are_columns = all(hasattr(each, "__len__") and not isinstance(each, str) for each in nest) and all(
        isinstance(each, Mapping) or (getattr(each, "ndim", 1) and len(each) == examples) for each in nest
    )
    if isinstance(nest, list) and len(nest) == examples and not are_columns:
        return function(nest, *others)
    parts = [_map_columns(function, examples, *each) for each in zip(nest, *others, strict=True)]
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)


class Stillness(TorchFunctionMode):
    """Turns dropout off, has BatchNorm use its running statistics, and gives every example the same random draws."""

    def __init__(self, *, holds_draws: bool) -> None:
        super().__init__()
        self._holds_draws = holds_draws

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if function in _DROPOUTS:
            return arguments[0]
        if function is F.batch_norm:
            values, mean, variance = arguments[:3]
            if mean is None:
                mean, variance = values.new_zeros(values.shape[1]), values.new_ones(values.shape[1])
            return function(values, mean, variance, **keywords | {"training": False})
        if name in _TAKE_A_DROPOUT_RATE:
            arguments = [0.0 if type(each) is float else each for each in arguments]
        elif name == "scaled_dot_product_attention":
            arguments = [0.0 if place == 4 else each for place, each in enumerate(arguments)]
            keywords.pop("dropout_p", None)
        elif self._holds_draws and name in (*_NORMAL_DRAWS, *_OTHER_DRAWS):
            keywords.pop("generator", None)
            with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
                drawn = function(*arguments, **keywords)
            # The first of several normal draws depends on how many there are.
            drawn.data.fill_(0.5 if name in _NORMAL_DRAWS or not drawn.numel() else drawn.data.flatten()[0].clone())
            return drawn
        return function(*arguments, **keywords)
