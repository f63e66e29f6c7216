"""Time and memory of the field readers, on the example data and on copies of them. Linux only.

    python -m benchmarks.readers data

Each figure is a new process that opens the data as training does, and then reads every example once.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from samplewise.formats.nanopore.chiron import read_pairs
from samplewise.formats.nanopore.layout import read_parts
from samplewise.formats.nanopore.signals import read_signals
from samplewise.formats.rasters import read_series
from samplewise.formats.speech.mlf import read_state_list
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.formats.speech.speech_layout import files_around
from samplewise.formats.speech.speech_targets import States
from samplewise.formats.video.clip_cache import ClipCache
from samplewise.formats.video.video_sets import read_video_set
from samplewise.formats.video.videos import Decoding
from tests.memory import megabytes


def link(target, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def make_kaldi(data, folder, copies):
    source = data / "fsdd/kaldi"
    shutil.copy(source / "lang/pdfs.txt", folder / "state.list")
    for name in ("feats.scp", "pdf.scp"):
        entries = [line.split() for line in (source / "train" / name).read_text().splitlines()]
        lines = (f"{key}_{copy} {source / place}\n" for copy in range(copies) for key, place in entries)
        (folder / name).write_text("".join(lines))


def make_htk(data, folder, copies):
    source = data / "fsdd/htk"
    shutil.copy(source / "state.list", folder)
    link(source / "Features", folder / "Features")
    for name, suffix in (("train.scp", ".fbk="), ("train.mlf", '.lab"')):
        text = (source / name).read_text()
        (folder / name).write_text("".join(text.replace(suffix, f"_{copy}{suffix}") for copy in range(copies)))


def read_speech(folder):
    names = read_state_list(folder / "state.list")
    corpus = Corpus.labelled(
        files_around(folder / "train.scp" if (folder / "train.scp").exists() else folder), States(names, len(names))
    )
    for number in range(len(corpus)):
        corpus.features(number), corpus.targets(number)
    return f"{len(corpus):,} utterances"


def make_chiron(data, folder, copies):
    with tarfile.open(data / "nanopore_ecoli_r94/chiron/signal_label.tar.bz2") as archive:
        archive.extractall(folder / "0", filter="data")
    for copy in range(1, copies):
        link(folder / "0", folder / str(copy))


def read_chiron(folder):
    reads = read_pairs(folder)
    for read in reads:
        read.signal.sum()
    return f"{len(reads):,} reads"


def make_bonito(data, folder, copies):
    source = data / "nanopore_ecoli_r94/bonito"
    link(source / "validation", folder / "validation")
    for path in source.glob("*.npy"):
        np.save(folder / path.name, np.concatenate([np.load(path)] * copies))


def read_bonito(folder):
    return f"{sum(1 for _ in read_parts(folder).train):,} chunks"


def make_pod5(data, folder, copies):
    for copy in range(copies):
        link(data / "nanopore_ecoli_r94/test_reads/reads.pod5", folder / f"{copy}.pod5")


def read_pod5(folder):
    return f"{sum(1 for path in folder.iterdir() for _ in read_signals(path)):,} reads"


def make_videos(data, folder, copies):
    # True copies, since the cache would know a link for the same video.
    for path in (data / "arid_actions").glob("*/*/*.mp4"):
        (label := folder / "videos" / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            shutil.copy(path, label / f"{path.parts[-3]}_{copy}_{path.name}")


def read_videos(folder):
    videos, cache = read_video_set(folder / "videos")["train"], ClipCache(folder / "cache", Decoding(1, 48, 64, 10))
    for video in videos:
        cache.frames(video.path).sum()
    return f"{len(videos):,} videos"


def make_geotiffs(data, folder, copies):
    for layer in ("ndvi", "pixel_reliability"):
        for number, path in enumerate(sorted((data / "modis_ndvi" / layer).glob("*.tif")) * copies):
            link(path, folder / layer / f"{date(2000, 1, 1) + timedelta(number)}.tif")


def read_geotiffs(folder):
    series = read_series(folder)
    for frame in series.frames:
        frame.sum()
    return f"{len(series):,} frames"


READERS = {
    "Kaldi": (make_kaldi, read_speech),
    "HTK": (make_htk, read_speech),
    "Chiron": (make_chiron, read_chiron),
    "Bonito": (make_bonito, read_bonito),
    "POD5": (make_pod5, read_pod5),
    "Video": (make_videos, read_videos),
    "GeoTIFF": (make_geotiffs, read_geotiffs),
}


def measure(name, folder):
    """The kernel keeps the peak only of all memory, with the mapped files, so that of the heap is sampled."""
    command = [sys.executable, "-m", "benchmarks.readers", folder, "--inside", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        heap = 0
        while process.poll() is None:
            heap = max(heap, megabytes("RssAnon", process.pid))
            time.sleep(0.005)
        amount, seconds, resident = json.load(process.stdout)
    return amount, f"{seconds:.2f}", f"{heap:.0f}", f"{resident:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the example sets")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--only", nargs="+", choices=READERS, default=READERS)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        started = time.perf_counter()
        amount = READERS[arguments.inside][1](arguments.data)
        print(json.dumps([amount, time.perf_counter() - started, megabytes("VmHWM")]))
        return
    print("| Reader | Data | Seconds | Peak heap, MB | With mapped files, MB |", "|" + " --- |" * 5, sep="\n")
    for name in arguments.only:
        for copies in arguments.copies:
            with tempfile.TemporaryDirectory() as folder:
                READERS[name][0](arguments.data.resolve(), Path(folder), copies)
                print("|", " | ".join([name, *measure(name, folder)]), "|", flush=True)


if __name__ == "__main__":
    main()
