"""Traffic and accuracy of block momentum against all-reduce.

torchrun --standalone --nproc-per-node 2 -m benchmarks.block_momentum MNIST_FOLDER
"""

import sys

import torch

import samplewise as sw
from benchmarks import mnist
from benchmarks.timing import table

SYNCS = {"all-reduce": sw.AllReduce(), "block momentum": sw.BlockMomentum("30 steps")}


def train(sync, training, *held_out):
    model = mnist.network()
    rate = sw.cosine(2e-3, over="6 epochs", warmup="0.2 epochs")
    trainer = sw.Trainer(model, mnist.objective, sw.Learner(torch.optim.Adam(model.parameters()), lr=rate, sync=sync))
    before = trainer.workers.bytes_sent
    trainer.fit(sw.Batches(training, 128), until="6 epochs")
    sent = trainer.workers.bytes_sent - before
    return f"{sent / 1e6:.1f}", *(f"{trainer.evaluate(sw.Batches(part, 500))['accuracy']:.2%}" for part in held_out)


if __name__ == "__main__":
    sw.setup()
    parts = mnist.load(sys.argv[1])
    rows = [[name, *train(sync, *parts)] for name, sync in SYNCS.items()]
    if torch.distributed.get_rank() == 0:
        table("MNIST, 6 epochs", ["Sync", "MB sent per worker", "validation accuracy", "test accuracy"], rows)
