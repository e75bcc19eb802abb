"""JSON as ASCII, since a message may quote a lone surrogate, which pydantic's own encoder refuses."""

import json
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response


def _fields_that_are_set(model: BaseModel) -> dict[str, Any]:
    return {name: value for name, value in vars(model).items() if name in model.model_fields_set}


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_fields_that_are_set)


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def encode_in_pieces(value: Any) -> bytes:
    """This is slower, but lets other threads run meanwhile."""
    encoded = bytearray()
    for piece in _ENCODER.iterencode(value):
        encoded += piece.encode()
    return bytes(encoded)


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")
