"""Files on a disk or in a store: finding them, and reading byte ranges with retries."""

import functools
import glob
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import fsspec

from samplewise.errors import RunError, UserError, warn

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
T = TypeVar("T")
Result = TypeVar("Result")

RETRY_WAITS = (0.1, 0.5, 2.0, 8.0, 20.0, 30.0)
_SAMPLES = 16
_STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified", "created")
_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


@dataclass(frozen=True)
class File:
    path: str
    """An absolute path, or a URL."""
    size: int
    stamp: str
    """What changes when the file is written again. Empty if the store does not tell."""

    def __str__(self) -> str:
        return _without_credentials(self.path)

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    def read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        data = _retried(self.path, lambda: self._read(start, stop))
        if len(data) > stop - start:
            raise UserError(f"the server of {self} cannot send a part of a file; download it, or use another server")
        if len(data) < stop - start:
            raise UserError(f"{self} has changed: it had {self.size:,} bytes, and now ends early; restore the file")
        return data

    def samples(self, each_bytes: int) -> list[bytes]:
        """Return evenly spaced pieces, the first and last among them, for a checksum of a file too large to read."""
        stride = max(each_bytes, self.size // _SAMPLES)
        starts = [*range(0, self.size, stride)[:_SAMPLES], max(0, self.size - each_bytes)]
        return [self.read(start, min(self.size, start + each_bytes)) for start in starts]

    def _read(self, start: int, stop: int) -> bytes:
        if not self.is_remote:
            with open(self.path, "rb") as file:  # noqa: PTH123  a Path would cost as much as reading a window
                file.seek(start)
                return file.read(stop - start)
        system, path = _located(self.path, os.getpid())
        data: bytes = system.cat_file(path, start=start, end=stop)
        if len(data) < stop - start:
            system.invalidate_cache()
            if system.size(path) >= stop:
                raise ConnectionError(f"only {len(data):,} of {stop - start:,} bytes arrived")
        return data


def find(files: Files, suffixes: Collection[str], kind: str) -> list[File]:
    """Return the files in the order given. Those of a pattern or a folder are sorted by name."""
    given = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise UserError(f"files={files!r:.100} names no file; give a path, a pattern, a URL, or a list of them")
    patterns = [pattern for each in given for pattern in _numbered(os.fspath(each))]
    matches = concurrently(lambda pattern: _retried(pattern, lambda: _matches(pattern, suffixes)), patterns)
    for pattern, found in zip(patterns, matches, strict=True):
        if not found:
            raise UserError(f"{_without_credentials(pattern)} holds no {kind}; check the path")
    return [file for found in matches for file in found]


def concurrently(function: Callable[[T], Result], values: Sequence[T], threads: int = 16) -> list[Result]:
    """Map in threads, since a store answers many requests in the time of one."""
    if len(values) < 2:
        return list(map(function, values))
    with ThreadPoolExecutor(threads, thread_name_prefix="samplewise-reader") as pool:
        return list(pool.map(function, values))


def _numbered(pattern: str) -> list[str]:
    """Expand ranges of numbers, by which WebDataset names its shards.

    >>> _numbered("train-{08..10}.tar")
    ['train-08.tar', 'train-09.tar', 'train-10.tar']
    """
    if (found := _NUMBER_RANGE.search(pattern)) is None:
        return [pattern]
    head, tails = pattern[: found.start()], _numbered(pattern[found.end() :])
    numbers = range(int(found[1]), int(found[2]) + 1)
    return [f"{head}{number:0{len(found[1])}}{tail}" for number in numbers for tail in tails]


def _matches(pattern: str, suffixes: Collection[str]) -> list[File]:
    # A relative path means another file in another working folder, so it is never looked up in the cache.
    system, path = (_located if "://" in pattern else _located.__wrapped__)(pattern, os.getpid())
    system.invalidate_cache()
    is_web, is_local = pattern.startswith(("http://", "https://")), "file" in system.protocol
    # In a web address, a question mark begins the query.
    if "*" in path if is_web else glob.has_magic(path) and not (is_local and system.exists(path)):
        found = system.glob(path, detail=True)
    elif (info := system.info(path))["type"] != "directory":
        found = {path: info}
    else:
        found = {
            name: info
            for name, info in system.find(path, detail=True).items()
            if name.lower().endswith(tuple(suffixes)) and not re.search(r"/[._]", name[len(path) :])
        }
    files = []
    for name, info in sorted(found.items()):
        if info.get("islink") or info.get("size") is None:  # a listing tells nothing of a link's target, or on the web
            info = system.info(os.path.realpath(name) if is_local else name)
        if info["type"] != "directory":
            if info.get("size") is None:
                raise UserError(f"the server of {_without_credentials(name)} does not tell its size; download it")
            stamp = " ".join(str(info[key]) for key in _STAMPS if key in info)
            files.append(File(name if is_local else _url_of(name, pattern, path), info["size"], stamp))
    return files


def _url_of(name: str, pattern: str, path: str) -> str:
    """Give a listed name the pattern's protocol and host again."""
    if name == path or "://" in name:
        return pattern if name == path else name
    if pattern.rstrip("/").endswith(path):
        return pattern.rstrip("/").removesuffix(path) + name
    return str(_located(pattern, os.getpid())[0].unstrip_protocol(name))


@functools.lru_cache(maxsize=1024)
def _located(url: str, process: int) -> tuple[Any, str]:
    """A store's connections do not survive a fork, so each process has its own."""
    try:
        system, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"{_without_credentials(url)} cannot be opened: {error}") from error
    return system, path


def _retried(url: str, attempt: Callable[[], T]) -> T:
    name, waits = _without_credentials(url), iter(RETRY_WAITS)
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:
            reason = _without_credentials(str(error.__cause__ or error) or type(error).__name__)
            # Not chained: a client's own message may hold the credentials.
            if _is_lasting(error):
                reason = "it does not exist" if isinstance(error, FileNotFoundError) else reason
                raise UserError(f"{name} cannot be read: {reason}; check the path, and your access to it") from None
            if (wait := next(waits, None)) is None:
                raise RunError(
                    f"{name} could not be read in {len(RETRY_WAITS) + 1} attempts ({reason}); "
                    "run the same command again when it can"
                ) from None
            if wait == RETRY_WAITS[2]:
                warn(f"reading {name} has failed three times ({reason}); trying again for a minute")
            time.sleep(wait)


def _is_lasting(error: BaseException) -> bool:
    """Each store's client has exceptions of its own, so whatever is not known to last is tried again."""
    cause = error.__cause__
    status = getattr(error, "status", None) or getattr(cause, "status", None)
    if isinstance(status, int):
        return 400 <= status < 500 and status not in (408, 429)
    if isinstance(error, FileNotFoundError):  # fsspec reports a web server that is down as a missing file
        return not isinstance(cause, OSError) or isinstance(cause, FileNotFoundError)
    return isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError)


def _without_credentials(text: str) -> str:
    """Take passwords and signatures out of any URL in a text.

    >>> _without_credentials("https://me:secret@host/a.tar?signature=1")
    'https://host/a.tar'
    """
    return (
        re.sub(r"(https?://[^\s?]*)\?[^\s']*", r"\1", re.sub(r"(?<=://)[^/\s]*@", "", text)) if "://" in text else text
    )
