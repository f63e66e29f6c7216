"""LoRA: which layers get an adapter, and starting from another run's."""

import json
import tomllib
import warnings
from collections.abc import Collection
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

import samplewise as sw
from samplewise.errors import require, suggest
from samplewise.integrations.huggingface import Encoder

_ROUTERS = ("gate", "router", "shared_expert_gate")
_ALIKE = 0.15


def with_adapters(run: sw.Run[Any], model: Any, encoder: Encoder) -> Any:
    peft, settings = require("peft", extra="huggingface"), run.settings
    tables = {name: layer for name, layer in model.named_modules() if _is_table(model, layer)}
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    layers, experts = _targets(model, settings.lora_targets)
    if "layers" in run.facts:
        layers, experts = [*settings.lora_targets] or run.facts["layers"], []
    if "trained_tokens" not in run.facts:
        added = encoder.tokenizer.convert_tokens_to_ids([*settings.special_tokens])
        run.remember(trained_tokens=sorted({*added, *_untrained(model, run.facts["stops"])}))
    beside: dict[str, Any] = {}
    if settings.train_embeddings:
        beside = {"modules_to_save": [*tables], "ensure_weight_tying": is_tied}
    elif tokens := run.facts["trained_tokens"]:
        beside = {"trainable_token_indices": tokens if is_tied else dict.fromkeys(tables, tokens)}
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora,
        lora_alpha=_alpha(vars(settings)),
        target_modules=layers,
        target_parameters=experts or None,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
        revision=settings.revision,
        **beside,
    )
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of ties, which the export undoes
            return peft.get_peft_model(model, adapters)
    except ValueError as error:
        raise sw.UserError(
            f"LoRA does not fit these layers ({error!s:.300}); name others with --lora-targets"
        ) from error


def omit_frozen_weights(model: nn.Module) -> None:
    """Leave the base out of the model's `state_dict`, and so out of checkpoints. Every command loads it anyway."""
    trained = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    omitted = model.state_dict().keys() - trained - dict(model.named_buffers(remove_duplicate=False)).keys()

    def omit(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        for name in omitted:
            state.pop(prefix + name, None)

    def excuse(_: nn.Module, mismatches: Any) -> None:
        mismatches.missing_keys[:] = [name for name in mismatches.missing_keys if name not in omitted]

    model.register_state_dict_post_hook(omit)
    model.register_load_state_dict_post_hook(excuse)


def load_adapters(run: sw.Run[Any], model: Any) -> None:
    """Take the adapters of `--init-from`, a run or a folder of `peft`. Its frozen weights never replace `--model`."""
    settings, origin = run.settings, run.settings.init_from
    if is_peft := (origin / "adapter_config.json").is_file():
        stored = json.loads((origin / "adapter_config.json").read_bytes())
        theirs = {"lora": stored.get("r"), "lora_alpha": stored.get("lora_alpha")}
    else:
        file = next(
            filter(lambda each: each.is_file(), (up / "config.toml" for up in (origin, *origin.parents[:2]))), None
        )
        theirs = tomllib.loads(file.read_text("utf-8-sig")) if file else vars(settings)
    if not isinstance(theirs.get("lora"), int):
        raise sw.UserError(f"{origin} has no LoRA adapters; to adapt its weights, export it, and give that as --model")
    if (theirs["lora"], _alpha(theirs)) != (settings.lora, _alpha(vars(settings))):
        raise sw.UserError(
            f"{origin} has adapters of rank {theirs['lora']} and alpha {_alpha(theirs):g}; give the same as --lora and "
            "--lora-alpha, or export it, and give that as --model"
        )
    bases = {each.get("starting_weights") for each in (run.facts, {} if is_peft else run.facts_of(origin))}
    if theirs.get("model", settings.model) != settings.model and len(bases - {None}) > 1:
        raise sw.UserError(
            f"{origin} adapts {theirs['model']}, not {settings.model}; leave out --model, or to put its adapters on "
            "this model all the same, export it, and give the export's folder 'adapter' as --init-from"
        )
    if is_peft:
        weights = load_file(origin / "adapter_model.safetensors")
        unplaced = require("peft", extra="huggingface").set_peft_model_state_dict(model, weights).unexpected_keys
    else:
        trained = nn.Module()  # holds only what is trained, under the same names
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                _place(trained, name.split("."), parameter)
        lines = sw.load_weights(trained, origin, strict=False)
        unplaced = [line for line in lines if "lora_" in line and line.partition(":")[0] not in trained.state_dict()]
    if unplaced:
        raise sw.UserError(f"{origin} adapts layers that this run does not ({unplaced[0]}); give its --lora-targets")


def _place(owner: nn.Module, path: list[str], parameter: nn.Parameter) -> None:
    for name in path[:-1]:
        if not hasattr(owner, name):
            owner.add_module(name, nn.Module())
        owner = getattr(owner, name)
    owner.register_parameter(path[-1], parameter)


def _alpha(settings: dict[str, Any]) -> float:
    alpha = settings.get("lora_alpha")
    return alpha if isinstance(alpha, int | float) else 2 * settings["lora"]


def _is_table(model: Any, layer: nn.Module) -> bool:
    return layer is model.get_input_embeddings() or layer is model.get_output_embeddings()


def _targets(model: Any, given: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the layers to adapt, and the parameters that each hold the weights of all of a layer's experts."""
    own = {*model.get_decoder().modules()}  # a tower for pictures or sound sees no text
    modules = {name: layer for name, layer in model.named_modules() if layer in own or given}
    experts = [
        f"{name}.{key}"
        for name, layer in modules.items()
        for key, each in layer.named_parameters(recurse=False)
        if each.ndim == 3 and "experts" in name
    ]
    if given:
        names = {
            name.rpartition(".")[2] for name in (*experts, *(n for n, m in modules.items() if hasattr(m, "weight")))
        }
        if unknown := [target for target in given if target.rpartition(".")[2] not in names]:
            raise sw.UserError(
                f"--lora-targets: the model has no layer {unknown[0]!r}; {suggest(unknown[0], sorted(names))}"
            )
        return [*given], [name for name in experts if name.endswith(tuple(f".{target}" for target in given))]
    # Mamba's kernels read the weights of these layers directly, and would pass an adapter by.
    bypassed = {name for name, layer in modules.items() if hasattr(layer, "A_log") and "Mixer" in type(layer).__name__}
    layers = [
        name
        for name, layer in modules.items()
        for owner, _, last in [name.rpartition(".")]
        if (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D")
        and not (_is_table(model, layer) or last in _ROUTERS or owner.endswith(_ROUTERS))
        and not (owner in bypassed and last in ("out_proj", "dt_proj"))
    ]
    return layers, experts


@torch.no_grad()
def _untrained(model: Any, stops: Collection[int]) -> list[int]:
    """Reserved tokens all end pretraining with about one output row, so no adapter could make one of them likelier."""
    table = model.get_output_embeddings().weight
    usual = table[:: len(table) // 1024 + 1].float().norm(dim=1).median()

    def has_twin(token: int) -> bool:
        distances = torch.cat([(part.float() - table[token].float()).norm(dim=1) for part in table.split(4096)])
        return int((distances <= _ALIKE * usual).sum()) > 1

    return [*filter(has_twin, stops)]
