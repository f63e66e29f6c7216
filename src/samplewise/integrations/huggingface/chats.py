"""Laying a chat out with any template, and checking that the text says what the chat says.

An answer is always trained after the very text from which the model would be asked for it. Templates differ in what
they take and in what they drop, so no template is known by name: a chat is tried in a few spellings, and each result is
checked.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from datetime import date
from functools import cache, reduce
from itertools import chain, combinations
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

import samplewise as sw
from samplewise.integrations.huggingface.messages import REASONING_NAMES, Chat, Message

_MARK, _OTHER_MARK, _HIDDEN_END = "Zq7Mark7qZ", "Zq8Mark8qZ", "Zq9Think9qZ"
_OPEN, _CLOSE = "<think>", "</think>"
_SWITCHES = re.compile(r"</?think>|/no_think|/think|/system_override")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_EMPTY_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>\s*")
_UNFINISHED_WORD = re.compile(r"<[^>]*$|\[[^\]]*$|\w+$")


class Turn(NamedTuple):
    asked: str
    answer: str
    stop: str
    """The token that ends the answer."""


class ChatTemplate:
    """`ends` are the tokens at which the model is known to stop. A template that prints the date prints `today`."""

    def __init__(self, tokenizer: Any, ends: Collection[str], today: date) -> None:
        self._tokenizer, self._today = tokenizer, today
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special, self._ends = tuple(sorted({*special, *ends}, key=len, reverse=True)), _any_of(ends)
        self._next_turn = cache(self._find_next_turn)

    def turns(self, chat: Chat) -> list[Turn]:
        """Return each answer that counts in the loss."""
        if not (numbers := chat.answers()):
            raise sw.UserError("the chat has no answer to learn from; add a reply whose role is 'assistant'")
        turns: list[Turn] = self._in_any_spelling(chat, lambda each: [self._turn(each, number) for number in numbers])
        return turns

    def asked(self, chat: Chat) -> str:
        """Return the text from which the model answers the whole chat."""
        text: str = self._in_any_spelling(chat, lambda each: self._asked(each, len(each.messages)))
        return text

    def usual_stop(self) -> str:
        return self.turns(Chat([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]))[0].stop

    def _in_any_spelling(self, chat: Chat, lay_out: Callable[[Chat], Any]) -> Any:
        try:
            return lay_out(chat)
        except sw.UserError:
            fitting = [change for change in _SPELLINGS if change(chat) != chat]
            for changes in chain.from_iterable(combinations(fitting, size) for size in (1, 2, 3)):
                try:
                    return lay_out(reduce(lambda so_far, change: change(so_far), changes, chat))
                except sw.UserError:
                    continue
            raise

    def render(self, chat: Chat, messages: list[Message], *, to_answer: bool = False) -> str:
        fixed = {"tools": chat.tools, "add_generation_prompt": to_answer, "tokenize": False}
        try:
            source = _dated(self._tokenizer.get_chat_template(tools=chat.tools), self._today)
            return str(
                self._tokenizer.apply_chat_template(messages, **{**chat.options, **fixed, "chat_template": source})
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise sw.UserError(
                f"the chat template fails ({error!s:.200}); correct the chat, or give --chat-template"
            ) from error

    def _asked(self, chat: Chat, number: int) -> str:
        earlier = [_shown(message) for message in chat.messages[:number]]
        asked = self.render(chat, earlier, to_answer=True)
        tools = (each.get("function", each) for each in chat.tools or ())
        held = [("the tools", str(tool.get("name", ""))) for tool in tools if isinstance(tool, dict)]
        learned = chat.answers()  # each of these is checked where it is the answer, and may be shortened afterwards
        for place, message in enumerate(earlier):
            shown = message | {"content": ""} if place in learned else message
            held += [(f"{what} of message {place + 1}", text) for what, text in _held(shown, is_answer=False)]
        if lost := _first_lost(held, asked):
            raise _left_out(*lost)
        return asked

    def _turn(self, chat: Chat, number: int) -> Turn:
        asked, earlier = self._asked(chat, number), [_shown(message) for message in chat.messages[:number]]
        answered = self.render(chat, [*earlier, chat.messages[number]]).replace(_HIDDEN_END, _CLOSE)
        message = _shown(chat.messages[number])
        held = [(f"{what} of message {number + 1}", text) for what, text in _held(message, is_answer=True)]
        if not held:
            raise sw.UserError(f"message {number + 1} is an empty answer; fill it in, or give it the weight 0")
        answer = answered[len(asked) :] if answered.startswith(asked) else self._answer(chat, earlier, number)
        if _is_thinking(asked) and _CLOSE not in answer:
            answer = f"\n{_CLOSE}\n\n{answer}"
        if lost := _first_lost(held, answer):
            raise _left_out(*lost)
        # What follows the end, such as a second end token or the next turn's header, is not the assistant's.
        for end in self._ends.finditer(answer):
            if not _first_lost(held, answer[: end.end()]):
                return Turn(asked, answer[: end.end()], end[1])
        if answer.rstrip().endswith(self._special):
            return Turn(asked, answer, next(filter(answer.rstrip().endswith, self._special)))
        gap, stop = self._next_turn("tool" if "tool_calls" in message else "user")
        return Turn(asked, answer + gap * (not answer.endswith(gap)) + stop, stop)

    def _answer(self, chat: Chat, earlier: list[Message], number: int) -> str:
        """The template writes the past differently once it is answered, so only what follows it can be compared."""
        content = earlier[-1]["content"]
        marked = [*earlier[:-1], earlier[-1] | {"content": [_text_part(_MARK)] if _has_parts(content) else _MARK}]
        asked = self.render(chat, marked, to_answer=True).rpartition(_MARK)[2]
        _, mark, answered = self.render(chat, [*marked, chat.messages[number]]).rpartition(_MARK)
        answered = answered.replace(_HIDDEN_END, _CLOSE)
        if mark and answered.startswith(asked):
            return answered[len(asked) :]
        header = len(_UNFINISHED_WORD.sub("", commonprefix([asked, answered])))
        begun, answer = asked[header:], answered[header:]
        if mark and _is_thinking(asked):
            return answer.lstrip().removeprefix(_OPEN).lstrip()
        thinks = REASONING_NAMES[0] in chat.messages[number] or _CLOSE in _EMPTY_THOUGHT.sub("", answer, count=1)
        if mark and (not begun.strip() or (re.search("think|thought", begun) and not thinks)):
            return answer[empty.end() :] if (empty := _EMPTY_THOUGHT.match(answer)) else answer
        raise sw.UserError(
            f"the chat template asks for message {number + 1} with {begun!r:.60}, but writes it as {answer!r:.60}; "
            "give the row chat_template_kwargs that agree with its answer, or give --chat-template"
        )

    def _find_next_turn(self, role: str) -> tuple[str, str]:
        """A template with no end of a turn stops at the token that opens the next one, or else at the text's end."""
        turns = ("user", "Hi"), ("assistant", _MARK), (role, _OTHER_MARK)
        messages = [{"role": speaker, "content": content} for speaker, content in turns]
        try:
            between = self.render(Chat(messages), messages).partition(_MARK)[2].partition(_OTHER_MARK)[0]
        except sw.UserError:
            between = ""
        opener = next(filter(between.lstrip().startswith, self._special), None)
        return ("", self._tokenizer.eos_token) if opener is None else (between[: between.index(opener)], opener)


