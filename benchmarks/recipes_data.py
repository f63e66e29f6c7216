"""The example sets at any multiple of their size, for `benchmarks.recipes`.

Each function fills `folder/data`, and `folder/inputs` for `predict`. The training split and the inputs grow, and so
does a test split that the recipe cuts itself. Every copy differs, since equal examples would be held out together.
"""

import csv
import gzip
import random
import shutil
import struct
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from samplewise.formats.image.idx import read_idx
from samplewise.formats.speech.kaldi_archives import binary_form, read_archive


def make(name, examples, folder, times):
    for part in ("data", "inputs"):
        (folder / part).mkdir(parents=True)
    SETS[name](examples / name, folder / "data", folder / "inputs", times)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "".join(f"{line}\n" for line in content).encode())


def carry(source, target, *patterns):
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        write(target / path.relative_to(source), path.read_bytes())


def scrambled(path, copy):
    """Return a file's lines, in every copy but the first with the words of each field in another order."""
    lines, draw = path.read_text().splitlines(), random.Random(copy)
    rows = ([field.split() for field in line.split("\t")] for line in lines)
    return ["\t".join(" ".join(draw.sample(words, len(words))) for words in row) for row in rows] if copy else lines


def digits(source, data, inputs, times):
    carry(source, data, "t10k-*")
    for kind in ("labels-idx1", "images-idx3"):
        one = read_idx(source / f"train-{kind}-ubyte.gz")
        copies = np.concatenate([np.roll(one, copy, axis=2) if one.ndim == 3 else one for copy in range(times)])
        header = bytes([0, 0, 8, copies.ndim]) + np.array(copies.shape, ">u4").tobytes()
        write(data / f"train-{kind}-ubyte.gz", gzip.compress(header + copies.tobytes(), 1))
    for number, picture in enumerate(copies[: 1000 * times]):
        Image.fromarray(picture).save(inputs / f"{number}.png")


def geyser(source, data, inputs, times):
    header, *lines = (source / "faithful.csv").read_text().splitlines()
    rows = np.tile(np.loadtxt(lines, delimiter=","), (times, 1))
    rows[len(lines) :] += np.random.default_rng(0).normal(0, [0.1, 1], rows[len(lines) :].shape)
    for folder in (data, inputs):
        np.savetxt(folder / "rows.csv", rows, ["%.3f", "%.0f"], ",", header=header, comments="")


def speech(source, data, inputs, times):
    carry(source / "kaldi", data, "conf/*", "lang/*.txt")
    kaldi_folder(source / "kaldi/train", data / "train", times)
    kaldi_folder(source / "kaldi/test", data / "test", 1)
    kaldi_folder(source / "kaldi/test", inputs, times)


def kaldi_folder(source, target, times):
    features, states = (dict(read_archive(source / f"{name}.ark")) for name in ("feats", "pdf"))
    recordings, words, speakers = (
        dict(line.split(maxsplit=1) for line in (source / name).read_text().splitlines())
        for name in ("wav.scp", "text", "utt2spk")
    )
    copies = [(f"{name}_{copy}", name, copy) for name in features for copy in range(times)]
    for new, name, copy in copies:
        content = (source.parent / recordings[name]).read_bytes()
        write(target / f"audio/{new}.wav", content[:-2] + struct.pack("<h", copy))
    write(target / "wav.scp", (f"{new} {target}/audio/{new}.wav" for new, _, _ in copies))
    write(target / "text", (f"{new} {words[name]}" for new, name, _ in copies))
    write(target / "utt2spk", (f"{new} {speakers[name]}" for new, name, _ in copies))
    write(target / "pdf.ark", (f"{new} {' '.join(map(str, states[name]))}" for new, name, _ in copies))
    with (target / "feats.ark").open("wb") as archive, (target / "feats.scp").open("w") as index:
        for new, name, copy in copies:
            archive.write(f"{new} ".encode())
            index.write(f"{new} {archive.name}:{archive.tell()}\n")
            archive.write(binary_form(features[name] + np.float32(copy / 100)))


