"""`samplewise report`: what the page shows, of runs that are whole, live or damaged."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import samplewise as sw
from samplewise.runs.logs import Logs
from tests.support import ROOT, cli

MARKUP = """</title></svg><script>alert("é")</script> {{ 7 * 7 }} " onclick='x' &amp;"""


class Page(HTMLParser):
    """Parses strictly: each element must be closed, in order."""

    VOID = ("meta", "img", "input")

    def __init__(self, path):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.root = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in self.VOID:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def table(self, name):
        rows = self.root.findall(f".//table[@id='{name}']//tr")
        return [[" ".join("".join(cell.itertext()).split()) for cell in row] for row in rows]

    def rows(self, name):
        header, *rows = self.table(name)
        return [dict(zip(header, row, strict=False)) for row in rows]

    def chart(self, title):
        """Return the curves that the page's script will draw."""
        figure = next(each for each in self.root.iter("figure") if each.get("aria-label") == title)
        return json.loads(figure.find("script").text)

    def text(self):
        return "".join(text for each in self.root.find("body") if each.tag != "script" for text in each.itertext())


def report(*arguments):
    return Page(cli("report", *arguments).out.strip())


def line(steps, **metrics):
    clock = {"steps": steps, "examples": 10 * steps, "samples": 10 * steps, "epochs": 0}
    return json.dumps({"clock": clock, "split": "train", "metrics": metrics}) + "\n"


def logged_run(folder, *lines):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def trainer_in(folder):
    model = torch.nn.Linear(1, 1)
    return sw.Trainer(model, lambda model, x: model(x)[:, 0] ** 2, torch.optim.SGD(model.parameters()), run_dir=folder)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for batch in (50, 100):
        flags = ["--batch", batch, "--until", "3 epochs"]
        cli("train", ROOT / "examples/own_recipe.py", *flags, "--run", folder / f"batch {batch}")
    return folder


def test_runs_stand_side_by_side_with_the_settings_that_differ(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = report(sweep / "batch 50", sweep / "batch 100")
    assert (tmp_path / "report.html").is_file()
    for row, steps in zip(page.rows("runs"), ("60", "30"), strict=True):
        best = json.loads((sweep / row["run"] / "summary.json").read_text())["best"]
        assert (row["status"], row["steps"], row["samples"]) == ("finished", steps, "3,000")
        assert float(row["loss"]) == pytest.approx(best["metrics"]["loss"], rel=1e-3)
    assert page.table("differing") == [["setting", "batch 50", "batch 100"], ["batch", "50", "100"]]
    assert ["width", "64"] in page.table("common")


def test_each_point_has_its_step_samples_and_time(sweep):
    page = report(sweep)
    assert [row["run"] for row in page.rows("runs")] == ["batch 50", "batch 100"]
    curves = {(curve["run"], curve["split"]): curve["points"] for curve in page.chart("loss")}
    assert sorted(curves) == [(0, "train"), (0, "validation"), (1, "train"), (1, "validation")]
    for (run, _), points in curves.items():
        assert (points["samples"], points["steps"]) == ([1000, 2000, 3000], [[20, 40, 60], [10, 20, 30]][run])
        assert 0 < points["seconds"][0] < points["seconds"][1] < points["seconds"][2]


@pytest.mark.parametrize(("goal", "source"), [({"goal": "max f1"}, " (max f1)"), ({}, "")])
def test_the_best_validation_is_marked_and_names_its_metric(tmp_path, goal, source):
    lines = [line(steps, loss=1, f1=steps % 7).replace("train", "validation") for steps in range(1, 30_000)]
    best = {"clock": json.loads(line(12_345))["clock"], "metrics": {"loss": 1, "f1": 4}}
    summary = {"status": "finished", "clock": json.loads(lines[-1])["clock"], "best": best} | goal
    (logged_run(tmp_path, *lines) / "summary.json").write_text(json.dumps(summary))
    page = report(tmp_path)
    [row], [curve] = page.rows("runs"), page.chart("f1")
    assert row["metrics from"] == f"best validation{source}, step 12,345"
    assert (curve["best"]["steps"], curve["best"]["values"]) == ([12_345], [4]) and 12_345 in curve["points"]["steps"]


def test_a_run_that_has_died_shows_its_best_validation(tmp_path):
    def validation():
        return {"loss": {1: 5.0, 2: 1.0, 3: 7.0}[trainer.clock.steps]}

    trainer = trainer_in(tmp_path)
    with pytest.raises(KeyError):
        trainer.fit(sw.Batches(torch.ones(2, 1), 2), until="9 steps", validation=validation)
    [row] = report(tmp_path).rows("runs")
    assert (row["loss"], row["metrics from"], row["steps"]) == ("1", "best validation (min loss), step 2", "4")


def test_lines_of_several_forms_make_one_curve_in_their_order(tmp_path):
    page = report(logged_run(tmp_path, line(1, loss=5), line(2, other=0, loss=6), line(3, loss=7), line(4, other=1)))
    assert page.chart("loss")[0]["points"]["values"] == [5, 6, 7]
    assert page.chart("other")[0]["points"]["steps"] == [2, 4] and page.rows("runs")[0]["steps"] == "4"


def test_the_shares_of_time_are_those_of_the_summary(sweep):
    [row] = report(sweep / "batch 50").rows("time")
    seconds = json.loads((sweep / "batch 50/summary.json").read_text())["seconds"]
    for use in ("compute", "data", "validation"):
        assert int(row[use].rstrip("%")) == pytest.approx(100 * seconds[use] / seconds["total"], abs=0.51)


def test_a_live_run_is_read_by_another_process_without_torch(tmp_path):
    def look(trainer):
        script = "import sys; from samplewise.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", script, "report", tmp_path], check=True)

    batches = sw.Batches(torch.ones(8, 1), 4)
    trainer_in(tmp_path).fit(batches, until="9 steps", report_every="2 steps", callbacks=[sw.Every("6 steps", look)])
    page = Page(tmp_path / "report.html")
    [row], [time] = page.rows("runs"), page.rows("time")
    assert row["status"].startswith("running last log") and row["metrics from"] == "training, step 6"
    assert time["compute"].endswith("%")
    assert page.chart("loss")[0]["points"]["steps"] == [2, 4, 6]
    assert report(tmp_path).rows("runs")[0]["status"] == "finished"


