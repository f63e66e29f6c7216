"""One checkpoint, and the files that hold it.

Each large tensor has a file of its own that is named by its checksum, so that a run stores it once. A new one lies in
the folder of its checkpoint. When a later checkpoint finds it unchanged, the file moves up to a folder that all of
them share. So a checkpoint that shares nothing is complete by itself.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from samplewise.errors import UserError
from samplewise.runs import bundles, encoding, files, weights
from samplewise.runs.checkpoint_index import MANIFEST, MODEL, STATE, TENSORS
from samplewise.runs.migrations import shards as old_shards
from samplewise.tensors import is_sharded, loaded, map_tensors

FORMAT_VERSION = 3
_CHECKSUM = re.compile("[0-9a-f]{64}")
_STATE_TENSORS = "state.safetensors"
# A file named model.safetensors always holds the whole model. Without its large tensors it gets this name.
_SMALL_WEIGHTS = "small-weights.safetensors"
BUNDLES = "bundles"
Listing = dict[str, dict[str, str]]
"""The checksums of the large tensors, by the checkpoint's part or `BUNDLES`, and by name."""
NAMES = (MODEL, _SMALL_WEIGHTS, _STATE_TENSORS, STATE, MANIFEST)


class Saved(NamedTuple):
    """The state in a checkpoint."""

    weights: dict[str, Any]
    definition: dict[str, Any]
    common: dict[str, Any]
    workers: list[dict[str, Any]]
    logs: dict[str, int]
    """How long each log was."""


@dataclass
class Checkpoint:
    name: str
    best: str | None
    """The name of the best checkpoint up to this one."""
    weights: dict[str, Any]
    """The weights to evaluate and to use, as `weights.snapshot_weights` gives them."""
    state: Any
    """All else, as `encoding.encode` gives it; `tensors` holds what it refers to."""
    tensors: dict[str, Tensor]
    healthy: str | None = None
    """The name of the checkpoint to go back to after a divergence. It is kept as the best is."""
    path: Path | None = None
    """Where it was read."""
    version: int = FORMAT_VERSION
    layouts: bundles.Layouts = field(default_factory=dict)
    """Those of the bundles that hold its sharded tensors."""
    large: Listing = field(default_factory=dict)
    spares: dict[str, Tensor] = field(default_factory=dict)
    """What stands in for its lost files, by checksum."""

    def decoded(self) -> Saved:
        """The weights and the learned state stay in their files, since a worker may need only a piece of each."""
        state = {name: encoding.decode(part, self.tensors) for name, part in self.state.items() if name != "workers"}
        workers = [
            {name: encoding.decode(part, self.tensors, copies=name != "learned") for name, part in own["dict"]}
            for own in self.state["workers"]
        ]
        return Saved(self.weights, workers=workers, **state)

    def is_suspect(self) -> bool:
        """Say whether the updates before it did not look healthy."""
        health = encoding.decode(dict(self.state["common"]["dict"]).get("health"), self.tensors)
        return health is not None and health["candidate"] is None

    def loaded(self) -> "Checkpoint":
        """Return it with all its values in memory, so that it can be sent."""
        return replace(self, weights=map_tensors(loaded, self.weights), tensors=map_tensors(loaded, self.tensors))


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


