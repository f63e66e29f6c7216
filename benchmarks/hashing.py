"""What knowing the data by their content adds to the time of opening them, on ten times the example data.

    python -m benchmarks.hashing data

Opening is `train --dry-run`, after the imports. Hashing is all that computes keys, digests or the hold-out from them.
Each figure is the median of three runs.
"""

import argparse
import contextlib
import functools
import gzip
import io
import tarfile
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import samplewise as sw
from samplewise import digests
from samplewise.cli.main import main as command
from samplewise.formats.image.idx import read_idx
from samplewise.formats.image.labelled import LabelledImages
from samplewise.recipes.transcribe import parts

COPIES = 10
HASHING = [
    (digests, ["keys", "key", "digest"]),
    (sw, ["digest"]),
    (sw.HoldOut, ["cut", "trained_on", "rows", "is_cut_from", "is_kept_in"]),
    (LabelledImages, ["keys"]),
    (parts, ["audio_keys"]),
]


def make_images(data, folder):
    for kind in ("images-idx3", "labels-idx1"):
        one = read_idx(data / f"mnist/train-{kind}-ubyte.gz")
        copies = np.concatenate([np.roll(one, copy, axis=2) if one.ndim == 3 else one for copy in range(COPIES)])
        header = bytes([0, 0, 8, copies.ndim]) + np.array(copies.shape, ">u4").tobytes()
        (folder / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(header + copies.tobytes(), 1))
    return folder


def make_recordings(data, folder):
    rows = ["audio,text"]
    with tarfile.open(data / "fsdd/recordings.tar.bz2") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            content, name = archive.extractfile(member).read(), Path(member.name).name
            for copy in range(COPIES):  # each with its own last sample
                (folder / f"{copy}_{name}").write_bytes(content[:-2] + bytes([copy, 0]))
                rows.append(f"{copy}_{name},{'abcdefghij'[int(name[0])]}")
    (folder / "train.csv").write_text("\n".join(rows))
    return folder


def make_text(data, folder):
    (folder / "train.txt").write_text((data / "ptb/ptb.train.txt").read_text() * COPIES)
    return folder


RECIPES = {"image": make_images, "transcribe": make_recordings, "word-lm": make_text}


class Stopwatch:
    """Adds up the time inside the functions that it wraps, of which one may call another."""

    def __init__(self):
        self.seconds, self.is_running = 0.0, False

    def wrapped(self, function):
        @functools.wraps(function)
        def timed(*arguments, **options):
            if self.is_running:
                return function(*arguments, **options)
            self.is_running, started = True, time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self.is_running, self.seconds = False, self.seconds + time.perf_counter() - started

        return timed


def measure(recipe, data, watch):
    watch.seconds, started = 0.0, time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = command(["train", recipe, "--data", str(data), "--run", str(data / "run"), "--dry-run"])
    assert status == 0, said.getvalue()
    return time.perf_counter() - started - watch.seconds, watch.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the example sets")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    arguments, watch = parser.parse_args(), Stopwatch()
    for owner, names in HASHING:
        for name in names:
            setattr(owner, name, watch.wrapped(getattr(owner, name)))
    print("| Recipe | Opening, s | Hashing, s | Added |", "|" + " --- |" * 4, sep="\n")
    for recipe in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            data = RECIPES[recipe](arguments.data, Path(folder))
            opening, hashing = map(median, zip(*(measure(recipe, data, watch) for _ in range(3)), strict=True))
        print(f"| {recipe} | {opening:.2f} | {hashing:.2f} | {hashing / opening:.1%} |", flush=True)


if __name__ == "__main__":
    main()
