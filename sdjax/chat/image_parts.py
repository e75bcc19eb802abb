"""Takes the images out of a conversation's messages, and decides which of them the model is shown.

A client sends its whole history with every turn, so an image that is refused once would fail all later turns. Only
those that the user has just sent are therefore refused for want of room. Any other gives way to a note.
"""

import functools
import logging
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sdjax.text.image_reader import GivenImage, ImageReader, image_name
from sdjax.text.templates import IMAGE_MARK, Placeholder, image_mark

logger = logging.getLogger(__name__)

# For each type of part, these keys may hold its image. They are OpenAI's, vLLM's, transformers' and Anthropic's.
IMAGE_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path", "base64", "source", "image_url"),
}


class _Found(NamedTuple):
    """An image part, and its place in a conversation."""

    message: int
    place: int
    kind: str
    part: Mapping[str, Any]


def without_images(conversation: Sequence[Any], reader: ImageReader) -> tuple[list[Any], dict[str, GivenImage]]:
    """Returns the messages with a mark or a note in each image's place, and the image of each mark."""
    found = _image_parts(conversation)
    if not found:
        return list(conversation), {}
    shown_from = _first_shown(found, _asking_message(conversation), reader)
    contents = {one.message: list(conversation[one.message]["content"]) for one in found}
    images = {}
    for number, one in enumerate(found):
        text = f"[{one.kind} left out]"
        if number >= shown_from:
            text = image_mark(number)
            name = image_name(number, len(found))
            images[text] = GivenImage(_source(one, name), name)
        contents[one.message][one.place] = text
    messages = list(conversation)
    for place, content in contents.items():
        messages[place] = {**messages[place], "content": content}
    return messages, images


def with_placeholders(
    text: str, images: Mapping[str, GivenImage], placeholder: Placeholder | None
) -> tuple[str, list[GivenImage | None]]:
    """Returns a prompt with the placeholder for each mark, and the image, if any, of each placeholder in it."""
    if placeholder is None:
        return text, []
    found = re.finditer(f"{IMAGE_MARK.pattern}|{re.escape(placeholder.token)}", text)
    return IMAGE_MARK.sub(lambda _: placeholder.token, text), [images.get(one[0]) for one in found]


def _image_parts(conversation: Sequence[Any]) -> list[_Found]:
    found = []
    for number, message in enumerate(conversation):
        content = message.get("content") if isinstance(message, Mapping) else None
        for place, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(part, Mapping) and (kind := _image_type(part)):
                found.append(_Found(number, place, kind, part))
    return found


def _image_type(part: Mapping[str, Any]) -> str | None:
    """Returns the part's type if it is an image. As in vLLM, its key may stand for its type."""
    stated = part.get("type")
    return next((kind for kind in IMAGE_KEYS if kind == stated or (stated is None and kind in part)), None)


def _asking_message(conversation: Sequence[Any]) -> int | None:
    """Returns the place of the message that the user has just sent, if the reply is not to a tool's result.

    Some agents send a tool's image as a user's message that follows the result.
    """
    roles = [message.get("role") if isinstance(message, Mapping) else None for message in conversation]
    last = max((place for place, role in enumerate(roles) if role == "user"), default=None)
    return None if last is None or "tool" in roles[max(0, last - 1) :] else last


def _first_shown(found: list[_Found], asking: int | None, reader: ImageReader) -> int:
    """Returns how many of the oldest images are left out. Raises if one that the user has just sent would be."""
    asked = [one for one in found if one.message == asking]
    if asked:
        reader.check_count(len(asked), f"in a message, a part of the type {asked[0].kind!r}")
    if obstacle := reader.obstacle():
        _warn_once(f"Images in tools' results and earlier turns are left out, since {obstacle}")
        return len(found)
    limit = reader.max_images
    if len(found) <= limit:
        return 0
    _warn_once(f"A conversation has more than {limit} images (limit_mm_per_prompt), so its oldest are left out")
    # Each image that goes changes the prompt from its place on, and loses the cached prefix. So several go at once.
    stride = max(1, limit // 4)
    excess = len(found) - limit
    return min(stride * math.ceil(excess / stride), len(found) - len(asked))


def _source(found: _Found, name: str) -> Any:
    """Returns what a part holds as its image: a URL, base64, a path or an object."""
    keys = IMAGE_KEYS[found.kind]
    key = next((key for key in keys if found.part.get(key) is not None), None)
    value = found.part[key] if key else None
    if isinstance(value, Mapping):
        key = "base64" if value.get("type") == "base64" else "url"
        value = value.get("data" if key == "base64" else "url")
    if value is None:
        raise ValueError(
            f"{name} has no data; a part of the type {found.kind!r} needs a URL, base64 or an image under "
            f"{' or '.join(map(repr, keys))}, but it is {reprlib.repr(dict(found.part))}"
        )
    if isinstance(value, str) and key == "path":
        return Path(value)
    if isinstance(value, str) and key == "base64" and not value.startswith("data:"):
        return f"data:;base64,{value}"
    return value


@functools.lru_cache(maxsize=16)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
