"""Drawing continuations from a causal model."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import samplewise as sw
from samplewise import capture
from samplewise.integrations.huggingface.sampling.by_generate import by_generate
from samplewise.integrations.huggingface.sampling.by_graph import by_graph
from samplewise.integrations.huggingface.sampling.by_tree import by_tree
from samplewise.integrations.huggingface.sampling.drawing import Drawing
from samplewise.integrations.huggingface.ways import base_of, in_eval_mode, ways_of

__all__ = ["context_limit", "end_tokens", "sample"]


def sample(
    model: Any,
    prompts: Sequence[Sequence[int]],
    count: int = 1,
    *,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int | None = None,
    stop: Collection[int] | None = None,
    seeds: Sequence[Any] | None = None,
) -> list[list[list[int]]]:
    """Return `count` continuations of each prompt, as tokens. One that has ended keeps its token from `stop`.

    `stop` is by default the model's end tokens. A continuation is also cut off where the model's context ends.
    A temperature of 0 takes the likeliest token. Nothing else in the model's generation settings applies.

    A continuation's draws depend only on its number and its prompt's seed, which is anything that `sw.digest` takes,
    such as (run's seed, step, prompt's place in the data). By default the seeds come from torch's generator.
    """
    tokens = [np.asarray(prompt, np.int64) for prompt in prompts]
    limit = context_limit(base_of(model).config) or np.inf
    for number, prompt in enumerate(tokens, 1):
        if prompt.ndim != 1 or not 0 < len(prompt) < limit:
            raise sw.UserError(
                f"prompt {number} has {prompt.size:,} tokens; give each as a list of tokens, shorter than the "
                f"model's context of {limit:,}"
            )
    if count < 1 or max_new_tokens < 1 or not temperature >= 0 or (seeds is not None and len(seeds) != len(tokens)):
        raise sw.UserError("give count and max_new_tokens from 1 up, a temperature from 0 up, and one seed per prompt")
    if not tokens:
        return []
    seeds = torch.randint(1 << 62, (len(tokens),), device="cpu").tolist() if seeds is None else seeds
    rooms = np.array([min(max_new_tokens, limit - len(prompt)) for prompt in tokens], np.int64).repeat(count)
    keys = (int(sw.digest(seed, number)[:16], 16) for seed in seeds for number in range(count))
    uniforms = np.stack([np.random.RandomState(divmod(key, 1 << 32)).random(rooms.max()) for key in keys])
    drawing = Drawing(uniforms, temperature, top_k, rooms, [*(end_tokens(model) if stop is None else stop)])
    with torch.no_grad(), in_eval_mode(model), ways_of(model).lean_layers.used(model):
        if ways_of(model).takes_trees and model.device.type in ("cpu", *capture.DEVICES):
            with suppress(IndexError):  # the model's mask looks its tokens up in a table of the current pass
                decode = by_graph if model.device.type in capture.DEVICES else by_tree
                decode(model, tokens, own_drawing := replace(drawing))
                return own_drawing.in_groups(count)
        by_generate(model, tokens, drawing, limit)
    return drawing.in_groups(count)


def end_tokens(model: Any) -> list[int]:
    own = base_of(model).generation_config.eos_token_id
    return [] if own is None else [own] if isinstance(own, int) else [*own]


def context_limit(config: Any) -> int | None:
    limit: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None
