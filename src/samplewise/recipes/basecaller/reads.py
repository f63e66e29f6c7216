"""The reads that a trained run calls, and the files that it writes them to."""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.nanopore import layout
from samplewise.formats.nanopore.bam import writing_bam
from samplewise.formats.nanopore.bonito import Chunks
from samplewise.formats.nanopore.chemistry import UNKNOWN
from samplewise.formats.nanopore.mapped import MappedRead
from samplewise.formats.nanopore.sequences import FASTA_SUFFIXES, read_fasta, record, spell
from samplewise.formats.nanopore.signals import SUFFIXES, Read, read_signals
from samplewise.formats.paths import expand
from samplewise.formats.summary import note
from samplewise.recipes._shared.baselines import if_possible
from samplewise.recipes._shared.splits import rule_of
from samplewise.recipes.basecaller.calling import Call
from samplewise.recipes.basecaller.parts import chemistries_of, data_of, given_parts, keys_of, pool_of, subset
from samplewise.recipes.basecaller.scoring import identity
from samplewise.recipes.basecaller.settings import PredictOptions, Settings

SOME_PASSED_OVER = 2
Sequences = dict[str, np.ndarray]
_RANDOM_CALLS = 100
_FORMATS = {".fastq": "fastq", ".fq": "fastq", ".bam": "bam", ".ubam": "bam"} | dict.fromkeys(FASTA_SUFFIXES, "fasta")


def checked(reads: Iterable[Read], run: sw.Run[Settings], *, rna: bool) -> Iterator[Read]:
    """Refuse the first read that the model would make nonsense of."""
    trained_on = chemistries_of(run)
    for read in reads:
        if read.is_rna and not rna:
            raise sw.UserError(f"the read {read.id} is marked as RNA, and the model calls DNA; train one with --rna")
        if trained_on and not any(map(read.chemistry.may_be, trained_on)):
            raise sw.UserError(
                f"reads such as {read.id} are from {read.chemistry}, but the model was trained on "
                f"{' and '.join(map(str, trained_on))}, so their calls would be wrong; train one on their chemistry"
            )
        yield read


def baseline_identity(settings: Settings, truths: Sequences, mapped: Sequences) -> float:
    """Score other basecallers' calls of the same reads, if the data have any, and else random bases."""
    references = layout.references_of(data_of(settings)) if settings.split == "test" else None
    identities = {"the BAM's own calls": [identity(mapped[name], truths[name]) for name in truths]} if mapped else {}
    for path in layout.other_calls(references) if references else ():
        with if_possible():
            calls = read_fasta(path)
            if truths.keys() & calls.keys():
                order, missing = -1 if settings.rna else 1, np.zeros(0, np.uint8)
                identities[str(path)] = [identity(calls.get(name, missing)[::order], truths[name]) for name in truths]
    if not identities:
        random = np.random.default_rng(0)
        some = islice(truths.values(), _RANDOM_CALLS)
        identities["random bases"] = [identity(random.integers(1, 5, len(truth), np.uint8), truth) for truth in some]
    best = max(identities, key=lambda name: float(np.median(identities[name])))
    note(f"the baseline is {best}")
    return float(np.median(identities[best]))


