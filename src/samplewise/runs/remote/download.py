"""Bringing a local copy up to date. Large tensors and the published model come only when they are needed."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

from samplewise.errors import RunError, UserError, warn
from samplewise.runs import files
from samplewise.runs.checkpoint_index import MANIFEST, MODEL, NAME, SUMMARY, TENSORS, oldest_first
from samplewise.runs.remote.store import Store, StoreError, Vanished, fingerprint, whole_checkpoints
from samplewise.runs.remote.urls import as_url, local_path

_IN_A_CHECKPOINT = re.compile(rf"(.+)/(checkpoints/{NAME.pattern}(/{MODEL})?)")
_PAUSES = (0.05, 0.2, 0.5, 1.0)
T = TypeVar("T")
_urls: dict[Path, str] = {}
"""The URL of each local copy that this process has opened."""


def local_copy(place: str | os.PathLike[str]) -> Path:
    """Return `place` if it is a path. For the URL of a run, a checkpoint or a weights file, return a fresh copy."""
    if (url := as_url(place)) is None:
        return Path(place)
    if match := _IN_A_CHECKPOINT.fullmatch(url):
        return local_copy(match[1]) / match[2]
    if url.endswith(".safetensors"):
        store = Store(url)
        try:
            _patiently(lambda: store.download({"": store.path}))
        except StoreError as error:
            raise _cannot_open(store, error) from None
        return store.path
    refresh(store := Store(url))
    _urls[store.path] = url
    return store.path


def local_runs(place: str | os.PathLike[str]) -> list[Path]:
    """Return the local copy of a run, or of each run in a remote folder of runs."""
    path = local_copy(place)
    if path not in _urls or (path / files.LOCK).exists():
        return [path]
    store = Store(_urls[path])
    try:
        runs = [name.partition("/")[0] for name in store.listing() if name.partition("/")[2] == files.LOCK]
    except StoreError as error:
        raise _cannot_open(store, error) from None
    if not runs:
        raise UserError(f"{store.url} holds no run; check the URL")
    return [local_copy(f"{store.url}/{run}") for run in sorted(runs)]


def local_folder(place: str | os.PathLike[str]) -> Path:
    """Return where `local_copy` would put a run, without asking the store."""
    if (url := as_url(place)) is None:
        return Path(place)
    _urls[local_path(url)] = url
    return local_path(url)


def url_of(path: Path) -> str | None:
    return _urls.get(path)


def refresh(store: Store) -> dict[str, int]:
    """Update the local copy, and return the store's listing. If that cannot be had, a copy with checkpoints will do."""
    try:
        return _patiently(lambda: _refresh(store))
    except StoreError as error:
        if not _local_checkpoints(store):
            raise _cannot_open(store, error) from None
        warn(f"cannot reach {store.url} ({error}); using its local copy, {store.path}")
        return {}


def fetch(url: str, paths: Sequence[Path]) -> None:
    """Download these files of the local copy anew, as far as the store has them."""
    store = Store(url)
    try:
        listing = _patiently(store.listing)
        # Whoever copied a run into the store by hand has left tensors in the folders of their checkpoints.
        tensors = {name.rpartition("/")[2]: name for name in listing if _is_tensor(name)}
        names = {tensors.get(path.name, path.relative_to(store.path).as_posix()): path for path in paths}
        with suppress(Vanished):
            _patiently(lambda: store.download({name: path for name, path in names.items() if name in listing}))
    except StoreError as error:
        raise RunError(f"cannot download from {url} ({error}); run the same command again") from None
    if not all(path.exists() for path in paths):
        refresh(store)  # a live run may have moved on


def _patiently(ask: Callable[[], T]) -> T:
    """A store fails now and then, and a live run may prune a file at any time. The clients' own retries are off."""
    for pause in _PAUSES:
        try:
            return ask()
        except Vanished:
            continue
        except StoreError:
            time.sleep(pause)
    return ask()


