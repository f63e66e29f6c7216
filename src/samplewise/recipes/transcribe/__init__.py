"""Speech to text: a CTC network trained from scratch, or Whisper or wav2vec2 fine-tuned."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

import samplewise as sw
from samplewise.formats.speech import audio
from samplewise.formats.speech.audio import describe_audio
from samplewise.formats.speech.transcripts import Spoken
from samplewise.formats.summary import counted, say_read
from samplewise.formats.tables import writing
from samplewise.formats.tables.predictions import write_predictions
from samplewise.recipes._shared.baselines import fitted_to_training, strongest
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.learners import build_learner, decay_groups
from samplewise.recipes.transcribe import recognisers
from samplewise.recipes.transcribe.examples import Example, Examples
from samplewise.recipes.transcribe.parts import Parts
from samplewise.recipes.transcribe.recognisers import Recogniser
from samplewise.recipes.transcribe.scoring import (
    copying_scores,
    error_rate,
    read_inputs,
    training_of,
    untuned_scores,
    word_error_interval,
    word_scores,
)
from samplewise.recipes.transcribe.settings import Facts, PredictOptions, Settings
from samplewise.recipes.transcribe.text import character_errors, letters_of, word_errors
from samplewise.recipes.transcribe.transcriber import Transcriber

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def objective_for(recogniser: Recogniser) -> Callable[[nn.Module, Example], dict[str, Any]]:
    def objective(model: nn.Module, batch: Example) -> dict[str, Any]:
        total, guesses = recogniser.loss(model, batch)
        # The end counts as a symbol, so that silence is a sample too.
        loss = sw.Mean(total, (batch.symbol_counts + 1).sum())
        if model.training:
            return {"loss": loss}
        characters = sw.Mean(*character_errors(guesses, batch.texts))
        return {
            "loss": loss,
            "greedy_word_error": sw.Mean(*word_errors(guesses, batch.texts)),
            "greedy_character_error": characters,
            # The loss may rise while errors still fall, so it only breaks the ties of a small validation split.
            "error_then_loss": sw.derived(lambda error, nats: error + nats / 1000, characters, loss),
        }

    return objective


def train(run: sw.Run[Settings]) -> None:
    settings, parts = run.settings, Parts(run)
    parts.cut()
    training, validation = parts["train"], parts["validation"]
    if not any(each.text for each in training) or not any(each.text for each in validation):
        parts.settle()
        raise sw.UserError(f"{settings.data} has too few words to train and validate on; give it a training split")

    recogniser, letters = recognisers.start(run, training), letters_of(each.text for each in training)
    model, front_end = with_fast_dropout(recogniser.model, run), recogniser.front_end
    training, validation = _learnable(training, recogniser, parts), _learnable(validation, recogniser, parts)
    parts.settle()
    form = "as written" if settings.verbatim else "in lower case, without punctuation and [tags]"
    facts = {"train": parts.describe(training), "validation": parts.describe(validation)}
    facts["audio"] = describe_audio([each.audio for each in training + validation], front_end.rate)
    facts["text"] = f"{form}; {len(letters):,} characters: {''.join(letters)!r:.200}"
    facts["model"] = recogniser.summary()
    say_read(settings.data or "", facts)

    examples = Examples(training, front_end, recogniser.symbols, augment=settings.augment)
    run.fit(
        run.trainer(model, objective_for(recogniser), _learner(model, settings)),
        run.batches(examples, lengths=examples.lengths, collate=sw.pad(), loaders=settings.loaders),
        until=settings.schedule,
        validation=Examples(validation, front_end, recogniser.symbols).in_order(),
        best="min error_then_loss",
    )


def _learnable(spoken: Sequence[Spoken], recogniser: Recogniser, parts: Parts) -> list[Spoken]:
    rooms = recogniser.room(torch.tensor([recogniser.front_end.length(each.audio) for each in spoken])).tolist()
    kept = []
    for each, room in zip(spoken, rooms, strict=True):
        heard = f"{each.place}: {each.name} lasts {each.audio.seconds:.2f} s"
        if each.audio.seconds > parts.settings.max_length:
            parts.leave_out(f"{heard}; cut it into segments, or raise --max-length")
        elif room < recogniser.room_needed(each.text):
            parts.leave_out(f"{heard}, too short to spell {len(each.text):,} characters; check the transcript")
        else:
            kept.append(each)
    return kept


def _learner(model: nn.Module, settings: Settings) -> sw.Learner:
    groups = decay_groups((each for each in model.parameters() if each.requires_grad), settings.weight_decay)
    assert settings.lr is not None
    rate, clip = settings.learning_rate(), sw.GlobalNorm(settings.max_grad_norm)
    return build_learner(settings.optimizer, groups, peak=settings.lr, lr=rate, clip=clip, adam={"betas": (0.9, 0.98)})


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    settings, parts = run.settings, Parts(run)
    other = settings.data if "data" in run.given and "test_data" not in run.given and not training_of(run) else None
    scored = parts.elsewhere(other, settings.split) if other else parts[settings.split]
    parts.settle()
    if not any(each.text for each in scored):
        raise sw.UserError(
            f"{settings.data} has no {settings.split} split with words in it; "
            "name one with --test-data, or give --split validation"
        )
    # Sorted by length, so that little is spent on padding.
    scored = sorted(scored, key=lambda each: each.audio.seconds)
    recordings, truths = [each.audio for each in scored], [each.text for each in scored]
    heard = audio.describe_audio(recordings, run.facts["sample_rate"])
    say_read(
        other or settings.test_data or settings.data or "", {settings.split: parts.describe(scored), "audio": heard}
    )

    transcriber = Transcriber(recognisers.trained(run), settings.max_length)
    searched, greedy = zip(*transcriber(recordings), strict=True)
    baselines = {
        **fitted_to_training(run, partial(copying_scores, recordings, truths)),
        **untuned_scores(run, transcriber, recordings, truths),
    }
    return {
        **word_scores(searched, truths),
        **word_error_interval(searched, scored),
        **strongest(baselines, lower=["word_error"]),
        "character_error": error_rate(*character_errors(searched, truths)),
        "greedy_word_error": error_rate(*word_errors(greedy, truths)),
    }


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    given = {name: value for name in ("beam", "lm_weight") if (value := getattr(options, name)) is not None}
    out = options.out
    writing.check_table_name(out)
    spoken = read_inputs(options.inputs)
    recordings = [each.audio for each in spoken]
    heard = audio.describe_audio(recordings, run.facts["sample_rate"])
    say_read(", ".join(options.inputs[:3]), {"inputs": counted(len(spoken), "utterances"), "audio": heard})
    transcriber = Transcriber(recognisers.trained(run, **given), run.settings.max_length)
    texts = (searched for searched, _ in transcriber(recordings))
    if out is None or out.name != "text":
        given_rows = (each.cells if out and each.cells else [("audio", each.name)] for each in spoken)
        write_predictions(out, ["text"], zip(given_rows, zip(texts), strict=True))
        return
    if spaced := [each.name for each in spoken if len(each.name.split()) != 1]:
        raise sw.UserError(f"Kaldi's text cannot hold a name with spaces, such as {spaced[0]!r}; give --out a table")
    with writing.open_text(out) as file:
        file.writelines(f"{each.name} {text}".rstrip() + "\n" for each, text in zip(spoken, texts, strict=True))


def export(run: sw.Run[Settings]) -> sw.Export | sw.ExportFolder:
    return recognisers.trained(run).export()
