"""A picture of the values that a user's objects hold, to tell which of them a checkpoint has lost."""

import inspect
import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH, _ITEMS, _ELEMENTS = 4, 64, 1 << 16
_TORCH_OWNS = frozenset(vars(nn.Module()))


def checksum(values: Tensor | np.ndarray) -> int:
    """Sum up an array by its first elements."""
    first = values.flat[:_ELEMENTS] if isinstance(values, np.ndarray) else values.detach().to_dense().flatten()
    if isinstance(first, Tensor):
        first = first[:_ELEMENTS].clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return 0 if first.dtype.hasobject else zlib.crc32(first.tobytes())


def attributes_of(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Return a comparable value for each path, such as "model.encoder.calls", within a few steps of the roots."""
    found: dict[str, Any] = {}
    visited: dict[int, Any] = {}
    queue = deque((name, root, 0) for name, root in roots.items())
    while queue:
        path, value, depth = queue.popleft()
        if value is None or isinstance(value, int | float | str | np.number):
            found[path] = repr(value)
        elif id(value) not in visited:
            visited[id(value)] = value  # held, so that no other object gets its id
            if (summary := _summary(value)) is not None:
                found[path] = summary
            if depth < _DEPTH:
                queue.extend(
                    (name, part, depth + (not isinstance(part, nn.Module))) for name, part in _parts(path, value)
                )
    return found


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return checksum(value)
    if isinstance(value, torch.Generator):
        return checksum(value.get_state())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if type(value) is random.Random:
        return hash(value.getstate()[1])
    return len(value) if isinstance(value, list | dict | set | deque) else None


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        own = [(name, part) for name, part in vars(value).items() if name not in _TORCH_OWNS]
        for name, part in (*own, *value.named_buffers(recurse=False), *value.named_children()):
            yield f"{path}.{name}", part
    elif isinstance(value, partial):
        yield path, value.func
        yield from ((f"{path}({key})", part) for key, part in (*enumerate(value.args), *value.keywords.items()))
    elif inspect.ismethod(value):
        yield path, value.__self__
    elif inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        yield from {**variables.globals, **variables.nonlocals}.items()
    elif isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{path}[{key!r}]", part) for key, part in items) if len(value) <= _ITEMS else ()
    elif not isinstance(value, type | ModuleType | Tensor):
        yield from ((f"{path}.{name}", part) for name, part in getattr(value, "__dict__", {}).items())
