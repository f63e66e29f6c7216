"""The reader and the writer that all tables go through."""

import csv
import json

import numpy as np
import openpyxl
import pytest

from samplewise.errors import UserError
from samplewise.formats import policy
from samplewise.formats.bad_items import BadItems
from samplewise.formats.tables.numbers import read_table
from samplewise.formats.tables.objects import read_objects
from samplewise.formats.tables.records import read_records
from samplewise.formats.tables.rows import is_table, open_table
from samplewise.formats.tables.writing import write_table
from tests.formats.table_files import FORMATS, save_table

ROLES = {"path": ("path", "filename"), "label": ("label", "class"), "split": ("split",)}


def records(path):
    bad = BadItems("rows")
    found = read_records(path, ROLES, required=("path", "label"), unnamed=("path", "label"), bad=bad)
    values = [record.values for record in found]
    bad.settle(len(values) + bad.count)
    return values


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_table(tmp_path, suffix):
    rows = [["a, b.png", 'the "one"', 1.234, 7], ["é.png", "two", -1e-9, None]]
    path = save_table(tmp_path / f"table.{suffix}", ["File name", "CLASS", "x", "y"], rows)
    assert is_table(path)
    assert records(path) == [{"path": "a, b.png", "label": 'the "one"'}, {"path": "é.png", "label": "two"}]
    assert read_table(path, columns=["x"]).values.tolist() == [[1.234], [-1e-9]]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "xlsx"])
def test_the_contents_show_the_format_under_another_name(tmp_path, suffix):
    path = save_table(tmp_path / f"table.{suffix}", ["path", "label"], [["a", "b"]]).rename(tmp_path / "table.txt")
    assert is_table(path) and records(path) == [{"path": "a", "label": "b"}]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_nested_values_are_kept_or_flattened(tmp_path, suffix):
    row = [{"path": "a", "label": "b"}, [{"role": "user"}]]
    path = save_table(tmp_path / f"table.{suffix}", ["item", "messages"], [row])
    assert list(read_objects(path)) == [(1, {"item": row[0], "messages": row[1]})]
    assert sorted(next(iter(open_table(path))).cells) == ["item.label", "item.path", "messages"]
    assert records(path) == [row[0]]


@pytest.mark.parametrize(
    "text",
    [
        'My list, of clips\n\nlabel;path\nrun fast;a.mp4\n# a "comment\nlabel;path\n',
        "a.mp4,run fast\n",
        "a.mp4\trun fast\t\n",
        'path label\na.mp4 "run fast"\n',
    ],
)
def test_a_list_is_read_with_or_without_a_header(tmp_path, text):
    (tmp_path / "list").write_text(text)
    assert records(tmp_path / "list") == [{"path": "a.mp4", "label": "run fast"}]


@pytest.mark.parametrize("suffix", FORMATS)
def test_white_space_is_kept_on_request(tmp_path, suffix):
    path = save_table(tmp_path / f"table.{suffix}", ["a", "b"], [["It is ", " Paris"]])
    assert list(open_table(path, prose=True, verbatim=True))[1].cells == ["It is ", " Paris"]


def test_of_several_sheets_the_fullest_is_read_and_named(tmp_path, capsys):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    book.create_sheet("Clips").append(["a.mp4", "run"])
    book.save(tmp_path / "book.xlsx")
    with policy.reading():
        assert records(tmp_path / "book.xlsx") == [{"path": "a.mp4", "label": "run"}]
    assert "read the sheet 'Clips', and not Sheet" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("<!DOCTYPE html>\n", "a web page"),
        ("version https://git-lfs.github.com/spec/v1\nsize 7\n", "a Git LFS pointer"),
    ],
)
def test_a_failed_download_is_called_what_it_is(tmp_path, content, kind):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(UserError, match=f"is {kind}"):
        read_table(tmp_path / "rows.csv")


def test_broken_lines_of_jsonl_are_reported_together_or_skipped(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"path": "a", "label": 1}\n{"path": \n3\n')
    with pytest.raises(UserError, match=r"(?s)2 of 3 rows.*line 2: .*line 3: "):
        records(path)
    with policy.reading(skip_bad=True):
        assert records(path) == [{"path": "a", "label": "1"}]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "CSV.gz", "jsonl", "parquet", "xlsx"])
def test_a_written_table_is_in_the_format_of_its_name(tmp_path, suffix):
    path = tmp_path / "new" / f"out.{suffix}"
    write_table(path, ["name", "p"], [["é, a", np.float32(0.1)], ["b", -2.5]])
    table = open_table(path)
    assert [row.cells for row in table] == [["name", "p"], ["é, a", "0.1"], ["b", "-2.5"]]
    formats = {"csv": ",", "CSV.gz": ",", "tsv": "\t", "jsonl": "json", "parquet": "parquet", "xlsx": "excel"}
    assert (table.delimiter or table.format) == formats[suffix]
    assert path.read_bytes().startswith(b"\x1f\x8b") == suffix.endswith("gz")


@pytest.mark.parametrize("name", ["out.png", "out.xls", "out.parquet.gz", "out.csv.xz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="is not a file name for a table"):
        write_table(tmp_path / name, ["a"], [])
    assert not list(tmp_path.iterdir())


def test_text_never_becomes_a_formula(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+a", "a\r=1"]
    for name in ("out.csv", "out.xlsx"):
        write_table(tmp_path / name, texts, [texts, ["-1", -1, -0.5, "a=b", "-"]], decimals=2)
    with (tmp_path / "out.csv").open(newline="") as file:
        header, first, second = csv.reader(file)
    assert header == first == ["'=1+1", "' @SUM(A1)", "'-2+3", "'+a", "a =1"]
    assert second == ["-1", "-1", "-0.50", "a=b", "-"]
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


@pytest.mark.parametrize("count", [1, 3])
def test_indented_json_objects_are_rows(tmp_path, count):
    rows = [{"text": f"row {number}", "more": {"a": [1]}} for number in range(count)]
    (tmp_path / "a.json").write_text("\n".join(json.dumps(row, indent=2) for row in rows))
    assert list(read_objects(tmp_path / "a.json")) == [(1 + 8 * number, row) for number, row in enumerate(rows)]
