"""Fits a conversation with tools and reasoning to a model's chat template."""

import hashlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sdjax.chat.abilities import Abilities
from sdjax.chat.dialect import REASONING_FIELDS, Dialect
from sdjax.chat.tools import ToolUse
from sdjax.text.conversations import PAST_CALLS, TOOLS, plain_message, role_part

SYSTEM_ROLES = ("system", "developer")

_Message = dict[str, Any]


def normalized(conversation: Sequence[Any], dialect: Dialect, abilities: Abilities) -> list[_Message]:
    """Returns the messages in a form that the template takes.

    Agents send several system messages, or several of the user's in a row, which many templates refuse. Those are
    merged. A system message after a tool's result joins that result: as a turn of its own, it would make templates
    drop the reasoning of the running task, and so lose the cached prefix.
    """
    messages: list[_Message] = []
    for given in conversation:
        message = plain_message(_normalized(given, dialect))
        last_role = messages[-1]["role"] if messages else None
        joins_last = False
        if message["role"] in SYSTEM_ROLES and messages:
            joins_last = last_role == "tool" or (len(messages) == 1 and last_role in SYSTEM_ROLES)
            if not joins_last and not abilities.late_system:
                message["role"] = "user"
        is_out_of_turn = message["role"] == "user" and last_role in ("user", "tool")
        if joins_last or (is_out_of_turn and dialect.calls.alternates):
            messages[-1]["content"] += "\n\n" + message["content"]
        else:
            messages.append(message)
    return messages if abilities.parallel_calls else _with_single_calls(messages)


def _with_single_calls(messages: list[_Message]) -> list[_Message]:
    """Returns the messages with each call in a message of its own, which its result follows."""
    separated: list[_Message] = []
    runs = [list(run) for _, run in itertools.groupby(messages, lambda message: message["role"] == "tool")]
    for run in runs:
        if run[0]["role"] != "tool" or not separated:
            separated += run
            continue
        calls = _separate_calls(separated.pop())
        places = {str(call["tool_calls"][0].get("id")): place for place, call in enumerate(calls) if len(calls) > 1}
        results = sorted(run, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        separated += filter(None, itertools.chain.from_iterable(itertools.zip_longest(calls, results)))
    return [single for message in separated for single in _separate_calls(message)]


def _separate_calls(message: _Message) -> list[_Message]:
    """Returns a message for each of this one's calls, if it has several. The first keeps the text."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        return [message]
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later]


def _normalized(message: Any, dialect: Dialect) -> Any:
    """Returns one message without the empty fields that clients send back, and with its reasoning under each name."""
    if not isinstance(message, Mapping):
        return message
    message = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    if message.get("tool_calls") and not dialect.calls.text_beside_calls:
        reasoning = f"{reasoning or ''}\n{plain_message(message)['content']}".strip()
        message["content"] = ""
    if reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if length := dialect.calls.id_length:
        if "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"], length)
        if isinstance(calls := message.get("tool_calls"), list) and all(isinstance(call, Mapping) for call in calls):
            message["tool_calls"] = [{**call, "id": _short_id(call.get("id"), length)} for call in calls]
    return message


def completed(messages: list[_Message], left_out: Collection[str], dialect: Dialect, use: ToolUse) -> list[_Message]:
    """Writes into the messages' text what the template has no place for."""
    if PAST_CALLS in left_out:
        messages = [_with_calls_as_text(message, dialect) for message in messages]
    if role_part("tool") in left_out:
        messages = [_as_users(message) if message["role"] == "tool" else message for message in messages]
    if TOOLS in left_out:
        has_system = messages[0]["role"] == "system"
        own = [messages[0]["content"]] if has_system else []
        system = {"role": "system", "content": "\n\n".join([*own, _instructions(dialect, use)])}
        messages = [system, *messages[has_system:]]
    if role_part("system") in left_out and [message["role"] for message in messages[:2]] == ["system", "user"]:
        system, first, *rest = messages
        if all(message["role"] != "system" for message in rest):
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
    return messages


def _short_id(given: Any, length: int) -> str:
    """Returns a call's id as so many letters and digits. Equal ids stay equal."""
    text = str(given)
    return text if len(text) == length and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:length]


def _with_calls_as_text(message: _Message, dialect: Dialect) -> _Message:
    """Returns the message with its calls written into its content."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = {"arguments": arguments}
        calls.append((function["name"], arguments))
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], dialect.write_calls(calls)]))}


def _as_users(message: _Message) -> _Message:
    """Returns a tool's result as a message of the user's."""
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _instructions(dialect: Dialect, use: ToolUse) -> str:
    """Returns a system prompt's text that lists the tools, and shows how to call one."""
    described = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in use.tools)
    example = dialect.write_calls([("tool_name", {"argument_name": "value"})])
    return (
        f"You can call these tools:\n{described}\n\nWrite a call in this form, and then wait for its result:\n{example}"
    )
