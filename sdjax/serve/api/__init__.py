"""The APIs that generate text. Each has a parser for its requests, and a writer for its replies."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from sdjax.serve.api import chat, completions, messages, responses
from sdjax.serve.encoding import Json
from sdjax.serve.events import Event
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.serve.preparation import ServerContext, prepare
from sdjax.serve.protocol import GenerationBody


class Writer(Protocol):
    """Words the events of one generation as an API's JSON."""

    END: bytes  # A stream ends with this.

    def chunks(self, event: Event) -> Iterable[Json]:
        """Returns what a stream sends for the event, which may be nothing."""

    def whole(self, events: Iterable[Event]) -> Json:
        """Returns the reply to a request that is not streamed, from all its events."""


class Api(NamedTuple):
    """One API. `parse` and `writer` both take an instance of `body`."""

    id_prefix: str
    body: type[GenerationBody]
    parse: Callable[[Any], ParsedRequest]
    writer: Callable[[Any, Generation], Writer]

    def read(self, raw: bytes, context: ServerContext) -> tuple[Generation, Writer]:
        """Parses and prepares a request's body. Returns what is to run, and the writer for its reply."""
        body = self.body.read(raw, context.models)
        generation = prepare(self.parse(body), context, self.id_prefix)
        return generation, self.writer(body, generation)


APIS = {
    "/v1/chat/completions": Api("chatcmpl", chat.ChatBody, chat.parse, chat.writer),
    "/v1/completions": Api("cmpl", completions.CompletionBody, completions.parse, completions.writer),
    "/v1/responses": Api("resp", responses.ResponsesBody, responses.parse, responses.ResponsesWriter),
    "/v1/messages": Api("msg", messages.MessagesBody, messages.parse, messages.MessagesWriter),
}
