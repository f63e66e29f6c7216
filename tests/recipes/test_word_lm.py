import json
import math
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import samplewise as sw
from samplewise.formats.language.vocabulary import Vocabulary
from samplewise.recipes import word_lm
from samplewise.recipes._shared.text import prediction
from samplewise.recipes._shared.text.generation import Sampling, draw, generate
from samplewise.recipes._shared.text.model import LanguageModel
from samplewise.recipes._shared.text.parts import frequencies, scored_text, training_text
from samplewise.recipes._shared.text.prediction import log_probabilities
from samplewise.recipes._shared.text.sampled_softmax import SampledSoftmax
from samplewise.recipes._shared.text.training import build_learners
from samplewise.recipes._shared.text.units import WORDS
from tests.recipes.tiny.word_lm import SMALL, SOUNDS, make, sentences
from tests.support import assert_same, assert_same_bits, cli, shared, weights_of

BEST_PERPLEXITY = 4 ** (1 / 5)  # one choice among four animals in five tokens


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return make(tmp_path_factory.mktemp("farm"))[0]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *flags)


def train(folder, *flags):
    cli("train", "word-lm", "--run", folder, *flags)
    return folder


def metrics_of(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


def new_run(data, **settings):
    return sw.Run(word_lm.Settings(data=data, **settings), data.parent / "unused", resumes=False)


def small_model(words=9, **options):
    torch.manual_seed(0)
    return LanguageModel(word_lm.Settings(width=5, dropout=0.0, **options), words).double()


def test_the_sampled_softmax_learns_the_language(run):
    metrics = metrics_of(run)
    assert metrics["perplexity"] == pytest.approx(BEST_PERPLEXITY, rel=0.08)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    assert metrics["unknown_rate"] == 0


@pytest.mark.parametrize("choices", [["--softmax", "full", "--embedding", 8], ["--no-tied", "--model", "gru"]])
def test_so_do_the_other_models(flags, tmp_path, choices):
    assert metrics_of(train(tmp_path, *flags, *choices))["perplexity"] == pytest.approx(BEST_PERPLEXITY, rel=0.08)


def test_the_sampled_loss_is_its_formula():
    model, shares = small_model(), np.arange(9, 0, -1) / 45
    hidden, targets = torch.randn(9, 5, dtype=torch.float64), torch.arange(9)
    softmax = SampledSoftmax(shares, draws=6, seed=0)
    drawn = softmax.candidates(step=3).tolist()
    assert 1 < len(drawn) < 9  # so that some targets are accidental hits, and some are not

    chances = torch.tensor(shares**0.75 / np.sum(shares**0.75))
    corrected = model.logits(hidden) - torch.log(1 - (1 - chances) ** 6)
    expected = [corrected[word, list({word, *drawn})].logsumexp(0) - corrected[word, word] for word in range(9)]
    assert_same(softmax.losses(model, hidden, targets, step=3), torch.stack(expected))


def test_the_expected_counts_are_those_of_the_draws():
    softmax = SampledSoftmax(np.array([0.7, 0.2, 0.09, 0.01]), draws=3, seed=0)
    counts = torch.cat([softmax.candidates(step) for step in range(3000)]).bincount()
    torch.testing.assert_close(counts.double() / 3000, softmax.log_expected_count.exp(), rtol=0, atol=0.025)


def test_an_update_touches_only_the_words_that_it_used():
    settings, words = word_lm.Settings(width=4, draws=10, batch=2, window=5, schedule="10 steps"), 50_000
    model = LanguageModel(settings, words, sparse=True)
    before = [table.detach().clone() for table in model.tables()]
    objective = word_lm.build_objective(settings, np.full(words, 1 / words))
    trainer = sw.Trainer(model, objective, build_learners(model, settings))
    trainer.fit(sw.Streams(np.arange(words), 2, 5), until="2 steps")
    for table, old in zip(model.tables(), before, strict=True):
        assert table.grad.is_sparse
        assert 0 < (table != old).any(1).sum() <= 2 * (2 * 6 + 10)


def test_any_split_gives_the_same_weights(flags, tmp_path):
    def weights(name, *more):
        brief = ["--until", "6 steps", "--max-grad-norm", 0.05, "--layers", 2, "--precision", "fp32"]
        return weights_of(train(tmp_path / name, *flags, *brief, *more))

    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)

    assert_close(weights("parts", "--dropout", 0, "--micro-batch", 2), weights("whole", "--dropout", 0))
    assert_close(weights("two", "--micro-batch", 2, "--workers", 2), weights("one", "--micro-batch", 2))


