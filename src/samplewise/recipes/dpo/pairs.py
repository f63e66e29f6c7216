"""Pairs of answers, in the layouts of TRL and LLaMA-Factory."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samplewise as sw
from samplewise.integrations.huggingface import Chat, Document, Encoded, Encoder
from samplewise.integrations.huggingface.trees import in_common
from samplewise.recipes._shared.language.loading import longest_example, vocabulary_size
from samplewise.recipes._shared.language.prompts import (
    CHAT_COLUMNS,
    QUESTION_COLUMNS,
    as_messages,
    check_tokens,
    filled,
    prompt_of,
)
from samplewise.recipes._shared.language.rows import Layout, Row, values_of
from samplewise.recipes._shared.language.splits import Table
from samplewise.recipes.dpo.settings import Settings

_ANSWERS = ("chosen", "rejected")
_LAYOUTS: tuple[Layout, ...] = (*((name, *_ANSWERS) for name in (*CHAT_COLUMNS, "prompt", *QUESTION_COLUMNS)), _ANSWERS)


class Pair(NamedTuple):
    chosen: Encoded
    rejected: Encoded
    is_chat: bool

    @property
    def tokens(self) -> int:
        """How many the model computes."""
        return len(self.chosen.tokens) + len(self.rejected.tokens) - in_common(self.chosen.tokens, self.rejected.tokens)


def pairs_of(run: sw.Run[Settings], config: Any, encoder: Encoder) -> Table[Pair]:
    settings = run.settings
    layouts = (settings.columns,) if settings.columns else _LAYOUTS
    limits = longest_example(settings, config), vocabulary_size(settings, config, encoder.tokenizer)

    def parse(_: str, row: Row) -> tuple[Any, Pair]:
        layout, values = values_of(row, layouts)
        prompt, answers = _divided(layout, values, asks=not settings.columns and layout[0] in QUESTION_COLUMNS)
        chosen, rejected = encoder.encode([_document(encoder, prompt, answer, values) for answer in answers])
        for each in (chosen, rejected):
            check_tokens(each.tokens, *limits)
        return prompt, Pair(chosen, rejected, not isinstance(prompt, str))

    return Table(run, "pairs", layouts, parse)


def collate(padded: sw.pad, pairs: Sequence[Pair]) -> dict[str, Tensor]:
    """Each tensor has the shape [pairs, 2, tokens], with the chosen answer first."""
    rows = [
        {name: torch.from_numpy(each) for name, each in side.as_example().items()}
        for pair in pairs
        for side in pair[:2]
    ]
    return {name: each.unflatten(0, (-1, 2)) for name, each in padded(rows).items()}


def _divided(layout: Layout, row: Row, *, asks: bool) -> tuple[Any, list[Any]]:
    """Return the prompt, and the two answers without it."""
    answers = [row[name] for name in layout[-2:]]
    if answers[0] == answers[1]:
        raise sw.UserError("the chosen answer is the rejected one; remove the row")
    is_chat = not all(isinstance(each, str) for each in answers)
    common = _in_common(*answers)
    # UltraFeedback has the whole chat in each answer, and its question once more as a text.
    if len(layout) == 3 and not (is_chat and common and not isinstance(row[layout[0]], list)):
        prompt = prompt_of(layout[0], row, is_chat=is_chat or asks)
        repeated = len(prompt) * all(isinstance(each, list) and each[: len(prompt)] == prompt for each in answers)
        return prompt, [each[repeated:] if repeated else each for each in answers]
    if not common:
        raise sw.UserError("the two answers begin differently, and the row has no prompt; add one")
    return answers[0][:common], [each[common:] for each in answers]


def _in_common(chosen: Any, rejected: Any) -> int:
    if isinstance(chosen, str) and isinstance(rejected, str):
        return max(0, commonprefix([chosen[:-1], rejected[:-1]]).rfind(" "))  # whole words; a space begins the next
    if isinstance(chosen, list) and isinstance(rejected, list):
        pairs = [*zip(chosen, rejected, strict=False)]
        return next((place for place, (one, other) in enumerate(pairs) if one != other), max(0, len(pairs) - 1))
    return 0


def _document(encoder: Encoder, prompt: Any, answer: Any, row: Row) -> Document:
    if isinstance(prompt, str):
        return encoder.text(prompt + filled(answer, "an answer"), len(prompt))
    document, *others = encoder.chat(Chat.of(prompt, as_messages(answer), row))
    if others:
        raise sw.UserError(
            "the chat template rewrites the turns of this answer; keep one turn, or give --chat-template"
        )
    return document
