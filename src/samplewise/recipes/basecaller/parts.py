"""The labelled signal that a run trains on: its chemistry, its simulator, and what is said of it."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.nanopore import layout
from samplewise.formats.nanopore.bonito import READS_PER_HELD_OUT, Chunks
from samplewise.formats.nanopore.chemistry import UNKNOWN, Chemistry, chemistry_of
from samplewise.formats.nanopore.mapped import MappedRead
from samplewise.formats.nanopore.sequences import read_fasta
from samplewise.formats.nanopore.signals import read_signals
from samplewise.formats.paths import files_under
from samplewise.recipes._shared.splits import Pool, Rows, picked
from samplewise.recipes.basecaller.borrowing import CLOSEST, LOOSE
from samplewise.recipes.basecaller.normalisation import NORMALISATIONS, Normalisation
from samplewise.recipes.basecaller.settings import SIMULATED, Settings
from samplewise.recipes.basecaller.simulator import Simulator
from samplewise.recipes.basecaller.windows import Pad, frames_needed, windows_of
from samplewise.runs.migrations import splits as earlier


def data_of(settings: Settings) -> Path:
    if settings.data is None:
        raise sw.UserError(
            "there is no labelled signal; give --data POD5 and a mapped BAM, or Bonito's or Chiron's files"
        )
    return settings.data


def divided(run: sw.Run[Any]) -> layout.Parts:
    """Return the parts for training. A missing validation split is cut by whole reads, where those are known."""
    parts = given_parts(run.settings)
    pool = pool_of(run, parts)
    # Chunks of one read give each other away.
    can_cut = not parts.valid and (
        not isinstance(parts.train, Chunks) or (pool.groups is not None and len({*pool.groups}) > 1)
    )
    rows = pool.cut(validation=1 / READS_PER_HELD_OUT if can_cut else 0, test=0)
    valid = parts.valid or subset(parts.train, rows["validation"])
    return replace(parts, train=subset(parts.train, rows["train"]), valid=valid)


def given_parts(settings: Settings) -> layout.Parts:
    return layout.read_parts(data_of(settings), settings.validation, settings.labelling())


def pool_of(run: sw.Run[Any], parts: layout.Parts) -> Pool:
    whole = parts.train
    read_ids = whole.read_ids() if isinstance(whole, Chunks) else None

    def cut_earlier() -> Rows | None:
        if parts.valid:
            rows = earlier.utterances([""] * len(whole), None)
        elif isinstance(whole, Chunks):
            rows = earlier.chunks(len(whole), read_ids)
        else:
            rows = earlier.reads([read.path.name for read in whole])
        return rows if fingerprint(subset(whole, rows["train"])) == run.facts["train"] else None

    return Pool(run, keys_of(whole), cut_earlier, read_ids)


def keys_of(part: layout.Part) -> np.ndarray:
    return part.keys() if isinstance(part, Chunks) else sw.HoldOut.keys(read.signal for read in part)


def subset(part: layout.Part, rows: np.ndarray) -> layout.Part:
    return part.subset(rows) if isinstance(part, Chunks) else picked(part, rows)


def chemistries_of(run: sw.Run[Any]) -> list[Chemistry]:
    """Return those that the run was trained on, if it knows."""
    return [Chemistry(*each) for each in run.facts.get("chemistries", ())]


def chemistries_in(settings: Any, train: layout.Part) -> list[Chemistry]:
    """Bonito's and Chiron's files do not say, so the test reads beside them speak for them."""
    found = set() if isinstance(train, Chunks) else {read.chemistry for read in train if isinstance(read, MappedRead)}
    if not found and (references := layout.references_of(settings.data)) is not None:
        files = (path for path in files_under(references.parent) if path.suffix.lower() in (".pod5", ".fast5"))
        reads = (read for path in files for read in read_signals(path, lambda _: None))  # eval reports the damage
        found = {next((read.chemistry for read in reads), UNKNOWN)}
    given = chemistry_of(settings.flow_cell or "", settings.sample_rate or 0)
    known = {Chemistry(given.pore or pore, given.sample_rate or rate) for pore, rate in found or {UNKNOWN}}
    return sorted(known - {UNKNOWN})


def choose_normalisation(run: sw.Run[Any], parts: layout.Parts) -> Normalisation:
    """Bonito's chunks come normalised by their reads' medians, so a model that learns from them keeps to that."""
    has_chunks = isinstance(parts.train, Chunks) or isinstance(parts.valid, Chunks)
    if "normalisation" not in run.facts:
        origin = run.settings.init_from
        theirs = run.facts_of(origin) if origin and (origin / "facts.json").is_file() else {}
        run.remember(normalisation="median" if has_chunks else theirs.get("normalisation", "range"))
    return normalisation_of(run)


def normalisation_of(run: sw.Run[Any]) -> Normalisation:
    return NORMALISATIONS[run.facts["normalisation"]]


def fit_their_frames(bases: Tensor, lengths: Tensor, frames: Any, *, is_crf: bool) -> Tensor:
    return (lengths if is_crf else frames_needed(bases, lengths)).le(frames)


def simulation(
    run: sw.Run[Any], parts: layout.Parts, window: int, normalisation: Normalisation
) -> tuple[float, Simulator | None]:
    settings = run.settings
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
    borrowing = CLOSEST if run.facts.get("borrows_closest") else LOOSE
    simulator = Simulator(pore_model, genome, held_out, parts.train, window, normalisation, borrowing)
    return settings.simulated or SIMULATED, simulator


def _labels(part: layout.Part) -> Iterator[np.ndarray]:
    if isinstance(part, Chunks):
        for bases, lengths in part.label_blocks():
            yield from (row[:length].astype(np.uint8) for row, length in zip(bases, lengths, strict=True))
    else:
        yield from (read.bases for read in part)


def count_misfits(part: layout.Part, window: int, stride: int, *, is_crf: bool) -> str:
    """Return a line about the windows that the loss leaves out. Those of reads are counted for one way to cut them."""
    if isinstance(part, Chunks):
        blocks = ((window, bases.astype(np.uint8), lengths) for bases, lengths in part.label_blocks())
        labels = ((samples, torch.from_numpy(bases), torch.from_numpy(lengths)) for samples, bases, lengths in blocks)
    else:
        cuts = (windows_of([read], window, NORMALISATIONS["median"], fresh=False) for read in part)
        batches = (Pad(window)([each[index] for index in range(len(each))]) for each in cuts)
        labels = ((batch.samples, batch.bases, batch.lengths) for batch in batches)  # type: ignore[misc]
    fits = torch.cat(
        [fit_their_frames(bases, lengths, -(-samples // stride), is_crf=is_crf) for samples, bases, lengths in labels]
    )
    if not fits.any():
        raise sw.UserError(f"no window has enough frames for its bases at --stride {stride}; give a smaller one")
    return f"{int((~fits).sum()):,} of {len(fits):,} windows have too few frames for their bases, and are left out"


def window_of(part: layout.Part, settings: Any) -> int:
    return part.samples if isinstance(part, Chunks) else int(settings.window)


def _describe(part: layout.Part) -> str:
    return f"{len(part):,} {'chunks' if isinstance(part, Chunks) else 'reads'}"


def summary_of(part: layout.Part, source: Path) -> str:
    bases = sum(map(len, _labels(part)))
    return f"{_describe(part)} with {bases:,} bases from {part.folder if isinstance(part, Chunks) else source}"


def fingerprint(part: layout.Part) -> str:
    checksum = 0
    for bases in _labels(part):
        checksum = zlib.crc32(bases.tobytes(), checksum)
    return f"{_describe(part)}, whose bases have the checksum {checksum:08x}"
