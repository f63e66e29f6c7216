import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samplewise import UserError
from samplewise.formats import policy
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.corpus import characters, count_tokens, find_parts, read_corpus
from samplewise.formats.language.lines import text_lines
from samplewise.formats.language.vocabulary import SPECIALS, Vocabulary
from tests.formats.table_files import FORMATS, save_table

CLEAN = "the café is open\nzoë is here\nthe end\n"
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "blank lines at the ends": f"\n \n{CLEAN}\n\n".encode(),
    "all at once": unicodedata.normalize("NFD", CLEAN.rstrip()).replace("\n", "\r\n").encode("utf-16"),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def lines_in(file, split=str.split, **options):
    vocabulary = Vocabulary.from_counts(count_tokens([file], split))
    corpus = read_corpus([file], vocabulary, split, **options)
    return [vocabulary.decode(corpus[line]) for line in range(len(corpus))]


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it_reads_as_clean_text(tmp_path, form):
    file = save(tmp_path / "text.txt", SAVED[form])
    assert lines_in(file) == [line.split() for line in CLEAN.splitlines()]
    assert lines_in(file, characters, keep_blank=True) == [list(line) for line in CLEAN.splitlines()]


def test_blank_lines_between_others_count_only_on_request(tmp_path):
    file = save(tmp_path / "text.txt", "a\n\n\nb\n")
    assert lines_in(file, end=True) == [["a", "<eos>"], ["b", "<eos>"]]
    assert lines_in(file, keep_blank=True) == [["a"], [], [], ["b"]]


def texts_in(file, **options):
    bad = BadItems("lines")
    return [line.text for line in bad.settled(text_lines([file], bad, **options))]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_gives_its_text_column_and_is_never_prose(tmp_path, suffix):
    rows = [[1, 'He said, "no"; twice', "x"], [2, "", "y"], [3, "# text", "z"]]
    file = save_table(tmp_path / f"a.{suffix}", ["id", "Text", "other"], rows)
    assert texts_in(file) == ['He said, "no"; twice', "# text"]
    assert texts_in(file, column="other") == ["x", "y", "z"]
    with pytest.raises(UserError, match=r"is a table with no column called text.*--text-column"):
        texts_in(save_table(file, ["id", "review"], [[1, "good"]]))


@pytest.mark.parametrize(
    ("name", "content", "column", "texts"),
    [
        ("a.csv", 'text\n"a, b"\nc; d\n"e\n\nf"\n', None, ["a, b", "c; d", "e", "f"]),
        ("a.csv", "text\na, b\nc, d\n", None, ["a, b", "c, d"]),
        ("a.csv", "My reviews\n\nid;text\n1;a, b\n", None, ["a, b"]),
        ("a.tsv", "a, b\ntext\n", None, ["a, b", "text"]),
        ("a.tsv", "1\ta\n0\tb\n", "2", ["a", "b"]),
        ("a.tsv", "1\ta\n", "0", ["1\ta"]),
        ("a.txt", "id,text\n1,a\n", None, ["id,text", "1,a"]),
    ],
)
def test_delimited_text_is_split_only_where_it_is_a_table(tmp_path, name, content, column, texts):
    assert texts_in(save(tmp_path / name, content), column=column) == texts


def test_lines_that_are_no_text_are_reported_together_or_left_out(tmp_path):
    file = save(tmp_path / "a.txt", b"\xe9\nb\n\0\n")
    with pytest.raises(UserError, match=r"(?s)2 of 3 lines.*line 1: .*line 3: "):
        texts_in(file)
    with policy.reading(skip_bad=True):
        assert texts_in(file) == ["b"]


def test_a_text_cannot_spell_a_special_token(tmp_path):
    assert lines_in(save(tmp_path / "text.txt", "a <eos> <pad> <unk>")) == [["a", "<unk>", "<unk>", "<unk>"]]


def test_a_slice_of_lines_shares_the_tokens(tmp_path):
    file = save(tmp_path / "text.txt", CLEAN)
    corpus = read_corpus([file], Vocabulary.from_counts(count_tokens([file])))
    rest = corpus.lines(1, 3)
    assert rest.lengths.tolist() == [3, 2]
    assert rest[1].tolist() == corpus[2].tolist()
    assert np.shares_memory(rest.tokens, corpus.tokens)


def test_a_line_of_any_length_and_a_vocabulary_of_any_size_are_read_whole(tmp_path):
    words = [f"w{number}" for number in range(70_000)]
    file = save(tmp_path / "text.txt", " ".join(words))
    vocabulary = Vocabulary.from_counts(count_tokens([file]))
    assert vocabulary.decode(read_corpus([file], vocabulary)[0]) == words


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\n\nb caf\x81\n", r"text.txt, line 3: column 6 is not UTF-8"),
        ("a\n\nb c d e\n", r"text.txt, line 3: it has 4 tokens, and the limit is 3"),
        (" \n\n", "text.txt holds no text"),
    ],
)
def test_bad_text_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_corpus([save(tmp_path / "text.txt", content)], Vocabulary([*SPECIALS, "a"]), max_length=3)


