"""Time per step against DistributedDataParallel.

torchrun --standalone --nproc-per-node 2 -m benchmarks.versus_ddp
"""

import statistics

import torch
from torch.nn.parallel import DistributedDataParallel

import samplewise as sw
from benchmarks import workloads
from benchmarks.contenders import objective, update
from benchmarks.timing import interleaved, show_ratio, table

MODELS = {
    "tiny MLP": ((64, 64, 64, 10), 200),
    "small MLP": ((784, 256, 256, 10), 100),
    "wide MLP": ((784, 2048, 2048, 2048, 10), 16),
}
BATCH = 64


def compare(widths, steps):
    inputs, targets = workloads.clusters(BATCH * steps, widths[:1], widths[-1])
    model, peer = workloads.mlp(*widths), DistributedDataParallel(workloads.mlp(*widths), gradient_as_bucket_view=True)
    trainer = sw.Trainer(model, objective, sw.Learner(torch.optim.Adam(model.parameters()), clip=sw.GlobalNorm(1.0)))
    optimizer, workers = torch.optim.Adam(peer.parameters(), fused=True), trainer.workers

    def ours():
        trainer.fit(sw.Batches((inputs, targets), BATCH), until=f"{trainer.clock.steps + steps} steps")

    def theirs():
        for index in torch.randperm(len(inputs)).split(BATCH):
            own = index[workers.rank :: workers.count]
            update(peer, optimizer, (inputs.index_select(0, own), targets.index_select(0, own)), foreach=True)

    times = interleaved({"ours": ours, "theirs": theirs}, 31)
    milliseconds = [f"{1000 * statistics.median(seconds) / steps:.3g}" for seconds in times.values()]
    return f"{sum(p.numel() for p in model.parameters()):,}", *milliseconds, show_ratio(times["ours"], times["theirs"])


if __name__ == "__main__":
    sw.setup(device="cpu")
    rows = [[name, *compare(*sizes)] for name, sizes in MODELS.items()]
    if torch.distributed.get_rank() == 0:
        table("Time per step", ["Model", "parameters", "samplewise, ms", "DDP, ms", "ratio"], rows)
