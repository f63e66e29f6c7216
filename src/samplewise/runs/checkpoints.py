"""The checkpoints of a run: each a folder that appears whole or not at all."""

import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from samplewise.errors import RunError, UserError, warn
from samplewise.runs import bundles, checkpoint_files, files, weights
from samplewise.runs.checkpoint_files import BUNDLES, Checkpoint, Damaged, Stored
from samplewise.runs.checkpoint_index import (
    MANIFEST,
    MODEL,
    NAME,
    STATE,
    TENSORS,
    References,
    oldest_first,
    references_in,
    to_keep,
)
from samplewise.runs.receipts import Receipts

_checks_large = ContextVar("checks_large", default=True)


@contextmanager
def leaving_large_unchecked() -> Iterator[None]:
    """For the leader's look at a checkpoint whose large files all workers then check between them."""
    token = _checks_large.set(False)
    try:
        yield
    finally:
        _checks_large.reset(token)


class _Pruned(Exception):
    """A live run removed the checkpoint while it was being read, so there is a newer one."""


class Checkpoints:
    """Keeps the last `keep` checkpoints, the best and the healthy one. One write at a time goes on in the background.

    `fetch` brings files of this folder from a remote store, as far as the store has them.
    """

    def __init__(self, folder: Path, keep: int = 3, fetch: Callable[[Sequence[Path]], None] | None = None) -> None:
        self.folder = folder
        self.keep = keep
        self.spares: Callable[[], Iterable[object]] = tuple
        """Gives tensors and state dicts, such as a live model's, that may stand in for a damaged file."""
        self.after_write: Callable[[], None] = lambda: None
        """Called in the writer's thread."""
        self._fetch = fetch
        self._to_set_aside: dict[str, str] = {}
        self._references: dict[str, References] = {}
        self._pinned: set[str] = set()
        self._pruning = threading.Lock()
        self._written: deque[Path] = deque()
        self._writing: Future[None] | None = None
        self._has_failed = threading.Event()

    def names(self) -> list[str]:
        """Return the checkpoints' names, oldest first."""
        return oldest_first(path.name for path in self.folder.glob("step-*"))

    def newest(self, up_to: str | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that is whole, or None if the run has not saved yet.

        Those after `up_to` count as diverged, and `tidy` sets them aside.
        """
        while True:
            with suppress(_Pruned):
                return self._newest(up_to)

    def best(self) -> Checkpoint | None:
        """Return the checkpoint that validated best, or else the newest."""
        while True:
            newest = self.newest()
            if newest is None or newest.best is None or newest.best == newest.name:
                return newest
            try:
                if not NAME.fullmatch(str(newest.best)):
                    raise Damaged("that is not a checkpoint's name")
                return self._read(newest.best)
            except _Pruned:
                if not (self.folder / newest.name).exists():
                    continue
                problem = "it is missing"
            except Damaged as damage:
                problem = str(damage)
            warn(f"the best checkpoint {self.folder / str(newest.best)} is damaged: {problem}; using {newest.name}")
            return newest

    def named(self, name: str) -> Checkpoint:
        """Return this very checkpoint, with no fallback."""
        try:
            return self._read(name)
        except _Pruned:
            raise UserError(f"there is no checkpoint {self.folder / name}; {self._choices()}") from None
        except Damaged as damage:
            raise UserError(
                f"the checkpoint {self.folder / name} is damaged: {damage}; restore it, or choose another"
            ) from damage

    def reopen(self, name: str, spares: dict[str, Tensor] | None = None) -> Checkpoint:
        """Map a checkpoint that has just been checked or written, without reading all of it."""
        stored = checkpoint_files.read(path := self.folder / name, checks=False)
        opened = checkpoint_files.load_large(path, stored.large_names(with_bundles=False), checks=False)
        return stored.checkpoint(path, opened, spares or {})

    def tidy(self) -> None:
        """Before a run goes on: remove half-written checkpoints, and move damaged and diverged ones out of its way."""
        for leftover in self.folder.glob(".*.partial"):
            _remove(leftover)
        self._leave_shared_tensors()
        for leftover in self.folder.glob(f"{TENSORS}/.*.partial"):
            leftover.unlink(missing_ok=True)
        # The newest goes last, so that after a kill in between the run takes the same decision again.
        for name in oldest_first(self._to_set_aside):
            reason = self._to_set_aside.pop(name)
            copies = len(list(self.folder.glob(f"{reason}-*{name}")))
            (self.folder / name).rename(self.folder / f"{reason}-{f'{copies + 1}-' if copies else ''}{name}")
        self._references.clear()

    def next_name(self, steps: int) -> str:
        self.wait()
        name = f"step-{steps:09d}"
        taken = [NAME.fullmatch(other) for other in self.names() if other.startswith(name)]
        return f"{name}-{max(int(match[2] or 1) for match in taken if match) + 1}" if taken else name

    def write(
        self,
        checkpoint: Checkpoint,
        logs: Sequence[Path] = (),
        own_bundles: dict[str, Tensor] | None = None,
        receipts: Receipts | None = None,
    ) -> None:
        """Start writing. The `logs` reach the disk first, since the checkpoint records their lengths."""
        self._start(partial(self._write, checkpoint, logs, own_bundles or {}, receipts))

    def write_bundles(self, name: str, own_bundles: dict[str, Tensor], receipts: Receipts) -> None:
        """On a worker other than the leader, start writing its pieces of the sharded tensors."""

        def write() -> None:
            folder = self._unfinished(name)
            with files.writing(self.folder / name):
                folder.mkdir(parents=True, exist_ok=True)
                checksums = self._store_large(folder, {BUNDLES: own_bundles}).get(BUNDLES, {})
                if (others := receipts.collect(folder, self._has_failed)) is not None:
                    receipts.leave(folder, checksums | others)

        self._start(write)

    def stop_waiting_for_shards(self) -> None:
        """The job is ending with an error, so some may never come."""
        self._has_failed.set()

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that goes on."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def finished(self) -> list[Path]:
        """Return the checkpoints that have reached the disk since the last call, without waiting for any."""
        return [self._written.popleft() for _ in range(len(self._written))]

    @contextmanager
    def pinning_newest(self) -> Iterator[list[str]]:
        """Keep the newest checkpoint and those that it refers to from being pruned, and give them, oldest first."""
        with self._pruning:
            names = self.names()
            self._pinned = to_keep(names, 1, self.references) & set(names)
        try:
            yield oldest_first(self._pinned)
        finally:
            self._pinned = set()

    def prune(self) -> None:
        with self._pruning:
            names = self.names()
            wanted = to_keep(names, self.keep, self.references) | self._pinned
            doomed = [(self.folder / n).rename(self._unfinished(n)) for n in names if n not in wanted]
            for path in doomed:
                _remove(path)
            checkpoint_files.remove_all_but(self.folder, self._tensors_in_use())

    def references(self, name: str) -> References:
        if (known := self._references.get(name)) is not None:
            return known
        try:
            return references_in((self.folder / name / STATE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return References()

    def _leave_shared_tensors(self) -> None:
        """If the folder of tensors is a link to another run's, take copies, since each run prunes its own."""
        shared = self.folder / TENSORS
        if shared.is_symlink() and any(shared.resolve().parent.glob("step-*")):
            own = self._unfinished(TENSORS)
            with files.writing(shared):
                own.mkdir()
                for key in self._tensors_in_use():
                    with suppress(FileNotFoundError):
                        shutil.copy(shared / f"{key}.safetensors", own)
                shared.unlink()
                own.rename(shared)

    def _start(self, write: Callable[[], None]) -> None:
        self.wait()
        self._has_failed.clear()
        pool = ThreadPoolExecutor(1, thread_name_prefix="samplewise-checkpoint")
        self._writing = pool.submit(write)
        pool.shutdown(wait=False)

    def _unfinished(self, name: str) -> Path:
        return self.folder / f".{name}.partial"

    def _store_large(self, folder: Path, parts: Mapping[str, dict[str, Tensor]]) -> checkpoint_files.Listing:
        listing = checkpoint_files.store_large(folder, parts, self._tensors_in_use())
        for key in {key for part in listing.values() for key in part.values()}:
            files.flush(checkpoint_files.locate(folder, key))
        return listing

    def _write(
        self, checkpoint: Checkpoint, logs: Sequence[Path], own_bundles: dict[str, Tensor], receipts: Receipts | None
    ) -> None:
        final, unfinished = self.folder / checkpoint.name, self._unfinished(checkpoint.name)
        with files.writing(final):
            try:
                unfinished.mkdir(parents=True, exist_ok=receipts is not None)
                packed, metadata = weights.pack(checkpoint.weights)
                parts = {"weights": packed, "tensors": dict(checkpoint.tensors), BUNDLES: own_bundles}
                listing = self._store_large(unfinished, parts)
                if (others := receipts.collect(unfinished, self._has_failed) if receipts else {}) is None:
                    return
                if others:
                    listing[BUNDLES] = listing.get(BUNDLES, {}) | others
                checkpoint_files.write_rest(unfinished, checkpoint, parts, metadata, listing)
                for path in (*logs, *unfinished.iterdir(), unfinished):
                    files.flush(path)
                unfinished.rename(final)
                files.flush(self.folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
            self.prune()
        self._written.append(final)
        self.after_write()

    def _tensors_in_use(self) -> dict[str, Path]:
        """Return, by checksum, a checkpoint that needs the tensor. Those that were set aside or renamed count too."""
        names = [path.parent.name for path in self.folder.glob(f"[!.]*/{STATE}")]
        self._references = {name: self.references(name) for name in names}
        return {key: self.folder / name for name, each in self._references.items() for key in each.tensors}

    def _choices(self) -> str:
        names = self.names()
        return f"choose from {', '.join(names)}" if names else "check the path"

    def _newest(self, up_to: str | None) -> Checkpoint | None:
        names = self.names()
        if up_to is not None and up_to not in names:
            raise UserError(f"there is no checkpoint {self.folder / up_to}; {self._choices()}")
        count = len(names) if up_to is None else names.index(up_to) + 1
        problems = {}
        for name in reversed(names[:count]):
            try:
                checkpoint = self._read(name)
            except Damaged as damage:
                problems[name] = str(damage)
                continue
            for damaged, problem in problems.items():
                warn(f"passing over the damaged checkpoint {self.folder / damaged}: {problem}; using {name}")
            self._to_set_aside = dict.fromkeys(problems, "damaged") | dict.fromkeys(names[count:], "diverged")
            return checkpoint
        if problems:
            listing = "; ".join(f"{name}: {problem}" for name, problem in problems.items())
            raise UserError(
                f"no checkpoint in {self.folder} is usable ({listing}); "
                "restore one from a backup, or start anew in another folder"
            )
        return None

    def _read(self, name: str, *, may_fetch: bool = True) -> Checkpoint:
        path = self.folder / name
        try:
            return self._read_files(path)
        except (UserError, RunError):
            raise
        except Damaged as error:
            damage = error
        except FileNotFoundError as error:
            damage = Damaged(f"{Path(error.filename or path).name} is missing")
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
            damage = Damaged(f"{MANIFEST}, or a file that it lists, cannot be read ({error!r})")
        if not (path.exists() or path.is_symlink()):
            raise _Pruned
        if self._fetch is None or not may_fetch:
            raise damage
        self._fetch([path / part for part in checkpoint_files.NAMES])
        return self._read(name, may_fetch=False)

    def _read_files(self, path: Path) -> Checkpoint:
        stored, checks = checkpoint_files.read(path), _checks_large.get()
        names = stored.large_names(with_bundles=checks)
        large = checkpoint_files.load_large(path, names, checks=checks)
        if (lost := names.keys() - large) and self._fetch is not None and path.exists():
            self._fetch([checkpoint_files.locate(path, key) for key in lost])
            large |= checkpoint_files.load_large(path, lost)
        return stored.checkpoint(path, large, self._find_spares(path, stored, names.keys() - large))

    def _find_spares(self, path: Path, stored: Stored, lost: set[str]) -> dict[str, Tensor]:
        if not lost:
            return {}
        names, found = stored.large_names(), dict[str, Tensor]()
        for source in self._spares() if path.exists() else ():
            named = source if isinstance(source, Mapping) else {"": source}
            found |= checkpoint_files.find_among(named.values(), lost)
            for key in lost.intersection(stored.large.get(BUNDLES, {}).values()):
                rebuilt = bundles.rebuild(names[key], stored.layouts, named)
                if rebuilt is not None and checkpoint_files.tensor_checksum(rebuilt) == key:
                    found[key] = rebuilt
            if found.keys() == lost:
                break
        key = min(lost - found.keys() or lost)
        problem = f"{checkpoint_files.locate(path, key)}, which holds {names[key]}, is missing or altered"
        if key not in found:
            raise Damaged(problem)
        warn(f"{problem}; using an exact copy from the script, which the next checkpoint will store again")
        return found

    def _spares(self) -> Iterator[object]:
        yield from self.spares()
        with suppress(OSError, SafetensorError):
            yield load_file(self.folder.parent / MODEL)


def _remove(checkpoint: Path) -> None:
    checkpoint.unlink() if checkpoint.is_symlink() else shutil.rmtree(checkpoint)
