"""Keeping files whole: against a kill or a power cut by atomic writes, and against a second process by a lock."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
from safetensors import SafetensorError

from samplewise.errors import RunError, UserError

LOCK, _LEASE = ".lock", ".lease"


_WAIT_SECONDS = 1.0


_LEASE_SECONDS = 30.0


_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message that names the file and the cure."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        cure = "the disk is full; free some space" if full else "make the folder writable"
        raise RunError(
            f"cannot write {path} ({error}): {cure}, then run the same command again. Earlier checkpoints are intact"
        ) from error


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file under another name, and then put it in place."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # a link of that name would lead the write elsewhere
            write(partial)
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        flush(path.parent)


def replace_text(path: Path, text: str) -> None:
    """Write `text`, unless the file already holds it."""
    content = text.encode()
    if not path.is_file() or path.read_bytes() != content:
        replace(path, lambda partial: partial.write_bytes(content))


class InUse(UserError):
    pass


def acquire_lock(folder: Path) -> filelock.BaseFileLock:
    """Take the folder. The trainers of one process share its lock, so that a notebook can build a second one."""
    try:
        return _flock(folder) or _lease(folder)
    except filelock.Timeout as error:
        raise InUse(
            f"{folder} is in use by another running process; wait for it, stop it, or choose another folder"
        ) from error
    except OSError as error:
        raise UserError(f"cannot lock {folder} ({error.strerror}); choose a writable folder") from error


def was_taken_over(lock: filelock.BaseFileLock) -> bool:
    """Say whether this process stood still for so long that another took its lease."""
    loss = lock.compromise if isinstance(lock, filelock.SoftFileLease) else None
    return loss is not None and loss.reason != "refresh-failed"


def _flock(folder: Path) -> filelock.BaseFileLock | None:
    # filelock's own fallback is a marker that no other machine may remove, even after a kill.
    lock = filelock.FileLock(folder / LOCK, thread_local=False, is_singleton=True, fallback_to_soft=False)
    try:
        lock.acquire(timeout=_WAIT_SECONDS)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return lock


def _lease(folder: Path) -> filelock.BaseFileLock:
    """On a file system without `flock`, the holder keeps touching a file. One that stops has been killed."""
    (folder / LOCK).touch()
    lease = filelock.SoftFileLease(
        folder / _LEASE, lease_duration=_LEASE_SECONDS, thread_local=False, is_singleton=True
    )
    lease.acquire(timeout=1.5 * _LEASE_SECONDS)
    return lease
