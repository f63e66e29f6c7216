import random

SMALL = ["--layers", 1, "--width", 16, "--dropout", 0.05, "--batch", 8, "--window", 10]
SMALL += ["--schedule", "200 steps", "--lr", 0.03, "--sample-every", "100 steps"]
SOUNDS = {"cat": "purrs", "dog": "barks", "cow": "moos", "café": "hums"}


def sentences(count, seed=0):
    """Only the animal is a surprise."""
    animals = random.Random(seed).choices(list(SOUNDS), k=count)
    return "".join(f"the {animal} {SOUNDS[animal]} loudly\n" for animal in animals)


def make(folder):
    for seed, (part, count) in enumerate({"train": 200, "valid": 10, "test": 20}.items()):
        (folder / f"farm.{part}.txt").write_text(sentences(count, seed), encoding="utf-8")
    return ["--data", folder, *SMALL, "--draws", 6], [folder / "farm.test.txt"]
