from tests.formats.speech_files import both_forms

SMALL = ["--layers", 1, "--width", 16, "--context", 1, "--lr", 0.03, "--schedule", "6 epochs"]


def make(folder):
    corpus = both_forms(folder) / "kaldi"
    return ["--data", corpus, *SMALL, "--model", "blstm", "--batch", 4], [corpus / "test"]
