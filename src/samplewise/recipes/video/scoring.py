"""Scoring a video, by the mean of its clips' probabilities."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.tables.predictions import Given
from samplewise.formats.video.videos import Undecodable
from samplewise.recipes.video.clips import Clips, open_cache, spaced_clips
from samplewise.recipes.video.model import Classifier, build_model
from samplewise.recipes.video.settings import Settings


def log_probabilities(model: Classifier, clips: Tensor) -> Tensor:
    """From [videos, clips, channels, time, height, width] to [videos, classes]."""
    logits = model(clips.flatten(0, 1)).float().unflatten(0, clips.shape[:2])
    averaged: Tensor = logits.log_softmax(2).logsumexp(1) - math.log(clips.shape[1])
    return averaged


def in_order(run: sw.Run[Settings], clips: Clips) -> sw.Batches:
    """Batches with about as many clips as a forward pass of training."""
    settings = run.settings
    size = settings.micro_batch if isinstance(settings.micro_batch, int) else settings.batch
    return sw.Batches(clips, max(1, (size or 1) // settings.clips))


def predicted_classes(trainer: sw.Trainer, batches: sw.Batches) -> Tensor:
    classes: Tensor = trainer.predict(batches, lambda model, batch: log_probabilities(model, batch[0]).argmax(1))
    return classes


def predictions(
    run: sw.Run[Settings], files: list[tuple[Path, Given]], top: int
) -> Iterator[tuple[Given, list[object]]]:
    model, classes, bad = run.load(build_model(run)), run.facts["classes"], BadItems("videos")
    for file, given in files:
        try:
            # These videos are read once, so they stay out of the lasting cache.
            with tempfile.TemporaryDirectory() as folder:
                clips = spaced_clips(open_cache(run.settings, Path(folder)).frames(file), run.settings)
        except Undecodable as error:
            bad.add(str(error))
            continue
        with torch.no_grad():
            best = log_probabilities(model, clips[None].to(run.device))[0].exp().topk(top)
        ranked = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        yield given, [cell for number, chance in ranked for cell in (classes[number], chance)]
    bad.settle(len(files), lenient=True)
