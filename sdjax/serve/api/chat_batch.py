"""POST /v1/chat/completions/batch, which answers several conversations with the same settings."""

from typing import Any, Literal

from pydantic import Field, SkipValidation

from sdjax.serve.api import chat
from sdjax.serve.api.choices import ChoicesWriter
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Generation, ParsedRequest


class BatchBody(chat.ChatBody, extra="allow"):
    """The body of a chat, whose `messages` are a list of conversations."""

    conversations: list[SkipValidation[Any]] = Field(alias="messages", min_length=1)
    stream: Literal[False] = False
    echo: Literal[False] = False


def parse(body: BatchBody) -> ParsedRequest:
    """Returns the request, which has a prompt for each conversation."""
    if not all(isinstance(messages, list) for messages in body.conversations):
        raise Refusal(400, "messages must be a list of conversations, each a list of messages", "messages")
    return chat.parse(body)._replace(source=body.conversations, conversation_settings=body)


def writer(body: BatchBody, generation: Generation) -> ChoicesWriter:
    """Returns the writer for the reply, in which each choice tells of its own prompt."""
    whole = chat.writer(body, generation)
    whole.has_one_prompt = False
    return whole
