import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samplewise.errors import SamplewiseWarning, UserError
from samplewise.formats import policy
from samplewise.formats.language.songs import (
    MOST_CHARACTERS,
    MOST_LINES,
    Song,
    read_song,
    read_songs,
    read_tags,
)
from tests.formats.table_files import save_table
from tests.formats.test_scenes import seeded
from tests.support import shared

TEXT = "Près de l'eau,\n  où je rêve\n\nLa la\nla, la.\nÉté\n\nFin"


def write(path, content=TEXT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_blank_line_ends_a_stanza(tmp_path):
    song = read_song(write(tmp_path / "a.txt"))
    assert song.lines() == ["Près de l'eau,", "  où je rêve", "La la", "la, la.", "Été", "Fin"]
    assert song.ends() == [False, True, False, False, True]


@seeded
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n\n", " \t\n"]),
    blank=st.sampled_from(["\n\n", "\n\n\n\n", "\n \n", "\n\u00a0\n", "\n\u200b\n"]),
    margins=st.tuples(*[st.sampled_from(["", "\n", "\n\n\n"])] * 2),
    form=st.sampled_from(["NFC", "NFD"]),
)
def test_text_as_people_save_it_is_the_same_song(tmp_path, encoding, newline, blank, margins, form):
    text = TEXT.replace("\n\n", blank).join(margins).replace("\n", newline)
    assert read_song(write(tmp_path / "a.txt", unicodedata.normalize(form, text).encode(encoding))).text == TEXT


@seeded
@given(start=st.integers(0, 60), length=st.integers(0, 60), noise=st.binary(max_size=8))
def test_any_bytes_give_a_song_or_name_the_file(tmp_path, start, length, noise):
    file = write(tmp_path / "a.txt", TEXT.encode()[:start] + noise + TEXT.encode()[start + length :])
    try:
        song = read_song(file)
    except UserError as error:
        assert str(file) in str(error)
    else:
        assert len(song.ends()) + 1 == len(song.lines()) and all(map(str.strip, song.lines()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\nдляшли\n".encode("cp1251"), "a.txt, line 2: column 1 is not UTF-8"),
        (" \n\n", "a.txt holds no lyrics"),
        ("one\n\n" + "a" * (MOST_CHARACTERS + 1), "a.txt, line 3: it has 1,001 characters"),
        ("la\n" * (MOST_LINES + 1), "a.txt, line 513: a song may have 512 lines"),
    ],
    ids=["code page", "empty", "long line", "long song"],
)
def test_bad_songs(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_song(write(tmp_path / "a.txt", content))


def test_parts_are_found_in_any_spelling(tmp_path):
    for name in ("Training/rock/b.TXT", "Training/a.txt", "Training/._a.txt", "dev/c.txt", "notes/d.txt"):
        write(tmp_path / name)
    with pytest.warns(SamplewiseWarning, match=r"left out the folders \['notes'\]"):
        assert read_songs(tmp_path) == {
            "train": [Song("a", TEXT), Song("rock/b", TEXT)],
            "validation": [Song("c", TEXT)],
        }
    assert list(read_songs(tmp_path / "Training")) == ["train"]
    write(tmp_path / "valid/e.txt")
    with pytest.raises(UserError, match="holds both dev and valid"):
        read_songs(tmp_path)


def test_tags_come_from_folders_and_the_list(tmp_path):
    songs = [Song("Rock/a", TEXT), Song("7", TEXT)]
    write(tmp_path / "songs.jsonl", '{"ID": "a.txt", "Mood": ["Sad", "slow"]}\n\n{"id": 7, "mood": "sad "}\n{"id": 8}')
    assert read_tags(tmp_path, songs) == {
        "folder": {"rock": {"Rock/a"}},
        "mood": {"sad": {"Rock/a", "7"}, "slow": {"Rock/a"}},
    }
    write(tmp_path / "songs.jsonl", '[{"id": 7, "mood": "sad", "genre": ""}]')
    assert read_tags(tmp_path, songs[1:]) == {"mood": {"sad": {"7"}}}
    write(tmp_path / "songs.jsonl", '{"id": 7}\n{"mood": "sad"}')
    with pytest.raises(UserError, match=r"songs\.jsonl, line 2: this is not a JSON object with an id"):
        read_tags(tmp_path, songs)


def test_the_hymns_agree_with_their_list():
    root = shared("data", "hymns")
    records = map(json.loads, (root / "songs.jsonl").read_text(encoding="utf-8").splitlines())
    listed = {each["id"]: [len(stanza["lines"]) for stanza in each["stanzas"]] for each in records}
    songs = [song for part in read_songs(root).values() for song in part]
    assert {song.name: [stanza.count("\n") + 1 for stanza in song.text.split("\n\n")] for song in songs} == listed


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
def test_songs_may_be_the_rows_of_a_table(tmp_path, suffix):
    rows = [["b", "one\ntwo\n\nthree", "train"], ["a", "four", "dev"], ["c", "", "train"], ["d", "five", "later"]]
    table = save_table(tmp_path / f"songs.{suffix}", ["Title", "Lyrics", "split"], rows)
    with pytest.raises(UserError, match=r"(?s)2 of 4 songs.*holds no lyrics.*'later' is unknown"):
        read_songs(table)
    with policy.reading(skip_bad=True):
        assert read_songs(table) == {"train": [Song("b", "one\ntwo\n\nthree")], "validation": [Song("a", "four")]}