class Stored(NamedTuple):
    """A checkpoint as it was read, without the large tensors, which it lists by checksum."""

    content: dict[str, Any]
    parts: dict[str, dict[str, Tensor]]
    metadata: dict[str, str]
    version: int

    @property
    def large(self) -> Listing:
        return dict(self.content.get("large", {}))

    @property
    def layouts(self) -> bundles.Layouts:
        return bundles.read_layouts(self.content.get(BUNDLES, {}))

    def large_names(self, *, with_bundles: bool = True) -> dict[str, str]:
        """Return, by checksum, a name of each large tensor."""
        parts = (each for part, each in self.large.items() if with_bundles or part != BUNDLES)
        return {key: name for part in parts for name, key in part.items()}

    def checkpoint(self, path: Path, opened: Mapping[str, Tensor], spares: dict[str, Tensor]) -> Checkpoint:
        """A bundle that is not among the `opened` files is mapped only while a piece is read from it."""
        large, layouts, at_hand = self.large, self.layouts, {**opened, **spares}

        def open_bundle(name: str) -> Tensor:
            key = large[BUNDLES][name]
            if (bundle := at_hand[key] if key in at_hand else load_large(path, [key], checks=False).get(key)) is None:
                raise UserError(f"{locate(path, key)} was removed while it was being read; open the run again")
            return bundle

        parts = {}
        for part, small in self.parts.items():
            stored = small | {name: at_hand[key] for name, key in large.get(part, {}).items()}
            parts[part] = (old_shards.joined(stored) if self.version < 3 else stored) | bundles.unpack(
                part, layouts, open_bundle
            )
        unpacked, content = weights.unpack(parts["weights"], self.metadata), self.content
        found = path.name, content["best"], unpacked, content["state"], parts["tensors"], content.get("healthy")
        return Checkpoint(*found, path, self.version, layouts, large, spares)


def read(path: Path, *, checks: bool = True) -> Stored:
    manifest = json.loads((path / MANIFEST).read_bytes())
    version = manifest["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path / MANIFEST} has format version {version}, and this samplewise reads up to "
            f"version {FORMAT_VERSION}; upgrade samplewise to open the run"
        )
    if version < 1:
        raise Damaged(f"{MANIFEST} has no valid format version")
    # Only these fixed names are ever opened, so a manifest cannot point outside its folder.
    weights_file = _SMALL_WEIGHTS if _SMALL_WEIGHTS in manifest["sha256"] else MODEL
    for part in (weights_file, _STATE_TENSORS, STATE):
        if checks and _checksum(path / part) != manifest["sha256"][part]:
            raise Damaged(f"{part} does not match its checksum")
    content = json.loads((path / STATE).read_bytes())
    small, metadata = weights.read_file(path / weights_file)
    parts = {"weights": small, "tensors": load_file(path / _STATE_TENSORS)}
    return Stored(content, parts, metadata, version)


def store_large(folder: Path, parts: Mapping[str, dict[str, Tensor]], earlier: Mapping[str, Path]) -> Listing:
    """Take the large tensors out of `parts`, and write them."""
    listed: Listing = {}
    large = {}
    for part, tensors in parts.items():
        for name in [name for name, tensor in tensors.items() if part == BUNDLES or encoding.is_large(tensor)]:
            key = listed.setdefault(part, {})[name] = tensor_checksum(tensors[name])
            large[key] = tensors.pop(name)
    _store(folder, large, earlier)
    return listed


