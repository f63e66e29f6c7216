from tests.recipes.tiny.word_lm import sentences

SMALL = ["--layers", 1, "--width", 32, "--embedding", 8, "--batch", 8, "--window", 20]
SMALL += ["--schedule", "300 steps", "--lr", 0.015, "--dropout", 0.0, "--sample-every", "100 steps"]


def make(folder):
    (folder / "farm.txt").write_text(sentences(200), encoding="utf-8")
    return ["--data", folder / "farm.txt", *SMALL], ["the cat", "--length", 20]
