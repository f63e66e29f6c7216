"""Scoring a video, by the mean of its clips' probabilities."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.arrays import mapped_rows
from samplewise.formats.bad_items import BadItems
from samplewise.formats.tables.predictions import Given
from samplewise.formats.video.videos import Undecodable, read_frames
from samplewise.recipes.video.clips import Clips, decoding_of, spaced_clips
from samplewise.recipes.video.model import Classifier, build_model
from samplewise.recipes.video.settings import Settings


def log_probabilities(model: Classifier, clips: Tensor) -> Tensor:
    """From [videos, clips, channels, time, height, width] to [videos, classes]."""
    logits = model(clips.flatten(0, 1)).float().unflatten(0, clips.shape[:2])
    averaged: Tensor = logits.log_softmax(2).logsumexp(1) - math.log(clips.shape[1])
    return averaged


def in_order(run: sw.Run[Settings], clips: Clips) -> sw.Batches:
    return sw.Batches(clips, _videos_at_once(run.settings))


def _videos_at_once(settings: Settings) -> int:
    """They have about as many clips as a forward pass of training."""
    size = settings.micro_batch if isinstance(settings.micro_batch, int) else settings.batch
    return max(1, (size or 1) // settings.clips)


def predicted_classes(trainer: sw.Trainer, batches: sw.Batches) -> Tensor:
    classes: Tensor = trainer.predict(batches, lambda model, batch: log_probabilities(model, batch[0]).argmax(1))
    return classes


def predictions(
    run: sw.Run[Settings], files: list[tuple[Path, Given]], top: int
) -> Iterator[tuple[Given, list[object]]]:
    model, classes, bad = run.load(build_model(run)), run.facts["classes"], BadItems("videos")
    decoding = decoding_of(run.settings)

    def decoded() -> Iterator[tuple[Given, Tensor]]:
        for file, given in files:
            try:  # these videos are read once, so they stay out of the lasting cache
                yield given, spaced_clips(mapped_rows(read_frames(file, decoding), "u1", decoding[:3]), run.settings)
            except Undecodable as error:
                bad.add(str(error))

    videos = decoded()
    while some := list(islice(videos, _videos_at_once(run.settings))):
        with torch.no_grad(), run.autocast():
            best = log_probabilities(model, torch.stack([clips for _, clips in some]).to(run.device)).exp().topk(top)
        for (given, _), numbers, chances in zip(some, best.indices.tolist(), best.values.tolist(), strict=True):
            yield (
                given,
                [cell for number, chance in zip(numbers, chances, strict=True) for cell in (classes[number], chance)],
            )
    bad.settle(len(files), lenient=True)
