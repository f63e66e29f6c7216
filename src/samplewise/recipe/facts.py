"""`facts.json`: what a run remembers of its data."""

import hashlib
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samplewise.errors import UserError
from samplewise.runs.checkpoint_files import FORMAT_VERSION
from samplewise.runs.migrations import recipes as migrations
from samplewise.runs.toml import parse_toml

NAME = "facts.json"
_CHECKSUM = ".facts.sha256"
_VERSION = "format_version"
_CURE = "restore it from a backup of the run"


class _MissingFact(UserError, KeyError):
    __str__ = UserError.__str__  # KeyError's would put the message in quotes


class Facts(dict[str, Any]):
    def __init__(self, folder: Path, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.path = folder / NAME

    def __missing__(self, name: str) -> Any:
        raise _MissingFact(f"{self.path} has no {name!r}; {_CURE}")


def read(folder: Path) -> dict[str, Any]:
    """Return a run's facts, as they would be stored today."""
    facts = _stored(folder)
    version = facts.pop(_VERSION, None)
    if version is None:
        return migrations.facts(_recipe_of(folder), facts)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(f"{folder / NAME} has format version {version!r:.20}; upgrade samplewise to open the run")
    return facts


def misfit(facts: Mapping[str, Any], kind: type | None) -> str | None:
    """Describe a fact that has another type than the `TypedDict` of its recipe says, if there is one."""
    for name, hint in typing.get_type_hints(kind).items() if kind else ():
        if name in facts and not _fits(facts[name], hint):
            return f"{name!r} should be {hint.__name__ if type(hint) is type else hint}, and is {facts[name]!r:.60}"
    return None


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_fits(item, arguments[-1]) for item in items)
    return hint is Any or type(value) is hint or (hint is float and type(value) is int)


def _recipe_of(folder: Path) -> str:
    try:
        return str(parse_toml((folder / "config.toml").read_text("utf-8-sig")).get("recipe"))
    except (OSError, ValueError):
        return ""


def _stored(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        facts = json.loads(path.read_bytes())
        if not isinstance(facts, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}); {_CURE}") from error
    return facts


def documents(facts: Mapping[str, Any]) -> dict[str, str]:
    """Return the files that hold `facts`, by name."""
    facts = {_VERSION: FORMAT_VERSION, **facts}
    return {NAME: json.dumps(facts, indent=1) + "\n", _CHECKSUM: _checksum(facts) + "\n"}


def alteration(folder: Path) -> str | None:
    """Say so if the facts are not those that training wrote."""
    stored = folder / _CHECKSUM
    if stored.is_file() and stored.read_bytes().strip() != _checksum(_stored(folder)).encode():
        return f"{folder / NAME} has changed since training wrote it; unless you meant that, {_CURE}"
    return None


def _checksum(facts: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
