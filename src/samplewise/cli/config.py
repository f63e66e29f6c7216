"""A recipe's settings, from `config.toml` and from flags."""

import dataclasses
import io
import os
import re
import shlex
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from samplewise.clock import Clock
from samplewise.errors import UserError, suggest
from samplewise.formats.paths import spellings
from samplewise.formats.text import read_text
from samplewise.recipe.settings import Settings, old_names
from samplewise.runs.migrations import recipes as migrations
from samplewise.runs.toml import parse_toml

T = TypeVar("T")

# These change how a run is computed, or how long, and not what it is.
_MAY_CHANGE = ("until", "batch", "micro_batch", "validate_every", "checkpoint_every", "device", "precision", "compile")
_MOST_GROWTH = 10_000
# What other trainers call a flag, where that is nothing like our name for it.
_OTHER_TRAINERS = {
    "learning-rate": ("--lr", "the learning rate is --lr"),
    "accum": ("--micro-batch", "for gradient accumulation, give a --micro-batch that is smaller than --batch"),
    "(epochs|max-steps)$": ("--schedule", "give the length of the run as in --schedule '3 epochs' or '500 steps'"),
}
_SLIPS = {
    r"[\u00a0\u202f]": "replace its no-break spaces with plain ones",
    r"[\u2018\u2019\u201c\u201d]": "replace its curly quotes with straight ones",
    r'".*\\': "put a path with backslashes in single quotes",
    r"=\s*-?\d+,\d+\s*(#|$)": "write a decimal point, and put a list in brackets",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, normalize=False)
    try:
        return parse_toml(text)
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:200] if place else ""
        usual = "write lines such as batch = 64 and until = '3 epochs'"
        cure = next((cure for slip, cure in _SLIPS.items() if re.search(slip, line)), usual)
        raise UserError(f"{path} is not valid TOML: {error}{f' in {line!r}' if line else ''}; {cure}") from error


def values_from(table: Mapping[str, Any], kind: type, path: Path, only: Sequence[str] = ()) -> dict[str, Any]:
    """Check a TOML table against a settings class, and return its values, or `only` some, in that class's types."""
    hints, values = _hints(kind), {}
    if "recipe" in table:  # a run wrote it
        table = migrations.settings(table, old_names(kind))
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name == "recipe" or (only and name not in only):
            continue
        if name in ("run", "workers", "config") and name not in hints:
            raise UserError(f"{path}: {key!r} is not a recipe's setting; pass --{name} on the command line")
        if isinstance(value, dict):
            raise UserError(f"{path}: settings are not grouped in sections; remove the line [{key}]")
        if name not in hints:
            raise UserError(f"{path}: there is no setting {key!r}; {_renamed(kind, name, '') or suggest(name, hints)}")
        if name in values:
            raise UserError(f"{path}: the setting {name!r} appears twice, in two spellings; remove one")
        if _holds_paths(hints[name]) and re.search(r"[\x00-\x1f]", "".join(map(str, _items(value)))):
            raise UserError(f"{path}: {key} = {value!r} holds an escape; put a path with backslashes in single quotes")
        try:
            values[name] = _convert(value, hints[name], path.parent)
        except (TypeError, OverflowError) as error:
            raise UserError(f"{path}: {key} = {value!r} has the wrong type; give {_describe(hints[name])}") from error
    return values


