"""Applies a chat template, and gives it each message's content in the form that it takes: text, or a list of parts.

Everywhere else a message's content is one string, so that messages can be joined and moved. An image stands in it as a
mark, which holds the image's number and a secret, so that no user's text is taken for one. In the text that `write`
returns, the mark stands where the model's placeholder belongs.
"""

import contextlib
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cachetools

_SECRET = secrets.token_hex(12)
_SPELLED = f"sdjax{_SECRET}spelled"  # While the template runs, this stands in for a placeholder in a user's text.
_PROBE = "sdjax_probe"

IMAGE_MARK = re.compile(rf"(sdjax{_SECRET}image\d+x)")

_Message = Mapping[str, Any]


class Placeholder(NamedTuple):
    """How a model's prompts stand for an image."""

    token: str  # The image's own tokens replace this one.
    framed: str  # It is the token with any that surround it.


def image_mark(number: int) -> str:
    """Returns the text that stands for a conversation's image of this number."""
    return f"sdjax{_SECRET}image{number}x"


def write(
    tokenizer: Any, messages: Sequence[_Message], placeholder: Placeholder | None = None, /, **options: Any
) -> str:
    """Returns the messages' text. It raises whatever the template raises.

    Args:
        tokenizer: A tokenizer of transformers.
        messages: Each has a string as its content.
        placeholder: The model's text for an image, if any message has the mark of one.
        **options: The keywords of the tokenizer's `apply_chat_template`.
    """
    template = tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
    if placeholder:
        messages, options = _escaped([messages, options], placeholder.token)

    def apply(contents: Sequence[Any]) -> str:
        if _needs_parts(tokenizer, template):
            contents = [[_text_part(one)] if isinstance(one, str) else one for one in contents]
        shaped = [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]
        return str(tokenizer.apply_chat_template(shaped, chat_template=template, tokenize=False, **options))

    if not placeholder:
        return apply([message["content"] for message in messages])
    return _with_images(apply, messages, placeholder).replace(_SPELLED, placeholder.token)


def _with_images(apply: Callable[[list[Any]], str], messages: Sequence[_Message], placeholder: Placeholder) -> str:
    """Returns the text of messages that have images.

    Many templates write only a user's images, and some write none. The others then go into their messages' text.
    """

    def as_text(content: str) -> str:
        return IMAGE_MARK.sub(lambda mark: placeholder.framed.replace(placeholder.token, mark[0]), content)

    for roles in ({message["role"] for message in messages}, {"user"}):
        contents: list[Any] = []
        marks = []
        for message in messages:
            found = IMAGE_MARK.findall(message["content"]) if message["role"] in roles else []
            contents.append(_as_parts(message["content"]) if found else as_text(message["content"]))
            marks += found
        with contextlib.suppress(Exception):  # A template can raise anything.
            first, *rest = apply(contents).split(placeholder.token)
            if len(rest) == len(marks):
                return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))
    return apply([as_text(message["content"]) for message in messages])


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, IMAGE_MARK.split(content))
    return [{"type": "image"} if IMAGE_MARK.fullmatch(piece) else _text_part(piece) for piece in pieces]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _escaped(value: Any, placeholder: str) -> Any:
    """Returns a copy of JSON in which no string spells the placeholder."""
    if isinstance(value, str):
        return value.replace(placeholder, _SPELLED)
    if isinstance(value, Mapping):
        return {_escaped(key, placeholder): _escaped(item, placeholder) for key, item in value.items()}
    return [_escaped(item, placeholder) for item in value] if isinstance(value, list) else value


@cachetools.cached(cachetools.LRUCache(16), key=lambda tokenizer, template: template, lock=threading.Lock())
def _needs_parts(tokenizer: Any, template: str) -> bool:
    """Returns whether the template writes a user's text only if that is a part."""

    def writes(content: Any) -> bool:
        messages = [{"role": "user", "content": content}]
        try:
            return _PROBE in tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        except Exception:
            return False

    return not writes(_PROBE) and writes([_text_part(_PROBE)])
