"""Clips as the network takes them: cropped, varied at random in training, and padded."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from samplewise.errors import UserError, require
from samplewise.formats.image.images import read_image
from samplewise.formats.video.scenes import UNKNOWN, Layout, Scenes
from samplewise.recipes.group_activity.model import Batch

# The spread of the logarithm of a clip's stretch: of the whole scene's width, and of the boxes' widths.
_STRETCH = 0.15
_NARROWED_SHARE, _FEWEST_IN_VIEW, _MOST_IN_VIEW = 0.25, 2, 5


class Example(NamedTuple):
    boxes: np.ndarray
    pictured: np.ndarray
    crops: np.ndarray
    activity: int
    actions: np.ndarray


class Examples:
    """Some of the clips of `scenes`. Pictures are read on use, and only if there is a `crop_size`."""

    def __init__(self, scenes: Scenes, chosen: np.ndarray, crop_size: tuple[int, int] | None) -> None:
        self.scenes, self.chosen, self.crop_size = scenes, chosen, crop_size

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Example:
        number = self.chosen[index]
        clip = self.scenes[number]
        pictured, crops = np.zeros(clip.boxes.shape[:2], bool), np.zeros((0, 3, *(self.crop_size or (1, 1))), np.uint8)
        if self.crop_size and any(pictures := self.scenes.pictures_of(number)):
            pictured = ~np.isnan(clip.boxes[..., 0]) & np.array([picture is not None for picture in pictures])
            every = np.zeros((*pictured.shape, *crops.shape[1:]), np.uint8)
            for step, (picture, people) in enumerate(zip(pictures, pictured.T, strict=True)):
                if picture is not None and people.any():
                    every[people, step] = cut_out(picture, clip.boxes[people, step], self.crop_size)
            crops = every[pictured]
        return Example(clip.boxes, pictured, crops, clip.activity, clip.actions)

    def activities(self) -> np.ndarray:
        labels: np.ndarray = self.scenes.index["activity"][self.chosen]
        return labels


class Training:
    """Examples as training sees them: drawn evenly if `balance`, and varied at random if `augment`.

    With `narrows`, that variation includes leaving people out. It is for boxes alone.
    """

    def __init__(
        self, examples: Examples, layout: Layout, *, balance: bool, augment: bool, narrows: bool = False
    ) -> None:
        self.examples, self.layout, self.augment = examples, layout, augment
        self.narrows = narrows
        videos = examples.scenes.index["video"][examples.chosen]
        self.edges = even_shares(videos, examples.activities()).cumsum() if balance else None

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        if self.edges is not None:
            # One draw from each slice of the shares keeps every epoch close to them.
            index = int(self.edges[:-1].searchsorted((index + np.random.random()) / len(self)))
        example = self.examples[index]
        if not self.augment:
            return example
        return varied(
            narrowed(example) if self.narrows and np.random.random() < _NARROWED_SHARE else example, self.layout
        )


def even_shares(videos: np.ndarray, activities: np.ndarray) -> np.ndarray:
    """Give each activity the same share, and a clip of a long video less than one of a short video.

    >>> even_shares(np.array([0, 0, 1, 2]), np.array([3, 3, 3, 1])).tolist()
    [0.125, 0.125, 0.25, 0.5]
    """
    shares: np.ndarray = 1 / np.bincount(videos)[videos]
    shares /= np.bincount(activities, shares)[activities]
    shares /= shares.sum()
    return shares


def cut_out(path: Path, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return [boxes, 3, height, width]. What lies outside the picture is black."""
    pillow = require("PIL.Image", extra="video")
    picture = pillow.fromarray(read_image(path, channels=3).transpose(1, 2, 0))
    crops = []
    for box in boxes.round().astype(int).tolist():
        left, top, right, bottom = box
        if left >= picture.width or top >= picture.height or max(right - left, bottom - top) > 2 * max(picture.size):
            raise UserError(
                f"{path} has {picture.width}x{picture.height} pixels, and the box {box} does not fit; "
                "give the pictures at the size that was annotated, or use --pixels off"
            )
        crops.append(np.asarray(picture.crop(box).resize(size[::-1], pillow.Resampling.BILINEAR)))
    return np.stack(crops).transpose(0, 3, 1, 2)


def varied(example: Example, layout: Layout) -> Example:
    """Mirror half of the clips, and stretch the scene and the boxes, as another camera and annotator would."""
    boxes = example.boxes.copy()
    centre, half_width = (boxes[..., 0] + boxes[..., 2]) / 2, (boxes[..., 2] - boxes[..., 0]) / 2
    centre *= np.exp(np.random.normal(0, _STRETCH))
    half_width *= np.exp(np.random.normal(0, _STRETCH))
    if np.random.random() < 0.5:
        centre = -centre
        example = example._replace(crops=example.crops[..., ::-1], activity=layout.mirrored[example.activity])
    boxes[..., 0], boxes[..., 2] = centre - half_width, centre + half_width
    return example._replace(boxes=boxes)


def narrowed(example: Example) -> Example:
    """Keep a few neighbours, as a narrower view would. Otherwise a few scenes are told apart by their head count."""
    people, count = len(example.actions), np.random.randint(_FEWEST_IN_VIEW, _MOST_IN_VIEW + 1)
    first = np.random.randint(max(0, people - count) + 1)
    kept = example.boxes[:, example.boxes.shape[1] // 2, 0].argsort(kind="stable")[first : first + count]
    return example._replace(boxes=example.boxes[kept], pictured=example.pictured[kept], actions=example.actions[kept])


def collate(examples: list[Example]) -> Batch:
    shape = len(examples), max(len(example.actions) for example in examples), examples[0].boxes.shape[1]
    boxes, pictured = np.full((*shape, 4), np.nan, np.float32), np.zeros(shape, bool)
    actions = np.full(shape[:2], UNKNOWN, np.int64)
    for row, example in enumerate(examples):
        people = row, slice(len(example.actions))
        boxes[people], pictured[people], actions[people] = example.boxes, example.pictured, example.actions
    crops = np.concatenate([example.crops for example in examples])
    activities = np.array([example.activity for example in examples], np.int64)
    return Batch(*map(torch.tensor, (boxes, pictured, crops, activities, actions)))
