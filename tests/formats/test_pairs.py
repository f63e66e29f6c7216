import gzip
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samplewise import UserError
from samplewise.formats import policy
from samplewise.formats.language.pairs import find_pairs
from tests.formats.table_files import FORMATS, save_table
from tests.support import shared

PAIRS = [("a café", "ein Café"), ('say "hi"', '"hallo"'), ("two\u2028dogs", "zwei Hunde")]
TABLE = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
ENGLISH, GERMAN = ("".join(f"{text}\n" for text in side) for side in zip(*PAIRS, strict=True))
SAVED_AS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
}
SEEDED = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(folder, files, sides=None, data=""):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return {
        part: [(source.text, target.text) for holder in holders for source, target in holder]
        for part, holders in find_pairs(folder / data, sides).items()
    }


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_text_as_people_save_it_gives_the_same_pairs(tmp_path, save):
    files = {"train.tsv": save(TABLE), "val.src": save(ENGLISH), "val.tgt": GERMAN}
    files |= {"test.src": save(ENGLISH), "test.tgt": save(GERMAN)}
    assert read(tmp_path, files) == {"train": PAIRS, "validation": PAIRS, "test": PAIRS}


@pytest.mark.parametrize(
    ("english", "german", "part"),
    [
        ("train.en", "train.de", "train"),
        ("test2016.de-en.en", "test2016.de-en.de", "test"),
        ("dev_EN.txt", "dev_DE.txt", "validation"),
        ("train/en.txt", "train/de.txt", "train"),
        ("corpus.en", "corpus.de", "all"),
    ],
)
def test_aligned_files_are_found_by_their_endings(tmp_path, english, german, part):
    files = {english: ENGLISH, german: GERMAN, german[:-2] + "fr": "un\n", "README.md": "words\n"}
    assert read(tmp_path, files, ("en", "de")) == {part: PAIRS}
    assert read(tmp_path, {}, ("de", "en"), data=english) == {"all": [pair[::-1] for pair in PAIRS]}


def test_a_tab_in_an_aligned_file_is_text(tmp_path):
    assert read(tmp_path, {"a.src": "x\ty\n", "a.tgt": "z\n"}) == {"all": [("x\ty", "z")]}


@pytest.mark.parametrize(
    ("text", "sides"),
    [
        ("Source\tTarget\na\tb\n", None),
        ("id\ttarget\tsource\n7\tb\ta\n", None),
        ("de\ten\tcredit\nb\ta\tx\n", ("en", "de")),
        ("b\ta\tx\n", ("2", "1")),
        (" a \tb\t\t\n\t\t\t\n", None),
    ],
)
def test_columns_are_chosen_by_header_or_number(tmp_path, text, sides):
    assert read(tmp_path, {"pairs.tsv": text}, sides) == {"all": [("a", "b")]}


@pytest.mark.parametrize("suffix", FORMATS)
def test_pairs_may_come_in_any_table(tmp_path, suffix):
    rows = [(number, target, source) for number, (source, target) in enumerate([*PAIRS, ("yes, no; or", "ja | nein")])]
    save_table(tmp_path / f"train.{suffix}", ["id", "DE", "en"], rows)
    assert read(tmp_path, {}, ("en", "de")) == {"train": [(source, target) for _, target, source in rows]}


def test_nested_pairs_are_found_by_their_languages_and_never_by_their_order(tmp_path):
    save_table(tmp_path / "train.parquet", ["translation"], [[{"en": "a", "de": "b"}]])
    assert read(tmp_path, {}, ("en", "de")) == {"train": [("a", "b")]}
    with pytest.raises(UserError, match=r"translation.de.*give --source and --target"):
        read(tmp_path, {})


def test_commas_delimit_only_a_csv_file(tmp_path):
    files = {"train.csv": '"a, b",c\n', "val.csv": "a, b\tc\n", "test.txt": "a, b\tc\t\nd, e\tf\n"}
    assert {pairs[0] for pairs in read(tmp_path, files).values()} == {("a, b", "c")}
    with pytest.raises(UserError, match="has no tab"):
        read(tmp_path, {"prose.txt": "Yes, he said\nNo, she said\n"}, data="prose.txt")


def test_a_stray_carriage_return_shifts_nothing(tmp_path):
    files = {"a.src": "a\rb\nc\nd\n", "a.tgt.gz": gzip.compress(b"A\nC\nD\rE\n")}
    assert read(tmp_path, files) == {"all": [("a b", "A"), ("c", "C"), ("d", "D E")]}


@pytest.mark.parametrize(
    ("name", "part"), [("newstest2013", "test"), ("tst2012", "test"), ("newsdev2016", "validation")]
)
def test_a_campaigns_held_out_set_is_not_trained_on(tmp_path, name, part):
    files = {"europarl-v7.de-en.en": "a\n", "europarl-v7.de-en.de": "b\n", f"{name}.en": "c\n", f"{name}.de": "d\n"}
    assert read(tmp_path, files, ("en", "de")) == {"train": [("a", "b")], part: [("c", "d")]}


