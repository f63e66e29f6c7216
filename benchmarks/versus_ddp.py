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
    model = workloads.mlp(*widths)
    trainer = sw.Trainer(model, objective, sw.Learner(torch.optim.Adam(model.parameters()), clip=sw.GlobalNorm(1.0)))
    workers = trainer.workers

    def ours():
        trainer.fit(sw.Batches((inputs, targets), BATCH), until=f"{trainer.clock.steps + steps} steps")

    def ddp_on(group):
        peer = DistributedDataParallel(workloads.mlp(*widths), process_group=group, gradient_as_bucket_view=True)
        optimizer = torch.optim.Adam(peer.parameters(), fused=True)

        def run():
            for index in torch.randperm(len(inputs)).split(BATCH):
                own = index[workers.rank :: workers.count]
                update(peer, optimizer, (inputs.index_select(0, own), targets.index_select(0, own)), foreach=True)

        return run

    # A new group's threads are scheduled as PyTorch leaves them. The default group's are as sw.setup has set them.
    runs = {"ours": ours, "stock": ddp_on(torch.distributed.new_group()), "tuned": ddp_on(None)}
    own, *peers = interleaved(runs, 21).values()
    size, milliseconds = sum(each.numel() for each in model.parameters()), 1000 * statistics.median(own) / steps
    return f"{size:,}", f"{milliseconds:.3g}", *(show_ratio(own, each) for each in peers)


if __name__ == "__main__":
    sw.setup(device="cpu")
    rows = [[name, *compare(*sizes)] for name, sizes in MODELS.items()]
    if torch.distributed.get_rank() == 0:
        table("Time per step", ["Model", "parameters", "ms", "over DDP", "over DDP on our process group"], rows)
