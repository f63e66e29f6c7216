import gc
import json
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch

import samplewise as sw
from samplewise.formats.image.images import read_image
from samplewise.formats.language.songs import MOST_LINES, Song, read_song
from samplewise.recipes.lyrics import Settings, objective, outputs
from samplewise.recipes.lyrics.examples import Songs
from samplewise.recipes.lyrics.features import LINE_FEATURES, similarity_matrices
from samplewise.recipes.lyrics.model import PeriodicSegmenter, Segmenter
from tests.recipes.tiny.lyrics import SMALL, song, write_book, write_songs
from tests.support import assert_same, assert_same_bits, cli, weights_of

BRIEF = ("--until", "5 steps", "--dropout", 0, "--precision", "fp32")


def train(data, run, *flags, status=0):
    return cli("train", "lyrics", "--data", data, "--run", run, *SMALL, *flags, status=status)


def scores(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return write_book(tmp_path_factory.mktemp("lyrics") / "book")


@pytest.fixture(scope="module")
def trained(book):
    """The loss stays on a plateau for about 200 steps."""
    longer = ["--schedule", "500 steps", "--validate-every", "100 steps", "--dropout", 0, "--precision", "fp32"]
    train(book, book.with_name("run"), "--similarities", "string", "--no-line-features", "--model", "local", *longer)
    return book.with_name("run")


@pytest.fixture(scope="module")
def brief(book):
    train(book, book.with_name("brief"), *BRIEF)
    return book.with_name("brief")


@pytest.fixture(autouse=True)
def no_picture(monkeypatch):
    """Drawing takes longer than a short run."""
    monkeypatch.setattr(outputs, "draw", lambda *arguments: None)


def test_the_matrices():
    lines = ["Kitten!", "sitting", "KITTEN", "a mitten", "..."]
    string, rhyme, length = similarity_matrices(lines, ["string", "rhyme", "length"])
    assert string[0] == pytest.approx([1, 1 - 3 / 7, 1, 1 - 3 / 8, 0])
    assert rhyme[0].tolist() == [1, 0, 1, 1, 0]
    assert length[0] == pytest.approx([1, (7 / 8) ** 4, 1, (7 / 9) ** 4, (1 / 7) ** 4])


def test_the_matrix_alone_finds_a_chorus(trained):
    assert scores(trained)["f1"] > 0.9
    assert read_image(trained / "pictures" / "matrices.png").std() > 20


def test_line_features_find_what_the_matrix_cannot(tmp_path):
    for seed in range(30):
        stanzas = [stanza + "." for stanza in dict.fromkeys(song(seed).strip().split("\n\n"))]
        (write_songs(tmp_path / "data", []) / f"{seed}.txt").write_text("\n\n".join(stanzas), encoding="utf-8")
    train(tmp_path / "data", tmp_path / "run", "--schedule", "120 steps")
    result = scores(tmp_path / "run")
    assert (result["f1"], result["songs"]) == (1, 3)
    bare = scores(tmp_path / "run", "--no-punctuation")
    assert bare["f1"] < 1 == result["baseline_f1"] > bare["baseline_f1"]


def test_only_the_periodic_model_sees_the_features_of_distant_lines():
    batch = batch_of(0)
    changed = batch.features.clone()
    changed[0, 12] += 1
    for kind, sees in ((Segmenter, False), (PeriodicSegmenter, True)):
        model = network(kind)
        first, second = (model(batch.similarities, each, batch.counts)[0, 0] for each in (batch.features, changed))
        assert (first != second) == sees


def test_the_periodic_model_trains_on_every_other_song_without_its_marks(book, tmp_path):
    marked, plain = Song("", "Oh, no!\n\nyes\u201d."), Song("", "Oh, no\n\nyes")
    found = Songs([marked, marked], Settings(), half_bare=True).get_batch([0, 1])
    assert all(map(torch.equal, found, Songs([plain, marked], Settings()).get_batch([0, 1])))
    train(book, tmp_path, *BRIEF, "--model", "periodic")
    assert "periods" in weights_of(tmp_path)


def network(kind=Segmenter):
    sw.setup(0, device="cpu")
    return kind(3, LINE_FEATURES, window=3, filters=4, hidden=8, dropout=0).double()


def batch_of(*seeds):
    batch = Songs([Song("", song(seed).strip()) for seed in seeds], Settings()).get_batch(range(len(seeds)))
    return batch._replace(similarities=batch.similarities.double(), features=batch.features.double())


@pytest.mark.parametrize("kind", [Segmenter, PeriodicSegmenter])
def test_padding_changes_nothing(kind):
    model, batch = network(kind), batch_of(0, 1, 2)
    assert len(set(batch.counts.tolist())) == 3
    for seed, (logits, count) in enumerate(zip(model(*batch[:3]), batch.counts, strict=True)):
        assert_same(logits[:count], model(*batch_of(seed)[:3])[0])


def test_the_update_is_the_mean_over_gaps_however_the_songs_are_split():
    whole, split = network(), network()
    sw.Trainer(whole, objective, torch.optim.SGD(whole.parameters(), 0.1)).step(batch_of(0, 1, 2))
    sw.Trainer(split, objective, torch.optim.SGD(split.parameters(), 0.1)).step(batch_of(0), batch_of(1, 2))
    assert_same(split.state_dict(), whole.state_dict())


@pytest.mark.parametrize("split", [("--micro-batch", 1), ("--workers", 2)])
def test_any_split_gives_the_same_weights(book, brief, tmp_path, split):
    train(book, tmp_path, *BRIEF, *split)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(brief), rtol=0, atol=1e-4)


