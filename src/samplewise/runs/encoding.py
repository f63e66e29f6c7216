"""State as JSON and tensors, so that loading it never runs code."""

import base64
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samplewise.errors import UserError

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def is_plain(value: Any) -> bool:
    """Say whether safetensors can hold this as it is."""
    return isinstance(value, Tensor) and value.layout is torch.strided and value.dtype is not torch.complex128


def snapshot(tensor: Tensor) -> Tensor:
    """Return a contiguous copy on the CPU that shares memory with nothing."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def encode(value: Any, tensors: dict[str, Tensor], place: str = "state") -> Any:
    """Return `value` as JSON data, and put a copy of each of its tensors and arrays into `tensors`.

    Every JSON object in the result has a single key, which names the type of what it holds.
    """

    def store(tensor: Tensor) -> str:
        name = place if place not in tensors else f"{place}#{len(tensors)}"
        tensors[name] = tensor
        return name

    def each(items: Any) -> list[Any]:
        return [encode(item, tensors, f"{place}.{index}") for index, item in enumerate(items)]

    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "OV":
            raise UserError(f"{place} is an array of objects or records, which cannot be saved; use plain arrays")
        raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
        return {"numpy": [store(raw), value.dtype.str, value.shape if isinstance(value, np.ndarray) else None]}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Tensor):
        if value.is_sparse:
            # Coalescing would change the order of later sums, and with it the last bits.
            return {"sparse": each([value._indices(), value._values(), list(value.shape)])}
        if value.layout is torch.sparse_csr:
            return {"csr": encode(value.to_sparse_coo(), tensors, place)}
        if value.is_complex():
            return {"complex": store(snapshot(torch.view_as_real(value)))}
        return {"tensor": store(snapshot(value))}
    if isinstance(value, Mapping):
        return {
            "dict": [
                [encode(key, tensors, place), encode(item, tensors, f"{place}.{key}")] for key, item in value.items()
            ]
        }
    if isinstance(value, list):
        return each(value)
    if isinstance(value, deque):
        return {"deque": [each(value), value.maxlen]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: each(value)}
    raise UserError(
        f"{place} is a {type(value).__name__}, which a checkpoint cannot hold without running code; "
        "let state_dict return tensors, arrays, numbers, strings, and lists or dicts of them"
    )


def decode(data: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(data, list):
        return [decode(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    match kind:
        case "tensor":
            return tensors[content].clone()
        case "complex":
            return torch.view_as_complex(tensors[content].clone())
        case "sparse":
            indices, values, shape = decode(content, tensors)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "csr":
            return decode(content, tensors).to_sparse_csr()
        case "numpy":
            name, dtype, shape = content
            array = np.frombuffer(tensors[name].numpy().tobytes(), dtype=dtype).copy()
            return array[0] if shape is None else array.reshape(shape)
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "dict":
            return dict(decode(content, tensors))
        case "deque":
            return deque(*decode(content, tensors))
    return _COLLECTIONS[kind](decode(content, tensors))
