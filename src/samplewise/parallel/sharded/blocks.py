"""Dividing a model into units, each of which is gathered as a whole while it computes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from samplewise import torch_private
from samplewise.errors import UserError
from samplewise.parallel.sharded.options import Blocks

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Part(NamedTuple):
    """A future unit."""

    module: nn.Module
    is_block: bool
    """A block is gathered only for its own forward and backward pass; what surrounds it, for a whole update."""
    parameters: list[Tensor]


def divide(model: nn.Module, kinds: Blocks) -> list[Part]:
    """Return the parts, inner ones first. A parameter that is in none of them stays whole on every worker."""
    outer = set(_outermost(model))
    blocks = set(_stacked(model) if kinds is True else _of_kinds(model, kinds))
    while True:
        owners: dict[Tensor, set[nn.Module | None]] = defaultdict(set)
        for parameter, owner in _owners(model, blocks | outer, None):
            owners[parameter].add(owner)
        # Weights that are tied across blocks have to be gathered by what surrounds them all.
        if not (tied := {each for found in owners.values() if len(found) > 1 for each in found if each in blocks}):
            break
        blocks -= tied
    # With max_norm, a forward pass writes to the table, and that would be lost with the gathered copy.
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    kept_whole = {table.weight for table in tables if table.sparse or table.max_norm is not None}
    members = defaultdict(list)
    for parameter, (owner, *others) in owners.items():
        if not others and _has_rows(parameter) and parameter not in kept_whole:
            members[owner].append(parameter)
    units = [each for each in dict.fromkeys(inner_first(model)) if each in outer or members[each]]
    return [Part(each, each in blocks, _of_one_trainable_type(members[each])) for each in units]


def _of_one_trainable_type(parameters: list[Tensor]) -> list[Tensor]:
    """FSDP2 reduces one type in a unit, so a few float32 norms among 16-bit weights stay whole."""
    sizes: Counter[object] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    return [each for each in parameters if not each.requires_grad or each.dtype is sizes.most_common(1)[0][0]]


def inner_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from inner_first(child)
    yield module


def _of_kinds(model: nn.Module, kinds: Sequence[type[nn.Module]]) -> list[nn.Module]:
    for kind in kinds:
        if not any(isinstance(module, kind) and _can_be_unit(module) for module in model.modules()):
            raise UserError(f"the model has no {kind.__name__} with a forward pass; name another, or write shard=True")
    found = [module for module in model.modules() if isinstance(module, tuple(kinds)) and _can_be_unit(module)]
    inner = {each for module in found for each in module.modules() if each is not module}
    return [module for module in found if module not in inner]


def _stacked(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of lists and sequences, unless one holds most of its list and has blocks itself."""
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    size = _size(module) if is_stack else 0
    for child in module.children():
        inner = [*_stacked(child)]
        if is_stack and _can_be_unit(child) and not (inner and 2 * _size(child) > size):
            yield child
        else:
            yield from inner


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if _can_be_unit(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _owners(
    module: nn.Module, units: set[nn.Module], owner: nn.Module | None
) -> Iterator[tuple[Tensor, nn.Module | None]]:
    owner = module if module in units else owner
    yield from ((parameter, owner) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _owners(child, units, owner)


def _can_be_unit(module: nn.Module) -> bool:
    return not (torch_private.is_compiled(module) or isinstance(module, _CONTAINERS)) and _size(module) > 0


def _has_rows(parameter: Tensor) -> bool:
    is_ordinary = type(parameter) is nn.Parameter and parameter.is_floating_point() and not parameter.is_sparse
    return is_ordinary and parameter.ndim > 0 and parameter.numel() > 0


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
