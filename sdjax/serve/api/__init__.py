"""The APIs that generate text. Each has a parser for its requests, and a writer for its replies."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from sdjax.serve.api import chat, chat_batch, completions, messages, responses
from sdjax.serve.encoding import Json
from sdjax.serve.events import Event
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.serve.preparation import ServerContext, prepare
from sdjax.serve.protocol import GenerationBody

_Body = TypeVar("_Body", bound=GenerationBody)


class Writer(Protocol):
    """Words the events of one generation as an API's JSON."""

    END: bytes  # A stream ends with this.

    def chunks(self, event: Event) -> Iterable[Json]:
        """Returns what a stream sends for the event, which may be nothing."""

    def whole(self, events: Iterable[Event]) -> Json:
        """Returns the reply to a request that is not streamed, from all its events."""


# It parses and prepares a request's body, and returns what is to run and the writer for its reply.
Api = Callable[[bytes, ServerContext], tuple[Generation, Writer]]


def _api(
    id_prefix: str,
    body_class: type[_Body],
    parse: Callable[[_Body], ParsedRequest],
    writer: Callable[[_Body, Generation], Writer],
) -> Api:
    """Returns an API whose requests stand alone."""

    def read(raw: bytes, context: ServerContext) -> tuple[Generation, Writer]:
        body = body_class.read(raw, context.models)
        generation = prepare(parse(body), context, id_prefix)
        return generation, writer(body, generation)

    return read


APIS: dict[str, Api] = {
    "/v1/chat/completions": _api("chatcmpl-", chat.ChatBody, chat.parse, chat.writer),
    "/v1/chat/completions/batch": _api("chatcmpl-", chat_batch.BatchBody, chat_batch.parse, chat_batch.writer),
    "/v1/completions": _api("cmpl-", completions.CompletionBody, completions.parse, completions.writer),
    "/v1/responses": responses.read,
    "/v1/messages": _api("msg_", messages.MessagesBody, messages.parse, messages.MessagesWriter),
}
