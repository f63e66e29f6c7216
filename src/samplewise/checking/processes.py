"""Giving each trial a process of its own, so that none inherits another's state.

The subject is copied to a new interpreter that sees no GPU, since a process that has used one cannot fork.
That interpreter forks the trials.
"""

import functools
import importlib
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from samplewise.checking.diagnosis import Diagnosis
from samplewise.checking.feeds import CannotSlice
from samplewise.checking.trial import Done, Outcome, Subject, Trial
from samplewise.checking.verdict import Verdict
from samplewise.errors import RunError, UserError
from samplewise.parallel.process import exit_with_parent

_LAUNCHERS_OWN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def examine(subject: Subject, steps: int) -> Verdict:
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS_OWN} | {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with tempfile.TemporaryDirectory(prefix="samplewise-check-") as name:
        scratch = Path(name)
        try:
            torch.save(subject, scratch / "subject", pickle_module=cloudpickle, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise UserError(
                f"the model, objective and data cannot be copied to another process ({error}); "
                "open files on first use, and pass a list in place of a generator"
            ) from error
        command = [sys.executable, "-m", "samplewise.checking", name, str(steps)]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        verdict: Verdict = _collect(scratch / "verdict", f"with status {ended.returncode}:\n{ended.stderr[-2000:]}")
        return verdict


def serve(scratch: Path, steps: int) -> None:
    exit_with_parent()
    _deliver(scratch / "verdict", lambda: _diagnose(scratch, steps))


def _diagnose(scratch: Path, steps: int) -> Verdict:
    _subject(scratch)
    importlib.import_module("torch._dynamo")  # every optimizer does, which would cost each trial a second
    return Diagnosis(_run, Trial(steps, scratch)).verdict()


@functools.cache
def _subject(scratch: Path) -> Subject:
    """Read back what `examine` has just written."""
    subject: Subject = torch.load(scratch / "subject", map_location="cpu", weights_only=False)
    return subject


def _run(trial: Trial) -> Outcome:
    forks = not trial.in_new_interpreter and sys.platform == "linux"
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    folder = Path(tempfile.mkdtemp(dir=trial.scratch))
    running = {}
    for rank in range(trial.workers):
        process = context.Process(target=_work, args=(trial, rank, folder))
        process.start()
        running[process.sentinel] = rank, process
    try:
        outcomes = {}
        while running:
            rank, process = running.pop(wait(list(running))[0])
            process.join()
            outcomes[rank] = _collect(folder / str(rank), f"with status {process.exitcode}; it may lack memory")
        outcome: Outcome = outcomes[0]
        return outcome
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
        for used in (folder, trial.scratch / "run"):
            shutil.rmtree(used, ignore_errors=True)


def _work(trial: Trial, rank: int, folder: Path) -> None:
    def attempt() -> Outcome:
        if trial.workers > 1:
            dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=trial.workers)
        try:
            _subject(trial.scratch)(trial)
        except Done as done:
            return done.outcome
        raise UserError("train(run) returned without training; build its trainer with run.trainer, and fit it")

    exit_with_parent()
    _deliver(folder / str(rank), attempt)


def _deliver(path: Path, compute: Callable[[], Any]) -> None:
    try:
        result = compute()
    except (UserError, RunError, CannotSlice) as error:
        result = error
    except Exception as error:
        names_file = isinstance(error, OSError) and error.filename is not None
        result = error if names_file else UserError(f"the training failed:\n{_users_part_of(error)}")
    path.write_bytes(pickle.dumps(result))


def _users_part_of(error: Exception) -> str:
    libraries = tuple(str(Path(str(each.__file__)).parent) for each in (torch, sys.modules["samplewise"]))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames[-1:]
    return "".join([*traceback.format_list(own), *traceback.format_exception_only(error)]).rstrip()


def _collect(path: Path, how_it_ended: str) -> Any:
    if not path.exists():
        raise RunError(f"a process of the check ended {how_it_ended}")
    result = pickle.loads(path.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result
