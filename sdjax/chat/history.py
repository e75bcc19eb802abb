"""Fits a conversation with tools and reasoning to a model's chat template, by moving and joining its messages."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sdjax.chat.abilities import Abilities
from sdjax.chat.dialect import REASONING_FIELDS, Dialect
from sdjax.text.conversations import plain_message

SYSTEM_ROLES = ("system", "developer")
GO_ON = {"role": "user", "content": "Go on."}  # It stands in where a template needs a user's message.

Message = dict[str, Any]


def normalized(conversation: Sequence[Any], dialect: Dialect, abilities: Abilities) -> list[Message]:
    """Returns the messages in a form that the template takes."""
    messages = [plain_message(_normalized(given, dialect, abilities)) for given in conversation]
    has_tools = any(message["role"] == "tool" or calls_of(message) for message in messages)
    messages = _joined(messages, dialect, abilities)
    has_user = any(message["role"] == "user" for message in messages)
    if has_tools and (dialect.calls.alternates or not (has_user or abilities.no_user)):
        messages = with_user_first(messages)
    if not abilities.text_before_calls and dialect.is_written_in(abilities.call_text):
        messages = _without_text_beside_calls(messages)
    return messages if abilities.parallel_calls else list(_with_single_calls(messages))


def calls_of(message: Message) -> list[Any]:
    """Returns a message's calls, or none if they are not in OpenAI's shape."""
    calls = message.get("tool_calls")
    return list(calls) if isinstance(calls, list | tuple) and all(isinstance(one, Mapping) for one in calls) else []


def arguments_of(function: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a past call's arguments as an object. Any other text that a model wrote becomes its one value."""
    given = function.get("arguments") or {}
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parsed = None
    return dict(parsed) if isinstance(parsed, Mapping) else {"arguments": given}


def as_users(result: Message) -> Message:
    """Returns a tool's result as a message of the user's."""
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def with_user_first(messages: list[Message]) -> list[Message]:
    """Returns the messages with one of the user's before all but the system's, as after a summary there may be none."""
    start = int(messages[0]["role"] in SYSTEM_ROLES)
    is_asked = [message["role"] for message in messages[start : start + 1]] == ["user"]
    return messages if is_asked else [*messages[:start], dict(GO_ON), *messages[start:]]


def paragraphs(*texts: str) -> str:
    """Returns the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def _normalized(message: Any, dialect: Dialect, abilities: Abilities) -> Any:
    """Returns one message without the empty fields that clients send back, and with its reasoning under each name."""
    if not isinstance(message, Mapping):
        return message
    message = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if reasoning := _reasoning_of(message):
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)
    length = dialect.calls.id_length
    if length and "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"], length)
    if calls := [dict(call) for call in calls_of(message)]:
        message["tool_calls"] = calls
    for call in calls:
        if length:
            call["id"] = _short_id(call.get("id"), length)
        if not abilities.text_arguments and isinstance(function := call.get("function"), Mapping):
            call["function"] = {**function, "arguments": arguments_of(function)}
    return message


def _reasoning_of(message: Message) -> Any:
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def _short_id(given: Any, length: int) -> str:
    """Returns a call's id as so many letters and digits. Equal ids stay equal."""
    text = str(given)
    return text if len(text) == length and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:length]


def _joined(given: list[Message], dialect: Dialect, abilities: Abilities) -> list[Message]:
    """Returns the messages with each in a role that the template takes at its place, or joined to the one before.

    Agents send several system messages, or several of one role in a row, which many templates refuse. A system message
    after a tool's result joins that result: as a turn of its own, it would make templates drop the reasoning of the
    running task, and so lose the cached prefix.
    """
    messages: list[Message] = []
    for message in given:
        last = messages[-1] if messages else {"role": None}
        if message["role"] == "tool" and last["role"] != "tool" and not calls_of(last) and not abilities.lone_results:
            message = as_users(message)
        joins_last = False
        if message["role"] in SYSTEM_ROLES and messages:
            joins_last = last["role"] == "tool" or (len(messages) == 1 and last["role"] in SYSTEM_ROLES)
            if not joins_last and not abilities.late_system:
                message["role"] = "user"
        if dialect.calls.alternates:
            if message["role"] == "assistant" and not message["content"] and not calls_of(message):
                continue
            joins_last |= message["role"] == "user" and last["role"] in ("user", "tool")
            if message["role"] == last["role"] == "assistant" and not calls_of(last):
                messages.append(dict(GO_ON))
        if joins_last:
            last["content"] += "\n\n" + message["content"]
        else:
            messages.append(message)
    return messages or given


def _without_text_beside_calls(messages: list[Message]) -> list[Message]:
    """Returns the messages for a template that would drop such text, or end the model's turn after it.

    The text goes to the start of the reply that closes its turn. In a turn that has no such reply yet, it becomes
    reasoning. Templates drop that once the user has spoken again, so then it goes before the user's words.
    """
    moved: list[Message] = []
    waiting: list[Message] = []  # These have text beside calls, and their turn is still open.
    for message in messages:
        if calls_of(message):
            waiting += [message] if message["content"] else []
        elif waiting and message["role"] in ("assistant", "user"):
            said = paragraphs(*(one["content"] for one in waiting))
            for one in waiting:
                one["content"] = ""
            waiting = []
            if message["role"] == "assistant":
                message["content"] = paragraphs(said, message["content"])
            else:
                moved.append({"role": "assistant", "content": said})
        moved.append(message)
    for one in waiting:
        one |= dict.fromkeys(REASONING_FIELDS, f"{_reasoning_of(one)}\n{one['content']}".strip()) | {"content": ""}
    return moved


def _with_single_calls(messages: list[Message]) -> Iterator[Message]:
    """Yields the messages with each call in a message of its own, which its result follows."""
    starts = [place for place, message in enumerate(messages) if place == 0 or message["role"] != "tool"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        message, *results = messages[start:end]
        calls = calls_of(message)
        singles = [message | {"tool_calls": calls[:1]} if calls else message]
        singles += [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
        places = {str(call.get("id")): place for place, call in enumerate(calls) if call.get("id")}
        answers: list[list[Message]] = [[] for _ in singles]
        for count, result in enumerate(results):  # One with an unknown id answers the call at its own place.
            answers[places.get(str(result.get("tool_call_id")), min(count, len(singles) - 1))].append(result)
        for single, own in zip(singles, answers, strict=True):
            yield from [single, *own]