def test_text_as_people_save_it_gives_the_same_run(tmp_path):
    text = sentences(50)
    saved = unicodedata.normalize("NFD", text).replace("\n", " \r\n\r\n").replace(" loudly", "\tloudly").rstrip()
    (tmp_path / "clean.txt").write_text(text, encoding="utf-8")
    (tmp_path / "saved.txt").write_bytes(saved.encode("utf-16"))
    clean, other = (
        train(tmp_path / name, "--data", tmp_path / f"{name}.txt", *SMALL, "--until", "3 steps")
        for name in ("clean", "saved")
    )
    assert_same_bits(weights_of(other), weights_of(clean))
    assert metrics_of(other) == metrics_of(clean)


def test_one_file_is_cut_in_three_and_only_the_middle_is_counted(tmp_path):
    (tmp_path / "text.txt").write_text("first " * 10 + "middle " * 69 + "once " + "last " * 19)
    run = new_run(tmp_path / "text.txt", validation_share=0.1, test_share=0.2)
    vocabulary, training, validation = training_text(run, WORDS)
    assert vocabulary.tokens == ["<unk>", "<eos>", "middle"]
    assert validation.tolist() == [1] + [0] * 10
    assert training.tolist() == [2] * 69 + [0]
    assert scored_text(run, WORDS).tolist() == [0] * 20 + [1]


def test_a_fixed_vocabulary_is_kept_with_the_run(flags, tmp_path):
    (tmp_path / "vocab.txt").write_text("loudly\nthe\nunicorn\n")
    run = train(tmp_path / "run", *flags, "--vocab", tmp_path / "vocab.txt", "--until", "1 step")
    (tmp_path / "vocab.txt").unlink()
    assert json.loads((run / "facts.json").read_text())["vocabulary"] == ["<unk>", "<eos>", "loudly", "the", "unicorn"]
    assert metrics_of(run)["unknown_rate"] == 2 / 5


def test_fine_tuning_keeps_the_vocabulary_of_the_first_run(flags, run, tmp_path):
    (tmp_path / "cows.txt").write_text("the cow moos loudly\n" * 30 + "a yak grunts\n" * 3)
    tuned = train(tmp_path / "run", *flags, "--data", tmp_path / "cows.txt", "--init-from", run, "--until", "1 step")
    train(tuned, "--until", "2 steps")
    assert cli("predict", tuned, "--prompt", "the dog", "--length", 2, "--top-k", 1).out == "the dog barks loudly\n"


def test_preparing_ten_times_the_text_costs_only_the_arrays(tmp_path):
    def overhead(lines):
        (tmp_path / "text.txt").write_text(("a b c d " * 25 + "\n") * lines)
        run = new_run(tmp_path / "text.txt")
        tracemalloc.start()
        try:
            frequencies(training_text(run, WORDS).training, 6)
            return tracemalloc.get_traced_memory()[1] - 1.1 * lines * (2 * 101 + 8)
        finally:
            tracemalloc.stop()

    # The smaller text already fills the buffers of fixed size: the encoding's sample, and two pieces of tokens.
    assert overhead(15_000) < overhead(1500) + 50_000


