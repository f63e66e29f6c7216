"""Reading a run that may still be training. No lock is taken."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from samplewise.errors import UserError
from samplewise.parallel.process import current_workers
from samplewise.parallel.workers import Workers
from samplewise.runs import encoding, foreign
from samplewise.runs.checkpoint_files import Checkpoint, check_share
from samplewise.runs.checkpoint_index import MANIFEST, MODEL, NAME, SUMMARY
from samplewise.runs.checkpoints import Checkpoints, leaving_large_unchecked
from samplewise.runs.receipts import NEEDS_SHARED_FOLDER
from samplewise.runs.remote import download
from samplewise.runs.weights import (
    differences,
    listing,
    read_file,
    read_file_lazily,
    restore_weights,
    unpack,
    waits_for_values,
)
from samplewise.tensors import is_sharded, model_state, plain_name

_TRANSFORMERS_FILES = (f"{MODEL}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""An index lists the files of a large model."""
_STAMP_BYTES = 1 << 16


def checkpoints_in(folder: Path, keep: int = 3) -> Checkpoints:
    """Open a folder of checkpoints. In the local copy of a remote run, what is missing is downloaded."""
    url = download.url_of(folder.parent)
    return Checkpoints(folder, keep, None if url is None else partial(download.fetch, url))


def load_weights(model: nn.Module, run: str | os.PathLike[str], *, strict: bool = True) -> list[str]:
    """Load the best weights of a run folder, which may still be training, a safetensors file or a model's folder.

    A `transformers` folder also fills the base under peft's adapters. Of a sharded model, each worker reads its piece.
    Parameters on the meta device are read only when a `Trainer` is built, and hold NaN until then.
    Unless `strict`, tensors that do not match stay as they are, and a line about each is returned.
    """
    checkpoint = for_all_workers(lambda: find_weights(run), model, current_workers(), only_weights=True)
    assert checkpoint is not None
    weights, own = {plain_name(name): value for name, value in checkpoint.weights.items()}, model_state(model)
    weights, adapters = foreign.renamed(weights, model, own)
    own = {name: value for name, value in own.items() if name not in adapters}
    if all(map(encoding.is_plain, weights.values())):
        # A file of plain tensors leaves out extra state and sparse buffers; the model keeps its own.
        own = {
            name: value
            for name, value in own.items()
            if name in weights or encoding.is_plain(value) or encoding.is_wrapper(value)
        }
    mismatches = differences(own, weights)
    matching = {name: weights[name] for name in weights if name not in mismatches}
    if (strict and mismatches) or not matching:
        raise UserError(f"the weights in {run} do not fit this model:{listing(mismatches)}\nbuild the model as it was")
    restore_weights(model, matching)
    return [f"{name}: {problem}" for name, problem in mismatches.items()]


def read_checkpoint(place: str | os.PathLike[str]) -> Checkpoint:
    """Return the newest checkpoint of a run folder, or the one whose own folder `place` is."""
    path = download.local_copy(place)
    if _is_checkpoint(path):
        return checkpoints_in(path.parent).named(path.name)
    if (checkpoint := checkpoints_in(path / "checkpoints").newest()) is None:
        raise UserError(
            f"{place} holds no checkpoint; give the folder of a run that has saved, or one in its checkpoints"
        )
    return checkpoint


def read_for_fork(place: str | os.PathLike[str], spares: Callable[[], Iterable[object]]) -> Checkpoint:
    """Do `read_checkpoint`, but of a run that has diverged, return the last healthy checkpoint."""
    path = download.local_copy(place)
    checkpoints = checkpoints_in(path.parent if _is_checkpoint(path) else path / "checkpoints")
    checkpoints.spares = spares
    if _is_checkpoint(path):
        return checkpoints.named(path.name)
    summary = read_summary(path)
    if summary.get("status") != "diverged":
        newest = checkpoints.newest() or read_checkpoint(place)
        # It was killed, or is still running, after its loss has exploded or while it skips updates.
        is_suspect = summary.get("status") in ("running", "interrupted") and newest.is_suspect()
        return checkpoints.named(str(newest.healthy)) if is_suspect and newest.healthy else newest
    if (healthy := summary.get("healthy_checkpoint")) not in checkpoints.names():
        raise UserError(f"{place} has diverged, and has no healthy checkpoint to fork from; start a new run")
    return checkpoints.named(str(healthy))


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / SUMMARY).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def find_weights(place: str | os.PathLike[str]) -> Checkpoint:
    """Return what holds the best weights of a run, or those of one checkpoint or one model's safetensors files."""
    path = download.local_copy(place)
    file = path / MODEL if path.is_dir() else path
    if file.name == MODEL and not file.exists() and _is_checkpoint(file.parent):
        return read_checkpoint(file.parent)
    if (checkpoint := checkpoints_in(path / "checkpoints").best()) is not None:
        return checkpoint
    if url := download.url_of(path):
        download.fetch(url, [file := path / MODEL])
    file = next((each for each in (file, *(path / name for name in _TRANSFORMERS_FILES)) if each.is_file()), file)
    if not file.is_file():
        raise UserError(
            f"{download.url_of(path) or place} holds no weights; "
            "give the folder of a run that has saved, or a .safetensors file"
        )
    return _open_weights(file)


