"""The parts of an image set, as the classifier and the GAN cut them."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats.image.image_sets import read_image_set
from samplewise.formats.image.images import PixelType
from samplewise.formats.image.labelled import LabelledImages
from samplewise.formats.summary import counted, listed, note, say_read
from samplewise.formats.tables.cells import one_spelling
from samplewise.recipes._shared.splits import TEST_SHARE, Pool, SplitFacts
from samplewise.runs.migrations import splits as earlier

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
    given = _spelled_alike(run, given) if labelled else given
    if "train" not in given:
        raise sw.UserError(f"{source} has no training split, only {' and '.join(given)}; add the training images")
    shares = {"validation": validation_share or 0, "test": TEST_SHARE}
    rows = _pool(run, given, validation_share).cut(**{name: 0 if name in given else shares[name] for name in shares})
    cut = {name: given["train"][chosen] for name, chosen in rows.items()}
    parts = {name: part for name, part in (cut | given | {"train": cut["train"]}).items() if len(part)}
    training = parts["train"]
    run.remember(
        shape=training.shape,
        full_scale=training.full_scale(),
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
    given = read_image_set(run.settings.data, shape=shape, labelled=labelled, picture_type=picture_type(run))
    return _spelled_alike(run, given) if labelled else given


def _spelled_alike(run: sw.Run[Any], given: dict[str, LabelledImages]) -> dict[str, LabelledImages]:
    classes = one_spelling(
        (label for part in given.values() for label in part.labels.tolist()), run.facts.get("classes", ())
    )
    if not (odd := [f"{label!r} as {name!r}" for label, name in classes.items() if label != name]):
        return given
    note(f"{run.settings.data}: read the labels {listed(odd, 5)}")
    return {
        name: replace(part, labels=np.array([classes[label] for label in part.labels.tolist()]))
        for name, part in given.items()
    }


def scored_images(run: sw.Run[Any], given: dict[str, LabelledImages], validation_share: float | None) -> LabelledImages:
    """Return the split that `--split` names, or all of a set that has no test split and was not trained on."""
    data, split = run.settings.data, run.settings.split
    if split != "train" and split in given:
        chosen = given[split]
    elif "train" in given:
        chosen = given["train"][_pool(run, given, validation_share).to_score(split)]
    elif split == "test":
        warn(f"{data} has no test split, so its {len(given['validation']):,} validation images are scored")
        chosen = given["validation"]
    else:
        raise sw.UserError(f"{data} has no {split} split; give --split {' or '.join(given)}")
    if chosen.full_scale() != run.facts["full_scale"]:
        raise sw.UserError(
            f"{data}: the pixels run from {chosen.range[0]} to {chosen.range[1]}, which is not "
            f"the scale of the training images (white is {run.facts['full_scale']}); rescale them"
        )
    return chosen


def trained_images(
    run: sw.Run[Any], given: dict[str, LabelledImages], validation_share: float | None
) -> LabelledImages | None:
    """Return the training split, unless the `given` parts are other images."""
    rows = _pool(run, given, validation_share).as_trained() if "train" in given else None
    return None if rows is None else given["train"][rows["train"]]


def _pool(run: sw.Run[Any], given: dict[str, LabelledImages], validation_share: float | None) -> Pool:
    """A recipe without a `validation_share` has no labels either."""
    whole = given["train"]
    return Pool(
        run,
        whole.keys(),
        partial(earlier.images, run.facts, whole, None if "validation" in given else validation_share),
        groups=whole.groups() if run.settings.group_by else None,
        labels=None if validation_share is None else whole.labels,
    )


class ImageFacts(SplitFacts):
    shape: list[int]
    """Channels, height and width."""
    full_scale: float | None
    """The value of white."""
    picture_type: str
