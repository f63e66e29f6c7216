"""Failures, timeouts and devices, as a cluster brings them."""

import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import samplewise as sw
from samplewise.errors import WorkerLost
from samplewise.parallel import joining, process
from tests.parallel import losing_a_node
from tests.parallel.forks import free_port, on_workers
from tests.support import ENVIRONMENT, assert_same, cli, weights_of


def test_one_workers_mistake_ends_the_job_with_its_message(tmp_path):
    said = cli(
        "train",
        Path(__file__).with_name("failing_recipe.py"),
        "--run",
        tmp_path,
        "--workers",
        2,
        status=2,
        launcher=True,
    ).err
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 25  # the launcher itself kills after 30 seconds
    assert said.splitlines()[-2:] == [
        "samplewise: worker 0 stops, because worker 1 failed",
        "samplewise: error: row 7 is bad",
    ]


def test_an_exit_does_not_wait_for_a_group_that_cannot_be_destroyed(monkeypatch):
    calls = []
    monkeypatch.setattr(joining, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("in") or time.sleep(30) or calls.clear())
    monkeypatch.delattr(sys, "last_value", raising=False)
    joining._Departure(None, 0).leave()
    assert calls == ["in"]


def wait_in_a_second_group(joins_itself):
    if joins_itself:
        dist.init_process_group("gloo", timeout=timedelta(seconds=6))
    else:
        os.environ["SAMPLEWISE_TIMEOUT"] = "6 s"
    dist.get_backend = lambda *_: "mpi"  # any backend but gloo gets a second group
    sw.setup(device="cpu")
    with pytest.raises(sw.UserError, match="comes too late"):
        sw.setup(device="cpu", timeout="1 h")
    if dist.get_rank():
        return time.sleep(9)
    with pytest.raises(WorkerLost) as lost:
        process.current_workers().gather(None)
    return str(lost.value)


@pytest.mark.parametrize("joins_itself", [False, True])
def test_the_second_group_follows_the_users_timeout(joins_itself):
    assert "has not answered for 0:00:06" in on_workers(2, wait_in_a_second_group, joins_itself)[0]


@pytest.mark.parametrize("timeout", ["9 steps", "0 s", "soon", "9000 h"])
def test_a_timeout_is_a_time(timeout):
    with pytest.raises(sw.UserError, match="timeout="):
        sw.setup(device="cpu", timeout=timeout)


def join_on_two_gpus(first, later):
    """Return the backend that was asked for, and what a trainer on the `later` device says."""
    backends, start = [], dist.init_process_group
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    vars(torch.cuda).update(device_count=lambda: 2, current_device=int, set_device=id, init=int)
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=device.index)

    def join(backend, device_id, **options):
        assert device_id == (torch.device("cuda", options["rank"]) if backend == "nccl" else None)
        backends.append(backend)
        start("gloo", **options)

    dist.init_process_group = join
    dist.get_backend = lambda *_: backends[-1]
    joining.warn = backends.append
    sw.setup(device=first)
    try:
        process.settle(None, later)
    except sw.UserError as error:
        backends.append(str(error))
    return backends


def test_workers_on_one_of_two_gpus_do_not_use_nccl():
    (warning, backend), second = on_workers(2, join_on_two_gpus, "cuda:0", "cuda:0")
    assert "another GPU is idle" in warning and [backend] == second == ["gloo"]
    for backend, error in on_workers(2, join_on_two_gpus, "cuda", "cuda:0"):
        assert backend == "nccl" and "several workers are on one GPU" in error


def test_a_torchrun_job_that_loses_a_node_goes_on_with_fewer(tmp_path):
    port = free_port()

    def node(name):
        timing = f"is_host={int(name == 'first')},last_call_timeout=20,keep_alive_interval=1"
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=2", "--rdzv-id=0"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={timing}"]
        command += ["--local-addr=127.0.0.1", "-m", losing_a_node.__name__, tmp_path / "lost"]
        environment = ENVIRONMENT | {"NODE": name, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    with node("first") as first, node("second") as second:
        try:
            said = first.communicate(timeout=200)[1]
        finally:
            first.kill()
            second.kill()
    assert first.returncode == 0, said
    assert "on cpu, 2 workers" in said and "on cpu, going on from" in said
    losing_a_node.train(tmp_path / "alone")
    assert_same(weights_of(tmp_path / "lost"), weights_of(tmp_path / "alone"))


def scheduling_policies():
    sw.setup(device="cpu")
    sockets = [each for each in Path("/proc/self/task").iterdir() if "gloo_tcp" in (each / "comm").read_text()]
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(each.name)) for each in sockets}


def can_change_policy():
    probe = "import os; os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))"
    return subprocess.run([sys.executable, "-S", "-c", probe], capture_output=True).returncode == 0


def test_gloos_threads_do_not_preempt_training_whose_own_policy_stays():
    if not can_change_policy():
        pytest.skip("this system has no SCHED_BATCH")
    assert on_workers(2, scheduling_policies) == [(os.sched_getscheduler(0), {os.SCHED_BATCH})] * 2
