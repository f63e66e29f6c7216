"""Stanza breaks in lyrics, from a CNN over the likeness of their lines."""

import inspect
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.errors import suggest, warn
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language import songs
from samplewise.formats.language.songs import Song
from samplewise.formats.summary import counted, say_read
from samplewise.formats.tables.predictions import write_predictions
from samplewise.formats.tables.writing import check_table_name
from samplewise.recipes._shared.baselines import strongest
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.intervals import bounds, known
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes._shared.splits import (
    TEST_SHARE,
    Pool,
    picked,
)
from samplewise.recipes.lyrics import features
from samplewise.recipes.lyrics.examples import NO_GAP, Batch, Songs, bare, by_length
from samplewise.recipes.lyrics.features import LINE_FEATURES
from samplewise.recipes.lyrics.model import PeriodicSegmenter, Segmenter
from samplewise.recipes.lyrics.outputs import PictureAtEnd, is_for_a_table, predicted_ends, songs_by_row, targets_of
from samplewise.recipes.lyrics.rules import rule_scores
from samplewise.recipes.lyrics.settings import Facts, PredictOptions, Settings
from samplewise.runs.migrations import splits as earlier

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def objective(model: Segmenter, batch: Batch) -> dict[str, Any]:
    return _metrics(model(batch.similarities, batch.features, batch.counts), batch.ends)


def _with_bounds(model: Segmenter, batch: Batch) -> dict[str, Any]:
    logits = model(batch.similarities, batch.features, batch.counts)
    predicted, actual = (logits > 0) & (batch.ends != NO_GAP), batch.ends == 1
    twice_hits, marked = 2 * (predicted & actual).sum(1), predicted.sum(1) + actual.sum(1)
    return _metrics(logits, batch.ends) | bounds("f1", twice_hits, marked, most=1)


def _metrics(logits: Tensor, ends: Tensor) -> dict[str, Any]:
    predicted, actual, gaps = logits > 0, ends == 1, ends != NO_GAP
    hits, claimed, real = (sw.mean(each, gaps) for each in (predicted & actual, predicted, actual))
    return {
        "loss": sw.mean(F.binary_cross_entropy_with_logits(logits, actual.to(logits.dtype), reduction="none"), gaps),
        "precision": sw.derived(_share, hits, claimed),
        "recall": sw.derived(_share, hits, real),
        "f1": sw.f1(predicted, actual, gaps),
    }


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def train(run: sw.Run[Settings]) -> None:
    settings, parts = run.settings, songs.read_songs(_given(run.settings.data))
    if "train" not in parts:
        raise sw.UserError(f"{settings.data} has only a {' and a '.join(parts)} split; add the training songs")
    rows = pool_of(run, parts).cut(**{name: 0 if name in parts else TEST_SHARE for name in ("validation", "test")})
    cut = {
        name: parts[name] if name != "train" and name in parts else picked(parts["train"], rows[name]) for name in rows
    }
    training, validation = cut["train"], cut["validation"]
    unbroken = [song.name for song in training if not any(song.ends())]
    if len(unbroken) == len(training):
        raise sw.UserError(
            f"{settings.data} leaves no song with a stanza break to train on; "
            "give three songs or more, each with a blank line between its stanzas"
        )
    if unbroken:
        warn(f"{len(unbroken):,} training songs, such as {unbroken[0]}, have no blank line; each counts as one stanza")
    run.remember(breaks=sw.digest(song.text for song in training + validation))
    say_read(_given(settings.data), {part: _described(chosen, part in parts) for part, chosen in cut.items()})

    model = with_fast_dropout(build_model(run), run)
    rate = sw.cosine(settings.lr, over=settings.schedule, warmup="5%")
    learner = build_learner(
        settings.optimizer,
        model.parameters(),
        peak=settings.lr,
        lr=rate,
        clip=sw.GlobalNorm(5.0),
        adam={"weight_decay": 0.1},
    )
    trainer = run.trainer(model, objective, learner)
    batches = run.batches(
        Songs(training, settings, half_bare=settings.model == "periodic"),
        lengths=[len(song.lines()) for song in training],
    )
    held_out, picture = by_length(validation, settings)[0], PictureAtEnd(run, validation)
    run.fit(trainer, batches, until=settings.schedule, validation=held_out, best="f1", callbacks=[picture])


def pool_of(run: sw.Run[Settings], parts: dict[str, list[Song]]) -> Pool:
    """A song is known by its lines, since its breaks are the labels."""
    whole, field = parts["train"], run.settings.group_by
    groups = None
    if field:
        tags = songs.read_tags(_given(run.settings.data), whole).get(field.lower(), {})
        tagged = {name: value for value in sorted(tags) for name in tags[value]}
        groups = [song.group or tagged.get(song.name, "") for song in whole]
    texts = [song.text for song in whole]
    cut_earlier = partial(earlier.songs, run.facts, texts, cuts_validation="validation" not in parts)
    return Pool(run, sw.HoldOut.keys("\n".join(song.lines()) for song in whole), cut_earlier, groups)


