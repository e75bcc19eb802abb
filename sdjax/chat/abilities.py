"""What a chat template can write, which is found out by giving it short conversations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sdjax.text import templates

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_WORD, _NAME = "sdjax_probe", "sdjax_tool"
_USER = {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello"}


class Abilities(NamedTuple):
    """Which of the things that agents' histories hold a template takes as they are."""

    late_system: bool  # It writes a system message in mid-conversation, at its place.
    no_user: bool  # It takes a conversation that begins with the model's own message.
    lone_results: bool  # It writes a tool's result that follows no call.
    call_text: str  # It writes a past call so, with all that surrounds that. This is empty if it writes none.
    # These are true if it writes no calls.
    parallel_calls: bool  # It writes several calls of one message.
    text_before_calls: bool  # It writes a message's text before its calls, also if it has reasoning.
    text_arguments: bool  # It writes arguments that are no JSON object.

    @classmethod
    def of(cls, tokenizer: Any, template: str) -> "Abilities":
        """Tries the template."""

        def text(*messages: Mapping[str, Any]) -> str:
            choices: list[list[Any] | None] = [None, []]  # Some templates need a list of tools, and others refuse one.
            tried = (_written(tokenizer, template, list(messages), tools=tools) for tools in choices)
            return next(filter(None, tried), "")

        call_text = text(_USER, _calling(_NAME))
        has_calls = _NAME in call_text
        result = {"role": "tool", "tool_call_id": "0" * 9, "content": _WORD}
        before_call, _, _ = text(_USER, _calling(_NAME) | {"content": _WORD, "thinking": "Hm"}).partition(_NAME)
        system = {"role": "system", "content": _WORD}
        _, _, after_reply = text(_USER, _REPLY, system, _USER).rpartition(_REPLY["content"])
        others = (_calling(_NAME, arguments=arguments) for arguments in (_WORD, [_WORD]))
        return cls(
            late_system=_WORD in after_reply,
            no_user=_NAME in text(_calling(_NAME), result) if has_calls else bool(text(_REPLY)),
            lone_results=_WORD in text(_USER, _REPLY, result),
            call_text=call_text if has_calls else "",
            parallel_calls=not has_calls or _NAME in text(_USER, _calling("other", _NAME)),
            text_before_calls=not has_calls or _WORD in before_call,
            text_arguments=not has_calls or all(_WORD in text(_USER, other) for other in others),
        )


def effort_variables(effort: str, level: str, name: str) -> dict[str, Any]:
    """Returns the variables that give a template this level, for a request that asks for that effort."""
    return {"enable_thinking": effort != "none", "reasoning_effort": level, name: level}


def nearest_effort(tokenizer: Any, template: str, effort: str, name: str, known: Sequence[str]) -> str:
    """Returns the `known` effort nearest to this one that the template takes in its variable of that name."""
    # Of two that are equally near, the higher comes first.
    for level in sorted(reversed(known), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort))):
        variables = effort_variables(effort, level, name)
        if _written(tokenizer, template, [_USER], add_generation_prompt=True, **variables) is not None:
            return level
    return effort


def _calling(*names: str, arguments: Any = None) -> dict[str, Any]:
    functions = [{"name": name, "arguments": arguments or {}} for name in names]
    calls = [{"id": f"{place:09}", "type": "function", "function": one} for place, one in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _written(tokenizer: Any, template: str, messages: list[Any], **options: Any) -> str | None:
    """Returns the conversation's text, or None if the template refuses it."""
    try:
        return templates.write(tokenizer, messages, chat_template=template, **options)
    except Exception:  # A template can raise anything.
        return None
