import io
import os
import pickle
import random
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import samplewise as sw
from samplewise.data.lazy.files import File
from tests.data.shard_files import SUFFIXES, as_row, rows_from, write_shard, write_tar
from tests.data.watching import evaluated, flat, read_by, seen_by

WINDOW = 1 << 20


def id_of(row):
    return as_row(row)["id"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """3,000 rows in three Parquet and two JSONL files, which make about seven windows."""
    folder = tmp_path_factory.mktemp("shards")
    for number, suffix in enumerate([".parquet", ".jsonl", ".parquet", ".jsonl", ".parquet"]):
        write_shard(folder / f"part-{number:02}{suffix}", rows_from(600 * number, 600))
    for litter in ("_SUCCESS", ".part-00.parquet.crc", "._part-00.parquet", "dataset_info.json"):
        (folder / litter).write_text("{")
    return folder


@pytest.fixture
def bytes_read(monkeypatch):
    reads, read = [], File.read

    def noted(file, start, stop):
        reads.append((file.path, start, stop))
        return read(file, start, stop)

    monkeypatch.setattr(File, "read", noted)
    return reads


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_its_rows_in_order_and_once_in_a_shuffled_epoch(tmp_path, suffix):
    rows = rows_from(0, 400)
    write_shard(tmp_path / f"a{suffix}", rows[:300])
    write_shard(tmp_path / f"b{suffix}", rows[300:])
    batches = sw.Batches(sw.Shards(tmp_path / f"*{suffix}", as_row), 32, collate=list)
    assert flat(evaluated(batches, list)) == rows
    shuffled = flat(batches)
    assert shuffled != rows == sorted(shuffled, key=id_of)


def test_an_epoch_mixes_the_files_and_the_next_one_differs(folder):
    seen = flat(seen_by(sw.Batches(sw.Shards(folder, id_of, shuffle_bytes=WINDOW), 100), "2 epochs"))
    first, second = np.reshape(seen, (2, 3000))
    assert sorted(first) == sorted(second) == list(range(3000))
    assert np.mean([len(set(batch // 600)) for batch in first.reshape(-1, 100)]) > 2
    assert np.mean(np.abs(np.diff(first)) == 1) < 0.02 > np.mean(first == second)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 64},
        {"size": 16, "lengths": "ids"},
        {"total_length": 1000, "lengths": lambda example: int(example) % 50},
    ],
)
def test_the_batches_ignore_the_split_the_loaders_and_a_stop(folder, options):
    def batches(**split):
        shards = sw.Shards(folder, lambda row: row["id"] + random.random() / 2, shuffle_bytes=WINDOW)
        return lambda: sw.Batches(shards, **options, **split)

    expected, _ = read_by(1, batches(), 60)
    before, position = read_by(2, batches(micro_size=5), 23)
    after, _ = read_by(3, batches(micro_size=7), 30, position)
    assert before + after == expected[:53]
    assert read_by(1, batches(loaders=2), 37, position)[0] == expected[23:]


def test_length_grouping_saves_padding_and_reads_each_block_once(folder, bytes_read):
    shards = sw.Shards(folder / "*.jsonl", columns=["id", "ids"], shuffle_bytes=WINDOW // 2)
    bytes_read.clear()
    batches = list(sw.Batches(shards, 8, lengths="ids", collate=sw.pad(-1)))
    assert sorted(flat(batch["id"].tolist() for batch in batches)) == [*range(600, 1200), *range(1800, 2400)]
    assert torch.cat([batch["ids"].flatten() >= 0 for batch in batches]).float().mean() > 0.9
    assert len(bytes_read) == len(set(bytes_read))


def test_a_resume_reads_only_the_window_that_it_is_in(folder, bytes_read):
    def batches():
        return sw.Batches(sw.Shards(folder, id_of, shuffle_bytes=WINDOW), 10)

    _, position = read_by(1, batches, 285)
    whole = sum(stop - start for _, start, stop in bytes_read)
    bytes_read.clear()
    assert len(flat(read_by(1, batches, 1, position)[0])) == 10
    assert 0 < sum(stop - start for _, start, stop in bytes_read) < min(whole / 5, 1.5 * WINDOW)


def test_the_same_files_in_another_place_continue_a_run(folder, tmp_path):
    def train(files, until, **options):
        return seen_by(sw.Batches(sw.Shards(files, id_of), 10), until, **options)

    before = train(folder, "3 steps", run_dir=tmp_path / "run")
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    assert before + train(moved, "6 steps", run_dir=tmp_path / "run") == train(folder, "6 steps")


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".arrow", ".jsonl", ".tar"])
def test_a_change_that_keeps_the_size_is_named_during_a_run_and_on_resume(tmp_path, suffix):
    rows = rows_from(0, 300)
    files = [write_shard(tmp_path / f"a{suffix}", rows[:5]), write_shard(tmp_path / f"b{suffix}", rows)]
    batches = sw.Batches(sw.Shards(files, id_of), 10)
    seen_by(batches, "2 steps", run_dir=tmp_path / "run")
    running = sw.Shards(files, id_of)
    files[1].write_bytes(files[1].read_bytes().replace(rows[290]["text"][500:520].encode(), b"0" * 20))
    assert running[10] == 5
    with pytest.raises(sw.UserError, match=rf"b\{suffix} .* rows [12]\d\d to 300"):
        running[295]
    changed = sw.Batches(sw.Shards(files, id_of), 10)
    with pytest.raises(sw.UserError, match="checksum"):
        seen_by(changed, "4 steps", run_dir=tmp_path / "run")
    assert changed.changes_since(batches.identity()) == [f"{files[1]} is new or has changed"]


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".arrow", ".jsonl", ".jsonl.gz", ".tar", ".tar.gz"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    path = write_shard(tmp_path / f"a{suffix}", rows_from(0, 200))
    os.truncate(path, path.stat().st_size * 9 // 10 // 512 * 512)
    with pytest.raises(sw.UserError, match=rf"a\{suffix} cannot be read in rows? \d"):
        list(sw.Batches(sw.Shards(path, id_of), 10))


def test_json_lines_as_people_save_them(tmp_path):
    (tmp_path / "a.JSONL").write_bytes('\ufeff{"t": "é\u2028"}\r\n\r\n  \n\ufeff{"t": "b"}\n{"t": null}'.encode())
    (tmp_path / "b.jsonl").write_bytes(b"")
    assert list(sw.Batches(sw.Shards(tmp_path), 3, shuffle=False)) == [{"t": ["é\u2028", "b", None]}]


@pytest.mark.parametrize(
    ("line", "message"),
    [(b'{"a": ', "no JSON object"), (b"[1]", "a list"), (b'{"a": "\xff"}', "utf-8"), (b"[" * 9999, "")],
)
def test_a_bad_line_is_named_with_its_row(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"a": 1}\n' * 40_000 + line + b'\n{"a": 1}\n')
    with pytest.raises(sw.UserError, match=rf"a\.jsonl cannot be read in row 40,001: .*{message}"):
        sw.Shards(tmp_path)[40_000]


def test_arrow_types_arrive_as_python_values(tmp_path):
    table = pa.table(
        {
            "ids": pa.array([[1, 2], [], [3]] * 2, pa.large_list(pa.uint16())),
            "gaps": [[1, None], None, [2]] * 2,
            "kind": pa.array(["a", "b", "a"] * 2).dictionary_encode(),
            "image": [{"bytes": b"\0", "path": None}] * 6,
        }
    )
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    for name, new in (("b.arrow", pa.ipc.new_stream), ("c.arrow", pa.ipc.new_file)):
        with new(tmp_path / name, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    assert list(sw.Shards(tmp_path)) == table.to_pylist() * 3


def test_a_folder_that_datasets_has_saved(tmp_path):
    rows = rows_from(0, 2100)
    pytest.importorskip("datasets").Dataset.from_list(rows).save_to_disk(tmp_path / "saved", num_shards=2)
    assert flat(sw.Batches(sw.Shards(tmp_path / "saved"), 500, shuffle=False, collate=list)) == rows


def test_a_web_dataset_from_the_tar_program(tmp_path):
    (tmp_path / "set.v1").mkdir()
    for key in ("a" * 120, "b"):
        np.save(tmp_path / "set.v1" / f"{key}.depth.npy", np.arange(3))
        for field, data in (("JPG", b"\xff\xd8"), ("cls", b"7\n"), ("pkl", pickle.dumps(1))):
            (tmp_path / "set.v1" / f"{key}.{field}").write_bytes(data)
    (tmp_path / "set.v1" / "._b.jpg").write_bytes(b"")
    members = sorted(f"set.v1/{path.name}" for path in (tmp_path / "set.v1").iterdir())
    subprocess.run(["tar", "-cf", "set-01.tar", "--no-recursion", "set.v1", *members], cwd=tmp_path, check=True)
    shutil.copy(tmp_path / "set-01.tar", tmp_path / "set-02.tar")
    (batch,) = sw.Batches(sw.Shards(f"{tmp_path}/set-{{01..02}}.tar"), 4, shuffle=False)
    assert batch["__key__"] == [f"set.v1/{'a' * 120}", "set.v1/b"] * 2
    assert (batch["jpg"], batch["pkl"]) == ([b"\xff\xd8"] * 4, [pickle.dumps(1)] * 4)
    assert batch["cls"].tolist() == [7] * 4 and batch["depth.npy"].tolist() == [[0, 1, 2]] * 4


def pickled_array():
    np.save(saved := io.BytesIO(), np.array([{}]))
    return saved.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("a.x", b""), ("b.x", b""), ("a.y", b"")], "not next to each other"),
        ([("a.x", b""), ("a.x", b"")], "there twice"),
        ([("a.cls", b"1"), ("b.cls", b"cat")], "row 2: invalid literal"),
        ([("a.npy", pickled_array())], "row 1: Object arrays cannot be loaded"),
    ],
)
def test_a_bad_web_dataset(tmp_path, files, message):
    write_tar(tmp_path / "a.tar", files)
    with pytest.raises(sw.UserError, match=message):
        list(sw.Shards(tmp_path / "a.tar"))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".jsonl"])
