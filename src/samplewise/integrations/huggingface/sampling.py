"""Drawing continuations from a causal model."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import samplewise as sw
from samplewise.integrations.huggingface.attention import Layout, Mask, Scoring, TreeLayout, as_bias
from samplewise.integrations.huggingface.heads import wide
from samplewise.integrations.huggingface.trees import Tree
from samplewise.integrations.huggingface.ways import base_of, in_eval_mode, ways_of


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
    drawing = _Drawing(uniforms, temperature, top_k, rooms, [*(end_tokens(model) if stop is None else stop)])
    with torch.no_grad(), in_eval_mode(model), ways_of(model).lean_layers.used(model):
        if ways_of(model).takes_trees and model.device.type == "cpu":
            with suppress(IndexError):  # the model's mask looks its tokens up in a table of the current pass
                _by_tree(model, tokens, tree_drawing := replace(drawing))
                return tree_drawing.in_groups(count)
        _by_generate(model, tokens, drawing)
    return drawing.in_groups(count)


def end_tokens(model: Any) -> list[int]:
    own = base_of(model).generation_config.eos_token_id
    return [] if own is None else [own] if isinstance(own, int) else [*own]


def context_limit(config: Any) -> int | None:
    limit: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


@dataclass
class _Drawing:
    """The answers so far. Each token is the one at which the cumulative probability passes a fixed uniform number."""

    uniforms: np.ndarray
    temperature: float
    top_k: int | None
    rooms: np.ndarray
    stop: list[int]

    def __post_init__(self) -> None:
        self.answers: list[list[int]] = [[] for _ in self.rooms]

    def in_groups(self, count: int) -> list[list[list[int]]]:
        return [self.answers[start : start + count] for start in range(0, len(self.answers), count)]

    def draw(self, logits: Tensor, rows: np.ndarray, step: int) -> tuple[Tensor, np.ndarray]:
        """Extend these answers. Return their tokens, and which of them go on."""
        if not self.temperature:
            tokens = logits.argmax(-1)
        else:
            if self.top_k and self.top_k < logits.shape[1]:
                logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
            cumulative = (wide(logits) / self.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
            marks = torch.tensor(self.uniforms[rows, step, None], device=logits.device) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, marks, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
        drawn = tokens.tolist()
        for row, token in zip(rows, drawn, strict=True):
            self.answers[row].append(token)
        return tokens, ~np.isin(drawn, self.stop) & (self.rooms[rows] > step + 1)


class _Cache(NamedTuple):
    """One layer's keys or values."""

    prompts: Tensor
    """[prompts, heads, longest prompt, width]"""
    answers: Tensor
    """[unfinished answers, heads, room, width]"""


class _Prompts(TreeLayout):
    """Keeps what each layer has attended to."""

    def __init__(self, tree: Tree, answers: int, room: int) -> None:
        super().__init__(tree)
        self.caches: list[list[_Cache]] = []
        self._nodes, self._answers, self._room = pad_sequence([*map(torch.tensor, tree.paths)], True), answers, room

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        # In 16 bits, each step's new shapes would have their own kernels generated.
        self.caches.append([self._cache(wide(each[0])) for each in (key, value)])
        return super().attend(query, key, value, mask, scoring)

    def _cache(self, nodes: Tensor) -> _Cache:
        room = nodes.new_empty(self._answers, len(nodes), self._room, nodes.shape[-1])
        return _Cache(nodes[:, self._nodes].transpose(0, 1).contiguous(), room)


