"""One HTTP exchange with a client that may send too much, stall or leave at any moment."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sdjax.frontend.engine_thread import OutputStream, Placed
from sdjax.serve.admission import Admission
from sdjax.serve.encoding import encode, encode_in_pieces
from sdjax.serve.errors import REFUSED, Refusal
from sdjax.serve.generation import Generation, check_not_aborted
from sdjax.serve.options import ServeOptions
from sdjax.text.background import Background

_Result = TypeVar("_Result")
_Encoder = Callable[[Any], bytes]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_LARGE_BODY = 2**20
# Large bodies and heavy replies each have one thread, so they delay only their like.
_LARGE_BODIES = Background()
_HEAVY_REPLIES = Background()


async def parse_body(request: Request, options: ServeOptions, parse: Callable[[bytes], _Result]) -> _Result:
    body = await _read_body(request, options)
    if len(body) < _LARGE_BODY:
        return await asyncio.to_thread(parse, body)

    async def in_turn() -> _Result:
        return await asyncio.wrap_future(_LARGE_BODIES.submit(functools.partial(parse, body)))

    return await while_connected(request.receive, in_turn())


async def _read_body(request: Request, options: ServeOptions) -> bytes:
    too_long = Refusal(413, f"the body is longer than {options.max_body_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > options.max_body_bytes:
        raise too_long
    body, parts = bytearray(), request.stream()
    try:
        while (part := await asyncio.wait_for(anext(parts, None), options.client_timeout)) is not None:
            body += part
            if len(body) > options.max_body_bytes:
                raise too_long
    except (TimeoutError, ClientDisconnect) as error:
        raise Refusal(408, "the body did not arrive") from error
    return bytes(body)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, _Result]) -> _Result:
    """Once the body is read: if the client leaves first, the work is cancelled and ClientDisconnect is raised."""

    async def until_gone() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(until_gone())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class Answer(Response):
    """Runs a generation for as long as its client listens. Headers wait until the engine has taken it."""

    def __init__(self, generation: Generation, stream: OutputStream, admission: Admission, timeout: float) -> None:
        super().__init__()
        self._generation = generation
        self._stream = stream
        self._admission = admission
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._timeout):
                await send(message)

        try:
            # A timeout is an OSError. The server closes a connection whose reply is cut short.
            with contextlib.suppress(OSError, ClientDisconnect):
                await while_connected(receive, self._answer(scope, receive, send_in_time))
        finally:
            self._admission.release(self._stream)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        outputs: Placed = []
        try:
            await self._admission.submit(self._stream)
            if not generation.streams:
                while self._stream.unfinished:
                    outputs += await self._stream.read()
                check_not_aborted(outputs)
                body = await self._format(outputs, lambda encoder: encoder(generation.whole(outputs)))
        except REFUSED as error:
            return await Refusal.of(error).response(scope)(scope, receive, send)
        if generation.streams:
            return await self._send_events(send)
        self._admission.release(self._stream)  # This comes before the client can know, and send its next request.
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        generation = self._generation

        def events(chunks: Iterable[Any], encoder: _Encoder) -> bytes:
            return b"".join(generation.event(chunk, encoder(chunk)) for chunk in chunks)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while self._stream.unfinished:
                outputs = await self._stream.read()
                body = await self._format(outputs, functools.partial(events, generation.chunks(outputs)))
                await send({"type": "http.response.body", "body": body, "more_body": True})
                check_not_aborted(outputs)
            last = generation.last_chunks()
        except REFUSED as error:
            last = generation.failure_chunks(Refusal.of(error))
        self._admission.release(self._stream)
        await send({"type": "http.response.body", "body": events(last, encode) + generation.END, "more_body": False})

    async def _format(self, outputs: Placed, write: Callable[[_Encoder], bytes]) -> bytes:
        if not self._generation.is_heavy(outputs):
            return write(encode)
        return await asyncio.wrap_future(_HEAVY_REPLIES.submit(lambda: write(encode_in_pieces)))