def _described(chosen: list[Song], is_given: bool) -> str:
    breaks = sum(sum(song.ends()) for song in chosen)
    return (
        f"{counted(len(chosen), 'songs')} with {counted(breaks, 'breaks')}{'' if is_given else ', held out of train'}"
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    settings, test = run.settings, held_out_songs(run)
    subsets = subsets_of(test, _given(settings.data), settings.subset)
    trainer = run.evaluator(run.load(build_model(run)), _with_bounds)
    batches, _ = by_length(test, settings)
    rules = rule_scores(test if settings.punctuation else list(map(bare, test)))
    metrics = known(trainer.evaluate(batches)) | strongest(rules) | {"songs": len(test)}
    for subset, chosen in subsets.items():
        scores = known(trainer.evaluate(by_length(chosen, settings)[0])) | {"songs": len(chosen)}
        metrics |= {f"{subset}/{name}": value for name, value in scores.items() if name != "loss"}
    return metrics


def held_out_songs(run: sw.Run[Settings]) -> list[Song]:
    """Return the split that `--split` names, or else the share of the training data that `train` kept out for it."""
    split = run.settings.split
    parts = songs.read_songs(_given(run.settings.data), enough=None if split == "train" else split)
    if split != "train" and split in parts:
        return parts[split]
    whole = {"train": next(iter(parts.values()))} | parts
    return picked(whole["train"], pool_of(run, whole).to_score(split))


def subsets_of(test: list[Song], data: Path, wanted: Sequence[str]) -> dict[str, list[Song]]:
    tags, subsets = songs.read_tags(data, test), {}
    for subset in wanted or tags.keys() & {"has_chorus"}:
        field, _, value = subset.lower().partition("=")
        if field not in tags:
            cure = suggest(field, tags) if tags else "list it in songs.jsonl, or sort the songs into folders"
            raise sw.UserError(f"--subset {subset}: no test song of {data} has the field {field!r}; {cure}")
        if value and value not in tags[field]:
            raise sw.UserError(
                f"--subset {subset}: no test song of {data} has that {field}; {suggest(value, tags[field])}"
            )
        for each in [value] if value else sorted(tags[field]):
            subsets[f"{field}={each}"] = [song for song in test if song.name in tags[field][each]]
    return subsets


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    (_predict_rows if is_for_a_table(options) else _predict_files)(run, options)


def _with_breaks(run: sw.Run[Settings], plain: Sequence[Song]) -> list[str]:
    predicted = predicted_ends(run.evaluator(run.load(build_model(run))), plain, run.settings)
    return [songs.joined(song.lines(), ends) for song, ends in zip(plain, predicted, strict=True)]


def _predict_rows(run: sw.Run[Settings], options: PredictOptions) -> None:
    check_table_name(options.out)
    plain, given = zip(*songs_by_row(options), strict=True)
    write_predictions(options.out, ["lyrics"], zip(given, zip(_with_breaks(run, plain)), strict=True))


def _predict_files(run: sw.Run[Settings], options: PredictOptions) -> None:
    targets = targets_of(options)
    plain, bad = {}, BadItems("songs")
    for source in targets:  # all of them, so that a bad file stops it before it writes
        with bad.catching():
            plain[source] = songs.read_song(source)
    bad.settle(len(targets))
    for source, text in zip(plain, _with_breaks(run, [*plain.values()]), strict=True):
        if (target := targets[source]) is None:
            print(text)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text + "\n", encoding="utf-8")


def export(run: sw.Run[Settings]) -> sw.Export:
    example = Songs([Song("", "\n".join("la" * size for size in range(1, 8)))], run.settings).get_batch([0, 0])
    return sw.Export(
        run.load(build_model(run)),
        inputs={"similarities": example.similarities, "features": example.features, "counts": example.counts},
        outputs=["logits"],
        dynamic={
            "similarities": {0: "batch", 2: "lines", 3: "lines"},
            "features": {0: "batch", 1: "lines"},
            "counts": {0: "batch"},
        },
        documents={
            "channels.txt": "".join(f"{kind}\n" for kind in run.settings.similarities),
            "features.py": inspect.getsource(features),
        },
        instructions=(
            "- Take a song's lines in Unicode's form NFC, without white space at their ends, and drop the blank ones. "
            f"{'' if run.settings.punctuation else 'Pass each through `without_marks`. '}"
            "`counts` is their number, and shorter songs are padded with 0.\n"
            "- `similarities` is `similarity_matrices(lines, kinds)`, for the kinds in `channels.txt`, and `features` "
            "is `line_features(lines)`. These functions are in `features.py`, which needs NumPy and RapidFuzz.\n"
            "- A value of `logits` above 0 ends a stanza after its line. That of the last line means nothing."
        ),
    )


def build_model(run: sw.Run[Settings]) -> Segmenter:
    settings = run.settings
    kind = PeriodicSegmenter if settings.model == "periodic" else Segmenter
    return kind(
        len(settings.similarities),
        LINE_FEATURES * settings.line_features,
        window=settings.context,
        filters=settings.channels,
        hidden=settings.width,
        dropout=settings.dropout,
    )


def _given(data: Path | None) -> Path:
    if data is None:
        raise sw.UserError("there are no songs; give --data a folder with a .txt file for each")
    return data
