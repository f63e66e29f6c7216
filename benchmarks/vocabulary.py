"""What a step of `word-lm` costs as the vocabulary grows, and what the sampled softmax saves.

python -m benchmarks.vocabulary [--threads 1] [--rounds 7]
"""

import argparse
import statistics

import numpy as np
import torch

import samplewise as sw
from benchmarks.timing import interleaved, show_ratio, table
from samplewise.recipes import word_lm
from samplewise.recipes._shared.text.model import LanguageModel
from samplewise.recipes._shared.text.training import build_learners

STEPS = 8


def steps_of(words, softmax, used=None):
    """Return a function that makes `STEPS` updates of the small preset, on text that follows Zipf's law.

    The text has the first `used` words of the vocabulary, or all of them.
    """
    settings = word_lm.Settings(preset="small", softmax=softmax, schedule="1M steps")
    frequencies = np.where(np.arange(words) < (used or words), 1 / np.arange(1, words + 1), 1e-20)
    frequencies /= frequencies.sum()
    model = LanguageModel(settings, words, sparse=softmax == "sampled")
    trainer = sw.Trainer(model, word_lm.build_objective(settings, frequencies), build_learners(model, settings))
    text = np.random.default_rng(0).choice(words, 1_000_000, p=frequencies)
    streams = sw.Streams(text, settings.batch, settings.window)

    def run():
        trainer.fit(streams, until=f"{trainer.clock.steps + STEPS} steps")

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    sw.setup(seed=0, device="cpu")

    base = "sampled, 10k words"
    contenders = {
        base: steps_of(10_000, "sampled"),
        "sampled, 100k words, the same text": steps_of(100_000, "sampled", used=10_000),
        "sampled, 100k words": steps_of(100_000, "sampled"),
        "full, 10k words": steps_of(10_000, "full"),
    }
    seconds = interleaved(contenders, options.rounds)
    table(
        f"One update of word-lm, on {options.threads} thread(s)",
        ["Softmax and vocabulary", "ms", "Time, against the first row"],
        [
            (name, f"{1000 * statistics.median(values) / STEPS:.1f}", show_ratio(values, seconds[base]))
            for name, values in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
