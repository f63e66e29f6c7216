"""An image classifier: 5x5 blocks with batch norm and one wide layer, or a pretrained backbone."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samplewise as sw
from samplewise.errors import suggest
from samplewise.formats.arrays import mapped_rows
from samplewise.formats.bad_items import BadItems
from samplewise.formats.image import images
from samplewise.formats.image.labelled import LabelledImages
from samplewise.formats.image.layouts import listed_pictures
from samplewise.formats.summary import note
from samplewise.formats.tables.predictions import Given, files_to_predict, write_predictions
from samplewise.formats.tables.writing import check_table_name
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.confusion import ConfusionAtEnd, draw_confusion
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.image_backbone import build_learners, load_pretrained
from samplewise.recipes._shared.images import (
    EVALUATION_BATCH,
    Fetched,
    picture_type,
    read_as_trained,
    scored_images,
    trained_images,
    training_parts,
)
from samplewise.recipes._shared.intervals import with_bounds
from samplewise.recipes._shared.pixel_models import simple_classifiers
from samplewise.recipes._shared.settings import AUTO
from samplewise.recipes.image.model import Classifier, PretrainedClassifier
from samplewise.recipes.image.settings import Facts, PredictOptions, Settings
from samplewise.recipes.image.usage import instructions

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

_BACKBONE_BATCH = 16
_SAMPLED_IMAGES, _SAMPLED_VALUES = 10_000, 1 << 23
"""The mean and the deviation come from about as many."""


class Shifted:
    """Images that move by a few pixels each time they are read."""

    def __init__(self, part: LabelledImages, targets: np.ndarray, shift: float) -> None:
        self.part, self.targets = part, targets
        self.reach = int(shift * min(part.shape[1:]))
        # Where each row and column of a padded image comes from: the edges are repeated.
        self.places = [np.pad(np.arange(side), self.reach, mode="edge") for side in part.shape[1:]]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self.part.pixels(index)
        for axis, places in enumerate(self.places, 1):
            start = np.random.randint(2 * self.reach + 1)
            pixels = pixels.take(places[start : start + pixels.shape[axis]], axis)
        return torch.from_numpy(pixels), self.targets[index]


def objective(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    pixels, targets = batch
    logits = model(pixels)
    return {
        "loss": F.cross_entropy(logits, targets, reduction="none"),
        "accuracy": logits.argmax(1) == targets,
    }


def train(run: sw.Run[Settings]) -> None:
    settings, source = run.settings, run.settings.data or "the built-in digits"
    pretrained = load_pretrained(settings.backbone) if settings.backbone else None
    side = (settings.image_size or pretrained.description["side"]) if pretrained else None
    parts = training_parts(run, settings.validation_share, labelled=True, size=side)
    training, validation = parts["train"], parts.get("validation")
    classes = training.classes()
    if len(classes) < 2 or validation is None:
        raise sw.UserError(
            f"{source} has {len(training)} training images in the classes {classes}; "
            "a classifier needs two classes or more, and a --validation-share above 0"
        )
    if pretrained and (training.shape[0] not in (1, 3) or run.facts["full_scale"] is None):
        raise sw.UserError(
            f"{source} has {training.shape[0]} channels, from {training.range[0]:g} to {training.range[1]:g}; "
            "give a backbone grey or RGB pictures, or such arrays from 0 to 1 or 0 to 255"
        )
    if not pretrained and 1 in (settings.batch, settings.micro_batch or -(-settings.batch // run.workers.count)):
        raise sw.UserError("batch norm cannot train on one image at a time; give --batch and --micro-batch 2 or more")
    if pretrained:
        run.remember(backbone=pretrained.description | {"side": side})
    run.remember(classes=classes)

    model = with_fast_dropout(build_model(run), run)
    if isinstance(model, Classifier):
        step = max(1, len(training) // _SAMPLED_IMAGES, len(training) * math.prod(training.shape) // _SAMPLED_VALUES)
        sample = torch.from_numpy(training.pixels(slice(None, None, step))).float()
        model.mean.copy_(sample.mean(dim=(0, 2, 3))[:, None, None])
        model.deviation.copy_(sample.std(dim=(0, 2, 3)).clamp(min=1e-6)[:, None, None])
    elif pretrained:
        model.backbone.model.load_state_dict(pretrained.weights)
    del pretrained
    schedule = settings.schedule
    if schedule == AUTO:
        schedule = "6 epochs" if len(training) >= 10_000 else "30 epochs"
    trainer = run.trainer(model, objective, build_learners(model, settings, schedule))
    targets, actual = class_numbers(training, run), class_numbers(validation, run)
    examples: Any
    if isinstance(model, PretrainedClassifier) and not settings.backbone_lr:
        note(f"computing the frozen backbone's features of {len(training) + len(validation):,} images")
        with trainer.autocast():
            examples = Fetched(frozen_features(model, training), targets)
            held_out = sw.Batches(Fetched(frozen_features(model, validation), actual), EVALUATION_BATCH)
    else:
        examples = Shifted(training, targets, settings.shift)
        held_out = in_order(run, Fetched(validation, actual))
    callbacks: list[sw.Callback] = [
        ConfusionAtEnd(run, classes, lambda trainer: (actual, trainer.predict(held_out).argmax(1)))
    ]
    if settings.histograms_every:
        callbacks.append(sw.Histograms(settings.histograms_every))
    run.fit(trainer, run.batches(examples), until=schedule, validation=held_out, callbacks=callbacks)


@torch.no_grad()
def frozen_features(model: PretrainedClassifier, part: LabelledImages) -> np.ndarray:
    """A frozen backbone sees each image once, and not once an epoch."""
    starts, device = range(0, len(part), _BACKBONE_BATCH), model.head.weight.device
    blocks = (torch.tensor(part.pixels(slice(start, start + _BACKBONE_BATCH)), device=device) for start in starts)
    rows = (row for block in blocks for row in model.features(block).float().cpu().numpy())
    return mapped_rows(rows, np.float32, [model.backbone.features])


def in_order(run: sw.Run[Settings], data: Any) -> sw.Batches:
    return sw.Batches(data, _BACKBONE_BATCH if "backbone" in run.facts else EVALUATION_BATCH)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    given, share = read_as_trained(run, labelled=True), run.settings.validation_share
    test = scored_images(run, given, share)
    actual = class_numbers(test, run)
    trainer = run.evaluator(run.load(build_model(run)), with_bounds(objective, "accuracy", groups=test.groups()))
    batches = in_order(run, Fetched(test, actual))
    if run.settings.confusion is not None:
        predicted = trainer.predict(batches).argmax(1)
        if run.workers.is_leader:
            draw_confusion(run.settings.confusion, actual, predicted, run.facts["classes"], run.settings.split.title())

    def simple_scores(trained: sw.Run[Settings]) -> Scores | None:
        training = trained_images(run, given if trained is run else read_as_trained(trained, labelled=True), share)
        if training is None:
            return None
        guesses = simple_classifiers(training, class_numbers(training, run), test)
        return {name: {"accuracy": float(np.mean(each == actual))} for name, each in guesses.items()}

    metrics = trainer.evaluate(batches)
    with trainer.evaluating():  # for its faster matrix products
        return metrics | strongest(fitted_to_training(run, simple_scores))


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    check_table_name(options.out)
    given, pixels = read_pictures(options.inputs, run)
    logits = run.evaluator(run.load(build_model(run))).predict(in_order(run, pixels)).float()
    probabilities, numbers = logits.softmax(1).max(1)
    results = zip((run.facts["classes"][number] for number in numbers.tolist()), probabilities.tolist(), strict=True)
    write_predictions(options.out, ["class", "probability"], zip(given, results, strict=True), decimals=4)


def read_pictures(inputs: list[str], run: sw.Run[Settings]) -> tuple[list[Given], np.ndarray]:
    """Return the inputs that can be read, and their pixels in the shape and on the scale of the training images."""
    (channels, height, width), white, kind = run.facts["shape"], run.facts["full_scale"], picture_type(run)
    if white is None and kind != "float32":
        raise sw.UserError(
            f"{run.folder} was trained on arrays whose values are neither 0 to 1 nor 0 to 255, "
            "so a picture's pixels cannot be matched to them; rescale the arrays, and train again"
        )
    scale, bad, good = np.float32(white / images.WHITE[kind] if white else 1), BadItems("pictures"), []

    def decoded() -> Iterator[np.ndarray]:
        for file, given in files_to_predict(inputs, images.SUFFIXES, "pictures", partial(listed_pictures, bad=bad)):
            with bad.catching():
                yield images.read_image(file, channels=channels, size=(height, width), pixel_type=kind) * scale
                good.append(given)

    return good, mapped_rows(bad.settled(decoded()), np.float32, run.facts["shape"])


def export(run: sw.Run[Settings]) -> sw.Export:
    model, noise = run.load(build_model(run)), torch.randn(4, *run.facts["shape"], device=run.device)
    pixels = model.mean + model.deviation * noise if isinstance(model, Classifier) else model.white * noise.sigmoid()
    return sw.Export(
        model,
        inputs={"pixels": pixels},
        outputs=["logits"],
        dynamic={"pixels": {0: "batch"}},
        documents={"labels.txt": "".join(f"{name}\n" for name in run.facts["classes"])},
        instructions=instructions(run.facts),
    )


def build_model(run: sw.Run[Settings]) -> Classifier | PretrainedClassifier:
    facts, classes = run.facts, len(run.facts["classes"])
    if "backbone" in facts:
        return PretrainedClassifier(run.settings, facts["backbone"], facts["full_scale"], classes)
    return Classifier(run.settings, facts["shape"], classes)


def class_numbers(part: LabelledImages, run: sw.Run[Settings]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(run.facts["classes"])}
    for name in part.classes():
        if name not in numbers:
            raise sw.UserError(
                f"{run.settings.data}: the class {name!r} is not among the training images; {suggest(name, numbers)}"
            )
    return np.array([numbers[name] for name in part.labels.tolist()], dtype=np.int64)
