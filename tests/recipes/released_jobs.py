"""Tiny runs of every recipe, stored in `released/` by a release's own code. Never write stored ones again.

Each archive holds the data, the run after a few steps, its scores on each split, and the weights that the release went
on to reach. To store them, put this file among a release's tests, and run `python -m tests.recipes.released_jobs DIR`.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from samplewise.recipes import CATALOG
from tests.formats import audio_files, speech_files
from tests.recipes import tiny
from tests.recipes.tiny import acoustic, gan, group_activity, image, lyrics, transcribe, transformer, word_lm
from tests.support import cli

STORED = Path(__file__).parent / "released"
STORED_AT, CONTINUED_TO = "4 steps", "9 steps"
SPLITS = ("train", "validation", "test")
SMALLER = {
    "autoencoder": ["--width", 8, "--recurrent-width", 8],
    "transformer": ["--width", 8, "--feed-forward", 16],
    "lyrics": ["--width", 8, "--channels", 4],
    "basecaller": ["--width", 8],
}


def words(folder):
    return speech_files.saved(folder / "farm.txt", word_lm.sentences(200))


def pairs(folder):
    return transformer.write_pairs(folder / "pairs.tsv", transformer.pairs(80))


def utterances(folder):
    return speech_files.kaldi_folder(folder / "kaldi", speech_files.speech(42))


def recordings(folder):
    return audio_files.audio_table(folder / "all.csv", audio_files.sayings(30))


# Data that come without splits, so that the recipe holds out its own.
UNSPLIT = {
    "image": (image.write_pictures, image.SMALL),
    "gan": (image.write_pictures, gan.SMALL),
    "acoustic": (utterances, acoustic.SMALL),
    "transcribe": (recordings, transcribe.SMALL),
    "word-lm": (words, word_lm.SMALL),
    "transformer": (pairs, transformer.SMALL),
    "lyrics": (lambda folder: lyrics.write_songs(folder, range(30)), lyrics.SMALL),
    "group-activity": (group_activity.write_streets, group_activity.SMALL),
}


def scores(*flags):
    """Return what `eval` prints, or None if the run has no such split."""
    with contextlib.suppress(AssertionError):
        return json.loads(cli("eval", "run", "--json", *flags).out)
    return None


def newest_weights(run):
    return load_file(max(Path(run, "checkpoints").glob("step-*")) / "model.safetensors")


def store(recipe, flags, archive):
    """Train in the current folder, and pack it."""
    flags = [*flags, *SMALLER.get(recipe, ())]
    cli("train", recipe, *flags, "--run", "run", "--until", STORED_AT, "--validate-every", STORED_AT)
    expected = {"default": scores()} | {split: scores("--split", split) for split in SPLITS}
    Path("scores.json").write_text(json.dumps({name: each for name, each in expected.items() if each}, indent=1))
    shutil.copytree("run", "continued")
    cli("train", recipe, "--run", "continued", "--until", CONTINUED_TO)
    save_file(newest_weights("continued"), "continued.safetensors")
    for by_product in ("continued", "run/tensorboard", "run/pictures", "data/cache"):
        shutil.rmtree(by_product, ignore_errors=True)
    for config in Path("run").glob("*config.toml"):
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


def store_all(folder):
    folder.mkdir(parents=True)
    for recipe in CATALOG:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            store(recipe, tiny.make(recipe, Path("data"))[0], folder / f"{recipe}.tar.xz")
    for recipe, (write, flags) in UNSPLIT.items():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            store(recipe, ["--data", write(Path("data")), *flags], folder / f"{recipe}.unsplit.tar.xz")


if __name__ == "__main__":
    torch.set_num_threads(1)
    store_all(Path(sys.argv[1]).resolve())