def parse_flags(kind: type[T], values: Mapping[str, Any], flags: Sequence[str], program: str) -> T:
    """Return `kind` with `values` in place of its defaults, and the flags in place of those."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    known = [f"--{name.replace('_', '-')}" for name in names]
    for word in flags:
        flag = word.partition("=")[0].replace("_", "-")
        if (
            flag.startswith("--")
            and flag not in ("--", "--help", *known)
            and flag.replace("--no-", "--", 1) not in known
        ):
            raise UserError(f"there is no setting {flag}; {_renamed(kind, flag, '--') or _in_place_of(flag, known)}")
    for amount, unit in pairwise(flags):
        if "until" in names and amount[:1].isdigit() and unit.removesuffix("s") + "s" in (*Clock._fields, "mins"):
            raise UserError(f"an amount and its unit are one argument; put it in quotes: '{amount} {unit}'")
    # Settings check themselves when built, but only the final combination of values has to be valid.
    defaults = unchecked(kind, values)
    parsed = _parsed(defaults, flags) if flags else defaults
    if parsed is None:
        raise UserError(f"{_mistake(defaults, flags)}; see '{program} --help'")
    # What nobody chose is left to the class, whose defaults may follow from a preset.
    flagged = names_in(flags)
    chosen = {*values, *flagged, *(name.removeprefix("no_") for name in flagged)}
    chosen |= {name for name in names if getattr(parsed, name) != getattr(defaults, name)}
    return kind(**{name: getattr(parsed, name) for name in names if name in chosen})


def _renamed(kind: type, name: str, prefix: str) -> str | None:
    new = old_names(kind).get(name.removeprefix("--no-").removeprefix("--").replace("-", "_"))
    return new and f"it is now called {prefix}{new.replace('_', '-') if prefix else new}"


def _in_place_of(flag: str, known: Sequence[str]) -> str:
    for pattern, (ours, cure) in _OTHER_TRAINERS.items():
        if ours in known and re.search(pattern, flag):
            return cure
    return suggest(flag, sorted({*known, "--run", "--workers", "--config"} - {flag}))


def unchecked(kind: type, values: Mapping[str, Any]) -> Any:
    """Return `kind` with `values`, without running its checks."""
    for field in dataclasses.fields(kind):
        if field.default is field.default_factory is dataclasses.MISSING and field.name not in values:
            raise UserError(f"the setting {field.name!r} has no default; give it one in the recipe")
    return type(kind.__name__, (kind,), {"__post_init__": lambda self: None, "__doc__": kind.__doc__})(**values)


def _parsed(defaults: Any, flags: Sequence[str]) -> Any:
    import tyro  # a command without flags does not wait for it

    try:
        with redirect_stderr(io.StringIO()):  # tyro's account of a mistake speaks of Python's types
            return tyro.cli(type(defaults), default=defaults, args=flags)
    except SystemExit:
        return None


def _mistake(defaults: Any, flags: Sequence[str]) -> str:
    """Name the first flag that does not parse by itself."""
    starts = [index for index, word in enumerate(flags) if index == 0 or word.startswith("--")]
    for start, end in pairwise([*starts, len(flags)]):
        if _parsed(defaults, words := flags[start:end]) is None:
            flag = words[0].partition("=")[0]
            hint = _hints(type(defaults)).get(flag.removeprefix("--no-").lstrip("-").replace("-", "_"))
            if hint is None or not flag.startswith("--"):
                return f"{words[0]!r} is neither a flag nor a flag's value"
            wanted = "no value" if hint is bool else _describe(hint, as_flag=True)
            return f"{flag} takes {wanted}, and got '{shlex.join(words)}'"
    return f"the flags {shlex.join(flags)} do not go together"


def names_in(flags: Sequence[str]) -> list[str]:
    return [word.partition("=")[0][2:].replace("-", "_") for word in flags if word.startswith("--")]


def to_toml(recipe: str, settings: Settings) -> str:
    table: dict[str, Any] = {"recipe": recipe}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value is not None or field.default is not None:
            table[field.name] = _plain(value)
    return tomli_w.dumps(table)


def changeable(kind: type[Settings]) -> list[str]:
    """List the settings that may differ from a run's own. Data may move, and are checked by their contents."""
    marked = [field.name for field in dataclasses.fields(kind) if field.metadata.get("may_change")]
    free = (*_MAY_CHANGE, *marked, *kind.may_change)
    return [name for name, hint in _hints(kind).items() if name in free or _holds_paths(hint)]


