"""Turns the prompts and conversations that users pass into checked token ids."""

import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sdjax._checks import check_prompt


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]


class PromptReader:
    def __init__(self, tokenizer: Any, vocab_size: int, max_model_len: int) -> None:
        self._tokenizer, self.vocab_size, self.max_model_len = tokenizer, vocab_size, max_model_len

    def read(self, prompt: Any) -> Prompt:
        if isinstance(prompt, str):
            return self.read_text(prompt, add_special_tokens=True)
        if isinstance(prompt, Mapping):
            given = {key: value for key, value in prompt.items() if value is not None}
            if unknown := given.keys() - {"prompt", "prompt_token_ids"}:
                raise ValueError(f"prompt keys {sorted(map(str, unknown))} are not supported")
            if "prompt_token_ids" in given:
                ids = check_prompt(given["prompt_token_ids"], self.vocab_size, self.max_model_len)
                return Prompt(given.get("prompt"), ids)
            if isinstance(given.get("prompt"), str):
                return self.read(given["prompt"])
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
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError(f"a conversation is a list of at least one message, not {reprlib.repr(messages)}")
        tokenizer, messages = self.tokenizer, [_plain_message(message) for message in messages]
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise ValueError("the tokenizer has no chat template; pass chat_template=, or use generate()")
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **template_options)
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template refused the conversation: {error}") from error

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


def _plain_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message is a dict with a 'role' and a 'content', not {reprlib.repr(message)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if others := [part.get("type") for part in content if isinstance(part, Mapping) and "text" not in part]:
            raise ValueError(f"a message's parts must be text; the type {reprlib.repr(others[0])} is not supported")
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(texts)  # type: ignore[arg-type]
    if not isinstance(content, str):
        raise ValueError(f"a message's content is a string or a list of text parts, not {reprlib.repr(content)}")
    return {**message, "content": content}
