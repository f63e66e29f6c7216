"""Training with the CTC loss."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

import samplewise as sw
from samplewise.formats.speech.audio import describe_audio
from samplewise.formats.speech.transcripts import Spoken
from samplewise.formats.summary import say_read
from samplewise.recipes._shared.ctc import ctc_loss
from samplewise.recipes._shared.learners import build_learner, decay_groups
from samplewise.recipes.transcribe.backbone import Backbone, load_pretrained
from samplewise.recipes.transcribe.decoding import best_path, count_ngrams
from samplewise.recipes.transcribe.examples import Example, Examples, FrontEnd
from samplewise.recipes.transcribe.network import Network
from samplewise.recipes.transcribe.parts import Parts, fingerprint
from samplewise.recipes.transcribe.settings import Settings
from samplewise.recipes.transcribe.text import BLANK, character_errors, frames_needed, word_errors

USUAL_RATE = 16_000

Model = Network | Backbone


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
    settings, parts = run.settings, Parts(run.settings)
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
    assert settings.schedule is not None
    run.fit(
        run.trainer(model, objective_for(alphabet), _learner(model, settings)),
        run.batches(examples, lengths=examples.lengths, collate=sw.pad(), loaders=settings.loaders),
        until=settings.schedule,
        validation=Examples(validation, front_end, alphabet).in_order(),
        best="min error_then_loss",
    )


def trained(run: sw.Run[Settings]) -> tuple[Model, FrontEnd]:
    """Return the model with its best weights, and what makes its input."""
    description, symbols = run.facts["backbone"], len(run.facts["alphabet"]) + 1
    model: Model = Backbone(description, symbols) if description else Network(run.settings, symbols)
    return run.load(model), FrontEnd(run.facts["sample_rate"], raw=bool(description))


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
