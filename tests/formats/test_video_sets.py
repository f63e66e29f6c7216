import pytest

from samplewise.errors import SamplewiseWarning, UserError
from samplewise.formats import policy
from samplewise.formats.video.video_lists import Video
from samplewise.formats.video.video_sets import read_video_set
from tests.formats.table_files import save_table
from tests.support import shared


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(folder, text, encoding="utf-8"):
    touch(folder, "v/a.mp4", "v/b.mp4")
    (folder / "list.csv").write_text(text, encoding=encoding, newline="")
    return read_video_set(folder / "list.csv")


def test_class_folders_with_parts_and_groups(tmp_path):
    touch(tmp_path, "Train/run/ann/1.MP4", "Train/sit/2.avi", "Train/sit/.DS_Store", "val/sit/3.mkv")
    assert read_video_set(tmp_path) == {
        "train": [Video(tmp_path / "Train/run/ann/1.MP4", "run", "ann"), Video(tmp_path / "Train/sit/2.avi", "sit")],
        "validation": [Video(tmp_path / "val/sit/3.mkv", "sit")],
    }


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "train/1.mp4", "car/2.mp4")
    assert [video.label for video in read_video_set(tmp_path)["train"]] == ["car", "train"]


def test_what_is_left_out_is_named(tmp_path):
    touch(tmp_path, "run/1.mp4", "stray.mp4")
    with pytest.warns(SamplewiseWarning, match="stray.mp4"):
        read_video_set(tmp_path)
    (tmp_path / "clips.csv").write_text("path,label\nstray.mp4,sit\n")
    with pytest.warns(SamplewiseWarning, match="does not list, such as .*1.mp4"):
        assert read_video_set(tmp_path) == {"train": [Video(tmp_path / "stray.mp4", "sit")]}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\nv/a.mp4,run\nv/b.mp4,sit\n", "utf-8"),
        ("sep=;\r\nClass;File name;note\r\nrun;v\\a.mp4;x\r\n;;\r\nsit;v\\b.mp4\r\n", "utf-8-sig"),
        ('My clips\n\n"path"\t"label"\n"v/a.mp4"\trun \nv/b.mp4\tsit', "utf-16"),
        ("v/a.mp4,run\nv/b.mp4,sit\n", "utf-8"),
        ("# a comment\nv/a.mp4 run\nv/b.mp4  sit\n", "utf-8"),
    ],
)
def test_lists_as_people_save_them(tmp_path, text, encoding):
    expected = [Video(tmp_path / "v/a.mp4", "run"), Video(tmp_path / "v/b.mp4", "sit")]
    assert listed(tmp_path, text, encoding) == {"train": expected}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("v/c.mp4,run,train", "there is no file"),
        ("file:///v/b.mp4,run,train", "only local files"),
        ("v/b.mp4,,train", "the label is missing"),
        ("v/b.mp4,run", "the split is missing"),
        ("v/b.mp4,run,tset", "did you mean 'test'"),
        ("v/../v/a.mp4,run,test", "also on line 2"),
        ("v/b.mp4,Run,test", "is spelled 'run' on line 2"),
        ("v/b.mp4,run,fast,test", "has 4 cells"),
        ('v/b.mp4,"run,test', "check its quotes"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=f"list.csv, line 3: .*{message}"):
        listed(tmp_path, f"path,label,split\nv/a.mp4,run,train\n{row}\n")


def test_bad_rows_are_listed_together_or_left_out(tmp_path):
    text = "path,label\nv/lost.mp4,run\nv/a.mp4,run\nv/b.mp4,\n"
    with pytest.raises(UserError, match=r"(?s)2 of 3 rows.*line 2.*line 4"):
        listed(tmp_path, text)
    with policy.reading(skip_bad=True):
        assert listed(tmp_path, text) == {"train": [Video(tmp_path / "v/a.mp4", "run")]}


@pytest.mark.parametrize("suffix", ["tsv.gz", "jsonl", "parquet", "xlsx"])
def test_a_list_may_be_any_table(tmp_path, suffix):
    touch(tmp_path, "a.mp4")
    save_table(path := tmp_path / f"list.{suffix}", ["label", "path"], [[7, "a.mp4"]])
    assert read_video_set(path) == {"train": [Video(tmp_path / "a.mp4", "7")]}


def test_the_rarer_spelling_is_the_bad_one(tmp_path):
    touch(tmp_path, "v/c.mp4")
    with policy.reading(skip_bad=True):
        videos = listed(tmp_path, "v/a.mp4,Run\nv/b.mp4,run\nv/c.mp4,run\n")["train"]
    assert [video.path.stem for video in videos] == ["b", "c"]


def test_unknown_columns_are_not_guessed(tmp_path):
    with pytest.raises(UserError, match="no columns called path and label"):
        listed(tmp_path, "where,what\nv/a.mp4,run\n")


def test_a_group_on_both_sides_is_named(tmp_path):
    with pytest.warns(SamplewiseWarning, match="'ann' is in both train and test"):
        listed(tmp_path, "path,label,split,group\nv/a.mp4,run,train,ann\nv/b.mp4,run,test,ann\n")


def test_arid_is_read_with_its_groups():
    parts = read_video_set(shared("data", "arid_actions"))
    assert {name: len(part) for name, part in parts.items()} == {"train": 150, "test": 96}
    assert 12 <= len({video.group for video in parts["train"]}) <= 24
