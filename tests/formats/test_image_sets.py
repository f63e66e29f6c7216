"""The layouts of image sets, and the range of their pixels."""

import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from samplewise.errors import UserError
from samplewise.formats import policy
from samplewise.formats.image.image_sets import read_image_set
from samplewise.formats.image.images import read_image
from tests.formats.table_files import FORMATS, save_table
from tests.recipes.tiny.image import idx, stripes, write_idx

COUNTS = np.random.RandomState(0).randint(0, 4096, (6, 5, 3)).astype(np.uint16)


def pictures(folder, *names):
    """Each picture's grey is its place among the `names`."""
    for level, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level).save(folder / name, "png")
    return folder


def labels_in(path):
    return {
        name: dict(zip(part.images[:, 0, 0, 0].tolist(), part.labels.tolist(), strict=True))
        for name, part in read_image_set(path).items()
    }


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("Train Data", "testset")],
)
def test_the_folders_of_parts_are_no_classes(tmp_path, train, test):
    pictures(tmp_path, f"{train}/cat/a.png", f"{train}/dog/a.png", f"{test}/dog/a.png")
    assert labels_in(tmp_path) == {"train": {0: "cat", 1: "dog"}, "test": {2: "dog"}}


def test_a_class_may_be_named_like_a_part_but_parts_need_classes(tmp_path):
    things = pictures(tmp_path / "things", "train/a.png", "test_tube/glass/a.png")
    assert labels_in(things) == {"train": {0: "train", 1: "test_tube"}}
    with pytest.raises(UserError, match="test, train are splits"):
        read_image_set(pictures(tmp_path / "flat", "train/a.png", "test/a.png"))
    inverse = pictures(tmp_path / "inverse", "cat/train/a.png", "cat/test/a.png", "dog/train/a.png")
    assert labels_in(inverse) == {"train": {0: "cat", 2: "dog"}, "test": {1: "cat"}}


