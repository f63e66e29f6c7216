"""State as JSON and tensors, so that loading it never runs code."""

import base64
import functools
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.tensors import cuts_of, is_sharded, loaded, local, whole

_LARGE_BYTES = 64 * 1024
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_CONSTANTS: dict[str, Any] = {
    str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype | torch.layout)
}


@dataclass
class Flattened:
    """What is stored of a tensor subclass that wraps other tensors, as quantized weights do.

    The inner tensors are copied back into a wrapper that the user's own code has built, so no file names a class.
    """

    kind: str
    """Its class, and the settings that give the inner tensors their meaning."""
    shape: list[int]
    inner: dict[str, Any]


def is_large(tensor: Tensor) -> bool:
    """Say whether a checkpoint gives this tensor a file of its own."""
    return tensor.nbytes >= _LARGE_BYTES


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not is_sharded(value)


def flatten(wrapper: Any) -> Flattened:
    """Return the parts of a wrapper, without copying them."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: part for name in names if isinstance(part := getattr(wrapper, name), Tensor)}
    return Flattened(f"{type(wrapper).__name__}({_settings(context)})", list(wrapper.shape), inner)


def is_plain(value: Any) -> bool:
    """Say whether safetensors can hold this as it is."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_quantized:
        return False
    return _fits(value.dtype) and _has_memory(value)


@functools.cache
def _fits(dtype: torch.dtype) -> bool:
    try:
        safetensors.torch.save({"": torch.zeros(16, dtype=torch.uint8, device="cpu").view(dtype)})
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False
    return True


def _has_memory(tensor: Tensor) -> bool:
    tensor = local(tensor)
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper(tensor) or (dispatches and tensor.data_ptr() == 0))


def snapshot(tensor: Tensor) -> Tensor:
    """Return a contiguous copy on the CPU that shares memory with nothing. Shards are left for `bundles` to copy."""
    if is_sharded(tensor) and cuts_of(tensor) is not None:
        return tensor.detach()
    copy = whole(tensor).detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.as_subclass(Tensor)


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
    if isinstance(value, torch.dtype | torch.layout):
        return {"torch": str(value)}
    if is_wrapper(value):
        value = flatten(value)
    if isinstance(value, Flattened):
        return {"flattened": [value.kind, value.shape, encode(value.inner, tensors, place)]}
    if isinstance(value, Tensor):
        if not _has_memory(value):
            raise UserError(
                f"{place} is a {type(value).__name__}, which does not say what tensors it holds; "
                "give its class the method __tensor_flatten__"
            )
        if value.is_sparse:
            # Coalescing would change the order of later sums, and with it the last bits.
            return {"sparse": each([*torch_private.uncoalesced_parts(value), list(value.shape)])}
        if value.layout is not torch.strided:
            return {"compressed": each([*_compressed_indices(value), value.values(), list(value.shape), value.layout])}
        if value.is_quantized:
            return {"quantized": each([value.int_repr(), *_quantization(value)])}
        if value.is_complex():
            return {"complex": store(snapshot(torch.view_as_real(value)))}
        if not _fits(value.dtype):
            raw = value.detach().reshape(-1).view(torch.uint8)
            return {"raw": [store(snapshot(raw)), str(value.dtype), list(value.shape)]}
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


def _compressed_indices(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def _quantization(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    return tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()


def decode(data: Any, tensors: Mapping[str, Tensor], *, copies: bool = True) -> Any:
    """Unless it `copies` them, plain tensors stay in their files, and may be `unread`."""
    if isinstance(data, list):
        return [decode(item, tensors, copies=copies) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    match kind:
        case "tensor":
            return loaded(tensors[content]).clone() if copies else tensors[content]
        case "complex":
            return torch.view_as_complex(tensors[content].clone())
        case "sparse":
            indices, values, shape = decode(content, tensors)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "compressed":
            *parts, layout = decode(content, tensors)
            return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
        case "quantized":
            return torch_private.quantized_from(*decode(content, tensors))
        case "raw":
            name, dtype, shape = content
            return tensors[name].clone().view(_CONSTANTS[dtype]).reshape(shape)
        case "flattened":
            return Flattened(*decode(content, tensors))
        case "torch":
            return _CONSTANTS[content]
        case "numpy":
            name, dtype, shape = content
            array = np.frombuffer(tensors[name].numpy().tobytes(), dtype=dtype).copy()
            return array[0] if shape is None else array.reshape(shape)
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "dict":
            return dict(decode(content, tensors, copies=copies))
        case "deque":
            return deque(*decode(content, tensors))
    return _COLLECTIONS[kind](decode(content, tensors, copies=copies))


def _settings(context: Any) -> str:
    if isinstance(context, Mapping):
        return ", ".join(sorted(f"{key}={_settings(value)}" for key, value in context.items() if value is not None))
    if isinstance(context, list | tuple):
        return f"[{', '.join(map(_settings, context))}]"
    if isinstance(context, Enum):
        return context.name
    if isinstance(context, bool | int | float | str | torch.dtype):
        return str(context)
    # The text of any other object may hold its address or its device, which differ between runs.
    return "" if context is None else type(context).__name__
