"""Data beyond memory: start-up, resume, rows a second against `datasets`, and a kill with other workers after it.

Name parts to run only those: `python -m benchmarks.beyond_memory start resume rows kill`.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import samplewise as sw
from tests.memory import megabytes

quietly = partial(contextlib.redirect_stderr, io.StringIO())
FILES, BATCH, LENGTH = 16, 32, 1024


def sparse_tokens(folder, tokens):
    """Write ten files of zeros, which take no room on the disk."""
    folder = folder / f"tokens-{tokens}"
    folder.mkdir(exist_ok=True)
    for number in range(10):
        with (folder / f"{number}.bin").open("wb") as file:
            file.truncate(tokens // 10 * 2)
    return folder


def text_shards(folder, rows):
    """Write rows of about 1 kB of words as Parquet, in row groups of 1,000, and as JSONL."""
    import pyarrow as pa
    from pyarrow import parquet

    random = np.random.RandomState(0)
    words = " ".join(random.bytes(3).hex() for _ in range(500_000))
    for number, ids in enumerate(np.array_split(np.arange(rows), FILES)):
        if not (folder / f"{number:02}.parquet").exists():
            starts = random.randint(len(words) - 1000, size=len(ids)).tolist()
            part = [{"id": id, "text": words[at : at + 1000]} for id, at in zip(ids.tolist(), starts, strict=True)]
            parquet.write_table(pa.Table.from_pylist(part), folder / f"{number:02}.parquet", row_group_size=1000)
            (folder / f"{number:02}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in part))


def trainer_of(on_batch=lambda batch, clock: None, **options):
    """The model is as small as can be, so that the figures are those of the data."""
    model = nn.Linear(1, 1)

    def objective(model, batch, clock):
        on_batch(batch, clock)
        return model(batch[0].reshape(len(batch[0]), -1)[:, :1].float())[:, 0] ** 2

    return sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), lr=0), **options)


def peak_and_private():
    return megabytes("VmHWM"), megabytes("RssAnon")


def first_steps(files):
    """In a new interpreter: print when the first step began, the memory then, and the peak after 500 steps."""
    if not files:
        torch.optim.SGD(nn.Linear(1, 1).parameters())
        print(time.time(), *peak_and_private(), "nan")
        return
    began = []
    with tempfile.TemporaryDirectory() as run, quietly():
        trainer = trainer_of(
            lambda batch, clock: began or began.extend([time.time(), *peak_and_private()]), run_dir=run
        )
        trainer.fit(sw.Batches(sw.Tokens(files, LENGTH), BATCH), until="500 steps")
    print(*began, megabytes("VmHWM"))


def start(folder, options):
    from benchmarks.timing import interleaved, show_ratio, table

    def launch(files):
        command = [sys.executable, "-c", f"from benchmarks.beyond_memory import *; first_steps({str(files)!r})"]
        launched = time.time()
        began, *memory = map(float, subprocess.check_output(command, text=True).split())
        return began - launched, *memory

    places = {f"{tokens:,} tokens": sparse_tokens(folder, tokens) for tokens in (10**9, 10**10)}
    cases = {"none: the imports and an optimizer": "", **places}
    medians = np.median([list(map(launch, cases.values())) for _ in range(options.rounds)], axis=0)
    lines = [
        [name, f"{seconds:.1f}", *(f"{each:.0f}".replace("nan", "") for each in memory)]
        for name, (seconds, *memory) in zip(cases, medians, strict=True)
    ]
    header = ["Data", "seconds to the first step", "peak MB then", "private MB then", "peak MB after 500 steps"]
    table("From starting Python", header, lines)

    def steps(files):
        trainer, batches = trainer_of(), sw.Batches(sw.Tokens(files, LENGTH), BATCH)
        return lambda: trainer.fit(batches, until=f"{trainer.clock.steps + 100} steps") and None

    small, large = interleaved({name: steps(files) for name, files in places.items()}, 3 * options.rounds).values()
    print(f"\nTime per step: {10 * statistics.median(small):.2f} ms; on ten times the data, {show_ratio(large, small)}")


class Skipping(sw.Batches):
    """Begins a run at a fraction of the epoch, so that a checkpoint there takes one step to make."""

    fraction = 0.0

    def for_training(self, start, reader, clock):
        return super().for_training(
            start._replace(offset=int(self.fraction * self.examples), cut=(BATCH,)), reader, clock
        )


def with_id(row):
    return (torch.tensor(row["id"]),)


def resume(folder, options):
    from benchmarks.timing import interleaved, show_ratio, table

    text_shards(folder, options.rows)
    sources = {
        "ten billion tokens": partial(sw.Tokens, sparse_tokens(folder, 10**10), LENGTH),
        "Parquet": partial(sw.Shards, folder / "*.parquet", with_id, shuffle_bytes=16 << 20),
        "JSONL": partial(sw.Shards, folder / "*.jsonl", with_id, shuffle_bytes=16 << 20),
    }

    def going_on(source, fraction):
        run, batches = tempfile.mkdtemp(dir=folder), Skipping(source(), BATCH)
        batches.fraction = fraction
        with quietly():
            trainer_of(run_dir=run).fit(batches, until="1 step")

        def go_on():
            trainer = trainer_of(run_dir=run)
            trainer.fit(sw.Batches(source(), BATCH), until=f"{trainer.clock.steps + 1} steps")
            assert fraction < trainer.clock.epochs < fraction + 0.05

        return go_on

    rows = []
    for name, source in sources.items():
        early, late = interleaved({at: going_on(source, at) for at in (0.01, 0.95)}, 4 * options.rounds).values()
        rows.append([name, f"{1000 * statistics.median(early):.0f}", show_ratio(late, early)])
    table("Opening the data and the run, one step and a save", ["Data", "ms at 1%", "at 95%, over that"], rows)


def rows(folder, options):
    os.environ["HF_HUB_OFFLINE"], os.environ["HF_HOME"] = "1", str(folder / "hub")
    import datasets

    from benchmarks.timing import interleaved, show_ratio, table

    text_shards(folder, options.rows)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    lines, orders = [], {}

    def ours(name, pattern, **settings):
        batches = sw.Batches(sw.Shards(pattern, **settings), BATCH, collate=list)
        orders[name] = [row["id"] for batch in batches for row in batch]

    def theirs(name, pattern, builder, in_batches):
        stream = datasets.load_dataset(builder, data_files=str(pattern), split="train", streaming=True)
        # Its default fills the buffer from ten files at once, which mixes better and is much slower.
        stream = stream.shuffle(seed=0, buffer_size=10_000, max_buffer_input_shards=1)
        batches = (batch["id"] for batch in stream.iter(BATCH)) if in_batches else ([row["id"]] for row in stream)
        orders[name] = [id for batch in batches for id in batch]

    for kind, builder in (("Parquet", "parquet"), ("JSONL", "json")):
        pattern = folder / f"*.{kind.lower()}"
        readers = {
            "`sw.Shards`": partial(ours, pattern=pattern),
            "`sw.Shards`, `shuffle_bytes` of 16 MB": partial(ours, pattern=pattern, shuffle_bytes=16 << 20),
            "`datasets`, by rows": partial(theirs, pattern=pattern, builder=builder, in_batches=False),
            "`datasets`, by batches": partial(theirs, pattern=pattern, builder=builder, in_batches=True),
        }
        seconds = interleaved({name: partial(read, name) for name, read in readers.items()}, options.rounds)
        best = min((seconds[name] for name in readers if "datasets" in name), key=statistics.median)
        for name, times in seconds.items():
            assert sorted(orders[name]) == list(range(options.rows))
            speed = f"{options.rows / statistics.median(times):,.0f}"
            lines.append([kind, name, speed, show_ratio(best, times), *mixing(orders[name])])
    lines.append(["", "a perfect shuffle", "", "", *mixing(np.random.RandomState(0).permutation(options.rows))])
    os.sched_setaffinity(0, cores)
    header = ["Format", "Reader", "rows a second", "over the faster `datasets`", "files in a batch", "runs in 1,000"]
    table("One shuffled epoch on one core", header, lines)


def mixing(order):
    """Return how many files a batch draws on, and how many runs of 1,000 stored rows each 1,000 rows draw on."""

    def distinct(groups, size):
        return np.mean([len(set(each)) for each in groups[: len(groups) // size * size].reshape(-1, size).tolist()])

    order = np.asarray(order)
    return f"{distinct(order * FILES // len(order), BATCH):.1f}", f"{distinct(order // 1000, 1000):.0f}"


def mixture_worker(folder, name, team, killed_at):
    os.environ.update(team)
    torch.set_num_threads(1)
    sw.setup(0)
    sources = [
        sw.Shards(folder / "0[0-3].parquet", with_id, shuffle_bytes=4 << 20),
        sw.Shards(folder / "0[4-7].jsonl", with_id, shuffle_bytes=4 << 20),
        (-1 - torch.arange(100),),
    ]

    def note(batch, clock):
        if clock.steps == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with (folder / f"{name}-{team['WORLD_SIZE']}-{team['RANK']}.seen").open("a") as log:
            log.write(f"{json.dumps([clock.steps, batch[0].tolist()])}\n")

    with quietly():
        batches = sw.Batches(sw.mix(sources, weights=[5, 2, 1]), 48, micro_size=8)
        trainer_of(note, run_dir=folder / name).fit(batches, until="200 steps", checkpoint_every="25 steps")


def kill(folder, options):
    from benchmarks.timing import FORKS

    def seen_on(workers, name, killed_at=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            team = {"WORLD_SIZE": str(workers), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        teams = [team | {"RANK": str(rank)} for rank in range(workers)]
        processes = [FORKS.Process(target=mixture_worker, args=(folder, name, each, killed_at)) for each in teams]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        steps = {}
        for log in folder.glob(f"{name}-{workers}-*.seen"):
            for step, ids in map(json.loads, log.read_text().splitlines()):
                steps[step] = sorted(steps.get(step, []) + ids)
        return steps

    text_shards(folder, options.rows)
    whole, before, after = seen_on(1, "whole"), seen_on(2, "killed", killed_at=87), seen_on(3, "killed")
    assert 0 < min(after) <= max(before) + 1 and all(whole[step] == ids for step, ids in before.items())
    same = sum(whole[step] == ids for step, ids in (before | after).items())
    print(
        f"\nA mixture killed on 2 workers after step {max(before) + 1} went on from step {min(after)} on 3: "
        f"{same} of {len(whole)} batches have exactly the rows of an uninterrupted run on 1"
    )


def main():
    parts = {part.__name__: part for part in (start, resume, rows, kill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rows", type=int, default=64_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    folder = Path(tempfile.mkdtemp())
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    try:
        for name in options.parts:
            parts[name](folder, options)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