def test_tiny_imagenet(tmp_path):
    names = ["train/n01/images/n01_0", "train/n02/images/n02_0", "val/images/val_0", "test/images/test_0"]
    pictures(tmp_path, *(f"{name}.JPEG" for name in names))
    (tmp_path / "train/n01/n01_boxes.txt").write_text("n01_0.JPEG\t0\t0\t3\t3\n")
    (tmp_path / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t1\t3\t3\n")
    (tmp_path / "wnids.txt").write_text("n01\nn02\n")
    assert labels_in(tmp_path) == {"train": {0: "n01", 1: "n02"}, "validation": {2: "n02"}}


@pytest.mark.parametrize("given", ["", "MNIST", "MNIST/raw"])
def test_torchvisions_folders(tmp_path, given):
    raw = write_idx(tmp_path / "MNIST/raw")
    (raw / "train-images-idx3-ubyte").write_bytes(idx(stripes(60)[0]))
    np.testing.assert_equal(read_image_set(tmp_path / given)["train"].images[:, 0], stripes(60)[0])


@pytest.mark.parametrize("suffix", FORMATS)
def test_labels_may_come_in_any_table(tmp_path, suffix):
    pictures(tmp_path, "images/a.png", "images/b é.png", "images/c.png")
    rows = [["images\\a.png", 7, "train"], ["b é.png", 8, "train"], ["c", 7, "val"]]
    table = save_table(tmp_path / f"labels.{suffix}", ["File name", "Label", "split"], rows)
    assert labels_in(table) == labels_in(tmp_path) == {"train": {0: "7", 1: "8"}, "validation": {2: "7"}}


def test_a_label_filled_with_nul_is_not_new(tmp_path):
    labels = ["cat", "cat\0\0", "Cat.", "a", "A"]
    names = [f"{number}.png" for number in range(len(labels))]
    table = save_table(pictures(tmp_path, *names) / "labels.jsonl", ["path", "label"], zip(names, labels, strict=True))
    assert list(labels_in(table)["train"].values()) == ["cat", "cat", "Cat.", "a", "A"]


def test_a_table_for_each_part_and_a_test_list_without_labels(tmp_path):
    pictures(tmp_path, "train/1.png", "valid/1.png", "test/1.png")
    save_table(tmp_path / "train.csv", ["id", "label"], [[1, "cat"]])
    save_table(tmp_path / "valid_labels.csv", ["id", "label"], [[1, "dog"]])
    save_table(tmp_path / "test.csv", ["id"], [[1]])
    assert labels_in(tmp_path) == {"train": {0: "cat"}, "validation": {1: "dog"}}


def test_bad_rows_and_pictures_are_reported_together_or_left_out(tmp_path):
    pictures(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "a.png").write_text("<html>Not found</html>")
    rows = [["a.png", "cat"], ["b.png", "dog"], ["b.png", "cat"], ["c.png", ""], ["d.png", "cat"]]
    table = save_table(tmp_path / "list.csv", ["path", "label"], rows)
    with pytest.raises(UserError, match=r"(?s)4 of 5 pictures.*line 4: .*line 5: .*line 6: .*it is a web page"):
        read_image_set(table)
    with policy.reading(skip_bad=True):
        assert labels_in(table) == {"train": {1: "dog"}}


def test_images_with_nan_are_bad_items(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.array([1, np.nan, 3])[:, None, None] * np.ones((2, 2)), labels=[0, 1, 2])
    with pytest.raises(UserError, match="image 1 holds NaN"):
        read_image_set(tmp_path / "a.npz")
    with policy.reading(skip_bad=True):
        assert labels_in(tmp_path / "a.npz") == {"train": {1: "0", 3: "2"}}


DEEP = {
    "grey.png": (COUNTS[..., :1], lambda path: imagecodecs.imwrite(path, COUNTS[..., 0].copy())),
    "colour.png": (COUNTS, lambda path: imagecodecs.imwrite(path, COUNTS)),
    "big-endian.tif": (COUNTS[..., :1], lambda path: tifffile.imwrite(path, COUNTS[..., 0], byteorder=">")),
    "colour.tif": (COUNTS, lambda path: tifffile.imwrite(path, COUNTS, photometric="rgb")),
    "planar.tif": (COUNTS, lambda path: tifffile.imwrite(path, COUNTS.transpose(2, 0, 1), photometric="rgb")),
    "turned.tif": (np.rot90(COUNTS, -1), lambda path: tifffile.imwrite(path, COUNTS, extratags=[(274, 3, 1, 6)])),
    "signed.tif": (COUNTS[..., :1] - 1000.0, lambda path: tifffile.imwrite(path, COUNTS[..., 0].astype("i2") - 1000)),
    "float.tif": (COUNTS[..., :1] / 8, lambda path: tifffile.imwrite(path, COUNTS[..., 0].astype("f4") / 8)),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_picture_keeps_every_level(tmp_path, name):
    expected, write = DEEP[name]
    write(tmp_path / name)
    np.testing.assert_equal(read_image(tmp_path / name, pixel_type=None), expected.transpose(2, 0, 1))


def test_white_stays_white_where_8_and_16_bits_are_mixed(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (5, 6), (255, 0, 0)).save(tmp_path / "a/1.png")
    Image.fromarray(COUNTS[..., 0]).save(tmp_path / "a/2.png")
    part = read_image_set(tmp_path)["train"]
    assert part.full_scale() == 65535 and part.images[0, :, 0, 0].tolist() == [65535, 0, 0]
    np.testing.assert_equal(part.images[1, 2], COUNTS[..., 0])


def test_reading_and_splitting_a_set_holds_none_of_it_in_memory(tmp_path):
    np.savez(tmp_path / "large.npz", images=np.zeros((8000, 32, 32, 3), np.uint8), labels=np.arange(8000) % 2)
    tracemalloc.start()
    try:
        rest = read_image_set(tmp_path / "large.npz")["train"][::2]
        assert rest.range == (0, 0) and len({*rest.keys()}) == 1
        assert tracemalloc.get_traced_memory()[1] < rest.stack.nbytes / 2
    finally:
        tracemalloc.stop()
