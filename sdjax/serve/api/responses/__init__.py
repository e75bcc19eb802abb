"""POST /v1/responses."""

import functools

from sdjax.errors import PromptTooLongError
from sdjax.serve.api.responses.request import ResponsesBody, parse
from sdjax.serve.api.responses.stored import StoredResponses
from sdjax.serve.api.responses.writer import ID_PREFIX, ResponsesWriter, overflow_chunks
from sdjax.serve.errors import ContextOverflow
from sdjax.serve.generation import Generation
from sdjax.serve.preparation import ServerContext, prepare


def read(raw: bytes, context: ServerContext) -> tuple[Generation, ResponsesWriter]:
    """Parses and prepares a request's body, with all that it refers to. Returns what is to run, and its writer."""
    stored = StoredResponses(context.store, context.client.key if context.client else "")
    body = stored.completed(ResponsesBody.read(raw, context.models), context.options.max_body_bytes)
    try:
        generation = prepare(parse(body), context, ID_PREFIX)
    except PromptTooLongError as error:
        overflow = ContextOverflow(error)
        if body.stream:
            overflow.chunks = overflow_chunks(body, overflow)
        raise overflow from error
    # A batch file's lines run together, so none can refer to another.
    is_kept = body.store and context.client and context.options.max_stored_bytes
    return generation, ResponsesWriter(body, generation, functools.partial(stored.keep, body) if is_kept else None)