def test_bad_pairs_are_reported_together_or_left_out_with_their_partners(tmp_path):
    files = {"a.src": b"1\n\n3\n\0\n5\n6\n", "a.tgt": "1\n2\n3\n4\n5\n\n"}
    with pytest.raises(UserError, match=r"(?s)3 of 6 pairs.*src, line 2.*src, line 4.*tgt, line 6.*--skip-bad"):
        read(tmp_path, files)
    with policy.reading(skip_bad=True):
        assert read(tmp_path, {}) == {"all": [("1", "1"), ("3", "3"), ("5", "5")]}
        with pytest.raises(UserError, match="no partner"):
            read(tmp_path, {"a.tgt": "1\n2\n"})


def test_a_spreadsheets_quoting_is_undone(tmp_path):
    files = {"train.tsv": 'a café\tein Café\n"say ""hi"""\t"""hallo"""\n', "test.tsv": '"a café"\t"ein Café"\n'}
    assert read(tmp_path, files) == {"train": PAIRS[:2], "test": PAIRS[:1]}


@pytest.mark.parametrize(
    ("name", "sides", "counts"),
    [("cmudict", None, [116_253, 4020, 13_379]), ("multi30k", ("en", "de"), [29_000, 1014, 1000])],
)
def test_the_public_sets_are_read_as_they_lie(name, sides, counts):
    parts = read(shared("data", name), {}, sides)
    assert [len(parts[part]) for part in ("train", "validation", "test")] == counts


@pytest.mark.parametrize(
    ("files", "sides", "message"),
    [
        ({"a.tsv": "a\tb\n\nc d\n"}, None, r"a.tsv, line 3: 'c d' has no tab"),
        ({"a.tsv": "a\tb\nc\td\te\n"}, None, r"a.tsv, line 2: it has 3 columns"),
        ({"a.tsv": "a\tb\tx\nc\td\te\tf\n"}, ("1", "2"), r"a.tsv, line 2: it has 4 columns"),
        ({"a.tsv": "a\tb\nc\t\n"}, None, r"a.tsv, line 2: the target, column 2, is empty"),
        ({"a.tsv": "a\tb\n"}, ("en", "de"), r"a.tsv, line 1: no columns are headed 'en' and 'de'"),
        ({"a.tsv": "source\ttarget\n"}, None, r"a.tsv has a header and no rows"),
        ({"a.tsv": b"a\tb\ncaf\x81\tc\n"}, None, r"a.tsv, line 2: column 4 is not UTF-8"),
        ({"a.tsv": "\n"}, None, r"a.tsv holds no text"),
        ({"a.src": "a\nb\nc\n", "a.tgt": "a\n"}, None, r"a.src, line 2: .* has 3 lines of text and .*a.tgt has 1"),
        ({"a.src": "a\nb\nc\n", "a.tgt": "a\n\nc\n"}, None, r"a.tgt, line 2: it is blank"),
        ({"a.src": "a\n\nc\nd\ne\n", "a.tgt": "a\nb\nc\n\ne\n"}, None, r"a.src, line 2: it is blank"),
        ({"train.en": "a\n", "train.de": "b\n"}, None, r"as in --source de --target en"),
        ({"corpus.en": "a\n", "corpus.de": "b\n"}, None, r"as in --source de --target en"),
        ({"train.en": "a\n", "train.de": "b\n"}, ("en", "fr"), r"train.en has no train.fr beside it"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, files, sides, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files, sides)


@SEEDED
@given(st.lists(st.sampled_from([b"a", b"src", b"tgt", b"\t", b"\n", b"\r", b'"', b" ", b"\xff", b"\0"])))
def test_any_table_gives_whole_pairs_or_a_clear_error(tmp_path, pieces):
    try:
        pairs = read(tmp_path, {"a.tsv": b"".join(pieces)})["all"]
    except UserError as error:
        assert "a.tsv" in str(error)
    else:
        assert pairs and all(text.strip() and "\t" not in text for pair in pairs for text in pair)


@SEEDED
@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=8))
def test_missing_text_never_shifts_the_pairs(tmp_path, present):
    present = [*present, (True, True)]
    source, target = ("".join(f"{n}\n" if row[side] else "\n" for n, row in enumerate(present)) for side in (0, 1))
    try:
        pairs = read(tmp_path, {"a.src": source, "a.tgt": target})["all"]
    except UserError as error:
        assert ", line " in str(error) and any(first != second for first, second in present)
    else:
        assert pairs == [(str(n), str(n)) for n, row in enumerate(present) if any(row)]
