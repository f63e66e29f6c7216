"""Whether a loader gives every worker the same batches, so that they must take them in turn."""

import copy
import types
import zlib
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from samplewise import seeds, torch_private
from samplewise.data import fingerprints, wrapped
from samplewise.data.generators import OwnGenerators, reached_from
from samplewise.data.loaders.shield import shielded, started
from samplewise.parallel.workers import Workers
from samplewise.tensors import tensors_in

BATCHES_COMPARED = 3
_COPY_DEPTH, _LONGEST_COPIED_DEEPLY = 6, 64


def is_common(loader: Any, workers: Workers) -> bool | None:
    """Return None if only the pass itself can tell, because reading ahead of it would use up its batches."""
    if workers.count == 1:
        return False
    outlines, own_parts = zip(*workers.gather((outline(loader), _is_sharded(loader))), strict=True)
    if any(own_parts) or len(set(outlines)) > 1:
        return False
    if isinstance(loader, list | tuple):
        return True
    trials = workers.gather(_trial(loader))
    if None in trials:
        return None if outlines[0] is None else True
    if len(set(trials)) == 1:
        return True
    # Under a plain sampler, examples may differ between workers only because they differ between any two reads.
    return outlines[0] is not None and workers.gather(_trial(loader)) != trials


def outline(loader: Any) -> Hashable:
    """Describe a list of batches, or a `DataLoader` with one of torch's plain samplers. Return None for others."""
    if isinstance(loader, list | tuple):
        tensors = [tensor.detach().cpu().to_dense().flatten()[:256] for tensor in tensors_in(loader)]
        heads = repr([tensor.tolist() for tensor in tensors]).encode()
        return len(loader), zlib.crc32(heads), fingerprints.of(loader[:BATCHES_COMPARED])
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    sampler: Any = getattr(loader if loader.batch_sampler is None else loader.batch_sampler, "sampler", None)
    if type(sampler) not in (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler):
        return None
    # A subset shows in its indices, whether the sampler or the data set holds them.
    subsets = [np.asarray(getattr(owner, "indices", [])).tobytes() for owner in (sampler, loader.dataset)]
    return len(sampler), zlib.crc32(b"".join(subsets))


def digest(loader: Any, first_batches: list[Any]) -> Hashable:
    return length_of(loader), fingerprints.of(first_batches)


def length_of(loader: Any, unknown: int = 0) -> int:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return unknown


def _is_sharded(loader: Any) -> bool:
    return any(isinstance(part, DistributedSampler) and part.num_replicas > 1 for part in wrapped.parts_of(loader))


def _trial(loader: Any) -> Hashable:
    """Return a digest of the first batches of a copy, under a seed that all workers share."""
    # Whatever fails here fails again in the real pass, or else does not matter.
    with suppress(Exception), seeds.preserved():
        twin = _copied(loader, _COPY_DEPTH, {})
        if any(isinstance(each, Iterator) or hasattr(type(each), "get_nowait") for each in reached_from(twin)):
            return None
        generators = OwnGenerators(twin)
        with generators.preserved(), shielded(twin):
            wrapped.set_epoch(twin, 0)
            generators.reseed_all(0)
            batches = list(islice(started(twin), BATCHES_COMPARED))
        return digest(loader, batches) if batches else None
    return None


def _copied(value: Any, depth: int, copies: dict[int, Any]) -> Any:
    """Copy what iterating may change, such as a counter or a list that is shuffled in place, and share the data."""
    if isinstance(value, Iterator):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (list, dict):
        if len(value) > _LONGEST_COPIED_DEEPLY or not depth:
            return copy.copy(value)
        if isinstance(value, list):
            return [_copied(item, depth - 1, copies) for item in value]
        return {key: _copied(item, depth - 1, copies) for key, item in value.items()}
    if type(value) is np.ndarray and value.ndim == 1:
        return value.copy()
    is_code = isinstance(value, type | types.ModuleType | types.FunctionType | types.MethodType)
    if not depth or is_code or isinstance(value, torch.Tensor | np.ndarray) or not getattr(value, "__dict__", None):
        return value
    try:
        twin = copies[id(value)] = copy.copy(value)
    except (TypeError, RuntimeError):  # it holds a lock, or memory that processes share
        return value
    if twin is not value:
        if isinstance(twin, DataLoader):
            torch_private.forget_loader_processes(twin)
            # A stream may shard itself in the loader's processes only, and a saved state belongs to their number.
            if not isinstance(twin.dataset, IterableDataset) and not hasattr(twin, "state_dict"):
                vars(twin).update(num_workers=0, timeout=0)
        vars(twin).update({name: _copied(item, depth - 1, copies) for name, item in vars(twin).items()})
    return twin
