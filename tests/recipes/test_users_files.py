"""Files as scientists have them: read as they say, or refused; and predictions that line up with them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile

from samplewise.errors import UserError
from samplewise.formats.bad_items import BadItems
from samplewise.formats.image.image_sets import read_image_set
from samplewise.formats.image.images import read_image
from samplewise.formats.rasters import read_series
from samplewise.formats.rasters.dates import following
from samplewise.formats.rasters.times import label_of
from samplewise.formats.speech.transcripts import read_spoken
from samplewise.formats.tables import read_table
from samplewise.formats.tables.rows import open_table
from tests.formats import audio_files
from tests.formats.raster_files import save_geotiff, save_netcdf
from tests.recipes import numbered, tiny
from tests.recipes.tiny import flow, image, llm
from tests.support import cli

FRAMES = np.random.default_rng(0).normal(288, 1, (64, 4, 5)).astype(np.float32)
FORECAST = ["--channels", 2, "--steps-in", 2, "--crop-size", 4]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def train(recipe, *flags, status=0):
    return cli("train", recipe, *flags, "--run", "run", "--until", "2 steps", status=status).err


def saved(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


def wells(units="degC,m"):
    rows = [f"well {number},{a:.2f},{b:.2f}" for number, (a, b) in enumerate(flow.two_clusters(40))]
    return "\r\n".join(["Probe,Wärme,depth", f",{units}", *rows, ""])


def test_excels_plain_csv_opens_and_says_so():
    said = train("flow", "--data", saved("wells.csv", wells("°C,µm"), "cp1252"), *flow.SMALL)
    assert re.search("columns +Wärme, depth\n +encoding +WINDOWS-1252 in wells.csv", said)


def test_a_central_european_csv_is_shown_as_western_until_its_encoding_is_named():
    table = saved("a.csv", wells().replace("Wärme", "Měření").replace("well", "Plzeň"), "cp1250")
    assert re.search("columns +Mìøení, depth\n +encoding +WINDOWS-1252", train("flow", "--data", table, "--dry-run"))
    said = train("flow", "--data", table, "--encoding", "cp1250", *flow.SMALL)
    assert re.search("columns +Měření, depth\n +encoding +CP1250", said)
    assert "WINDOWS-1252 in a.csv" in cli("predict", "run", table, status=2).err
    assert "Plzeň 0" in cli("predict", "run", table, "--encoding", "cp1250").out


def test_a_line_of_units_is_kept_and_other_units_are_refused():
    assert read_table(saved("a.csv", wells())).units == {"Wärme": "degC", "depth": "m"}
    with pytest.raises(UserError, match="--header-line"):
        read_table(saved("b.csv", "a,b\nwarm,deep\n1,2\n3,4\n"))
    train("flow", "--data", "a.csv", *flow.SMALL)
    cli("predict", "run", saved("c.csv", wells("°C,metres")))
    assert "'depth' is in ft" in cli("predict", "run", saved("d.csv", wells("°C,ft")), status=2).err


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start_time,end_time", "1.5,2"),
        ("Start,Stop", "00:00:01.5,0:02"),
        ("onset,offset", "1.5,2"),
        ("begin (ms),end (ms)", "1500,2000"),
        ("start,duration", "1.5,0.5"),
        ("offset,duration", "1.5,0.5"),
        ("start_frame,end_frame", None),
        ("start,end_frame", None),
    ],
)
def test_segment_times(header, cells):
    Path("a.wav").write_bytes(audio_files.wav_bytes(np.zeros(3 * audio_files.RATE)))
    table = saved("a.csv", f"file,{header},text\na.wav,{cells or '1,2'},yes\n")
    if cells is None:
        with pytest.raises(UserError, match="_frame' may hold times"):
            read_spoken(table, BadItems("rows"))
    else:
        [(_, audio, *_)] = read_spoken(table, BadItems("rows"))
        assert (audio.start / audio.rate, audio.stop / audio.rate) == (1.5, 2)


def test_a_segment_whose_start_is_missing_is_not_taken_for_the_whole_file():
    Path("a.wav").write_bytes(audio_files.wav_bytes(np.zeros(3 * audio_files.RATE)))
    table, bad = saved("a.csv", "file,offset,duration,text\na.wav,,0.5,part\na.wav,,3,all\n"), BadItems("rows")
    assert [each.text for each in read_spoken(table, bad)] == ["all"]
    with pytest.raises(UserError, match=r"line 2: .* there is no start"):
        bad.settle(2)


def test_the_header_of_joined_tables_is_no_example_and_llm_takes_the_usual_flag():
    flags = numbered.write("llm", Path("data"), ())[2:]
    table = saved("a.csv", "id,body\n1,the cat\nid,body\n2,the dog\n")
    assert ", 2 texts" in train("llm", "--data", table, "--text-column", "body", *flags, "--dry-run")


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ((0, 1, 2), {"imagej": True, "metadata": {"axes": "CYX"}}),
        ((0, 1, 2), {"photometric": "minisblack", "metadata": None}),
        ((1, 2, 0), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((0, 1, 2), {"photometric": "minisblack", "planarconfig": "separate"}),
    ],
)
def test_every_channel_of_a_tiff_is_read(axes, options):
    planes = np.random.default_rng(0).integers(1 << 16, size=(4, 6, 7), dtype=np.uint16)
    tifffile.imwrite("a.tif", planes.transpose(axes), **options)
    np.testing.assert_array_equal(read_image(Path("a.tif"), pixel_type=None), planes)
    with pytest.raises(UserError, match="has 4 channels"):
        read_image(Path("a.tif"), channels=3)


def test_a_table_of_labels_beside_folders():
    folder = numbered.write("image", Path("survey"), range(8))[1]
    rows = [
        f"{file.relative_to(folder)},{['deer', 'fox'][at // 3 % 2]}\n" for at, file in enumerate(folder.glob("*/*"))
    ]
    saved("survey/labels.csv", "".join(["file,species\n", *rows]))
    assert read_image_set(folder)["train"].classes() == ["deer", "fox"]
    saved("survey/labels.csv", "".join(["file,species\n", *rows[:3]]))
    with pytest.raises(UserError, match="and its folder"):
        read_image_set(folder)


def test_a_label_column_is_chosen_by_a_flag_and_its_spellings_are_one_class():
    files = sorted(numbered.write("image", Path("pictures"), range(20))[1].glob("*/*"))
    labels = ["cat", "Cat", "cat", "dog", "DOG"] * 4
    saved(
        "a.csv", "photo,kind,note\n" + "".join(f"{file},{label},x\n" for file, label in zip(files, labels, strict=True))
    )
    flags = ["--data", "a.csv", *image.SMALL, "--path-column", "photo"]
    assert "--label-column" in train("image", *flags, status=2)
    assert re.search("classes +2: DOG, cat", train("image", *flags, "--label-column", "kind"))


@pytest.mark.parametrize(
    ("units", "calendar", "step", "labels"),
    [
        ("hours since 2000-01-01", "standard", 6, ["2000-01-17T0000"]),
        ("days since 2000-01-01", "noleap", 1, ["2000-03-06"]),
        ("days since 1999-12-26", "360_day", 1, ["2000-02-30"]),
        ("months since 2000-01-01", "standard", 1, ["2005-05-01"]),
    ],
)
def test_netcdf_times_train_and_go_on_in_their_own_calendar(units, calendar, step, labels):
    time = {"units": units, "calendar": calendar}
    train(
        "forecast", "--data", save_netcdf(Path("a.nc"), {"t": FRAMES}, days=step * np.arange(64), time=time), *FORECAST
    )
    cli("predict", "run", "--start", "next", "--out", "out")
    assert [file.stem for file in Path("out/step_1").iterdir()] == labels


def test_a_file_a_frame_may_be_finer_than_a_day_and_monthly_means_keep_their_months():
    for at, frame in enumerate(FRAMES[:6]):
        save_geotiff(Path(f"tif/t_200001{1 + at // 4:02}{6 * (at % 4):02}.tif"), frame)
        save_netcdf(Path(f"nc/{at}.nc"), {"t": frame[None]}, days=[6 * at], time={"units": "hours since 2000-01-01"})
    for folder in ("tif", "nc"):
        assert label_of(read_series(Path(folder)).dates[-1], with_hour=True) == "2000-01-02T0600"
    ends = read_series(save_netcdf(Path("a.nc"), {"t": FRAMES[:4]}, days=[30, 59, 90, 120])).dates
    assert [*map(label_of, following(ends, 2))] == ["2020-05-31", "2020-06-30"]


def test_forecast_refuses_another_unit_or_scale():
    train("forecast", "--data", save_netcdf(Path("a.nc"), {"t": FRAMES}, units="K"), *FORECAST)
    cli("predict", "run", save_netcdf(Path("b.nc"), {"t": FRAMES}, units="kelvin"))
    for values, attributes in ((FRAMES - 273, {"units": "degC"}), (FRAMES - 273, {}), (FRAMES * 100, {})):
        refusal = cli("predict", "run", save_netcdf(Path("c.nc"), {"t": values}, **attributes), status=2).err
        assert "convert it" in refusal


@pytest.mark.parametrize(
    ("recipe", "suffix"),
    [
        ("image", "csv"),
        ("flow", "xlsx"),
        ("video", "jsonl"),
        ("transcribe", "parquet"),
        ("transformer", "tsv"),
        ("autoencoder", "csv"),
        ("lyrics", "xlsx"),
        ("llm", "csv"),
        ("dpo", "jsonl"),
    ],
)
def test_predictions_keep_the_rows_that_they_were_made_for(recipe, suffix):
    train(recipe, *numbered.write(recipe, Path("data"), range(12)))
    if recipe in ("image", "video", "transcribe"):
        header, cells = "path", [*map(str, sorted(Path("data").rglob("[0-2].*"))), "lost.wav"]
    else:
        header, cells = (
            ("length,wait", ["1,2", "3,4", "5,6", "7,"]) if recipe == "flow" else ("text", ["1", "2", "3 4"])
        )
    order = [3, 0, 1, 2][-len(cells) :]
    saved("in.csv", f"sample,{header}\n" + "".join(f"s{at},{cells[at]}\n" for at in order))
    cli("predict", "run", "in.csv", "--skip-bad", "--out", f"out.{suffix}")
    names, *rows = (row.cells for row in open_table(Path(f"out.{suffix}")))
    assert names[: 2 + header.count(",")] == ["sample", *header.split(",")] and len(names) > 2 + header.count(",")
    assert [row[:2] for row in rows] == [[f"s{at}", cells[at].partition(",")[0]] for at in range(3)]


def test_each_row_of_a_table_of_chats_gets_the_answer_that_it_gets_alone():
    train("llm", *tiny.make("llm", Path("data"))[0])
    chats = [*llm.chats(2)]
    llm.write_rows(Path("in.jsonl"), [{"id": 7, "messages": chats[0]}, {"id": 8, "messages": chats[1][:1]}])
    greedy = ["--temperature", 0, "--length", 4]
    cli("predict", "run", "in.jsonl", *greedy, "--out", "out.jsonl")
    alone = [cli("predict", "run", chat[0]["content"], *greedy).out.removesuffix("\n") for chat in chats]
    rows = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    assert [(row["id"], row["answer"]) for row in rows] == [*zip((7, 8), alone, strict=True)]
