"""What /v1/responses and /v1/messages share in translating a request into a chat with one reply."""

import functools
import logging
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field

from sdjax.chat.history import SYSTEM_ROLES
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.protocol import Conversation, GenerationBody, Object

logger = logging.getLogger(__name__)

MAX_ITEMS = 2**16  # A list of messages or parts has at most this many.


class Item(Object, extra="ignore"):
    """A part of a conversation. Clients send these back with ids, states and cache hints, which mean nothing here."""


class ContentPart(Item):
    """A piece of a message, which is text or something that the model cannot take, such as an image."""

    type: str
    text: str = ""
    refusal: str = ""  # Responses has a refusal's text here.
    tool_name: str = ""  # A search for tools answers with such references.


Content = str | Annotated[list[ContentPart], Field(max_length=MAX_ITEMS)]


def conversation_of(body: GenerationBody, messages: list[Json], **fields: Any) -> Conversation:
    """Returns the conversation with these messages and other fields, whose types the body has checked."""
    if body.sampling.get("n", 1) != 1 or "prompt_logprobs" in body.sampling:
        raise Refusal(
            400, "this route has one reply and no scores of the prompt, so it takes neither n nor prompt_logprobs"
        )
    said = [message for message in messages if message["content"] or message["role"] not in SYSTEM_ROLES]
    return Conversation.model_construct(messages=said, **fields)


def tool_result(content: Content, text_types: Collection[str]) -> str:
    """Returns a tool's result as text, with a note for each other part. Refusing one would fail every later turn."""
    if isinstance(content, str):
        return content
    return "\n".join(part.text if part.type in text_types else _note_for(part) for part in content)


def _note_for(part: ContentPart) -> str:
    if part.type == "tool_reference":  # The request has that tool among its tools.
        return f"The tool {part.tool_name} can now be called."
    return _left_out(part.type[:80])


@functools.lru_cache(maxsize=64)
def _left_out(kind: str) -> str:
    logger.warning("Parts of the type %a in tools' results are left out; the model takes only text", kind)
    return f"[{kind} left out]"


@functools.lru_cache(maxsize=64)
def note_skipped_tool(kind: str) -> None:
    """Warns, once for each type, that a tool which is no function is skipped."""
    logger.warning("Tools of the type %a are skipped; the model is shown only functions", kind[:80])


@functools.lru_cache(maxsize=64)
def note_skipped_item(kind: str) -> None:
    """Warns, once for each type, that a part of a history which no model here has written is skipped."""
    logger.warning("Items of the type %a are skipped in histories", kind[:80])
