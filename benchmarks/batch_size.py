"""One SGD configuration at three batch sizes, in two kinds of unit: `python -m benchmarks.batch_size MNIST_FOLDER`."""

import sys

import torch

import samplewise as sw
from benchmarks import mnist
from benchmarks.timing import table

# At batch 64 the two are the same run: 0.9 ** (421 / 64) = 1/2, and 1e-3 * 64 * (1 - 0.9) = 6.4e-3.
UNITS = {
    "per step": {"lr": sw.linear(6.4e-3, over="1 epoch"), "momentum": 0.9},
    "per sample": {"lr": sw.per_sample(sw.linear(1e-3, over="1 epoch")), "momentum": sw.half_life("421 samples")},
}


def validation_loss(settings, size, training, validation):
    model = mnist.network()
    trainer = sw.Trainer(model, mnist.objective, sw.Learner(torch.optim.SGD(model.parameters()), **settings))
    trainer.fit(sw.Batches(training, size), until="1 epoch")
    return trainer.evaluate(sw.Batches(validation, 500))["loss"]


if __name__ == "__main__":
    parts, sizes = mnist.load(sys.argv[1])[:2], (16, 64, 256)
    rows = [[name, *(f"{validation_loss(each, size, *parts):.3f}" for size in sizes)] for name, each in UNITS.items()]
    table("MNIST validation loss after one epoch", ["Units", *(f"batch {size}" for size in sizes)], rows)