def _refresh(store: Store) -> dict[str, int]:
    had_arrived = "arrived" in store.history().values()
    listing = store.listing()
    manifests = {name: store.read(f"checkpoints/{name}/{MANIFEST}") for name in whole_checkpoints(listing)}
    theirs, ours = [*manifests.values()][-1:], [*_local_checkpoints(store).values()][-1:]
    history = store.history()
    is_same_line = fingerprint(theirs[0]) in history if theirs else not had_arrived
    if is_same_line and store.unsent.exists() and (ours or not theirs):
        return listing
    with suppress(files.InUse):  # a trainer on this machine has the copy, and will notice a rival by itself
        if ours and not theirs:
            _set_aside(store, "holds no checkpoint any more")
        elif ours and ours != theirs and store.unsent.exists() and history.get(fingerprint(ours[0])) != "arrived":
            _set_aside(store, "has gone on without the last checkpoint of its local copy")
        if manifests or files.LOCK in listing:
            _mirror(store, listing, manifests)
    return listing


def _mirror(store: Store, listing: Mapping[str, int], manifests: Mapping[str, bytes]) -> None:
    local = _local_checkpoints(store)
    new = [name for name, manifest in manifests.items() if local.get(name) != manifest]
    has_moved = [*local.values()][-1:] != [*manifests.values()][-1:]
    wanted = [
        name
        for name, size in listing.items()
        if (
            name.split("/")[1] in new and not _is_tensor(name)
            if name.startswith("checkpoints/")
            else name not in (MODEL, files.LOCK) and (has_moved or _size(store.path / name) != size)
        )
    ]
    if not (wanted or has_moved or store.unsent.exists()):
        return
    with files.writing(store.path):
        store.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".download", dir=store.path) as staging:
            store.download({name: Path(staging, name) for name in wanted})
            held = files.acquire_lock(store.path)
            try:
                if has_moved or SUMMARY in wanted:
                    (store.path / MODEL).unlink(missing_ok=True)
                for name in wanted:
                    if not name.startswith("checkpoints/"):
                        (store.path / name).parent.mkdir(parents=True, exist_ok=True)
                        Path(staging, name).replace(store.path / name)
                _swap_checkpoints(store, Path(staging), manifests, new, local.keys() - manifests if has_moved else ())
                store.unsent.unlink(missing_ok=True)
            finally:
                held.release()
    if has_moved:
        in_store = {name.rpartition("/")[2] for name in listing}
        for path in store.path.glob(f"checkpoints/{TENSORS}/[!.]*"):
            if path.name not in in_store:
                path.unlink(missing_ok=True)


def _swap_checkpoints(
    store: Store, staging: Path, manifests: Mapping[str, bytes], new: Sequence[str], old: Collection[str]
) -> None:
    """The new ones come before the old ones go, since others may be reading."""
    folder = store.path / "checkpoints"
    folder.mkdir(exist_ok=True)
    for name in new:
        store.note("arrived", manifests[name])
        with suppress(FileNotFoundError):
            (folder / name).rename(staging / name)
        (staging / "checkpoints" / name).rename(folder / name)
    for name in old:
        with suppress(FileNotFoundError):
            (folder / name).rename(staging / name)


def _set_aside(store: Store, why: str) -> None:
    files.acquire_lock(store.path).release()
    names = (store.path.with_name(f"{store.path.name}@set-aside-{number}") for number in count(1))
    aside = store.path.rename(next(path for path in names if not path.exists()))
    warn(f"{store.url} {why}; that copy is now {aside}, to keep or to delete")


def _local_checkpoints(store: Store) -> dict[str, bytes]:
    """Return the manifests by name, oldest first."""
    manifests = {}
    for name in oldest_first(path.name for path in store.path.glob("checkpoints/step-*")):
        with suppress(FileNotFoundError):
            manifests[name] = (store.path / "checkpoints" / name / MANIFEST).read_bytes()
    return manifests


def _is_tensor(name: str) -> bool:
    return name.startswith("checkpoints/") and name.split("/")[-2] == TENSORS


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _cannot_open(store: Store, error: StoreError) -> UserError:
    return UserError(f"cannot open {store.url} ({error}); check the URL, the credentials and the connection")
