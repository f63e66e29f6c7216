"""The sources of a run, and the windows to train, validate and test on."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import samplewise as sw
from samplewise.formats.summary import counted, say_read
from samplewise.integrations.huggingface import Encoded, Encoder
from samplewise.recipes._shared.language.loading import longest_example, vocabulary_size
from samplewise.recipes._shared.language.rows import cache_folder
from samplewise.recipes._shared.language.splits import Rule, Source, sources_of, turn_to_training_split
from samplewise.recipes.llm.cache import TokenCache
from samplewise.recipes.llm.examples import Reader, StoredReader
from samplewise.recipes.llm.settings import Settings
from samplewise.recipes.llm.tokenizing import Part, keys_in
from samplewise.recipes.llm.windows import collate, documents_in

_USUAL_LENGTH = 512


class Corpus:
    """All of `--data`, as windows of tokens."""

    def __init__(self, run: sw.Run[Settings], config: Any, encoder: Encoder) -> None:
        settings, longest = run.settings, longest_example(run.settings, config)
        kind = StoredReader if run.facts.get("reading") == 2 else Reader
        columns = (settings.text_column,) if settings.text_column else settings.columns
        words = vocabulary_size(settings, config, encoder.tokenizer)
        reader = kind(encoder, columns, longest, words, settings.group_by)
        length = run.facts.get("window") or settings.max_length or min(_USUAL_LENGTH, longest or _USUAL_LENGTH)
        self._run, self._sources = run, sources_of(run)
        self._cache = TokenCache(cache_folder(settings.cache), reader, length)
        self._kept_rules: dict[Source, Rule | None] = {}

    def for_training(self) -> tuple[list[Part], list[Part]]:
        """Return each source's parts to train and to validate on, and have the run remember them."""
        run, weights = self._run, self._run.settings.weights
        if weights and len(weights) != len(self._sources):
            raise sw.UserError(
                f"--weights has {len(weights)} numbers for {len(self._sources)} sources; give one for each of --data"
            )
        training, validation = self._alike(
            [(source, name) for name in ("train", "validation") for source in self._sources]
        )
        for source, trained, validated in zip(self._sources, training, validation, strict=True):
            parts = {"train": trained, "validation": validated}
            _describe(source, parts if source.has_own("test") else parts | {"test": self._part(source, "test")})
            if not trained.scored:
                raise sw.UserError(
                    f"{source.path} leaves nothing to train on; give more, or lower --validation-share and --test-share"
                )
        run.remember(
            tokens=[part.tokens for part in training],
            checksums=[part.checksum for part in training],
            chats=any("chats" in part.examples for part in training),
            stops=run.facts.get("stops", sorted({stop for part in training for stop in part.stops})),
            hold_outs=[part.rule for part in training],
            trained_lines=[part.trained_lines for part in training],
            window=training[0].length,
        )
        return training, [part for part in validation if part.scored]

    def to_score(self) -> list[Part]:
        run, wanted = self._run, [(source, self._split_to_score(source)) for source in self._sources]
        [parts] = self._alike(wanted)
        if not any(part.scored for part in parts):
            turn_to_training_split(run, self._sources)
            return self.to_score()
        for (source, name), part in zip(wanted, parts, strict=True):
            _describe(source, {name: part})
        return [part for part in parts if part.scored]

    def batches(
        self, parts: Sequence[Part], weights: Sequence[float] = (), *, marks_openings: bool = False
    ) -> sw.Batches:
        settings, length = self._run.settings, parts[0].length
        windows: Any
        if len(weights) > 1:
            windows = sw.mix([sw.Tokens([part.file], length) for part in parts], weights=weights)
        else:
            windows = sw.Tokens([part.file for part in parts], length)
        shared = parts[0].shared * (len(parts) == 1 and settings.separate_documents and not settings.dropout)
        own = max((part.tokens - shared * part.documents) / part.windows for part in parts)
        joining = partial(collate, separate=settings.separate_documents, marks_openings=marks_openings)
        # A stored run's dropout depends on the micro-batches that it began with.
        size = (
            settings.micro_batch
            if settings.dropout and "reading" in self._run.facts
            else settings.per_pass(self._run.device, own, shared)
        )
        return self._run.batches(windows, micro_size=size, collate=joining)

    def _split_to_score(self, source: Source) -> str:
        split, self._kept_rules[source] = source.split_to_score(
            self._run,
            lambda: self._is_known(source),
            lambda: keys_in(source.files("train"), self._cache.reader),
        )
        return split

    def _is_known(self, source: Source) -> bool:
        try:
            return self._part(source, "train").checksum in self._run.facts["checksums"]
        except sw.UserError:  # new data need not have the groups that a cut takes
            if self._run.settings.group_by and "data" in self._run.given:
                return False
            raise

    def _alike(self, wanted: list[tuple[Source, str]]) -> list[list[Part]]:
        """Return these parts in windows of one length, a list for each name."""
        parts = [self._part(*each) for each in wanted]
        if len({part.length for part in parts}) > 1:
            self._cache.length = max(part.length for part in parts)
            parts = [self._part(*each) for each in wanted]
        return [parts[start : start + len(self._sources)] for start in range(0, len(parts), len(self._sources))]

    def _part(self, source: Source, name: str) -> Part:
        if name == "all" or source.has_own(name):
            return self._cache.parts(source.files(name))["train"]
        return self._cache.parts(source.files(name), source.shares, self._kept_rules.get(source))[name]


def first_documents(part: Part) -> Iterator[Encoded]:
    return documents_in(np.load(part.file, mmap_mode="r")[: 4 * part.length])


def _describe(source: Source, parts: dict[str, Part]) -> None:
    facts = {name: _described(part, source.files(name)) for name, part in parts.items()}
    # Parts that were cut from the same files share their bad rows.
    left_out = sum({part.file.parent: part.left_out for part in parts.values()}.values())
    window = f"{next(iter(parts.values())).length:,} tokens"
    say_read(source.path, facts | {"window": window, "left out": counted(left_out, "rows") if left_out else ""})


def _described(part: Part, files: list[Path]) -> str:
    if not part.tokens:
        return ""
    kinds = "".join(f", {count:,} {kind}" for kind, count in part.examples.items() if kind != "text files")
    scored = f", {part.scored:,} tokens in the loss" if part.examples.keys() & {"chats", "completions"} else ""
    return counted(part.tokens, "tokens", files) + kinds + scored
