"""What the files hold: prose, texts, prompts with completions, and chats."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from samplewise.formats.bad_items import BadItems
from samplewise.formats.text import read_lines
from samplewise.integrations.huggingface import Chat, Document, Encoder
from samplewise.recipes._shared.language.prompts import (
    CHAT_COLUMNS,
    QUESTION_COLUMNS,
    as_messages,
    check_tokens,
    filled,
    prompt_of,
)
from samplewise.recipes._shared.language.rows import Layout, Row, at, group_of, has_rows, read_rows, values_of
from samplewise.runs.migrations import language as version_2

Kind = Literal["texts", "completions", "chats"]

_PIECE = 1 << 16
# Tokenizers begin a word with the space before it, so a cut there changes no token.
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
# The best first: a table of chats often has a column of prompts too.
_LAYOUTS: tuple[Layout, ...] = (
    *((name,) for name in CHAT_COLUMNS),
    ("prompt", "completion"),
    *(("instruction", "output"), ("instruction", "response"), ("question", "answer")),
    ("text",),
)


class Prose(NamedTuple):
    """A piece of a text file, which may be larger than memory."""

    text: str
    opens: bool = True
    closes: bool = True

    @property
    def size(self) -> int:
        return len(self.text)

    def lines(self) -> Iterator[str]:
        return filter(None, self.text.split("\n"))


class Example(NamedTuple):
    place: str
    kind: Kind
    size: int
    """About how many characters it has."""
    question: str
    """What the model is given."""
    documents: Callable[[], list[Document]]
    group: str = ""


@dataclass(frozen=True)
class Reader:
    encoder: Encoder
    columns: Layout
    longest: int | None
    """The most tokens in a chat or a completion."""
    words: int
    group_by: str | None = None

    splits_in_order = False

    def read(self, files: Sequence[Path], bad: BadItems) -> Iterator[Prose | Example]:
        """A text file is one document. In a table, each row is."""
        for file in files:
            if not has_rows(file):
                yield from _prose(file)
                continue
            for place, row in read_rows(file, self.layouts, bad):
                with at(place, bad):
                    yield self.example(place, *values_of(row, self.layouts))._replace(
                        group=group_of(row, self.group_by)
                    )

    @property
    def layouts(self) -> Sequence[Layout]:
        return (self.columns,) if self.columns else _LAYOUTS

    def example(self, place: str, layout: Layout, row: Row) -> Example:
        answer = row[layout[-1]]
        if len(layout) == 1 and layout[0] not in CHAT_COLUMNS and not isinstance(answer, list):
            text = filled(answer, layout[0])
            return Example(place, "texts", len(text), text, lambda: [self.encoder.text(text)])
        is_question = not self.columns and layout[0] in QUESTION_COLUMNS
        prompt = prompt_of(layout[0], row, is_chat=is_question or isinstance(answer, list))
        if isinstance(prompt, str):
            text = prompt + filled(answer, layout[1])
            return Example(place, "completions", len(text), prompt, lambda: [self.encoder.text(text, len(prompt))])
        chat = Chat.of([], prompt, row) if len(layout) == 1 else Chat.of(prompt, as_messages(answer), row)
        question = repr(
            [(message["role"], message["content"]) for message in chat.messages[: max([0, *chat.answers()])]]
        )
        size = sum(len(message["content"]) for message in chat.messages)
        return Example(place, "chats", size, question, partial(self.encoder.chat, chat))

    def encode(self, documents: list[Document]) -> Iterator[Any]:
        return self.encoder.encode(documents)

    def check(self, document: Document, tokens: np.ndarray) -> None:
        check_tokens(tokens, None if document.answers is None else self.longest, self.words)


class StoredReader(Reader):
    """For a run of format version 2, which keeps the tokens and the split that it began with."""

    splits_in_order = True

    @property
    def layouts(self) -> Sequence[Layout]:
        return (self.columns,) if self.columns else version_2.LAYOUTS

    def example(self, place: str, layout: Layout, row: Row) -> Example:
        def render(messages: list[Any], tools: Any, to_answer: bool) -> str:
            return self.encoder.template.render(Chat(messages, tools=tools), messages, to_answer=to_answer)

        kind, size, lay_out = version_2.example(layout, row, self.encoder.tokenizer, render)
        return Example(place, kind, size, "", lambda: [Document(*each) for each in lay_out()])

    def encode(self, documents: list[Document]) -> Iterator[Any]:
        return version_2.encode(documents, self.encoder.tokenizer)

    def check(self, document: Document, tokens: np.ndarray) -> None:
        """Long examples went on in the next window."""


def _prose(file: Path) -> Iterator[Prose]:
    lines, size, opens = [], 0, True
    for line in read_lines(file, normalize=False):
        lines.append(f"{line}\n")
        if (size := size + len(line) + 1) > _PIECE:
            text, start = "".join(lines), 0
            while len(text) - start > _PIECE:
                found = _LAST_WORD_BREAK.match(text, start, start + _PIECE)
                stop = found.end() if found else start + _PIECE
                yield Prose(text[start:stop], opens=opens, closes=False)
                start, opens = stop, False
            lines, size = [text[start:]], len(text) - start
    if (rest := "".join(lines)).strip() or not opens:
        yield Prose(rest, opens=opens)
