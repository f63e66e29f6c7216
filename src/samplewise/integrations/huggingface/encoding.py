"""Texts, completions and chats as tokens, with the tokens that count in the loss."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from samplewise.integrations.huggingface.chats import ChatTemplate
from samplewise.integrations.huggingface.messages import Chat

# One of these begins no token together with the text that follows it.
_ANCHORS = ("\n", "0", "\N{SECTION SIGN}", "a")


class Document(NamedTuple):
    text: str
    answers: tuple[tuple[int, int], ...] | None = None
    """The ranges of characters that count in the loss, unless all do."""
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    """Tokens around the text. A chat's template writes its own."""


class Encoded(NamedTuple):
    tokens: np.ndarray
    is_scored: np.ndarray

    def as_example(self) -> dict[str, np.ndarray]:
        tokens = self.tokens.astype(np.int64)
        return {"input_ids": tokens, "labels": np.where(self.is_scored, tokens, -100)}


class Encoder:
    """Makes documents, and then their tokens. `ends` are the model's end tokens, if it has more than the tokenizer's.

    A chat whose text would not hold all that it says raises `sw.UserError`. A template that prints the date prints
    `today`, so that a run's tokens do not change overnight.
    """

    def __init__(self, tokenizer: Any, ends: Collection[int] = (), today: date | None = None) -> None:
        self.tokenizer, self.today = tokenizer, today or date.today()
        self.ends = {tokenizer.eos_token_id, *(end for end in ends if 0 <= end < len(tokenizer))}
        self.stops = set(self.ends)
        """The tokens at which generation must stop: those, and each that has ended an answer so far."""
        self.template = ChatTemplate(tokenizer, tokenizer.convert_ids_to_tokens(sorted(self.ends)), self.today)
        first = tokenizer("a").input_ids[:1]
        self._start: tuple[int, ...] = (*first,) if first == [tokenizer.bos_token_id] else ()
        self._start_text, self._end_text = tokenizer.bos_token, tokenizer.eos_token

    def text(self, text: str, prompt: int | None = None, *, opens: bool = True, closes: bool = True) -> Document:
        """Its first `prompt` characters do not count in the loss. A long text may come in pieces."""
        has_start = not opens or (self._start and text.startswith(self._start_text))
        has_end = not closes or text.rstrip().endswith(self._end_text)
        text = text.rstrip() if closes and has_end else text
        answers = None if prompt is None else ((prompt, len(text)),)
        return Document(
            text, answers, () if has_start else self._start, () if has_end else (self.tokenizer.eos_token_id,)
        )

    def chat(self, chat: Chat) -> list[Document]:
        """Return one document, or several if the template rewrites the past, as by dropping earlier reasoning."""
        documents: list[Document] = []
        for asked, answer, stop in self.template.turns(chat):
            earlier = documents.pop().answers if documents and asked.startswith(documents[-1].text) else ()
            documents.append(Document(asked + answer, (*(earlier or ()), (len(asked), len(asked) + len(answer)))))
            self.stops.add(self.tokenizer.convert_tokens_to_ids(stop))
        return documents

    def prompt(self, given: str | Chat) -> list[int]:
        """Return the tokens from which the model continues a text, or answers a chat."""
        document = self.text(given, closes=False) if isinstance(given, str) else Document(self.template.asked(given))
        return [*document.before, *self._ids(document.text)] or [self.tokenizer.eos_token_id]

    def encode(self, documents: Sequence[Document]) -> Iterator[Encoded]:
        for document, encoding in zip(documents, self._encodings([each.text for each in documents]), strict=True):
            ids, edges = encoding.ids, [edge for answer in document.answers or () for edge in answer]
            cuts = [_cut(encoding, edge, len(ids)) if edge < len(document.text) else len(ids) for edge in edges]
            if None in cuts:
                ids, cuts = self._in_pieces(document.text, edges)
            tokens = np.array([*document.before, *ids, *document.after], np.int32)
            is_scored = np.full(len(tokens), document.answers is None)
            own = is_scored[len(document.before) :]
            own[len(ids) :] = True
            for start, stop in zip(cuts[::2], cuts[1::2], strict=True):
                own[start:stop] = True
            yield Encoded(tokens, is_scored)

    def _in_pieces(self, text: str, edges: list[int]) -> tuple[list[int], list[Any]]:
        """A token would span an answer's start, as after a prompt that ends in a space. No such token is ever sent."""
        ids, cuts = self._ids(text[: edges[0]]), []
        for start, stop in pairwise([*edges, len(text)]):
            cuts.append(len(ids))
            ids += self._continuing(text[start:stop])
        return ids, cuts

    def _continuing(self, text: str) -> list[int]:
        """Some tokenizers put a space before a text that stands alone."""
        for anchor in _ANCHORS if text else ():
            alone, both = self._ids(anchor), self._ids(anchor + text)
            if both[: len(alone)] == alone and len(both) > len(alone):
                return both[len(alone) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._encodings([text])[0].ids
        return ids

    def _encodings(self, texts: list[str]) -> Any:
        # The wrapper of transformers would copy every field into lists. The call in `__init__` has cleared truncation.
        return self.tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)


def _cut(encoding: Any, character: int, count: int) -> int | None:
    """Return how many tokens lie before this character, or None if no token ends there."""
    if not character:
        return 0
    if (token := encoding.char_to_token(character - 1)) is None or encoding.token_to_chars(token)[1] != character:
        return None
    while token < count and encoding.token_to_chars(token)[0] < character:  # a character may take several tokens
        if encoding.token_to_chars(token)[1] > character:
            return None
        token += 1
    return int(token)