def paths_in(values: Any, *, but: Sequence[str] = ()) -> list[Path]:
    """Return the paths among a dataclass's fields."""
    held = (getattr(values, field.name) for field in dataclasses.fields(values) if field.name not in but)
    items = (item for value in held for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in items if isinstance(item, Path)]


def fixed_differences(saved: Settings, given: Settings) -> dict[str, str]:
    """Say which of the settings that define a run differ."""
    free = changeable(type(given))
    return {
        f"--{name.replace('_', '-')}": f"{getattr(saved, name)!r} in the run, {getattr(given, name)!r} here"
        for name in _hints(type(given))
        if name not in free and getattr(saved, name) != getattr(given, name)
    }


def damaged_sizes(kind: type[Settings], trained: Mapping[str, Any], found: Mapping[str, Any]) -> dict[str, str]:
    """Say which whole numbers differ that define the run, and which of the others have grown out of all proportion."""
    free, changed = changeable(kind), {}
    for name, value in found.items():
        then, now = (_items(_plain(each)) for each in (trained.get(name, value), value))
        sizes, earlier = ([each for each in items if type(each) is int] for items in (now, then))
        has_exploded = earlier and max(sizes, default=0) > _MOST_GROWTH * max(1, *earlier)
        if sizes and then != now and (name not in free or has_exploded):
            changed[name] = f"{trained[name]!r} then, {value!r:.60} now"
    return changed


def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _holds_paths(hint: Any) -> bool:
    return hint is Path or any(map(_holds_paths, typing.get_args(hint)))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return "None" if value is None else stored_path(value) if isinstance(value, Path) else value


def stored_path(path: Path) -> str:
    if path.parts and path.parts[0].endswith(":") and not path.exists():
        return str(path).replace(":/", "://", 1)  # a URL, of whose two slashes Path has made one
    return str(path.resolve())


def _convert(value: Any, hint: Any, folder: Path) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value == "None" and types.NoneType in arguments:  # TOML has no null
            return None
        for argument in arguments:
            try:
                return _convert(value, argument, folder)
            except TypeError:
                continue
    elif origin is typing.Literal:
        return _choice(value, {argument: argument for argument in arguments})
    elif origin in (tuple, list) and isinstance(value, list):
        kinds = arguments[:1] * len(value) if origin is list or arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return origin(_convert(item, kind, folder) for item, kind in zip(value, kinds, strict=True))
    elif isinstance(hint, type) and issubclass(hint, Enum):
        return _choice(value, hint.__members__)
    elif hint is Path and isinstance(value, str):
        # Unlike Path's methods, these leave an unknown ~user or an overlong name for the reader to report.
        written = os.path.expanduser(value)  # noqa: PTH111
        candidates = (root / each for root in (Path(), folder) for each in spellings(written))
        return next(filter(os.path.exists, candidates), Path(written))
    elif type(value) is hint or (hint is float and type(value) is int):
        return hint(value)
    raise TypeError(hint)


def _choice(value: Any, choices: Mapping[Any, Any]) -> Any:
    """Return the choice that `value` names: exactly, or else in another letter case, or as true for "on"."""
    words = {str(value).lower(), *(["on" if value else "off"] if isinstance(value, bool) else [])}
    names = [name for name in choices if name == value] or [name for name in choices if str(name).lower() in words]
    if len(names) != 1:
        raise TypeError(value)
    return choices[names[0]]


def _describe(hint: Any, as_flag: bool = False) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if isinstance(hint, type) and issubclass(hint, Enum):
        return "one of " + ", ".join(map(repr, hint.__members__))
    if origin in (tuple, list):
        count = "" if origin is list or arguments[-1] is ... else f"{len(arguments)} "
        form = "values with spaces between them" if as_flag else "values in brackets"
        return f"{count}{form}, each {_describe(arguments[0], as_flag)}"
    if arguments:
        return " or ".join(_describe(argument, as_flag) for argument in arguments if argument is not types.NoneType)
    names = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "one text, in quotes" if as_flag else "text in quotes",
        Path: "a path" if as_flag else "a path in quotes",
    }
    return names.get(hint, str(hint))
