"""The pass over the prompts, which computes each of them once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samplewise.integrations.huggingface.attention import Mask, Scoring, TreeLayout
from samplewise.integrations.huggingface.trees import Tree
from samplewise.integrations.huggingface.ways import base_of, ways_of


class Prefill(NamedTuple):
    logits: Tensor
    """For the token after each prompt."""
    lengths: Tensor
    layers: list[list[Tensor]]
    """Each layer's keys and values, in the shape [prompts, heads, longest prompt, width]."""


def prefill(model: Any, prompts: list[np.ndarray], *, shares: bool) -> Prefill:
    tree = Tree([np.stack([prompt, np.arange(len(prompt))], 1) for prompt in prompts], shares=shares)
    nodes = pad_sequence([*map(torch.tensor, tree.paths)], True).to(model.device)
    tokens, positions = (torch.from_numpy(each).to(model.device) for each in (tree.tokens, tree.positions))
    layout = _Keeping(tree, nodes)
    with _logits_only_at(model, [int(path[-1]) for path in tree.paths]) as last:
        logits = layout.run(model, base_of(model).config, tokens, positions).logits[0]
    return Prefill(logits[last], nodes.new_tensor([*map(len, prompts)]), layout.kept)


class _Keeping(TreeLayout):
    """Keeps what each layer has attended to."""

    def __init__(self, tree: Tree, nodes: Tensor) -> None:
        super().__init__(tree)
        self.kept: list[list[Tensor]] = []
        self._nodes = nodes

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> Tensor:
        self.kept.append([each[0][:, self._nodes].transpose(0, 1) for each in (key, value)])
        return super().attend(query, key, value, mask, scoring)


@contextmanager
def _logits_only_at(model: Any, places: list[int]) -> Iterator[Any]:
    """Yield what picks those places from the logits."""
    if (head := ways_of(model).head) is None:
        yield places
        return
    with head.replaced(lambda forward, hidden: forward(hidden[:, places])):
        yield slice(None)
