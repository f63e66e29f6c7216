"""Telling the user what was read, so that a misunderstood folder shows before training does."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from samplewise.formats import policy


def say_read(source: Path | str, facts: Mapping[str, str]) -> None:
    """Print the parts of the data, their classes and their scale, a line each. Empty facts are left out."""
    facts = {**facts, "encoding": encodings} if (encodings := _new_encodings()) else facts
    width = max(map(len, facts), default=0)
    note("\n".join([f"read {source}", *(f"  {name:{width}}  {fact}" for name, fact in facts.items() if fact)]))


def say_encodings() -> None:
    """Name the encodings that no summary has, as those of the inputs of `predict`."""
    if encodings := _new_encodings():
        note(f"read the encoding {encodings}; if accents are wrong, name another with --encoding")


def _new_encodings() -> str:
    reading = policy.current()
    new = [
        each for name, encoding in reading.encodings.items() if (each := f"{encoding} in {name}") not in reading.said
    ]
    reading.said.update(new)
    return listed(new, 5)


def note(text: str) -> None:
    """Print to standard error: once, and on the first worker only."""
    said = policy.current().said
    if text not in said and os.environ.get("RANK", "0") == "0":
        said.add(text)
        print(text, file=sys.stderr)


def counted(count: int, things: str, files: Iterable[Path | str] = ()) -> str:
    """Say how many there are, and where they come from. A `Path` is given by its name.

    >>> counted(1200, "pairs", [Path("data/train.en"), Path("data/train.de")])
    '1,200 pairs from train.en, train.de'
    """
    names = [file.name if isinstance(file, Path) else file for file in dict.fromkeys(files)]
    return f"{count:,} {things}" + (f" from {listed(names)}" if names else "")


def listed(names: Iterable[object], most: int = 12) -> str:
    """Join names, without the control characters that would act on a terminal.

    >>> listed(range(5), most=3)
    '0, 1, 2 and 2 more'
    """
    texts = [text if text.isprintable() else repr(text) for text in map(str, names)]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
