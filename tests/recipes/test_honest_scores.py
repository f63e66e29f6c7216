"""What is held out, and which data a run takes for its own, in every recipe that cuts its splits."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import samplewise as sw
from samplewise.recipes._shared.language.splits import SPLITS, Questions
from samplewise.recipes._shared.splits import Pool
from tests.formats import nanopore_files
from tests.recipes import numbered, tiny
from tests.recipes.tiny import basecaller, char_lm, flow, image, llm, transformer, video, word_lm
from tests.support import cli, logged

NO_TEST_IS_CUT = ("acoustic", "speech-speaker", "transcribe", "basecaller")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def cuts(monkeypatch):
    """The pool and the splits of each `train`."""
    seen, cut, places = [], Pool.cut, Questions.places

    def watched(pool, **shares):
        seen.append((pool, cut(pool, **shares)))
        return seen[-1][1]

    def watched_rows(questions, rule):
        found = places(questions, rule)
        if not seen or seen[-1][0] is not questions:
            seen.append((questions, {split: np.flatnonzero(found == place) for place, split in enumerate(SPLITS)}))
        return found

    monkeypatch.setattr(Pool, "cut", watched)
    monkeypatch.setattr(Questions, "places", watched_rows)
    return seen


def train(recipe, flags, run="run", status=0):
    return cli("train", recipe, *flags, "--run", run, "--until", "1 step", "--validate-every", "9 steps", status=status)


def splits_of(pool, rows, run):
    """Return the split of each content, but for those that were moved to fill a split."""
    facts = json.loads((run / "facts.json").read_text())
    moved = (facts.get("hold_out") or facts["hold_outs"][0])["moved"]
    pairs = {(int(pool.keys[row]), split) for split in rows for row in rows[split]}
    assert len(pairs) == len(dict(pairs)), "copies lie on both sides"
    return len(pairs), {key: split for key, split in pairs if f"{key:016x}" not in moved}


@pytest.mark.parametrize("recipe", numbered.WRITERS)
def test_copies_stay_together_and_neither_order_nor_new_examples_move_any(recipe, tmp_path, cuts):
    train(recipe, numbered.write(recipe, tmp_path / "first", range(24)), "a")
    grown = random.Random(0).sample([*range(32), *range(12)], 44)
    train(recipe, numbered.write(recipe, tmp_path / "second", grown), "b")
    (count, before), (later_count, after) = splits_of(*cuts[0], tmp_path / "a"), splits_of(*cuts[1], tmp_path / "b")
    assert (count, later_count) == (24, 32) and len(cuts[1][1]["train"]) < 44
    common = before.keys() & after.keys()
    assert len(common) >= 20 and all(before[key] == after[key] for key in common)


@pytest.mark.parametrize("recipe", numbered.WRITERS)
def test_changed_data_get_neither_the_old_model_nor_a_score_on_what_it_learned(recipe, tmp_path, cuts, monkeypatch):
    data = tmp_path / "data"
    train(recipe, flags := numbered.write(recipe, data, range(24)))
    numbered.write(recipe, data, [*range(22), 122, 123])
    assert "trained on other data" in train(recipe, flags, status=2).err

    numbered.write(recipe, data, range(25))
    if recipe in NO_TEST_IS_CUT:
        assert re.search("no test|was trained on", cli("eval", "run", "--data", flags[1], status=2).err)
        return
    scored, to_score = [], Pool.to_score
    monkeypatch.setattr(
        Pool, "to_score", lambda pool, split: scored.append(pool.keys[rows := to_score(pool, split)]) or rows
    )
    said = cli("eval", "run", "--json")
    (pool, rows), metrics = cuts[0], json.loads(said.out)
    if recipe in numbered.LANGUAGE:
        grown, splits = cuts[-1]
        scored.append(grown.keys[splits["test"]])
        assert len(grown.keys) == 25 and re.search(rf"  test .* {len(scored[0])} (completions|pairs|prompts)", said.err)
    if recipe == "group-activity":  # it remembers its videos by name
        facts = json.loads((tmp_path / "run/facts.json").read_text())
        assert not {*facts["held_out_videos"]} & {*facts["training_videos"]}
    else:
        assert {*pool.keys[rows["test"]]} <= {*scored[0]} and not {*pool.keys[rows["train"]]} & {*scored[0]}
    bounded = [name.removesuffix("_low") for name in metrics if name.endswith("_low")]
    assert bounded or len(scored[0]) == 1
    assert all(metrics[f"{name}_low"] - 1e-6 <= metrics[name] <= metrics[f"{name}_high"] + 1e-6 for name in bounded)


@pytest.mark.parametrize("recipe", ["llm", "dpo", "grpo"])
def test_rows_that_are_all_alike_give_no_score_that_passes_for_a_held_out_one(recipe, tmp_path):
    flags, _ = tiny.make(recipe, tmp_path / "data")
    row = {"prompt": [{"role": "user", "content": "the cat says?"}], "chosen": "meow", "rejected": "moo"}
    llm.write_rows(tmp_path / "alike.jsonl", [row | {"completion": "meow"}] * 20)
    assert "without validation" in train(recipe, [*flags, "--data", "alike.jsonl"]).err
    assert "validation" not in {line["split"] for line in logged("run")}
    for split in ("validation", "test"):
        refusal = cli("eval", "run", "--split", split, status=2)
        assert not refusal.out and "too few different examples" in refusal.err
    unasked, asked = (json.loads(cli("eval", "run", "--json", *split).out) for split in ([], ["--split", "train"]))
    assert unasked == asked | {"split": "train"}
    assert cli("eval", "run").out.split()[:2] == ["split", "train"]


def test_other_initial_weights_never_get_the_old_model_back(tmp_path):
    flags = numbered.write("flow", tmp_path / "data", range(24))
    for seed in (1, 2):
        train("flow", [*flags, "--seed", seed], f"seed{seed}")
    train("flow", [*flags, "--init-from", "seed1"])
    assert "started from other weights" in train("flow", [*flags, "--init-from", "seed2"], status=2).err
    train("flow", [*flags, "--init-from", (tmp_path / "seed1").rename("moved")])
    assert "did not start from" in train("flow", [*flags, "--seed", 2, "--init-from", "moved"], "seed2", status=2).err


def with_sites(recipe, folder):
    """Return the flags for a table of 60 examples from 12 sites."""
    folder.mkdir()
    lines = []
    for number in range(60):
        values = np.random.default_rng(number).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(values).save(folder / f"{number}.png")
        cells = {"image": [f"{number}.png", number % 2], "flow": values[0, :2], "transformer": [f"w{number}", "x"]}
        lines.append(",".join(map(str, [*cells[recipe], number // 5])))
    header = {"image": "file,species", "flow": "a,b", "transformer": "source,target"}[recipe]
    (folder / "rows.csv").write_text("\n".join([f"{header},Site", *lines]))
    return ["--data", folder / "rows.csv", *{"image": image, "flow": flow, "transformer": transformer}[recipe].SMALL]


@pytest.mark.parametrize("recipe", ["image", "flow", "transformer"])
def test_one_flag_holds_out_whole_groups(recipe, tmp_path, cuts):
    flags = with_sites(recipe, tmp_path / "data")
    train(recipe, [*flags, "--group-by", "site"])
    sites = [{row // 5 for row in rows} for rows in cuts[0][1].values()]
    assert all(sites) and sum(map(len, sites)) == 12
    refusal = train(recipe, [*flags, "--group-by", "camera"], "other", status=2).err
    assert "camera" in refusal or "--label-column" in refusal


@pytest.mark.parametrize("recipe", numbered.LANGUAGE)
def test_the_same_flag_holds_out_whole_groups_of_prompts(recipe, tmp_path, cuts, monkeypatch):
    flags = [*numbered.write(recipe, tmp_path / "data", range(60)), "--test-share", 0.3]
    train(recipe, [*flags, "--group-by", "site"])
    sites = {split: {row // 5 for row in rows} for split, rows in cuts[0][1].items()}
    assert all(sites.values()) and sum(map(len, sites.values())) == 12 and len(sites["test"]) > 1
    assert "no example a 'camera'" in train(recipe, [*flags, "--group-by", "camera"], "other", status=2).err

    draws, interval = [], sw.interval
    monkeypatch.setattr(sw, "interval", lambda *rows, **how: draws.append(how["groups"]) or interval(*rows, **how))
    cli("eval", "run")
    assert draws and all({*map(int, groups)} == sites["test"] for groups in draws)


@pytest.mark.parametrize("recipe", ["word-lm", "char-lm", "llm"])
def test_running_text_that_has_grown_is_not_scored_whole(recipe, tmp_path):
    flags = {"word-lm": word_lm.SMALL, "char-lm": char_lm.SMALL}.get(recipe)
    flags = flags or numbered.write(recipe, tmp_path / "data", ())[2:]
    lines = [f"the {' '.join(str(number))} cows say moo\n" for number in range(200)]
    for name, some in {"first": lines[:150], "grown": lines[:160], "new": lines[150:]}.items():
        Path(f"{name}.txt").write_text("".join(some))
    train(recipe, ["--data", "first.txt", *flags])
    assert "was trained on, so its score would be too good" in cli("eval", "run", "--data", "grown.txt", status=2).err
    metrics = json.loads(cli("eval", "run", "--data", "new.txt", "--json").out)
    assert metrics["loss_low"] < metrics["loss"] < metrics["loss_high"]
    assert metrics["perplexity_high"] == pytest.approx(np.exp(metrics["loss_high"]))


def test_a_language_models_interval_is_that_of_its_documents_scored_one_by_one(tmp_path):
    train("llm", numbered.write("llm", tmp_path / "data", range(24)))

    def scores(numbers):
        data = numbered.write("llm", tmp_path / "new", numbers)[1]
        return json.loads(cli("eval", "run", "--data", data, "--json").out)

    alone, together = [scores([number]) for number in (100, 2000, 30000)], scores([100, 2000, 30000])
    expected = sw.interval("loss", [each["loss"] for each in alone])  # their answers are equally long
    assert {name: together[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert "loss_low" not in alone[0]


def test_a_group_is_known_however_it_is_typed_and_must_be_named_on_every_row(tmp_path):
    flags = [*with_sites("flow", tmp_path / "data"), "--group-by", "site"]
    keys, names = sw.HoldOut.keys(range(60)), [f"{row // 3}" for row in range(60)]
    rule = sw.HoldOut.cut(keys, validation=0.3, test=0.3, groups=names)
    typed = [(name, f"{name}.0", f"\xa0{name}.")[row % 3] for row, name in enumerate(names)]
    np.testing.assert_equal(rule.rows(keys, typed), rule.rows(keys, names))
    flags[1].write_text(flags[1].read_text().removesuffix("11"))
    assert "1 of 60 examples no 'site'" in train("flow", flags, status=2).err


@pytest.mark.parametrize("recipe", ["flow", "transformer", "autoencoder", "word-lm", *numbered.LANGUAGE])
def test_rows_that_a_table_marks_as_a_test_split_are_never_trained_on(recipe, tmp_path):
    flags = numbered.write(recipe, tmp_path / "data", ())[2:] if recipe in numbered.LANGUAGE else []
    rows = (f"{row},{row % 7},a,b,c,{['train', 'Test'][row % 2]}\n" for row in range(40))
    Path("all.csv").write_text("x,y,source,target,text,Split\n" + "".join(rows))
    assert "'split' with test and train rows" in train(recipe, ["--data", "all.csv", *flags], status=2).err


def test_listed_recordings_in_a_test_folder_and_a_speaker_in_another_case_are_held_out(tmp_path):
    flags = numbered.write("transcribe", tmp_path / "data", range(24))
    (tmp_path / "data/test").mkdir()
    names = [f"test/{row}.wav" if row < 5 else f"{row}.wav" for row in range(24)]
    for name in names[:5]:
        (tmp_path / "data" / Path(name).name).rename(tmp_path / "data" / name)
    speakers = ["bob"] * 18 + ["anna", "Anna"] * 3
    flags[1].write_text("audio,text,speaker\n" + "".join(map("{},ab,{}\n".format, names, speakers)))
    said = train("transcribe", [*flags, "--validation-speakers", "anna"]).err
    assert re.search(r"train +13 utterances.*\n +validation +6 utterances", said)
    assert "5 utterances" in cli("eval", "run").err


def test_words_that_are_all_right_still_get_a_wide_interval():
    assert sw.interval("word_error", [0] * 10, [4] * 10)["word_error_high"] == pytest.approx(0.2775, abs=1e-4)


def test_clips_of_unknown_recordings_get_no_score(tmp_path):
    data = numbered.write("video", tmp_path / "data", range(24))[1]
    said = train("video", ["--data", data, *video.SMALL[:-2]]).err
    assert "train       24 videos" in said and "validation  none" in said and "test        none" in said
    assert "--group-by file" in cli("eval", "run", status=2).err


def test_chunks_validate_only_by_whole_reads(tmp_path, cuts):
    chunks = [nanopore_files.squiggle(nanopore_files.random_letters(40, number), number) for number in range(60)]
    nanopore_files.write_chunks(tmp_path / "data", chunks)
    flags = ["--data", tmp_path / "data", *basecaller.SMALL]
    assert "reads are unknown" in train("basecaller", flags, "blind").err and not len(cuts[0][1]["validation"])
    (tmp_path / "data/summary.tsv").write_text(
        "read_id\tx\n" + "".join(f"r{row % 20}:{row}:3\t0\n" for row in range(60))
    )
    train("basecaller", flags)
    training, validation = ({row % 20 for row in cuts[1][1][split]} for split in ("train", "validation"))
    assert validation and not training & validation


@pytest.mark.parametrize("recipe", ["image", "video", "lyrics", "autoencoder"])
def test_a_test_split_is_found_at_any_depth(recipe, tmp_path):
    data, flags = tmp_path / "data", numbered.write(recipe, tmp_path / "data", range(24))[2:]
    numbered.write(recipe, tmp_path / "more", range(100, 106))
    for file in filter(Path.is_file, [*(tmp_path / "more").rglob("*")]):
        inside = f"{file.parent.name}/test/{file.name}" if recipe != "autoencoder" else "data/test-00000-of-00001.txt"
        (data / inside).parent.mkdir(parents=True, exist_ok=True)
        file.rename(data / inside)
    assert re.search(r"  test +6 ", train(recipe, ["--data", data, *flags]).err)
