"""Reading a run that may still be training. No lock is taken."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from samplewise.errors import UserError
from samplewise.parallel.process import current_workers
from samplewise.parallel.workers import Workers
from samplewise.runs import encoding
from samplewise.runs.checkpoint_files import Checkpoint
from samplewise.runs.checkpoint_index import MANIFEST, MODEL, NAME, SUMMARY
from samplewise.runs.checkpoints import Checkpoints
from samplewise.runs.remote import download
from samplewise.runs.shards import NEEDS_SHARED_FOLDER
from samplewise.runs.weights import differences, listing, read_file, restore_weights, unpack
from samplewise.tensors import is_sharded, model_state, plain_name, take_own

_INDEX = f"{MODEL}.index.json"
"""Lists the files of a large `transformers` model."""


def checkpoints_in(folder: Path, keep: int = 3) -> Checkpoints:
    """Open a folder of checkpoints. In the local copy of a remote run, what is missing is downloaded."""
    url = download.url_of(folder.parent)
    return Checkpoints(folder, keep, None if url is None else partial(download.fetch, url))


def load_weights(model: nn.Module, run: str | os.PathLike[str], *, strict: bool = True) -> list[str]:
    """Load the best weights of a run folder, which may still be training, or of a safetensors file.

    Unless `strict`, tensors that do not match stay as they are, and a line about each is returned.
    """
    checkpoint = for_all_workers(lambda: find_weights(run), model, current_workers(), only_weights=True)
    assert checkpoint is not None
    weights, own = {plain_name(name): value for name, value in checkpoint.weights.items()}, model_state(model)
    weights = _with_ties(weights, model)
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
    if not file.is_file() and not (file := path / _INDEX).is_file():
        raise UserError(
            f"{download.url_of(path) or place} holds no weights; "
            "give the folder of a run that has saved, or a .safetensors file"
        )
    return _open_weights(file)


def for_all_workers(
    read: Callable[[], Checkpoint | None], model: nn.Module, workers: Workers, *, only_weights: bool = False
) -> Checkpoint | None:
    """Have the leader find and check a checkpoint. Of a sharded model's, each worker then reads its own rows."""
    mesh = next((each.device_mesh for each in model.parameters() if is_sharded(each)), None)  # type: ignore[attr-defined]

    def trimmed(checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, state=None, tensors={}) if only_weights else checkpoint

    def find() -> Checkpoint | Path | None:
        if (checkpoint := read()) is None:
            return None
        return checkpoint.path if mesh is not None and checkpoint.path else trimmed(checkpoint)

    found = workers.from_leader(find)
    if isinstance(found, Path):
        if not found.exists():
            raise UserError(f"worker {workers.rank} does not see {found}; {NEEDS_SHARED_FOLDER}")
        found = trimmed(_open_weights(found) if found.is_file() else Checkpoints(found.parent).reopen(found.name))
    return found and found.joined(_concatenate if mesh is None else partial(take_own, mesh=mesh))


def _with_ties(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Other programs store a tied weight under only one of its names."""
    named = [(plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
    stored = {parameter: weights[name] for name, parameter in named if name in weights}
    return {name: stored[parameter] for name, parameter in named if parameter in stored} | weights


def _concatenate(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([*pieces])


def _open_weights(file: Path) -> Checkpoint:
    weights: dict[str, Any] = {}
    try:
        names = json.loads(file.read_bytes())["weight_map"].values() if file.name == _INDEX else [file.name]
        for name in sorted(set(names)):
            weights |= unpack(*read_file(file.with_name(name)))
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{file} is not a whole safetensors file ({error}); restore it from a backup") from error
    return Checkpoint(file.name, None, weights, None, {}, path=file)


def _is_checkpoint(path: Path) -> bool:
    if (path / "checkpoints").exists():
        return False
    return (path / MANIFEST).exists() or (path.parent.name == "checkpoints" and bool(NAME.fullmatch(path.name)))