def write_rest(
    folder: Path,
    checkpoint: Checkpoint,
    parts: Mapping[str, dict[str, Tensor]],
    metadata: dict[str, str],
    listed: Listing,
) -> None:
    weights_file = _SMALL_WEIGHTS if "weights" in listed or checkpoint.layouts else MODEL
    save_file(parts["weights"], folder / weights_file, metadata=metadata)
    save_file(parts["tensors"], folder / _STATE_TENSORS)
    content = {"best": checkpoint.best, "healthy": checkpoint.healthy, "large": listed, "state": checkpoint.state}
    content |= {BUNDLES: checkpoint.layouts} if checkpoint.layouts else {}
    (folder / STATE).write_text(json.dumps(content))
    checksums = {name: _checksum(folder / name) for name in (weights_file, _STATE_TENSORS, STATE)}
    manifest = {"format_version": FORMAT_VERSION, "sha256": checksums}
    (folder / MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")))
    for name in (weights_file, _STATE_TENSORS):  # safetensors makes its files private to their owner
        shutil.copymode(folder / STATE, folder / name)


def tensor_checksum(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(_bytes(tensor).numpy().data)
    return digest.hexdigest()


def _path_in(folder: Path, checksum: str) -> Path:
    """Return the place of a tensor in one checkpoint, or in the folder of all checkpoints."""
    if not _CHECKSUM.fullmatch(checksum):
        raise ValueError(f"{checksum!r:.80} is not a checksum")
    return folder / TENSORS / f"{checksum}.safetensors"


def locate(checkpoint: Path, checksum: str) -> Path:
    own = _path_in(checkpoint, checksum)
    return own if own.exists() else _path_in(checkpoint.parent, checksum)


def _store(checkpoint: Path, tensors: Mapping[str, Tensor], earlier: Mapping[str, Path]) -> None:
    """Make sure that the run has a sound file of each tensor.

    Both mappings go by checksum. `earlier` gives a checkpoint that already has the tensor.
    """
    for key, tensor in tensors.items():
        path = _path_in(checkpoint.parent if key in earlier else checkpoint, key)
        path.parent.mkdir(exist_ok=True)
        write = partial(weights.write_file, tensors={"tensor": tensor})
        if key not in earlier:
            write(path)
            continue
        # A link leads into another run, whose files stay where they are.
        if (source := _path_in(earlier[key], key)).resolve().is_relative_to(checkpoint.parent.resolve()):
            with suppress(FileNotFoundError):
                source.replace(path)
        if not _are_same(_open(path), tensor):
            files.replace(path, write)
    if tensors.keys() & earlier.keys():
        files.flush(checkpoint.parent / TENSORS)


def load_large(checkpoint: Path, checksums: Collection[str], *, checks: bool = True) -> dict[str, Tensor]:
    """Return, by checksum, those of the tensors whose files are sound. They are mapped, and read when they are used."""
    # All are opened before the slow check, since a live run may remove them meanwhile. It may also move one between
    # the two places, and only in this direction.
    opened = {
        key: _open(
            _path_in(checkpoint, key), _path_in(checkpoint.parent, key), _path_in(checkpoint.resolve().parent, key)
        )
        for key in checksums
    }
    return {
        key: tensor
        for key, tensor in opened.items()
        if tensor is not None and not (checks and tensor_checksum(tensor) != key)
    }


def check_share(checkpoint: Checkpoint, rank: int, count: int) -> bool:
    """Say whether this worker's share of the large files is sound. Its own bundles are among them."""
    assert checkpoint.path is not None
    owners = {key: bundles.writer_of(name) for name, key in checkpoint.large.get(BUNDLES, {}).items()}
    keys = dict.fromkeys(key for part in checkpoint.large.values() for key in part.values())
    own = [key for place, key in enumerate(keys) if owners.get(key, place) % count == rank]
    return all(key in checkpoint.spares or load_large(checkpoint.path, [key]) for key in own)


def find_among(candidates: Iterable[object], checksums: Collection[str]) -> dict[str, Tensor]:
    """Return copies of the candidates that have one of the checksums."""
    found = {}
    for candidate in candidates:
        if (
            isinstance(candidate, Tensor)
            and encoding.is_plain(candidate)
            and encoding.is_large(candidate)
            and not is_sharded(candidate)
        ):
            if not candidate.is_meta and (key := tensor_checksum(copy := encoding.snapshot(candidate))) in checksums:
                found[key] = copy
            if len(found) == len(checksums):
                break
    return found


def remove_all_but(checkpoints: Path, checksums: Collection[str]) -> None:
    for path in (checkpoints / TENSORS).glob("[!.]*.safetensors"):
        if path.stem not in checksums:
            path.unlink(missing_ok=True)


def _open(*places: Path) -> Tensor | None:
    for path in places:
        try:
            return load_file(path)["tensor"]
        except (OSError, KeyError, RuntimeError, SafetensorError):
            continue
    return None


def _are_same(stored: Tensor | None, tensor: Tensor) -> bool:
    if stored is None or (stored.dtype, stored.shape) != (tensor.dtype, tensor.shape):
        return False
    return torch.equal(_bytes(stored), _bytes(tensor))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
