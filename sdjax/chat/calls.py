"""Finds where each tool call starts and ends, and reads it. A call that is malformed or cut is no call.

`ResponseParser` raises in mid-stream when a call is malformed, and takes one that is cut for complete. So it is run
twice. An outer template only marks calls out, as raw text. The real field then reads each one on its own.
"""

import json
import re
import secrets
import sys
from collections.abc import Collection
from typing import Any

from sdjax.chat.dialect import CALLS_FIELD, NO_ANCHOR, Dialect
from sdjax.chat.mending import mended, separated
from sdjax.chat.schemas import argument_types
from sdjax.chat.tools import ToolUse
from sdjax.outputs import ToolCall

_SELF_DELIMITING = ("json", "python-call-list")  # Such content cannot be cut and still be parsed.
BORDERS = ("open", "open_pattern", "close", "close_pattern")


class CallReader:
    """Reads the calls of one dialect, and gives their arguments the types that the request's tools state."""

    def __init__(self, dialect: Dialect, use: ToolUse) -> None:
        self._field = dialect.template["fields"][CALLS_FIELD]
        self._form = dialect.calls if dialect.knows_calls else None
        self._id_length = dialect.calls.id_length
        schemas = {tool.name: argument_types(tool.parameters) for tool in use.tools}
        self._types = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        self._keys = {name: schema["properties"] for name, schema in schemas.items()}

    def outer_field(self) -> dict[str, Any]:
        """Returns the field of the outer template, which marks a call out.

        Its value has the call's `opening`, `body` and `closing`. The last is empty if the call never closed.
        """
        field: dict[str, Any] = {
            "open_pattern": f"(?P<sdjax_opening>{_pattern(self._field, 'open') or ''})(?P<sdjax_closing>)",
            "content_args": {"strip": False},
            "transform": {"opening": "{sdjax_opening}", "body": "{content}", "closing": "{sdjax_closing}"},
        }
        if closing := _pattern(self._field, "close"):
            field["close_pattern"] = f"(?P<sdjax_closing>{closing})"
        return field

    def is_closing(self, text: str) -> bool:
        """Whether the text is part of the marker that closes a call."""
        return bool(text) and text in (_pattern(self._field, "close") or "").replace("\\", "")

    def read(self, opening: str, body: str, closing: str, is_cut: bool) -> list[ToolCall]:
        """Returns the calls in what was marked out, or none if it is malformed.

        `is_cut` says that the model was stopped within it.
        """
        from transformers.utils.chat_parsing import parse_response

        form = self._form
        whole_body = form and form.whole_body
        can_be_open = not is_cut and (whole_body or self._field.get("content") in _SELF_DELIMITING)
        has_closing = bool(_pattern(self._field, "close"))
        if not closing and not can_be_open and (is_cut or has_closing):
            return []
        if form:
            body = mended(body, form, self._keys_of_tool_in(opening))
        if whole_body and not re.fullmatch(whole_body, body, re.DOTALL):
            return []
        field = {key: value for key, value in self._field.items() if key not in BORDERS} | {"repeats": True}
        field["open_pattern"] = _pattern(self._field, "open") or r"\A"
        if closing:  # The body may spell the marker, so only the last one counts.
            field["close_pattern"] = rf"(?:{_pattern(self._field, 'close')})\Z"
        template = NO_ANCHOR | {"fields": {CALLS_FIELD: field}}
        bodies = separated(body) if form and not form.is_marked else [body]
        try:
            parsed = [parse_response(opening + one + closing, template, prefix="", tools=self._types) for one in bodies]
            return [self._call(function) for message in parsed for function in _functions(message[CALLS_FIELD])]
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
            return []

    def _keys_of_tool_in(self, opening: str) -> Collection[str]:
        """Returns the names of the arguments of the tool that a call's opening names, if it names one."""
        names = (word for word in reversed(re.split(r'[<>="]', opening)) if word in self._keys)
        return self._keys.get(next(names, ""), ())

    def _call(self, function: dict[str, Any]) -> ToolCall:
        """Returns a parsed function as a call with a new id. Raises if it is none."""
        name = function["name"]
        arguments = function.get("arguments", function.get("parameters"))
        if arguments is None and name in self._keys:
            arguments = {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not name or not isinstance(arguments, dict):
            raise ValueError("it is no call")
        if self._form and not self._form.is_marked and name not in self._keys:
            raise ValueError("it is an answer")
        call_id = secrets.token_hex(12)[: self._id_length] if self._id_length else f"call_{secrets.token_hex(12)}"
        return ToolCall.of(call_id, name, json.dumps(_finite(arguments), ensure_ascii=False, allow_nan=False))


def _pattern(field: dict[str, Any], border: str) -> str | None:
    """Returns the regex of a field's "open" or "close" marker, if it has that."""
    if border not in field:
        return field.get(f"{border}_pattern")
    literals = [field[border]] if isinstance(field[border], str) else field[border]
    return "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))


def _functions(value: Any) -> list[dict[str, Any]]:
    """Returns the calls in a parsed value as a flat list. A format may put several between one pair of markers."""
    if isinstance(value, list):
        return [function for item in value for function in _functions(item)]
    if not isinstance(value, dict):
        raise ValueError("it is no call")
    return _functions(value["function"]) if isinstance(value.get("function"), dict | list) else [value]


def _finite(value: Any) -> Any:
    """Returns the value with each infinity replaced by the largest float.

    JSON can write a number that is too large for a float, but not the infinity that Python reads it as.
    """
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, float) and abs(value) > sys.float_info.max:
        return sys.float_info.max if value > 0 else -sys.float_info.max
    return value
