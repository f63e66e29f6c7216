"""Which column of a table holds the text, for the recipes that read a corpus."""

from typing import Any

import samplewise as sw
from samplewise.formats.language.lines import WHOLE_LINES


def text_column(run: sw.Run[Any]) -> str | None:
    """A run that took the lines of a table whole must find the same text again."""
    column: str | None = run.settings.text_column
    return WHOLE_LINES if column is None and not run.facts.get("reads_tables", True) else column


def column_facts(run: sw.Run[Any]) -> dict[str, bool]:
    """Return what the run must remember with its first facts."""
    return {"reads_tables": run.facts.get("reads_tables", text_column(run) != WHOLE_LINES)}
