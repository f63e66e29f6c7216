"""Action classification with 3-D convolutions."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.compat import cntk
from samplewise.formats.bad_items import BadItems
from samplewise.formats.tables.predictions import files_to_predict, write_predictions
from samplewise.formats.tables.writing import check_table_name
from samplewise.formats.video.video_lists import Video, listed_videos
from samplewise.formats.video.video_sets import classes_of
from samplewise.formats.video.videos import SUFFIXES
from samplewise.recipes._shared import learners
from samplewise.recipes._shared.baselines import if_possible
from samplewise.recipes._shared.confusion import ConfusionAtEnd, draw_confusion
from samplewise.recipes._shared.intervals import with_bounds
from samplewise.recipes.video.baseline import regression_accuracy
from samplewise.recipes.video.clips import Clips
from samplewise.recipes.video.model import Classifier, build_model, colour_channels
from samplewise.recipes.video.parts import divide, read_parts, say_what_was_read, scored_videos, trained_videos
from samplewise.recipes.video.scoring import (
    in_order,
    log_probabilities,
    predicted_classes,
    predictions,
)
from samplewise.recipes.video.settings import Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def objective(model: Classifier, batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
    clips, targets, weights = batch
    scores = log_probabilities(model, clips)
    return {"loss": weights * F.nll_loss(scores, targets, reduction="none"), "accuracy": scores.argmax(1) == targets}


_CNTK_MOMENTUM_SAMPLES = 4096


def train(run: sw.Run[Settings]) -> None:
    training, validation = choose_videos(run)
    clips = Clips(run, training, training=True)
    held_out = Clips(run, validation)
    model = build_model(run)
    schedule = sw.Span.parse(str(run.settings.schedule), "--schedule")
    trainer = run.trainer(model, objective, build_learner(run.settings, model, schedule, len(training)))
    if not validation:
        run.fit(trainer, run.batches(clips), until=schedule)
        return
    batches = in_order(run, held_out)
    confusion = ConfusionAtEnd(
        run, run.facts["classes"], lambda trainer: (held_out.targets, predicted_classes(trainer, batches))
    )
    run.fit(trainer, run.batches(clips), until=schedule, validation=batches, best="accuracy", callbacks=[confusion])


def choose_videos(run: sw.Run[Settings]) -> tuple[list[Video], list[Video]]:
    """Return the training and the validation videos, decoded, and remember what `evaluate` needs to know."""
    settings, parts = run.settings, read_parts(run)
    cut = divide(run, parts)
    training, validation = cut["train"], cut["validation"]
    classes = classes_of(training)
    if len(classes) < 2:
        raise sw.UserError(f"{settings.data} has only the class {classes[0]!r} to train on; add videos of another")
    run.remember(classes=classes, training_videos=len(training))
    say_what_was_read(run, parts, cut)
    return training, validation


def build_learner(settings: Settings, model: Classifier, schedule: sw.Span, videos: int) -> sw.Learner:
    assert settings.lr is not None
    if not settings.preset or settings.optimizer != "cntk-momentum":
        rate = sw.cosine(settings.lr, over=schedule, warmup="10%")
        return learners.build_learner(
            settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, adam={"weight_decay": 0.05}
        )
    if schedule.unit == "steps":
        raise sw.UserError("the preset schedules its learning rate in samples; give --schedule in epochs or samples")
    third = max(1, round(schedule.amount * (videos if schedule.unit == "epochs" else 1) / 3))
    return cntk.momentum_sgd(
        model.parameters(),
        cntk.learning_parameter_schedule_per_sample([settings.lr, settings.lr / 10, settings.lr / 100], third),
        cntk.momentum_as_time_constant_schedule(_CNTK_MOMENTUM_SAMPLES),
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    model, parts = run.load(build_model(run)), read_parts(run)
    test = Clips(run, scored_videos(run, parts))
    trainer = run.evaluator(model, with_bounds(objective, "accuracy", groups=[video.group for video in test.videos]))
    batches = in_order(run, test)
    if run.settings.confusion is not None:
        predicted = predicted_classes(trainer, batches)
        if run.workers.is_leader:
            draw_confusion(
                run.settings.confusion, test.targets, predicted, run.facts["classes"], run.settings.split.title()
            )
    metrics = trainer.evaluate(batches)
    with if_possible():
        metrics["baseline_accuracy"] = regression_accuracy(Clips(run, trained_videos(run, parts)), test)
    return metrics | {"videos": len(test)}


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    if options.top < 1:
        raise sw.UserError(f"--top={options.top} is out of range; give a whole number from 1 up")
    check_table_name(options.out)
    top = min(options.top, len(run.facts["classes"]))
    bad = BadItems("rows")
    inputs = files_to_predict(options.inputs, SUFFIXES, "videos", partial(listed_videos, bad=bad))
    bad.settle(len(inputs) + bad.count)
    names = [f"{name}_{rank}" for rank in range(1, top + 1) for name in ("class", "probability")]
    write_predictions(options.out, names, predictions(run, inputs, top), decimals=4)


def export(run: sw.Run[Settings]) -> sw.Export:
    """The preset's dense layers fix the length of a clip. The light network averages over any."""
    settings = run.settings
    return sw.Export(
        run.load(build_model(run)),
        inputs={"clips": torch.randint(256, (2, colour_channels(settings), *settings.clip_shape), dtype=torch.uint8)},
        outputs=["logits"],
        dynamic={"clips": {0: "batch"} if settings.preset else {0: "batch", 2: "time"}},
        documents={"labels.txt": "".join(f"{name}\n" for name in run.facts["classes"])},
        instructions=instructions(settings),
    )


def instructions(settings: Settings) -> str:
    assert settings.image_size is not None
    frames, height, width = settings.clip_shape
    colours = "R, G and B" if colour_channels(settings) == 3 else "grey (FFmpeg's `gray`, at full range)"
    averaging = f"averages the softmax of {settings.clips} clips, evenly spaced from the first frame to the last"
    return (
        f"- `clips` is [batch, channels, time, height, width] in {colours}, from 0 to 255, with the top row first.\n"
        f"- Turn the video upright, bring it to {settings.frame_rate:g} frames a second, and scale all of each frame "
        f"to {settings.image_size[1]} wide by {settings.image_size[0]} high, by averaging areas. Then take the "
        f"central {width} by {height} pixels of {frames} frames. A shorter video repeats its last frame.\n"
        "- `logits` has a column for each line of `labels.txt`. "
        f"`samplewise predict` {averaging if settings.clips > 1 else 'takes the middle clip'}."
    )
