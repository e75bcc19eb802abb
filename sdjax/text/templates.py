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
_BEFORE, _AFTER = "sdjax_before", "sdjax_after"

IMAGE_MARK = re.compile(rf"(sdjax{_SECRET}image\d+x)")

_Message = Mapping[str, Any]


class _Form(NamedTuple):
    """How a template takes a message's content."""

    needs_parts: bool  # It drops or refuses a string.
    image: str  # It writes this for a user's image. That is empty if it takes none.


def image_mark(number: int) -> str:
    """Returns the text that stands for a conversation's image of this number."""
    return f"sdjax{_SECRET}image{number}x"


def write(tokenizer: Any, messages: Sequence[_Message], placeholder: str = "", /, **options: Any) -> str:
    """Returns the messages' text. It raises whatever the template raises.

    Args:
        tokenizer: A tokenizer of transformers.
        messages: Each has a string as its content.
        placeholder: The model's token for an image, if any message has the mark of one.
        **options: The keywords of the tokenizer's `apply_chat_template`.
    """
    template = tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
    form = _form_of(tokenizer, template)
    if placeholder:
        messages, options = _escaped([messages, options], placeholder)

    def apply(contents: Sequence[Any]) -> str:
        if form.needs_parts:
            contents = [[_text_part(one)] if isinstance(one, str) else one for one in contents]
        shaped = [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]
        return str(tokenizer.apply_chat_template(shaped, chat_template=template, tokenize=False, **options))

    if not placeholder:
        return apply([message["content"] for message in messages])
    return _with_images(apply, messages, form, placeholder).replace(_SPELLED, placeholder)


def _with_images(apply: Callable[[list[Any]], str], messages: Sequence[_Message], form: _Form, placeholder: str) -> str:
    """Returns the text of messages that have images.

    Many templates write only a user's images. Any other then goes into its message's text, as a user's is written.
    """
    takes_images = form.image.count(placeholder) == 1
    spelling = form.image if takes_images else placeholder

    def as_text(content: str) -> str:
        return IMAGE_MARK.sub(lambda mark: spelling.replace(placeholder, mark[0]), content)

    for roles in ({message["role"] for message in messages}, {"user"}) if takes_images else ():
        contents: list[Any] = []
        marks = []
        for message in messages:
            found = IMAGE_MARK.findall(message["content"]) if message["role"] in roles else []
            contents.append(_as_parts(message["content"]) if found else as_text(message["content"]))
            marks += found
        with contextlib.suppress(Exception):  # A template can raise anything.
            first, *rest = apply(contents).split(placeholder)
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
def _form_of(tokenizer: Any, template: str) -> _Form:
    """Tries the template with a user's message in each form."""

    def text(content: Any) -> str:
        messages = [{"role": "user", "content": content}]
        try:
            return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
        except Exception:
            return ""

    with_image = text([_text_part(_BEFORE), {"type": "image"}, _text_part(_AFTER)])
    image = re.search(f"{_BEFORE}(.*){_AFTER}", with_image, re.DOTALL)
    needs_parts = _BEFORE not in text(_BEFORE) and _BEFORE in text([_text_part(_BEFORE)])
    return _Form(needs_parts, image[1] if image else "")
