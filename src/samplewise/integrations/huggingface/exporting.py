"""A trained causal model as a folder that `transformers` alone loads, checked against the model itself."""

import json
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.integrations.huggingface.piecewise import is_unread, reading_on_demand, unread_model, write_by_layer
from samplewise.integrations.huggingface.sampling import context_limit
from samplewise.integrations.huggingface.ways import base_of, keep_four_bit_layers

_SAMPLED = 4096
_MOST_LOST = 0.01
"""The share of the weights' change that rounding to the starting model's dtype may lose."""
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TRIED_ON = "The quick brown fox, 12 times a day, jumps over the lazy dog. Why does it?"


@dataclass(frozen=True)
class StartingPoint:
    """What an export must know of the model before training."""

    name: str
    revision: str | None
    dtype: torch.dtype
    """As it was stored."""
    samples: Mapping[str, Tensor]

    @classmethod
    def of(cls, model: Any, name: str, revision: str | None, dtype: torch.dtype | None) -> "StartingPoint":
        return cls(name, revision, dtype or torch.float32, _samples(model))


def export(
    model: Any, tokenizer: Any, folder: Path, start: StartingPoint, *, stops: Collection[int], about: str
) -> None:
    """Write the model, which is used up. Adapters are merged, and also lie by themselves in `adapter`.

    Generation stops at `stops`. `about` is the model card's text. An `unread_model` is read one layer at a time.
    """
    transformers = require("transformers", extra="huggingface")
    length = context_limit(base_of(model).config)
    tokens = torch.tensor([tokenizer(_TRIED_ON).input_ids[:length] + sorted(stops)])[:, :length]
    is_adapted, is_quantized = base_of(model) is not model, bool(getattr(model, "is_quantized", False))
    if is_adapted:
        model.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
        (folder / "adapter" / "README.md").unlink(missing_ok=True)  # an empty form
        _name_base(folder / "adapter" / "adapter_config.json", start.name)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not is_unread(parameter):
            parameter.data = parameter.data.float()
    keep_four_bit_layers(model)
    expected = _logits(model.eval(), tokens)

    by_layer, adapters = any(map(is_unread, model.parameters())), _take_off_unread_layers(base_of(model))

    def values(name: str, tensor: Tensor) -> Tensor:
        layer = adapters.get(tensor)
        with torch.no_grad():
            own = sw.whole(tensor).float() if is_unread(tensor) else tensor.detach()
            return sum(map(layer.get_delta_weight, layer.active_adapters) if layer else (), own)

    def stored(name: str, tensor: Tensor) -> Tensor:
        return values(name, tensor).to(dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype)

    whole, before = _merged(model, is_quantized) if is_adapted else (model, start.samples)
    dtype = start.dtype if _lost_by(start.dtype, before, _samples(whole, values)) <= _MOST_LOST else torch.float32
    generation, whole.generation_config = whole.generation_config, transformers.GenerationConfig()
    if by_layer:
        write_by_layer(whole, folder, stored)
    else:
        for parameter in whole.parameters():  # `to` would round the buffers too, which a model keeps wide on purpose
            parameter.data = parameter.data.to(dtype)
        whole.save_pretrained(folder)
    # `save_pretrained` refuses settings that many published models have, such as a temperature without `do_sample`.
    generation.eos_token_id = sorted(stops)
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    for name in _PROCESSORS:
        if file := _file_of(start, name):
            shutil.copyfile(file, folder / name)
    base = "" if Path(start.name).is_absolute() else f"base_model: {json.dumps(start.name)}\n"
    header = f"---\n{base}library_name: transformers\npipeline_tag: text-generation\ntags:\n- samplewise\n---\n"
    (folder / "README.md").write_text(f"{header}\n{about}\n", encoding="utf-8")

    whole.to("meta")  # the check needs its memory
    if by_layer:
        loaded, _ = unread_model(str(folder), transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # 8-bit layers round their inputs too, which the export no longer does.
    _check(_logits(loaded, tokens), expected, 0.2 if is_quantized else 1e-3 if dtype is torch.float32 else 0.05)


def _take_off_unread_layers(base: Any) -> dict[Tensor, Any]:
    """Put each unread layer in the place of its LoRA wrapper. Return the wrappers, by the weights that they add to."""
    wrappers = {}
    for name, layer in [*base.named_modules()]:
        if hasattr(layer, "get_delta_weight") and any(map(is_unread, layer.base_layer.parameters())):
            wrappers[layer.get_param() if hasattr(layer, "parameter_name") else layer.get_base_layer().weight] = layer
            if ".base_layer" not in name:  # the wrappers of one layer's several parameters are nested
                base.set_submodule(name, layer.get_base_layer())
    return wrappers


def _merged(model: Any, is_quantized: bool) -> tuple[Any, dict[str, Tensor]]:
    """Return the model with its adapters merged in float32, and samples of its weights without them."""
    base = base_of(model)
    if is_quantized:
        _dequantize(base)
    inputs, outputs = (
        each.get_base_layer() if hasattr(each, "get_base_layer") else each
        for each in (base.get_input_embeddings(), base.get_output_embeddings())
    )
    is_adapted = inputs is not base.get_input_embeddings() or outputs is not base.get_output_embeddings()
    if is_adapted and outputs.weight is inputs.weight:  # merging into one would change the other
        outputs.weight = torch.nn.Parameter(outputs.weight.detach().clone())
    before = {name.replace(".base_layer", ""): values for name, values in _samples(base).items()}
    whole = model.merge_and_unload()
    if whole.get_output_embeddings().weight is not whole.get_input_embeddings().weight:
        whole.config.tie_word_embeddings = whole.config.get_text_config().tie_word_embeddings = False
    return whole, before


def _dequantize(base: Any) -> None:
    """Merging into quantized weights would round most of the change away."""
    dequantized = require("peft.utils.integrations", extra="huggingface").dequantize_module_weight
    for name, layer in [*base.named_modules()]:
        if isinstance(layer, torch.nn.Linear) and not layer.weight.is_floating_point():
            weight = dequantized(layer).float()
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight, plain.bias = torch.nn.Parameter(weight, requires_grad=False), layer.bias
            base.set_submodule(name, plain)
            if name.endswith(".base_layer"):
                adapted = base.get_submodule(name.removesuffix(".base_layer"))
                adapted.__class__ = require("peft.tuners.lora", extra="huggingface").Linear
    for owner in (base, base.config):
        for name in ("quantization_config", "hf_quantizer", "quantization_method", "is_quantized"):
            vars(owner).pop(name, None)
    base.is_loaded_in_4bit = base.is_loaded_in_8bit = False


def _samples(model: Any, values: Callable[[str, Tensor], Tensor] = lambda _, each: sw.whole(each)) -> dict[str, Tensor]:
    return {
        name: values(name, each).flatten()[:: each.numel() // _SAMPLED + 1].to(torch.float32, copy=True)
        for name, each in model.named_parameters()
    }


def _lost_by(dtype: torch.dtype, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> float:
    names = [name for name in after if name in before and before[name].shape == after[name].shape]
    old, new = (torch.cat([each[name] for name in names]) for each in (before, after))
    lost = float((new.to(dtype).float() - new).norm())
    return lost and lost / float((new - old).norm().clamp(min=1e-30))


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    with reading_on_demand(model):
        logits: Tensor = model(input_ids=tokens.to(model.device), use_cache=False).logits.float().cpu()
    return logits - logits.mean(-1, keepdim=True)


def _check(found: Tensor, expected: Tensor, tolerance: float) -> None:
    if not (error := float((found - expected).norm() / expected.norm())) <= tolerance:
        raise sw.RunError(
            f"the exported model's logits differ from the run's by {error:.1%}, so nothing was exported; "
            "load the run in Python with sw.load_weights, and save its adapter without merging"
        )


def _name_base(file: Path, name: str) -> None:
    """An export is passed on, so it names no folder above a local base."""
    name = Path(name).name if Path(name).is_absolute() else name
    config = json.loads(file.read_text(encoding="utf-8"))
    file.write_text(json.dumps(config | {"base_model_name_or_path": name}, indent=2), encoding="utf-8")


def _file_of(start: StartingPoint, name: str) -> str | None:
    try:
        file: str = require("transformers", extra="huggingface").utils.cached_file(
            start.name, name, revision=start.revision
        )
    except OSError:
        return None
    return file