def test_a_run_that_has_logged_nothing_yet(tmp_path):
    trainer_in(tmp_path).step(torch.ones(2, 1))
    assert "Nothing has been logged yet" in report(tmp_path).text()


def test_a_run_of_the_first_release(tmp_path):
    page = report(ROOT / "tests/runs/version_1", "--out", tmp_path / "new folder/old.html")
    assert page.rows("runs")[0]["steps"] == "6"


def test_the_latest_logged_image_is_embedded_and_nothing_is_fetched(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.log.image("../eyes/left é", torch.zeros(2, 3))
    Logs(tmp_path, {}).image(sw.Clock(steps=1234), "../eyes/left é", np.full((2, 3, 3), 255, np.uint8))
    page = report(tmp_path)
    [image] = page.root.iter("img")
    pixels = Image.open(io.BytesIO(base64.b64decode(image.get("src").removeprefix("data:image/png;base64,"))))
    assert (image.get("alt"), pixels.size, pixels.getpixel((0, 0))) == ("../eyes/left é", (3, 2), (255, 255, 255))
    assert not re.search(r"http:|https:|href|url\(|@import", (tmp_path / "report.html").read_text("utf-8"))
    assert "step 1,234" in page.text()


def test_a_recipes_own_plot_has_its_step(tmp_path):
    cli("train", "image", "--run", tmp_path, "--channels", 2, "--width", 4, "--until", "2 steps")
    [caption] = [each for each in report(tmp_path).root.iter("figcaption") if "confusion" in "".join(each.itertext())]
    assert caption.find("small").text == "step 2"


def test_pictures_that_cannot_be_shown_are_named(tmp_path):
    pictures = logged_run(tmp_path / "run", line(1, loss=1)) / "pictures"
    pictures.mkdir()
    Image.new("L", (2, 2)).save(tmp_path / "private.png")
    Image.new("L", (2, 2)).save(pictures / "fine.JPG")
    (pictures / "link.png").symlink_to(tmp_path / "private.png")
    (pictures / "text.png").write_text("<svg/>")
    (pictures / "._fine.JPG").write_bytes(b"\0")
    page = report(tmp_path / "run")
    assert [image.get("alt") for image in page.root.iter("img")] == ["fine"]
    assert [note.text.partition(":")[0] for note in page.root.iter("li")] == ["pictures/link.png", "pictures/text.png"]


def test_users_text_stays_text(tmp_path):
    name = MARKUP.replace("/", "")
    for folder, value in ((name, MARKUP), ("plain", "x")):
        run = logged_run(
            tmp_path / folder, line(1, **{MARKUP: 1}), line(2, loss=1).replace('"train"', json.dumps(MARKUP))
        )
        (run / "config.toml").write_text(f"{json.dumps(MARKUP)} = {json.dumps(value)}")
        summary = {"status": MARKUP, "clock": json.loads(line(2))["clock"], "seconds": {MARKUP: 1}}
        (run / "summary.json").write_text(json.dumps(summary))
    (tmp_path / name / "pictures").mkdir()
    Image.new("L", (2, 2)).save(tmp_path / name / "pictures" / f"{name}.png")
    page = report(tmp_path)
    assert not any('alert("é")' in each.text for each in page.root.iter("script"))
    assert not any("onclick" in each.attrib for each in page.root.iter())
    assert page.table("differing") == [["setting", name, "plain"], [MARKUP, MARKUP, "x"]]
    assert page.rows("runs")[0]["status"] == MARKUP and page.rows("time")[0][MARKUP] == "100%"
    assert page.chart(MARKUP) and page.root.find(".//img").get("alt") == name


def test_a_line_being_written_is_passed_over_and_a_damaged_one_is_named(tmp_path):
    whole = [line(steps, loss=steps) for steps in (1, 2, 3)]
    assert not cli("report", logged_run(tmp_path, *whole, line(4, loss=4)[:30])).err
    assert "line 2 cannot be read" in cli("report", logged_run(tmp_path, whole[0], "\0\0\n", *whole[1:])).err
    page = Page(tmp_path / "report.html")
    assert "line 2 cannot be read" in page.text() and page.chart("loss")[0]["points"]["values"] == [1, 2, 3]


def test_runs_of_one_name_are_told_apart_and_a_run_given_twice_counts_once(tmp_path):
    first, second = (logged_run(tmp_path / part / "run", line(1, loss=1)) for part in "ab")
    page = report(first, second, first / "../run", "--out", tmp_path)
    assert [row["run"] for row in page.rows("runs")] == ["a/run", "b/run"]


def test_mistakes_are_explained_and_replace_nothing(sweep, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert "is not a folder" in cli("report", tmp_path / "absent", status=2).err
    assert "holds no runs" in cli("report", tmp_path, status=2).err
    assert "would be replaced" in cli("report", sweep, "--out", tmp_path / "mine.html", status=2).err
    assert "ends in .html" in cli("report", sweep, "--out", tmp_path / "report.pdf", status=2).err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_long_curves_stay_small_and_keep_their_spikes(tmp_path):
    noise = np.random.default_rng(0).random((20_000, 24))
    noise[13_337], noise[777] = 2, -1
    lines = [line(steps, **{f"m{n}": value for n, value in enumerate(row)}) for steps, row in enumerate(noise.tolist())]
    points = report(logged_run(tmp_path, *lines)).chart("m9")[0]["points"]
    values = dict(zip(points["steps"], points["values"], strict=True))
    assert (values[13_337], values[777]) == (2, -1) and {0, 19_999} <= values.keys()
    assert (tmp_path / "report.html").stat().st_size < 10_000_000


def test_a_value_that_is_not_finite_is_marked(tmp_path):
    [curve] = report(logged_run(tmp_path, line(1, loss=1), line(2, loss=None), line(3, loss=2))).chart("loss")
    assert (curve["points"]["steps"], curve["notFinite"]["steps"]) == ([1, 3], [2])


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "summary.json", "pictures", ".report.html.partial"])
def test_no_link_out_of_the_run_is_followed(tmp_path, name):
    outside = logged_run(tmp_path / "outside", line(1, PRIVATE=1))
    (outside / "config.toml").write_text("PRIVATE = 1")
    (outside / "summary.json").write_text(json.dumps(json.loads(line(1)) | {"status": "PRIVATE"}))
    (outside / ".report.html.partial").write_text("PRIVATE")
    (outside / "pictures").mkdir()
    Image.new("L", (2, 2)).save(outside / "pictures/PRIVATE.png")
    (run := tmp_path / "run").mkdir()
    (run / ".lock").touch()
    (run / name).symlink_to(outside / name)
    assert ("leads out of the run" in cli("report", run).err) != name.startswith(".")
    assert "PRIVATE" not in (run / "report.html").read_text("utf-8")
    assert (outside / ".report.html.partial").read_text() == "PRIVATE"


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "summary.json"])
@pytest.mark.parametrize(
    "spoil",
    [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path), lambda path: path.write_text("a." * 99_999 + "a=1\n")],
    ids=["pipe", "folder", "loop", "deep"],
)
def test_what_is_no_readable_file_is_named(tmp_path, name, spoil):
    (tmp_path / ".lock").touch()
    spoil(tmp_path / name)
    assert f"{name}: " in cli("report", tmp_path).err


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["metrics.jsonl", "summary.json", "config.toml"]),
    st.integers(0, 10_000),
    st.sampled_from([b"null", b"[]", b"{}", b"-1", b"NaN", b"1e999", b"9" * 400, b'"\\ud800"', b"[" * 5000, b"\xff"]),
)
def test_any_damage_still_gives_a_page(sweep, name, place, damage):
    with tempfile.TemporaryDirectory() as scratch, mock.patch("samplewise.runs.report.page.get_plotlyjs", str):
        run = shutil.copytree(sweep / "batch 50", Path(scratch, "run"), ignore=shutil.ignore_patterns("checkpoints"))
        parts = re.split(rb'("[^"]*"|[\d.e-]+|\{[^{}]*\})', (run / name).read_bytes())
        parts[(2 * place + 1) % (len(parts) - 1)] = damage
        (run / name).write_bytes(b"".join(parts))
        assert report(run).rows("runs")[0]["run"] == "run"
