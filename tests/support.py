"""Running the product as users do: commands, and functions on several workers."""

import contextlib
import io
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from samplewise.cli.main import main

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


@dataclass
class Finished:
    status: int
    out: str
    err: str


def cli(*arguments, status=0):
    """Run a command in this process, or in a new one if it starts workers, and check its exit status."""
    words = [str(argument) for argument in arguments]
    if "--workers" in words:
        command = [sys.executable, "-m", "samplewise", *words]
        done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=240, check=False)
        finished = Finished(done.returncode, done.stdout, done.stderr)
    else:
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main(words)
            except SystemExit as stop:
                code = stop.code
        finished = Finished(code, out.getvalue(), err.getvalue())
    assert finished.status == status, finished.err
    return finished


def on_workers(count, function, *arguments):
    """Call a module-level function on `count` workers that `sw.setup` joins, and return their results by rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    group = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    group["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if "gpu" in function.__module__ else ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.support", folder],
                env=ENVIRONMENT | group | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank in range(count)
        ]
        try:
            assert [process.wait(timeout=240) for process in processes] == [0] * count
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def weights_of(run):
    return load_file(Path(run, "model.safetensors"))


def logged(run):
    """Return the lines of `metrics.jsonl` without their timings."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "timing"} for line in lines]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same(actual, expected):
    """Equal up to float64 rounding."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def shared(*parts):
    """Return a path among the real data, or skip the test."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs {Path('../shared', *parts)}")
    return path


if __name__ == "__main__":
    called, its_arguments = pickle.loads(Path(sys.argv[1], "call").read_bytes())
    Path(sys.argv[1], os.environ["RANK"]).write_bytes(pickle.dumps(called(*its_arguments)))