@cache
def _dated(source: str, today: date) -> str:
    """The library passes a template no functions of ours, so its calls of the clock are replaced in the source."""
    return _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), source)


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile(rf"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})\s*")


def _is_thinking(asked: str) -> bool:
    return asked.rstrip().endswith(_OPEN)


def _held(message: Message, *, is_answer: bool) -> Iterator[tuple[str, str]]:
    """Yield each text that must reach the model. Templates drop the reasoning of earlier answers on purpose."""
    content = message["content"]
    texts = [part["text"] for part in content] if _has_parts(content) else _leaves(content or "")
    for text in texts:
        kept = text if is_answer or message["role"] != "assistant" else text.rpartition(_CLOSE)[2]
        yield from (("the text", piece.strip()) for piece in _SWITCHES.split(kept) if piece.strip())
    if is_answer and (reasoning := message.get(REASONING_NAMES[0], "").strip()):
        yield "the reasoning", reasoning
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        texts = _leaves(json.loads(arguments) if isinstance(arguments, str) else arguments) or [
            call["function"]["name"]
        ]
        yield from (("the tool call", text.strip()) for text in texts)


def _leaves(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [leaf for key, each in value.items() if each is not None for leaf in (str(key), *_leaves(each))]
    if isinstance(value, list):
        return [leaf for each in value for leaf in _leaves(each)]
    return [str(value)] if isinstance(value, str | int) and not isinstance(value, bool) else []


def _first_lost(held: list[tuple[str, str]], text: str) -> tuple[str, str] | None:
    """A template may escape a text, or change its white space."""
    for what, piece in held:
        if piece not in text and not any(each and each in _letters(text) for each in _as_escaped(piece)):
            return what, piece
    return None


def _as_escaped(piece: str) -> Iterator[str]:
    yield from map(_letters, (piece, json.dumps(piece), json.dumps(piece, ensure_ascii=False)))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def _left_out(what: str, text: str) -> sw.UserError:
    return sw.UserError(
        f"the chat template leaves out {what} ({text!r:.40}); give --chat-template one that writes it, or remove it"
    )


def _shown(message: Message) -> Message:
    content = message["content"]
    return message | {"content": content.replace(_HIDDEN_END, _CLOSE)} if isinstance(content, str) else message


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in content)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _each_message(change: Callable[[Message], Message]) -> Callable[[Chat], Chat]:
    return lambda chat: chat._replace(messages=[*map(change, chat.messages)])


