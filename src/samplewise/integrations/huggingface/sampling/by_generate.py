"""Decoding through `generate`, for a model whose attention we cannot replace."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samplewise.integrations.huggingface.sampling.drawing import Drawing
from samplewise.integrations.huggingface.ways import base_of, ways_of


def by_generate(model: Any, prompts: list[np.ndarray], drawing: Drawing, context: float) -> None:
    """The library runs the model and keeps its cache. Its choice is forced, so the draws stay the same."""
    longest, count = max(map(len, prompts)), len(drawing.rooms) // len(prompts)
    if len(prompts) > 1 and (not ways_of(model).takes_trees or longest + drawing.rooms.max() > context):
        # Padding in front would reach a recurrent layer's state, or use up the context.
        for number, prompt in enumerate(prompts):
            own = slice(number * count, (number + 1) * count)
            part = Drawing(drawing.uniforms[own], drawing.temperature, drawing.top_k, drawing.rooms[own], drawing.stop)
            by_generate(model, [prompt], part, context)
            drawing.answers[own] = part.answers
        return
    rows = np.arange(len(drawing.rooms))

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        nonlocal rows
        tokens, goes_on = drawing.draw(logits[rows], rows, so_far.shape[1] - longest)
        forced = torch.zeros_like(logits)
        forced[rows, tokens], rows = 1, rows[goes_on]
        return forced

    def padded(values: list[Tensor]) -> Tensor:
        return pad_sequence(values, True, padding_side="left").repeat_interleave(count, 0).to(model.device)

    base = base_of(model)
    usual, base.generation_config = base.generation_config, type(base.generation_config)(pad_token_id=0)
    try:
        model.generate(
            input_ids=padded([*map(torch.tensor, prompts)]),
            attention_mask=padded([torch.ones(len(prompt), dtype=torch.long) for prompt in prompts]),
            max_new_tokens=int(drawing.rooms.max()),
            logits_processor=[choose],
            stopping_criteria=[
                lambda so_far, *_, **__: so_far.new_full((len(so_far),), not len(rows), dtype=torch.bool)
            ],
            use_cache=True,
        )
    finally:
        base.generation_config = usual
