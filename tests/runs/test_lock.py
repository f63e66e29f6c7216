"""Run folders on a file system without `flock`, as Lustre is unless it is mounted with it."""

import errno
import fcntl
import socket
import time

import pytest

import samplewise as sw
from samplewise.runs import files
from samplewise.runs.folder import RunFolder
from tests.runs import jobs
from tests.runs.jobs import Job


def without_flock(setattr):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    setattr(fcntl, "flock", flock)
    setattr(files, "_LEASE_SECONDS", 1.0)


def on_another_node(folder, callbacks):
    without_flock(setattr)
    socket.gethostname = lambda: "another-node"
    jobs.phases(folder, callbacks)


def test_a_live_run_on_another_node_is_respected_and_a_killed_one_goes_on(tmp_path, monkeypatch, capsys):
    without_flock(monkeypatch.setattr)
    job = Job(on_another_node, tmp_path, hold_at=5)
    try:
        job.wait_for(lambda: job.step.value == 5 and (tmp_path / "checkpoints/step-000000004").exists())
        with pytest.raises(sw.UserError, match="in use by another running process"):
            jobs.phases(tmp_path, [])
    finally:
        job.kill()
    assert "another-node" in (tmp_path / ".lease").read_text()
    jobs.phases(tmp_path, [])
    assert "going on from step 4" in capsys.readouterr().err


def test_a_run_whose_lease_was_taken_stops_writing(tmp_path, monkeypatch):
    without_flock(monkeypatch.setattr)
    folder = RunFolder(tmp_path)
    folder.hold()
    (tmp_path / ".lease").unlink()
    (tmp_path / ".lease").write_text("another's")
    deadline = time.monotonic() + 30
    with pytest.raises(sw.RunError, match="another process took over"):
        while time.monotonic() < deadline:
            folder.hold()
            time.sleep(0.05)
    folder.release()
