"""The random generators that users' data keep for themselves, beside the global ones."""

import functools
import json
import logging
import random
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from samplewise import seeds

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_METHODS_THAT_DRAW = ("__getitem__", "get_batch", "__iter__", "__call__")
# The search stays among settings and transforms: a longer container holds the data itself.
_LONGEST_CONTAINER, _MOST_OBJECTS = 64, 2000


class OwnGenerators:
    """Those that `owner` reaches through attributes, short containers, closures and its functions' globals."""

    def __init__(self, owner: Any) -> None:
        found = [each for each in reached_from(owner) if isinstance(each, _KINDS)]
        self._generators = [each for each in found if not isinstance(each, random.SystemRandom)]

    def __bool__(self) -> bool:
        return bool(self._generators)

    def reseed(self, seed: int) -> None:
        for number, generator in enumerate(self._generators):
            own_seed = seeds.derive(seed, number)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
            else:
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(own_seed)

    def reseed_all(self, seed: int) -> None:
        """Seed the global generators too."""
        seeds.reseed(seed)
        self.reseed(seed)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leave them as they were found, since the script may draw from them too."""
        states = list(map(_state_of, self._generators))
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _set_state(generator, state)

    def dumps(self) -> str:
        """Return their states as JSON, or nothing if there are none."""
        states = [[type(each).__name__, _state_of(each)] for each in self._generators]
        return json.dumps(states, default=lambda array: array.tolist()) if states else ""

    def loads(self, text: str) -> None:
        """Restore what `dumps` returned, unless the script now makes other generators."""
        saved = json.loads(text or "[]")
        if [kind for kind, _ in saved] == [type(each).__name__ for each in self._generators]:
            for generator, (_, state) in zip(self._generators, saved, strict=True):
                _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
    else:
        generator.set_state(state)


def reaches(owner: Any, objects: Iterable[object]) -> bool:
    return not {*map(id, objects)}.isdisjoint(map(id, reached_from(owner)))


def reached_from(owner: Any) -> list[Any]:
    """Return `owner`, and what it holds or its code refers to, the nearest first."""
    # A data set may hold the global generators, as scikit-learn's do. Those are seeded anyway.
    global_ones = (torch.default_generator, np.random.mtrand._rand, *_held_by(random.seed))
    seen = {id(each) for each in (owner, *global_ones)}
    reached = [owner]
    for value in reached:
        for held in _held_by(value) if len(reached) < _MOST_OBJECTS else ():
            if id(held) not in seen and not isinstance(held, str | bytes | int | float | type | types.ModuleType):
                seen.add(id(held))
                reached.append(held)
    return reached


def _held_by(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        return [] if len(value) > _LONGEST_CONTAINER else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        enclosed = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        with_state = [each for each in named if isinstance(each, (*_KINDS, Iterator))]
        return [*enclosed, *(value.__defaults__ or ()), *with_state]
    if isinstance(value, (*_KINDS, torch.Tensor, np.ndarray, logging.Logger)):
        return []
    methods = [getattr(type(value), name, None) for name in _METHODS_THAT_DRAW]
    attributes = getattr(value, "__dict__", {})
    return [*attributes.values(), *(each for each in methods if isinstance(each, types.FunctionType))]
