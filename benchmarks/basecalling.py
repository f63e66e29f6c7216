"""Calling speed against the bare network's forward pass, and what a beam costs and gains.

python -m benchmarks.basecalling RUN READS [--beams 1 5 16] [--threads 2] [--rounds 5]
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import torch

import samplewise as sw
from benchmarks.timing import interleaved, show_ratio, table
from samplewise.cli.main import main as command
from samplewise.formats.nanopore.signals import read_signals
from samplewise.recipes import basecaller
from samplewise.runs.migrations import recipes as migrations


def bare_network(run, samples):
    """Return a function that passes as many samples through the network, in batches like predict's, and no more."""
    stored = migrations.settings(tomllib.loads((run / "config.toml").read_text()), basecaller.Settings.old_names)
    network = (
        "preset",
        "head",
        "state_bases",
        "model",
        "layers",
        "width",
        "channels",
        "stride",
        "activation",
        "residual",
    )
    precision = "auto" if stored["precision"] == "bf16" else "fp32"
    settings = basecaller.Settings(
        device="cpu", precision=precision, **{name: stored[name] for name in network if name in stored}
    )
    opened, options = sw.Run(settings, run), basecaller.PredictOptions()
    model = opened.load(basecaller.build_model(opened))
    batches = torch.randn(samples // options.window, options.window).split(options.batch)

    @torch.inference_mode()
    def forward():
        with opened.autocast():
            for batch in batches:
                model(batch)

    return forward


def identity(run, beam):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert command(["eval", str(run), "--json", "--split", "validation", "--beam", str(beam)]) == 0
    return json.loads(out.getvalue())["identity"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("reads", type=Path, help="a POD5 or FAST5 file")
    parser.add_argument("--copies", type=int, default=4, help="how many times each command calls the file")
    parser.add_argument("--beams", type=int, nargs="+", default=[5], help="several, for a CTC model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    samples = arguments.copies * sum(len(read.signal) for read in read_signals(arguments.reads))

    with tempfile.TemporaryDirectory() as folder:
        predict = ["predict", str(arguments.run), *[str(arguments.reads)] * arguments.copies, "--device", "cpu"]

        def call(beam):
            assert command([*predict, "--out", f"{folder}/calls.fastq", "--beam", str(beam)]) == 0

        contenders = {"bare network": bare_network(arguments.run, samples)}
        contenders |= {f"--beam {beam}": partial(call, beam) for beam in arguments.beams}
        seconds = interleaved(contenders, arguments.rounds)

    identities = ["", *(f"{identity(arguments.run, beam):.2%}" for beam in arguments.beams)]
    rows = [
        [name, f"{samples / statistics.median(times):,.0f}", show_ratio(seconds["bare network"], times), score]
        for (name, times), score in zip(seconds.items(), identities, strict=True)
    ]
    header = ["", "Samples a second", "Share of the bare network's speed", "Validation identity"]
    table(f"{samples:,} samples, file to FASTQ, on {arguments.threads} threads", header, rows)


if __name__ == "__main__":
    main()
