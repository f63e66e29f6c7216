"""Chats as OpenAI, ShareGPT and Alpaca write them, in the one form that chat templates take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import samplewise as sw
from samplewise.formats.limits import parse_json

Message = dict[str, Any]

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")
_HALF_PAIR = re.compile("[\ud800-\udfff]")


class Chat(NamedTuple):
    """The assistant's messages count in the loss, except in the first `prompt` messages, or with a `weight` of 0."""

    messages: list[Message]
    prompt: int = 0
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}
    """Further variables of the template, such as `enable_thinking`."""

    @classmethod
    def of(cls, prompt: Sequence[Any], rest: Sequence[Any] = (), row: Mapping[str, Any] | None = None) -> "Chat":
        """Read messages in any of the usual forms. `row` may add `system`, `tools` and `chat_template_kwargs`."""
        row = row or {}
        messages = [_message(each, f"message {number}") for number, each in enumerate([*prompt, *rest], 1)]
        if (system := row.get("system") or row.get("system_prompt")) and text_in(system, "system").strip():
            if not messages or messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif system.strip() != messages[0]["content"].strip():
                raise sw.UserError("its system column differs from its system message; remove one of them")
        tools = [_tool(each) for each in nested(row.get("tools") or row.get("functions") or [], list, "tools")]
        options = nested(row.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
        return cls(messages, len(messages) - len(rest), tools or None, options)

    def answers(self) -> list[int]:
        """Return the numbers of the messages that count in the loss."""
        return [
            number
            for number, message in enumerate(self.messages)
            if message["role"] == "assistant" and number >= max(1, self.prompt) and message.get("weight", 1)
        ]


def nested(value: Any, kind: type, name: str) -> Any:
    """A cell of a CSV file holds a list or an object as JSON text, and so may a column of Parquet."""
    value = parse_json(value, name) if isinstance(value, str) else value
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise sw.UserError(f"{name}: {value!r:.60} is not {wanted}; write it in JSON")
    return value


def text_in(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise sw.UserError(f"{name} is {value!r:.60}, not text; write it in quotes")
    if not value.isascii() and _HALF_PAIR.search(value):
        raise sw.UserError(f"{name} holds half of a surrogate pair, which is not a character; remove it")
    return value


def _message(given: Any, name: str) -> Message:
    given = nested(given, dict, name) if isinstance(given, str) and given.startswith("{") else given
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    calls = nested(message.pop("tool_calls", None) or [], list, f"{name}: tool_calls")
    calls = calls + ([message.pop("function_call")] if "function_call" in message else [])
    if not isinstance(role, str) or not role.strip() or (content is None and not calls):
        raise sw.UserError(f'{name} lacks a role or a content; write it as in {{"role": "user", "content": "Hi"}}')
    role = _ROLES.get(speaker := role.strip().lower(), speaker)
    thoughts = [text_in(each, name) for key in REASONING_NAMES if (each := message.pop(key, None))][:1]
    if speaker == "function_call":
        called = parse_json(content, name) if isinstance(content, str) else content
        calls, content = called if isinstance(called, list) else [called], None
    elif isinstance(content, list) and (role != "tool" or all(_kind_of(part) in _TEXT_PARTS for part in content)):
        thoughts += [_part(part, name) for part in content if _kind_of(part) in _REASONING_PARTS]
        content = "".join(_part(part, name) for part in content if _kind_of(part) not in _REASONING_PARTS)
    if message.pop("train", True) is False:
        message["weight"] = 0
    if message.get("weight", 1) not in (0, 1):
        raise sw.UserError(f"{name} has the weight {message['weight']!r:.20}; give 1 to train on it, or 0 not to")
    if role != "tool" or not isinstance(content, dict | list):
        content = text_in("" if content is None else content, name)
    message |= {"role": role, "content": content} | dict.fromkeys(
        REASONING_NAMES if thoughts else (), "".join(thoughts)
    )
    return message | ({"tool_calls": [_call(each, name) for each in calls]} if calls else {})


def _kind_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else "text" if isinstance(part, str) else None


def _part(part: Any, name: str) -> str:
    if (kind := _kind_of(part)) not in (*_TEXT_PARTS, *_REASONING_PARTS):
        raise sw.UserError(f"{name} has a part of type {kind!r:.30}, and only text is trained on; remove the row")
    values = [part] if isinstance(part, str) else (part.get(key) for key in ("text", "value", "content", kind))
    return text_in(next((value for value in values if value is not None), None), name)


def _call(given: Any, name: str) -> dict[str, Any]:
    call = nested(given, dict, f"{name}: a tool call")
    function = nested(call.get("function") or call, dict, f"{name}: a tool call")
    arguments = nested(function.get("arguments") or function.get("parameters") or {}, dict, f"{name}: the arguments")
    function = {"name": text_in(function.get("name"), f"{name}: the tool's name"), "arguments": arguments}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}


def _tool(given: Any) -> dict[str, Any]:
    tool: dict[str, Any] = nested(given, dict, "tools")
    return tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool}
