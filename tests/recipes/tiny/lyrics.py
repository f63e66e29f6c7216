import json
import random

SMALL = ["--batch", 4, "--schedule", "200 steps"]


def song(seed):
    """Verses of random lengths between the repeats of a chorus. No single line says where a stanza ends."""
    draw = random.Random(seed)

    def stanza():
        return "\n".join("".join(draw.choices("aéiøbdklmnst ", k=20)).join("()") for _ in range(draw.randint(2, 5)))

    chorus = stanza()
    return "\n\n".join(part for _ in range(draw.randint(2, 3)) for part in (stanza(), chorus)) + "\n"


def write_songs(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (folder / f"{seed}.txt").write_text(song(seed), encoding="utf-8")
    return folder


def write_book(folder):
    for part, seeds in {"train": range(30), "valid": range(30, 34), "test": range(34, 42)}.items():
        write_songs(folder / part, seeds)
    records = ({"id": seed, "genre": "Rock" if seed % 4 else "Folk", "has_chorus": True} for seed in range(42))
    (folder / "songs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def make(folder):
    return ["--data", write_book(folder / "book"), *SMALL], [folder / "book" / "test" / "34.txt"]
