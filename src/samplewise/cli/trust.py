"""A run folder is data. What its `config.toml` says about code and files elsewhere counts only if the user said it too.

The user's ledger holds a digest of each such value that they have given in a command, so their own runs need no flag.
"""

import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from samplewise import home
from samplewise.digests import digest
from samplewise.errors import UserError
from samplewise.recipe.settings import Settings

_LEDGER = "named"


def vouch(name: str, value: Any) -> None:
    home.record(_LEDGER, _entries(name, value))


def vouch_for(settings: Settings, given: Iterable[str]) -> None:
    for name in {*settings.caches, *settings.needs_trust} & {*given}:
        vouch(name, getattr(settings, name))


def check(name: str, value: Any, config: Path) -> None:
    if not _is_vouched_for(name, value):
        shown = shlex.join(map(str, _items(value)))
        raise UserError(
            f"{config} asks to use code or a file that you have never named on this machine; "
            f"if you trust it, add --{name.replace('_', '-')} {shown} once"
        )


def screened(
    values: Mapping[str, Any], kind: type[Settings], command: str, given: Collection[str], config: Path
) -> dict[str, Any]:
    """Return a run's stored settings without the places to write that the user has not chosen."""
    for name, commands in kind.needs_trust.items():
        if command in commands and name not in given:
            check(name, values.get(name), config)
    return {
        name: value
        for name, value in values.items()
        if name not in kind.outputs and (name not in kind.caches or _is_vouched_for(name, value))
    }


def _is_vouched_for(name: str, value: Any) -> bool:
    return _entries(name, value) <= home.recorded(_LEDGER)


def _entries(name: str, value: Any) -> set[str]:
    return {digest(name, text) for text in map(_reach, _items(value)) if text}


def _reach(value: Any) -> str | None:
    """Return the file, the `FILE.py:function` or the `module:name` that a value stands for, if any."""
    if isinstance(value, Path):
        return str(value.resolve())
    if not isinstance(value, str):
        return None
    file, suffix, function = value.rpartition(".py")
    if suffix and function[:1] in ("", ":"):
        return f"{Path(file + suffix).resolve()}{function}"
    return value if ":" in value else None


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
