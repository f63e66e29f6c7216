"""Workers that start at once, since they fork from a server that has imported torch."""

import multiprocessing
import os
import pickle
import socket
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests.processes import FORKS


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_workers(count, function, *arguments):
    """Call a module-level function on `count` workers, and return their results by rank."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        processes = [
            FORKS.Process(target=_work, args=(function, arguments, rank, environment, folder)) for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: process for process in processes}
            while running:
                ended = wait(running, timeout=600)
                assert ended, "the workers hang"
                for process in map(running.pop, ended):
                    process.join()
                    assert process.exitcode == 0, f"a worker ended with status {process.exitcode}"
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _work(function, arguments, rank, environment, folder):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    if "gpu" not in function.__module__:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
