"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator

from sdjax.frontend.engine_thread import Placed
from sdjax.serve.blocks import Block, BlockChat, Event
from sdjax.serve.chat import turn_of
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context
from sdjax.serve.messages_request import MessagesRequest
from sdjax.serve.protocol import MAX_TEXT, ChatRequest

# Each kind of block grows by deltas of this type, which have their text under this key.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none, and the server checks none.


class Messages(BlockChat):
    ID_PREFIX = "msg"

    def _parse(self, body: bytes, context: Context) -> ChatRequest:
        return MessagesRequest.parse(body, context.models).as_chat()

    def chunks(self, outputs: Placed) -> Iterator[Event]:
        """A call is sent whole, so pings keep the connection alive while a long one is written."""
        yield from list(super().chunks(outputs)) or [{"type": "ping"}]

    def last_chunks(self) -> list[Event]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._token_counts()},
            {"type": "message_stop"},
        ]

    def failure_chunks(self, refusal: Refusal) -> list[Event]:
        return [refusal.anthropic_body()]

    def _began(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._begun_message()}

    def _opened(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _described(block)}

    def _grew(self, block: Block, text: str) -> Event:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self) -> Event:
        return self._begun_message() | self._stop() | {"content": list(map(_described, self._blocks))}

    def _begun_message(self) -> Event:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._token_counts(),
        }

    def _stop(self) -> Event:
        if self._last.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block.kind == "call" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(self._last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _token_counts(self) -> Event:
        """Here the input's tokens are only those that were not cached."""
        usage = self._usage()
        cached = usage.prompt_tokens_details.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def count_tokens(body: bytes, context: Context) -> dict[str, int]:
    """The conversation may be longer than the model takes, since that is what a client wants to find out."""
    text = turn_of(MessagesRequest.parse(body, context.models).as_chat(), context).text
    longest = max(MAX_TEXT, 8 * context.inputs.reader.max_model_len)
    if len(text) > longest:
        raise Refusal(400, f"the conversation has {len(text)} characters; the limit is {longest}", "messages")
    return {"input_tokens": len(context.inputs.reader.encode(text, "the conversation", add_special_tokens=False))}


def _described(block: Block) -> Event:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call.id, "name": block.call.function.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    return {"type": "text", "text": block.text}
