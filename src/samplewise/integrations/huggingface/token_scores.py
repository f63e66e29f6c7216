"""A causal model's score for each label, with no work spent on padding, shared beginnings or unscored logits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import samplewise as sw
from samplewise.integrations.huggingface.attention import EndToEnd, TreeLayout
from samplewise.integrations.huggingface.dropout import RowDraws
from samplewise.integrations.huggingface.heads import Head, Score, picked, wide
from samplewise.integrations.huggingface.trees import (
    IGNORE,
    LABELS,
    Span,
    Tree,
    is_flattened,
    next_tokens,
    positions_of,
    spans_of,
)
from samplewise.integrations.huggingface.ways import Draws, base_of, fitting_draws, keeps_documents_apart, ways_of

Batch = Mapping[str, Any]


class _Pass(NamedTuple):
    """A batch, laid out for the model."""

    call: Callable[[], Any]
    places: Tensor | None
    """Where each scored token's logits stand among all of the pass. If None, they are the last of each row."""


class _Scored(NamedTuple):
    """The targets, and the columns of the batch from which each is predicted."""

    targets: Tensor
    columns: Tensor | None
    """Flat indices. Finding them would stall a GPU and break a compiled graph, so there all columns are scored."""

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        if self.columns is not None:
            values = values.new_zeros(like.numel()).index_put((self.columns,), values)
        return torch.where(like != IGNORE, values.view(like.shape), 0)


def log_probs(model: Any, batch: Batch, *, temperature: float = 1.0) -> Tensor:
    """Return each label's log-probability, where the label stands, and 0 at -100. It is differentiable.

    `batch` has `input_ids` and `labels` or `shift_labels`, padded or flattened. The result is that of the separate
    rows, in float32 or wider. The logits are divided by `temperature`.
    """
    check_batch(model, batch)
    targets = next_tokens(batch)
    scored = _scored(targets)

    def score(logits: Tensor, rows: slice) -> Tensor:
        return picked(logits if temperature == 1 else wide(logits) / temperature, scored.targets[rows])

    values = scored.spread(_scores(model, batch, targets, scored, score)[:, 0], targets)
    return values if "shift_labels" in batch else F.pad(values[:, :-1], (1, 0))


def distillation(teacher: Any, *, weight: float = 0.5, temperature: float = 1.0) -> Callable[[Any, Batch], Any]:
    """Return an objective that mixes the divergence from `teacher` with the ordinary loss, on the labelled tokens.

    It is `weight * temperature**2 * KL(teacher || model) + (1 - weight) * cross_entropy`. The temperature softens both
    distributions in the first term. The teacher has the same tokenizer, and is not trained.
    """

    def objective(model: Any, batch: Batch) -> dict[str, Any]:
        check_batch(model, batch)
        targets = next_tokens(batch)
        scored = _scored(targets)
        with torch.no_grad():
            taught = _logits_on_demand(teacher, batch, targets, scored)

        def score(logits: Tensor, rows: slice) -> Tensor:
            with torch.no_grad():
                theirs = taught(rows)
            words = min(logits.shape[1], theirs.shape[1])  # models of one family pad their tables differently
            ours, theirs = ((wide(each[:, :words]) / temperature).log_softmax(-1) for each in (logits, theirs))
            divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1, keepdim=True)
            surprise = -picked(logits, scored.targets[rows])
            return torch.cat([weight * temperature**2 * divergence + (1 - weight) * surprise, divergence, surprise], 1)

        values = _scores(model, batch, targets, scored, score)
        columns = values[:, 0], *values[:, 1:].detach().unbind(1)
        loss, divergence, surprise = (sw.mean(scored.spread(each, targets), targets != IGNORE) for each in columns)
        return {"loss": loss, "divergence": divergence, "perplexity": sw.perplexity(surprise)}

    return objective


def check_batch(model: Any, batch: Any) -> None:
    if not hasattr(base := base_of(model), "can_generate"):
        raise sw.UserError(f"{type(base).__name__} is not a transformers model; write your own objective for it")
    if not isinstance(batch, Mapping) or LABELS.isdisjoint(batch):
        found = f"has only {', '.join(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise sw.UserError(
            f"the batch {found}; give a dict with 'labels', such as a data collator of transformers makes"
        )


def kept_apart(model: Any, batch: Batch) -> Batch:
    """Return the batch, or if its examples would see each other in this model, the same examples in padded rows."""
    if not _would_leak(model, batch):
        return batch
    everything = np.ones(batch["input_ids"].shape, bool)
    if (spans := spans_of(batch, everything)) is None:
        raise _cannot_flatten(model)
    rows = {name: _padded(batch[name], spans, IGNORE) for name in LABELS & batch.keys()}
    mask = _padded(torch.ones_like(batch["input_ids"]), spans, 0)
    return rows | {"input_ids": _padded(batch["input_ids"], spans, 0), "attention_mask": mask}


def _scored(targets: Tensor) -> _Scored:
    flat = targets.flatten()
    if not targets.is_cpu or torch.compiler.is_compiling():
        return _Scored(flat.clamp(min=0), None)
    columns = (flat != IGNORE).nonzero()[:, 0]
    return _Scored(flat[columns], columns)


