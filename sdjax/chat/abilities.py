"""What a chat template can write, which is found out by giving it short conversations."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_WORD = "sdjax_probe"
_USER = {"role": "user", "content": "Hi"}


class Abilities(NamedTuple):
    """Which of the things that agents' histories hold a template takes as they are."""

    late_system: bool  # It writes a system message in mid-conversation.
    parallel_calls: bool  # It writes several calls of one message, if it writes calls at all.

    @classmethod
    def of(cls, tokenizer: Any, template: str) -> "Abilities":
        """Tries the template."""

        def writes(*messages: Mapping[str, Any]) -> bool:
            return _WORD in (_written(tokenizer, template, [_USER, *messages]) or "")

        late_system = writes({"role": "assistant", "content": "Hello"}, {"role": "system", "content": _WORD}, _USER)
        return cls(late_system, writes(_calling("other", _WORD)) or not writes(_calling(_WORD)))


def takes_variables(tokenizer: Any, template: str, variables: Mapping[str, Any]) -> bool:
    """Returns whether the template writes a prompt with these values of its variables."""
    return _written(tokenizer, template, [_USER], add_generation_prompt=True, **variables) is not None


def _calling(*names: str) -> dict[str, Any]:
    functions = [{"name": name, "arguments": {}} for name in names]
    calls = [{"id": f"{place:09}", "type": "function", "function": one} for place, one in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _written(tokenizer: Any, template: str, messages: list[Any], **options: Any) -> str | None:
    """Returns the conversation's text, or None if the template refuses it."""
    try:
        return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
    except Exception:  # A template can raise anything.
        return None
