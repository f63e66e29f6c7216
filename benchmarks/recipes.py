"""The speed and peak memory of every recipe's `train`, `eval` and `predict`, through the command line. Linux only.

    python -m benchmarks.recipes data [RECIPE ...] [--sizes 1 10] [--against CHECKOUT]

`train` makes a fixed number of steps, without validation. Its rate is that of the last three quarters of them. Its
start-up is the time to the end of the first quarter, less what those steps would take at that rate.
`eval` and `predict` then use that run, and are timed from the start of the process to its exit.
With `--against`, each cell reads "theirs → ours (ratio)", and a ratio above 1 is in our favour.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import recipes_data

HERE = Path(__file__).resolve().parent


class Job(NamedTuple):
    example_set: str | None
    steps: int
    model: str
    """The flags that hold the model and the batch still, whatever a checkout's defaults are."""
    predict: str
    inside: str = ""
    """What `--data` names in the set's folder."""
    newer: str = ""
    """More such flags, for the checkouts that have them."""


SPEECH = "--batch 16 --model blstm --layers 2 --width 128 --context 2"
JOBS = {
    "image": Job("mnist", 24, "--batch 128 --channels 32 64 --width 1024", "{inputs} --out {out}.csv"),
    "gan": Job("mnist", 40, "--batch 64 --width 256 --channels 32 64", "--count {hundreds} --out {out}.png"),
    "flow": Job(
        "old_faithful",
        200,
        "--batch 128 --layers 4 --width 32 --bins 8",
        "{inputs}/rows.csv --out {out}.csv",
        "rows.csv",
        newer="--components 1",
    ),
    "ppo": Job(None, 640, "--batch 256 --width 64 64 --envs 16 --horizon 128", "--episodes {tens} --out {out}.csv"),
    "acoustic": Job("fsdd", 60, SPEECH, "{inputs} --out {out}.ark"),
    "speech-speaker": Job("fsdd", 60, f"{SPEECH} --embedding 64", "{inputs} --out {out}"),
    "transcribe": Job("fsdd", 60, "--batch 16 --layers 1 --width 128 --channels 32", "{inputs}/audio --out {out}.csv"),
    "basecaller": Job(
        "nanopore_ecoli_r94",
        20,
        "--batch 32 --head crf --model lstm --layers 4 --width 128 --channels 64 --stride 3 --window 384",
        "{inputs} --out {out}.fastq",
        newer="--activation silu --no-residual --state-bases 3",
    ),
    "word-lm": Job(
        "ptb", 40, "--batch 20 --window 35 --layers 2 --width 200 --draws 512", "{inputs}/lines.txt --out {out}.csv"
    ),
    "char-lm": Job(
        "tiny_shakespeare",
        28,
        "--batch 32 --window 48 --layers 2 --width 256 --embedding 64",
        "ROMEO: --length {thousands}",
        "input.txt",
    ),
    "autoencoder": Job("ptb", 20, "--batch 64 --model sum --width 256", "{inputs}/lines.txt --out {out}.npy"),
    "transformer": Job(
        "cmudict",
        40,
        "--batch-tokens 1024 --width 128 --heads 4 --feed-forward 512 --encoder-layers 3 --decoder-layers 2",
        "{inputs}/lines.txt --out {out}.txt",
    ),
    "lyrics": Job("hymns", 160, "--batch 8 --model local --channels 32 --width 128", "{inputs} --out {out}"),
    "llm": Job(
        "gsm8k",
        4,
        "--batch 2 --model distilbert/distilgpt2 --lora 16 --columns question answer",
        "Question: --length {tens}",
    ),
    "forecast": Job("modis_ndvi", 40, "--batch 8 --channels 16 16 --steps-in 8 --crop-size 20", "--out {out}"),
    "video": Job("arid_actions", 60, "--batch 16 --features motion --channels 16 32 64", "{inputs} --out {out}.csv"),
    "group-activity": Job(
        "collective_activity",
        100,
        "--batch 32 --width 24 --frames 10",
        "{inputs} --out {out}",
        newer="--model recurrent",
    ),
}
RATE = "train, examples/s"
COLUMNS = {
    "train": (RATE, "start-up, s", "train, MB"),
    "eval": ("eval, s", "eval, MB"),
    "predict": ("predict, s", "predict, MB"),
}


class Failed(Exception):
    pass


