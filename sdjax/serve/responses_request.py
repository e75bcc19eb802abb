"""A request to /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from sdjax.chat.tools import MAX_TOOLS
from sdjax.serve.blocks import chat_request, left_out, note_skipped_tool
from sdjax.serve.errors import Refusal
from sdjax.serve.protocol import MAX_ITEMS, Body, ChatRequest, Item, Object, Sampling, Sender

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class _Part(Item):
    type: str
    text: str = ""
    refusal: str = ""


_Content = str | Annotated[list[_Part], Field(max_length=MAX_ITEMS)]


class _Input(Item):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: _Content = ""
    summary: _Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: _Content = ""


class _Reasoning(Item):
    """A reply has the reasoning itself, so a wish for a summary changes nothing."""

    effort: str | None = None


class _Format(Item):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Any = Field(default=None, alias="schema")


class _TextOptions(Object):
    format: _Format = _Format()
    verbosity: str = "medium"  # No chat template reads it.


class ResponsesRequest(Body, Sampling, Sender):
    input: str | Annotated[list[_Input], Field(max_length=MAX_ITEMS)]
    instructions: str | None = None
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    stream: bool = False
    chat_template_kwargs: Any = None
    previous_response_id: Any = None
    conversation: Any = None
    include: list[str] = Field([], max_length=64)
    # These ask for nothing that sdjax lacks, or are only hints.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    stream_options: Any = None
    prompt_cache_retention: Any = None
    client_metadata: Any = None
    service_tier: Any = None
    max_tool_calls: Any = None  # It counts only the tools that are skipped.

    def as_chat(self) -> ChatRequest:
        for name in self.model_fields_set & {"previous_response_id", "conversation"}:
            raise Refusal(400, f"{name} is not supported, since nothing is stored; send all turns as input", name)
        if "message.output_text.logprobs" in self.include:
            raise Refusal(400, "include cannot ask for logprobs; /v1/chat/completions has them", "include")
        for tool in self.tools:
            if tool.get("type") != "function":
                note_skipped_tool(str(tool.get("type")))
        wanted = self.text.format
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise Refusal(400, "text.format of the type json_schema needs a schema", "text.format")
        return chat_request(
            self,
            self._messages(),
            tools=[tool for tool in self.tools if tool.get("type") == "function"],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            response_format={"type": wanted.type, "json_schema": {"schema": wanted.json_schema}},
            stream=self.stream,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _messages(self) -> list[dict[str, Any]]:
        """The reasoning, the text and the calls of one reply come as items in a row, and make one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions or ""}]
        items = [_Input(role="user", content=self.input)] if isinstance(self.input, str) else self.input

        def reply() -> dict[str, Any]:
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
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _result_text(item.output)})
            elif item.type != "message":
                raise Refusal(400, f"input[{index}] has the type {item.type[:80]!r}, which is not supported", "input")
            elif item.role is None:
                raise Refusal(400, f"input[{index}] is a message, and needs a role", "input")
            elif item.role == "assistant":
                reply()["content"] = "\n".join(filter(None, [reply()["content"], _text(item.content)]))
            else:
                messages.append({"role": item.role, "content": _text(item.content)})
        return messages


def _result_text(content: _Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text if part.type in _TEXT_TYPES else left_out(part.type) for part in content)


def _text(content: _Content) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in _TEXT_TYPES:
            raise Refusal(400, f"input's parts must be text; the type {part.type[:80]!r} is not supported", "input")
    return "\n".join(part.text or part.refusal for part in content)
