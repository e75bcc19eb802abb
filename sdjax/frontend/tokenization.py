"""Reads a prompt as a call's `tokenization_kwargs` ask."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from sdjax._utils.checks import check_bool, check_int, check_switched_off
from sdjax.text.image_reader import Attachments
from sdjax.text.prompts import Prompt, PromptReader
from sdjax.text.truncation import Side

_KEYS = ("truncate_prompt_tokens", "truncation", "max_length", "truncation_side", "add_special_tokens")


class Tokenization(NamedTuple):
    """The checked `tokenization_kwargs`. Each field that is None was not stated."""

    limit: int | None = None
    side: Side | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def parse(cls, given: Any, max_model_len: int) -> Self:
        """Checks a dict of vLLM's keys, or None."""
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise ValueError(f"tokenization_kwargs must be a dict, not {reprlib.repr(given)}")
        others = {str(key): value for key, value in given.items() if key not in _KEYS}
        check_switched_off(others, {"padding": False}, "tokenization_kwargs key", _KEYS)
        side = given.get("truncation_side")
        if side not in (None, "left", "right"):
            raise ValueError(f"truncation_side must be 'left' or 'right', not {reprlib.repr(side)}")
        special = given.get("add_special_tokens")
        special = None if special is None else check_bool("add_special_tokens", special)
        return cls(_limit(given, max_model_len), side, special)

    def read(self, reader: PromptReader, prompt: Any, default_limit: int | None) -> Prompt:
        """Reads a prompt in any form that `LLM.generate` takes. `default_limit` is that of its `SamplingParams`."""
        if self.add_special_tokens is False:
            prompt = _without_special_tokens(reader, prompt)
        return reader.read(prompt, self.limit or default_limit, self.side)

    def read_rendered(
        self, reader: PromptReader, text: str, default_limit: int | None, attached: Attachments
    ) -> Prompt:
        """Reads what a chat template has written. By default that gets no special tokens, since it has its own."""
        return reader.read_text(text, bool(self.add_special_tokens), self.limit or default_limit, self.side, attached)


def _limit(given: Mapping[str, Any], max_model_len: int) -> int | None:
    """Returns the most tokens to keep, which vLLM's key states, or the two that transformers has."""
    truncation = given.get("truncation")
    truncates = truncation is not None and check_bool("truncation", truncation)
    if truncates and given.get("truncate_prompt_tokens") is not None:
        raise ValueError("give truncation=True or truncate_prompt_tokens, not both")
    if not truncates and given.get("max_length") is not None:
        raise ValueError("max_length needs truncation=True")
    name = "max_length" if truncates else "truncate_prompt_tokens"
    limit = given.get(name)
    if limit is None and not truncates:
        return None
    if limit is None or check_int(name, limit) == -1:
        return max(1, max_model_len - 1)  # As in vLLM, this leaves room for a token.
    return check_int(name, limit, 1)


def _without_special_tokens(reader: PromptReader, prompt: Any) -> Any:
    """Returns a prompt that is only text together with its tokens, and any other as it is."""
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    is_text = isinstance(fields, Mapping) and isinstance(fields.get("prompt"), str)
    if not is_text or fields.get("prompt_token_ids") is not None:
        return prompt
    return {**fields, "prompt_token_ids": reader.encode(fields["prompt"], "the prompt", add_special_tokens=False)}
