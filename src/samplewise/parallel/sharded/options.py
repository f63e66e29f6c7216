"""The layout of a sharded run, as the user asks for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from samplewise.errors import UserError

Blocks = Literal[True] | Sequence[type[nn.Module]]


@dataclass(frozen=True)
class Sharding:
    """How a model is divided among the workers. The result of training does not depend on it.

    `blocks` lists the classes of the modules that are gathered one at a time, or is True to have them found.
    `replicas` is the number of groups of workers that each hold one sharded copy: hybrid sharding. `tensor` is the
    number of workers that share each micro-batch by tensor parallelism, after a `transformers` model's own plan, or
    after `plan`, which gives "colwise", "rowwise" or a `ParallelStyle` for patterns of module names. With `offload`,
    the shards, their gradients and the optimizer's state stay in host memory.
    """

    blocks: Blocks = True
    replicas: int = 1
    tensor: int = 1
    offload: bool = False
    plan: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        kinds = self.blocks
        if kinds is not True and not (
            isinstance(kinds, list | tuple | set) and all(isinstance(k, type) for k in kinds)
        ):
            raise UserError(f"shard={kinds!r} names no blocks; write shard=True, or list their classes: shard=[Block]")
        for name, size in (("replicas", self.replicas), ("tensor", self.tensor)):
            if type(size) is not int or size < 1:
                raise UserError(f"{name}={size!r} is no number of workers; give a whole number from 1 up")


Shard = bool | Sequence[type[nn.Module]] | Sharding
"""`True` and a list of classes are short for `Sharding(blocks=...)`."""