class Checkout:
    """Runs one checkout's commands on one job, with a run folder and caches of their own."""

    def __init__(self, root, folder, clock):
        self.folder, self.clock, self.figures = Path(tempfile.mkdtemp(dir=folder)), clock, {}
        hub = os.environ.get("HF_HOME") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"
        )
        homes = {name: str(self.folder / name) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
        self.environment = os.environ | homes | {"PYTHONPATH": str(root.resolve() / "src"), "HF_HOME": str(hub)}

    def python(self, *arguments):
        """Return the seconds, the peak resident megabytes and the output of a process."""
        log, started = self.folder / "log", time.perf_counter()
        with log.open("w") as output:
            command = [sys.executable, "-P", *map(str, arguments)]
            process = subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
        seconds = {"wall": time.perf_counter() - started, "cpu": usage.ru_utime + usage.ru_stime}
        process.returncode = status
        if status:
            raise Failed(f"{shlex.join(command)} failed:\n{log.read_text()[-2000:]}")
        return seconds[self.clock], usage.ru_maxrss / 1024, log.read_text()

    def train(self, recipe, job, made, size):
        flags = [*job.model.split(), *(["--data", made / "data" / job.inside] if made else [])]
        if job.newer and f"{job.newer.split()[0]} " in self.python("-m", "samplewise", "train", recipe, "--help")[2]:
            flags += job.newer.split()
        marks, origin = self.folder / "marks", time.time() if self.clock == "wall" else 0
        command = ["train", recipe, "--run", "run", "--until", f"{job.steps} steps", *flags]
        _, megabytes, _ = self.python(HERE / "recipes_timed.py", marks, job.steps // 4, *command)
        first, *_, last = map(json.loads, marks.read_text().splitlines())
        rate = (last["examples"] - first["examples"]) / (last[self.clock] - first[self.clock])
        self.parameters = last["parameters"]
        return rate, first[self.clock] - origin - first["examples"] / rate, megabytes

    def eval(self, recipe, job, made, size):
        return self.python("-m", "samplewise", "eval", "run")[:2]

    def predict(self, recipe, job, made, size):
        counts = {"tens": 10 * size, "hundreds": 100 * size, "thousands": 1000 * size}
        flags = (word.format(inputs=made and made / "inputs", out="out", **counts) for word in job.predict.split())
        return self.python("-m", "samplewise", "predict", "run", *flags)[:2]


def made_set(name, size, examples, sets):
    folder = sets / f"{name}-{size}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        # A child's peak memory starts from this process's, which therefore holds no data.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(recipes_data.make, name, examples, folder, size).result()
        (folder / "complete").touch()
    return folder


def measure(recipe, size, options, scratch):
    """Return the checkouts with their figures, ours last. They take turns, command by command."""
    job, roots = JOBS[recipe], [*filter(None, [options.against]), HERE.parent]
    made = job.example_set and made_set(job.example_set, size, options.data.resolve(), options.keep.resolve())
    checkouts = [Checkout(root, scratch, options.clock) for root in roots]
    for command in options.commands:
        for checkout in checkouts:
            figures = getattr(checkout, command)(recipe, job, made, size)
            checkout.figures |= dict(zip(COLUMNS[command], figures, strict=True))
    return checkouts


def gain(column, theirs, ours):
    return (theirs.figures[column] / ours.figures[column]) ** (-1 if column == RATE else 1)


def cell(column, checkouts):
    figures = [each.figures[column] for each in checkouts]
    shown = " → ".join(f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}" for figure in figures)
    return f"{shown} ({gain(column, *checkouts):.2f})" if len(checkouts) > 1 and "MB" not in column else shown


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def parse(temporary):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds the example sets")
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help="by default, all")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1], help="multiples of the example data")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout to run and compare with")
    parser.add_argument("--skip", nargs="+", choices=("eval", "predict"), default=[])
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="cpu is steadier on a busy machine")
    parser.add_argument(
        "--keep", type=Path, default=temporary, metavar="DIR", help="keep the enlarged sets here, for the next time"
    )
    options = parser.parse_args()
    if unknown := set(options.recipes) - set(JOBS):
        parser.error(f"there is no job for {min(unknown)}; choose from {', '.join(JOBS)}")
    options.commands = [command for command in COLUMNS if command not in options.skip]
    return options


def main(options):
    status = 0
    columns = [column for command in options.commands for column in COLUMNS[command]]
    show("Recipe", "Size", *columns)
    show(*["---"] * (2 + len(columns)))
    for size in options.sizes:
        rows = []
        for recipe in options.recipes or JOBS:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    checkouts = measure(recipe, size, options, scratch)
                except Failed as failure:
                    print(failure, file=sys.stderr)
                    show(recipe, size, "failed")
                    status = 1
                    continue
            rows.append(checkouts)
            counts = dict.fromkeys(f"{each.parameters:,}" for each in checkouts)
            name = recipe if len(counts) == 1 else f"{recipe} (OTHER MODEL: {' → '.join(counts)} parameters)"
            show(name, size, *(cell(column, checkouts) for column in columns))
        if options.against and rows:
            means = (geometric_mean(gain(column, *row) for row in rows) for column in columns)
            show(f"geometric mean of {len(rows)}", size, *(f"{mean:.2f}" for mean in means))
    return status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(parse(Path(temporary))))
