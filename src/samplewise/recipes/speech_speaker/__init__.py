"""One network for two tasks: the HMM state of each frame, and the speaker of each utterance."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats import paths
from samplewise.formats.speech import speech_outputs
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.formats.tables.predictions import write_predictions
from samplewise.formats.tables.writing import names_a_table
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.intervals import bounds, known
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes._shared.speech.baseline import baseline_accuracies
from samplewise.recipes._shared.speech.batches import UNKNOWN, Batch, Utterances
from samplewise.recipes._shared.speech.deployment import export_speech
from samplewise.recipes._shared.speech.layers import (
    frame_bounds,
    loss_and_accuracy,
    pool_statistics,
)
from samplewise.recipes._shared.speech.parts import scored_groups, scored_part, training_parts
from samplewise.recipes._shared.speech.predictions import Inputs, state_scores
from samplewise.recipes.speech_speaker.model import JointModel
from samplewise.recipes.speech_speaker.settings import Facts, PredictOptions, Settings
from samplewise.recipes.speech_speaker.verification import Trials

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

MOST_TRIAL_UTTERANCES = 3000
"""The equal error rate compares all pairs of at most this many utterances."""

Task = Literal["speech", "speaker"]


def objective_for(settings: Settings, *tasks: Task) -> Callable[..., dict[str, sw.Mean]]:
    """Return the objective whose loss has a term for each of `tasks`. It reports the metrics of both."""
    final_alpha = settings.alpha if settings.final_alpha is None else settings.final_alpha
    alpha = sw.linear(settings.alpha, over=settings.schedule, final=final_alpha)

    def counts(batch: Batch) -> list[Tensor]:
        return [((batch.states if task == "speech" else batch.speakers) != UNKNOWN).sum() for task in tasks]

    @sw.with_counts(counts)
    def objective(model: JointModel, batch: Batch, clock: sw.Clock) -> dict[str, sw.Mean]:
        state_logits, speaker_logits, _ = model(batch.windows, batch.lengths)
        frame_loss, frame_accuracy = loss_and_accuracy(state_logits, batch.states)
        speaker_loss, speaker_accuracy = loss_and_accuracy(speaker_logits, batch.speakers)
        terms = {"speech": alpha(clock) * frame_loss, "speaker": settings.beta * speaker_loss}
        return {
            "loss": sum((terms[task] for task in tasks[1:]), start=terms[tasks[0]]),
            "frame_loss": frame_loss,
            "frame_accuracy": frame_accuracy,
            "speaker_loss": speaker_loss,
            "speaker_accuracy": speaker_accuracy,
            "mean_accuracy": (frame_accuracy + speaker_accuracy) / 2,
        }

    return objective


def train(run: sw.Run[Settings]) -> None:
    settings = run.settings
    training, validation = training_parts(run, "labels")
    speakers = sorted(set(training.speakers()))
    if len(speakers) < 2:
        raise sw.UserError(f"{training.files.features} has only the speaker {speakers[0]!r}; give two or more")
    run.remember(speakers=speakers)
    training_set, validation_set = with_speakers(training, run), with_speakers(validation, run)
    # The loss cannot pick the best checkpoint, since alpha may change.
    best = {"speech": "frame_accuracy", "speaker": "speaker_loss"}.get(settings.updates, "mean_accuracy")
    if (validation_set.speakers == UNKNOWN).all():
        if settings.updates == "speaker":
            raise sw.UserError(f"{validation.files.features} has none of the training speakers; validate on some")
        best = "frame_accuracy"

    model = with_fast_dropout(build_model(run), run)
    model.normalise.measure(training)
    rate = sw.cosine(settings.lr, over=settings.schedule, warmup="5%")
    learner = build_learner(settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, clip=sw.GlobalNorm(5.0))
    if settings.updates == "alternating":
        phases = [
            sw.Phase("speech", objective_for(settings, "speech"), learner, when=lambda clock: clock.steps % 2 == 0),
            sw.Phase("speaker", objective_for(settings, "speaker"), learner, when=lambda clock: clock.steps % 2 == 1),
        ]
        trainer, best = run.trainer(model, phases=phases), f"speech/{best}"
    else:
        tasks: Sequence[Task] = ("speech", "speaker") if settings.updates == "joint" else (settings.updates,)
        trainer = run.trainer(model, objective_for(settings, *tasks), learner)
    batches = run.batches(training_set, lengths=training_set.lengths)
    run.fit(trainer, batches, until=settings.schedule, validation=validation_set.in_order(), best=best)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    test = with_speakers(scored_part(run, "labels"), run)
    groups = scored_groups(run.settings, test.corpus)

    def scores(model: JointModel, batch: Batch) -> dict[str, Any]:
        state_logits, speaker_logits, _ = model(batch.windows, batch.lengths)
        loss, accuracy = loss_and_accuracy(state_logits, batch.states)
        metrics = {"loss": loss, "frame_accuracy": accuracy} | frame_bounds(state_logits, batch.states, groups)
        if test.speakers.max() == UNKNOWN:
            return metrics
        metrics["speaker_loss"], metrics["speaker_accuracy"] = loss_and_accuracy(speaker_logits, batch.speakers)
        is_right = speaker_logits.argmax(1) == batch.speakers
        return metrics | bounds("speaker_accuracy", is_right[batch.speakers != UNKNOWN])

    trainer = run.evaluator(run.load(build_model(run)), scores)
    metrics = known(trainer.evaluate(test.in_order()))
    results = {"frame_loss": metrics.pop("loss")} | metrics | baseline_accuracies(run, test.corpus, "labels")

    rates = _verification(trainer, run, test.corpus, "equal_error_rate")
    if not rates:
        warn("there is no equal error rate, since it needs pairs of one speaker and pairs of two")
    unseen = test.corpus.divided(run.facts["speakers"])[0]
    return results | rates | _verification(trainer, run, unseen, "unseen_equal_error_rate")


def _verification(trainer: sw.Trainer, run: sw.Run[Settings], corpus: Corpus, name: str) -> dict[str, float]:
    """Return the equal error rate of the embeddings with its interval, and that of the baseline."""
    if len(corpus) > MOST_TRIAL_UTTERANCES:
        corpus = corpus.sample(MOST_TRIAL_UTTERANCES)
    speakers, context = corpus.speakers(), run.settings.context
    if not 1 < len(set(speakers)) < len(speakers):
        return {}

    def vectors(model: JointModel, batch: Batch) -> tuple[Tensor, Tensor]:
        features = (batch.windows[:, :, context] - model.normalise.mean) / model.normalise.deviation
        return model(batch.windows, batch.lengths)[2], pool_statistics(features, batch.lengths)

    embeddings, statistics = trainer.predict(Utterances(corpus, context).in_order(), vectors)
    trials, are_new = Trials(embeddings, speakers), set(speakers).isdisjoint(run.facts["speakers"])
    return {
        name: trials.equal_error_rate,
        **trials.interval(name, by_speaker=are_new),
        f"baseline_{name}": Trials(statistics - statistics.mean(0), speakers).equal_error_rate,
    }


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    out = options.out
    table = out and out / "speakers.tsv"
    if out is not None and names_a_table(out):  # the speakers alone
        table, options = out, replace(options, out=None)
    elif out is not None:
        paths.check_folder_name(out, "the speakers, the state scores and the embeddings, or the name of a table")
    rows = _speakers(run, Inputs(run, options), options)
    results = (([("utterance", name)], others) for name, *others in rows)
    write_predictions(table, ["speaker", "probability"], results, decimals=4)


@torch.no_grad()
def _speakers(run: sw.Run[Settings], inputs: Inputs, options: PredictOptions) -> Iterator[tuple[str, str, float]]:
    """Yield each utterance's speaker, and write its scores and its embedding if there is a folder for them."""
    out, model = options.out, run.load(build_model(run))

    def outputs(batch: Batch) -> list[Tensor]:
        state_logits, speaker_logits, embeddings = model(batch.windows, batch.lengths)
        scores = state_scores(state_logits, options.output, run.facts["state_counts"])
        return [scores, speaker_logits.softmax(1), embeddings]

    with ExitStack() as files:
        if out is not None:
            write_scores = files.enter_context(inputs.writer(out, options.output))
            write_embedding = files.enter_context(speech_outputs.kaldi_archive(out / "embeddings.ark", inputs.files))
        for utterance, (scores, probabilities, embedding) in inputs.results(outputs):
            yield utterance.name, run.facts["speakers"][probabilities.argmax()], float(probabilities.max())
            if out is not None:
                write_scores(utterance, scores[: utterance.frames])
                write_embedding(utterance, embedding)


