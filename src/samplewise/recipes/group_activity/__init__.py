"""What each person in a clip does, and what their group does."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats import paths
from samplewise.formats.summary import counted, listed, say_read
from samplewise.formats.tables.writing import names_a_table
from samplewise.formats.video.scenes import Scenes, Video, Window
from samplewise.recipes._shared.baselines import if_possible
from samplewise.recipes._shared.confusion import ConfusionAtEnd, draw_confusion
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.image_backbone import ImageBackbone, build_learners, load_pretrained
from samplewise.recipes._shared.intervals import with_bounds
from samplewise.recipes._shared.splits import rule_of
from samplewise.recipes.group_activity.baseline import forest_accuracies
from samplewise.recipes.group_activity.deployed import export_of
from samplewise.recipes.group_activity.examples import Examples, Training, collate
from samplewise.recipes.group_activity.model import (
    Batch,
    GroupNetwork,
    Network,
    PooledNetwork,
    PretrainedCrops,
    crop_network,
)
from samplewise.recipes.group_activity.outputs import Label, Prediction, write_predictions
from samplewise.recipes.group_activity.settings import Facts, PredictOptions, Settings
from samplewise.recipes.group_activity.splits import (
    LAYOUTS,
    assign_parts,
    check_distinct,
    divided,
    find_videos,
    reads_pictures,
    video_keys,
)
from samplewise.runs.migrations import splits as earlier

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


EVALUATION_BATCH = 32


def objective_with(person_weight: float) -> Callable[[Network, Batch], dict[str, Any]]:
    @sw.with_counts(lambda batch: (len(batch.activities), (batch.actions >= 0).sum()))
    def objective(model: Network, batch: Batch) -> dict[str, Any]:
        group, people = model(batch.boxes, batch.pictured, batch.crops)
        known = batch.actions >= 0
        group_loss, person_loss = sw.mean(group.loss(batch.activities)), sw.mean(people.loss(batch.actions), known)
        return {
            "loss": group_loss + person_weight * person_loss,
            "group_accuracy": group.probabilities().argmax(-1) == batch.activities,
            "person_accuracy": sw.mean(people.probabilities().argmax(-1) == batch.actions, known),
            "group_loss": group_loss,
            "person_loss": person_loss,
        }

    return objective


def train(run: sw.Run[Settings]) -> None:
    settings = run.settings
    layout, videos = find_videos(settings.data)
    videos = assign_parts(videos, settings.test_videos, settings.validation_videos)
    window = Window(settings.frames, settings.stride or layout.stride)
    scenes, rows = divided(run, layout, videos, window)
    training, validation = rows["train"], rows["validation"]
    test_videos = [video.name for video in videos if video.part == "test"] or names_of(scenes, rows["test"])
    pixels = reads_pictures(settings, scenes, training)
    if settings.pixels == "on" and not pixels:
        raise sw.UserError(f"{settings.data} has no picture of any training clip; add them, or use --pixels off")
    if settings.backbone and not pixels:
        raise sw.UserError(f"{settings.data} has no picture of any training clip; add them, or leave out --backbone")
    pretrained = load_pretrained(settings.backbone) if settings.backbone else None
    if pretrained:
        run.remember(backbone=pretrained.description)
    run.remember(
        layout=layout.name,
        window=window,
        pixels=pixels,
        training_videos=names_of(scenes, training),
        validation_videos=names_of(scenes, validation),
        clips=len(scenes),
        checksum=scenes.checksum(),
    )
    if len(rows["test"]):
        run.remember(held_out_videos=test_videos)
    if pixels:
        files = dict.fromkeys(file for number in training.tolist() for file in scenes.pictures_of(number) if file)
        run.remember(pictures=run.workers.from_leader(lambda: sw.digest(files.keys())))
    counts = np.bincount(scenes.index["activity"][training], minlength=len(layout.activities))
    say_read(
        f"{settings.data} ({layout.name})",
        {
            "train": counted(len(training), "clips", run.facts["training_videos"]),
            "validation": counted(len(validation), "clips", run.facts["validation_videos"]),
            "test": listed(test_videos),
            "activities": listed(f"{name} ({count:,})" for name, count in zip(layout.activities, counts, strict=True)),
            "actions": listed(layout.actions),
            "pictures": f"{scenes.count_pictured():,} clips have pictures" if pixels else "none are read; boxes alone",
        },
    )

    model = with_fast_dropout(build_model(run), run)
    if pretrained:
        model.get_submodule("appearance.backbone.model").load_state_dict(pretrained.weights)
    del pretrained
    learners = build_learners(model, settings, settings.schedule, adam={"weight_decay": settings.weight_decay})
    trainer = run.trainer(model, objective_with(settings.person_weight), learners)
    options: dict[str, Any] = {}
    if len(validation):
        examples = Examples(scenes, validation, crop_size(run))
        plot = ConfusionAtEnd(run, layout.activities, lambda trainer: outcomes(run, trainer, examples))
        # On unseen videos the loss is lowest before the network has learned much, so it makes a poor judge.
        options = {"validation": in_order(run, examples), "best": "group_accuracy", "callbacks": [plot]}
    examples_to_fit = Training(
        Examples(scenes, training, crop_size(run)),
        layout,
        balance=settings.balance,
        augment=settings.augment,
        narrows=layout.is_majority and isinstance(model, PooledNetwork),
    )
    run.fit(
        trainer,
        run.batches(examples_to_fit, collate=collate, loaders=settings.loaders),
        until=settings.schedule,
        **options,
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    settings = run.settings
    examples = examples_to_test(run) if settings.split == "test" else stored_examples(run, settings.split)
    videos = examples.scenes.index["video"][examples.chosen]
    objective = with_bounds(objective_with(settings.person_weight), "group_accuracy", groups=videos)
    trainer = run.evaluator(run.load(build_model(run)), objective)
    if settings.confusion is not None:
        actual, predicted = outcomes(run, trainer, examples)
        if run.workers.is_leader:
            activities = LAYOUTS[run.facts["layout"]].activities
            draw_confusion(settings.confusion, actual, predicted, activities, settings.split.title())
    metrics = trainer.evaluate(in_order(run, examples))
    with if_possible():
        metrics |= forest_accuracies(stored_examples(run, "train"), examples)
    return metrics


def examples_to_test(run: sw.Run[Settings]) -> Examples:
    videos = videos_to_test(run)
    scenes = Scenes(videos, Window(*run.facts["window"]))
    if not len(scenes):
        raise sw.UserError(f"{run.settings.data} has no labelled test clip; to label clips, use samplewise predict")
    used = {*run.facts["training_videos"], *run.facts["validation_videos"]}
    if (rule := rule_of(run)) is not None:
        if rule.trained_among(video_keys(scenes, np.unique(scenes.index["video"]))):
            names = listed(video.name for video in videos)
            raise sw.UserError(
                f"training used some of the videos {names}, so the scores would be too high; test on others"
            )
    elif familiar := [video.name for video in videos if video.name in used]:
        warn(f"training used videos named {', '.join(familiar)}; if these are the same, the scores are too high")
    return every_example(run, scenes)


def stored_examples(run: sw.Run[Settings], part: str) -> Examples:
    """Return "train" or "validation" as training divided them."""
    settings, training, validation = run.settings, run.facts["training_videos"], run.facts["validation_videos"]
    names = training if part == "train" else validation
    if not names:
        raise sw.UserError(
            f"{run.folder} was trained without validation; "
            "give --split train or test, or train a new run with --validation-share 0.15"
        )
    videos = [video for video in find_videos(settings.data, trained_on=run.facts["layout"])[1] if video.name in names]
    if missing := set(names) - {video.name for video in videos}:
        raise sw.UserError(
            f"{settings.data} lacks the {part} videos {listed(sorted(missing))}; give the run's own data"
        )
    scenes = Scenes(videos, Window(*run.facts["window"]))
    chosen = np.arange(len(scenes))
    if training == validation:
        chosen = earlier.scenes(run.facts, names * len(scenes), settings.validation_share or 0)[part]
    return Examples(scenes, chosen, crop_size(run))


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    out = options.out or Path("predictions")
    if not names_a_table(out):
        paths.check_folder_name(out, "two tables and the pictures, or the name of a table")
    videos = [
        video for path in options.inputs for video in find_videos(Path(path), trained_on=run.facts["layout"])[1]
    ] or videos_to_test(run)
    scenes = Scenes(videos, Window(*run.facts["window"]), labelled=False)
    check_distinct(scenes)
    for path in write_predictions(out, predictions(run, scenes)):
        print(path)


def predictions(run: sw.Run[Settings], scenes: Scenes) -> Iterator[Prediction]:
    """Yield a batch's clips before the next is read, so that any amount of data fits."""
    layout, model = LAYOUTS[run.facts["layout"]], run.load(build_model(run))
    examples = every_example(run, scenes)
    for start in range(0, len(scenes), EVALUATION_BATCH):
        numbers = range(start, min(start + EVALUATION_BATCH, len(scenes)))
        batch = collate([examples[number] for number in numbers])
        with torch.no_grad():
            guesses = model(*(x.to(run.device) for x in batch[:3]))
            group, people = (guess.probabilities().cpu().numpy() for guess in guesses)
        for number, activity, actions in zip(numbers, group, people, strict=True):
            clip = scenes[number]
            yield Prediction(
                scenes.video_of(number).name,
                clip,
                scenes.pictures_of(number)[scenes.window.key],
                likeliest(activity, layout.activities),
                [likeliest(action, layout.actions) for action in actions[: len(clip.people)]],
            )


