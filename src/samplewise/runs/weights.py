"""Putting a run's weights into a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from samplewise.errors import UserError
from samplewise.parallel.process import current_workers
from samplewise.runs.checkpoints import MODEL, Checkpoints


def load_weights(model: nn.Module, run: str | os.PathLike[str], *, strict: bool = True) -> list[str]:
    """Load the best weights of a run folder, which may still be training, or of a safetensors file.

    Unless `strict`, tensors that do not match stay as they are, and a line about each is returned.
    """
    weights = current_workers().from_leader(lambda: _read(Path(run)))
    # A sparse buffer, such as a graph, is data that the model is built with. Weight files do not hold it.
    own = {name: t for name, t in model.state_dict().items() if getattr(t, "layout", None) is torch.strided}
    mismatches = differences(own, weights)
    matching = {name: weights[name] for name in weights if name not in mismatches}
    if (strict and mismatches) or not matching:
        raise UserError(f"the weights in {run} do not fit this model:{listing(mismatches)}\nbuild the model as it was")
    model.load_state_dict(matching, strict=False)
    return [f"{name}: {problem}" for name, problem in mismatches.items()]


def differences(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Say how two state dicts differ in their tensors' names and shapes."""
    here, there = (
        {name: f"shape {list(value.shape)}" for name, value in state.items() if isinstance(value, Tensor)}
        for state in (own, saved)
    )
    return {
        name: f"{there.get(name, 'absent')} in the run, {here.get(name, 'absent')} here"
        for name in {**here, **there}
        if here.get(name) != there.get(name)
    }


def listing(problems: Mapping[str, str], most: int = 12) -> str:
    lines = [f"\n  {name}: {problem}" for name, problem in problems.items()]
    return "".join(lines[:most]) + (f"\n  and {len(lines) - most} more" if len(lines) > most else "")


def _read(path: Path) -> dict[str, Tensor]:
    if path.is_dir() and (checkpoint := Checkpoints(path / "checkpoints").best()) is not None:
        return checkpoint.weights
    file = path / MODEL if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} holds no weights; give the folder of a run that has saved, or a .safetensors file")
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file} is no whole safetensors file ({error}); restore it from a backup") from error
