"""A request to Anthropic's /v1/messages, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from sdjax.chat.tools import MAX_TOOLS
from sdjax.serve.blocks import chat_request, left_out, note_skipped_tool
from sdjax.serve.errors import Refusal
from sdjax.serve.protocol import MAX_ITEMS, Body, ChatRequest, Item, Object, Sampling, Sender

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code begins its system prompt with such a block. It keeps changing, which would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"


class _Text(Item):
    type: str
    text: str = ""


_Texts = str | Annotated[list[_Text], Field(max_length=MAX_ITEMS)]


class _Block(_Text):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: _Texts = ""
    is_error: bool = False


class _Message(Item):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(max_length=MAX_ITEMS)]


class _Tool(Item):
    type: str = "custom"
    name: Any = None
    description: Any = None
    input_schema: Any = None
    strict: Any = None


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Item):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Format(Item):
    type: Literal["json_schema"]
    json_schema: Any = Field(alias="schema")


class _OutputConfig(Object):
    effort: str | None = None
    format: _Format | None = None


class MessagesRequest(Body, Sampling, Sender):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_ITEMS)
    system: _Texts = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | str | None = None
    stream: bool = False
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    # These are only hints.
    cache_control: Any = None
    context_management: Any = None
    service_tier: Any = None

    def as_chat(self) -> ChatRequest:
        messages: list[dict[str, Any]] = [{"role": "system", "content": _text(self.system)}]
        messages += [one for message in self.messages for one in _translated(message)]
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        wanted = self.output_config.format or self.output_format
        choice = self.tool_choice
        last = next((one for one in reversed(messages) if one["role"] != "system" or one["content"]), messages[0])
        return chat_request(
            self,
            messages,
            continue_final_message=last["role"] == "assistant" and not last.get("tool_calls"),
            tools=self._functions(),
            tool_choice=_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            reasoning_effort=self.output_config.effort,
            thinking_token_budget=self.thinking and self.thinking.budget_tokens,
            response_format=wanted and {"type": "json_schema", "json_schema": {"schema": wanted.json_schema}},
            stream=self.stream,
            chat_template_kwargs=thinks | self.chat_template_kwargs,
        )

    def _functions(self) -> list[dict[str, Any]]:
        functions = []
        for tool in self.tools:
            if tool.type == "custom":
                described = {"name": tool.name, "description": tool.description, "strict": tool.strict}
                functions.append(described | {"parameters": tool.input_schema})
            else:
                note_skipped_tool(tool.type)
        return functions


def _translated(message: _Message) -> list[dict[str, Any]]:
    """Each result of a tool is a message of its own in a chat."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, calls, thoughts = [], [], []
    texts: list[_Text] = []
    for block in message.content:
        if block.type == "tool_result":
            text = ("Error: " if block.is_error else "") + _result_text(block.content)
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
        elif block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input or {}}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking)
        else:
            texts.append(block)
    if results and not texts:
        return results
    own = {"role": message.role, "content": _text(texts), "tool_calls": calls, "reasoning": "\n".join(thoughts) or None}
    return [*results, own]


def _result_text(content: _Texts) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.text if block.type == "text" else left_out(block.type) for block in content)


def _text(content: _Texts) -> str:
    if isinstance(content, str):
        return content
    for block in content:
        if block.type != "text":
            raise Refusal(400, f"a block of the type {block.type[:80]!r} is not supported", "messages")
    return "\n".join(block.text for block in content if not block.text.startswith(_BILLING_BLOCK))