def for_all_workers(
    read: Callable[[], Checkpoint | None], model: nn.Module, workers: Workers, *, only_weights: bool = False
) -> Checkpoint | None:
    """Have the leader choose a checkpoint. Each worker then checks a share of its files, and maps them itself.

    If one is damaged, the leader chooses again with all the checks. If a worker does not see them, it is sent them.
    """
    workers, in_pieces = workers.processes, any(is_sharded(p) or waits_for_values(p) for p in model.parameters())
    if workers.count == 1 and not in_pieces:
        return read()

    def find(*, is_checked: bool) -> tuple[Path, str | None, dict[str, Tensor]] | None:
        with nullcontext() if is_checked else leaving_large_unchecked():
            found = read()
        return None if found is None or found.path is None else (found.path, _stamp(found.path), found.spares)

    for is_checked in (False, True):
        if (place := workers.from_leader(partial(find, is_checked=is_checked))) is None:
            return None
        path, stamp, spares = place
        sees, checkpoint = stamp is not None and _stamp(path) == stamp, None
        with suppress(OSError, LookupError, ValueError, SafetensorError) if sees else nullcontext():
            opened = sees and (
                _open_weights(path, read_file_lazily if in_pieces else read_file)
                if path.is_file()
                else Checkpoints(path.parent).reopen(path.name, spares)
            )
            if opened and (is_checked or check_share(opened, workers.rank, workers.count)):
                checkpoint = opened
        blind, has_failed = workers.max_numbers([workers.rank * (not sees), checkpoint is None])
        if not has_failed:
            return checkpoint
        if blind and in_pieces:
            raise UserError(f"worker {blind} does not see the leader's {path}; {NEEDS_SHARED_FOLDER}")
        if blind:
            break

    def read_whole() -> Checkpoint | None:
        found = read()
        return found and (replace(found, state=None, tensors={}) if only_weights else found).loaded()

    return workers.from_leader(read_whole)


def _stamp(path: Path) -> str | None:
    """Tell the leader's files from others that another machine has under the same path."""
    try:
        with (path / MANIFEST if path.is_dir() else path).open("rb") as file:
            start, size = file.read(_STAMP_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _STAMP_BYTES))
            return hashlib.sha256(start + file.read() + str(size).encode()).hexdigest()
    except OSError:
        return None


def _open_weights(file: Path, read: Callable[[Path], Any] = read_file) -> Checkpoint:
    weights: dict[str, Any] = {}
    is_index = file.name.endswith(".index.json")
    try:
        names = json.loads(file.read_bytes())["weight_map"].values() if is_index else [file.name]
        for name in sorted(set(names)):
            if file.name in _TRANSFORMERS_FILES and name.endswith(".bin"):  # `weights_only` runs no code from the file
                weights |= torch.load(
                    file.with_name(name), "cpu", weights_only=True, mmap=is_zipfile(file.with_name(name))
                )
            else:
                weights |= unpack(*read(file.with_name(name)))
    except (
        SafetensorError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        UnpicklingError,
        EOFError,
    ) as error:
        raise UserError(f"{file} is not a whole safetensors file ({error}); restore it from a backup") from error
    return Checkpoint(file.name, None, weights, None, {}, path=file)


def _is_checkpoint(path: Path) -> bool:
    if (path / "checkpoints").exists():
        return False
    return (path / MANIFEST).exists() or (path.parent.name == "checkpoints" and bool(NAME.fullmatch(path.name)))
