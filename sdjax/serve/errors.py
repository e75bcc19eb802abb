"""Errors in OpenAI's shape, and on its route in Anthropic's."""

import logging
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from sdjax.errors import EngineAsleepError, EngineDeadError, EngineNotReadyError, PromptTooLongError
from sdjax.serve.encoding import Json, framed, json_response

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    """An error for the client, with its HTTP status. `param` names the field that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """Returns the refusal for an exception of any type in `REFUSED`."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, str(error.detail))
        if isinstance(error, EngineAsleepError):
            return cls(503, f"the engine is asleep ({', '.join(error.parts)}); POST /wake_up first")
        if isinstance(error, EngineNotReadyError | EngineDeadError):
            return cls(503, str(error))
        if isinstance(error, PromptTooLongError):
            return ContextOverflow(error)
        return cls(400, str(error))

    def body(self) -> Json:
        """Returns the error in OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self)[:2000], "type": kind, "param": self.param, "code": self.status}}

    def anthropic_body(self) -> Json:
        """Returns the error in Anthropic's shape."""
        kind = "api_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)[:2000]}}

    def response(self, scope: Scope) -> Response:
        """Returns the HTTP response, and logs a line. That lacks the message, which may quote the prompt."""
        if scope["path"] != "/health":
            field = f", because of the field {self.param!a}" if self.param else ""
            logger.warning("Refused a request to %a with status %d%s", scope["path"][:100], self.status, field)
        body = self.anthropic_body() if scope["path"].startswith("/v1/messages") else self.body()
        return json_response(body, self.status, _HEADERS.get(self.status))


class ContextOverflow(Refusal):
    """The refusal of a prompt that is too long, in the words at which agents shorten their conversation.

    A client that knows an overflow only as part of a stream gets that stream's `chunks` instead.
    """

    CODE = "context_length_exceeded"

    def __init__(self, error: PromptTooLongError, chunks: Sequence[Json] = ()) -> None:
        super().__init__(400, f"this model's maximum context length is {error.max_model_len} tokens: {error}")
        self.error = error
        self.chunks = chunks

    def body(self) -> Json:
        return {"error": super().body()["error"] | {"code": self.CODE}}

    def anthropic_body(self) -> Json:
        message = f"prompt is too long: {self.error.tokens} tokens > {self.error.max_model_len} maximum"
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    def response(self, scope: Scope) -> Response:
        if not self.chunks:
            return super().response(scope)
        logger.warning("Failed a stream of %a, because its prompt is too long", scope["path"][:100])
        return Response(b"".join(map(framed, self.chunks)), media_type="text/event-stream")


# These become a `Refusal`. Any other exception is a fault of the server's.
REFUSED = (Refusal, ValueError, HTTPException, EngineNotReadyError, EngineDeadError)
