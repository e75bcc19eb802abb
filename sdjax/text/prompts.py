"""Turns the prompts and conversations that users pass into checked token ids."""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from sdjax._checks import check_prompt
from sdjax.text import conversations

_MAX_SALT = 1024  # characters


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None  # Prompts share cached pages only if theirs are equal.

    def salted(self, salt: Any) -> "Prompt":
        if salt is not None and (not isinstance(salt, str) or not 0 < len(salt) <= _MAX_SALT):
            raise ValueError(f"cache_salt must be a string of 1 to {_MAX_SALT} characters")
        return self._replace(cache_salt=salt)


class PromptReader:
    def __init__(self, tokenizer: Any, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer, self.vocab_size, self.max_model_len = tokenizer, vocab_size, max_model_len

    def read(self, prompt: Any) -> Prompt:
        if isinstance(prompt, str):
            return self.read_text(prompt, add_special_tokens=True)
        if isinstance(prompt, Mapping):
            given = {key: value for key, value in prompt.items() if value is not None}
            if unknown := given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
                raise ValueError(f"prompt keys {sorted(map(str, unknown))} are not supported")
            if "prompt_token_ids" in given:
                ids = check_prompt(given["prompt_token_ids"], self.vocab_size, self.max_model_len)
                return Prompt(given.get("prompt"), ids).salted(given.get("cache_salt"))
            if isinstance(given.get("prompt"), str):
                return self.read(given["prompt"]).salted(given.get("cache_salt"))
        raise ValueError(
            f"a prompt is a string, {{'prompt': ...}} or {{'prompt_token_ids': [...]}}, not {reprlib.repr(prompt)}"
        )

    def read_chat(self, messages: Any, **template_options: Any) -> Prompt:
        text = self.render(messages, **template_options)
        return self.read_text(text, add_special_tokens=False)  # the template has written any BOS

    def read_turn(self, text: str) -> Prompt:
        """As a user's turn, if the model has a chat template."""
        if not self.tokenizer.chat_template:
            return self.read(text)
        return self.read_chat([{"role": "user", "content": text}], add_generation_prompt=True)

    def render(self, messages: Any, **template_options: Any) -> str:
        return conversations.render(self.tokenizer, messages, **template_options)

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("there is no tokenizer (skip_tokenizer_init=True); pass {'prompt_token_ids': [...]}")
        return self._tokenizer

    def encode(self, text: str, noun: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{noun} is not valid Unicode: character {error.start} is a lone surrogate") from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def read_text(self, text: str, add_special_tokens: bool) -> Prompt:
        if not text:
            raise ValueError("the prompt is empty; give at least one token")
        if len(text) > 8 * self.max_model_len and len(text) > self._longest_token * self.max_model_len:
            raise ValueError(
                f"the prompt's {len(text)} characters cannot fit in max_model_len={self.max_model_len} tokens"
            )
        ids = self.encode(text, "the prompt", add_special_tokens)
        return Prompt(text, check_prompt(ids, self.vocab_size, self.max_model_len))

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))
