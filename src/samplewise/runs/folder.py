"""A run folder, which one process holds at a time."""

import json
import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import filelock

from samplewise.errors import RunError, UserError
from samplewise.runs import files
from samplewise.runs.checkpoint_files import Checkpoint
from samplewise.runs.checkpoint_index import MODEL, SUMMARY
from samplewise.runs.logs import Logs
from samplewise.runs.reading import checkpoints_in, read_summary
from samplewise.runs.remote import download
from samplewise.runs.remote.store import Store
from samplewise.runs.remote.upload import Uploader
from samplewise.runs.weights import pack, write_file, write_one_by_one

_SIGNS_OF_A_RUN = ("metrics.jsonl", SUMMARY)
_CHANGED_IN_PLACE = ("metrics.jsonl", "tensorboard", "pictures", files.LOCK)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], keep: int = 3) -> None:
        self.path = download.local_folder(path).absolute()
        """The folder on this machine. For a run at a URL, that is its local copy."""
        self.url = download.url_of(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{path} is a file, and a run needs a folder; choose another path")
        self.checkpoints = checkpoints_in(self.path / "checkpoints", keep)
        self.logs: Logs | None = None
        """Open while this object holds the folder."""
        self.documents: dict[str, str] = {}
        """Text files by name, written when the folder is next held, so that a refused run changes nothing."""
        self._known: list[str] = []
        self._log_lengths: Mapping[str, int] = {}
        self._held: filelock.BaseFileLock | None = None
        self._unlock: weakref.finalize[..., RunFolder] | None = None
        self._uploader: Uploader | None = None

    def read(self, name: str | None = None) -> Checkpoint | None:
        """Return the checkpoint to go on from: the newest, or the one named. Nothing in the run changes.

        The checkpoints after a named one are renamed `diverged-...` when the folder is next held.
        """
        store = None if self.url is None else Store(self.url)
        if store is not None:
            self._refresh(store)
        if not self.path.exists():
            return None
        foreign = [each for each in _SIGNS_OF_A_RUN if (self.path / each).exists()]
        if foreign and not (self.path / files.LOCK).exists() and not self.checkpoints.names():
            raise _foreign(self.path / foreign[0])
        self._check_links()
        if os.access(self.path, os.W_OK):
            self._lock()
        try:
            checkpoint = self.checkpoints.newest(up_to=name)
            self._known = self.checkpoints.names()
        finally:
            self._give_up()
        has_ended = checkpoint and checkpoint.name == self._known[-1] and self.summary().get("status") != "running"
        if store is not None and has_ended and store.unsent.exists():
            self._start_uploading(store)  # a trainer with nothing left to do never holds its folder
        if checkpoint is None and self.has_model():
            raise UserError(
                f"{self} holds a model but no checkpoint to go on from, and starting over would "
                "replace it; restore its checkpoints, or train in another folder"
            )
        return checkpoint

    def __str__(self) -> str:
        return str(self.url or self.path)

    def healthy_checkpoint(self) -> str | None:
        """Name the checkpoint to go back to, if the run has diverged and has one."""
        summary = self.summary()
        name = summary.get("healthy_checkpoint") if summary.get("status") == "diverged" else None
        return str(name) if name in self.checkpoints.names() else None

    def rewind_logs(self, lengths: Mapping[str, int]) -> None:
        """Say how long the logs were at the checkpoint. They are cut when the folder is next held."""
        self._log_lengths = lengths

    def hold(self) -> Logs:
        """Take the folder for writing."""
        if self.logs is None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"cannot make the run folder {self.path} ({error.strerror}); choose another") from error
            self._lock()
            if self.checkpoints.names() != self._known:
                self.release()
                raise UserError(f"another trainer has saved in {self.path} since this one opened it; open it again")
            store = None if self.url is None else Store(self.url)
            if store is not None:
                store.mark_unsent()
            self.checkpoints.tidy()
            for name, text in self.documents.items():
                files.replace_text(self.path / name, text)
            self.logs = Logs(self.path, self._log_lengths)
            if store is not None:
                self._start_uploading(store)
        elif self._held is not None and files.was_taken_over(self._held):
            raise RunError(f"another process took over {self.path} while this one stood still; let that one go on")
        return self.logs

    def release(self) -> None:
        """Wait until all is on the disk, and in the store if there is one. Then give up the folder."""
        with ExitStack() as afterwards:
            afterwards.callback(self._give_up)
            uploader, self._uploader = self._uploader, None
            if uploader is not None:
                afterwards.callback(uploader.finish)
            self.checkpoints.wait()

    def write_text(self, name: str, text: str) -> None:
        """Keep a small file with the run. It appears whole, and goes to a remote store at once."""
        files.replace_text(self.path / name, text)
        if self._uploader is not None:
            self._uploader.wake()

    def write_model(self, weights: Mapping[str, Any]) -> None:
        files.replace(self.path / MODEL, lambda partial: write_file(partial, *pack(weights)))

    def write_model_from_shards(self, checkpoint: str) -> None:
        stored = self.checkpoints.reopen(checkpoint).weights
        files.replace(self.path / MODEL, lambda partial: write_one_by_one(partial, stored))

    def has_model(self) -> bool:
        return (self.path / MODEL).exists()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write_text(SUMMARY, json.dumps(summary, indent=2) + "\n")

    def summary(self) -> dict[str, Any]:
        return read_summary(self.path)

    def _check_links(self) -> None:
        """Training cuts, appends to and deletes these files, so a link among them would do that to another's."""
        for name in _CHANGED_IN_PLACE:
            for path in (self.path / name, *self.path.glob(f"{name}/*")):
                if path.is_symlink():
                    raise UserError(f"{path} is a link, and training would change what it leads to; remove the link")

    def _refresh(self, store: Store) -> None:
        listing = download.refresh(store)
        foreign = [name for name in (*_SIGNS_OF_A_RUN, MODEL, "config.toml") if name in listing]
        if foreign and not (self.path / files.LOCK).exists():
            raise _foreign(f"{store.url}/{foreign[0]}")
        if MODEL in listing and not self.has_model():
            download.fetch(store.url, [self.path / MODEL])

    def _start_uploading(self, store: Store) -> None:
        if self._uploader is None:
            self._uploader = Uploader(store, self.checkpoints)
            self.checkpoints.after_write = self._uploader.wake

    def _lock(self) -> None:
        self._held = files.acquire_lock(self.path)
        self._unlock = weakref.finalize(self, self._held.release)

    def _give_up(self) -> None:
        if self.logs is not None:
            self._known, self._log_lengths = self.checkpoints.names(), self.logs.lengths()
        self.logs = self._held = None
        if self._unlock is not None:
            self._unlock()


def _foreign(file: object) -> UserError:
    return UserError(f"{file} belongs to no run here, and would be replaced; choose another folder")
