"""Files are tokenized once, and their tokens kept."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

import samplewise as sw
from samplewise.formats import policy
from samplewise.recipes._shared.language.splits import SPLITS, Rule
from samplewise.recipes.llm.examples import Reader
from samplewise.recipes.llm.tokenizing import Part, tokenize

_VERSION = 3  # raise it when the same files would give other tokens
_INDEX = "parts.json"


class TokenCache:
    """An entry appears whole or not at all, so runs and workers may share the folder."""

    def __init__(self, folder: Path, reader: Reader, length: int) -> None:
        self.folder, self.reader, self.length = folder, reader, length
        """A window is no shorter than this."""
        encoder, tokenizer = reader.encoder, reader.encoder.tokenizer
        today = encoder.today if "strftime_now" in str(tokenizer.chat_template) else None
        tokens = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, sorted(encoder.ends)
        options = (
            reader.columns,
            reader.longest,
            reader.words,
            reader.group_by,
            reader.splits_in_order,
            policy.current().skip_bad,
            policy.current().encoding,
        )
        self._rules = sw.digest(ascii((_VERSION, tokens, tokenizer.chat_template, today, options)))
        self._checked: dict[Path, dict[str, Part]] = {}

    def parts(
        self, files: Sequence[Path], shares: tuple[float, float] = (0.0, 0.0), rule: Rule | None = None
    ) -> dict[str, Part]:
        """Return what `tokenize` makes of these files, and call it only if they are new or have changed."""
        entry = self.folder / sw.digest(ascii((self._rules, [*map(_stamp, files)], shares, rule, self.length)))
        if entry not in self._checked:
            self._checked[entry] = _stored(entry) or self._made(entry, files, shares, rule)
        return self._checked[entry]

    def _made(
        self, entry: Path, files: Sequence[Path], shares: tuple[float, float], rule: Rule | None
    ) -> dict[str, Part]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                if not _stored(entry):  # another worker may have made it meanwhile
                    self._make(entry, files, shares, rule)
        except OSError as error:
            if str(error.filename) in map(str, files):
                raise
            raise sw.UserError(
                f"{self.folder} cannot hold the tokens ({error.strerror}); choose another folder with --cache"
            ) from error
        return _stored(entry)

    def _make(self, entry: Path, files: Sequence[Path], shares: tuple[float, float], rule: Rule | None) -> None:
        draft = entry.with_suffix(".partial")
        for stale in (entry, draft):
            shutil.rmtree(stale, ignore_errors=True)
        draft.mkdir(0o700)  # tokens decode to their text, which may be private
        try:
            parts = tokenize(files, self.reader, self.length, shares, rule, draft)
            index = {name: asdict(part) | {"file": None} for name, part in parts.items()}
            (draft / _INDEX).write_text(json.dumps(index | {"digest": _digest(index, draft)}))
            draft.rename(entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _stamp(file: Path) -> tuple[str, int, int, int]:
    """A copy can keep the modification time, but not the time of the status change."""
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(index: object, entry: Path) -> str:
    return sw.digest(json.dumps(index), *(entry / f"{name}.npy" for name in SPLITS))


def _stored(entry: Path) -> dict[str, Part]:
    """Return nothing for an entry that is absent or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, sw.UserError):
        index = json.loads((entry / _INDEX).read_bytes())
        if index.pop("digest") == _digest(index, entry):
            return {name: Part(**index[name] | {"file": entry / f"{name}.npy"}) for name in SPLITS}
    return {}
