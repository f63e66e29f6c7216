"""A model's `state_dict`: taking a copy, storing it as one safetensors file, and putting it back.

Ordinary tensors lie in the file under their own names, so that any program loads them. The other entries, such as
extra state and sparse or quantized tensors, are described in its metadata, as `encoding.encode` gives them.
"""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor, nn

from samplewise.errors import UserError
from samplewise.parallel.pending import is_pending, postpone
from samplewise.parallel.sharded.first_weights import replace_values
from samplewise.runs import encoding
from samplewise.runs.encoding import Flattened
from samplewise.tensors import Box, is_sharded, is_unread, loaded, model_state, placed_like, plain_name, unread, whole

_ENCODED = "samplewise.encoded"


def snapshot_weights(model: nn.Module) -> dict[str, Any]:
    """Return a copy of `model_state` on the CPU. Tied weights are copied apart, as a safetensors file needs them."""
    return {name: _snapshot(value, name) for name, value in model_state(model).items()}


def restore_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load what `snapshot_weights` gave, or a part of it. Ask `differences` first whether it fits."""
    own = model.state_dict(keep_vars=True)
    own_names = {plain_name(name): name for name in own}
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    # The copy keeps the version numbers, without which quantization observers take the state for an older layout.
    state = copy.copy(own)
    state.clear()
    for name, value in _plainly_named(weights).items():
        name = own_names.get(name, name)
        if isinstance(value, Tensor) and waits_for_values(own.get(name)):
            postpone(own[name], value)
            continue
        if isinstance(value, Tensor) and isinstance(own.get(name), Tensor) and own[name].is_meta:
            replace_values(own[name], loaded(value).to(own[name].dtype, copy=True))
            continue
        if id(own.get(name)) not in live and _is_unchanged_note(model, name, own.get(name), value):
            continue
        if not isinstance(value, Flattened):
            state[name] = placed_like(own.get(name), value) if isinstance(value, Tensor) else value
            continue
        _fill(own[name], value)
        if id(own[name]) not in live:  # the module made it for its state_dict, and has to take it apart again
            state[name] = own[name]
    model.load_state_dict(state, strict=False)


def _is_unchanged_note(model: nn.Module, name: str, own: object, saved: object) -> bool:
    """bitsandbytes lists scales that are no attribute of the layer, and may refuse to take them back."""
    with suppress(AttributeError):
        path, _, attribute = name.rpartition(".")
        getattr(model.get_submodule(path), attribute)
        return False
    if (
        type(own) is not Tensor
        or type(saved) is not Tensor
        or not (encoding.is_plain(own) and encoding.is_plain(saved))
    ):
        return False
    return own.dtype == saved.dtype and torch.equal(own.cpu(), saved.cpu())


def waits_for_values(tensor: object) -> bool:
    """A parameter on the meta device is read only when a trainer has placed it."""
    return is_pending(tensor) or (type(tensor) is nn.Parameter and tensor.is_meta and tensor.is_floating_point())


def differences(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Say how two state dicts differ in their names, and in their tensors' shapes."""
    here, there = (
        {name: _describe(value, name) for name, value in _plainly_named(state).items()} for state in (own, saved)
    )
    return {
        name: f"{there.get(name, 'absent')} in the run, {here.get(name, 'absent')} here"
        for name in {**here, **there}
        if here.get(name) != there.get(name) and not _takes_values(own.get(name), saved.get(name))
    }


def listing(problems: Mapping[str, str], most: int = 12) -> str:
    lines = [f"\n  {name}: {problem}" for name, problem in problems.items()]
    return "".join(lines[:most]) + (f"\n  and {len(lines) - most} more" if len(lines) > most else "")


def pack(weights: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of the file that holds `weights`."""
    plain = {name: value for name, value in weights.items() if encoding.is_plain(value)}
    owners = {tensor.data_ptr(): name for name, tensor in plain.items()}
    # Equal tensors come back from a checkpoint as one, which safetensors refuses.
    plain = {name: tensor if owners[tensor.data_ptr()] == name else tensor.clone() for name, tensor in plain.items()}
    tensors, metadata = dict(plain), {"format": "pt"}
    entries = {name: encoding.encode(value, tensors, name) for name, value in weights.items() if name not in plain}
    if entries:
        metadata[_ENCODED] = json.dumps({"entries": entries, "parts": [name for name in tensors if name not in plain]})
    return tensors, metadata


def unpack(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Any]:
    if _ENCODED not in metadata:
        return dict(tensors)
    encoded = json.loads(metadata[_ENCODED])
    parts = set(encoded["parts"])
    plain = {name: tensor for name, tensor in tensors.items() if name not in parts}
    return plain | {name: encoding.decode(entry, tensors) for name, entry in encoded["entries"].items()}


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata=metadata)
    path.chmod(mode)  # safetensors makes its files private to their owner


def write_one_by_one(path: Path | None, weights: Mapping[str, Any]) -> None:
    """Write weights that may be sharded or `unread`, with only one whole at a time. safetensors would need them all.

    For sharded ones, all workers call this, and all but one give no path.
    """
    large = {name: each for name, each in weights.items() if is_sharded(each) or is_unread(each)}
    tensors, metadata = pack({name: each for name, each in weights.items() if name not in large})
    tensors |= large
    header: dict[str, Any] = {"__metadata__": metadata}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # so that all are aligned
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.itemsize
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": [*tensor.shape], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path or os.devnull).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            values = whole(tensors[name]).detach().cpu().reshape(-1)
            file.write(values.view(torch.uint8).numpy().data if values.numel() else b"")


def _type_name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"])


def read_file_lazily(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Do `read_file`, with the file mapped only while a tensor is read. Mapped pages count as resident memory."""
    tensors, metadata = read_file(path)
    written = path.stat().st_mtime_ns

    def read(name: str, box: Box) -> Tensor:
        if path.stat().st_mtime_ns != written:
            raise UserError(f"{path} was replaced while it was being read; load it again")
        with safe_open(path, framework="pt") as file:
            values: Tensor = file.get_tensor(name)[box]
        return values

    return {name: unread(each.shape, each.dtype, partial(read, name)) for name, each in tensors.items()}, metadata


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


@torch.no_grad()
def _fill(wrapper: Tensor, saved: Flattened) -> None:
    """Copy the inner tensors in place. Not every subclass implements `copy_`."""
    for name, part in saved.inner.items():
        if isinstance(part, Flattened):
            _fill(getattr(wrapper, name), part)
        else:
            getattr(wrapper, name).copy_(part)


def _plainly_named(state: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in state.items()}


def _snapshot(value: Any, name: str) -> Any:
    if encoding.is_plain(value):
        return encoding.snapshot(value)
    tensors: dict[str, Tensor] = {}
    return encoding.decode(encoding.encode(value, tensors, name), tensors)


def _describe(value: Any, name: str = "") -> str:
    if encoding.is_wrapper(value):
        value = encoding.flatten(value)
    if isinstance(value, Flattened):
        inner = ", ".join(f"{key} of {_describe(part)}" for key, part in value.inner.items())
        return f"shape {value.shape} as {value.kind} with {inner}"
    # A module takes its extra state in any shape.
    is_sized = isinstance(value, Tensor) and name.rpartition(".")[2] != "_extra_state"
    return f"shape {list(value.shape)}" if is_sized else "extra state"


def _takes_values(own: Any, saved: Any) -> bool:
    """An ordinary tensor is loaded into a wrapper by the wrapper's own `copy_`."""
    return encoding.is_wrapper(own) and encoding.is_plain(saved) and own.shape == saved.shape
