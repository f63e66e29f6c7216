"""Training: real and simulated windows, the loss, and the learners."""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.nanopore import layout
from samplewise.formats.nanopore.bonito import Chunks
from samplewise.formats.nanopore.chemistry import UNKNOWN, Chemistry, chemistry_of
from samplewise.formats.nanopore.mapped import MappedRead
from samplewise.formats.nanopore.model_json import read_model_json
from samplewise.formats.nanopore.sequences import read_fasta
from samplewise.formats.nanopore.signals import read_signals
from samplewise.formats.paths import files_under
from samplewise.formats.summary import say_read
from samplewise.recipes._shared.ctc import ctc_loss
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes.basecaller import crf
from samplewise.recipes.basecaller.decoding import greedy
from samplewise.recipes.basecaller.muon import Muon
from samplewise.recipes.basecaller.network import CrfNetwork, Network, build_model
from samplewise.recipes.basecaller.scoring import edit_distance
from samplewise.recipes.basecaller.settings import SIMULATED, Settings
from samplewise.recipes.basecaller.simulator import Mixture, Simulator
from samplewise.recipes.basecaller.windows import Batch, Pad, frames_needed, windows_of

_WEIGHT_DECAY = 0.05


def focal(loss: Tensor, gamma: float) -> Tensor:
    """Return (1 - exp(-loss))^gamma * loss. The floor keeps the gradient finite at a loss of 0, for gamma below 1."""
    return (-torch.expm1(-loss)).clamp_min(1e-12) ** gamma * loss if gamma else loss


def objective(model: Network, batch: Batch, *, gamma: float = 0.0) -> dict[str, Any]:
    """A window whose bases need more frames than it has is left out of the loss, and counted."""
    scores, is_crf = model(batch.signal), isinstance(model, CrfNetwork)
    frames = -(-batch.samples // model.stride)
    fits = _fits(batch.bases, batch.lengths, frames, is_crf=is_crf)
    if is_crf:
        losses = crf.loss(scores, frames, batch.bases, batch.lengths)
    else:
        losses = ctc_loss(scores, batch.bases, frames, batch.lengths * fits, reduction="none")
    values = {"loss": sw.mean(focal(losses, gamma), mask=fits), "left_out": ~fits}
    if not model.training:
        scores = scores.detach()
        paths = crf.best_calls(crf.within(scores, frames))[0].cpu().numpy() if is_crf else greedy(scores.cpu().numpy())
        rows = zip(paths, frames.tolist(), batch.bases.cpu().numpy(), batch.lengths.tolist(), strict=True)
        edits = [edit_distance(path[:end][path[:end] > 0], bases[:length]) for path, end, bases, length in rows]
        values["edit_distance"] = losses.new_tensor(edits) / batch.lengths.clamp_min(1)
    return values


def train(run: sw.Run[Any]) -> None:
    settings = run.settings
    require("edlib", extra="nanopore")
    parts = layout.read_parts(data_of(settings), settings.validation, settings.labelling())
    chemistries = _chemistries(settings, parts.train) or chemistries_of(run)
    run.facts["chemistries"] = [list(each) for each in chemistries]
    window, valid_window = (_window_of(part, settings) for part in (parts.train, parts.valid))
    windows = windows_of(parts.train, window, fresh=True)
    facts = {
        "train": _summary(parts.train, parts.source),
        "validation": _summary(parts.valid, settings.validation or parts.source),
        "test": _summary(parts.test, parts.source) if parts.test else "",
        "test reads": str(layout.references_of(settings.data) or ""),
        "signal": "as normalised in the chunks"
        if isinstance(parts.train, Chunks)
        else "normalised by each read's median and MAD",
        "chemistry": "; ".join(map(str, chemistries)) or "unknown, so calling cannot check it; give --flow-cell",
        "windows": _count_misfits(parts.train, window, settings.stride, is_crf=settings.head == "crf"),
    }
    run.remember(train=_fingerprint(parts.train), valid=_fingerprint(parts.valid))
    if "model_json" in run.given and settings.model_json is not None:
        run.remember(model_json=read_model_json(settings.model_json))

    share, simulator = _simulation(settings, parts, window)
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
    run.fit(
        trainer,
        run.batches(windows, collate=Pad(window)),
        until=settings.schedule,
        validation=run.batches(windows_of(parts.valid, valid_window, fresh=False), collate=Pad(valid_window)),
        best="min edit_distance",
    )


def build_learners(model: Network, settings: Any) -> list[sw.Learner]:
    schedule = sw.Span.parse(settings.schedule)
    if settings.decay == "steps":
        drops = [sw.Span(schedule.amount * share, schedule.unit) for share in sorted(settings.drops)]
        rate = sw.step_decay(settings.lr, 0.1, at=drops)
    else:
        rate = sw.linear(settings.lr, over=schedule, warmup="2%")
    clip = settings.max_grad_norm and (sw.GlobalNorm if settings.clip_by == "global" else sw.TensorNorm)(
        settings.max_grad_norm
    )
    own = [sw.Learner(optimizer, lr=rate, clip=clip) for optimizer in _optimizers(model, settings.optimizer)]
    return own or [build_learner(settings.optimizer, model.parameters(), peak=settings.lr, lr=rate, clip=clip)]


def data_of(settings: Settings) -> Path:
    if settings.data is None:
        raise sw.UserError(
            "there is no labelled signal; give --data POD5 and a mapped BAM, or Bonito's or Chiron's files"
        )
    return settings.data


def chemistries_of(run: sw.Run[Any]) -> list[Chemistry]:
    """Return those that the run was trained on, if it knows."""
    return [Chemistry(*each) for each in run.facts.get("chemistries", ())]


def _chemistries(settings: Any, train: layout.Part) -> list[Chemistry]:
    """Bonito's and Chiron's files do not say, so the test reads beside them speak for them."""
    found = set() if isinstance(train, Chunks) else {read.chemistry for read in train if isinstance(read, MappedRead)}
    if not found and (references := layout.references_of(settings.data)) is not None:
        files = (path for path in files_under(references.parent) if path.suffix.lower() in (".pod5", ".fast5"))
        reads = (read for path in files for read in read_signals(path, lambda _: None))  # eval reports the damage
        found = {next((read.chemistry for read in reads), UNKNOWN)}
    given = chemistry_of(settings.flow_cell or "", settings.sample_rate or 0)
    known = {Chemistry(given.pore or pore, given.sample_rate or rate) for pore, rate in found or {UNKNOWN}}
    return sorted(known - {UNKNOWN})


def _fits(bases: Tensor, lengths: Tensor, frames: Any, *, is_crf: bool) -> Tensor:
    return (lengths if is_crf else frames_needed(bases, lengths)).le(frames)


def _optimizers(model: Network, name: str) -> list[torch.optim.Optimizer]:
    """Return the rules that differ from those of the same name in other recipes, and nothing for the rest."""
    if name == "muon":
        matrices = [each for each in model.parameters() if each.ndim > 1 and min(each.flatten(1).shape) > 16]
        others = [each for each in model.parameters() if not any(each is matrix for matrix in matrices)]
        adam = torch.optim.Adam(others, betas=(0.9, 0.99))
        return [Muon(matrices, weight_decay=_WEIGHT_DECAY), adam] if matrices else [adam]
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "momentum": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        "rmsprop": partial(torch.optim.RMSprop, alpha=0.9),
    }
    return [kinds[name](model.parameters())] if name in kinds else []


