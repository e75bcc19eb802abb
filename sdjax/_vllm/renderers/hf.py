"""Finds the chat template that lm-eval renders with."""

from typing import Any


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: list[Any] | None, *, model_config: Any = None
) -> str | None:
    """Returns the given template, or else the tokenizer's. A base model has none."""
    if chat_template is None and tokenizer.chat_template is None:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools))
