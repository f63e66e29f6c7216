"""Weights that another program has stored, under the names of the model that loads them."""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samplewise.errors import require
from samplewise.tensors import Box, loaded, named_modules, plain_name, unread

_WRAPPED = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")
"""What peft puts into the names of the base's tensors."""
_ADAPTER = re.compile(r"\.(lora|ia3|hada|lokr|oft|boft|vera)_")


def renamed(weights: dict[str, Any], model: nn.Module, own: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the weights under the model's `own` names, and the adapters' names if these are the base's alone."""
    weights, adapters = _with_ties(weights, model), set[str]()
    path, base = _pretrained_part(model)
    if base is None or weights.keys() >= own.keys() or (path and any(name.startswith(path) for name in weights)):
        return weights, adapters
    if not any(map(_ADAPTER.search, weights)):
        adapters = {name for name in own if _ADAPTER.search(name)}
    inner = {name: _WRAPPED.sub("", name.removeprefix(path)) for name in own.keys() - adapters}
    converted = _converted(weights, base, {each: own[name] for name, each in inner.items()})
    taken = {name: converted[each] for name, each in inner.items() if each in converted}
    left = converted.keys() - inner.values() - {name for name in converted if _is_ignored(name, base)}
    return _with_ties(taken | {name: converted[name] for name in left}, model), adapters


def _with_ties(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Other programs store a tied weight under only one of its names."""
    named = [(plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
    stored = {parameter: weights[name] for name, parameter in named if name in weights}
    return {name: stored[parameter] for name, parameter in named if parameter in stored} | weights


def _pretrained_part(model: nn.Module) -> tuple[str, Any]:
    """Return the `transformers` model that this one is or that peft has wrapped, and what its names begin with."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    modules = named_modules(model)
    for path in ("", "base_model.model") if hasattr(model, "peft_config") else ("",):
        if isinstance(modules.get(path), kind):
            return path and f"{path}.", modules[path]
    return "", None


def _is_ignored(name: str, model: Any) -> bool:
    """Older releases of `transformers` stored constants that it now computes."""
    patterns = [r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(masked_bias|attn\.bias|attention\.bias)$"]
    return any(re.search(each, name) for each in (*patterns, *(model._keys_to_ignore_on_load_unexpected or ())))


def _converted(weights: dict[str, Any], model: Any, own: dict[str, Any]) -> dict[str, Any]:
    """Apply the model's own table of renamings and merges. A merged tensor is made only when it is read."""
    loading = require("transformers.core_model_loading", extra="huggingface")
    table = require("transformers.conversion_mapping", extra="huggingface").get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    result, merges = {}, dict[str, list[tuple[str, str]]]()
    for name in sorted(weights, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if name in own and target not in own:
            result[name] = weights[name]
        elif pattern is None:
            result[target] = weights[name]
        else:
            merges.setdefault(target, []).append((name, pattern))

    def merge(target: str, take: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(
            next(each for each in converters if merges[target][0][1] in each.source_patterns)
        )
        for name, pattern in merges[target]:
            converter.add_tensor(target, name, pattern, partial(take, weights[name]))
        made = converter.convert(target, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def read(target: str, name: str, box: Box) -> Tensor:
        return merge(target, loaded)[name][box]

    for target in merges:
        for name, each in merge(target, partial(torch.empty_like, device="meta")).items():
            result[name] = unread(each.shape, each.dtype, partial(read, target, name))
    return result
