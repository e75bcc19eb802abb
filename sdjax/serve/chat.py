"""POST /v1/chat/completions."""

import collections
import inspect
import json
from typing import Any

from sdjax.chat import parser
from sdjax.chat.tools import ToolUse
from sdjax.chat.turns import Turn, Wishes
from sdjax.frontend.engine_thread import Placed
from sdjax.frontend.inputs import ResolvedParams
from sdjax.outputs import CompletionOutput, RequestOutput
from sdjax.sampling_params import SamplingParams
from sdjax.serve.constraints import check_properties
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context, Entry, Generation, finite, likeliest_first
from sdjax.serve.protocol import ChatRequest, Conversation
from sdjax.serve.replies import ChatChoice, ChatLogprobs, Choice, Message, Reply, TokenLogprob
from sdjax.text.prompts import Prompt

_PARSER_COST = 2**7  # Setting a parser up takes as long as parsing this many tokens.
_MANY_TOKENS = 2**9  # To parse more than this takes long enough to delay other clients.


class Chat(Generation):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: bytes, context: Context) -> None:
        self._request = request = self._parse(body, context)
        self._parsers: dict[int, parser.ReplyParser | None] = {}  # These two are by choice.
        self._calls: collections.Counter[int] = collections.Counter()
        if request.top_logprobs and not request.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs=true", "top_logprobs")
        limits = request.max_completion_tokens, request.max_tokens, context.inputs.sampling_defaults.get("max_tokens")
        own = {
            "logprobs": request.top_logprobs if request.logprobs else None,
            "max_tokens": next((limit for limit in limits if limit is not None), None),
        }
        super().__init__(request, context, [request], own)

    def is_heavy(self, outputs: Placed) -> bool:
        unparsed = _PARSER_COST * (self._params.n - len(self._parsers))
        tokens = sum(len(output.token_ids) for _, result in outputs for output in result.outputs)
        return (self._turn.dialect is not None and max(tokens, unparsed) > _MANY_TOKENS) or super().is_heavy(outputs)

    def _parse(self, body: bytes, context: Context) -> ChatRequest:
        return ChatRequest.parse(body, context.models)

    def _read(self, given: Any, keep_last: int | None) -> Prompt:
        self._turn = turn_of(given, self._context)
        return self._context.inputs.reader.read_text(self._turn.text, self._request.add_special_tokens, keep_last)

    def _resolve(self, params: SamplingParams) -> ResolvedParams:
        if self._turn.use.needs_grammar:
            check_properties(json.dumps([tool.parameters for tool in self._turn.use.allowed]))
        return super()._resolve(params).in_turn(self._turn)

    def _reasoning_tokens(self) -> int | None:
        return sum(one.reasoning_tokens for one in self._parsers.values() if one) if self._turn.dialect else None

    def _parts(self, index: int, result: RequestOutput, output: CompletionOutput) -> list[parser.Part]:
        if index not in self._parsers:
            self._parsers[index] = self._turn.parser(result.prompt_token_ids, self._params)
        own = self._parsers[index]
        parts: list[parser.Part] = own.add(output) if own else [parser.Text("content", output.text)]
        if self._request.include_reasoning:
            return parts
        return [part for part in parts if not isinstance(part, parser.Text) or part.kind != "reasoning"]

    def _message(self, index: int, parts: list[parser.Part]) -> Message:
        reasoning, content, calls = parser.Message.of(parts)
        message = Message()
        if content is not None or not self.streams:
            message.content = content
        if reasoning is not None or (self._turn.dialect and not self.streams):
            message.reasoning = reasoning
        if calls:
            numbered = enumerate(calls, self._calls[index])
            message.tool_calls = [{"index": number, **call} for number, call in numbered] if self.streams else calls
            self._calls[index] += len(calls)
        return message

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool) -> Choice:
        message = self._message(index, self._parts(index, result, output))
        if is_first:
            message.role = "assistant"
        logprobs = None
        if output.logprobs is not None:
            logprobs = ChatLogprobs(content=list(map(self._with_likeliest, output.token_ids, output.logprobs)))
        reason = "tool_calls" if self._calls[index] and output.finish_reason == "stop" else None
        if self.streams:
            return ChatChoice(index=index, delta=message, logprobs=logprobs, finish_reason=reason)
        return ChatChoice(index=index, message=message, logprobs=logprobs, finish_reason=reason)

    def _reply(self, choices: list[Choice]) -> Reply:
        """There is one prompt, so what is said of it stands beside the choices."""
        reply = super()._reply(choices)
        for choice in choices:
            for name in choice.model_fields_set & {"prompt_token_ids", "prompt_logprobs"}:
                setattr(reply, name, getattr(choice, name))
                choice.model_fields_set.remove(name)
        return reply

    def _with_likeliest(self, token: int, entry: Entry) -> TokenLogprob:
        described = self._describe(token, entry)
        likeliest = likeliest_first(entry)[: self._params.logprobs]
        described["top_logprobs"] = [self._describe(other, entry) for other in likeliest]
        return described

    def _describe(self, token: int, entry: Entry) -> TokenLogprob:
        text = self._spell(token)
        data = self._vocabulary.bytes_of(token) if self._vocabulary else text.encode()
        return {"token": text, "logprob": finite(entry[token]), "bytes": list(data)}


def turn_of(conversation: Conversation, context: Context) -> Turn:
    """A template is code, so a request may set its variables but none of the arguments that choose one."""
    reader = context.inputs.reader
    variables = conversation.chat_template_kwargs
    arguments = inspect.signature(reader.tokenizer.apply_chat_template).parameters.keys() | {"messages", "self"}
    if any(name in arguments or isinstance(value, dict | list) for name, value in variables.items()):
        raise Refusal(400, "chat_template_kwargs may only give simple values to variables", "chat_template_kwargs")
    use = ToolUse.read(conversation.tools, conversation.tool_choice, conversation.parallel_tool_calls)
    hides_tools = use.mode == "none" and context.options.exclude_tools_when_tool_choice_none
    opens_a_turn = conversation.add_generation_prompt
    options: dict[str, Any] = {
        "chat_template": context.chat_template,
        "add_generation_prompt": not conversation.continue_final_message if opens_a_turn is None else opens_a_turn,
        "continue_final_message": conversation.continue_final_message,
    }
    if use.tools and not hides_tools:
        options["tools"] = [tool.for_template() for tool in use.tools]
    has_reasoning_field = bool(conversation.model_fields_set & {"include_reasoning", "thinking_token_budget"})
    wishes = Wishes(use, conversation.reasoning_effort, has_reasoning_field or context.options.enable_auto_tool_choice)
    return context.chats.turn(conversation.messages, variables | options, wishes)
