"""The scores of `eval`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.integrations.huggingface import log_probs
from samplewise.recipes._shared.intervals import loss_bounds, stretches
from samplewise.recipes.llm.tokenizing import Part


def scores(parts: Sequence[Part], model: Any, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    """The cross-entropy and its interval, whose rows are the pieces of documents in each window."""
    losses = -log_probs(model, {name: each for name, each in batch.items() if name != "opens"})
    is_scored, begins = batch["shift_labels"] != -100, batch["opens"].clone()
    begins[:, 0] = True
    edges = begins.flatten().nonzero()[1:, 0].tolist()
    totals, counts = (
        torch.stack([piece.sum() for piece in each.flatten().tensor_split(edges)]) for each in (losses, is_scored)
    )
    loss = sw.mean(losses, mask=is_scored)
    interval = loss_bounds(totals, counts, marks=batch["opens"][begins], groups=lambda opens: _groups(parts, opens))
    return {"loss": loss, "perplexity": sw.perplexity(loss)} | interval


def _groups(parts: Sequence[Part], opens: Tensor) -> np.ndarray:
    """A row of a table is one draw, or else its group is. Prose is one long document, and is cut into stretches."""
    if any("text files" in part.examples for part in parts):
        return stretches(opens)
    documents = opens.cumsum(0).numpy() - 1
    names = [group or f"document {at}" for at, group in enumerate(each for part in parts for each in part.groups)]
    return np.array(names).take(documents) if names else np.asarray(documents)
