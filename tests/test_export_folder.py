"""A recipe may export a folder of its own files."""

import pytest

from tests.support import ROOT, cli

EXPORT = """

def export(run):
    def write(folder):
        (folder / "parts").mkdir()
        (folder / "parts" / "seed.txt").write_text(str(run.settings.seed))
        (folder / "name.txt").write_text(run.folder.name)

    return sw.ExportFolder(write)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "examples/own_recipe.py").read_text() + EXPORT)
    cli("train", tmp_path / "mine.py", "--until", "1 step", "--seed", 7, "--run", tmp_path / "run")
    return tmp_path / "run"


def test_the_files_are_listed_and_replace_an_earlier_export(run):
    files = [run / "export/name.txt", run / "export/parts/seed.txt"]
    assert cli("export", run).out.splitlines() == list(map(str, files))
    files[1].write_text("old")
    (run / "export/notes.txt").write_text("mine")
    cli("export", run)
    assert [file.read_text() for file in (*files, run / "export/notes.txt")] == ["run", "7", "mine"]


def test_a_new_folder_may_have_a_dot_in_its_name(run, tmp_path):
    for name in ("model.v2", "export.final", "model.pt"):
        done = cli("export", run, "--out", tmp_path / name)
        assert ("will be a folder" in done.err) == (name == "model.pt")
        assert (tmp_path / name / "name.txt").is_file()


def test_other_files_are_never_replaced(run, tmp_path):
    (tmp_path / "name.txt").write_text("mine")
    before = set(tmp_path.rglob("*"))
    assert "name.txt was not written by samplewise" in cli("export", run, "--out", tmp_path, status=2).err
    for out in ("name.txt", "name.txt/below", "model.onnx"):
        assert "give --out a folder" in cli("export", run, "--out", tmp_path / out, status=2).err
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "name.txt").read_text() == "mine"
