"""Writing what `predict` made of its lines, in the format that `--out` names."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from pathlib import Path

import samplewise as sw
from samplewise.formats.language.lines import Line
from samplewise.formats.packed import plain_suffix
from samplewise.formats.tables.predictions import Given, write_predictions
from samplewise.formats.tables.writing import names_a_table, open_text

# Any other suffix may be a language, as in test.de, and gets plain text.
_OTHER_FORMATS = {
    *(".json", ".xml", ".html", ".pdf", ".doc", ".docx", ".xls", ".ods", ".arrow", ".feather", ".pkl", ".h5"),
    *(".npy", ".npz", ".png", ".jpg", ".jpeg", ".svg", ".wav", ".zip", ".tar", ".bz2", ".xz", ".zst"),
}


def check_text_name(out: Path | None) -> None:
    if out is not None and out.is_dir():
        raise sw.UserError(f"{out} is a folder; give --out the name of a file")
    if out is not None and {out.suffix.lower(), plain_suffix(out)} & _OTHER_FORMATS:
        raise sw.UserError(f"{out} is not a file name for text or a table; end it in .txt, .tsv, .csv or .jsonl")


def write_lines(out: Path | None, lines: Iterable[str]) -> None:
    check_text_name(out)
    if out is not None and names_a_table(out):
        raise sw.UserError(f"{out} names a table, and the result is running text; end it in .txt")
    text = "".join(f"{line}\n" for line in lines)
    with open_text(out) as file:
        file.write(text)


def write_rows(
    out: Path | None,
    decimals: Mapping[str, int],
    rows: Iterable[Sequence[object]],
    *,
    header: bool = True,
    inputs: Sequence[Line] = (),
) -> None:
    """Write a table with the columns of `decimals` if `out` names one, or else plain lines with tabs.

    In a table, each row begins with the line of `inputs` that it belongs to, or with that line's own row.
    """
    if out is not None and names_a_table(out):
        # The results that have a header as plain lines hold their input already.
        given: Iterable[Given] = (line.cells or ([] if header else [("input", line.text)]) for line in inputs)
        write_predictions(
            out, list(decimals), zip(given if inputs else repeat(()), rows, strict=False), decimals=decimals
        )
        return

    def line(row: Sequence[object]) -> str:
        cells = ((cell, places) for cell, places in zip(row, decimals.values(), strict=True) if cell is not None)
        return "\t".join(f"{cell:.{places}f}" if isinstance(cell, float) else str(cell) for cell, places in cells)

    write_lines(out, map(line, [list(decimals), *rows] if header else rows))
