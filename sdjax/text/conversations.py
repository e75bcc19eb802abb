"""Writes a conversation out through a chat template, and warns of whatever the template leaves out."""

import functools
import itertools
import json
import logging
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sdjax.text import templates

logger = logging.getLogger(__name__)

_Message = dict[str, Any]
_Write = Callable[..., str]
# Takes the messages and the parts that the template leaves out, and returns messages that have those parts as text.
Complete = Callable[[list[_Message], list[str]], list[_Message]]

PAST_CALLS, TOOLS = "past tool_calls", "tools"

_MAX_ITEMS = 2**16
_TEXT_KEYS = frozenset({"text", "refusal"})  # A part of a message has its text under one of these.
_DEVELOPER = re.compile("[\"']developer[\"']")


def render(
    tokenizer: Any,
    conversation: Any,
    complete: Complete | None = None,
    placeholder: templates.Placeholder | None = None,
    /,
    **options: Any,
) -> str:
    """Returns the conversation as the text of a prompt.

    Args:
        tokenizer: A tokenizer of transformers.
        conversation: A list of messages in OpenAI's form.
        complete: Puts back as text what the template leaves out. Whatever is still left out gets a warning.
        placeholder: The model's text for an image, if any message has the mark of one.
        **options: The keywords of the tokenizer's `apply_chat_template`.
    """
    check_conversation(conversation)
    messages = [plain_message(message) for message in conversation]
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise ValueError("the tokenizer has no chat template; pass chat_template=, or use generate()")

    def write(written: list[_Message], /, **changes: Any) -> str:
        return templates.write(tokenizer, written, placeholder, **options | changes)

    try:
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        if not _DEVELOPER.search(template):
            # Most templates do not know OpenAI's newer name for the system role.
            messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        if any(map(_calls, messages)) and _takes_parsed_arguments(write, messages):
            messages = [_with_functions(message, _parsed) for message in messages]
        text = write(messages)
        left_out = list(_left_out(write, messages, bool(options.get("tools"))))
        if complete and left_out:
            messages = complete(messages, left_out)
            text = write(messages)
            left_out = list(_left_out(write, messages, has_tools=False))
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"the chat template refused the conversation: {error}") from error
    for part in left_out:
        _warn_once(template, part)
    return text


def role_part(role: str) -> str:
    """Returns the name under which a message of this role is reported as left out."""
    return f"a message with the role {reprlib.repr(role)}"


def read_template(given: str | os.PathLike[str] | None) -> str | None:
    """Returns a chat template's text, given its file or, as in vLLM, the text itself."""
    if given is None or (isinstance(given, str) and re.search(r"\{[{%]", given)):
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the chat template {given}: {error}") from error


def check_conversation(conversation: Any) -> None:
    """Raises `ValueError` unless it is a list of messages that is neither empty nor too long."""
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise ValueError(f"a conversation is a list of at least one message, not {reprlib.repr(conversation)}")
    count = len(conversation)
    for message in itertools.islice(conversation, _MAX_ITEMS):
        if isinstance(message, Mapping):
            content = message.get("content")
            count += len(_calls(message)) + (len(content) if isinstance(content, list) else 0)
    if count > _MAX_ITEMS:
        raise ValueError(f"the conversation has {count} messages, parts and tool calls; the limit is {_MAX_ITEMS}")


def plain_message(message: Any) -> _Message:
    """Returns a checked copy of the message, whose content is one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message is a dict with a 'role' and a 'content', not {reprlib.repr(message)}")
    content = message.get("content")
    if not content and message.get("refusal"):  # OpenAI's models answer so, and a history may have come from one.
        content = message["refusal"]
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        texts = [part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part for part in content]
        others = [part.get("type") for part in content if isinstance(part, Mapping) and _TEXT_KEYS.isdisjoint(part)]
        if others:
            raise ValueError(f"in a message, a part of the type {reprlib.repr(others[0])} is not supported")
        if all(isinstance(text, str) for text in texts):
            content = _joined(texts)
    if not isinstance(content, str):
        raise ValueError(f"a message's content is a string or a list of text parts, not {reprlib.repr(content)}")
    # Llama's template takes any message with the key "tool_calls" for a call.
    fields = {name: value for name, value in message.items() if name != "tool_calls" or value}
    return fields | {"content": content}


def _joined(texts: list[Any]) -> str:
    """Returns a message's parts with a line break between two texts, and none beside an image."""
    runs = itertools.groupby(texts, lambda text: bool(templates.IMAGE_MARK.fullmatch(text)))
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _calls(message: Mapping[str, Any]) -> Sequence[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list | tuple) else ()


def _with_functions(message: _Message, change: Callable[[Mapping[str, Any]], dict[str, Any]]) -> _Message:
    """Changes the name and arguments of each tool call, which stand under "function" or in the call itself."""

    def changed(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": change(call["function"])}
        return change(call)

    return message | {"tool_calls": list(map(changed, _calls(message)))} if _calls(message) else message


def _parsed(function: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the function with its arguments parsed, since OpenAI's clients send them as a JSON string.

    A model may have written a string that is not JSON, and that stays as it is.
    """
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        return dict(function)
    try:
        return {**function, "arguments": json.loads(arguments or "{}")}
    except (ValueError, RecursionError):
        return dict(function)


def _takes_parsed_arguments(write: _Write, messages: list[_Message]) -> bool:
    """Returns whether the template encodes a call's arguments itself. Others paste them in, and need the string."""
    arguments = {_marker("key"): 1}
    marked = [_with_functions(message, lambda function: {**function, "arguments": arguments}) for message in messages]
    try:
        return repr(arguments) not in write(marked)
    except Exception:
        return False


def _left_out(write: _Write, messages: list[_Message], has_tools: bool) -> Iterator[str]:
    """Yields the names of the conversation's parts that the template leaves out.

    Templates trim and encode what they keep, so each part is replaced by a marker that survives that.
    """
    parts: dict[str, str] = {}
    marked = []
    for place, message in enumerate(messages):
        if message["content"].strip():
            parts[_marker(place)] = role_part(message["role"])
            message = message | {"content": _marker(place)}
        if _calls(message):
            parts[_marker("call")] = PAST_CALLS
            message = _with_functions(message, lambda function: {**function, "name": _marker("call")})
        marked.append(message)
    tools = {}
    if has_tools:
        parts[_marker("tool")] = TOOLS
        schema = {"type": "object", "properties": {}, "required": []}
        function = {"name": _marker("tool"), "description": "", "parameters": schema}
        tools["tools"] = [{"type": "function", "function": function}]
    try:
        written = set(re.findall(_marker(r"[a-z\d]+"), write(marked, **tools)))
    except Exception:  # It took the real conversation, so it only objects to the markers.
        return
    yield from (part for marker, part in parts.items() if marker not in written)


def _marker(name: object) -> str:
    return f"sdjax_{name}_marker"


@functools.lru_cache(maxsize=64)
def _warn_once(template: str, part: str) -> None:
    logger.warning("The chat template leaves %s out of the prompt, so the model does not see that", part)