def test_columns(tmp_path, suffix):
    path = write_shard(tmp_path / f"a{suffix}", rows_from(0, 3))
    assert sw.Shards(path, columns=["id"])[2] == {"id": 2}
    with pytest.raises(sw.UserError, match=r"row 1 has no column 'txet'; did you mean 'text'"):
        sw.Shards(path, columns=["id", "txet"])[0]
    with pytest.raises(sw.UserError, match=r"in the field 'ids'.*sw\.pad"):
        list(sw.Batches(sw.Shards(path), 3))


def test_a_failing_transform_keeps_its_error_and_names_the_row(folder):
    with pytest.raises(ZeroDivisionError) as caught:
        list(sw.Batches(sw.Shards(folder, lambda row: 1 / (row["id"] - 607)), 50, shuffle=False))
    assert caught.value.__notes__ == [f"while transforming {folder / 'part-01.jsonl'}, row 8"]


def test_a_file_is_indexed_once_unless_its_index_is_damaged_or_cannot_be_kept(
    folder, tmp_path, bytes_read, monkeypatch
):
    expected = sw.Shards(folder).identity()
    bytes_read.clear()
    assert sw.Shards(folder).identity() == expected and not bytes_read
    for index in (tmp_path / "cache").rglob("*.npz"):
        os.truncate(index, 100)
    assert sw.Shards(folder).identity() == expected and bytes_read
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "_SUCCESS"))
    with pytest.warns(sw.SamplewiseWarning, match="XDG_CACHE_HOME"):
        assert sw.Shards(folder).identity() == expected


def test_links_to_shards_are_followed(folder, tmp_path):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "train[1].parquet").symlink_to(folder / "part-00.parquet")
    for files in ("snapshot", "snapshot/*.parquet", "snapshot/train[1].parquet"):
        assert sw.Shards(tmp_path / files, id_of)[599] == 599


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a,b", "is not a shard"),
        ("a.json", '[\n {"a": 1}\n]', "no JSON object"),
        ("a.jsonl", "\n", "has no row"),
        ("a.parquet", "a,b", "does not end as a Parquet file"),
        ("a.arrow", "a,b,c,d,e,f", "cannot be read"),
        ("a.tar", "a,b", "cannot be read"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(sw.UserError, match=rf"{name} .*{message}"):
        sw.Shards(tmp_path / name)


def test_a_relative_pattern_names_the_files_of_the_current_folder(tmp_path, monkeypatch):
    for number in (1, 2):
        (tmp_path / f"{number}").mkdir()
        monkeypatch.chdir(tmp_path / f"{number}")
        (tmp_path / f"{number}/rows.jsonl").write_text(f'{{"id": {number}}}\n')
        assert [batch["id"].tolist() for batch in sw.Batches(sw.Shards("*.jsonl"), 2)] == [[number]]
