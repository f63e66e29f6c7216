"""A hybrid acoustic model: a DNN or an LSTM that scores the HMM states of each frame."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.formats.speech.speech_outputs import print_matrix
from samplewise.recipes._shared import learners
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.intervals import known
from samplewise.recipes._shared.speech.baseline import baseline_accuracies
from samplewise.recipes._shared.speech.batches import Batch, Frames, Utterances
from samplewise.recipes._shared.speech.deployment import export_speech
from samplewise.recipes._shared.speech.layers import frame_bounds, loss_and_accuracy
from samplewise.recipes._shared.speech.parts import scored_groups, scored_part, training_parts
from samplewise.recipes._shared.speech.predictions import Inputs, state_scores
from samplewise.recipes.acoustic.model import AcousticModel
from samplewise.recipes.acoustic.settings import Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

NEWBOB_PATIENCE = 3


def objective(model: AcousticModel, batch: Batch) -> dict[str, sw.Mean]:
    return _scores(model(batch.windows, batch.lengths), batch)


def _scores(logits: Tensor, batch: Batch) -> dict[str, sw.Mean]:
    loss, accuracy = loss_and_accuracy(logits, batch.states)
    return {"loss": loss, "frame_accuracy": accuracy}


def train(run: sw.Run[Any]) -> None:
    settings = run.settings
    training, validation = training_parts(run, settings.speakers)
    model = with_fast_dropout(build_model(run), run)
    model.normalise.measure(training)
    if settings.is_recurrent:
        utterances = Utterances(training, settings.context)
        batches = run.batches(utterances, lengths=utterances.lengths, total_length=settings.batch_frames)
    else:
        batches = run.batches(Frames(training, settings.context), size=settings.batch or settings.batch_frames)
    newbob = [
        sw.Plateau(0.5, metric="loss", min_delta=settings.newbob_gain),
        sw.EarlyStopping(NEWBOB_PATIENCE, metric="loss", min_delta=settings.newbob_gain),
    ]
    run.fit(
        run.trainer(model, objective, build_learner(model, settings)),
        batches,
        until=settings.schedule,
        validation=Utterances(validation, settings.context).in_order(),
        best="frame_accuracy",
        callbacks=newbob if settings.decay == "newbob" else [],
    )


def evaluate(run: sw.Run[Any]) -> dict[str, float]:
    test = scored_part(run, run.settings.speakers)
    groups = scored_groups(run.settings, test)

    def with_bounds(model: AcousticModel, batch: Batch) -> dict[str, Any]:
        logits = model(batch.windows, batch.lengths)
        return _scores(logits, batch) | frame_bounds(logits, batch.states, groups)

    trainer = run.evaluator(run.load(build_model(run)), with_bounds)
    metrics = known(trainer.evaluate(Utterances(test, run.settings.context).in_order()))
    return metrics | baseline_accuracies(run, test, run.settings.speakers)


@torch.no_grad()
def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    if options.output == "bottleneck" and run.settings.model != "bottleneck":
        raise sw.UserError(f"the {run.settings.model} in {run.folder} has no bottleneck; train with --model bottleneck")
    if options.out is None and options.format == "htk":
        raise sw.UserError("--format htk writes a file per utterance; name their folder with --out")
    inputs = Inputs(run, options, by_speaker=run.settings.normalize == "speaker")
    model = run.load(build_model(run))

    def outputs(batch: Batch) -> list[Tensor]:
        encoded = model.encode(batch.windows, batch.lengths)
        if options.output == "bottleneck":
            return [encoded]
        return [state_scores(model.head(encoded), options.output, run.facts["state_counts"])]

    with inputs.writer(options.out, options.output) if options.out else nullcontext(print_matrix) as write:
        for utterance, [rows] in inputs.results(outputs):
            write(utterance, rows[: utterance.frames])


def export(run: sw.Run[Settings]) -> sw.Export:
    model, counts = run.load(build_model(run)), run.facts["state_counts"]
    kinds = ["log-likelihoods", "log-posteriors"] + ["bottleneck"] * (run.settings.model == "bottleneck")

    def outputs(windows: Tensor, lengths: Tensor) -> list[Tensor]:
        encoded = model.encode(windows, lengths)
        logits = model.head(encoded)
        return [encoded if kind == "bottleneck" else state_scores(logits, kind, counts) for kind in kinds]

    return export_speech(run, model, outputs, [kind.replace("-", "_") for kind in kinds])


def build_model(run: sw.Run[Settings]) -> AcousticModel:
    return AcousticModel(run.settings, run.facts["columns"], len(run.facts["state_counts"]))


def build_learner(model: nn.Module, settings: Any) -> sw.Learner:
    sync = (
        sw.AllReduce()
        if settings.block_size is None
        else sw.BlockMomentum(settings.block_size, block_momentum=settings.block_momentum)
    )
    rate = sw.cosine(settings.lr, over=settings.schedule, warmup="5%") if settings.decay == "cosine" else settings.lr
    clip = sw.GlobalNorm(settings.max_grad_norm)
    if settings.optimizer == "sgd":
        return sw.Learner(torch.optim.SGD(model.parameters(), momentum=0.9), lr=rate, clip=clip, sync=sync)
    learner = learners.build_learner(settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, clip=clip)
    learner.sync = sync
    return learner