def _with_thinking_on(chat: Chat) -> Chat:
    thinks = any(REASONING_NAMES[0] in each or _CLOSE in str(each["content"]) for each in chat.messages)
    return chat._replace(options={"enable_thinking": True, "thinking": True, **chat.options}) if thinks else chat


@_each_message
def _with_reasoning_in_text(message: Message) -> Message:
    """The end of the reasoning is hidden from the template, which would cut there."""
    content, rest = message["content"], {key: value for key, value in message.items() if key not in REASONING_NAMES}
    if message["role"] != "assistant" or not isinstance(content, str):
        return message
    if reasoning := message.get(REASONING_NAMES[0]):
        content = f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n{content}"
    return rest | {"content": content.replace(_CLOSE, _HIDDEN_END)}


@_each_message
def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": [*map(as_text, message["tool_calls"])]} if "tool_calls" in message else message


def _with_short_ids(chat: Chat) -> Chat:
    """Mistral's templates want nine letters or digits, and others want each result's function by name."""
    messages, waiting = [], list[tuple[Any, dict[str, Any]]]()
    for number, message in enumerate(chat.messages):
        if calls := message.get("tool_calls"):
            renamed = [call | {"id": f"c{number:04}n{place:03}"} for place, call in enumerate(calls)]
            waiting = [(call.get("id"), new) for call, new in zip(calls, renamed, strict=True)]
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool" and waiting:
            place = next((place for place, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0)
            call = waiting.pop(place)[1]
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        messages.append(message)
    return chat._replace(messages=messages)


def _where(is_meant: Callable[[Message], Any], changes: Callable[[Message], Message]) -> Callable[[Chat], Chat]:
    return _each_message(lambda message: message | changes(message) if is_meant(message) else message)


_SPELLINGS: tuple[Callable[[Chat], Chat], ...] = (
    _with_thinking_on,
    _with_reasoning_in_text,
    _with_arguments_as_text,
    _with_short_ids,
    _where(lambda each: "tool_calls" in each and not each["content"], lambda _: {"content": None}),
    _where(lambda each: each["role"] == "developer", lambda _: {"role": "system"}),
    _where(lambda each: isinstance(each["content"], dict), lambda each: {"content": json.dumps(each["content"])}),
    _where(lambda each: isinstance(each["content"], str), lambda each: {"content": [_text_part(each["content"])]}),
)