def reads(source, data, inputs, times):
    carry(source, data, "chiron/valid*/*", "chiron/test/*", "test_reads/*", "reference/*", "pore_model/*")
    for part, target in (("train", data / "chiron/train"), ("test", inputs)):
        for path in (source / "chiron" / part).glob("*.signal"):
            for copy in range(times):
                write(target / f"{path.stem}-{copy}.signal", path.read_bytes() + b"\n%d\n" % (400 + copy))
                if part == "train":
                    shutil.copyfile(path.with_suffix(".label"), target / f"{path.stem}-{copy}.label")


def text(train, others, source, data, inputs, times):
    carry(source, data, *others)
    lines = [line for copy in range(times) for line in scrambled(source / train, copy)]
    write(data / train, lines)
    sources = [line.partition("\t")[0] for line in lines if line.strip()]
    write(inputs / "lines.txt", random.Random(0).sample(sources, 500 * times))


def songs(source, data, inputs, times):
    carry(source, data, "valid/*", "test/*")
    for copy in range(times):
        for path in (source / "train").iterdir():
            write(data / f"train/{path.stem}-{copy}.txt", scrambled(path, copy))
        for path in (source / "test").iterdir():
            write(inputs / f"{path.stem}-{copy}.txt", filter(None, scrambled(path, copy)))


def rasters(source, data, inputs, times):
    """Widen the scene, and keep its place on the map."""
    for path in source.glob("*/*.tif"):
        with tifffile.TiffFile(path) as file:
            frame, tags = file.asarray(), file.pages[0].tags
            geography = [(tag.code, tag.dtype, tag.count, tag.value) for tag in tags if tag.code > 33000]
        (target := data / path.relative_to(source)).parent.mkdir(exist_ok=True)
        wide = np.hstack([np.roll(frame, copy, axis=0) for copy in range(times)])
        tifffile.imwrite(target, wide, extratags=geography, metadata=None)


def clips(source, data, inputs, times):
    """An MP4 may end with a box that decoders skip, which makes another file of it without encoding it again."""
    listed = ["path,label,split,group"]
    for row in csv.DictReader((source / "clips.csv").read_text().splitlines()):
        for copy in range(times):
            name = f"{row['path'].removesuffix('.mp4')}_{copy}.mp4"
            content = (source / row["path"]).read_bytes() + struct.pack(">I4sI", 12, b"free", copy)
            if row["split"] == "train" or copy == 0:
                write(data / name, content)
                group = f"{row['group']}_{copy}" if row["split"] == "train" else ""
                listed.append(f"{name},{row['label']},{row['split']},{group}")
            if row["label"] == "Run" and row["split"] == "test":
                write(inputs / Path(name).name, content)
    write(data / "clips.csv", listed)


def boxes(source, data, inputs, times):
    for path in (source / "annotations").iterdir():
        number, rows = int(path.name.partition("_")[0]), [line.split() for line in path.read_text().splitlines()]
        for copy in range(times):
            moved = [[row[0], *(str(int(edge) + copy) for edge in row[1:5]), *row[5:]] for row in rows if row]
            for folder in (data, inputs)[: 1 + (number <= 10)]:
                write(folder / f"annotations/{number + 100 * copy}_annotations.txt", map("\t".join, moved))


def problems(source, data, inputs, times):
    train, test = ((source / f"{part}.jsonl").read_text().splitlines() for part in ("train", "test"))
    write(data / "train.jsonl", train[: 500 * times])
    write(data / "test.jsonl", test[:8])


SETS = {
    "mnist": digits,
    "old_faithful": geyser,
    "fsdd": speech,
    "nanopore_ecoli_r94": reads,
    "ptb": partial(text, "ptb.train.txt", ["ptb.valid.txt", "ptb.test.txt"]),
    "tiny_shakespeare": partial(text, "input.txt", []),
    "cmudict": partial(text, "train.tsv", ["valid.tsv", "test.tsv"]),
    "hymns": songs,
    "modis_ndvi": rasters,
    "arid_actions": clips,
    "collective_activity": boxes,
    "gsm8k": problems,
}
