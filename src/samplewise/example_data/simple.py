"""The sets that take a few lines to prepare."""

import gzip
import io
import json
import re
import zipfile
import zlib
from collections import defaultdict

from samplewise.example_data.sources import Files, Prepared


def unchanged(files: Files) -> Prepared:
    yield from files.items()


def old_faithful(files: Files) -> Prepared:
    """Restore R's table: seaborn renamed its first column, and added a third."""
    rows = [line.rpartition(",")[0] for line in files["geyser.csv"].decode().splitlines()[1:]]
    yield "faithful.csv", "".join(f"{row}\n" for row in ["eruptions,waiting", *rows]).encode()


def cifar10_small(files: Files) -> Prepared:
    """Of each class's training pictures, which are numbered from 0, keep 50 for training and validate on the rest."""
    for name, content in files.items():
        part, label, file = name.split("/")
        validates = part == "train" and int(file.removesuffix(".jpg")) >= 50
        yield f"{'valid' if validates else part}/{label}/{file}", content


def magic_gamma(files: Files) -> Prepared:
    """Drop the class, and name the columns as the source's magic04.names does."""
    header = "fLength,fWidth,fSize,fConc,fConc1,fAsym,fM3Long,fM3Trans,fAlpha,fDist"
    rows = [line.rpartition(",")[0] for line in files["magic04.data"].decode().splitlines()]
    yield "magic.csv", "".join(f"{row}\n" for row in [header, *rows]).encode()


def gsm8k(files: Files) -> Prepared:
    """Pair each test problem's solution with a wrong one by the smallest model, where that has erred."""
    yield from ((name, files[name]) for name in ("train.jsonl", "test.jsonl"))
    pairs = [
        {"question": row["question"], "chosen": row["ground_truth"], "rejected": row["6b_finetuning"]["solution"]}
        for row in map(json.loads, files["example_model_solutions.jsonl"].splitlines())
        if not row["6b_finetuning"]["is_correct"]
    ]
    yield "pairs.jsonl", "".join(f"{json.dumps(pair)}\n" for pair in pairs).encode()


def multi30k(files: Files) -> Prepared:
    for name, content in files.items():
        yield name.removesuffix(".gz").replace("test_2016_flickr", "test2016"), gzip.decompress(content)


def cmudict(files: Files) -> Prepared:
    """Pair letters with phonemes that have no stress, and keep all pronunciations of a word in one part."""
    pronunciations: defaultdict[str, list[str]] = defaultdict(list)
    for line in files["cmudict.dict"].decode().splitlines():
        if entry := re.match(r"([a-z][a-z']*)(?:\(\d+\))? ([^#]*)", line):
            pronunciations[entry[1]].append(re.sub(r"\d", "", entry[2]).strip())
    parts: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    for word, ways in sorted(pronunciations.items()):
        parts[part_of(word, test=10, valid=3)] += [f"{' '.join(word)}\t{way}\n" for way in dict.fromkeys(ways)]
    yield "LICENSE", files["LICENSE"]
    for part, pairs in parts.items():
        yield f"{part}.tsv", "".join(pairs).encode()


def modis_ndvi(files: Files) -> Prepared:
    for name, content in files.items():
        layer, file = name.split("/")
        yield f"{layer.lower()}/{file}", content


def collective_activity(files: Files) -> Prepared:
    with zipfile.ZipFile(io.BytesIO(files["social_CAD.zip"])) as archive:
        for name in archive.namelist():
            if name.endswith("_annotations.txt"):
                yield name.replace("social_CAD/", "annotations/"), archive.read(name)


def volleyball_sample(files: Files) -> Prepared:
    """Keep the ten frames of each clip that the recipe looks at: five before the key frame, and four after."""
    for name, content in files.items():
        picture = re.fullmatch(r"videos/\d+/(\d+)/(\d+)\.jpg", name)
        if name.endswith(".txt") or (picture and -5 <= int(picture[2]) - int(picture[1]) <= 4):
            yield name.replace("volleyball_tracking_annotation", "tracks"), content


def part_of(name: str, *, test: int, valid: int) -> str:
    """Assign an item to a part by its name alone, given the percentages of two parts.

    >>> [part_of(word, test=10, valid=3) for word in ("a", "b")]
    ['test', 'train']
    """
    percentile = zlib.crc32(name.encode()) % 100
    return "test" if percentile < test else "valid" if percentile < test + valid else "train"
