"""Loading, running and writing a `transformers` model one layer at a time, so that no process holds all of it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import samplewise as sw
from samplewise.errors import require

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def unread_model(name: str, config: Any, *, revision: str | None = None, **options: Any) -> tuple[Any, list[str]]:
    """Return a causal model whose layers a `Trainer` reads in pieces, and the names of the weights that it lacks.

    Only the embeddings and the head are in memory, as they are in every sharded update. `options` go to `from_config`.
    """
    transformers = require("transformers", extra="huggingface")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for path, module in model.named_modules():
        if any(re.search(pattern, path) for pattern in model._keep_in_fp32_modules_strict or ()):
            module.float()
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, torch.empty_like(buffer, device="cpu"))
    with torch.random.fork_rng([]):
        model.initialize_weights()  # computes the buffers that no file holds
    lines = sw.load_weights(model, _folder_of(name, revision), strict=False)
    missing = [
        key for key, each in model.named_parameters() if each.is_meta or any(x.startswith(f"{key}:") for x in lines)
    ]
    tables = [*filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))]
    read = {each: nn.Parameter(sw.whole(each)) for table in tables for each in table.parameters(recurse=False)}
    for module in model.modules():
        for key, parameter in [*module.named_parameters(recurse=False)]:
            setattr(module, key, read.get(parameter, parameter))
    with suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    model.name_or_path = model.config.name_or_path = name
    return model.eval(), missing


def _folder_of(name: str, revision: str | None) -> Path:
    """Download the weights, unless they are in a folder or in the Hub's cache."""
    cached_file = require("transformers", extra="huggingface").utils.cached_file
    for candidate in _WEIGHTS:
        if found := cached_file(name, candidate, revision=revision, _raise_exceptions_for_missing_entries=False):
            is_index = candidate.endswith(".json")
            for part in set(json.loads(Path(found).read_bytes())["weight_map"].values()) if is_index else ():
                cached_file(name, part, revision=revision)
            return Path(found).parent
    raise FileNotFoundError(f"it has no {_WEIGHTS[0]}")


def is_unread(parameter: Tensor) -> bool:
    """Such a parameter is one NaN, expanded."""
    return parameter.numel() > 1 and not any(parameter.stride())


@contextmanager
def reading_on_demand(model: nn.Module) -> Iterator[None]:
    """Inside, each layer reads its weights for its forward pass, in float32, and then lets go of them."""
    resting: dict[nn.Module, dict[Tensor, Tensor]] = {}

    def read(module: nn.Module, _: object) -> None:
        own = module.parameters(recurse=module in layers)
        resting[module] = {each: each.data for each in own if is_unread(each)}
        for parameter in resting[module]:
            parameter.data = sw.whole(parameter).float()

    def release(module: nn.Module, *_: object) -> None:
        for parameter, nothing in resting.pop(module).items():
            parameter.data = nothing

    layers = {layer for module in model.modules() if isinstance(module, nn.ModuleList) for layer in module}
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(read))
            hooks.enter_context(module.register_forward_hook(release))
        yield


def write_by_layer(model: Any, folder: Path | None, values: Callable[[str, Tensor], Tensor]) -> None:
    """Write what `save_pretrained` would, with a file for each layer. `values` gives each tensor of the model, whole.

    Of a sharded model all workers call this, and all but one give no folder.
    """
    revert = require("transformers.core_model_loading", extra="huggingface").revert_weight_conversion
    state = dict(_first_names(model.state_dict(keep_vars=True)))
    layers = [[*names] for _, names in groupby(state, lambda name: re.match(r"(.*?\.\d+\.)?", name)[0] or name)]  # type: ignore[index]
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    dtype = None
    for number, names in enumerate(layers, 1):
        whole = {name: values(name, state[name]) for name in names}
        dtype = dtype or next((each.dtype for each in whole.values() if each.is_floating_point()), None)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            stored = {name: each.cpu().contiguous() for name, each in revert(model, whole).items()}
            save_file(
                stored, folder / (file := f"model-{number:05d}-of-{len(layers):05d}.safetensors"), {"format": "pt"}
            )
            index["metadata"]["total_size"] += sum(each.nbytes for each in stored.values())
            index["weight_map"] |= dict.fromkeys(stored, file)
    if folder is not None:
        (folder / _WEIGHTS[0]).unlink(missing_ok=True)  # an older one would be loaded in place of the index
        (folder / _WEIGHTS[1]).write_text(json.dumps(index, indent=2), encoding="utf-8")
        model.config.dtype, model.config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)


def _first_names(state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """A tied weight is stored once."""
    seen = set()
    for name, tensor in state.items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor
