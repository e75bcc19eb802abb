"""The forms of a prompt, beside a plain string."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """A prompt as text, such as `{"prompt": "Hello"}`. Prompts share cached pages only if their salts are equal."""

    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any] | None]  # Its "image" is one image, or a list of them.
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


class TokensPrompt(TypedDict):
    """A prompt as token ids, such as `{"prompt_token_ids": [1, 2, 3]}`."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # It is only handed back, in the output.
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]
