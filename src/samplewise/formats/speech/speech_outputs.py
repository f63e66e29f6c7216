"""Writing a matrix per utterance, as a Kaldi archive or as HTK files."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from samplewise.errors import UserError
from samplewise.formats.outputs import claim
from samplewise.formats.speech import htk
from samplewise.formats.speech.kaldi_archives import binary_form, text_form
from samplewise.formats.speech.speech_utterance import Utterance

Write = Callable[[Utterance, np.ndarray], None]


@contextmanager
def kaldi_archive(path: Path, inputs: Collection[Path] = ()) -> Iterator[Write]:
    """Write `path` and the scp beside it. They appear once they are whole, and never replace one of the `inputs`."""
    scp = path.with_suffix(".scp")
    with whole_file(scp, inputs) as index, whole_file(path, inputs) as archive:

        def write(utterance: Utterance, values: np.ndarray) -> None:
            archive.write(f"{_key(utterance)} ".encode())
            index.write(f"{utterance.name} {path.absolute()}:{archive.tell()}\n".encode())
            archive.write(binary_form(values))

        yield write


@contextmanager
def htk_folder(folder: Path, name: str, inputs: Collection[Path] = ()) -> Iterator[Write]:
    """Write a file per utterance under `folder`, and the list `name`.scp that names them."""
    written: dict[PurePosixPath, str] = {}
    with whole_file(folder / f"{name}.scp", inputs) as index:

        def write(utterance: Utterance, values: np.ndarray) -> None:
            # A name may be an absolute path, or climb: the file stays inside the folder all the same.
            parts = [part for part in f"{utterance.name}.htk".replace("\\", "/").split("/") if part.strip(".")]
            relative = PurePosixPath(*(part.replace(":", "_") for part in parts))
            if written.setdefault(relative, utterance.name) != utterance.name:
                raise UserError(
                    f"the utterances {written[relative]!r} and {utterance.name!r} would both be written to "
                    f"{folder / relative}; rename one"
                )
            with whole_file(folder / relative, inputs) as file:
                file.write(htk.file_bytes(values, utterance.period))
            index.write(f"{utterance.name}.htk=.../{relative}[0,{len(values) - 1}]\n".encode())

        yield write


def print_matrix(utterance: Utterance, values: np.ndarray) -> None:
    """Write an entry of a text archive to standard output."""
    print(_key(utterance), text_form(values), end="")


@contextmanager
def whole_file(path: Path, inputs: Collection[Path] = ()) -> Iterator[BinaryIO]:
    """Write under another name, and put the file in place if all went well. `inputs` are resolved paths."""
    if path.resolve() in inputs:
        raise UserError(f"{path} is among the inputs, and would be replaced; choose another --out")
    claim(path).parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # a link of that name would lead the write elsewhere
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _key(utterance: Utterance) -> str:
    if len(utterance.name.split()) != 1:
        raise UserError(f"{utterance.place}: a Kaldi key cannot hold a space; rename it, or pass --format htk")
    return utterance.name
