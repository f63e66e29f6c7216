"""A digest of what a script computes, so that a finished run does not answer for a script that was corrected.

It covers the code of the objective and of the model, the user's functions that those call, and the plain values that
they read. Comments, layout and the names of local variables do not count, and neither does installed code, which an
upgrade changes.
"""

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from torch import nn

from samplewise import digests
from samplewise.objective.coupled import WholeBatch

_INSTALLED = (str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
_DEEPEST = 12
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def job_digest(model: nn.Module, objectives: Sequence[object]) -> str:
    """Bytecode differs between versions of Python, so the digest begins with the version."""
    seen: set[int] = {id(model)}
    layers = [(type(each).__name__, getattr(each, "p", None)) for each in model.modules() if _is_torchs(each)]
    forwards = [type(each).forward for each in model.modules()]
    facts = [fact for each in (*objectives, *forwards) for fact in _facts(each, (), seen, _DEEPEST)]
    return f"{sys.implementation.cache_tag}:{digests.digest(repr(layers), facts)}"


def differ(one: str, other: str) -> bool:
    """Say whether two digests are known to stand for different jobs."""
    return one.partition(":")[0] == other.partition(":")[0] and one != other


def _facts(value: Any, names: Sequence[str], seen: set[int], depth: int) -> Iterator[str]:
    """`names` are those that the code which reached `value` reads, and so the attributes that matter."""
    if _is_plain(value):
        yield repr(value)
        return
    if id(value) in seen or not depth:
        return
    seen.add(id(value))
    held: list[Any] = []
    if isinstance(value, types.FunctionType):
        if not value.__code__.co_filename.startswith(_INSTALLED):
            yield from _function_facts(value, seen, depth)
        held = [vars(value).get("__wrapped__")]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        held, names = [value.__func__, value.__self__], getattr(value.__func__, "__code__", _facts.__code__).co_names
    elif isinstance(value, WholeBatch):
        held = [value.encode, value.loss]
    elif _is_torchs(value):  # such as a loss, with its options
        yield type(value).__name__
        held = [each for name, each in vars(value).items() if name != "training" and _is_plain(each)]
    elif not isinstance(value, types.ModuleType) or not str(getattr(value, "__file__", "<frozen")).startswith(
        _INSTALLED
    ):
        call = getattr(type(value), "forward" if isinstance(value, nn.Module) else "__call__", None)
        if isinstance(call, types.FunctionType):
            names = [*names, *call.__code__.co_names]
        members = value if isinstance(value, dict) else {**vars(type(value)), **getattr(value, "__dict__", {})}
        held = [call, *(members[name] for name in dict.fromkeys(names) if name in members and name != "training")]
    for each in held:
        yield from _facts(each, names, seen, depth - 1)


def _function_facts(function: types.FunctionType, seen: set[int], depth: int) -> Iterator[str]:
    instructions = [each for code in _codes(function.__code__) for each in dis.get_instructions(code)]
    # What the code assigns to, such as a counter of calls, is its state and not its definition.
    assigned = {each.argval for each in instructions if each.opname in _ASSIGNMENTS}
    names = [each.argval for each in instructions if isinstance(each.argval, str) and each.argval not in assigned]
    for each in instructions:
        is_named = each.opcode in dis.hasname or (each.opcode in dis.hasconst and _is_plain(each.argval))
        yield (
            f"{each.opname} {each.argval!r}"
            if is_named
            else f"{each.opname} {each.arg * (each.opcode not in dis.hasconst) if each.arg else 0}"
        )
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    reached = [cell.cell_contents for name, cell in cells if name not in assigned and cell != types.CellType()]
    read = (each.argval for each in instructions if each.opname == "LOAD_GLOBAL" and each.argval not in assigned)
    reached += [function.__globals__.get(name) for name in dict.fromkeys(read)]
    for value in (*reached, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield from _facts(value, names, seen, depth - 1)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | Enum)


def _is_torchs(value: object) -> bool:
    return isinstance(value, nn.Module) and type(value).__module__.startswith("torch.nn.modules")
