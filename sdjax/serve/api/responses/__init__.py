"""POST /v1/responses."""

from sdjax.errors import PromptTooLongError
from sdjax.serve.api.responses.request import ResponsesBody, parse
from sdjax.serve.api.responses.stored import StoredResponses
from sdjax.serve.api.responses.writer import ID_PREFIX, ResponsesWriter, overflow_chunks
from sdjax.serve.errors import ContextOverflow, Refusal
from sdjax.serve.generation import Generation
from sdjax.serve.preparation import ServerContext, prepare, sampling_params


def read(raw: bytes, context: ServerContext) -> tuple[Generation, ResponsesWriter]:
    """Parses and prepares a request's body. Returns what is to run, and its writer."""
    body = read_body(raw, context)
    # A batch file's lines run together, so none can refer to another.
    is_kept = body.store and context.client and context.options.max_stored_bytes
    if body.background and not is_kept:
        raise Refusal(400, "background needs store=true, and a server that stores responses", "background")
    if body.background and body.stream:
        raise Refusal(400, "a response in the background cannot be streamed; retrieve it by its id", "background")
    tools = body.offered_tools()
    request = parse(body, tools)
    try:
        generation = prepare(request, context, ID_PREFIX)
    except PromptTooLongError as error:
        chunks = overflow_chunks(body, sampling_params(request, context), error) if body.stream else []
        raise ContextOverflow(error, chunks) from error
    return generation, ResponsesWriter(body, generation, tools, _stored(context).keeper(body) if is_kept else None)


def read_body(raw: bytes, context: ServerContext) -> ResponsesBody:
    """Returns a request's body, with all that it refers to in its input."""
    return _stored(context).completed(ResponsesBody.read(raw, context.models), context.options.max_body_bytes)


def _stored(context: ServerContext) -> StoredResponses:
    return StoredResponses(context.store, context.client.key if context.client else "")
