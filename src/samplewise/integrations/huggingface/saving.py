"""Handing a run's weights back to `transformers` and `peft`."""

import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.integrations.huggingface.piecewise import write_by_layer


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

    def write(**options: Any) -> None:
        if options or not is_sharded:
            model.save_pretrained(os.fspath(folder), **options)
        elif model.can_generate():
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        for each in companions:
            each.save_pretrained(os.fspath(folder))
        # safetensors closes its files to other users. The config shows what the umask allows.
        for config in Path(folder).rglob("*config.json"):
            for weights in config.parent.glob("*.safetensors"):
                shutil.copymode(config, weights)

    with trainer.evaluating(), _best_weights(trainer):
        state, options = model.state_dict(), {}
        is_sharded = any(hasattr(each, "full_tensor") for each in state.values())
        if is_sharded and hasattr(model, "peft_config"):
            options["state_dict"] = _of_adapters(model, state)
        elif is_sharded:
            write_by_layer(model, Path(folder) if trainer.workers.is_leader else None, lambda _, each: sw.whole(each))
        trainer.workers.from_leader(partial(write, **options))


def _of_adapters(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state with only those tensors gathered that peft saves."""
    saved = require("peft", extra="huggingface").get_peft_model_state_dict
    empty = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in state.items()}
    wanted = {id(each) for name in model.peft_config for each in saved(model, dict(empty), name).values()}
    return {name: sw.whole(state[name]).cpu() if id(each) in wanted else each for name, each in empty.items()}


@contextmanager
def _best_weights(trainer: sw.Trainer) -> Iterator[None]:
    if trainer.folder is None:
        yield
        return
    present = {
        name: value.to("cpu", copy=True) if type(value) is Tensor else copy.deepcopy(value)
        for name, value in trainer.model.state_dict().items()
        if not name.endswith(".SCB")  # the scales of a frozen 8-bit layer, which refuses to take them back
    }
    try:
        sw.load_weights(trainer.model, trainer.folder.path)
        yield
    finally:
        trainer.model.load_state_dict(present, strict=False)