def test_text_as_people_save_it_gives_the_same_bits(book, brief, tmp_path):
    for number, file in enumerate(sorted(book.glob("*/*.txt"))):
        text = "\n" + unicodedata.normalize("NFD", file.read_text(encoding="utf-8")).strip().replace("\n\n", "\n \n\n")
        copy = write_songs(tmp_path / "data" / file.parent.name, []) / file.name
        copy.write_text(text, encoding=["utf-8-sig", "utf-16"][number % 2], newline="\r\n")
    train(tmp_path / "data", tmp_path / "run", *BRIEF)
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(brief))


def test_eval_counts_the_breaks_that_predict_writes(book, trained, tmp_path):
    book = shutil.copytree(book, tmp_path / "book")
    for seed, slip in {35: ("\n\n", "\n", 3), 36: ("\n", "\n\n", 1)}.items():
        (book / "test" / f"{seed}.txt").write_text(song(seed).replace(*slip), encoding="utf-8")
    cli("predict", trained, book / "test", "--out", tmp_path / "out")
    result = scores(trained, "--data", book, "--subset", "genre")
    for prefix, seeds in {"": range(34, 42), "genre=folk/": (36, 40)}.items():
        actual, predicted = (
            np.concatenate([read_song(folder / f"{seed}.txt").ends() for seed in seeds])
            for folder in (book / "test", tmp_path / "out")
        )
        hits = (actual & predicted).sum()
        expected = [
            hits / predicted.sum(),
            hits / actual.sum(),
            2 * hits / (actual.sum() + predicted.sum()),
            len(seeds),
        ]
        assert [result[prefix + name] for name in ("precision", "recall", "f1", "songs")] == pytest.approx(expected)
    assert len({0, result["precision"], result["recall"], 1}) == 4


def test_subsets(trained):
    assert scores(trained)["has_chorus=true/songs"] == 8
    assert scores(trained, "--subset", "Genre=Rock")["genre=rock/songs"] == 6
    assert "did you mean 'rock'" in cli("eval", trained, "--subset", "genre=rok", status=2).err
    assert "did you mean 'genre'" in cli("eval", trained, "--subset", "gnre", status=2).err


def test_predict_puts_the_breaks_back(trained, tmp_path):
    (tmp_path / "plain.txt").write_text(song(34).replace("\n\n", "\n"), encoding="utf-16")
    assert cli("predict", trained, tmp_path / "plain.txt").out == song(34)


@pytest.mark.parametrize("lines", [["la"], ["春の海", "🎵", "?"], ["la la"] * MOST_LINES], ids=len)
def test_predict_keeps_every_line_of_any_song(brief, tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    cli("predict", brief, tmp_path / "a.txt", "--out", tmp_path / "b.txt")
    assert read_song(tmp_path / "b.txt").lines() == lines


def test_predict_overwrites_no_song(book, trained, tmp_path):
    twins = [write_songs(tmp_path / name, [0]) / "0.txt" for name in "ab"]
    assert "which is an input" in cli("predict", trained, twins[0], "--out", tmp_path / "a", status=2).err
    assert "which is where" in cli("predict", trained, *twins, "--out", tmp_path / "out", status=2).err
    assert "give --out a folder" in cli("predict", trained, book / "test", status=2).err
    assert "names a file" in cli("predict", trained, *twins, "--out", tmp_path / "c.txt", status=2).err
    assert not (tmp_path / "out").exists()


def test_bad_data_and_settings(book, brief, tmp_path):
    run = tmp_path / "run"
    assert "give --data" in cli("train", "lyrics", "--run", run, status=2).err
    assert "give the folder" in train(book / "test" / "34.txt", run, status=2).err
    assert "no columns called lyrics" in train(book / "songs.jsonl", run, status=2).err
    assert "--context=1 is out of range" in train(book, run, "--context", 1, status=2).err
    assert "too few to hold out" in train(write_songs(tmp_path / "two", range(2)), run, status=2).err
    assert "add the training songs" in train(write_songs(tmp_path / "only/test", [0]).parent, run, status=2).err
    assert "trained on other data" in train(book / "train", brief, *BRIEF, status=2).err
    assert not run.exists()


@pytest.mark.usefixtures("brief")  # so that imports do not count
def test_ten_times_the_songs_cost_little_more_than_their_text_once_the_cache_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr("samplewise.recipes.lyrics.examples._KEPT_BYTES", 20_000)
    monkeypatch.setattr("samplewise.recipes.lyrics.outputs.draw", lambda *_: None)  # its peak would hide the songs'

    def peak(count):
        data = write_songs(tmp_path / f"data{count}", range(count))
        gc.collect()
        tracemalloc.start()
        try:
            train(data, tmp_path / str(count), "--until", "1 step")
            return tracemalloc.get_traced_memory()[1], sum(file.stat().st_size for file in data.iterdir())
        finally:
            tracemalloc.stop()

    peak(30)  # pays for the imports
    # A song's matrices and features would take fifteen times its text.
    heap, text = -np.subtract(peak(60), peak(600))
    assert heap < 3 * text


def test_a_changed_folder_does_not_pass_for_the_test_part(tmp_path):
    songs = tmp_path / "songs"
    write_songs(songs, range(20))
    train(songs, tmp_path / "run", *BRIEF)
    for file in songs.glob("*.txt"):
        file.write_text(file.read_text() + "\nand one line more\n")
    assert "has changed since training" in cli("eval", tmp_path / "run", status=2).err
