"""POST /tokenize, /detokenize and the routes that count a conversation's tokens. They do not use the model."""

from pydantic import Field

from sdjax._utils.checks import check_int
from sdjax.serve.api import chat, messages, responses
from sdjax.serve.api.responses.request import conversation
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.preparation import ServerContext, attachments, render
from sdjax.serve.protocol import Body, Conversation
from sdjax.text.image_reader import Attachments

_MAX_TEXT = 2**20  # These routes take this many characters or tokens.


class _TokenizeBody(Body, Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # By default a prompt gets them, and a conversation does not.
    return_token_strs: bool = False


class _DetokenizeBody(Body):
    tokens: list[int] = Field(max_length=_MAX_TEXT, fail_fast=True)


def tokenize(raw: bytes, context: ServerContext) -> Json:
    """Returns the tokens of a prompt or a conversation."""
    body = _TokenizeBody.read(raw, context.models)
    reader = context.inputs.reader
    if body.prompt is not None and body.messages is not None:
        raise Refusal(400, "give prompt or messages, not both", "messages")
    text, attached = _rendered(body, body, context) if body.prompt is None else (body.prompt, Attachments())
    if len(text) > _MAX_TEXT:
        raise Refusal(400, f"prompt must be a string of at most {_MAX_TEXT} characters", "prompt")
    adds_special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
    tokens = reader.encode_with_images(text, adds_special, attached)
    spelled = reader.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": reader.max_model_len, "tokens": tokens, "token_strs": spelled}


def detokenize(raw: bytes, context: ServerContext) -> Json:
    """Returns the text of some token ids."""
    tokens = _DetokenizeBody.read(raw, context.models).tokens
    reader = context.inputs.reader
    for token in tokens:
        check_int("each of tokens", token, 0, reader.vocab_size - 1)
    return {"prompt": reader.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)}


def count_tokens(raw: bytes, context: ServerContext) -> Json:
    """Returns the length of the prompt of a request to /v1/messages."""
    body = messages.MessagesBody.read(raw, context.models)
    return _count(messages.conversation(body), body, context)


def count_chat_tokens(raw: bytes, context: ServerContext) -> Json:
    """Returns the length of the prompt of a request to /v1/chat/completions."""
    body = chat.ChatBody.read(raw, context.models)
    return _count(body, body, context, body.add_special_tokens)


def count_response_tokens(raw: bytes, context: ServerContext) -> Json:
    """Returns the length of the prompt of a request to /v1/responses."""
    body = responses.read_body(raw, context)
    return {"object": "response.input_tokens"} | _count(conversation(body, body.offered_tools()), body, context)


def _count(counted: Conversation, body: Body, context: ServerContext, add_special_tokens: bool = False) -> Json:
    """Returns the length of a conversation. It may exceed the model's, as a client wants to learn."""
    reader = context.inputs.reader
    text, attached = _rendered(counted, body, context)
    longest = max(_MAX_TEXT, 8 * reader.max_model_len)
    if len(text) > longest:
        raise Refusal(400, f"the conversation has {len(text)} characters; the limit is {longest}", "messages")
    return {"input_tokens": len(reader.encode_with_images(text, add_special_tokens, attached))}


def _rendered(given: Conversation, body: Body, context: ServerContext) -> tuple[str, Attachments]:
    turn = render(given, context)
    return turn.text, attachments(turn, given, body, context)


ROUTES = {
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/v1/messages/count_tokens": count_tokens,
    "/v1/chat/completions/input_tokens": count_chat_tokens,
    "/v1/responses/input_tokens": count_response_tokens,
}
