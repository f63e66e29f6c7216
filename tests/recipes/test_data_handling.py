"""What the image, table and text recipes do alike with their data and their outputs."""

import csv
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.formats.table_files import save_table
from tests.recipes import tiny
from tests.recipes.tiny import autoencoder, image, transformer, word_lm
from tests.support import assert_same_bits, cli, logged, weights_of

SIZES = {
    "image": ["57 images", "3 images", "20 images"],
    "gan": ["200 images", "40 images"],
    "flow": ["130 rows", "18 rows", "52 rows"],
    "word-lm": ["1,000 words", "50 words", "100 words"],
    "char-lm": ["3,606 characters", "124 characters", "415 characters"],
    "autoencoder": ["75 sentences", "1 sentences", "4 sentences"],
    "transformer": ["60 pairs", "8 pairs", "8 pairs"],
    "lyrics": ["30 songs", "4 songs", "8 songs"],
}


def train(name, run, *flags, **options):
    return cli("train", name, *flags, "--run", run, "--until", "2 steps", **options)


def scores(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


@pytest.mark.parametrize("name", SIZES)
def test_a_recipe_says_what_it_read_scores_any_part_and_refuses_a_wrong_suffix(tmp_path, name):
    (flags, inputs), run = tiny.make(name, tmp_path / "data"), tmp_path / "run"
    said = cli("train", name, *flags, "--run", run, "--until", "2 steps").err
    assert re.findall(r"^  (?:train|validation|test) +([\d,]+ \w+)", said, re.MULTILINE) == SIZES[name]
    tested = scores(run)
    rivalled = [name.removeprefix("baseline_") for name in tested if name.startswith("baseline_")]
    assert rivalled and set(rivalled) <= set(tested) and scores(run, "--split", "train") != tested
    if name == "gan":
        assert "no validation split" in cli("eval", run, "--split", "validation", status=2).err
    else:
        validated = next(line for line in reversed(logged(run)) if line["split"] == "validation")
        # The autoencoder's noise is drawn anew.
        tolerance = 0.2 if name == "autoencoder" else 1e-4
        assert scores(run, "--split", "validation")["loss"] == pytest.approx(
            validated["metrics"]["loss"], rel=tolerance
        )
    assert "out.wav is not a file name for" in cli("predict", run, *inputs, "--out", tmp_path / "out.wav", status=2).err


def test_a_corpus_in_a_table_gives_the_run_of_the_plain_text_and_its_scores_hold_no_formula(tmp_path):
    lines = word_lm.sentences(100).splitlines()
    plain = autoencoder.write_sentences(tmp_path / "farm.txt", lines)
    table = save_table(tmp_path / "farm.parquet", ["id", "story"], list(enumerate(lines)))
    train("word-lm", tmp_path / "plain", "--data", plain, *word_lm.SMALL)
    train("word-lm", tmp_path / "table", "--data", table, *word_lm.SMALL, "--text-column", "story")
    assert_same_bits(weights_of(tmp_path / "table"), weights_of(tmp_path / "plain"))
    inputs = save_table(tmp_path / "new.jsonl", ["text"], [["= the cat, ="]])
    cli("predict", tmp_path / "table", inputs, "--out", tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open() as file:
        [row] = csv.DictReader(file)
    assert row["sentence"] == "'= the cat, =" and float(row["log_probability"]) < 0


def test_a_stored_run_that_took_a_tables_lines_whole_still_does(tmp_path):
    table, run = transformer.write_pairs(tmp_path / "pairs.tsv", transformer.pairs(60)), tmp_path / "run"
    assert "--text-column" in train("autoencoder", run, "--data", table, *autoencoder.SMALL, status=2).err
    train("autoencoder", run, "--data", table, *autoencoder.SMALL, "--text-column", "0")
    expected, config = scores(run), run / "config.toml"
    config.write_text(re.sub(r"(?m)^text.column = .*$", "", config.read_text()))
    assert "text_column =" not in config.read_text() and scores(run) == expected


def test_skipping_bad_pairs_gives_the_run_of_the_clean_ones(tmp_path):
    rows, long = transformer.pairs(30), ("a " * 9, "A")
    flags = [*transformer.SMALL, "--max-length", 8]
    for name, extra in {"clean": [], "dirty": [("", "A"), long, ("a", "b", "c")]}.items():
        for part in ("train", "valid", "test"):
            transformer.write_pairs(tmp_path / name / f"{part}.tsv", rows + extra)
    refusal = train("transformer", tmp_path / "run", "--data", tmp_path / "dirty", *flags, status=2).err
    assert "4 of 66 pairs cannot be used" in refusal and "--skip-bad" in refusal
    train("transformer", tmp_path / "a", "--data", tmp_path / "clean", *flags, "--vocab", vocabulary(tmp_path))
    flags += ["--vocab", vocabulary(tmp_path), "--skip-bad"]
    said = train("transformer", tmp_path / "b", "--data", tmp_path / "dirty", *flags).err
    assert "left out 4 of 66 pairs" in said and "left out 1 of 31 pairs" in said
    assert_same_bits(weights_of(tmp_path / "b"), weights_of(tmp_path / "a"))
    outputs = cli("predict", tmp_path / "b", long[0], "a b", "--skip-bad", "--scores").out.splitlines()
    assert [bool(line) for line in outputs] == [False, True]


def vocabulary(folder):
    return autoencoder.write_sentences(folder / "vocab.txt", "abcdéfABCDÉF")


def test_dim_pictures_of_16_bits_are_learnt_and_predicted(tmp_path):
    for index, (pixels, label) in enumerate(zip(*image.stripes(40), strict=True)):
        (tmp_path / f"data/={label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(260 + pixels.astype(np.uint16) // 2).save(tmp_path / f"data/={label}/{index}.png")
    said = cli("train", "image", "--data", tmp_path / "data", "--run", tmp_path / "run", *image.SMALL).err
    assert "from 260 to 374, where white is 65535" in said and scores(tmp_path / "run")["accuracy"] == 1
    (tmp_path / "data/broken.png").write_text("")
    cli("predict", tmp_path / "run", tmp_path / "data", "--skip-bad", "--out", tmp_path / "out.csv")
    _, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert len(rows) == 40 and all(label[0] == "'" and f"/{label[1:]}/" in path for path, label, _ in rows)