def _simulation(settings: Any, parts: layout.Parts, window: int) -> tuple[float, Simulator | None]:
    is_asked_for = settings.simulated or settings.genome or settings.pore_model
    if settings.simulated == 0 or settings.rna:
        return 0.0, None
    genome = settings.genome or layout.companion(settings.data, layout.GENOME, "--genome")
    pore_model = settings.pore_model or layout.companion(settings.data, layout.PORE_MODEL, "--pore-model")
    if genome is None or pore_model is None:
        if is_asked_for:
            raise sw.UserError(
                f"the simulator needs a genome and a pore model, and {settings.data} lacks one; "
                f"name it with {'--genome' if genome is None else '--pore-model'}"
            )
        return 0.0, None
    held_out = [*_labels(parts.valid), *_labels(parts.test)]
    if (references := layout.references_of(settings.data)) is not None:
        held_out += read_fasta(references).values()
    return settings.simulated or SIMULATED, Simulator(pore_model, genome, held_out, parts.train, window)


def _labels(part: layout.Part) -> Iterator[np.ndarray]:
    if isinstance(part, Chunks):
        for bases, lengths in part.label_blocks():
            yield from (row[:length].astype(np.uint8) for row, length in zip(bases, lengths, strict=True))
    else:
        yield from (read.bases for read in part)


def _count_misfits(part: layout.Part, window: int, stride: int, *, is_crf: bool) -> str:
    """Return a line about the windows that the loss leaves out. Those of reads are counted for one way to cut them."""
    if isinstance(part, Chunks):
        blocks = ((window, bases.astype(np.uint8), lengths) for bases, lengths in part.label_blocks())
        labels = ((samples, torch.from_numpy(bases), torch.from_numpy(lengths)) for samples, bases, lengths in blocks)
    else:
        cuts = (windows_of([read], window, fresh=False) for read in part)
        batches = (Pad(window)([each[index] for index in range(len(each))]) for each in cuts)
        labels = ((batch.samples, batch.bases, batch.lengths) for batch in batches)  # type: ignore[misc]
    fits = torch.cat(
        [_fits(bases, lengths, -(-samples // stride), is_crf=is_crf) for samples, bases, lengths in labels]
    )
    if not fits.any():
        raise sw.UserError(f"no window has enough frames for its bases at --stride {stride}; give a smaller one")
    return f"{int((~fits).sum()):,} of {len(fits):,} windows have too few frames for their bases, and are left out"


def _window_of(part: layout.Part, settings: Any) -> int:
    return part.samples if isinstance(part, Chunks) else int(settings.window)


def _describe(part: layout.Part) -> str:
    return f"{len(part):,} {'chunks' if isinstance(part, Chunks) else 'reads'}"


def _summary(part: layout.Part, source: Path) -> str:
    bases = sum(map(len, _labels(part)))
    return f"{_describe(part)} with {bases:,} bases from {part.folder if isinstance(part, Chunks) else source}"


def _fingerprint(part: layout.Part) -> str:
    checksum = 0
    for bases in _labels(part):
        checksum = zlib.crc32(bases.tobytes(), checksum)
    return f"{_describe(part)}, whose bases have the checksum {checksum:08x}"
