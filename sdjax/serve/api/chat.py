"""POST /v1/chat/completions."""

import collections
import functools

from pydantic import Field

from sdjax.chat.parser import CallPiece, Message, Text
from sdjax.serve.api.choices import ChoicesBody, ChoicesWriter, speller, with_likeliest
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.events import Delta
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.serve.protocol import Conversation
from sdjax.text.conversations import plain_message


class ChatBody(ChoicesBody, Conversation, extra="allow"):
    """The body of a request to /v1/chat/completions."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)  # With -1, they are those of all tokens.
    echo: bool = False
    add_special_tokens: bool = False
    include_reasoning: bool = True


def parse(body: ChatBody) -> ParsedRequest:
    """Returns the request, whose conversation is the body itself."""
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs=true", "top_logprobs")
    sampling = {
        "logprobs": body.top_logprobs if body.logprobs else None,
        "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
    }
    return ParsedRequest(body, body, sampling, body.response_format, body.add_special_tokens, body.return_token_ids)


def writer(body: ChatBody, generation: Generation) -> ChoicesWriter:
    """Returns the writer for the request's reply."""
    object_name = "chat.completion.chunk" if body.stream else "chat.completion"
    return ChoicesWriter(body, generation, object_name, _Messages(body, generation).describe, has_one_prompt=True)


def _last_reply(body: ChatBody) -> str:
    """Returns the text that `echo` repeats, which is the last message's if the assistant wrote that."""
    assert body.messages
    last = body.messages[-1]
    return plain_message(last)["content"] if last["role"] == "assistant" and last.get("content") else ""


class _Messages:
    """Describes each delta as the assistant's message, or in a stream as what is new in it."""

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        self._body = body
        self._calls: collections.Counter[int] = collections.Counter()  # Each choice has begun this many.
        self._has_called: set[int] = set()  # These choices have completed one.
        self._with_likeliest = functools.partial(with_likeliest, generation, speller(body, generation))

    def describe(self, delta: Delta) -> Json:
        output = delta.output
        choice: Json = {"delta" if self._body.stream else "message": self._message(delta), "logprobs": None}
        if output.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._with_likeliest, output.token_ids, output.logprobs))}
        if delta.choice in self._has_called and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def _message(self, delta: Delta) -> Json:
        parts = delta.parts
        if delta.is_first and self._body.echo:
            parts = [Text("content", _last_reply(self._body)), *parts]
        if not self._body.include_reasoning:
            parts = [part for part in parts if not isinstance(part, Text) or part.kind != "reasoning"]
        reasoning, content, calls = Message.of(parts)
        is_whole = not self._body.stream  # A whole message also has the fields that are null.
        message: Json = {"role": "assistant"} if delta.is_first else {}
        if content is not None or is_whole:
            message["content"] = content
        if reasoning is not None or is_whole:
            message["reasoning"] = reasoning
        pieces = [part for part in parts if isinstance(part, CallPiece)]
        if pieces:
            message["tool_calls"] = calls if is_whole else [self._streamed(piece, delta.choice) for piece in pieces]
        if any(piece.is_last for piece in pieces):
            self._has_called.add(delta.choice)
        return message

    def _streamed(self, piece: CallPiece, choice: int) -> Json:
        """Returns a piece of a call. Only the first has the call's id and name, since clients join what they get."""
        self._calls[choice] += piece.is_first
        new = piece.call if piece.is_first else {"function": {"arguments": piece.call.function.arguments}}
        return {"index": self._calls[choice] - 1, **new}
