"""Finding the parts of a basecaller's data set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from samplewise.errors import UserError, warn
from samplewise.formats.kinds import misnamed
from samplewise.formats.nanopore.bonito import Chunks, holds_chunks
from samplewise.formats.nanopore.chiron import LabelledRead, is_archive, read_pairs
from samplewise.formats.nanopore.mapped import Labelling, divide, read_mapped
from samplewise.formats.nanopore.sequences import FASTA_SUFFIXES
from samplewise.formats.paths import PART_NAMES, child, entries, existing, expand, files_under, part_named

Part = Chunks | Sequence[LabelledRead]
GENOME = ("reference", (*FASTA_SUFFIXES, *(f"{suffix}.gz" for suffix in FASTA_SUFFIXES)))
PORE_MODEL = ("pore_model", (".tsv", ".model", ".txt", ".csv"))


@dataclass(frozen=True)
class Parts:
    source: Path
    train: Part
    valid: Part
    test: Sequence[LabelledRead]


def read_parts(data: Path, validation: Path | None = None, labelling: Labelling | None = None) -> Parts:
    """Split the labelled signal by folder, or mapped reads by their place in the genome. A part may be empty."""
    labelling = labelling or Labelling()
    given = None if validation is None else _whole(_labelled_signal(validation))
    if bams := _mapped_calls(data, labelling.bam):
        reference = labelling.reference or companion(data, GENOME, "--reference")
        reads = read_mapped(data, bams, replace(labelling, reference=reference))
        trained, validated, tested = divide(reads, labelling.min_identity)
        return Parts(bams[0] if len(bams) == 1 else labelling.bam or data, trained, given or validated, tested)
    source = _labelled_signal(data)
    if holds_chunks(source):
        if given is None and (folder := child(source, *PART_NAMES["validation"])) is not None:
            given = Chunks(folder)
        return Parts(source, Chunks(source), given or [], [])
    splits: defaultdict[str | None, list[LabelledRead]] = defaultdict(list)
    for read in _pairs(source):
        if validation is None or not (source / read.path).resolve().is_relative_to(validation.resolve()):
            named = [part for part in map(part_named, read.path.parent.parts) if part]
            splits[named[-1] if named else None].append(read)
    if splits["train"] and splits[None]:
        warn(
            f"{source}: {len(splits[None]):,} reads, such as {splits[None][0].path}, lie outside train, validation "
            "and test, and are not used; move them into one of those"
        )
    train, valid = splits["train"] or splits[None], given or splits["validation"]
    if not train:
        raise UserError(f"{source} has no read left to train on, once validation has its own; add more reads")
    return Parts(source, train, valid, splits["test"])


def companion(data: Path, kind: tuple[str, tuple[str, ...]], flag: str) -> Path | None:
    """Return the data set's `GENOME` or `PORE_MODEL`, if it has one."""
    name, suffixes = kind
    folder = child(data, name) if data.is_dir() else None
    if folder is None or not folder.is_dir():
        return None
    found = [path for path in entries(folder) if path.name.lower().endswith(suffixes)]
    if len(found) > 1:
        raise UserError(f"{folder} holds both {found[0].name} and {found[1].name}; choose one with {flag}")
    return found[0] if found else None


def references_of(data: Path) -> Path | None:
    """Return the `references.fasta` of the test reads, which lie beside it."""
    if not existing(data).is_dir():
        return None
    folder = child(data, "test_reads") or data
    return child(folder, *(f"references{suffix}" for suffix in GENOME[1])) if folder.is_dir() else None


def other_calls(references: Path) -> list[Path]:
    """Return the calls of other basecallers, which lie beside the references as `NAME_calls.fasta`."""
    endings = tuple(f"calls{suffix}" for suffix in GENOME[1])
    return [path for path in entries(references.parent) if path.name.lower().endswith(endings)]


def _mapped_calls(data: Path, named: Path | None) -> list[Path]:
    """Return the BAM files that are named, or else those under `data`, unless it has labels of another kind."""
    if named is not None:
        return expand([named], (".bam",), "mapped calls")
    if not existing(data).is_dir() or _labelled_signal(data) != data or holds_chunks(data):
        return []
    files = files_under(data)
    has_pairs = any(file.suffix.lower() == ".label" for file in files)
    return [] if has_pairs else [file for file in files if file.suffix.lower() == ".bam"]


def _labelled_signal(path: Path) -> Path:
    if existing(path).is_file():
        if not is_archive(path):
            cure = "give the folder of chunks.npy, or of .signal and .label files, or add --bam to raw reads"
            raise misnamed(path, "labelled signal", cure) or UserError(f"{path} is not a tar archive; {cure}")
        return path
    if holds_chunks(path) or child(path, "train") or any(each.suffix.lower() == ".label" for each in entries(path)):
        return path
    if (inner := child(path, "chiron", "bonito")) is not None:
        return _labelled_signal(inner)
    archives = [each for each in entries(path) if is_archive(each)]
    if len(archives) > 1:
        raise UserError(f"{path} holds several archives; name one, or unpack them all")
    return archives[0] if archives else path


def _whole(source: Path) -> Part:
    return Chunks(source) if holds_chunks(source) else _pairs(source)


def _pairs(source: Path) -> list[LabelledRead]:
    reads = read_pairs(source)
    if not reads:
        files = files_under(source) if source.is_dir() else []
        if raw := next((file for file in files if file.suffix.lower() in (".pod5", ".fast5")), None):
            raise UserError(
                f"{source} holds raw reads, such as {raw.name}, and no labels; "
                "name their mapped calls with --bam, as from: dorado basecaller --emit-moves --reference"
            )
        raise UserError(f"{source} holds neither chunks.npy nor .signal and .label files; check the path")
    return reads
