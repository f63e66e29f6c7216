"""The files of one run in a store, and what its local copy knows of them."""

import functools
import hashlib
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from samplewise.errors import RunError, UserError, require, without_secrets
from samplewise.runs import files
from samplewise.runs.checkpoint_index import MANIFEST, oldest_first
from samplewise.runs.remote.urls import local_path

_TRANSFERS_AT_ONCE = 4
HIDDEN_DOCUMENTS = (".config.toml", ".facts.sha256")
"""They show whether a recipe's documents are as training wrote them, and so must travel with those."""
_S3 = ("s3:", "s3a:")


class StoreError(RunError):
    """The store did not do what it was asked. The message is the reason alone, and holds no credentials."""


class Vanished(StoreError):
    """A file is not there, or no longer."""


class Store:
    """Files go by their names within the run, such as "checkpoints/step-000000008/state.json"."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.path = local_path(url)
        self.unsent = self.path / ".unsent"
        """Exists while the local copy may be ahead. All that was written before its time has arrived."""
        self._history = self.path / ".history"
        self.heard_at = time.monotonic()
        """When the store last answered, or took a part of a file."""
        self._fs: Any = None
        self._has_failed = False
        if url.startswith(_S3):
            require("s3fs", extra="s3")
        try:
            self._connect()
        except StoreError as error:
            raise UserError(f"cannot open {url} ({error}); check the URL, and install what it needs") from None

    @property
    def _has_objects(self) -> bool:
        """fsspec's asynchronous stores are the object stores: they have buckets, and a file appears whole."""
        return bool(self._fs.async_impl)

    def listing(self) -> dict[str, int]:
        """Return the size of each file. Every piece of work starts here."""
        if self._has_failed and not self._has_objects:  # such a client has one connection, and does not renew it
            _client.cache_clear()
            self._connect()
        with self._asking():
            self._fs.invalidate_cache()
            found = {}
            with suppress(FileNotFoundError):
                found = self._fs.find(self._root, detail=True)
            if self._root in found and found[self._root]["size"]:
                raise StoreError("it is a file, and a run needs a folder")
            if not found and self._has_objects:
                self._check_bucket()
        sizes = {name.removeprefix(f"{self._root}/"): details["size"] for name, details in found.items()}
        return {name: size for name, size in sizes.items() if is_shared(name)}

    def read(self, name: str) -> bytes:
        with self._asking():
            return bytes(self._fs.cat_file(self._address(name)))

    def download(self, targets: Mapping[str, Path]) -> None:
        def get(name: str) -> None:
            path = targets[name]
            partial = path.with_name(f".{uuid.uuid4().hex}.download")  # other readers may want the same file
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    with self._asking():
                        self._fs.get_file(self._address(name), str(partial))
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)

        self._for_each(get, targets)

    def upload(self, sources: Mapping[str, Path | bytes], done: Callable[[str], object] = lambda name: None) -> None:
        def put(name: str) -> None:
            source, address = sources[name], PurePosixPath(self._address(name))
            first = address if self._has_objects else address.with_name(f".{address.name}.partial")
            with self._asking():
                if first != address:
                    self._fs.makedirs(str(address.parent), exist_ok=True)
                if isinstance(source, bytes):
                    self._fs.pipe_file(str(first), source)
                else:
                    self._fs.put_file(str(source), str(first), callback=self._progress())
                if first != address:
                    self._fs.mv(str(first), str(address))
            done(name)

        self._for_each(put, sources)

    def remove(self, names: Collection[str]) -> None:
        def remove(name: str) -> None:
            with self._asking(), suppress(FileNotFoundError):
                self._fs.rm_file(self._address(name))

        self._for_each(remove, names)
        if not self._has_objects:
            for folder in {str(PurePosixPath(name).parent) for name in names}:
                with self._asking(), suppress(OSError):  # it is not empty yet
                    self._fs.rmdir(self._address(folder))

    def mark_unsent(self) -> None:
        if not self.unsent.exists():
            with files.writing(self.unsent):
                self.unsent.touch()

    def note(self, event: Literal["sending", "arrived"], manifest: bytes) -> None:
        """Record a checkpoint of this copy's own line, so that one from another machine can be told from it."""
        with files.writing(self._history), self._history.open("a") as file:
            file.write(f"{event} {fingerprint(manifest)}\n")

    def history(self) -> dict[str, str]:
        """Return the last event of each checkpoint, by its `fingerprint`."""
        lines = self._history.read_text(errors="replace").splitlines() if self._history.exists() else []
        return {key: event for event, _, key in (line.partition(" ") for line in lines)}

    def _progress(self) -> Any:
        import fsspec

        return fsspec.Callback(hooks={"heard": lambda *_, **__: setattr(self, "heard_at", time.monotonic())})

    def _connect(self) -> None:
        with self._asking():
            self._fs, self._root = _client(self.url, os.getpid(), frozenset(os.environ.items()))
        self._has_failed = False

    def _address(self, name: str) -> str:
        return f"{self._root}/{name}" if name else str(self._root)

    def _check_bucket(self) -> None:
        bucket = self._root.partition("/")[0]
        try:
            if not self._fs.exists(bucket):
                self._fs.ls(bucket)  # tells an absent bucket from one that may not be listed
        except FileNotFoundError:
            raise StoreError(f"there is no bucket {bucket!r}") from None
        except PermissionError:  # a key that is limited to one prefix
            return

    def _for_each(self, action: Callable[[str], None], names: Collection[str]) -> None:
        # An executor's threads keep the process from ending while a store is silent, and a multiprocessing pool is
        # torn down at the exit, when the last upload may still be running.
        waiting, failures = deque(names), list[Exception]()

        def work() -> None:
            while not failures:
                try:
                    name = waiting.popleft()
                except IndexError:
                    return
                try:
                    action(name)
                except Exception as error:
                    failures.append(error)

        count = min(len(names), _TRANSFERS_AT_ONCE if self._has_objects else 1)
        threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if failures:
            raise failures[0]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
            self.heard_at = time.monotonic()
        except StoreError:
            raise
        except Exception as error:  # each store's client has its own kinds
            self._has_failed = True
            reason = without_secrets(f"{type(error).__name__}: {error}", getattr(self._fs, "storage_options", None))
            raise (Vanished if isinstance(error, FileNotFoundError) else StoreError)(reason) from None


@functools.lru_cache(8)
def _client(url: str, process: int, environment: frozenset[tuple[str, str]]) -> Any:
    """A client is slow to make. It serves one process, and keeps the address and credentials that it found then."""
    import fsspec

    options = {}
    if url.startswith(_S3):
        # botocore's retries draw from Python's global generator, in the middle of a seeded step.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1, "mode": "standard"}} | configured
    return fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)


def is_shared(name: str) -> bool:
    """Other hidden files belong to one machine, and no name may lead out of the folder. The lock file marks a run."""
    parts = name.split("/")
    others = parts[:-1] if parts[-1] in (files.LOCK, *HIDDEN_DOCUMENTS) else parts
    return all(part and part[0] != "." and "\\" not in part for part in others)


def whole_checkpoints(listing: Iterable[str]) -> list[str]:
    """Return the checkpoints that have their manifest, which is uploaded last; oldest first."""
    paths = (name.split("/") for name in listing)
    return oldest_first(parts[1] for parts in paths if parts[0] == "checkpoints" and parts[2:] == [MANIFEST])


def fingerprint(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:32]
