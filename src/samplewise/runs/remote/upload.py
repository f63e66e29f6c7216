"""Sending a local copy to its store, in the background."""

import functools
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from samplewise.errors import RunError, SamplewiseWarning, UserError, warn
from samplewise.runs import checkpoint_files, files
from samplewise.runs.checkpoint_index import (
    MANIFEST,
    MODEL,
    NAME,
    STATE,
    SUMMARY,
    TENSORS,
    References,
    oldest_first,
    references_in,
    to_keep,
)
from samplewise.runs.checkpoints import Checkpoints
from samplewise.runs.remote.store import HIDDEN_DOCUMENTS, Store, Vanished, fingerprint, is_shared, whole_checkpoints

_LOGS_EVERY_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 30.0
_LEAST_SILENCE_SECONDS = 10.0
_WARN_EVERY_SECONDS = 600.0
_PATIENCE = "SAMPLEWISE_UPLOAD_PATIENCE"
_CLOCK_SLACK_NS = 2 * 10**9  # file times are coarser than the clock

_running: dict[Path, "Uploader"] = {}


class _Rival(RunError):
    """Another machine is saving in the same place."""


class Uploader:
    """Keeps the store level with the local copy. A slow store gets the newest checkpoint, and misses those between."""

    def __init__(self, store: Store, checkpoints: Checkpoints) -> None:
        self._store, self._checkpoints = store, checkpoints
        self._patience = _patience()
        self._since = store.unsent.stat().st_mtime_ns
        self._sent: dict[str, tuple[int, int]] = {}
        self._warned_at: float | None = None
        self._process = os.getpid()
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="samplewise-upload", daemon=True)
        _watch_exit()
        earlier, _running[self._store.path] = _running.get(self._store.path), self
        if earlier is not None and earlier._process == self._process:
            earlier._stop()
        self.wake()
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def finish(self) -> None:
        """Wait until all has arrived. A store that keeps failing is an error, which leaves the local copy whole."""
        if _running.get(self._store.path) is self:
            del _running[self._store.path]
        self._store.heard_at, problems = time.monotonic(), list[BaseException | None]()
        last = threading.Thread(target=self._send_the_end, args=(problems,), name="samplewise-upload", daemon=True)
        last.start()
        # An upload may take any time, as long as it moves.
        silence = max(self._patience, _LEAST_SILENCE_SECONDS)
        while last.is_alive() and (left := self._store.heard_at + silence - time.monotonic()) > 0:
            last.join(left)
        problem = problems[0] if problems else RunError(f"it has not answered for {silence:g} s")
        if isinstance(problem, _Rival):
            raise RunError(f"{problem}. This machine's work is in {self._store.path}; give each run its own URL")
        if isinstance(problem, RunError | OSError):
            raise RunError(
                f"the end of the run has not reached {self._store.url} ({problem}). It is safe in "
                f"{self._store.path}; once the store works, run the same command on this machine to upload it"
            )
        if problem is not None:
            raise problem
        self._store.unsent.unlink(missing_ok=True)
        self._checkpoints.prune()

    def _send_the_end(self, outcome: list[BaseException | None]) -> None:
        deadline, pause = time.monotonic() + self._patience, 0.25
        try:
            self._stop()
            while (
                (problem := self._try_to_send())
                and not isinstance(problem, _Rival)
                and time.monotonic() + pause <= deadline
            ):
                time.sleep(pause)
                self._store.heard_at, pause = time.monotonic(), min(2 * pause, _LONGEST_PAUSE_SECONDS)
            outcome.append(problem)
        except BaseException as error:  # `finish` raises it
            outcome.append(error)

    def _stop(self) -> None:
        self._stopped.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        pause = 1.0
        while not self._stopped.is_set():
            self._woken.wait(_LOGS_EVERY_SECONDS)
            self._woken.clear()
            while not self._stopped.is_set() and self._try_to_send() is not None:
                self._stopped.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            pause = 1.0

    def _try_to_send(self) -> Exception | None:
        try:
            for _ in range(2):
                with suppress(Vanished, FileNotFoundError):  # a later checkpoint has moved a tensor that it shares
                    self._send()
                    return None
            self._send()
        except (RunError, OSError) as problem:
            if self._warned_at is None or time.monotonic() > self._warned_at + _WARN_EVERY_SECONDS:
                self._warned_at = time.monotonic()
                with suppress(SamplewiseWarning):  # a filter that makes it an error must not end the uploads
                    warn(f"cannot upload to {self._store.url} ({problem}); saving in {self._store.path}, and retrying")
            return problem
        return None

    def _send(self) -> None:
        """Each file goes up after those that it vouches for: logs, tensors, manifest, model, summary."""
        store, started = self._store, time.time_ns()
        listing = store.listing()
        for newest in whole_checkpoints(listing)[-1:]:
            if fingerprint(store.read(f"checkpoints/{newest}/{MANIFEST}")) not in store.history():
                raise _Rival(f"another process has saved {newest} in {store.url}")
        summary = self._changed({SUMMARY: store.path / SUMMARY}, listing)
        summary_content = {name: (store.path / name).read_bytes() for name in summary}
        with self._checkpoints.pinning_newest() as names:
            if files.LOCK not in listing:
                store.upload({files.LOCK: b""})
            others = self._other_files()
            self._upload(others, listing)
            arrived = [name for name in names if self._send_checkpoint(name, listing)]
        self._upload({MODEL: store.path / MODEL}, listing)
        store.upload(summary_content)
        self._sent |= summary
        # A resume cuts the logs back, and TensorBoard would show the steps of a file that it dropped twice.
        store.remove([name for name in listing if name.startswith("tensorboard/events.") and name not in others])
        if arrived:
            self._prune(names[-1])
        with suppress(FileNotFoundError):
            os.utime(store.unsent, ns=(max(self._since, started - _CLOCK_SLACK_NS),) * 2)

    def _send_checkpoint(self, name: str, listing: dict[str, int]) -> bool:
        store, folder, prefix = self._store, self._checkpoints.folder / name, f"checkpoints/{name}/"
        if not (change := self._changed({prefix + MANIFEST: folder / MANIFEST}, listing)):
            return False
        manifest = (folder / MANIFEST).read_bytes()
        tensors = {
            f"checkpoints/{TENSORS}/{key}.safetensors": checkpoint_files.locate(folder, key)
            for key in self._checkpoints.references(name).tensors
        }
        self._upload(tensors, listing)
        if lacking := [
            path for key, path in tensors.items() if key not in listing and not _in_own_folder(key, listing)
        ]:
            raise FileNotFoundError(f"{lacking[0]} has moved or is missing")
        store.note("sending", manifest)
        if prefix + MANIFEST in listing and store.read(prefix + MANIFEST) != manifest:
            store.remove([prefix + MANIFEST])  # of a damaged or diverged checkpoint of the same name
        store.upload(
            {prefix + path.name: path for path in folder.iterdir() if path.is_file() and path.name != MANIFEST}
        )
        store.upload({prefix + MANIFEST: manifest})
        store.note("arrived", manifest)
        self._sent |= change
        return True

    def _prune(self, newest: str) -> None:
        """Keep in the store what would be kept on disk, and remove what earlier uploads left unfinished."""
        store, listing = self._store, self._store.listing()
        whole, local = whole_checkpoints(listing), self._checkpoints.names()
        aside = {match[0] for path in self._checkpoints.folder.glob("d*-step-*") if (match := NAME.search(path.name))}
        names = [
            name for name in whole if name in local or (name not in aside and oldest_first([newest, name])[0] == name)
        ]

        @functools.cache
        def references_of(name: str) -> References:
            state = f"checkpoints/{name}/{STATE}"
            return references_in(store.read(state)) if state in listing else References()

        kept = to_keep(names, self._checkpoints.keep, references_of)
        # A checkpoint that was renamed is kept for good, and so are its tensors.
        folders = {parts[1] for name in listing if (parts := name.split("/"))[::2] == ["checkpoints", STATE]}
        renamed = {name for name in folders if not NAME.fullmatch(name)}
        tensors = {f"{key}.safetensors" for name in kept | renamed for key in references_of(name).tensors}
        doomed = []
        for name in listing:
            top, *parts = name.split("/")
            if top == "checkpoints" and len(parts) > 1:
                is_old = parts[0] == TENSORS or (NAME.fullmatch(parts[0]) and parts[0] not in kept)
                if is_old and parts[-1] not in tensors:
                    doomed.append(name)
        store.remove([name for name in doomed if name.endswith(MANIFEST)])
        store.remove([name for name in doomed if not name.endswith(MANIFEST)])

    def _other_files(self) -> dict[str, Path]:
        root = self._store.path
        tops = [path for path in root.glob("[!.]*") if path.name not in ("checkpoints", MODEL, SUMMARY)]
        tops += [root / name for name in HIDDEN_DOCUMENTS]
        paths = (path for top in tops for path in (top, *top.rglob("*")) if path.is_file())
        return {name: path for path in paths if is_shared(name := path.relative_to(root).as_posix())}

    def _upload(self, paths: Mapping[str, Path], listing: dict[str, int]) -> None:
        changed = self._changed(paths, listing)
        self._store.upload(
            {name: paths[name] for name in changed}, lambda name: self._sent.update({name: changed[name]})
        )
        listing |= {name: size for name, (size, _) in changed.items()}

    def _changed(self, paths: Mapping[str, Path], listing: Mapping[str, int]) -> dict[str, tuple[int, int]]:
        """Return the size and the time of those files that the store lacks, or has in an older form."""
        changed = {}
        for name, path in paths.items():
            with suppress(FileNotFoundError):
                status = path.stat()
                mark = (status.st_size, status.st_mtime_ns)
                if name not in listing or (status.st_mtime_ns >= self._since and self._sent.get(name) != mark):
                    changed[name] = mark
        return changed


def _in_own_folder(tensor: str, listing: Mapping[str, int]) -> bool:
    """A run that was copied into the store by hand has tensors in the folders of their checkpoints."""
    return any(name.endswith(tensor.removeprefix("checkpoints")) for name in listing)


def _patience() -> float:
    written = os.environ.get(_PATIENCE, "120")
    try:
        return float(written)
    except ValueError:
        raise UserError(f"{_PATIENCE}={written!r} is not a number of seconds; write one such as 600") from None


@functools.cache
def _watch_exit() -> None:
    # A script that makes its own steps never releases its folder. `atexit` would be too late for its uploads:
    # by then Python lets no thread pool work, and the stores' clients need one.
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _finish_all() -> None:
    has_failed = False
    for uploader in [each for each in _running.values() if each._process == os.getpid()]:
        try:
            uploader._checkpoints.wait()
            uploader.finish()
        except RunError as error:
            print(f"samplewise: {error}", file=sys.stderr, flush=True)
            has_failed = True
    if has_failed:
        sys.stdout.flush()
        os._exit(1)  # the only way left to set the exit status