def scored_reads(run: sw.Run[Settings]) -> tuple[Sequences, Iterator[Read], Sequences]:
    """Return the true bases by read id, the reads, and any calls from a BAM. Bases are in the order of the signal."""
    settings, data = run.settings, data_of(run.settings)
    if settings.split == "test" and (references := layout.references_of(data)) is not None:
        truths = {name: bases[:: -1 if settings.rna else 1] for name, bases in read_fasta(references).items()}
        return truths, _reads_beside(references, truths), {}
    parts = given_parts(settings)
    part = {"train": [], "validation": parts.valid, "test": parts.test}[settings.split]
    if not part and settings.split != "test":
        part = subset(parts.train, pool_of(run, parts).to_score(settings.split))
    elif part and isinstance(part[0], MappedRead) and pool_of(run, parts).as_trained() is None:
        rule = rule_of(run)  # the stretch of the genome that is held out moves with the reads
        if "data" not in run.given or (rule and rule.trained_among(keys_of(part))):
            raise sw.UserError(
                f"{data} has changed since training, so its {settings.split} split is lost; "
                "restore it, or give other reads with --data"
            )
    if not part:
        raise sw.UserError(
            f"{data} has no test reads; give --data a folder of reads with their references.fasta, "
            "or use --split validation"
        )
    if isinstance(part, Chunks):
        truths = {str(index): bases for index in range(len(part)) if len(bases := part[index][1])}
        return truths, (Read(name, part[int(name)][0]) for name in truths), {}
    reads = (Read(str(read.path), read.signal, chemistry=getattr(read, "chemistry", UNKNOWN)) for read in part)
    mapped = {str(read.path): read.called for read in part if isinstance(read, MappedRead)}
    return {str(read.path): read.bases for read in part}, reads, mapped


def _reads_beside(references: Path, truths: dict[str, np.ndarray]) -> Iterator[Read]:
    """Yield each read that has a reference once, though the folder may hold it in several formats."""
    bad, missing, count = BadItems("reads"), {name for name, bases in truths.items() if len(bases)}, 0
    for name in truths.keys() - missing:
        bad.add(f"{references}: the record {name!r} has no bases; remove it")
    for path in expand([references.parent], SUFFIXES, "reads"):
        if not missing:
            break
        for read in read_signals(path, lambda error: bad.add(str(error))):
            if read.id in missing:
                missing.remove(read.id)
                count += 1
                yield read
    for name in sorted(missing):
        bad.add(f"{references}: the record {name!r} has no read beside it; name it by its read id, or remove it")
    bad.settle(count + bad.count)


def format_of(options: PredictOptions) -> str:
    """Return "fastq", "fasta" or "bam", and refuse a name that promises something else."""
    out = options.out
    if out is None:
        if options.format == "bam":
            raise sw.UserError("BAM is not printed; give --out a file, such as calls.bam")
        return options.format or "fastq"
    suffix = (out.with_suffix("") if out.suffix.lower() == ".gz" else out).suffix.lower()
    if out.is_dir() or suffix not in (*_FORMATS, ".txt", ""):
        raise sw.UserError(
            f"--out {out} is not a file name for calls; write calls.fastq, calls.fq.gz, calls.fasta or calls.bam"
        )
    named = _FORMATS.get(suffix)
    if named and options.format not in (None, named):
        raise sw.UserError(f"--out {out} is named as {named.upper()}, and --format is {options.format}; change one")
    if "bam" in (options.format, named) and out.suffix.lower() == ".gz":
        raise sw.UserError(f"--out {out} is not a file name for calls, since BAM is compressed; leave out .gz")
    return options.format or named or "fastq"


@contextmanager
def open_writer(path: Path | None, form: str, stride: int, *, rna: bool) -> Iterator[Callable[[Call], object]]:
    """The calls take their name when all are written, so a job that dies leaves no file that looks whole."""
    order = slice(None, None, -1 if rna else 1)  # RNA enters the pore at its 3' end

    def letters(call: Call) -> str:
        return spell(call.bases[order], rna=rna)

    def text(call: Call) -> str:
        return record(call.read.id, letters(call), None if form == "fasta" else call.qualities[order])

    if path is None:
        yield lambda call: sys.stdout.write(text(call))
        return
    is_stream = path.is_symlink() or (path.exists() and not path.is_file())
    partial = path if is_stream else path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "bam":
        with writing_bam(partial, stride) as add:
            yield lambda call: add(
                call.read.id, letters(call), call.qualities[order], call.starts, len(call.read.signal)
            )
    else:
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(partial, "wt", encoding="utf-8", errors="replace", newline="\n") as out:
            yield lambda call: out.write(text(call))
    if not is_stream:
        partial.replace(path)
