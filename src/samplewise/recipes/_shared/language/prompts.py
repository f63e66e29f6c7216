"""A row's prompt and answers, whichever layout they come in."""

from typing import Any

import numpy as np

import samplewise as sw
from samplewise.integrations.huggingface.messages import nested, text_in
from samplewise.recipes._shared.language.rows import Row

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# In these layouts a text is a user's message, not the beginning of a document.
QUESTION_COLUMNS = ("instruction", "question")
_OF_A_CHAT = ("system", "system_prompt", "tools", "history")


def prompt_of(name: str, row: Row, *, is_chat: bool = False) -> str | list[Any]:
    """Return the column as a text to continue, or as messages to answer."""
    value = row[name]
    if name in CHAT_COLUMNS or isinstance(value, list):
        messages: list[Any] = nested(value, list, name)
        return messages
    text = text_in(value, name)
    if not is_chat and not any(map(row.get, _OF_A_CHAT)):
        return text
    if name == "instruction" and (more := text_in(row.get("input", ""), "input")).strip():
        text = f"{text}\n{more}" if text else more
    history = nested(row.get("history") or [], list, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise sw.UserError('history is not a list of pairs; write it as in [["Hi", "Hello"]]')
    earlier = [
        {"role": role, "content": each}
        for pair in history
        for role, each in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, {"role": "user", "content": text}]


def as_messages(answer: Any) -> list[Any]:
    if isinstance(answer, list):
        return answer
    return [answer if isinstance(answer, dict) else {"role": "assistant", "content": answer}]


def filled(value: Any, name: str) -> str:
    if not (text := text_in(value, name)).strip():
        raise sw.UserError(f"{name} is empty; fill it in, or remove the row")
    return text


def check_tokens(tokens: np.ndarray, longest: int | None, words: int) -> None:
    if longest and len(tokens) > longest:
        raise sw.UserError(
            f"the example has {len(tokens):,} tokens, and the limit is {longest:,}; "
            "shorten it, or raise --max-length if the model's context allows"
        )
    if len(tokens) and tokens.max() >= words:
        raise sw.UserError(f"the text holds token {tokens.max()}, which the model lacks; name it in --special-tokens")
