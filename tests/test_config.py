"""Config files as people type them."""

from pathlib import Path

import pytest

from samplewise.cli import config
from samplewise.errors import UserError
from samplewise.recipes.acoustic.settings import Settings
from samplewise.runs.migrations import recipes as migrations


@pytest.fixture
def read(tmp_path):
    def values_in(line):
        path = tmp_path / "mine.toml"
        path.write_text(f"# a run\n{line}\n", encoding="utf-8")
        return config.values_from(config.read_toml(path), Settings, path)

    return values_in


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("Micro-Batch = 8", {"micro_batch": 8}),
        ("model = 'BLSTM'", {"model": "blstm"}),
        ("compile = true", {"compile": "on"}),
        ("compile = false", {"compile": "off"}),
        ("data = '~nobody-here/set'", {"data": Path("~nobody-here/set")}),
    ],
)
def test_other_spellings(read, line, values):
    assert read(line) == values


def test_a_path_from_windows_or_macos_is_found_beside_the_file(read, tmp_path):
    (tmp_path / "my données/set").mkdir(parents=True)
    assert read("data = 'my donne\u0301es\\set'")["data"].samefile(tmp_path / "my données/set")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lr = 0,002", "line 2.*'lr = 0,002'; write a decimal point"),
        ("batch =\u00a064", "no-break spaces"),
        ("until = \u201c3 epochs\u201d", "curly quotes"),
        (r'data = "C:\Users\me"', "single quotes"),
        (r'data = "data\train"', "single quotes"),
        ("compile = True", "lower case"),
        ("[train]\nbatch = 8", r"remove the line \[train\]"),
        ("model = 'gru'", "one of 'dnn'"),
        ("lr = " + "9" * 400, "give a number"),
    ],
    ids=lambda text: text[:20],
)
def test_a_slip_is_named(read, line, message):
    with pytest.raises(UserError, match=f"mine.toml.*{message}"):
        read(line)


def test_inherited_settings_are_picked_after_a_stored_run_is_brought_up_to_date(monkeypatch):
    monkeypatch.setitem(migrations._ADDED_SETTINGS, "earlier", {"context": 7})
    monkeypatch.setattr(Settings, "old_names", {"hidden": "width"})
    stored = {"recipe": "earlier", "hidden": 5, "layers": 3, "of_that_recipe_alone": 1}
    assert config.values_from(stored, Settings, Path(), only=["context", "width"]) == {"context": 7, "width": 5}
