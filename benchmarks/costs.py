"""What each feature costs: accumulation, buffers, denominators, coupling, long runs, large data, saving, resume."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import samplewise as sw
from benchmarks import contenders, workloads
from benchmarks.contenders import fit, objective
from benchmarks.timing import in_new_process, interleaved, peak_megabytes, show_ratio, table

quietly = partial(contextlib.redirect_stderr, io.StringIO())


def two_terms(model, batch):
    logits = model(batch[0])
    losses = nn.functional.cross_entropy(logits.flatten(0, -2), batch[1].flatten(), reduction="none")
    return sw.mean(losses) + 0.01 * sw.mean(logits[..., 0] ** 2, mask=batch[1] % 2 == 0)


@sw.with_counts(lambda batch: (batch[1].numel(), (batch[1] % 2 == 0).sum()))
def declared(model, batch):
    return two_terms(model, batch)


def without_running_statistics(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.track_running_stats = False
            layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    return model


def features():
    rows = []
    for name in ("CNN", "Transformer"):
        workload = workloads.make(name)
        halves = partial(fit, workload, micro_size=workload.batch // 2)
        runs = {
            "whole": fit(workload, workload.model()),
            "halves": halves(workload.model()),
            "no buffers": halves(without_running_statistics(workload.model())),
            "declared": halves(workload.model(), declared),
            "counted": halves(workload.model(), two_terms),
        }
        times = interleaved(runs, 7)
        pairs = [("halves", "whole"), ("halves", "no buffers"), ("declared", "halves"), ("counted", "halves")]
        rows.append([name, *(show_ratio(times[one], times[other]) for one, other in pairs)])
    header = ["Workload", "two micro-batches", "buffers", "second denominator, declared", "not declared"]
    table("Time with a feature, over time without it", header, rows)


def scalars():
    def scalar(model, batch):
        return workloads.loss_of(model, batch)

    def first_step(workload, objective):
        model = workload.model()
        trainer = sw.Trainer(model, objective, torch.optim.SGD(model.parameters()))
        size, lengths = workload.batch, workload.lengths
        batches = sw.Batches(workload.data, size, size // 2, lengths=lengths, collate=lengths and contenders.collate)
        trainer.fit(batches, until="1 step")

    rows = []
    for name in ("speech DNN", "CNN", "Transformer", "LSTM"):
        workload, cells = workloads.make(name), []
        for size in (None, workload.batch // 2):
            runs = {each: fit(workload, workload.model(), each, size) for each in (scalar, contenders.objective)}
            cells.append(show_ratio(*interleaved(runs, 11).values()))
        own, plain = interleaved({each: partial(first_step, workload, each) for each in runs}, 1).values()
        rows.append([name, *cells, f"{own[0] - plain[0]:.2f}"])
    header = ["Workload", "whole batch", "two micro-batches", "seconds of checks at the start"]
    table("Time with a scalar loss, over time with a loss per sample", header, rows)


def coupling():
    def encode(model, batch):
        return [nn.functional.normalize(model(tokens).mean(1)) for tokens in batch]

    def contrastive(model, left, right):
        return nn.functional.cross_entropy(10 * left @ right.T, torch.arange(len(left)), reduction="none")

    def pair_by_pair(model, batch):
        return -nn.functional.cosine_similarity(*encode(model, batch))

    workload, row = workloads.make("Transformer"), []
    workload.data, workload.batch = tuple(tokens[:64, :32] for tokens in workload.data), 32
    for micro_batches in (1, 2, 8):
        runs = {
            name: fit(workload, workload.model(), each, micro_size=workload.batch // micro_batches)
            for name, each in (("coupled", sw.whole_batch(encode, contrastive)), ("not", pair_by_pair))
        }
        row.append(show_ratio(*interleaved(runs, 7).values()))
    table("Time with a contrastive loss, over time with one that couples nothing", ["1 micro-batch", "2", "8"], [row])


def peaks_of_a_long_run():
    torch.set_num_threads(1)
    model, peaks = nn.Sequential(nn.Linear(8, 4)), []
    batches = sw.Batches(workloads.clusters(10_000, (8,), 4), 8)
    with tempfile.TemporaryDirectory() as folder, quietly():
        trainer = sw.Trainer(model, objective, torch.optim.Adam(model.parameters()), run_dir=folder, device="cpu")
        trainer.fit(
            batches, until="100k steps", callbacks=[sw.Every("10k steps", lambda _: peaks.append(peak_megabytes()))]
        )
    return peaks


def long_run():
    peaks = in_new_process(peaks_of_a_long_run)
    table(
        "Peak resident memory in a long run, in MB",
        ["10,000 steps", "100,000 steps"],
        [[f"{peaks[0]:.1f}", f"{peaks[-1]:.1f}"]],
    )


def large_data():
    with tempfile.TemporaryDirectory() as folder:
        runs, heaps = {}, {}
        for count in (30_000, 300_000):
            inputs = np.lib.format.open_memmap(Path(folder, f"{count}.npy"), "w+", np.float32, (count, 784))
            inputs.reshape(-1, 1000, 784)[:] = np.random.randn(1000, 784)
            inputs.flush()
            model = workloads.mlp(784, 256, 256, 10)
            trainer = sw.Trainer(model, objective, torch.optim.Adam(model.parameters()))
            batches = sw.Batches((inputs, np.arange(count) % 10), 64)
            runs[count] = lambda t=trainer, b=batches: t.fit(b, until=f"{t.clock.steps + 400} steps") and None
            with quietly():
                runs[count]()
                tracemalloc.start()
                runs[count]()
            heaps[count] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        small, large = interleaved(runs, 7).values()
    growth = (heaps[300_000] - heaps[30_000]) / 270_000
    table(
        "Ten times the data in a memory map",
        ["time per step", "heap per added example"],
        [[show_ratio(large, small), f"{growth:.1f} bytes"]],
    )


def checkpoint():
    model = nn.ModuleDict(
        {"small": workloads.mlp(64, 64, 10), "large": nn.ParameterList(torch.rand(4_000_000) for _ in range(25))}
    )
    model["large"].requires_grad_(False)
    batches, times = sw.Batches(workloads.clusters(10_000, (64,), 10), 32), []
    started = time.perf_counter()
    copies = [tensor.clone() for tensor in model.state_dict().values()]
    copying = time.perf_counter() - started
    del copies
    with tempfile.TemporaryDirectory() as folder, quietly():

        def watch(trainer):
            times.append(time.perf_counter())
            if any(Path(folder).glob("checkpoints/step-*")):
                trainer.stop()

        learner = torch.optim.Adam(model["small"].parameters())
        trainer = sw.Trainer(model, lambda model, batch: objective(model["small"], batch), learner, run_dir=folder)
        trainer.fit(batches, until="1 min", checkpoint_every="3 s", callbacks=[sw.Every("1 step", watch)])
    gaps = np.diff(times)
    stall = int(gaps.argmax())
    row = [
        f"{copying:.2f} s",
        f"{gaps[stall]:.2f} s",
        f"{np.sort(gaps)[-2]:.3f} s",
        f"{times[-1] - times[stall + 1]:.2f} s",
        len(gaps) - stall - 1,
    ]
    table(
        "A checkpoint of 100M parameters",
        ["bare copy", "stall", "next longest step", "write", "steps during the write"],
        [row],
    )


def resume():
    class Slow:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            return torch.randn(8), index % 4

    def go_on(folder, until=None):
        model = nn.Linear(8, 4)
        trainer = sw.Trainer(model, objective, torch.optim.Adam(model.parameters()), run_dir=folder)
        trainer.fit(sw.Batches(Slow(), 100), until=until or f"{trainer.clock.steps + 1} steps")

    with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
        with quietly():
            go_on(early, "0.01 epochs")
            go_on(late, "0.95 epochs")
        first, second = interleaved({"early": partial(go_on, early), "late": partial(go_on, late)}, 15).values()
    row = [
        f"{1000 * statistics.median(first):.0f} ms",
        f"{1000 * statistics.median(second):.0f} ms",
        show_ratio(second, first),
    ]
    table("Opening a run, making one step and saving", ["1% into the epoch", "95% into it", "ratio"], [row])


if __name__ == "__main__":
    torch.set_num_threads(1)
    sw.setup(device="cpu")
    for part in (features, scalars, coupling, long_run, large_data, checkpoint, resume):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
