import json
import re
import unicodedata

import numpy as np
import pytest
import torch
from rapidfuzz.distance import Levenshtein

import samplewise as sw
from samplewise.formats.language.corpus import Corpus
from samplewise.recipes._shared.sentences.rows import END, PAD, START
from samplewise.recipes.autoencoder.editor import Editor, Edits, filled, swapped_back
from samplewise.recipes.autoencoder.model import Autoencoder, BandedSoftmax, FinalStateAutoencoder
from samplewise.recipes.autoencoder.noise import corrupt
from samplewise.recipes.autoencoder.retrieval import nearest_by_words, share_found
from samplewise.recipes.autoencoder.scores import edits
from tests.recipes.tiny.autoencoder import SMALL, sentences, write_sentences
from tests.support import assert_same, assert_same_bits, cli, weights_of

BRIEF = ["--schedule", "6 steps", "--batch", 8, "--lr", 0.002, "--precision", "fp32"]


def train(data, run, *flags, status=0):
    return cli("train", "autoencoder", "--data", data, "--run", run, *SMALL, *flags, status=status)


def scores(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_sentences(tmp_path_factory.mktemp("text") / "sentences.txt", sentences(800))


@pytest.fixture(scope="module")
def trained(text):
    train(text, text.parent / "trained", "--schedule", "150 steps", "--batch", 32)
    return text.parent / "trained"


@pytest.fixture(scope="module")
def brief(text):
    train(text, text.parent / "brief", *BRIEF)
    return text.parent / "brief"


def test_words_are_omitted_and_swapped_at_the_rates_set():
    np.random.seed(0)
    words = np.arange(20_000)
    shorter, swapped = corrupt(words, omit=0.3, swap=0), corrupt(words, omit=0, swap=0.2)
    assert len(shorter) / len(words) == pytest.approx(0.7, abs=0.01) and (np.diff(shorter) > 0).all()
    assert (swapped != words).mean() == pytest.approx(0.2, abs=0.01) and np.abs(swapped - words).max() == 1
    assert (np.sort(swapped) == words).all()
    assert len(corrupt(words[:3], omit=0.9999, swap=1)) == 1


@pytest.mark.parametrize("words", [20, 500, 501, 2600])
def test_the_banded_softmax_is_a_distribution_whose_likeliest_word_is_found(words):
    torch.manual_seed(0)
    softmax, table = BandedSoftmax(words, 4).double(), torch.randn(words, 4).double()
    torch.nn.init.normal_(softmax.bands, std=3)
    states = 3 * torch.randn(8, 4).double()
    every = torch.stack([-softmax.losses(state.expand(words, -1), table, torch.arange(words)) for state in states])
    assert_same(every.exp().sum(1), torch.ones(8).double())
    every[:, [PAD, START]] = -torch.inf
    assert softmax.likeliest(states, table).tolist() == every.argmax(1).tolist()


@pytest.mark.parametrize("kind", [Autoencoder, FinalStateAutoencoder])
def test_an_embedding_ignores_padding_but_not_word_order(kind):
    model = kind(8, 4, 4).double()
    batch = model(torch.tensor([[4, 5, END, PAD, PAD], [5, 4, END, PAD, PAD]]))
    assert_same(batch[:1], model(torch.tensor([[4, 5, END]])))
    assert not torch.allclose(batch[0], batch[1], atol=1e-3)


def test_the_final_state_is_the_encoders_own(text, tmp_path):
    model, row = FinalStateAutoencoder(8, 4, 6), torch.tensor([[4, 5, END]])
    assert torch.equal(model(row), model.encoder(model.look_up(row))[1][0])
    train(text, tmp_path, *BRIEF, "--model", "final-state", "--recurrent-width", 12)
    cli("predict", tmp_path, "the old owl", "--out", tmp_path / "one.npy")
    assert np.load(tmp_path / "one.npy").shape == (1, 12)


def test_the_editors_labels_undo_the_noise():
    np.random.seed(0)
    original = list(range(4, 40))
    for _ in range(20):
        example = Edits(Corpus(np.array([*original, END]), np.array([0, 37])), omit=0.2, swap=0.5)[0]
        words, swaps, gaps = (torch.nn.functional.pad(torch.tensor(each), (0, 2))[None] for each in example)
        given = set(words[0].tolist())
        # Of several words in a row that were left out, the last comes back.
        expected = [word for word in original if word in given or word + 1 in given or word == 39]
        assert filled(swapped_back(words, 2.0 * swaps - 1), torch.eye(40)[gaps]) == [expected]


def test_the_editor_beats_copying_and_ignores_padding(text, tmp_path):
    train(text, tmp_path, "--model", "editor", "--schedule", "60 steps", "--batch", 32)
    found = scores(tmp_path, "--omit", 0, "--swap", 0.5)
    assert found["word_error"] < found["baseline_word_error"] / 4
    lines = ["the owl naïve eats", "a shy fox naps again"]
    assert cli("predict", tmp_path, *lines).out == "the naïve owl eats\na shy fox naps again\n"
    model, row = Editor(8, 4).double(), torch.tensor([[4, 5, END, PAD, PAD]])
    assert_same(model.edits(row)[1][:, :3], model.edits(row[:, :3])[1])


def test_edits_are_levenshteins():
    random = np.random.default_rng(0)
    for sizes in random.integers([[0, 0]] * 300, [[8, 8]] * 290 + [[150, 150]] * 10):
        output, original = (random.integers(3, size=size).tolist() for size in sizes)
        assert edits(output, original) == Levenshtein.distance(output, original)


def test_a_sentence_is_restored_the_same_whatever_rows_end_beside_it():
    torch.manual_seed(0)
    model, lengths = Autoencoder(12, 4, 4).double(), torch.randint(1, 9, (40, 1))
    rows = torch.randint(END + 1, 12, (40, 8)) * (torch.arange(8) < lengths)
    together = model.restore(rows)
    assert len({*map(len, together)}) > 3 and together == [model.restore(row[None])[0] for row in rows]


def test_the_baseline_is_the_cosine_of_word_counts_and_a_copy_counts_as_found():
    lines = Corpus(np.array([4, 5, 6, 7, END, 4, END, 4, END, 5, 5, 6, END]), np.array([0, 5, 7, 9, 13]))
    queries = [[7, 4, END], [4, END, PAD], [4, END], [6, 7, END]]
    found = nearest_by_words(queries[1:], lines, words=8)
    assert found.tolist() == [1, 1, 0]
    assert share_found(torch.cat([torch.tensor([0]), found]), lines) == 3 / 4


def test_it_restores_sentences_and_finds_their_originals(trained):
    noisy, clean = scores(trained, "--omit", 0.5), scores(trained, "--omit", 0, "--swap", 0)
    assert clean["retrieval_accuracy"] == clean["bag_of_words_retrieval_accuracy"] == 1
    assert clean["token_accuracy"] > 0.95 > noisy["token_accuracy"]
    assert 0.2 < noisy["retrieval_accuracy"] < 1
    assert cli("predict", trained, "naïve the owl eats", "", "a shy fox naps again").out == (
        "the naïve owl eats\n\na shy fox naps again\n"
    )


def test_training_shows_input_target_and_output(text, tmp_path):
    shown = train(text, tmp_path, *BRIEF, "--sample-every", "3 steps").err
    targets = re.findall(r"input   .+\ntarget  (.+)\noutput ", shown)
    assert len(targets) == 4 and set(targets) <= set(sentences(800))


def test_embeddings_have_a_row_for_each_sentence_in_order(trained, tmp_path):
    lines = ["a red cat sits again", "", "zebra", "my old dog naps"]
    done = cli("predict", trained, write_sentences(tmp_path / "in.txt", lines), "--out", tmp_path / "all.npy")
    assert "in.txt, line 3: 'zebra' is not in the vocabulary" in done.err and "4 lines give 3 rows" in done.err
    cli("predict", trained, lines[0], "--out", tmp_path / "one.npy")
    every = np.load(tmp_path / "all.npy")
    assert (every.shape, every.dtype) == ((3, 32), np.float32)
    np.testing.assert_allclose(every[:1], np.load(tmp_path / "one.npy"), atol=1e-4)


def test_nearest_lists_lines_by_cosine(trained, tmp_path):
    others = write_sentences(tmp_path / "others.txt", ["a red cat sits", "", "my old dog naps", "my old dog eats"])
    table = cli("predict", trained, "my old dog naps", "--nearest", others, "--top", 9).out
    _, *rows = (row.split("\t") for row in table.splitlines())
    assert rows[0] == ["my old dog naps", "1.0000", "3", "my old dog naps"]
    assert [row[2] for row in rows] == ["3", "4", "1"]


@pytest.mark.parametrize("split", [("--micro-batch", 3), ("--workers", 2)])
def test_any_split_gives_the_same_weights(text, brief, tmp_path, split):
    train(text, tmp_path, *BRIEF, *split)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(brief), rtol=0, atol=1e-4)


