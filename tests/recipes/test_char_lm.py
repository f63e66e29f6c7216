import json
import math
import shutil

import pytest
import torch

import samplewise as sw
from samplewise.recipes import char_lm
from samplewise.recipes._shared.text.generation import Sampling, draw
from samplewise.recipes._shared.text.parts import scored_text, training_text, vocabulary_of
from samplewise.recipes._shared.text.units import CHARACTERS
from tests.recipes.tiny.char_lm import SMALL, make
from tests.recipes.tiny.word_lm import sentences
from tests.support import cli, shared, weights_of


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return make(tmp_path_factory.mktemp("farm"))[0]


@pytest.fixture(scope="module", params=["lstm", "gru"])
def run(flags, tmp_path_factory, request):
    return train(tmp_path_factory.mktemp("run"), *flags, "--model", request.param)


def train(folder, *flags):
    cli("train", "char-lm", "--run", folder, *flags)
    return folder


def test_it_learns_the_language(run):
    metrics = json.loads(cli("eval", run, "--json").out)
    assert metrics["loss"] < 2 * math.log(4) / 21  # a line of 21 characters has one choice among four
    assert metrics["bits_per_character"] == pytest.approx(math.log2(metrics["perplexity"]))


def test_prompts_are_continued(run, tmp_path):
    greedy = ["--length", 13, "--temperature", 0]
    assert cli("predict", run, "the dog", *greedy).out == "the dog barks loudly\n"
    (tmp_path / "prompt.txt").write_bytes("the cow moos loudly\r\nthe cat\r\n".encode("utf-16"))
    out = cli("predict", run, tmp_path / "prompt.txt", "--prompt", "the dog", *greedy).out
    assert out == "the cow moos loudly\nthe cat purrs loudly\n\nthe dog barks loudly\n"


def test_the_seed_fixes_the_text_and_the_top_one_is_greedy(run):
    def text(*options):
        return cli("predict", run, "--length", 150, *options).out

    assert text() == text("") != text("--seed", 1)
    assert text("--top-k", 1) == text("--temperature", 0) == text("--temperature", 1e-300)
    assert len(text("--count", 3)) == 3 * 151 + 2


def test_unknown_characters_are_shown_as_typed_and_never_generated(run):
    finished = cli("predict", run, "the ß☃", "--temperature", 100)
    assert "does not know 'ß', '☃'" in finished.err
    assert finished.out.startswith("the ß☃")
    assert "<unk>" not in finished.out


def test_draws_follow_the_temperature_among_the_top_k():
    logits = torch.tensor([1.0, 3.0, 0.5, 2.0]).log().expand(20_000, -1)
    drawn = draw(logits, Sampling(temperature=0.5, top_k=3), torch.Generator().manual_seed(0))
    shares = drawn.flatten().bincount() / len(logits)
    assert shares[2] == 0
    torch.testing.assert_close(shares, torch.tensor([1, 9, 0, 4]) / 14, rtol=0, atol=0.01)


def test_samples_are_printed_and_leave_the_run_as_it_is(flags, tmp_path):
    short = ["train", "char-lm", *flags, "--until", "4 steps", "--dropout", 0.3, "--run"]
    quiet = cli(*short, tmp_path / "quiet", "--sample-every", "None")
    chatty = cli(*short, tmp_path / "chatty", "--sample-every", "1 step")
    assert len(chatty.err) > len(quiet.err) + 3 * 200
    torch.testing.assert_close(weights_of(tmp_path / "chatty"), weights_of(tmp_path / "quiet"), rtol=0, atol=0)


def test_any_split_gives_the_same_weights(flags, tmp_path):
    def weights(name, *more):
        return weights_of(train(tmp_path / name, *flags, "--until", "6 steps", "--precision", "fp32", *more))

    whole = weights("whole")
    torch.testing.assert_close(weights("parts", "--micro-batch", 3), whole, rtol=0, atol=2e-5)
    torch.testing.assert_close(weights("two", "--workers", 2), whole, rtol=0, atol=2e-5)


def test_a_text_that_has_changed_is_noticed(tmp_path):
    text = tmp_path / "farm.txt"
    text.write_text(sentences(50), encoding="utf-8")
    run = train(tmp_path / "run", "--data", text, *SMALL, "--until", "2 steps")
    moved = shutil.copy(text, tmp_path / "moved.txt")
    expected = cli("eval", run).out

    text.write_text(sentences(50, seed=1), encoding="utf-8")
    assert "other data" in cli("train", "char-lm", "--run", run, "--until", "3 steps", status=2).err
    assert "is not the text" in cli("eval", run, status=2).err
    assert cli("eval", run, "--data", moved).out == expected
    other = cli("eval", run, "--data", text)
    assert "so all of its" in other.err
    assert other.out != expected


def test_a_run_may_use_all_of_its_text(flags, tmp_path):
    run = train(tmp_path, *flags, "--validation-share", 0, "--test-share", 0, "--until", "2 steps")
    assert "was trained on all of" in cli("eval", run, status=2).err
    assert cli("predict", run, "the").out.startswith("the")


def test_the_test_part_of_tiny_shakespeare_is_its_customary_last_tenth(tmp_path):
    file = shared("data", "tiny_shakespeare", "input.txt")
    run = sw.Run(char_lm.Settings(data=file), tmp_path, resumes=False)
    text = training_text(run, CHARACTERS)
    assert len(text.training) + len(text.validation) - 1 == 1_003_854
    assert CHARACTERS.join(vocabulary_of(run).decode(scored_text(run, CHARACTERS)[1:])) == file.read_text()[1_003_854:]
