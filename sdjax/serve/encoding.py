"""Encodes replies as JSON in ASCII, since they may quote a lone surrogate, which UTF-8 cannot hold."""

import json
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode(value: Json) -> bytes:
    """Returns the JSON. No other thread runs meanwhile."""
    return _ENCODER.encode(value).encode()


def encode_in_pieces(value: Json) -> bytes:
    """Returns the same bytes as `encode`. This is slower, but lets other threads run meanwhile."""
    encoded = bytearray()
    for piece in _ENCODER.iterencode(value):
        encoded += piece.encode()
    return bytes(encoded)


def json_response(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns an HTTP response with that JSON as its body."""
    return Response(encode(value), status, headers, "application/json")


def framed(chunk: Json, encoder: Callable[[Json], bytes] = encode) -> bytes:
    """Returns the chunk as a server-sent event. One that has a type is named for it."""
    name = b"event: %s\n" % chunk["type"].encode() if "type" in chunk else b""
    return b"%sdata: %s\n\n" % (name, encoder(chunk))
