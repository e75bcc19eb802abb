"""One HTTP exchange with a client that may send too much, stall or leave at any moment."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sdjax.frontend.engine_thread import OutputStream, Placed
from sdjax.serve.admission import AdmissionControl
from sdjax.serve.api import Writer
from sdjax.serve.encoding import Json, encode, encode_in_pieces, framed
from sdjax.serve.errors import REFUSED, Refusal
from sdjax.serve.events import Event, Failed, Finished, Idle, Started
from sdjax.serve.generation import Generation, check_not_aborted
from sdjax.serve.options import ServeOptions

_Result = TypeVar("_Result")
_Encoder = Callable[[Json], bytes]

KEEP_ALIVE_SECONDS = 10.0  # Agents and proxies drop a stream that is silent for a minute or five.

_COMMENT = b": keep-alive\n\n"  # It stands in where an API has no event for waiting.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_LARGE_BODY = 2**20
# Large bodies and heavy replies each have one thread, so they delay only their like.
_LARGE_BODIES = ThreadPoolExecutor(1, "sdjax-bodies")
_HEAVY_REPLIES = ThreadPoolExecutor(1, "sdjax-replies")
# Images take long to fetch and to decode, so their bodies have threads of their own too.
_IMAGE_BODIES = ThreadPoolExecutor(4, "sdjax-images")
_IMAGE_PART = re.compile(rb'"image(_url|_pil)?"')  # Within a JSON string, the quotes would be escaped.


async def parse_body(request: Request, options: ServeOptions, parse: Callable[[bytes], _Result]) -> _Result:
    """Reads the request's body, and returns what `parse` makes of it on another thread."""
    body = await _read_body(request, options)
    has_images = _IMAGE_PART.search(body)
    if len(body) < _LARGE_BODY and not has_images:
        return await asyncio.to_thread(parse, body)
    threads = _IMAGE_BODIES if has_images else _LARGE_BODIES

    async def in_turn() -> _Result:
        return await asyncio.wrap_future(threads.submit(parse, body))

    return await while_connected(request.receive, in_turn())


async def _read_body(request: Request, options: ServeOptions) -> bytes:
    too_long = Refusal(413, f"the body is longer than {options.max_body_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > options.max_body_bytes:
        raise too_long
    body = bytearray()
    parts = request.stream()
    try:
        while (part := await asyncio.wait_for(anext(parts, None), options.client_timeout)) is not None:
            body += part
            if len(body) > options.max_body_bytes:
                raise too_long
    except (TimeoutError, ClientDisconnect) as error:
        raise Refusal(408, "the body did not arrive") from error
    return bytes(body)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, _Result]) -> _Result:
    """Returns the work's result. If the client leaves first, it cancels the work and raises `ClientDisconnect`.

    The request's body must have been read, since this consumes whatever arrives.
    """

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


@dataclasses.dataclass
class Answer:
    """An ASGI response that runs a generation while its client listens. Headers wait until the engine has taken it."""

    generation: Generation
    writer: Writer
    stream: OutputStream
    admission: AdmissionControl
    timeout: float  # A client may stop reading for this many seconds.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self.timeout):
                await send(message)

        try:
            # A timeout is an OSError. The server closes a connection whose reply is cut short.
            with contextlib.suppress(OSError, ClientDisconnect):
                await while_connected(receive, self._answer(scope, receive, send_in_time))
        finally:
            self.release()

    def release(self) -> None:
        """Frees the request's room, and aborts what is left of it. A second call does nothing."""
        self.admission.release(self.stream)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.admission.submit(self.stream)
            if self.generation.request.body.stream:
                return await self._send_stream(send)
            response = Response(await self.whole_reply(), media_type="application/json")
        except REFUSED as error:
            response = Refusal.of(error).response(scope)
        self.release()  # This comes before the client can know, and send its next request.
        await response(scope, receive, send)

    async def whole_reply(self) -> bytes:
        """Waits for a request that the engine has taken, and returns its reply."""
        outputs: Placed = []
        while self.stream.unfinished:
            outputs += await self.stream.read()
        check_not_aborted(outputs)
        return await self._format(outputs, lambda events, encoder: encoder(self.writer.whole(events)))

    async def _send_stream(self, send: Send) -> None:
        """Sends server-sent events. Once the headers are out, an error can only be the last event."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last: Event = Finished()
        try:
            await self._send_events(send)
        except REFUSED as error:
            last = Failed(Refusal.of(error))
        self.release()
        body = await self._format([], lambda _, encoder: self._framed([last], encoder)) + self.writer.END
        await send({"type": "http.response.body", "body": body, "more_body": False})

    async def _send_events(self, send: Send) -> None:
        """Sends all events but the last. It is never silent for longer than `KEEP_ALIVE_SECONDS`."""
        clock = asyncio.get_running_loop().time

        async def send_body(body: bytes) -> float:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            return clock() + KEEP_ALIVE_SECONDS

        deadline = await send_body(self._framed([Started()], encode))
        while self.stream.unfinished:
            outputs: Placed = []
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    outputs = await self.stream.read()
            if body := await self._format(outputs, self._framed):
                deadline = await send_body(body)
            elif not outputs or clock() >= deadline:
                deadline = await send_body(self._framed([Idle()], encode) or _COMMENT)
            check_not_aborted(outputs)

    def _framed(self, events: Iterable[Event], encoder: _Encoder) -> bytes:
        """Returns the events' chunks as server-sent events."""
        return b"".join(framed(chunk, encoder) for event in events for chunk in self.writer.chunks(event))

    async def _format(self, outputs: Placed, write: Callable[[Iterable[Event], _Encoder], bytes]) -> bytes:
        """Returns what `write` makes of the outputs' events, on another thread if that takes long."""
        events = self.generation.events(outputs)  # It is lazy, so the parsing happens within `write`.
        if self.generation.is_heavy(outputs):
            return await asyncio.wrap_future(_HEAVY_REPLIES.submit(write, events, encode_in_pieces))
        return write(events, encode)
