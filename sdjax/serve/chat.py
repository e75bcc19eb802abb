"""POST /v1/chat/completions."""

import inspect
from typing import Any

from sdjax.outputs import CompletionOutput, RequestOutput
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context, Entry, Generation, finite, likeliest_first
from sdjax.serve.protocol import ChatRequest, Conversation
from sdjax.serve.replies import ChatChoice, ChatLogprobs, Choice, Message, Reply, TokenLogprob
from sdjax.text.prompts import Prompt


class Chat(Generation):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: bytes, context: Context) -> None:
        self._request = request = ChatRequest.parse(body, context.model_name)
        if request.top_logprobs and not request.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs=true", "top_logprobs")
        limits = request.max_completion_tokens, request.max_tokens, context.inputs.sampling_defaults.get("max_tokens")
        own = {
            "logprobs": request.top_logprobs if request.logprobs else None,
            "max_tokens": next((limit for limit in limits if limit is not None), None),
        }
        super().__init__(request, context, [request], own)

    def _read(self, given: Any, keep_last: int | None) -> Prompt:
        text = render(given, self._context)
        return self._context.inputs.reader.read_text(text, self._request.add_special_tokens, keep_last)

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool) -> Choice:
        message = Message(content=output.text)
        if is_first:
            message.role = "assistant"
        logprobs = None
        if output.logprobs is not None:
            logprobs = ChatLogprobs(content=list(map(self._with_likeliest, output.token_ids, output.logprobs)))
        if self.streams:
            return ChatChoice(index=index, delta=message, logprobs=logprobs)
        return ChatChoice(index=index, message=message, logprobs=logprobs)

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


def render(conversation: Conversation, context: Context) -> str:
    """A template is code, so a request may set its variables but none of the arguments that choose one."""
    reader = context.inputs.reader
    variables = conversation.chat_template_kwargs
    arguments = inspect.signature(reader.tokenizer.apply_chat_template).parameters.keys() | {"messages", "self"}
    if any(name in arguments or isinstance(value, dict | list) for name, value in variables.items()):
        raise Refusal(400, "chat_template_kwargs may only give simple values to variables", "chat_template_kwargs")
    opens_a_turn = conversation.add_generation_prompt
    options = {
        "chat_template": context.chat_template,
        "add_generation_prompt": not conversation.continue_final_message if opens_a_turn is None else opens_a_turn,
        "continue_final_message": conversation.continue_final_message,
    }
    return reader.render(conversation.messages, variables | options)