def test_ten_times_the_text_costs_ten_times_the_tokens_and_no_more(tmp_path):
    line = " ".join(f"word{number}" for number in range(20)) + "\n"

    def overhead(lines):
        file = save(tmp_path / "text.txt", line * lines)
        tracemalloc.start()
        try:
            corpus = read_corpus([file], Vocabulary.from_counts(count_tokens([file])))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert corpus.tokens.nbytes == 2 * 20 * lines
        return peak - 1.07 * (corpus.tokens.nbytes + corpus.offsets.nbytes)  # a growing array keeps 1/16 spare

    assert overhead(20_000) < overhead(2_000) + 20_000


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["ptb.train.txt", "ptb.valid.txt", "ptb.test.txt", "README.md", "._ptb.test.txt"],
            {"train": ["ptb.train.txt"], "validation": ["ptb.valid.txt"], "test": ["ptb.test.txt"]},
        ),
        (
            ["Train/b.txt", "Train/a.txt", "dev/c.txt"],
            {"train": ["Train/a.txt", "Train/b.txt"], "validation": ["dev/c.txt"]},
        ),
        (["latest.txt", "plays/devil.TXT", "README.txt", "cover.png"], {"all": ["latest.txt", "plays/devil.TXT"]}),
        (["book.txt", "metadata.csv"], {"all": ["book.txt"]}),
        (["a.jsonl", "b.txt.gz"], {"all": ["a.jsonl", "b.txt.gz"]}),
        (["train.txt", "train.txt.gz", "testset.csv"], {"train": ["train.txt"], "test": ["testset.csv"]}),
        (["news.txt", "newstest2013.txt"], {"train": ["news.txt"], "test": ["newstest2013.txt"]}),
        (["input.txt", "train.py", "train.bin"], {"all": ["input.txt"]}),
    ],
)
def test_parts_are_found_by_name(tmp_path, names, expected):
    for name in names:
        save(tmp_path / name, "a")
    assert find_parts(tmp_path) == {part: [tmp_path / name for name in files] for part, files in expected.items()}


def test_texts_that_a_chance_word_leaves_unread_are_named(tmp_path):
    for name in ("emma.txt", "dracula.txt", "the-great-train-robbery.txt"):
        save(tmp_path / name, "a")
    with pytest.warns(UserWarning, match="dracula.txt, emma.txt are not named train, valid or test"):
        find_parts(tmp_path)


@pytest.mark.parametrize(("name", "message"), [("cover.png", "holds no .txt"), ("train_dev.txt", "named as both")])
def test_a_folder_that_cannot_be_understood_is_refused(tmp_path, name, message):
    save(tmp_path / name, "a")
    with pytest.raises(UserError, match=message):
        find_parts(tmp_path)


def test_the_commonest_tokens_come_first_and_ties_go_by_spelling():
    counts = {"b": 2, "c": 9, "a": 2, "d": 1, "<unk>": 20}
    assert Vocabulary.from_counts(counts, min_count=2).tokens == [*SPECIALS, "c", "a", "b"]
    assert Vocabulary.from_counts(counts, specials=["<unk>"], max_size=3).tokens == ["<unk>", "c", "a"]
    with pytest.raises(UserError, match="lower --min-count"):
        Vocabulary.from_counts(counts, min_count=10)


def test_a_vocabulary_file_may_have_counts_and_list_the_specials(tmp_path):
    file = save(tmp_path / "vocab.txt", "the 12\r\n<unk>\r\n\r\ncafe\u0301\t3".encode("utf-16"))
    assert Vocabulary.read(file).tokens == [*SPECIALS, "the", "café"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nb\na\n", "line 3: 'a' is on line 1 too"), ("a\nnew york\n", "line 2: 'new york'"), ("<unk>", "no tokens")],
)
def test_a_bad_vocabulary_file_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        Vocabulary.read(save(tmp_path / "vocab.txt", content))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    content=st.binary(max_size=40) | st.text(max_size=40).map(str.encode),
    split=st.sampled_from([str.split, characters]),
)
def test_any_file_is_refused_or_its_vocabulary_can_be_saved_and_read_again(tmp_path_factory, content, split):
    folder = tmp_path_factory.getbasetemp()
    try:
        vocabulary = Vocabulary.from_counts(count_tokens([save(folder / "any.txt", content)], split))
    except UserError as error:
        assert "any.txt" in str(error)
    else:
        assert vocabulary.unknown not in read_corpus([folder / "any.txt"], vocabulary, split).tokens
        assert Vocabulary.read(save(folder / "vocab.txt", vocabulary.as_text())).tokens == vocabulary.tokens
