"""What /v1/responses and /v1/messages share in translating a request into a chat with one reply."""

import functools
import logging
from collections.abc import Callable, Collection
from typing import Annotated, Any

from pydantic import Field

from sdjax.chat.history import SYSTEM_ROLES
from sdjax.chat.image_parts import IMAGE_KEYS
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.protocol import Conversation, GenerationBody, Object

logger = logging.getLogger(__name__)

MAX_ITEMS = 2**16  # A list of messages or parts has at most this many.


class Item(Object, extra="ignore"):
    """A part of a conversation. Clients send these back with ids, states and cache hints, which mean nothing here."""


class ContentPart(Item):
    """A piece of a message, which is text, an image, or something that no model here takes, such as a file."""

    type: str
    text: str = ""
    refusal: str = ""  # Responses has a refusal's text here.
    tool_name: str = ""  # A search for tools answers with such references.
    # An image is in one of these, which the chat checks.
    image_url: object = None
    source: object = None

    @property
    def is_image(self) -> bool:
        return self.type in IMAGE_KEYS

    def as_image(self) -> Json:
        """Returns an image as a part of a chat's message."""
        return self.model_dump(include={"type", "image_url", "source"}, exclude_none=True)


Content = str | Annotated[list[ContentPart], Field(max_length=MAX_ITEMS)]
ChatContent = str | list[str | Json]


def conversation_of(body: GenerationBody, messages: list[Json], **fields: Any) -> Conversation:
    """Returns the conversation with these messages and other fields, whose types the body has checked."""
    if body.sampling.get("n", 1) != 1 or "prompt_logprobs" in body.sampling:
        raise Refusal(
            400, "this route has one reply and no scores of the prompt, so it takes neither n nor prompt_logprobs"
        )
    said = [message for message in messages if message["content"] or message["role"] not in SYSTEM_ROLES]
    return Conversation.model_construct(messages=said, **fields)


def chat_content(content: Content, text_of: Callable[[ContentPart], str]) -> ChatContent:
    """Returns the content of a chat's message, in which each part but an image has become text."""
    if isinstance(content, str):
        return content
    if not any(part.is_image for part in content):
        return "\n".join(map(text_of, content))
    return [part.as_image() if part.is_image else text_of(part) for part in content]


def tool_result(content: Content, text_types: Collection[str]) -> ChatContent:
    """Returns a tool's result, with a note for each part that is no text or image. A refusal would fail later turns."""
    return chat_content(content, lambda part: part.text if part.type in text_types else _note_for(part))


def _note_for(part: ContentPart) -> str:
    if part.type == "tool_reference":  # The request has that tool among its tools.
        return f"The tool {part.tool_name} can now be called."
    return _left_out(part.type[:80])


@functools.lru_cache(maxsize=64)
def _left_out(kind: str) -> str:
    logger.warning("Parts of the type %a in tools' results are left out; the model takes only text and images", kind)
    return f"[{kind} left out]"


@functools.lru_cache(maxsize=64)
def note_skipped_tool(kind: str) -> None:
    """Warns, once for each type, that a tool which is no function is skipped."""
    logger.warning("Tools of the type %a are skipped; the model is shown only functions", kind[:80])


@functools.lru_cache(maxsize=64)
def note_skipped_item(kind: str) -> None:
    """Warns, once for each type, that a part of a history which no model here has written is skipped."""
    logger.warning("Items of the type %a are skipped in histories", kind[:80])
