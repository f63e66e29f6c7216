"""How releases before the hold-out by content cut each recipe's data. Their runs keep these splits.

Each function returns the numbers of the examples in each split, or None for other data than the run was trained on.
"""

import math
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

Facts = Mapping[str, Any]
Rows = dict[str, np.ndarray]
Video = tuple[Path, str, str]
_TEST_SHARE = 0.1


def images(facts: Facts, whole: Any, validation_share: float | None) -> Rows | None:
    """`whole` is a `LabelledImages`. The share is None if no validation split was cut."""
    rows = _rows(range(len(whole)))
    if facts["unsplit"] is not None:
        if facts["unsplit"] != _image_checksum(whole):
            return None
        rows["train"], rows["test"] = _of_each_class(rows["train"], whole.labels, _TEST_SHARE)
    if validation_share is not None:
        rows["train"], rows["validation"] = _of_each_class(rows["train"], whole.labels, validation_share)
    return rows if facts.get("fingerprint") in (None, _image_checksum(whole[rows["train"]])) else None


def _of_each_class(rows: np.ndarray, labels: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    held = np.zeros(len(rows), dtype=bool)
    for name in np.unique(labels[rows]):
        own = np.flatnonzero(labels[rows] == name)
        held[np.random.RandomState(0).permutation(own)[: min(len(own) - 1, max(1, round(share * len(own))))]] = True
    return rows[~held], rows[held]


def _image_checksum(part: Any) -> int:
    sample = part[:: max(1, len(part) // 1000)]
    brightness = sum(block.sum(dtype=np.float64) for block in sample.blocks()) / (len(sample) * part.stack[0].size)
    return zlib.crc32("\n".join([*part.labels.tolist(), f"{brightness:.3g}"]).encode(errors="backslashreplace"))


def table(facts: Facts, values: np.ndarray, test_every: int, validation_share: float) -> Rows | None:
    if zlib.crc32(values.data) != facts["checksum"]:
        return None
    rows = np.arange(len(values))
    is_test = (rows + 1) % test_every == 0 if test_every else rows < 0
    rest = np.random.RandomState(0).permutation(rows[~is_test])
    count = round(validation_share * len(rest))
    return _rows(rest[count:], rest[:count], rows[is_test])


def songs(facts: Facts, texts: Sequence[str], *, cuts_validation: bool) -> Rows | None:
    def checksum(rows: Iterable[int]) -> int:
        return _checksum(texts[row].encode() + b"\0" for row in rows)

    def split_off(rows: Sequence[int]) -> tuple[list[int], list[int]]:
        ranked = sorted({texts[row] for row in rows}, key=lambda text: (zlib.crc32(text.encode()), text))
        chosen = set(ranked[: math.ceil(_TEST_SHARE * len(ranked))])
        return [row for row in rows if texts[row] not in chosen], [row for row in rows if texts[row] in chosen]

    every = list(range(len(texts)))
    rest, test = (every, []) if facts["unsplit"] is None else split_off(every)
    train, validation = split_off(rest) if cuts_validation else (rest, [])
    is_same = checksum(train) == facts["fingerprints"][0] and facts["unsplit"] in (None, checksum(every))
    return _rows(train, validation, test) if is_same else None


def sentences(facts: Facts, examples: Iterable[Sequence[bytes]]) -> Rows | None:
    checksum, found = 0, []
    for example in examples:
        checksum = zlib.crc32(b"\t".join(example) + b"\n", checksum)
        found.append(zlib.crc32(example[0]))
    if facts["training_text"] != f"{len(found)} lines, CRC-32 {checksum:08x}":
        return None
    if not facts["held_out"]:
        return _rows(range(len(found)))
    hashes, distinct = np.array(found), np.unique(found)
    size = min(max(1, round(0.05 * len(distinct))), 5000)
    is_test = (hashes < distinct[size]) & ("test" in facts["held_out"])
    is_validation = (hashes >= distinct[size]) & (hashes < distinct[2 * size]) & ("validation" in facts["held_out"])
    return _rows(*map(np.flatnonzero, (~is_test & ~is_validation, is_validation, is_test)))


def utterances(names: Sequence[str], share: float | None) -> Rows:
    """The recipes' own facts tell whether these are the training data. The share is None if nothing was cut."""
    order = np.argsort(
        [zlib.crc32(name.replace("\\", "/").rpartition("/")[2].encode()) for name in names], kind="stable"
    )
    count = 0 if share is None else max(1, round(share * len(names)))
    return _rows(sorted(order[count:]), sorted(order[:count]))


def reads(names: Sequence[str]) -> Rows:
    order = np.argsort([zlib.crc32(name.encode(errors="replace")) for name in names], kind="stable")
    count = max(1, len(names) // 20)
    return _rows(sorted(order[count:]), order[:count])


def chunks(count: int, read_ids: Sequence[str] | None) -> Rows:
    numbers = np.array([zlib.crc32(name.encode()) for name in read_ids or ()])
    if len(present := np.unique(numbers)) > 1:
        is_held = np.isin(numbers, present[: max(1, len(present) // 20)])
    else:
        is_held = np.arange(count) >= int(0.97 * count)
    return _rows(np.flatnonzero(~is_held), np.flatnonzero(is_held))


def scenes(facts: Facts, video_of_clip: Sequence[str], share: float) -> Rows:
    """Of a single training video, the last clips validated."""
    count = len(video_of_clip)
    is_held = np.isin(video_of_clip, facts["validation_videos"])
    if facts["training_videos"] == facts["validation_videos"]:
        is_held = np.arange(count) >= count - min(max(1, round(share * count)), count - 1)
    return _rows(np.flatnonzero(~is_held), np.flatnonzero(is_held))


def videos(
    facts: Facts, every: Sequence[Video], usable: Callable[[list[int]], list[int]], validation_share: float | None
) -> Rows | None:
    """A share of None was worked out from the groups. `usable` leaves out the videos that cannot be decoded."""
    rest, test = list(range(len(every))), list[int]()
    if facts["unsplit"] is not None:
        if facts["unsplit"] != _checksum(map(_identity, every)):
            return None
        rest, test = _by_group(every, rest, _TEST_SHARE)
    rest = usable(rest)
    if validation_share is None:
        groups = {(label, group or path) for path, label, group in map(every.__getitem__, rest)}
        validation_share = 0.2 if median(Counter(label for label, _ in groups).values()) >= 5 else 0.0
    train, validation = _by_group(every, rest, validation_share)
    is_same = _checksum(_identity(every[row]) for row in train) == facts["fingerprints"][0]
    return _rows(train, validation, test) if is_same else None


def _by_group(every: Sequence[Video], rows: list[int], share: float) -> tuple[list[int], list[int]]:
    members: dict[str | int, list[int]] = defaultdict(list)
    for row in rows:
        members[every[row][2] or row].append(row)
    totals, held, chosen = Counter(every[row][1] for row in rows), Counter[str](), set[int]()
    for group in sorted(members.values(), key=lambda each: (len(each), zlib.crc32(_identity(every[each[0]])))):
        counts = Counter(every[row][1] for row in group)
        lacking = {label: share * totals[label] - held[label] for label in counts}
        comes_closer = sum(abs(lacking[label]) - abs(lacking[label] - count) for label, count in counts.items()) > 0
        adds_a_class = share > 0 and any(not held[label] for label in counts)
        if (comes_closer or adds_a_class) and all(held[label] + counts[label] < totals[label] for label in counts):
            held += counts
            chosen.update(group)
    return [row for row in rows if row not in chosen], sorted(chosen)


def _identity(video: Video) -> bytes:
    return ascii((video[1], video[2], unicodedata.normalize("NFC", video[0].name))).encode()


def _checksum(pieces: Iterable[bytes]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _rows(train: Iterable[int], validation: Iterable[int] = (), test: Iterable[int] = ()) -> Rows:
    named = {"train": train, "validation": validation, "test": test}
    return {split: np.fromiter(rows, np.int64) for split, rows in named.items()}
