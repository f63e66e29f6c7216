"""Handing a run's weights back to `transformers` and `peft`."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

import samplewise as sw


def save_pretrained(trainer: sw.Trainer, folder: str | os.PathLike[str], *companions: Any, model: Any = None) -> None:
    """Write the validated weights, for `from_pretrained` or, if they are an adapter's, `PeftModel.from_pretrained`.

    They are those of the best checkpoint, averaged if the trainer averages; without a run folder, the last ones.
    `companions`, such as a tokenizer, are saved beside them. `model` picks a part of the trainer's model.
    All workers call this, and one writes. The trainer can go on afterwards as if nothing had happened.
    """
    model = trainer.model if model is None else model
    if not hasattr(model, "save_pretrained") or not any(model is each for each in trainer.model.modules()):
        raise sw.UserError(
            f"a {type(model).__name__} cannot be saved from this trainer; "
            "pass as model= the part of the trainer's model that comes from transformers or peft"
        )
    if Path(folder).is_file():
        raise sw.UserError(f"{folder} is a file; give the name of a folder")
    if trainer.folder is not None and Path(folder).resolve() == trainer.folder.path.resolve():
        raise sw.UserError(f"{folder} is the run folder, whose weights would be replaced; give a folder inside it")

    def write() -> None:
        model.save_pretrained(os.fspath(folder), **options)
        for each in companions:
            each.save_pretrained(os.fspath(folder))

    with trainer.evaluating(), _best_weights(trainer):
        options = _gathered(model, keeps=trainer.workers.is_leader)
        trainer.workers.from_leader(write)


def _gathered(model: Any, *, keeps: bool) -> dict[str, Any]:
    """Return the argument that gives `save_pretrained` a sharded model's whole weights. Tied ones stay one tensor."""
    state, wholes = model.state_dict(keep_vars=True), {}
    for value in state.values():
        if hasattr(value, "full_tensor") and id(value) not in wholes:
            whole = value.detach().full_tensor()
            wholes[id(value)] = whole.cpu() if keeps else None
    return {"state_dict": {name: wholes.get(id(value), value) for name, value in state.items()}} if wholes else {}


@contextmanager
def _best_weights(trainer: sw.Trainer) -> Iterator[None]:
    if trainer.folder is None:
        yield
        return
    present = {
        name: value.to("cpu", copy=True) if type(value) is Tensor else copy.deepcopy(value)
        for name, value in trainer.model.state_dict().items()
    }
    try:
        sw.load_weights(trainer.model, trainer.folder.path)
        yield
    finally:
        trainer.model.load_state_dict(present, strict=False)  # a quantized layer takes no scales back
