"""Speech to text with CTC: a network trained from scratch, or wav2vec2 fine-tuned."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.packed import plain_suffix
from samplewise.formats.speech import audio, transcripts
from samplewise.formats.speech.audio import describe_audio
from samplewise.formats.speech.transcripts import Spoken
from samplewise.formats.summary import counted, say_read
from samplewise.formats.tables import rows, writing
from samplewise.formats.tables.predictions import write_predictions
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.ctc import ctc_loss
from samplewise.recipes._shared.learners import build_learner, decay_groups
from samplewise.recipes.transcribe.backbone import Backbone, load_pretrained
from samplewise.recipes.transcribe.baseline import nearest_transcripts
from samplewise.recipes.transcribe.decoding import Decoder, best_path, count_ngrams
from samplewise.recipes.transcribe.examples import Example, Examples, FrontEnd
from samplewise.recipes.transcribe.model import MEL_BINS, Network
from samplewise.recipes.transcribe.parts import Parts, fingerprint
from samplewise.recipes.transcribe.scoring import (
    build_transcriber,
    copying_scores,
    error_rate,
    read_inputs,
    training_of,
    untuned_scores,
    word_error_interval,
    word_scores,
)
from samplewise.recipes.transcribe.settings import Facts, PredictOptions, Settings
from samplewise.recipes.transcribe.text import BLANK, character_errors, frames_needed, word_errors
from samplewise.recipes.transcribe.transcriber import Model, Transcriber, trained

__all__ = [
    "BadItems",
    "Decoder",
    "Facts",
    "PredictOptions",
    "Scores",
    "Settings",
    "Transcriber",
    "evaluate",
    "export",
    "nearest_transcripts",
    "plain_suffix",
    "predict",
    "rows",
    "train",
    "transcripts",
]


USUAL_RATE = 16_000


def objective_for(alphabet: Sequence[str]) -> Callable[[Model, Example], dict[str, Any]]:
    def objective(model: Model, batch: Example) -> dict[str, Any]:
        scores, frames = model(batch.inputs, batch.lengths)
        # Augmentation may leave too few frames for a transcript, which then has no loss.
        total = ctc_loss(
            scores, batch.symbols, frames, batch.symbol_counts, blank=BLANK, reduction="sum", zero_infinity=True
        )
        # The end counts as a symbol, so that silence is a sample too.
        loss = sw.Mean(total, (batch.symbol_counts + 1).sum())
        if model.training:
            return {"loss": loss}
        rows = zip(scores.cpu().numpy(), frames.tolist(), strict=True)
        guesses = [best_path(row[:count], alphabet) for row, count in rows]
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

    letters = {" ", *"".join(each.text for each in training)}
    model: Model
    if settings.backbone:
        pretrained = load_pretrained(settings.backbone)
        alphabet, rate = sorted(letters | pretrained.rows.keys() - {""}), pretrained.rate
        torch.manual_seed(settings.seed)
        model = pretrained.start(alphabet, settings.dropout or 0.0)
    else:
        pretrained, alphabet = None, sorted(letters)
        commonest = Counter(each.audio.rate for each in training).most_common(1)[0][0]
        rate = settings.sample_rate or min(USUAL_RATE, commonest)
        model = Network(settings, len(alphabet) + 1)
    front_end = FrontEnd(rate, raw=pretrained is not None)
    run.remember(alphabet=alphabet, sample_rate=rate, backbone=pretrained and pretrained.description)
    run.remember(utterances=fingerprint(training), ngrams=count_ngrams(each.text for each in training))
    del pretrained

    training = _learnable(training, model, front_end, parts)
    validation = _learnable(validation, model, front_end, parts)
    parts.settle()
    form = "as written" if settings.verbatim else "in lower case, without punctuation and [tags]"
    facts = {"train": parts.describe(training), "validation": parts.describe(validation)}
    facts["audio"] = describe_audio([each.audio for each in training + validation], rate)
    facts["text"] = f"{form}; {len(letters):,} characters: {''.join(sorted(letters))!r:.200}"
    say_read(settings.data or "", facts)

    examples = Examples(training, front_end, alphabet, augment=settings.augment)
    run.fit(
        run.trainer(model, objective_for(alphabet), _learner(model, settings)),
        run.batches(examples, lengths=examples.lengths, collate=sw.pad(), loaders=settings.loaders),
        until=settings.schedule,
        validation=Examples(validation, front_end, alphabet).in_order(),
        best="min error_then_loss",
    )


def _learnable(spoken: Sequence[Spoken], model: Model, front_end: FrontEnd, parts: Parts) -> list[Spoken]:
    frames = model.frames(torch.tensor([front_end.length(each.audio) for each in spoken])).tolist()
    kept = []
    for each, count in zip(spoken, frames, strict=True):
        heard = f"{each.place}: {each.name} lasts {each.audio.seconds:.2f} s"
        if each.audio.seconds > parts.settings.max_length:
            parts.leave_out(f"{heard}; cut it into segments, or raise --max-length")
        elif count < frames_needed(each.text):
            parts.leave_out(f"{heard}, too short to spell {len(each.text):,} characters; check the transcript")
        else:
            kept.append(each)
    return kept


def _learner(model: Model, settings: Settings) -> sw.Learner:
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

    transcriber = build_transcriber(run, settings)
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
    settings, out = replace(run.settings, **given), options.out
    writing.check_table_name(out)
    spoken = read_inputs(options.inputs)
    recordings = [each.audio for each in spoken]
    heard = audio.describe_audio(recordings, run.facts["sample_rate"])
    say_read(", ".join(options.inputs[:3]), {"inputs": counted(len(spoken), "utterances"), "audio": heard})
    texts = (searched for searched, _ in build_transcriber(run, settings)(recordings))
    if out is None or out.name != "text":
        given_rows = (each.cells if out and each.cells else [("audio", each.name)] for each in spoken)
        write_predictions(out, ["text"], zip(given_rows, zip(texts), strict=True))
        return
    if spaced := [each.name for each in spoken if len(each.name.split()) != 1]:
        raise sw.UserError(f"Kaldi's text cannot hold a name with spaces, such as {spaced[0]!r}; give --out a table")
    with writing.open_text(out) as file:
        file.writelines(f"{each.name} {text}".rstrip() + "\n" for each, text in zip(spoken, texts, strict=True))


def export(run: sw.Run[Settings]) -> sw.Export | sw.ExportFolder:
    (model, front_end), alphabet = trained(run), run.facts["alphabet"]
    if isinstance(model, Backbone):
        save = model.save
        return sw.ExportFolder(lambda folder: save(folder, alphabet, front_end.rate))
    assert front_end.extractor is not None
    symbols = ["<blank>", *("<space>" if letter == " " else letter for letter in alphabet)]
    return sw.Export(
        model,
        inputs={"features": 15 + 3 * torch.randn(3, 40, MEL_BINS), "lengths": torch.tensor([40, 17, 1])},
        outputs=["log_probabilities", "frames"],
        dynamic={"features": {0: "batch", 1: "time"}, "lengths": {0: "batch"}},
        documents={"symbols.txt": "\n".join([*symbols, ""]), "fbank.conf": front_end.extractor.as_config()},
        instructions=(
            f"- Mix the audio to one channel at {front_end.rate} Hz, with a full scale of 32768. `features` are "
            f"its Kaldi "
            "filterbanks under `fbank.conf`, padded with 0, and `lengths` counts each recording's frames.\n"
            "- `log_probabilities` has a column for each line of `symbols.txt`, and only its first `frames` "
            "rows count. "
            "Take the likeliest symbol of each, merge repeats, and drop `<blank>`."
        ),
    )
