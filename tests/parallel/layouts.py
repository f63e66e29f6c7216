"""A model that every layout can divide, and a count of the collectives that a step makes."""

from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import samplewise as sw

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
LAYOUTS = {
    "sharded": sw.Sharding(),
    "hybrid": sw.Sharding(replicas=2),
    "tensor": sw.Sharding(tensor=2, plan=PLAN),
    "offloaded": sw.Sharding(offload=True),
    "whole": False,
    "hybrid and tensor": sw.Sharding(replicas=2, tensor=2, plan=PLAN),
    "only tensor": sw.Sharding(tensor=4, plan=PLAN),
}
"""For four workers."""


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 12), nn.Linear(12, width)

    def forward(self, hidden):
        return hidden + self.dropout(self.down(self.up(self.norm(hidden)).tanh()))


class Stacked(nn.Module):
    """Its sizes divide unevenly, and it has a buffer and a parameter that stay whole."""

    def __init__(self, layers=3, width=5, dropout=0.1):
        super().__init__()
        self.embedding, self.gain = nn.Embedding(23, width), nn.Parameter(torch.tensor(1.0))
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.BatchNorm1d(width), nn.Linear(width, 23)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden.transpose(1, 2)).transpose(1, 2)) * self.gain


class Collectives(TorchDispatchMode):
    """Counts the calls and bytes of each kind. Those of whole numbers are the `messages` between the hosts."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # so that what a DTensor makes of it comes back here
        if "c10d" in function.namespace and not function.__name__.startswith(("wait", "_wrap", "recv")):
            tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            name = function.__name__.replace("_", "")
            kind = next((each for each in ("allgather", "reducescatter", "allreduce") if each in name), name)
            is_small = max(each.numel() for each in tensors) < 2**16 and not tensors[0].is_floating_point()
            kind = "messages" if is_small else kind
            self.calls[kind] += 1
            self.bytes[kind] += max(each.numel() * each.itemsize for each in tensors)
        return function(*arguments, **options or {})
