import gzip
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import samplewise as sw
from samplewise.formats.image.idx import read_idx
from samplewise.formats.image.images import read_image
from samplewise.recipes._shared.pixel_models import nearest_rows
from samplewise.recipes.image.model import Halving
from tests.recipes.tiny.image import SMALL, idx, stripes, write_idx, write_pictures
from tests.support import assert_same_bits, cli, weights_of


def train(run, data, *more, **options):
    return cli("train", "image", "--run", run, "--data", data, *SMALL, *more, **options)


def test_the_built_in_digits(tmp_path):
    cli("train", "image", "--run", tmp_path, "--schedule", "6 epochs")
    assert json.loads(cli("eval", tmp_path, "--json", "--confusion", tmp_path / "test.png").out)["accuracy"] > 0.97
    assert read_image(tmp_path / "test.png").shape == read_image(tmp_path / "pictures/confusion.png").shape


def test_every_array_format_gives_the_same_run(tmp_path):
    (x_train, y_train), (x_test, y_test) = stripes(60), stripes(20)
    np.savez(
        tmp_path / "keras.npz", x_train=x_train[..., None], y_train=np.eye(2)[y_train], x_test=x_test, y_test=y_test
    )
    sources = [
        write_idx(tmp_path / "gz"),
        write_idx(tmp_path / "raw", bytes, ""),
        write_idx(tmp_path / "unpacked", bytes),
        tmp_path / "keras.npz",
    ]
    for number, data in enumerate(sources):
        train(tmp_path / str(number), data)
        assert_same_bits(weights_of(tmp_path / str(number)), weights_of(tmp_path / "0"))
        assert json.loads(cli("eval", tmp_path / str(number), "--json").out)["accuracy"] == 1


def test_resume_and_workers(tmp_path):
    data = write_idx(tmp_path / "data")
    train(tmp_path / "whole", data, "--micro-batch", 8, "--until", "3 steps")
    train(tmp_path / "two", data, "--micro-batch", 8, "--workers", 2, "--until", "3 steps")
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(tmp_path / "whole"))
    train(tmp_path / "whole", data, "--until", "9 steps")
    train(tmp_path / "again", data, "--micro-batch", 8, "--until", "9 steps")
    assert_same_bits(weights_of(tmp_path / "whole"), weights_of(tmp_path / "again"))


def test_folders_of_pictures_and_predict(tmp_path):
    data = write_pictures(tmp_path / "my data")
    train(tmp_path / "run", data)
    assert json.loads(cli("eval", tmp_path / "run", "--json").out)["accuracy"] == 1
    rows = [line.split("\t") for line in cli("predict", tmp_path / "run", data).out.splitlines()]
    assert len(rows) == 40
    assert all(f"/{label}/" in path for path, label, _ in rows)
    other = write_pictures(tmp_path / "other", ("high", "lower"))
    assert "trained on other data" in train(tmp_path / "run", other, status=2).err
    assert "the class 'lower'" in cli("eval", tmp_path / "run", "--data", other, status=2).err


def test_pictures_are_read_as_they_look(tmp_path):
    Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (4, 2), "red").save(tmp_path / "turned.jpg", exif=turned)
    assert read_image(tmp_path / "deep.png").tolist() == [[[128] * 2] * 2]
    assert read_image(tmp_path / "clear.png").tolist() == [[[255] * 2] * 2]
    assert read_image(tmp_path / "turned.jpg").shape == (3, 4, 2)


IMAGES = "train-images-idx3-ubyte.gz"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: (data / IMAGES).write_bytes((data / IMAGES).read_bytes()[:99]), f"{IMAGES} is a truncated"),
        (lambda data: (data / IMAGES).write_bytes(idx(stripes(60)[0])[:-1]), "truncated after"),
        (lambda data: (data / IMAGES).write_bytes(b"\0\0\x08\x03" + b"\xff" * 12), "header promises"),
        (lambda data: (data / IMAGES).write_text("<html>"), "is not an IDX file"),
        (lambda data: (data / IMAGES).write_bytes(idx(stripes(59)[0])), "each of the 59 images"),
        (lambda data: (data / IMAGES).write_bytes(idx(stripes(0)[0])), "is empty"),
        (lambda data: (data / IMAGES).unlink(), "no file of images"),
        (lambda data: [path.unlink() for path in data.iterdir()], "holds no labelled images"),
    ],
)
def test_bad_idx_data(tmp_path, spoil, message):
    spoil(write_idx(tmp_path / "data"))
    assert message in train(tmp_path / "run", tmp_path / "data", status=2).err
    assert not (tmp_path / "run").exists()


def test_bad_arrays_and_pictures(tmp_path):
    np.savez(tmp_path / "pickled.npz", images=np.array([{}]), labels=[0])
    np.savez(tmp_path / "names.npz", pictures=np.zeros((2, 4, 4)))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "names.npz").read_bytes()[:-30])
    (write_pictures(tmp_path / "pictures") / "high/0.png").write_bytes(b"\x89PNG")
    for name, message in {
        "pickled.npz": "array 'images'",
        "names.npz": "['pictures']",
        "cut.npz": "not a complete",
        "pictures": "0.png",
    }.items():
        assert message in train(tmp_path / "run", tmp_path / name, status=2).err


@settings(derandomize=True, database=None, deadline=None)
@given(place=st.integers(0, 60), value=st.integers(0, 255), length=st.integers(0, 80), pack=st.booleans())
def test_a_damaged_idx_file_is_read_or_refused(tmp_path_factory, place, value, length, pack):
    whole = idx(np.arange(48, dtype=np.uint8).reshape(3, 4, 4))
    content = bytearray(gzip.compress(whole, mtime=0) if pack else whole)
    content[place] = value
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:length] if length < 40 else content)
    try:
        assert read_idx(path).nbytes == 48
    except sw.UserError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("size", [(8, 12), (6, 7), (1, 2)])
def test_halving_is_max_pooling(size):
    maps = torch.randn(3, 4, *size)
    assert torch.equal(Halving()(maps), torch.nn.functional.max_pool2d(maps, 2, ceil_mode=True))


@pytest.mark.parametrize("known", [1, 5, 17, 100, 2100])
def test_the_search_by_bundles_finds_the_nearest_neighbours(known):
    rows = torch.randn(known + 300, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(known))
    expected = torch.cdist(rows[known:], rows[:known]).topk(min(5, known), largest=False).indices
    assert torch.equal(nearest_rows(rows[:known], rows[known:], min(5, known)), expected)
