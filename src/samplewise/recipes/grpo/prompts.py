"""The rows to answer."""

from typing import Any, NamedTuple

import numpy as np

import samplewise as sw
from samplewise.integrations.huggingface import Chat, Encoder
from samplewise.recipes._shared.language.loading import longest_example, vocabulary_size
from samplewise.recipes._shared.language.prompts import CHAT_COLUMNS, QUESTION_COLUMNS, check_tokens, prompt_of
from samplewise.recipes._shared.language.rows import Row, values_of
from samplewise.recipes._shared.language.splits import Table
from samplewise.recipes.grpo.settings import Settings

_LAYOUTS = [(name,) for name in ("prompt", *CHAT_COLUMNS, *QUESTION_COLUMNS, "problem")]


class Prompt(NamedTuple):
    place: str
    given: str | list[dict[str, Any]]
    """A text to continue, or messages to answer."""
    tokens: np.ndarray
    row: Row


def prompts_of(run: sw.Run[Settings], config: Any, encoder: Encoder) -> Table[Prompt]:
    settings = run.settings
    layouts, longest = [settings.columns] if settings.columns else _LAYOUTS, longest_example(settings, config)
    words = vocabulary_size(settings, config, encoder.tokenizer)

    def parse(place: str, row: Row) -> tuple[Any, Prompt]:
        (name,), values = values_of(row, layouts)
        given = prompt_of(name, values, is_chat=name != "prompt" and not settings.columns)
        chat = None if isinstance(given, str) else Chat.of(given, row=values)
        if chat is not None and (not chat.messages or chat.messages[-1]["role"] == "assistant"):
            raise sw.UserError(f"{name} does not end in a message to answer; move the answer to another column")
        tokens = np.array(encoder.prompt(chat or str(given)), np.int32)
        check_tokens(tokens, longest and longest - 1, words)
        return given, Prompt(place, given if chat is None else chat.messages, tokens, row)

    return Table(run, "prompts", layouts, parse)
