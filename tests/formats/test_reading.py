"""What all readers share: text, packing, limits, bad items, and saying what was read."""

import bz2
import gzip
import io
import lzma
import pickle
import wave

import numpy as np
import pytest

from samplewise.errors import UserError, require
from samplewise.formats import limits, policy
from samplewise.formats.arrays import read_npz
from samplewise.formats.bad_items import BadItems
from samplewise.formats.kinds import misnamed
from samplewise.formats.paths import files_under
from samplewise.formats.summary import counted, listed, say_read
from samplewise.formats.text import lines_or_errors, read_lines


@pytest.fixture
def save(tmp_path):
    def save(content, name="file.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["a", "é\nb", "“Hi” there\nyou", "Я a cat sat", "\x1b[0m ~{red~} +AGE-", "😀 to you"])
def test_unicode_opens_in_every_encoding(save, text, encoding):
    is_too_short_to_tell = encoding.endswith("e") and len(text) < 5  # UTF-16 without a byte-order mark
    with policy.reading(encoding=encoding if is_too_short_to_tell else None):
        assert list(read_lines(save(text.encode(encoding)))) == text.split("\n")


@pytest.mark.parametrize(
    "line", [",°C,µm", "°C,°C,°F", "Temp °C,Cond µS", "1\xa0234;5,2", "año", "réseau,métier", "„groß“", "€", "Þór"]
)
def test_excels_western_code_page_opens_among_any_amount_of_numbers(save, line):
    lines = ["1.5,2.5"] * 3 + [line] + ["1.5,2.5"] * 1000
    assert list(read_lines(save("\r\n".join(lines).encode("cp1252")))) == lines


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("путь,метка", "cp1251"), ("βάθος", "cp1253"), ("名前と値", "cp932"), ("名称,深度", "gbk"), ("이름", "cp949")],
)
def test_another_alphabet_is_refused_until_its_encoding_is_named(save, line, encoding):
    lines = ["1.5,2.5", line] + ["1.5,2.5"] * 1000
    path = save("\r\n".join(lines).encode(encoding))
    with pytest.raises(UserError, match=r"line 2.*--encoding"):
        list(read_lines(path))
    with policy.reading(encoding=encoding):
        assert list(read_lines(path)) == lines


def test_a_stray_byte_spoils_only_its_own_line(save):
    before, damaged, after = lines_or_errors(save("é, à\n".encode() + b"caf\xe9\n" + "ü".encode()))
    assert (before, after) == ("é, à", "ü")
    assert "line 2: column 4 is not UTF-8" in str(damaged)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("a\rb\nc\n", ["a b", "c"]),
        ("a\r\nb\rc\r\nd\n", ["a", "b c", "d"]),
        ("a\r\r\nb\r\r\n", ["a", "b"]),
        ("a\rb\rc\n", ["a", "b", "c"]),
        ("a\rb", ["a", "b"]),
    ],
)
def test_a_carriage_return_ends_a_line_only_where_that_is_usual(save, text, lines):
    assert list(read_lines(save(text))) == lines


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_packed_text_opens_under_any_name_unless_it_is_cut(save, pack):
    packed = pack("é\nb\n".encode("utf-16"))
    assert list(read_lines(save(packed))) == ["é", "b"]
    with pytest.raises(UserError, match=r"file\.txt is a truncated or damaged"):
        list(read_lines(save(packed[:-4])))


def test_a_file_in_another_format_is_called_what_it_is(save):
    array, sound = io.BytesIO(), io.BytesIO()
    np.save(array, [1])
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
    for content, kind in [(array.getvalue(), "NumPy"), (sound.getvalue(), "WAV"), (pickle.dumps([1], 4), "pickle")]:
        with pytest.raises(UserError, match=f"file.txt is .*{kind}.*, not text"):
            list(read_lines(save(content)))
    assert "is a web page, not a video" in str(misnamed(save("<!DOCTYPE html>"), "a video"))
    assert misnamed(save(sound.getvalue()), "an audio file") is None
    assert list(read_lines(save("BMW and ID3"))) == ["BMW and ID3"]


def test_the_flag_raises_each_limit_as_far_as_the_message_says(save, monkeypatch):
    monkeypatch.setattr(limits, "_UNPACKED", 1000)
    path = save(gzip.compress(b"a" * 1_000_000))
    for read in (
        lambda: list(read_lines(path)),
        lambda: limits.check_pixels(path, 10**9),
        lambda: limits.parse_json("[" * 150 + "]" * 150, path),
    ):
        with pytest.raises(UserError, match=r"file\.txt.*--raise-limits \d+") as refusal:
            read()
        with policy.reading(raise_limits=float(str(refusal.value).split()[-3])):
            read()


def test_archives_and_folders_have_limits_too(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_UNPACKED", 1000)
    np.savez_compressed(tmp_path / "zeros.npz", a=np.zeros(10**5))
    with pytest.raises(UserError, match=r"zeros\.npz unpacks to 800,128 bytes"):
        read_npz(tmp_path / "zeros.npz")
    tmp_path.joinpath(*"a" * 101).mkdir(parents=True)
    with pytest.raises(UserError, match="nested 101 levels"):
        files_under(tmp_path)


def test_brackets_in_a_string_are_no_nesting():
    assert limits.parse_json('["\\"' + "[" * 500 + '"]', "here") == ['"' + "[" * 500]


def whole_numbers(words):
    bad, numbers = BadItems("words"), []
    for word in words:
        with bad.catching():
            if not word.isdigit():
                raise UserError(f"{word} is no number")
            numbers.append(int(word))
    bad.settle(len(words))
    return numbers


def test_bad_items_are_all_reported_or_left_out_and_counted_once(capsys):
    with pytest.raises(UserError, match=r"2 of 3 words .*\n  a is no number\n  b is no number\n.*--skip-bad"):
        whole_numbers("a1b")
    with policy.reading(skip_bad=True):
        assert whole_numbers("a1b") == whole_numbers("a1b") == [1]
        with pytest.raises(UserError, match="none of the 2 words"):
            whole_numbers("ab")
    assert capsys.readouterr().err == "left out 2 of 3 words:\n  a is no number\n  b is no number\n"


def test_a_missing_library_is_no_bad_item():
    with pytest.raises(UserError, match="install"), BadItems("pictures").catching():
        require("no_such_module", extra="image")


@pytest.mark.parametrize(
    ("rank", "said"), [("0", "read data\n  train    2,000 rows from a.csv\n  classes  a, '\\x1b'\n"), ("1", "")]
)
def test_the_first_worker_says_what_was_read(capsys, monkeypatch, rank, said):
    monkeypatch.setenv("RANK", rank)
    with policy.reading():
        say_read("data", {"train": counted(2000, "rows", ["a.csv"]), "test": "", "classes": listed(["a", "\x1b"])})
    assert capsys.readouterr() == ("", said)