def export(run: sw.Run[Settings]) -> sw.Export:
    model, counts = run.load(build_model(run)), run.facts["state_counts"]

    def outputs(windows: Tensor, lengths: Tensor) -> list[Tensor]:
        state_logits, speaker_logits, embeddings = model(windows, lengths)
        scores = [state_scores(state_logits, kind, counts) for kind in ("log-likelihoods", "log-posteriors")]
        return [*scores, speaker_logits, embeddings]

    names = ["log_likelihoods", "log_posteriors", "speaker_logits", "embeddings"]
    return export_speech(run, model, outputs, names, speakers=run.facts["speakers"])


def build_model(run: sw.Run[Settings]) -> JointModel:
    return JointModel(run.settings, run.facts["columns"], len(run.facts["state_counts"]), len(run.facts["speakers"]))


def with_speakers(corpus: Corpus, run: sw.Run[Any]) -> Utterances:
    numbers = {name: number for number, name in enumerate(run.facts["speakers"])}
    speakers = corpus.speakers()
    if strangers := [name for name in speakers if name not in numbers]:
        warn(
            f"{corpus.files.features}: {len(strangers):,} of {len(speakers):,} utterances are by speakers who are "
            f"not in training, such as {strangers[0]!r}; the speaker accuracy leaves them out"
        )
    return Utterances(corpus, run.settings.context, [numbers.get(name, UNKNOWN) for name in speakers])
