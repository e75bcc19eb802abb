"""POST /v1/responses. It is stateless: a client sends the whole conversation each time."""

import itertools
from collections.abc import Iterator
from typing import Any

from sdjax.serve.blocks import Block, BlockChat, Event
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context
from sdjax.serve.protocol import ChatRequest
from sdjax.serve.responses_request import ResponsesRequest

_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class Responses(BlockChat):
    ID_PREFIX = "resp"

    def _parse(self, body: bytes, context: Context) -> ChatRequest:
        self._given = ResponsesRequest.parse(body, context.models)
        self._sequence_numbers = itertools.count()
        return self._given.as_chat()

    def last_chunks(self) -> list[Event]:
        response = self._finished()
        return [self._event(response["status"], response=response)]

    def failure_chunks(self, refusal: Refusal) -> list[Event]:
        """The openai client raises at an event with an `error`, and other clients wait for the response to fail."""
        error = refusal.body()["error"]
        cause = {"code": "server_error", "message": error["message"]}
        first = {"type": "error", "sequence_number": next(self._sequence_numbers), "param": None, "error": error}
        return [first | cause, self._event("failed", response=self._response("failed") | {"error": cause})]

    def _began(self) -> Iterator[Event]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def _opened(self, block: Block) -> Iterator[Event]:
        item = self._item(block) | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item | _empty(item))
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def _grew(self, block: Block, text: str) -> Event:
        return self._event(f"{_TEXT_TYPES[block.kind]}.delta", **self._place(block), **_no_logprobs(block), delta=text)

    def _closed(self, block: Block) -> Iterator[Event]:
        done = f"{_TEXT_TYPES[block.kind]}.done"
        if block.kind == "call":
            yield self._event(done, **self._place(block), name=block.call.function.name, arguments=block.text)
        else:
            yield self._event(done, **self._place(block), **_no_logprobs(block), text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _finished(self) -> Event:
        is_cut = self._last.finish_reason == "length"
        usage = self._usage()
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.prompt_tokens_details.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens() or 0},
                "total_tokens": usage.total_tokens,
            },
        }

    def _response(self, status: str) -> Event:
        given = self._given
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": given.instructions,
            "max_output_tokens": given.max_output_tokens,
            "parallel_tool_calls": given.parallel_tool_calls,
            "temperature": self._params.temperature,
            "top_p": self._params.top_p,
            "tool_choice": given.tool_choice or "auto",
            "tools": [{"type": "function", **tool._asdict()} for tool in self._turn.use.tools],
            "store": False,
        }

    def _item(self, block: Block) -> Event:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "call":
            name = block.call.function.name
            return item | {"type": "function_call", "call_id": block.call.id, "name": name, "arguments": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.partition('-')[2]}_{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}


def _empty(item: Event) -> Event:
    return {"content": []} if "content" in item else {}


def _part(block: Block) -> Event:
    part = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part


def _no_logprobs(block: Block) -> dict[str, Any]:
    return {"logprobs": []} if block.kind == "content" else {}