def test_the_penn_treebank_has_its_published_counts():
    run = new_run(shared("data", "ptb"))
    vocabulary, training, validation = training_text(run, WORDS)
    assert (len(vocabulary), len(training)) == (10_000, 929_589)
    assert (len(validation) - 1, len(scored_text(run, WORDS)) - 1) == (73_760, 82_430)


def test_sentences_are_scored_from_files_and_arguments(run, tmp_path):
    (tmp_path / "new.txt").write_text("the cat purrs loudly\n\nthe cat barks loudly\n")
    out = cli("predict", run, tmp_path / "new.txt", "the yak purrs loudly", "the cat purrs loudly").out
    header, right, wrong, unknown, again = (line.split("\t") for line in out.splitlines())
    assert header == ["log_probability", "perplexity", "tokens", "unknown", "sentence"]
    assert right == again
    assert float(right[0]) > float(wrong[0]) + 2
    assert float(right[1]) == pytest.approx(math.exp(-float(right[0]) / 5), abs=0.01)
    assert unknown[2:] == ["5", "1", "the yak purrs loudly"]
    assert "would be replaced" in cli("predict", run, tmp_path / "new.txt", "--out", tmp_path / "new.txt", status=2).err


def test_a_long_sentence_is_scored_whole_whatever_its_neighbours(monkeypatch):
    monkeypatch.setattr(prediction, "_WINDOW", 32)
    model, rows = small_model(), [[2, 3], [4, 5, 6, 0] * 30]
    expected = [
        -F.cross_entropy(model(torch.tensor([[1, *row]]))[0][0], torch.tensor([*row, 1]), reduction="sum")
        for row in rows
    ]
    padded = pad_sequence([torch.tensor([*row, 1]) for row in rows], batch_first=True)
    assert_same(log_probabilities(model, padded, end=1), torch.stack(expected).detach())


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_generating_a_token_at_a_time_is_one_pass_over_the_text(cell):
    model, vocabulary = small_model(model=cell), Vocabulary(["<unk>", "<eos>", *"abcdefg"])
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    prompt = torch.randint(2, 9, (1025,)).tolist()  # more than one window
    [added] = generate(model, vocabulary, prompt, Sampling(length=100))
    numbers = [vocabulary.numbers[token] for token in added]
    logits, _ = model(torch.tensor([[1, *prompt, *numbers[:-1]]]))
    logits[..., vocabulary.unknown] = -math.inf
    generator = torch.Generator().manual_seed(0)
    assert len(set(numbers)) > 3
    assert numbers == [int(draw(row, Sampling(), generator)) for row in logits[0, -100:].split(1)]


def test_a_prompt_is_continued(run, tmp_path):
    for animal, sound in SOUNDS.items():
        prompt = unicodedata.normalize("NFD", f"the {animal}")
        out = cli("predict", run, "--prompt", prompt, "--length", 4, "--temperature", 0).out
        assert out == f"the {animal} {sound} loudly\nthe\n"
    cli("predict", run, "--out", tmp_path / "new" / "text.txt", "--length", 50)
    text = (tmp_path / "new" / "text.txt").read_text(encoding="utf-8")
    assert len(text.split()) + text.count("\n") == 50 + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt does not exist"),
        (["a cat", "--prompt", "the"], "give one or the other"),
        (["--temperature", -1], "--temperature=-1.0 is out of range"),
        (["--top-k", 0], "--top-k=0 is out of range"),
        (["--out", "."], "is a folder"),
    ],
)
def test_mistakes_in_predict_are_explained(run, arguments, message):
    assert message in cli("predict", run, *arguments, status=2).err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.txt", b"one two\n", "too few for 32 lanes"),
        ("train.txt", b"one\ncaf\x81\n", "train.txt, line 2"),
        ("test.txt", b"one two\n", "none to train on"),
    ],
)
def test_bad_text_is_refused_before_a_run_is_made(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text)
    assert message in cli("train", "word-lm", "--data", tmp_path, "--run", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()
