"""`transformer --backbone`."""

import json
import shutil

import pytest
import torch

from tests.integrations.hub import tiny
from tests.recipes.tiny.llm import save_model
from tests.recipes.tiny.transformer import write_pairs
from tests.support import cli, weights_of

transformers = pytest.importorskip("transformers")
SOUNDS = [("cat", "meow"), ("the old dog", "woof woof"), ("a cow", "moo")]
FLAGS = ["--prefix", "sound: ", "--batch", 6, "--max-length", 8, "--lr", 0.02, "--validate-every", "100 steps"]


def save_t5(folder):
    words = sorted({"sound:", *" ".join(map(" ".join, SOUNDS)).split()})
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *(f"\u2581{word}" for word in words))]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    torch.manual_seed(0)
    tiny("Seq2SeqLM", "t5", dropout_rate=0.5).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    save_t5(folder / "t5")
    for part in ("train", "valid", "test"):
        write_pairs(folder / "data" / f"{part}.tsv", SOUNDS * 2)
    return folder


def train(folder, run, *flags, status=0):
    given = ["--data", folder / "data", "--backbone", folder / "t5", "--run", run]
    return cli("train", "transformer", *given, *FLAGS, *flags, status=status)


@pytest.fixture(scope="module")
def trained(folder):
    train(folder, folder / "run", "--schedule", "80 steps")
    return folder / "run"


def test_it_learns_what_the_backbone_did_not_know(trained):
    done = cli("eval", trained, "--json")
    assert json.loads(done.out)["sequence_error"] == 0
    assert "sequence_error 1 " in next(line for line in done.err.splitlines() if "before fine-tuning" in line)
    assert cli("predict", trained, "the old dog", "", "cat").out == "woof woof\n\nmeow\n"


def test_no_kernels_from_the_hub_replace_its_layers(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: pytest.fail("it would on a GPU"))
    train(folder, tmp_path / "run", "--until", "1 step")


def test_transformers_alone_gives_the_same_output_and_score_from_the_export(trained, tmp_path):
    cli("export", trained, "--out", tmp_path / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = tokenizer("sound: a cow", return_tensors="pt")
    found = model.generate(**inputs, num_beams=4, max_new_tokens=8, output_scores=True, return_dict_in_generate=True)
    text, score = cli("predict", trained, "a cow", "the old dog", "--scores").out.splitlines()[0].split("\t")
    assert text == tokenizer.decode(found.sequences[0], skip_special_tokens=True)
    assert float(score) == pytest.approx(float(found.sequences_scores[0]), abs=1e-3)


def test_any_micro_batch_and_a_resume_give_the_same_weights(folder, tmp_path):
    train(folder, tmp_path / "whole", "--optimizer", "sgd", "--until", "2 steps")
    for until in ("1 step", "2 steps"):
        train(folder, tmp_path / "split", "--optimizer", "sgd", "--until", until, "--micro-batch", 1)
    torch.testing.assert_close(weights_of(tmp_path / "split"), weights_of(tmp_path / "whole"))


def test_a_backbone_may_move_but_not_change(folder, trained, tmp_path):
    moved = shutil.copytree(folder / "t5", tmp_path / "moved")
    assert cli("predict", trained, "cat", "--backbone", moved).out == "meow\n"
    torch.manual_seed(1)
    tiny("Seq2SeqLM", "t5").save_pretrained(moved)
    assert "is not the model that" in cli("eval", trained, "--backbone", moved, status=2).err
    train(folder, tmp_path / "plain", "--prefix", "", "--until", "1 step")
    assert "name it with --backbone" in cli("eval", tmp_path / "plain", "--backbone", "None", status=2).err


def test_mistakes(folder, tmp_path):
    run, bare = tmp_path / "run", tmp_path / "bare"
    tiny("Seq2SeqLM", "t5").save_pretrained(bare)
    assert "tokenizer" in train(folder, run, "--backbone", bare, status=2).err
    assert "a llama model" in train(folder, run, "--backbone", save_model(tmp_path / "llama"), status=2).err
    assert "leave out --width" in train(folder, run, "--width", 64, status=2).err
    assert "give --backbone too" in train(folder, run, "--backbone", "None", status=2).err
    assert not run.exists()
