"""Choosing the strategy, and putting the model and its learners on their device."""

from collections.abc import Sequence

import torch
from torch import nn

from samplewise.errors import UserError
from samplewise.parallel.block_momentum import LocalUpdates
from samplewise.parallel.ordered import OrderedStrategy
from samplewise.parallel.pending import is_pending, take_source
from samplewise.parallel.process import current_workers
from samplewise.parallel.sharded.model import ShardedModel
from samplewise.parallel.sharded.options import Shard, Sharding
from samplewise.parallel.sharded.strategy import OrderedSharded, Sharded
from samplewise.parallel.strategy import Strategy, Synced
from samplewise.tensors import is_sharded, loaded, named_parameters, tensors_in


def choose_strategy(
    model: nn.Module,
    learners: Sequence[Synced],
    shard: Shard,
    seed: int,
    device: torch.device,
    narrow: torch.dtype | None,
) -> Strategy:
    """Afterwards, all workers have the leader's weights. `narrow` is the type that autocast computes in."""
    workers, optimizers = current_workers(), [learner.optimizer for learner in learners]
    if len(kinds := {learner.sync.is_ordered for learner in learners}) > 1:
        raise UserError("only some learners have sync=sw.Ordered(), so the bits would still differ; give it to all")
    is_ordered = any(kinds)
    strategy: Strategy
    if shard is not False or any(map(is_sharded, model.parameters())):
        for learner in learners:
            learner.prepare_for_shards()
        if any(each.is_meta for optimizer in optimizers for each in tensors_in(optimizer.state)):
            raise UserError(
                "an optimizer has made its state on the meta device; "
                "use one that makes it at its first step, such as AdamW"
            )
        sharding = shard if isinstance(shard, Sharding) else Sharding(True if isinstance(shard, bool) else shard)
        sharded = ShardedModel(model, sharding, workers, seed, device, narrow, is_ordered=is_ordered)
        strategy = (OrderedSharded if is_ordered else Sharded)(model, learners, sharded.workers, sharded)
        strategy.settle()
    else:
        _move(model, device)
        is_local = any(learner.sync.has_local_updates for learner in learners)
        strategy = (OrderedStrategy if is_ordered else LocalUpdates if is_local else Strategy)(model, learners, workers)
    for optimizer in optimizers:
        if device.type != "cpu" and optimizer.state:  # Adagrad made its state before the model moved
            optimizer.load_state_dict(optimizer.state_dict())
    trained = [parameter for learner in learners for parameter in learner.parameters]
    tensors = dict.fromkeys([*named_parameters(model).values(), *trained, *strategy.buffers.current()])
    workers.broadcast_([tensor for tensor in tensors if not is_sharded(tensor)])
    return strategy


def _move(model: nn.Module, device: torch.device) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise UserError(f"{name} is on the meta device; give it values, or pass Trainer(shard=True)")
    for parameter in filter(is_pending, model.parameters()):
        parameter.data = loaded(take_source(parameter)).to(device)
    model.to(device)
