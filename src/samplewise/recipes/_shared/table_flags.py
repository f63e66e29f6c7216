"""The flags that choose a table's columns. The readers find them by their names, so a recipe only declares them."""

from dataclasses import dataclass, field

_MAY_CHANGE = {"may_change": True}


@dataclass(frozen=True, kw_only=True)
class PathColumn:
    path_column: str | None = field(default=None, metadata=_MAY_CHANGE)
    """A table's column of file paths, by its header. By default, one with a usual name, such as path or file."""


@dataclass(frozen=True, kw_only=True)
class LabelColumn:
    label_column: str | None = field(default=None, metadata=_MAY_CHANGE)
    """A table's column of labels, by its header. By default, the one called label or class, or the only other one."""


@dataclass(frozen=True, kw_only=True)
class TextColumn:
    text_column: str | None = field(default=None, metadata=_MAY_CHANGE)
    """A table's column of text, by its header. By default, the one called text."""
