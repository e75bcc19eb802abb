"""The replies of /v1/responses."""

import collections
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sdjax.errors import PromptTooLongError
from sdjax.sampling_params import SamplingParams
from sdjax.serve.api.responses.logprobs import TextLogprobs
from sdjax.serve.api.responses.request import ResponsesBody
from sdjax.serve.api.responses.tools import CustomTextStream, Offered, custom_text
from sdjax.serve.encoding import Json
from sdjax.serve.errors import ContextOverflow, Refusal
from sdjax.serve.events import Closed, Event, Failed, Finished, Grew, Idle, Opened, Segment, Started
from sdjax.serve.generation import Generation

ID_PREFIX = "resp_"

_SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")  # A response repeats these.
# These two are by the kind of segment.
_OUTPUT_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


def overflow_chunks(body: ResponsesBody, params: SamplingParams, cause: PromptTooLongError) -> list[Json]:
    """Returns the stream for a prompt that is too long. Codex compacts its history only at a response that fails so."""
    response = _blank_response(body, ID_PREFIX + secrets.token_hex(12), int(time.time()), params)
    error = {"code": ContextOverflow.CODE, "message": str(ContextOverflow(cause))}
    return [
        {"type": "response.created", "sequence_number": 0, "response": response},
        {"type": "response.failed", "sequence_number": 1, "response": response | {"status": "failed", "error": error}},
    ]


def _blank_response(body: ResponsesBody, response_id: str, created: int, params: SamplingParams) -> Json:
    """Returns a response in progress, with all that is known before the prompt is read."""
    wanted = body.text.format
    text_format = wanted.model_dump(by_alias=True) if wanted.type == "json_schema" else {"type": wanted.type}
    metadata = body.metadata if isinstance(body.metadata, dict) else {}
    return {
        "id": response_id,
        "object": "response",
        "created_at": created,
        "completed_at": None,
        "model": body.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": None,
        "parallel_tool_calls": body.parallel_tool_calls,
        "tool_choice": body.tool_choice or "auto",
        "tools": [],
        "text": {"format": text_format},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "previous_response_id": body.previous_response_id,
        "store": False,
        **{name: getattr(params, name) for name in _SAMPLING_FIELDS},
        "background": body.background,
        "truncation": body.truncation,
        "top_logprobs": body.top_logprobs,
        "service_tier": "default",
        "metadata": {name: value for name, value in metadata.items() if isinstance(value, str)},
        "safety_identifier": None,
        "prompt_cache_key": None,
    }


