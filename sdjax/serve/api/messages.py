"""Anthropic's POST /v1/messages. A content block here is one of that API's."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field, SkipValidation

from sdjax.chat.tools import MAX_TOOLS
from sdjax.serve.api import translation
from sdjax.serve.api.translation import MAX_ITEMS, ChatContent, Content, ContentPart, Item
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.events import Closed, Event, Failed, Finished, Grew, Idle, Opened, Segment, Started
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.serve.protocol import AgentBody, Conversation, ResponseFormat, TemplateVariables

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code begins its system prompt with such a block. It keeps changing, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
# Each kind of segment grows by deltas of this type, which have their text under this key.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SKIPPED_BLOCKS = ("tool_addition", "tool_removal")  # The model finds its tools in `tools`.
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none, and the server checks none.


class _Part(ContentPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: object = None  # A model wrote it, and a history is never refused for that.
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False


class _Message(Item):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Part], Field(max_length=MAX_ITEMS)]


class _Tool(Item):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: SkipValidation[Json | None] = None
    strict: bool = False


class _ToolChoice(Item):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Item):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Format(Item):
    type: Literal["json_schema"]
    json_schema: SkipValidation[Json] = Field(alias="schema")


class _OutputConfig(Item):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(AgentBody):
    """The body of a request to /v1/messages or /v1/messages/count_tokens."""

    HINTS = ("cache_control", "context_management")

    messages: list[_Message] = Field(min_length=1, max_length=MAX_ITEMS)
    system: Content = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | str | None = None
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    chat_template_kwargs: TemplateVariables = Field({})


def parse(body: MessagesBody) -> ParsedRequest:
    """Translates the body into a chat."""
    budget = body.thinking and body.thinking.budget_tokens
    sampling = {"max_tokens": body.max_tokens, "stop": body.stop_sequences, "thinking_token_budget": budget}
    response_format = ResponseFormat(type="text")
    if wanted := body.output_config.format or body.output_format:
        response_format = ResponseFormat(type="json_schema", json_schema={"schema": wanted.json_schema})
    return ParsedRequest(body, conversation(body), sampling, response_format)


def conversation(body: MessagesBody) -> Conversation:
    """Returns the body's conversation. If the assistant wrote the last message, that is continued."""
    messages: list[Json] = [{"role": "system", "content": _content(body.system)}]
    for message in body.messages:
        messages += _translated(message)
    said = [message for message in messages if message["role"] != "system" or message["content"]]
    thinks = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    choice = body.tool_choice
    return translation.conversation_of(
        body,
        messages,
        continue_final_message=bool(said) and said[-1]["role"] == "assistant" and not said[-1].get("tool_calls"),
        tools=list(_functions(body.tools)),
        tool_choice=_TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=body.output_config.effort,
        chat_template_kwargs=thinks | body.chat_template_kwargs,
    )


def _functions(tools: list[_Tool]) -> Iterator[Json]:
    for tool in tools:
        if tool.type == "custom":
            described = {"name": tool.name, "description": tool.description, "strict": tool.strict}
            yield described | {"parameters": tool.input_schema}
        else:
            translation.note_skipped_tool(tool.type)


def _translated(message: _Message) -> list[Json]:
    """Returns the message as a chat's. There, each result of a tool is a message of its own."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, calls, thoughts = [], [], []
    texts: list[ContentPart] = []
    for part in message.content:
        if part.type == "tool_result":
            results.append({"role": "tool", "tool_call_id": part.tool_use_id, "content": _result(part)})
        elif part.type == "tool_use":
            function = {"name": part.name, "arguments": part.input or {}}
            calls.append({"id": part.id, "type": "function", "function": function})
        elif part.type in ("thinking", "redacted_thinking"):
            thoughts.append(part.thinking)
        elif part.type in _SKIPPED_BLOCKS:
            translation.note_skipped_item(part.type)
        else:
            texts.append(part)
    if results and not texts:
        return results
    own = {
        "role": message.role,
        "content": _content(texts),
        "tool_calls": calls,
        "reasoning": "\n".join(thoughts) or None,
    }
    return [*results, own]


def _result(part: _Part) -> ChatContent:
    result = translation.tool_result(part.content, ["text"])
    if not part.is_error:
        return result
    return f"Error: {result}" if isinstance(result, str) else ["Error:", *result]


def _content(content: Content) -> ChatContent:
    if not isinstance(content, str):
        content = [part for part in content if not part.text.startswith(_BILLING_HEADER)]
    return translation.chat_content(content, _text)


def _text(part: ContentPart) -> str:
    if part.type != "text":
        raise Refusal(400, f"a block of the type {part.type[:80]!r} is not supported", "messages")
    return part.text


class MessagesWriter:
    """Writes a message, which has a content block for each segment."""

    END = b""

    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        self._generation = generation

    def chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Started():
                yield {"type": "message_start", "message": self._empty_message()}
            case Opened(segment):
                yield {"type": "content_block_start", "index": segment.index, "content_block": _described(segment)}
            case Grew(segment, text):
                kind, key = _DELTAS[segment.kind]
                yield {"type": "content_block_delta", "index": segment.index, "delta": {"type": kind, key: text}}
            case Closed(segment):
                if segment.kind == "reasoning":
                    delta = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield {"type": "content_block_delta", "index": segment.index, "delta": delta}
                yield {"type": "content_block_stop", "index": segment.index}
            case Idle():
                yield {"type": "ping"}
            case Finished():
                yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
                yield {"type": "message_stop"}
            case Failed(refusal):
                yield refusal.anthropic_body()

    def whole(self, events: Iterable[Event]) -> Json:
        content = [_described(event.segment) for event in events if isinstance(event, Closed)]
        return self._empty_message() | self._stop() | {"content": content}

    def _empty_message(self) -> Json:
        return {
            "id": self._generation.id,
            "type": "message",
            "role": "assistant",
            "model": self._generation.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        """Returns the fields that say why the message has ended."""
        choice = self._generation.choices[0]
        if choice.latest.finish_reason == "length":
            has_all_tokens = self._generation.output_tokens == self._generation.params.max_tokens
            reason = "max_tokens" if has_all_tokens else "model_context_window_exceeded"
            return {"stop_reason": reason, "stop_sequence": None}
        if any(segment.kind == "call" and not segment.is_cut for segment in choice.segments):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(choice.latest.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.latest.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """Returns the counts of tokens. In this API, the input's are only those that were not cached."""
        generation = self._generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.output_tokens,
        }


def _described(segment: Segment) -> Json:
    if segment.kind == "call":
        arguments = segment.arguments()
        return {"type": "tool_use", "id": segment.call.id, "name": segment.call.function.name, "input": arguments}
    if segment.kind == "reasoning":
        return {"type": "thinking", "thinking": segment.text, "signature": _SIGNATURE if segment.text else ""}
    return {"type": "text", "text": segment.text}
