import struct

import fsspec
import numpy as np
import pytest
import torch

import samplewise as sw
from samplewise.data.lazy.permutation import permuted
from tests.data.watching import flat, read_by, seen_by


def firsts(batch):
    return batch[0][:, 0].tolist()


def test_every_kind_of_file_gives_the_same_windows(tmp_path):
    tokens = np.arange(1000, 1103)
    np.save(tmp_path / "a.npy", tokens.astype(">i4"))
    tokens.astype("<u2").tofile(tmp_path / "b.bin")
    tokens.astype("<u4").tofile(tmp_path / "wide.bin")
    header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
    (tmp_path / "llm_c.bin").write_bytes(header + tokens.astype("<u2").tobytes())
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a.npy", (tmp_path / "a.npy").read_bytes())
    files = [tmp_path / "a.npy", tmp_path / "b.bin", tmp_path / "llm_c.bin", f"memory://{tmp_path}/*.npy"]
    for data in (*(sw.Tokens(file, 10) for file in files), sw.Tokens(tmp_path / "wide.bin", 10, dtype="uint32")):
        ((inputs, targets),) = sw.Batches(data, 10, shuffle=False)
        assert inputs.dtype == targets.dtype == torch.int64
        assert torch.equal(inputs, torch.arange(1000, 1100).view(10, 10)) and torch.equal(targets, inputs + 1)
        assert len(data) == 10 and torch.equal(data[-1][1], targets[-1])


@pytest.mark.parametrize("kind", ["int64", "megatron"])
def test_wide_tokens_need_no_dtype(kind, tmp_path):
    np.arange(70_000, 70_201, dtype="<i8" if kind == "int64" else "<i4").tofile(tmp_path / "a.bin")
    if kind == "megatron":
        (tmp_path / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QB", 1, 4))
    inputs, targets = sw.Tokens(tmp_path / "a.bin", 200)[0]
    assert inputs.tolist() == [*range(70_000, 70_200)] and targets[-1] == 70_200


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokens").mkdir()
    for number, count in enumerate((205, 3, 301)):
        np.save(tmp_path / "tokens" / f"{number}.npy", np.arange(count) + 1000 * number)
    return tmp_path / "tokens"


def test_each_window_comes_once_an_epoch_and_none_spans_two_files(folder):
    seen = flat(seen_by(sw.Batches(sw.Tokens(folder, 4), 9), "2 epochs", firsts))
    expected = [*range(0, 204, 4), *range(2000, 2300, 4)]
    assert sorted(seen[:126]) == sorted(seen[126:]) == expected and expected != seen[:126] != seen[126:]


def test_the_batches_ignore_the_split_and_a_stop(folder):
    expected, _ = read_by(1, lambda: sw.Batches(sw.Tokens(folder, 4), 12), 25, show=firsts)
    before, position = read_by(2, lambda: sw.Batches(sw.Tokens(folder, 4), 12, 5), 7, show=firsts)
    after, _ = read_by(3, lambda: sw.Batches(sw.Tokens(folder, 4), 12, 2), 18, position, firsts)
    assert before + after == expected


def test_a_resume_on_changed_tokens_is_refused(folder, tmp_path):
    batches = sw.Batches(sw.Tokens(folder, 4), 9)
    seen_by(batches, "2 steps", firsts, run_dir=tmp_path / "run")
    np.save(folder / "2.npy", np.arange(301))
    changed = sw.Batches(sw.Tokens(folder, 4), 9)
    with pytest.raises(sw.UserError, match="checksum"):
        seen_by(changed, "4 steps", firsts, run_dir=tmp_path / "run")
    assert changed.changes_since(batches.identity()) == [f"{folder / '2.npy'} is new or has changed"]


def test_a_file_that_shrinks_during_a_run_is_named(folder):
    data = sw.Tokens(folder, 4)
    np.save(folder / "2.npy", np.arange(100))
    with pytest.raises(sw.UserError, match=r"at token 96, .*2\.npy has changed"):
        list(sw.Batches(data, 9, shuffle=False))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.ones(50)), "holds float64"),
        ("a.npy", lambda path: np.save(path, np.array([{}] * 50)), "holds object"),
        ("a.npy", lambda path: np.save(path, np.ones((5, 10), int)), r"shape \(5, 10\)"),
        ("a.npy", lambda path: np.save(path, np.arange(4)), "has 4 tokens, and a window needs 5"),
        ("a.npy", lambda path: (np.save(path, np.arange(50)), path.write_bytes(path.read_bytes()[:-80])), "token 40"),
        ("a.npy", lambda path: path.write_bytes(b"\x93NUMPY\x01\x00\x05\x00{'de("), "damaged in its header"),
        ("a.bin", lambda path: path.write_bytes(bytes(101)), "ends at token 50"),
        ("a.bin", lambda path: np.arange(0, 128_000, 500, dtype="<u4").tofile(path), "dtype='uint32'"),
        ("a.txt", lambda path: path.write_text("To be, or not to be"), "tokenize it"),
        ("a.bin", lambda path: None, "does not exist"),
        ("*.bin", lambda path: None, "holds no .npy or .bin file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(sw.UserError, match=message) as caught:
        sw.Tokens(tmp_path / name, 4)
    assert name in str(caught.value)


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 10_000])
def test_a_permutation_has_each_number_once(count):
    assert sorted(permuted(count, key=3)) == list(range(count))


def test_a_permutation_puts_each_number_anywhere_equally_often():
    counts = np.zeros((6, 6))
    for key in range(600):
        counts[np.arange(6), list(permuted(6, key))] += 1
    assert ((counts - 100) ** 2 / 100).sum() < 60  # chi-squared with 25 degrees of freedom, at about p = 0.002
    order = np.array(list(permuted(10_000, key=0)))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.04 > abs(np.corrcoef(order, np.arange(10_000))[0, 1])
