"""What the recipe writes: songs with their breaks, and a picture of some matrices."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import samplewise as sw
from samplewise.errors import require
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language import songs
from samplewise.formats.language.songs import Song
from samplewise.formats.outputs import claim
from samplewise.formats.packed import plain_suffix
from samplewise.formats.tables import rows
from samplewise.formats.tables.predictions import Given
from samplewise.formats.tables.writing import names_a_table
from samplewise.recipes._shared.sentences.outputs import check_text_name
from samplewise.recipes.lyrics.examples import Batch, by_length
from samplewise.recipes.lyrics.features import similarity_matrices
from samplewise.recipes.lyrics.model import Segmenter
from samplewise.recipes.lyrics.settings import PredictOptions, Settings

_PICTURED_SONGS = 3


def predicted_ends(trainer: sw.Trainer, chosen: Sequence[Song], settings: Settings) -> list[list[bool]]:
    """Return what `Song.ends` would, were the model right."""

    def decide(model: Segmenter, batch: Batch) -> list[list[bool]]:
        rows = (model(*batch[:3]) > 0).tolist()
        return [row[: count - 1] for row, count in zip(rows, batch.counts.tolist(), strict=True)]

    batches, places = by_length(chosen, settings)
    found = trainer.predict(batches, decide)
    return [found[place] for place in places]


class PictureAtEnd(sw.Callback):
    """Draw `pictures/matrices.png` with the last weights when training ends, if matplotlib is installed."""

    def __init__(self, run: sw.Run[Settings], validation: Sequence[Song]) -> None:
        self.path, self.settings = run.folder / "pictures" / "matrices.png", run.settings
        self.songs = validation[:: max(1, len(validation) // _PICTURED_SONGS)][:_PICTURED_SONGS]

    def on_end(self, trainer: sw.Trainer) -> None:
        predicted = predicted_ends(trainer, self.songs, self.settings)
        if trainer.workers.is_leader and find_spec("matplotlib"):
            draw(self.path, self.songs, predicted, self.settings, trainer.clock.steps)


def draw(
    path: Path, chosen: Sequence[Song], predicted: Sequence[Sequence[bool]], settings: Settings, step: int | None = None
) -> None:
    """Show each song's first matrix, with the true breaks across it and the predicted ones down it."""
    kind = settings.similarities[0]
    size = (max(6, 3 * len(chosen)), 3.6)
    figure = require("matplotlib.figure", extra="image").Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{kind.capitalize()} similarity. True breaks run across, and predicted ones down", fontsize=11)
    for axes, song, ends in zip(figure.subplots(1, len(chosen), squeeze=False)[0], chosen, predicted, strict=True):
        axes.imshow(similarity_matrices(song.lines(), [kind])[0], cmap="Greys", vmin=0, vmax=1)
        axes.set_title(song.name, fontsize=10, parse_math=False)
        axes.locator_params(integer=True)
        for line in np.flatnonzero(song.ends()):
            axes.axhline(line + 0.5, color="tab:blue")
        for line in np.flatnonzero(ends):
            axes.axvline(line + 0.5, color="tab:orange")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100, metadata=None if step is None else {"step": str(step)})


def is_for_a_table(options: PredictOptions) -> bool:
    return bool(options.out and names_a_table(options.out)) or any(map(_is_table, map(Path, options.inputs)))


def songs_by_row(options: PredictOptions) -> list[tuple[Song, Given]]:
    """Return the inputs' songs, each with its row in a table, or else with its file's name."""
    found: list[tuple[Song, Given]] = []
    bad = BadItems("songs")
    for path in filter(_is_table, inputs := [*map(paths.existing, options.inputs)]):
        found += songs.listed_songs(path, bad)
    others = [path for path in inputs if not _is_table(path)]
    for file in paths.expand(others, songs.SUFFIXES, "lyrics") if others or not inputs else ():
        with bad.catching():
            found.append((songs.read_song(file), [("path", str(file))]))
    bad.settle(len(found) + bad.count)
    if not found:
        raise sw.UserError(f"{options.inputs[0]} holds no songs; add a row for each")
    return found


def _is_table(path: Path) -> bool:
    return path.is_file() and plain_suffix(path) in rows.SUFFIXES


def targets_of(options: PredictOptions) -> dict[Path, Path | None]:
    """Return where each song goes. Those from a folder keep their paths in it."""
    files, out = paths.expand(options.inputs, songs.SUFFIXES, "lyrics"), options.out
    if out is None:
        if len(files) > 1:
            raise sw.UserError(f"there are {len(files):,} songs; give --out a folder to write them to")
        return {files[0]: None}
    if not out.is_dir():
        check_text_name(out)
        if out.suffix.lower() == ".gz":
            raise sw.UserError(f"{out} names neither a song nor a folder of songs; end it in .txt, or in nothing")
    folders = [path for path in map(Path, options.inputs) if path.is_dir()]
    is_file = out.is_file() or (out.suffix.lower() in songs.SUFFIXES and not out.is_dir())
    if is_file and len(files) > 1:
        raise sw.UserError(f"{out} names a file, and there are {len(files):,} songs; give --out a folder")
    taken, targets = {file.resolve(): "is an input" for file in files}, {}
    for file in dict.fromkeys(files):
        folder = next((folder for folder in folders if file.is_relative_to(folder)), file.parent)
        target = out if is_file else out / file.relative_to(folder)
        if target.resolve() in taken:
            raise sw.UserError(
                f"{file} would be written to {target}, which {taken[target.resolve()]}; change --out or rename it"
            )
        taken[target.resolve()], targets[file] = f"is where {file} goes", claim(target)
    return dict(targets)