def test_text_as_people_save_it_gives_the_same_bits(brief, tmp_path):
    (tmp_path / "saved.txt").write_bytes(
        unicodedata.normalize("NFD", " \r\n\r\n".join(sentences(800))).encode("utf-16")
    )
    train(tmp_path / "saved.txt", tmp_path / "run", *BRIEF)
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(brief))
    assert scores(brief, "--data", tmp_path / "saved.txt") == scores(brief)


def test_held_out_sentences_are_not_trained_on_even_if_they_occur_twice(tmp_path):
    text = write_sentences(tmp_path / "words.txt", [f"word{number}" for number in range(100)] * 2)
    train(text, tmp_path / "run", *BRIEF)
    facts = json.loads((tmp_path / "run" / "facts.json").read_text())
    trained = sw.HoldOut(**facts["hold_out"]).rows(sw.HoldOut.keys(f"word{number}" for number in range(100)))["train"]
    assert 80 < len(trained) < 95 and set(facts["vocabulary"][4:]) == {f"word{number}" for number in trained}
    write_sentences(text, ["other", "words"])
    assert "has changed since training" in cli("eval", tmp_path / "run", status=2).err
    assert "all 2 examples are scored" in cli("eval", tmp_path / "run", "--data", text).err
    assert "too few to hold out" in train(text, tmp_path / "other", status=2).err