class _Step(Layout):
    """One more token of each unfinished answer. A prompt's keys are read once for all of its answers."""

    def __init__(self, caches: list[list[_Cache]], lengths: Tensor, count: int, rows: Tensor, step: int) -> None:
        super().__init__()
        self._caches, self._slots, self._rows, self._step = iter(caches), len(lengths) * count, rows, step
        self._lengths = lengths[rows // count, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        keys, values = next(self._caches)
        step, (rows, heads), longest = self._step, keys.answers.shape[:2], keys.prompts.shape[2]
        keys.answers[:, :, step], values.answers[:, :, step] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        queries = (wide(query[0]).transpose(0, 1) * scoring.scale).reshape(rows, heads, -1, query.shape[-1])
        products = [self._times(queries, keys.prompts.mT), queries @ keys.answers[:, :, : step + 1].mT]
        if not mask.kept:
            places, own = torch.arange(longest).expand(rows, -1), self._lengths + torch.arange(step + 1)
            sees = mask.sees(self._lengths + step, torch.cat([places, own], 1))
            sees[:, :longest] &= places < self._lengths
            mask.kept[None] = as_bias(sees, queries)[:, None, None, None]
        weights = scoring.weights(torch.cat(products, -1)[..., None, :], mask.kept[None])[..., 0, :]
        output = weights[..., longest:] @ values.answers[:, :, : step + 1]
        output += self._times(weights[..., :longest], values.prompts)
        return output.to(query.dtype).view(1, rows, -1, output.shape[-1])

    def _times(self, own: Tensor, shared: Tensor) -> Tensor:
        """Multiply each answer's rows, [answers, heads, group, m], by its prompt's matrix, [prompts, heads, m, n]."""
        is_full = len(own) == self._slots
        slots = own if is_full else own.new_zeros(self._slots, *own.shape[1:]).index_copy_(0, self._rows, own)
        stacked = slots.unflatten(0, (len(shared), -1)).transpose(1, 2).flatten(2, 3)
        products: Tensor = (stacked @ shared).unflatten(2, (-1, own.shape[2])).transpose(1, 2).flatten(0, 1)
        return products if is_full else products[self._rows]


def _by_tree(model: Any, prompts: list[np.ndarray], drawing: _Drawing) -> None:
    config, rows, count = base_of(model).config, np.arange(len(drawing.rooms)), len(drawing.rooms) // len(prompts)
    tree = Tree([np.stack([prompt, np.arange(len(prompt))], 1) for prompt in prompts])
    lengths, layout = torch.tensor([*map(len, prompts)]), _Prompts(tree, len(rows), int(drawing.rooms.max()))
    with _logits_only_at(model, [int(path[-1]) for path in tree.paths]) as last:
        logits = layout.run(model, config, torch.from_numpy(tree.tokens), torch.from_numpy(tree.positions)).logits[0]
    # Packing costs more than a few steps save.
    with ways_of(model).lean_layers.packed(model, len(rows)) if drawing.rooms.max() > 16 else nullcontext():
        _continue(model, layout, lengths, logits[last].repeat_interleave(count, 0), drawing)


def _continue(model: Any, layout: _Prompts, lengths: Tensor, logits: Tensor, drawing: _Drawing) -> None:
    config, rows, count = base_of(model).config, np.arange(len(logits)), len(logits) // len(lengths)
    for step in range(drawing.rooms.max()):
        tokens, goes_on = drawing.draw(logits, rows, step)
        if not goes_on.any():
            return
        if not goes_on.all():
            # The last answers move into the places of those that have ended, so little is copied.
            kept, order = int(goes_on.sum()), np.arange(len(rows))
            gaps, movers = np.flatnonzero(~goes_on[:kept]), kept + np.flatnonzero(goes_on[kept:])
            order[gaps] = movers
            tokens, rows = tokens[order[:kept]], rows[order[:kept]]
            for pair in layout.caches:
                for place, cache in enumerate(pair):
                    cache.answers[gaps, :, :step] = cache.answers[movers, :, :step]
                    pair[place] = cache._replace(answers=cache.answers[:kept])
        going = torch.from_numpy(rows)
        next_step = _Step(layout.caches, lengths, count, going, step)
        logits = next_step.run(model, config, tokens, lengths[going // count] + step).logits[0]


@contextmanager
def _logits_only_at(model: Any, places: list[int]) -> Iterator[Any]:
    """Yield what picks those places from the logits."""
    if (head := ways_of(model).head) is None:
        yield places
        return
    with head.replaced(lambda forward, hidden: forward(hidden[:, places])):
        yield slice(None)


def _by_generate(model: Any, prompts: list[np.ndarray], drawing: _Drawing) -> None:
    """The library runs the model and keeps its cache. Its choice is forced, so the draws are the same as above."""
    longest, count = max(map(len, prompts)), len(drawing.rooms) // len(prompts)
    if len(prompts) > 1 and (not ways_of(model).takes_trees or longest + drawing.rooms.max() > _context(model)):
        # Padding in front would reach a recurrent layer's state, or use up the context.
        for number, prompt in enumerate(prompts):
            own = slice(number * count, (number + 1) * count)
            part = _Drawing(drawing.uniforms[own], drawing.temperature, drawing.top_k, drawing.rooms[own], drawing.stop)
            _by_generate(model, [prompt], part)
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


def _context(model: Any) -> float:
    return context_limit(base_of(model).config) or np.inf
