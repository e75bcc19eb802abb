"""POST /v1/responses. It is stateless: a client sends the whole conversation each time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from sdjax.chat.tools import MAX_TOOLS
from sdjax.serve.api.translation import MAX_ITEMS, Content, Item, conversation_of, note_skipped_tool, tool_result
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.events import Closed, Delta, Event, Failed, Finished, Grew, Opened, Segment
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.serve.protocol import GenerationBody, Object, ResponseFormat, TemplateVariables

_INPUT_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
# These two are by the kind of segment.
_OUTPUT_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class _Input(Item):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = ""


class _Reasoning(Item):
    """The settings for reasoning. A reply has the reasoning itself, so asking for a summary changes nothing."""

    effort: str | None = None


class _Format(Item):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SkipValidation[Json | None] = Field(default=None, alias="schema")


class _TextOptions(Object):
    format: _Format = _Format()
    verbosity: str = "medium"  # No chat template reads it.


class ResponsesBody(GenerationBody):
    """The body of a request to /v1/responses."""

    # `max_tool_calls` counts only calls of the tools that are skipped.
    HINTS = ("stream_options", "prompt_cache_retention", "client_metadata", "service_tier", "max_tool_calls")

    input: str | Annotated[list[_Input], Field(max_length=MAX_ITEMS)]
    instructions: str | None = None
    tools: list[Json] = Field([], max_length=MAX_TOOLS)
    tool_choice: SkipValidation[str | Json | None] = None
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    chat_template_kwargs: TemplateVariables = Field({})
    previous_response_id: str | None = None
    conversation: object = None
    include: list[str] = Field([], max_length=64)
    # Any other value of these asks for something that sdjax lacks.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0


def parse(body: ResponsesBody) -> ParsedRequest:
    """Translates the body into a chat."""
    for name in body.model_fields_set & {"previous_response_id", "conversation"}:
        raise Refusal(400, f"{name} is not supported, since nothing is stored; send all turns as input", name)
    if "message.output_text.logprobs" in body.include:
        raise Refusal(400, "include cannot ask for logprobs; /v1/chat/completions has them", "include")
    for tool in body.tools:
        if tool.get("type") != "function":
            note_skipped_tool(str(tool.get("type")))
    wanted = body.text.format
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise Refusal(400, "text.format of the type json_schema needs a schema", "text.format")
    conversation = conversation_of(
        body,
        _messages(body),
        tools=[tool for tool in body.tools if tool.get("type") == "function"],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    response_format = ResponseFormat(type=wanted.type, json_schema={"schema": wanted.json_schema})
    return ParsedRequest(body, conversation, {"max_tokens": body.max_output_tokens}, response_format)


def _messages(body: ResponsesBody) -> list[Json]:
    """Returns the input as a chat's messages. The reasoning, text and calls of one reply are items in a row."""
    messages: list[Json] = [{"role": "system", "content": body.instructions or ""}]
    items = [_Input(role="user", content=body.input)] if isinstance(body.input, str) else body.input

    def reply() -> Json:
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        if item.type == "reasoning":
            thoughts = [reply().get("reasoning"), _text(item.content) or _text(item.summary)]
            reply()["reasoning"] = "\n".join(filter(None, thoughts))
        elif item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            reply()["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
        elif item.type == "function_call_output":
            result = tool_result(item.output, _INPUT_TEXT_TYPES)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type != "message":
            raise Refusal(400, f"input[{index}] has the type {item.type[:80]!r}, which is not supported", "input")
        elif item.role is None:
            raise Refusal(400, f"input[{index}] is a message, and needs a role", "input")
        elif item.role == "assistant":
            texts = [reply()["content"], _text(item.content)]
            reply()["content"] = "\n".join(filter(None, texts))
        else:
            messages.append({"role": item.role, "content": _text(item.content)})
    return messages


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in _INPUT_TEXT_TYPES:
            raise Refusal(400, f"input's parts must be text; the type {part.type[:80]!r} is not supported", "input")
    return "\n".join(part.text or part.refusal for part in content)


class ResponsesWriter:
    """Writes a response, whose output has an item for each segment."""

    END = b""

    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        self._body = body
        self._generation = generation
        self._sequence_numbers = itertools.count()

    def chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Delta(is_first=True):
                yield self._chunk("created", response=self._response("in_progress"))
                yield self._chunk("in_progress", response=self._response("in_progress"))
            case Opened(segment):
                item = self._item(segment, parts=[]) | {"status": "in_progress"}
                yield self._chunk("output_item.added", output_index=segment.index, item=item)
                if segment.kind != "call":
                    yield self._chunk("content_part.added", **self._place(segment), part=_part(segment))
            case Grew(segment, text):
                yield self._text_chunk("delta", segment, delta=text)
            case Closed(segment):
                if segment.kind == "call":
                    yield self._text_chunk("done", segment, name=segment.call.function.name, arguments=segment.text)
                else:
                    yield self._text_chunk("done", segment, text=segment.text)
                    yield self._chunk("content_part.done", **self._place(segment), part=_part(segment))
                item = self._item(segment, [_part(segment)])
                yield self._chunk("output_item.done", output_index=segment.index, item=item)
            case Finished():
                response = self._finished(self._generation.choices[0].segments)
                yield self._chunk(response["status"], response=response)
            case Failed(refusal):
                # The openai client raises at a chunk with an `error`. Other clients wait for the response to fail.
                error = refusal.body()["error"]
                cause = {"code": "server_error", "message": error["message"]}
                yield self._chunk("error", param=None, error=error, **cause) | {"type": "error"}
                yield self._chunk("failed", response=self._response("failed") | {"error": cause})

    def whole(self, events: Iterable[Event]) -> Json:
        return self._finished([event.segment for event in events if isinstance(event, Closed)])

    def _finished(self, segments: list[Segment]) -> Json:
        generation = self._generation
        is_cut = generation.choices[0].latest.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(segment, [_part(segment)]) for segment in segments],
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generation.output_tokens,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": generation.prompt_tokens + generation.output_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        """Returns the response, without its output and usage."""
        body, generation = self._body, self._generation
        assert generation.resolved.turn
        return {
            "id": generation.id,
            "object": "response",
            "created_at": generation.created,
            "model": generation.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": generation.params.temperature,
            "top_p": generation.params.top_p,
            "tool_choice": body.tool_choice or "auto",
            "tools": [{"type": "function", **tool._asdict()} for tool in generation.resolved.turn.use.tools],
            "store": False,
        }

    def _item(self, segment: Segment, parts: list[Json]) -> Json:
        """Returns the output item of a segment. `parts` are its content, unless it is a call."""
        item = {"id": self._item_id(segment), "status": "incomplete" if segment.is_cut else "completed"}
        if segment.kind == "call":
            name = segment.call.function.name
            return item | {"type": "function_call", "call_id": segment.call.id, "name": name, "arguments": segment.text}
        if segment.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        return item | {"type": "message", "role": "assistant", "content": parts}

    def _item_id(self, segment: Segment) -> str:
        _, _, unique = self._generation.id.partition("-")
        return f"{_ID_PREFIXES[segment.kind]}_{unique}_{segment.index}"

    def _place(self, segment: Segment) -> Json:
        """Returns the fields by which a chunk says where its text belongs."""
        place = {"item_id": self._item_id(segment), "output_index": segment.index}
        return place if segment.kind == "call" else place | {"content_index": 0}

    def _text_chunk(self, change: str, segment: Segment, **fields: Any) -> Json:
        logprobs: Json = {"logprobs": []} if segment.kind == "content" else {}
        return self._chunk(f"{_OUTPUT_TEXT_TYPES[segment.kind]}.{change}", **self._place(segment), **logprobs, **fields)

    def _chunk(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}


def _part(segment: Segment) -> Json:
    part = {"type": _OUTPUT_TEXT_TYPES[segment.kind], "text": segment.text}
    return part | {"annotations": [], "logprobs": []} if segment.kind == "content" else part