class ResponsesWriter:
    """Writes a response, whose output has an item for each segment. `keep`, if any, gets the finished response."""

    END = b""

    def __init__(
        self, body: ResponsesBody, generation: Generation, tools: list[Offered], keep: Callable[[Json], None] | None
    ) -> None:
        self._keep = keep
        self._body = body
        self._generation = generation
        self._tools = {one.function_name: one for one in tools}
        self._sequence_numbers = itertools.count()
        self._custom_texts: dict[int, CustomTextStream] = collections.defaultdict(CustomTextStream)
        self._logprobs = TextLogprobs(generation)

    @property
    def is_background(self) -> bool:
        """Whether the client reads the response from the store, and does not wait for it."""
        return self._body.background

    def keep_unfinished(self, status: str, refusal: Refusal | None = None) -> Json:
        """Stores and returns a response in the background that has no output: one that waits, or has been ended."""
        assert self._keep
        error = {"code": "server_error", "message": str(refusal)} if refusal else None
        response = self._response(status) | {"error": error}
        self._keep(response)
        return response

    def chunks(self, event: Event) -> Iterator[Json]:
        self._logprobs.note(event)
        match event:
            case Started():
                yield self._chunk("created", response=self._response("in_progress"))
                yield self._chunk("in_progress", response=self._response("in_progress"))
            case Idle():  # Codex counts only events as signs of life.
                yield self._chunk("in_progress", response=self._response("in_progress"))
            case Opened(segment):
                item = self._item(segment, parts=[]) | {"status": "in_progress"}
                yield self._chunk("output_item.added", output_index=segment.index, item=item)
                if segment.kind != "call":
                    yield self._chunk("content_part.added", **self._place(segment), part=self._part(segment))
            case Grew(segment) | Closed(segment) if self._is_search(segment):  # It has no events of its own.
                if isinstance(event, Closed):
                    yield self._chunk("output_item.done", output_index=segment.index, item=self._item(segment, []))
            case Grew(segment) if self._is_custom(segment):
                text = self._custom_texts[segment.index].new_text(segment.text, is_whole=not segment.is_cut)
                yield self._chunk("custom_tool_call_input.delta", **self._place(segment), delta=text)
            case Grew(segment, text):
                yield self._text_chunk("delta", segment, delta=text)
            case Closed(segment):
                item = self._item(segment, [self._part(segment)])
                if self._is_custom(segment):
                    yield self._chunk("custom_tool_call_input.done", **self._place(segment), input=item["input"])
                elif segment.kind == "call":
                    yield self._text_chunk("done", segment, name=item["name"], arguments=segment.text)
                else:
                    yield self._text_chunk("done", segment, text=segment.text)
                    yield self._chunk("content_part.done", **self._place(segment), part=self._part(segment))
                yield self._chunk("output_item.done", output_index=segment.index, item=item)
            case Finished():
                response = self._finished(self._generation.choices[0].segments)
                yield self._chunk(response["status"], response=response)
            case Failed(refusal):
                # The openai client raises at a chunk with an `error`. Other clients wait for the response to fail.
                error = refusal.body()["error"]
                cause = {"code": "server_error", "message": error["message"]}
                yield self._chunk("error", param=None, error=error | cause, **cause) | {"type": "error"}
                yield self._chunk("failed", response=self._response("failed") | {"error": cause})

    def whole(self, events: Iterable[Event]) -> Json:
        for event in events:
            self._logprobs.note(event)
        return self._finished(self._generation.choices[0].segments)

    def _finished(self, segments: list[Segment]) -> Json:
        generation = self._generation
        is_cut = generation.choices[0].latest.finish_reason == "length"
        response = self._response("incomplete" if is_cut else "completed") | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(segment, [self._part(segment)]) for segment in segments],
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generation.output_tokens,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": generation.prompt_tokens + generation.output_tokens,
            },
        }
        if self._keep:
            self._keep(response)
        return response

    def _response(self, status: str) -> Json:
        """Returns the response, without its output and usage."""
        generation = self._generation
        assert generation.resolved.turn
        return _blank_response(self._body, generation.id, generation.created, generation.params) | {
            "model": generation.model_name,
            "status": status,
            "store": self._keep is not None,
            "tools": [{"type": "function", **tool._asdict()} for tool in generation.resolved.turn.use.tools],
        }

    def _item(self, segment: Segment, parts: list[Json]) -> Json:
        """Returns the output item of a segment. `parts` are its content, unless it is a call."""
        item = {"id": self._item_id(segment), "status": "incomplete" if segment.is_cut else "completed"}
        if segment.kind == "call":
            return item | self._call(segment)
        if segment.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        return item | {"type": "message", "role": "assistant", "content": parts}

    def _call(self, segment: Segment) -> Json:
        """Returns the fields of a call's item, which names the tool as the client knows it."""
        name = segment.call.function.name
        call = {"type": "function_call", "call_id": segment.call.id, "name": name}
        if (called := self._tools.get(name)) and called.namespace:
            call |= {"name": called.tool.name, "namespace": called.namespace}
        if self._is_search(segment):
            arguments = segment.arguments()
            return {
                "type": "tool_search_call",
                "call_id": segment.call.id,
                "execution": "client",
                "arguments": arguments,
            }
        if self._is_custom(segment):
            # A client might run the start of a text that was broken off. Half a JSON object does no such harm.
            return call | {"type": "custom_tool_call", "input": "" if segment.is_cut else custom_text(segment.text)}
        return call | {"arguments": segment.text}

    def _is_custom(self, segment: Segment) -> bool:
        called = self._tools.get(segment.call.function.name) if segment.kind == "call" else None
        return called is not None and called.is_custom

    def _is_search(self, segment: Segment) -> bool:
        called = self._tools.get(segment.call.function.name) if segment.kind == "call" else None
        return called is not None and called.is_search

    def _item_id(self, segment: Segment) -> str:
        _, _, unique = self._generation.id.partition("_")
        return f"{_ID_PREFIXES[segment.kind]}_{unique}_{segment.index}"

    def _place(self, segment: Segment) -> Json:
        """Returns the fields by which a chunk says where its text belongs."""
        place = {"item_id": self._item_id(segment), "output_index": segment.index}
        return place if segment.kind == "call" else place | {"content_index": 0}

    def _text_chunk(self, change: str, segment: Segment, **fields: Any) -> Json:
        scores = self._logprobs.latest if change == "delta" else self._logprobs.of(segment)
        logprobs: Json = {"logprobs": scores} if segment.kind == "content" else {}
        return self._chunk(f"{_OUTPUT_TEXT_TYPES[segment.kind]}.{change}", **self._place(segment), **logprobs, **fields)

    def _chunk(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _part(self, segment: Segment) -> Json:
        part = {"type": _OUTPUT_TEXT_TYPES[segment.kind], "text": segment.text}
        return part | {"annotations": [], "logprobs": self._logprobs.of(segment)} if segment.kind == "content" else part
