"""A nanopore basecaller: a CTC or CRF network that turns raw current into bases."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require, warn
from samplewise.formats.nanopore import layout
from samplewise.formats.nanopore.bonito import Chunks
from samplewise.formats.nanopore.model_json import read_model_json
from samplewise.formats.nanopore.sequences import spell
from samplewise.formats.nanopore.signals import SUFFIXES, Read, check_readable, read_signals
from samplewise.formats.paths import expand
from samplewise.formats.summary import say_read
from samplewise.recipes.basecaller import crf, ctc
from samplewise.recipes.basecaller.calling import Caller
from samplewise.recipes.basecaller.decoding import greedy
from samplewise.recipes.basecaller.learners import build_learners
from samplewise.recipes.basecaller.model import Network, build_model
from samplewise.recipes.basecaller.parts import (
    chemistries_in,
    chemistries_of,
    choose_normalisation,
    count_misfits,
    divided,
    fingerprint,
    fit_their_frames,
    normalisation_of,
    simulation,
    summary_of,
    window_of,
)
from samplewise.recipes.basecaller.pictures import plot_calls
from samplewise.recipes.basecaller.progress import CallingProgress
from samplewise.recipes.basecaller.reads import (
    SOME_PASSED_OVER,
    baseline_identity,
    checked,
    format_of,
    open_writer,
    scored_reads,
)
from samplewise.recipes.basecaller.scoring import Identities, edit_distance
from samplewise.recipes.basecaller.settings import Facts, PredictOptions, Settings
from samplewise.recipes.basecaller.simulator import Mixture
from samplewise.recipes.basecaller.windows import Batch, Pad, windows_of

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


_NO_VALIDATION = "none, since the chunks' reads are unknown; put Bonito's summary.tsv beside them, or give --validation"


def focal(loss: Tensor, gamma: float) -> Tensor:
    """Return (1 - exp(-loss))^gamma * loss. The floor keeps the gradient finite at a loss of 0, for gamma below 1."""
    return (-torch.expm1(-loss)).clamp_min(1e-12) ** gamma * loss if gamma else loss


def objective(model: Network, batch: Batch, *, gamma: float = 0.0) -> dict[str, Any]:
    """A window whose bases need more frames than it has is left out of the loss, and counted."""
    scores, is_crf = model(batch.signal), model.is_crf
    frames = -(-batch.samples // model.stride)
    fits = fit_their_frames(batch.bases, batch.lengths, frames, is_crf=is_crf)
    if is_crf:
        losses = crf.loss(scores, frames, batch.bases, batch.lengths)
    else:
        losses = ctc.loss(scores, frames, batch.bases, batch.lengths * fits)
    values = {"loss": sw.mean(focal(losses, gamma), mask=fits), "left_out": ~fits}
    if not model.training:
        scores = scores.detach()
        paths = crf.best_calls(scores, frames)[0].cpu().numpy() if is_crf else greedy(scores.cpu().numpy())
        rows = zip(paths, frames.tolist(), batch.bases.cpu().numpy(), batch.lengths.tolist(), strict=True)
        edits = [edit_distance(path[:end][path[:end] > 0], bases[:length]) for path, end, bases, length in rows]
        values["edit_distance"] = losses.new_tensor(edits) / batch.lengths.clamp_min(1)
    return values


def train(run: sw.Run[Any]) -> None:
    settings = run.settings
    require("edlib", extra="nanopore")
    parts = divided(run)
    chemistries = chemistries_in(settings, parts.train) or chemistries_of(run)
    run.facts["chemistries"] = [list(each) for each in chemistries]
    window, valid_window = (window_of(part, settings) for part in (parts.train, parts.valid))
    normalisation = choose_normalisation(run, parts)
    windows = windows_of(parts.train, window, normalisation, fresh=True)
    facts = {
        "train": summary_of(parts.train, parts.source),
        "validation": summary_of(parts.valid, settings.validation or parts.source) if parts.valid else _NO_VALIDATION,
        "test": summary_of(parts.test, parts.source) if parts.test else "",
        "test reads": str(layout.references_of(settings.data) or ""),
        "signal": "as normalised in the chunks"
        if isinstance(parts.train, Chunks)
        else f"normalised by each read's {run.facts['normalisation']}",
        "chemistry": "; ".join(map(str, chemistries)) or "unknown, so calling cannot check it; give --flow-cell",
        "windows": count_misfits(parts.train, window, settings.stride, is_crf=settings.head == "crf"),
    }
    run.remember(train=fingerprint(parts.train), valid=fingerprint(parts.valid))
    if "model_json" in run.given and settings.model_json is not None:
        run.remember(model_json=read_model_json(settings.model_json))

    share, simulator = simulation(run, parts, window, normalisation)
    run.remember(simulated=share, simulator=simulator and simulator.fingerprint)
    if simulator is not None:
        windows = Mixture(windows, simulator, share)
        genome = simulator.genome
        facts["simulator"] = (
            f"simulating {share:.0%} of the windows from {genome.usable:,} bases of genome, "
            f"leaving out {genome.left_out:,} around what the held-out reads cover"
        )
    say_read(settings.data, facts)

    model = build_model(run)
    trainer = run.trainer(model, partial(objective, gamma=settings.focal_gamma), build_learners(model, settings))
    options: dict[str, Any] = {}
    if parts.valid:
        held_out = run.batches(
            windows_of(parts.valid, valid_window, normalisation, fresh=False), collate=Pad(valid_window)
        )
        options = {"validation": held_out, "best": "min edit_distance"}
    run.fit(trainer, run.batches(windows, collate=Pad(window)), until=settings.schedule, **options)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    truths, reads, rivals = scored_reads(run)
    scores, shown, scored = Identities(), None, {}
    caller = Caller(run.load(build_model(run)), normalisation_of(run), run.settings.beam, autocast=run.autocast)
    for call in caller.calls(checked(reads, run, rna=run.settings.rna)):
        scores.add(call.bases, call.qualities, truths[call.read.id])
        shown, scored[call.read.id] = shown or call, truths[call.read.id]
    if run.workers.is_leader and shown is not None:
        try:
            plot_calls(run.folder / "pictures" / f"{run.settings.split}_calls.png", shown, scores, rna=run.settings.rna)
        except OSError as error:
            warn(f"the picture of the calls cannot be saved ({error})")
    return scores.metrics() | {"baseline_identity": baseline_identity(run.settings, scored, rivals)}


def predict(run: sw.Run[Settings], options: PredictOptions) -> int:
    files = expand(options.inputs, SUFFIXES, "reads")
    for path in files:
        check_readable(path)
    rna = options.rna or run.settings.rna
    form = format_of(options)
    caller = Caller(
        run.load(build_model(run)),
        normalisation_of(run),
        options.beam,
        options.window,
        options.overlap,
        options.batch,
        run.autocast,
    )
    damaged = 0

    def pass_over(error: sw.UserError) -> None:
        nonlocal damaged
        damaged += 1
        print(f"passed over: {error}", file=sys.stderr)

    def reads() -> Iterator[Read]:
        for path in files:
            yield from read_signals(path, pass_over)
            progress.count_file()

    with open_writer(options.out, form, caller.model.stride, rna=rna) as write, CallingProgress(len(files)) as progress:
        for call in caller.calls(checked(reads(), run, rna=rna)):
            write(call)
            progress.count_read(len(call.read.signal))
    print(f"called {progress}" + (f"; damaged files or reads: {damaged}" if damaged else ""), file=sys.stderr)
    return SOME_PASSED_OVER if damaged and not run.settings.skip_bad else 0


def export(run: sw.Run[Settings]) -> sw.Export:
    model, rna = run.load(build_model(run)), run.settings.rna
    if model.is_crf:
        k = run.settings.state_bases
        output, labels = "scores", [*map("".join, product("ACGU" if rna else "ACGT", repeat=k + 1))]
        decoding = (
            f"A path's state is its last {k} bases, and it may begin and end in any. At each row it stays, which "
            f"scores 0, or moves: the column of a {k + 1}-mer scores the move from its first {k} bases to its last "
            f"{k}, and calls its last base. The best path (Viterbi) is a good call. `samplewise predict` does better: "
            "it finds each move's and each stay's posterior by forward-backward, and takes the path with the highest "
            "product of those."
        )
    else:
        output, labels = "log_posteriors", ["<blank>", *spell(np.arange(1, 5), rna=rna)]
        decoding = "Take the likeliest of each row, merge repeats, and drop `<blank>`. `predict` searches a beam."
    pore = " or ".join(map(str, chemistries_of(run))) or "the pore of the training reads"
    return sw.Export(
        crf.Scores(model) if model.is_crf else model,
        inputs={"signal": torch.randn(2, 48 * model.stride)},
        outputs=[output],
        dynamic={"signal": {0: "batch", 1: "samples"}},
        documents={"labels.txt": "\n".join([*labels, ""])},
        instructions=(
            f"- `signal` is the raw current as {normalisation_of(run).formula}, all taken "
            f"over the whole read. It must be from {pore}.\n"
            f"- `{output}` has a row for every {model.stride} samples, and a column for each line of "
            f"`labels.txt`. {decoding} It cuts reads into overlapping windows, so a few bases differ."
            + " RNA comes out from its 3' end, so reverse it."
            * rna
        ),
    )
