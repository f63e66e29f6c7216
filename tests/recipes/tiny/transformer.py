import random

SMALL = ["--width", 32, "--heads", 2, "--feed-forward", 64, "--encoder-layers", 1, "--decoder-layers", 1, "--lr", 0.02]


def pairs(count, seed=0):
    """Return rows whose target is the source backwards, in capitals."""
    draw = random.Random(seed)
    sources = [" ".join(draw.choices("abcdéf", k=draw.randint(1, 5))) for _ in range(count)]
    return [(source, source[::-1].upper()) for source in sources]


def write_pairs(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def make(folder):
    for seed, (part, count) in enumerate({"train": 60, "valid": 8, "test": 8}.items()):
        write_pairs(folder / f"{part}.tsv", pairs(count, seed))
    (folder / "new.txt").write_text("a b c\nf é\n", encoding="utf-8")
    return ["--data", folder, *SMALL, "--dropout", 0.1, "--batch-tokens", 64], [folder / "new.txt"]
