"""Errors in OpenAI's shape, and on its route in Anthropic's."""

import logging
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from sdjax.errors import EngineAsleepError, EngineDeadError, EngineNotReadyError
from sdjax.serve.encoding import json_response

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """Takes any of `REFUSED`."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, str(error.detail))
        if isinstance(error, EngineAsleepError):
            return cls(503, f"the engine is asleep ({', '.join(error.parts)}); POST /wake_up first")
        return cls(503 if isinstance(error, EngineNotReadyError | EngineDeadError) else 400, str(error))

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self)[:2000], "type": kind, "param": self.param, "code": self.status}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Agents shorten the conversation when they see these words.
        cause = "prompt is too long: " if re.match("the prompt.*max_model_len", str(self)) else ""
        return {"type": "error", "error": {"type": kind, "message": cause + str(self)[:2000]}}

    def response(self, scope: Scope) -> Response:
        """Also writes a log line. That lacks the message, which may quote the prompt."""
        if scope["path"] != "/health":
            field = f", because of the field {self.param!a}" if self.param else ""
            logger.warning("Refused a request to %a with status %d%s", scope["path"][:100], self.status, field)
        body = self.anthropic_body() if scope["path"].startswith("/v1/messages") else self.body()
        return json_response(body, self.status, _HEADERS.get(self.status))


REFUSED = (Refusal, ValueError, HTTPException, EngineNotReadyError, EngineDeadError)
