"""The parts of an image set, as the classifier and the GAN cut them."""

from typing import Any, TypedDict

import numpy as np
import torch

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats.image.image_sets import read_image_set
from samplewise.formats.image.images import PixelType
from samplewise.formats.image.labelled import LabelledImages
from samplewise.formats.summary import counted, listed, say_read

TEST_SHARE = 0.1
EVALUATION_BATCH = 256


class Fetched:
    """Images or their features, with any `targets`, that are read from their file a batch at a time."""

    def __init__(self, images: LabelledImages | np.ndarray, targets: np.ndarray | None = None) -> None:
        self.images, self.targets = images, targets

    def __len__(self) -> int:
        return len(self.images)

    def get_batch(self, indices: np.ndarray) -> Any:
        # Copied, because NumPy aligns its memory by chance, and BLAS may round differently on each alignment.
        pixels = torch.tensor(
            self.images[indices] if isinstance(self.images, np.ndarray) else self.images.pixels(indices)
        )
        return pixels if self.targets is None else (pixels, torch.tensor(self.targets[indices]))


def picture_type(run: sw.Run[Any]) -> PixelType:
    """Return the type that a trained run takes pictures in."""
    named: PixelType = run.facts["picture_type"]
    return named


def training_parts(
    run: sw.Run[Any], validation_share: float | None, *, labelled: bool, size: int | None = None
) -> dict[str, LabelledImages]:
    """Read and cut the data, say what they are, and have the run remember their form. `size` is for --image-size."""
    settings, source = run.settings, run.settings.data or "the built-in digits"
    known = picture_type(run) if run.facts else None
    given = read_image_set(settings.data, size=settings.image_size or size, labelled=labelled, picture_type=known)
    if "train" not in given:
        raise sw.UserError(f"{source} has no training split, only {' and '.join(given)}; add the training images")
    parts = _cut(given, validation_share)
    training = parts["train"]
    run.remember(
        shape=training.shape,
        full_scale=training.full_scale(),
        unsplit=None if "test" in given else given["train"].fingerprint(),
        picture_type=training.picture_type or "uint8",
    )
    (channels, height, width), (low, high), white = training.shape, training.range, training.full_scale()
    scale = f"{low:g} to {high:g}" + (f", where white is {white}" if white else "")
    say_read(
        source,
        {name: counted(len(part), "images", [part.origin]) for name, part in parts.items()}
        | {"classes": f"{len(training.classes()):,}: {listed(training.classes())}" if labelled else ""}
        | {"pixels": f"{height} x {width} in {channels} channel{'s' * (channels > 1)}, from {scale}"},
    )
    return parts


def read_as_trained(run: sw.Run[Any], *, labelled: bool) -> dict[str, LabelledImages]:
    shape = tuple(run.facts["shape"])
    return read_image_set(run.settings.data, shape=shape, labelled=labelled, picture_type=picture_type(run))


def scored_images(run: sw.Run[Any], given: dict[str, LabelledImages], validation_share: float | None) -> LabelledImages:
    """Return the split that `--split` names, or all of a set that has no test split and was not trained on."""
    data, split = run.settings.data, run.settings.split
    if split == "test" and split not in given:
        whole = given.get("train") or given["validation"]
        is_training_data = run.facts["unsplit"] == whole.fingerprint()
        chosen = whole.split_off(TEST_SHARE)[1] if is_training_data else whole
        if not is_training_data:
            warn(f"{data} has no test split, so all of its {len(whole):,} images are scored")
    elif split in (parts := _cut(given, validation_share) if "train" in given else given):
        chosen = parts[split]
    else:
        raise sw.UserError(f"{data or 'the built-in set'} has no {split} split; give --split {' or '.join(parts)}")
    if chosen.full_scale() != run.facts["full_scale"]:
        raise sw.UserError(
            f"{data}: the pixels run from {chosen.range[0]} to {chosen.range[1]}, which is not "
            f"the scale of the training images (white is {run.facts['full_scale']}); rescale them"
        )
    return chosen


def trained_images(
    run: sw.Run[Any], given: dict[str, LabelledImages], validation_share: float | None
) -> LabelledImages | None:
    """Return the training split, unless the `given` parts are other images, as far as the run's facts can tell."""
    if "train" not in given or run.facts["unsplit"] != (None if "test" in given else given["train"].fingerprint()):
        return None
    training = _cut(given, validation_share)["train"]
    return training if run.facts.get("fingerprint") in (None, training.fingerprint()) else None


def _cut(given: dict[str, LabelledImages], validation_share: float | None) -> dict[str, LabelledImages]:
    """Cut the missing parts from the training images. Without a share, no validation split is cut."""
    parts = dict(given)
    if "test" not in parts:
        parts["train"], parts["test"] = parts["train"].split_off(TEST_SHARE)
    if "validation" not in parts and validation_share is not None:
        parts["train"], parts["validation"] = parts["train"].split_off(validation_share)
    return {name: parts[name] for name in ("train", "validation", "test") if name in parts}


class ImageFacts(TypedDict):
    shape: list[int]
    """Channels, height and width."""
    full_scale: float | None
    """The value of white."""
    picture_type: str
    unsplit: int | None
    """The checksum of the images, if the test split was cut from them."""