def likeliest(probabilities: np.ndarray, names: tuple[str, ...]) -> Label:
    number = int(probabilities.argmax())
    return Label(number, names[number], float(probabilities[number]))


def export(run: sw.Run[Settings]) -> sw.Export:
    return export_of(
        run.load(build_model(run)), LAYOUTS[run.facts["layout"]], Window(*run.facts["window"]), crop_size(run)
    )


def build_model(run: sw.Run[Settings]) -> Network:
    settings, layout = run.settings, LAYOUTS[run.facts["layout"]]
    if settings.is_pooled(layout, has_pictures=run.facts["pixels"]):
        return PooledNetwork(len(layout.activities), len(layout.actions), settings.dropout)
    appearance: nn.Module | None = None
    if "backbone" in run.facts:
        backbone = ImageBackbone(run.facts["backbone"], frozen=not settings.backbone_lr)
        backbone.check_size(settings.crop_size, "--crop-size")
        appearance = PretrainedCrops(backbone, settings.width)
    elif run.facts["pixels"]:
        appearance = crop_network(settings.crop_size, settings.channels, settings.width)
    return GroupNetwork(len(layout.activities), len(layout.actions), settings.width, settings.dropout, appearance)


def videos_to_test(run: sw.Run[Settings]) -> list[Video]:
    settings = run.settings
    _, videos = find_videos(settings.data, trained_on=run.facts["layout"])
    names = {video.name for video in videos}
    # Other data than the run's need not hold the videos that its settings name.
    test = [name for name in settings.test_videos if name in names or "test_videos" in run.given]
    validation = [name for name in settings.validation_videos if name in names and name not in test]
    if named := [video for video in assign_parts(videos, test, validation) if video.part == "test"]:
        return named
    used = {*run.facts["training_videos"], *run.facts["validation_videos"]}
    if not names & {*run.facts["training_videos"]}:
        return videos
    return [video for video in videos if video.name in run.facts.get("held_out_videos", names - used)]


def crop_size(run: sw.Run[Settings]) -> tuple[int, int] | None:
    return run.settings.crop_size if run.facts["pixels"] else None


def every_example(run: sw.Run[Settings], scenes: Scenes) -> Examples:
    if run.facts["pixels"] and (bare := len(scenes) - scenes.count_pictured()):
        warn(f"the model reads crops, but {bare:,} of {len(scenes):,} clips have no picture; it uses only their boxes")
    return Examples(scenes, np.arange(len(scenes)), crop_size(run))


def in_order(run: sw.Run[Settings], examples: Examples) -> sw.Batches:
    return sw.Batches(examples, EVALUATION_BATCH, collate=collate, loaders=run.settings.loaders)


def outcomes(run: sw.Run[Settings], trainer: sw.Trainer, examples: Examples) -> tuple[np.ndarray, Tensor]:
    def activities(model: Network, batch: Batch) -> Any:
        return model(batch.boxes, batch.pictured, batch.crops)[0].probabilities().argmax(-1)

    return examples.activities(), trainer.predict(in_order(run, examples), activities)


def names_of(scenes: Scenes, chosen: np.ndarray) -> list[str]:
    return [scenes.videos[number].name for number in np.unique(scenes.index["video"][chosen])]
