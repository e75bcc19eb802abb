"""The body of a request to /v1/responses, and its translation into a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation, field_validator

from sdjax.serve.api.responses.tools import (
    SEARCH,
    Offered,
    Tools,
    custom_arguments,
    function_name,
    offered,
    search_result,
)
from sdjax.serve.api.translation import (
    MAX_ITEMS,
    Content,
    ContentPart,
    Item,
    chat_content,
    conversation_of,
    note_skipped_item,
    tool_result,
)
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import ParsedRequest
from sdjax.serve.protocol import AgentBody, Conversation, ResponseFormat, TemplateVariables

_INPUT_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class InputItem(Item):
    type: str = "message"
    id: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    execution: str = ""  # It says who has run a search for tools.
    arguments: str | Json = "{}"  # Calls of other kinds than functions have an object.
    input: str = ""  # A custom tool takes this.
    output: Content = ""
    tools: Tools = Field(default=[])


class _Reasoning(Item):
    """The settings for reasoning. A reply has the reasoning itself, so asking for a summary changes nothing."""

    effort: str | None = None


class _Format(Item):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str | None = None
    strict: bool = False
    json_schema: SkipValidation[Json | None] = Field(default=None, alias="schema")


class _TextOptions(Item):
    format: _Format = _Format()


class ResponsesBody(AgentBody):
    """The body of a request to /v1/responses."""

    # `max_tool_calls` counts only calls of the tools that are skipped.
    HINTS = ("stream_options", "client_metadata", "context_management", "max_tool_calls")

    input: str | Annotated[list[InputItem], Field(max_length=MAX_ITEMS)]
    instructions: str | None = None
    tools: Tools = Field([])
    tool_choice: SkipValidation[str | Json | None] = None
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    chat_template_kwargs: TemplateVariables = Field({})
    mm_processor_kwargs: TemplateVariables = Field({})
    previous_response_id: str | None = None
    store: bool = True
    conversation: object = None
    prompt: object = None
    include: list[str] = Field([], max_length=64)
    top_logprobs: int = Field(0, ge=0)
    background: bool = False
    truncation: Literal["disabled"] = "disabled"  # The other value asks for something that sdjax lacks.

    @field_validator("tool_choice")
    @classmethod
    def _with_a_mode(cls, choice: Any) -> Any:
        is_subset = isinstance(choice, dict) and choice.get("type") == "allowed_tools"
        return {"mode": "auto"} | choice if is_subset else choice

    @property
    def has_logprobs(self) -> bool:
        """Whether the response's text comes with logprobs."""
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def items(self) -> list[InputItem]:
        """Returns the input as items."""
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def offered_tools(self) -> list[Offered]:
        """Returns the tools that the model may call. Items of the input add to them, and replace their namesakes."""
        own = list(offered(self.tools))
        added = {one.function_name: one for item in self.items() for one in offered(item.tools)}
        return [one for one in own if one.function_name not in added] + list(added.values())


def parse(body: ResponsesBody, tools: list[Offered]) -> ParsedRequest:
    """Translates the body, which offers these tools, into a chat."""
    wanted = body.text.format
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise Refusal(400, "text.format of the type json_schema needs a schema", "text.format")
    if body.has_logprobs and body.sampling.get("stop"):
        raise Refusal(400, "this route has no logprobs beside stop strings; /v1/chat/completions has", "stop")
    response_format = ResponseFormat(type=wanted.type, json_schema={"schema": wanted.json_schema})
    sampling = {"max_tokens": body.max_output_tokens, "logprobs": body.top_logprobs if body.has_logprobs else None}
    return ParsedRequest(body, conversation(body, tools), sampling, response_format, parses_singly=body.has_logprobs)


def conversation(body: ResponsesBody, tools: list[Offered]) -> Conversation:
    """Returns the conversation of the body, which offers these tools."""
    for name in body.model_fields_set & {"conversation", "prompt"}:
        raise Refusal(400, f"{name} is not supported; send all turns as input, or a previous_response_id", name)
    return conversation_of(
        body,
        _messages(body),
        tools=[one.function() for one in tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )


def _tool_choice(choice: Any) -> Any:
    """Returns the choice as a chat's, where a custom tool or one in a namespace is a plain function."""
    if choice == {"type": SEARCH}:
        return {"type": "function", "name": SEARCH}
    if not isinstance(choice, dict) or choice.get("type") not in ("function", "custom") or "name" not in choice:
        return choice
    name = function_name(str(choice.get("namespace") or ""), choice["name"])
    return {"type": "function", "name": name}


def _messages(body: ResponsesBody) -> list[Json]:
    """Returns the input as a chat's messages. The reasoning, text and calls of one reply are items in a row."""
    messages: list[Json] = [{"role": "system", "content": body.instructions or ""}]

    def reply() -> Json:
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(body.items()):
        if item.type == "reasoning":
            thoughts = [reply().get("reasoning"), _text(item.content) or _text(item.summary)]
            reply()["reasoning"] = "\n".join(filter(None, thoughts))
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
            function = {"name": function_name(item.namespace, item.name), "arguments": arguments}
            reply()["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
        elif item.type == "tool_search_call" and item.execution == "client":
            function = {"name": SEARCH, "arguments": item.arguments}
            reply()["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            result = tool_result(item.output, _INPUT_TEXT_TYPES)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type == "agent_message":  # Another agent has written it.
            messages.append({"role": "user", "content": tool_result(item.content, _INPUT_TEXT_TYPES)})
        elif item.type == "tool_search_output" and item.execution == "client":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": search_result(item.tools)})
        elif item.type in ("additional_tools", "tool_search_output"):
            continue  # Their tools are among those offered.
        elif item.type.endswith(("_call", "_call_output")):  # It is the work of a tool that is skipped.
            note_skipped_item(item.type)
        elif item.type != "message":
            raise Refusal(400, f"input[{index}] has the type {item.type[:80]!r}, which is not supported", "input")
        elif not {"role", "content"} <= item.model_fields_set:
            raise Refusal(400, f"input[{index}] is a message, and needs a role and content", "input")
        elif item.role == "assistant":
            texts = [reply()["content"], _text(item.content)]
            reply()["content"] = "\n".join(filter(None, texts))
        else:
            messages.append({"role": item.role, "content": chat_content(item.content, _part_text)})
    return messages


def _text(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(map(_part_text, content))


def _part_text(part: ContentPart) -> str:
    if part.type not in _INPUT_TEXT_TYPES:
        raise Refusal(400, f"in the input, a part of the type {part.type[:80]!r} is not supported", "input")
    return part.text or part.refusal
