"""The time of a training step in samplewise, two loops and three peers: `make bench`."""

import argparse
import contextlib
import io
import statistics
import timeit
import warnings
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import samplewise as sw
from benchmarks import workloads
from benchmarks.contenders import CONTENDERS, fit, moved, sliced
from benchmarks.timing import in_new_process, interleaved, peak_megabytes, ratio, show_ratio, table
from samplewise.products import Products


def mean_loss(workload, model, device):
    with torch.no_grad():
        return statistics.mean(workloads.loss_of(model, batch).item() for batch in moved(sliced(workload), device))


def measure(name, contenders, options, device):
    """Return each contender's milliseconds per step in each round, after checking that all have learned alike."""
    workload = workloads.make(name, options.scale)
    models = {contender: workload.model(device) for contender in contenders}
    seconds = interleaved({each: build(workload, models[each]) for each, build in contenders.items()}, options.rounds)
    first = mean_loss(workload, workload.model(device), device)
    losses = {each: mean_loss(workload, model, device) for each, model in models.items() if each != "floor"}
    gains = [first - loss for loss in losses.values()]
    if not 0 < 0.85 * max(gains) <= min(gains):
        raise SystemExit(f"{name}: the contenders did not learn alike: from {first:.3f} to {losses}")
    return {each: [1000 * value / workload.steps for value in values] for each, values in seconds.items()}


def at_peak(name):
    """Return a step's milliseconds, if its products and convolutions ran as fast as a large square product does."""
    workload, square = workloads.make(name), torch.nn.Linear(1024, 1024).requires_grad_(False)
    model = workload.model()
    with (
        FlopCounterMode(display=False) as counter,
        torch.backends.mkldnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
    ):
        for batch in sliced(workload):  # in their unfused forms, recurrent layers and attention are counted too
            workloads.loss_of(model, batch).backward()
    with Products(square, torch.device("cpu")):
        seconds = min(timeit.repeat(lambda: square(square.weight), number=1, repeat=20))
    return 1000 * counter.get_total_flops() / workload.steps * seconds / (2 * 1024**3)


def peak_memory(name, contender):
    torch.set_num_threads(1)
    workload, peaks = workloads.make(name), []
    # The closing checkpoint copies the model and the optimizer, so the peak is read just before it.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        build = (
            partial(fit, on_end=lambda: peaks.append(peak_megabytes()))
            if contender == "samplewise"
            else CONTENDERS[contender]
        )
        build(workload, workload.model())()
    return peaks[0] if peaks else peak_megabytes()


def report(title, results, peaks):
    names = list(next(iter(results.values())))
    others = [name for name in names if name != "samplewise"]
    table(
        f"{title}: samplewise's time per step, that at the processor's peak, and its speed-up over each other",
        ["Workload", "ms", "ms at the peak", *others],
        [
            [
                workload,
                f"{statistics.median(times['samplewise']):.3g}",
                f"{peaks[workload]:.3g}" if peaks else "",
                *(show_ratio(times[other], times["samplewise"]) for other in others),
            ]
            for workload, times in results.items()
        ],
    )


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    for axes, (workload, times) in zip(figure.subplots(2, 3, sharey=True).flat, results.items(), strict=False):
        names = [name for name in times if name != "floor"][::-1]
        costs = [ratio(times[name], times["floor"])[0] for name in names]
        bars = axes.barh(names, costs, color=["#1565c0" if name == "samplewise" else "#b0bec5" for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set(xlim=(0, 1.18 * max(costs)), xticks=[])
        axes.set_title(workload, fontsize=10, loc="left")
        axes.tick_params(left=False, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(
        "Time per step, as a multiple of PyTorch's forward and backward alone (one CPU thread; less is better)",
        fontsize=10,
    )
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(workloads.WORKLOADS), choices=workloads.WORKLOADS)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--threads", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the steps in a round")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--chart", metavar="FILE.png")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    device = sw.setup(device=options.device)
    contenders = {name: CONTENDERS[name] for name in ("floor", "samplewise", *options.contenders)}
    if device.type == "cuda":
        contenders["with graphs"] = partial(fit, compile="graphs")
    for threads in options.threads:
        torch.set_num_threads(threads)
        results = {name: measure(name, contenders, options, device) for name in options.workloads}
        report(
            f"{device}, {threads} threads", results, {name: at_peak(name) for name in results if device.type == "cpu"}
        )
        if options.chart and threads == 1:
            draw(results, options.chart)
    if options.memory and device.type == "cpu":
        names = ["samplewise", "hand-tuned loop", "plain loop"]
        rows = [
            [each, *(f"{in_new_process(peak_memory, each, name):.0f}" for name in names)] for each in options.workloads
        ]
        table("Peak resident memory, in MB", ["Workload", *names], rows)


if __name__ == "__main__":
    main()
