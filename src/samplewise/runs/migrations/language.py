"""How format version 2 made tokens of the `llm` recipe's rows. A stored run must find the same windows again."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson

from samplewise.errors import UserError

LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"), ("text",))
Document = tuple[str, Any, tuple[int, ...], tuple[int, ...]]
"""The text, the ranges of its answers, and the tokens before and after it."""
Render = Callable[[list[Any], Any, bool], str]
"""Lays out messages and tools, to be answered or not."""
Kind = Literal["texts", "completions", "chats"]


def example(
    layout: Sequence[str], row: Mapping[str, Any], tokenizer: Any, render: Render
) -> tuple[Kind, int, Callable[[], list[Document]]]:
    """Return the row's kind, its size, and what lays it out."""
    values = [row[name] for name in layout]
    if layout[0] in ("messages", "conversations"):
        values = [*map(_parsed, values)]
    if all(isinstance(value, list) for value in values):
        messages, tools = [_message(each) for value in values for each in value], _parsed(row.get("tools")) or None
        first = max(1, len(messages) - len(values[-1]))
        answers = [number for number in range(first, len(messages)) if messages[number]["role"] == "assistant"]
        _require(answers)
        size = 1 + sum(len(message["content"]) for message in messages)
        return "chats", size, lambda: _chat(messages, answers, tools, render)
    text = "".join(map(_text, values))
    _require(values[-1].strip())

    def lay_out() -> list[Document]:
        first = tokenizer("a").input_ids[0]
        ranges = ((len(values[0]), len(text)),) if len(values) > 1 else None
        return [(text, ranges, (first,) * (first == tokenizer.bos_token_id), (tokenizer.eos_token_id,))]

    return "completions" if len(values) > 1 else "texts", len(text), lay_out


def first_day(run: Path) -> date | None:
    """Version 2 kept no date for a template to print, but TensorBoard's files are named for when they were begun."""
    stamps = [re.findall(r"\.(\d{1,10})\.", file.name) for file in run.glob("tensorboard/events.out.tfevents.*")]
    return min((date.fromtimestamp(int(found[0])) for found in stamps if found), default=None)


def encode(documents: Sequence[Document], tokenizer: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A token counted if it ended inside an answer."""
    encodings = tokenizer.backend_tokenizer.encode_batch([each[0] for each in documents], add_special_tokens=False)
    for (_, answers, before, after), encoding in zip(documents, encodings, strict=True):
        tokens = np.array([*before, *encoding.ids, *after], np.int32)
        is_scored, ends = np.ones(len(tokens), bool), np.array([end for _, end in encoding.offsets])
        if answers is not None:
            inside = [(start < ends) & (ends <= stop) for start, stop in answers]
            is_scored[len(before) : len(before) + len(ends)] = np.any(inside, axis=0)
        yield tokens, is_scored


def _chat(messages: list[Any], answers: list[int], tools: Any, render: Render) -> list[Document]:
    documents: list[Document] = []
    for number in answers:
        asked, answered = render(messages[:number], tools, True), render(messages[: number + 1], tools, False)
        earlier = documents.pop()[1] if documents and answered.startswith(documents[-1][0]) else ()
        documents.append((answered, (*earlier, (len(commonprefix([asked, answered])), len(answered))), (), ()))
    return documents


def _message(given: Any) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    _require(isinstance(role, str) and (content is not None or "tool_calls" in message))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text")) for part in content)
    role = {"human": "user", "gpt": "assistant"}.get(role.lower(), role.lower())
    return message | {"role": role, "content": _text("" if content is None else content)}


def _text(value: Any) -> str:
    _require(isinstance(value, str) and value == value.encode(errors="ignore").decode())
    return str(value)


def _parsed(value: Any) -> Any:
    try:
        value = orjson.loads(value) if isinstance(value, str) else value
    except ValueError:
        _require(False)
    _require(isinstance(value, list | None))
    return value


def _require(condition: object) -> None:
    if not condition:
        raise UserError("this run's release could not read the row; restore the data, or start a new run")
