"""Processes that start at once, because they fork from a server that has imported torch."""

import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

FORKS = multiprocessing.get_context("forkserver")
PRELOADED = ["torch._dynamo", "samplewise.engine.trainer", "torch.distributed.fsdp", "tensorboardX", "pytest"]
FORKS.set_forkserver_preload(PRELOADED)


@dataclass
class Finished:
    status: int
    out: str
    err: str


def in_a_process(function, *arguments):
    """Call a module-level function in a process of its own. What it returns is the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = FORKS.Process(target=_call, args=(function, arguments, out, err))
        process.start()
        process.join(240)
        process.kill()
        process.join()
        return Finished(process.exitcode, out.read_text(), err.read_text())


def _call(function, arguments, out, err):
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.exit(function(*arguments))
