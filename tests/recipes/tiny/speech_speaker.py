from tests.formats.speech_files import both_forms

SMALL = ["--layers", 1, "--width", 16, "--embedding", 8, "--batch", 5, "--lr", 0.03, "--schedule", "8 epochs"]


def make(folder):
    corpus = both_forms(folder) / "htk"
    return ["--data", corpus, *SMALL, "--final-alpha", 0.1], [corpus / "test.scp"]
