"""Writes tools, past calls and their results into a conversation's text, where its template has no place for them."""

import json
from collections.abc import Collection

from sdjax.chat.abilities import Abilities
from sdjax.chat.dialect import Dialect
from sdjax.chat.history import SYSTEM_ROLES, Message, arguments_of, as_users, calls_of, paragraphs, with_user_first
from sdjax.chat.tools import ToolUse
from sdjax.text.conversations import PAST_CALLS, TOOLS, role_part


def completed(
    messages: list[Message], left_out: Collection[str], dialect: Dialect, abilities: Abilities, use: ToolUse
) -> list[Message]:
    """Returns the messages with these parts, which the template leaves out, as text.

    A model that is told a form for calls has to see its past calls in that form, and not in its template's own.
    """
    has_other_form = TOOLS in left_out and bool(abilities.call_text) and not dialect.is_written_in(abilities.call_text)
    if PAST_CALLS in left_out or has_other_form:
        messages = [_with_calls_as_text(message, dialect) for message in messages]
    if role_part("tool") in left_out or has_other_form:
        messages = _with_results_as_users(messages)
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


def in_turns(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Returns the conversation as plain messages of the user and the model in turns, which any template takes."""
    turns: list[Message] = []
    for place, message in enumerate(_with_results_as_users([_with_calls_as_text(one, dialect) for one in messages])):
        role = "user" if place and message["role"] in SYSTEM_ROLES else message["role"]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] = paragraphs(turns[-1]["content"], message["content"])
        elif message["content"] or not place:
            turns.append(message | {"role": role})
    return with_user_first(turns)


def _with_calls_as_text(message: Message, dialect: Dialect) -> Message:
    """Returns the message with its calls written into its content."""
    functions = [call.get("function", call) for call in calls_of(message)]
    if not functions:
        return message
    calls = dialect.write_calls([(function["name"], arguments_of(function)) for function in functions])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], calls]))}


def _with_results_as_users(messages: list[Message]) -> list[Message]:
    return [as_users(message) if message["role"] == "tool" else message for message in messages]


def _instructions(dialect: Dialect, use: ToolUse) -> str:
    """Returns a system prompt's text that lists the tools, and shows how to call one."""
    described = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in use.tools)
    example = dialect.write_calls([("tool_name", {"argument_name": "value"})])
    return (
        f"You can call these tools:\n{described}\n\nWrite a call in this form, and then wait for its result:\n{example}"
    )