def _scores(model: Any, batch: Batch, targets: Tensor, scored: _Scored, score: Score) -> Tensor:
    head = (ways := ways_of(model)).head

    def of_pass(laid_out: _Pass) -> Tensor:
        if head is None:
            return score(_of_scored(laid_out.call().logits, laid_out, targets, scored), slice(None))
        found = []

        def in_place_of_logits(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            found.append(head.scores(forward, _of_scored(hidden, laid_out, targets, scored), score))
            return found[0][None].clone()

        with head.replaced(in_place_of_logits):
            returned = laid_out.call().logits
        # Hooks on the model's output, such as those of sharding, must fire in the backward pass.
        values: Tensor = found[0] + returned.flatten()[:0].sum()
        return values

    with ways.lean_layers.used(model):
        values: Tensor = _passing(model, batch, targets, scored, of_pass)
    return values


def _logits_on_demand(model: Any, batch: Batch, targets: Tensor, scored: _Scored) -> Callable[[slice], Tensor]:
    head: Head | None = ways_of(model).head

    def of_pass(laid_out: _Pass) -> Tensor:
        if head is None:
            return _of_scored(laid_out.call().logits, laid_out, targets, scored)
        found = []
        with head.replaced(lambda _, hidden: found.append(hidden) or hidden[:, :0]):  # type: ignore[func-returns-value]
            laid_out.call()
        return _of_scored(found[0], laid_out, targets, scored)

    kept = _passing(model, batch, targets, scored, of_pass)
    return lambda rows: kept[rows] if head is None else head.finish(head.layer(kept[rows]))


def _passing(model: Any, batch: Batch, targets: Tensor, scored: _Scored, of_pass: Callable[[_Pass], Tensor]) -> Any:
    """Lay the batch out in the cheapest way that the model allows, and return `of_pass` of that."""
    ways, config = ways_of(model), base_of(model).config
    inputs = {name: value for name, value in batch.items() if name not in LABELS} | {"use_cache": False}
    as_given = _Pass(partial(model, **inputs), None)
    # Llama 4 scales its queries by their place in the row, from this length on.
    fits = targets.numel() < getattr(config.get_text_config(), "floor_scale", np.inf)
    takes_tree = ways.takes_trees and scored.columns is not None and fits
    if not takes_tree and not _would_leak(model, batch):
        return of_pass(as_given)

    is_scored = targets.numpy(force=True) != IGNORE
    if (spans := spans_of(batch, is_scored)) is None:
        if _would_leak(model, batch):
            raise _cannot_flatten(model)
        return of_pass(as_given)

    def places_of(paths: list[np.ndarray]) -> Tensor:
        places = np.zeros(targets.shape, np.int64)
        for (row, start, stop), path in zip(spans, paths, strict=True):
            places[row, start:stop] = path
        return torch.tensor(places.flatten() if scored.columns is None else places[is_scored], device=targets.device)

    def as_rows() -> Tensor:
        if not _would_leak(model, batch):
            return of_pass(as_given)
        rows = _padded(batch["input_ids"], spans, 0)  # the padding comes last, where a causal model never looks
        paths = [number * rows.shape[1] + np.arange(stop - start) for number, (_, start, stop) in enumerate(spans)]
        return of_pass(_Pass(partial(model, input_ids=rows, use_cache=False), places_of(paths)))

    def laid_out(layout: TreeLayout) -> Tensor:
        tokens, positions = torch.from_numpy(layout.tree.tokens), torch.from_numpy(layout.tree.positions)
        return of_pass(_Pass(partial(layout.run, model, config, tokens, positions), places_of(layout.tree.paths)))

    def sequences() -> list[np.ndarray]:
        pairs = np.stack([batch["input_ids"].numpy(), positions_of(batch)], -1).astype(np.int64)
        return [pairs[row, start:stop] for row, start, stop in spans]

    def as_tree() -> Tensor:
        return laid_out(TreeLayout(Tree(sequences())))

    def end_to_end() -> Tensor | None:
        draws = RowDraws(targets.shape, spans)
        with draws.used(ways.lean_layers.repeats):
            values = laid_out(EndToEnd(Tree(sequences(), shares=False), draws))
        return values if draws.are_all else None

    if not takes_tree:
        return as_rows()
    return fitting_draws(model, {Draws.NOTHING: as_tree, Draws.DROPOUT: end_to_end, Draws.MORE: as_rows})


def _of_scored(values: Tensor, laid_out: _Pass, targets: Tensor, scored: _Scored) -> Tensor:
    """Take the scored tokens' rows from a tensor of shape [rows, columns, width]."""
    if laid_out.places is not None:
        return values.flatten(0, -2).index_select(0, laid_out.places)
    flat = values[:, values.shape[1] - targets.shape[1] :].flatten(0, 1)  # a learned prompt may stand in front
    return flat if scored.columns is None else flat.index_select(0, scored.columns)


def _would_leak(model: Any, batch: Batch) -> bool:
    if not is_flattened(batch) or _is_safe_flat(model):
        return False
    return bool((batch["position_ids"].diff() != 1).any())


_is_safe_flat = torch.compiler.disable(keeps_documents_apart)


def _padded(values: Tensor, spans: list[Span], filler: int) -> Tensor:
    return pad_sequence([values[row, start:stop] for row, start, stop in spans], True, filler)


def _cannot_flatten(model: Any) -> sw.UserError:
    return sw.UserError(
        f"{type(base_of(model)).__name__} attends across the examples of a flattened batch; pad the examples instead"
    )
