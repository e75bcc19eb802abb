"""One HTTP exchange with a client that may send too much, stall or leave at any moment."""

import asyncio
import contextlib
import hmac
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdjax.serve.driver import Driver, News, Ticket
from sdjax.serve.errors import Refusal, encode, json_response
from sdjax.serve.options import ServeOptions
from sdjax.serve.writing import Reply

_Result = TypeVar("_Result")

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class RequireKey:
    """Middleware, so that no route can be forgotten."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key):
                return await Refusal(401, "the API key is missing or wrong").response()(scope, receive, send)
        await self._app(scope, receive, send)


async def read_body(request: Request, options: ServeOptions) -> bytes:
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


class Generation(Response):
    """Runs a ticket for as long as its client listens. Headers wait until the engine has taken it."""

    def __init__(self, driver: Driver, ticket: Ticket, reply: Reply, timeout: float) -> None:
        super().__init__()
        self._driver, self._ticket, self._reply, self._timeout = driver, ticket, reply, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._timeout):
                await send(message)

        try:
            # A timeout is an OSError. The server closes a connection whose reply is cut short.
            with contextlib.suppress(OSError, ClientDisconnect):
                await while_connected(receive, self._answer(scope, receive, send_in_time))
        finally:
            self._driver.close(self._ticket)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        news: News = []
        try:
            await self._driver.submit(self._ticket)
            if self._ticket.streams:
                return await self._stream(send)
            while self._ticket.unfinished:
                news += await self._ticket.news()
        except (Refusal, ValueError) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(503, str(error))
            return await refusal.response()(scope, receive, send)
        self._driver.close(self._ticket)  # before the client can know, and send the next
        response = await asyncio.to_thread(lambda: json_response(self._reply.whole(news)))  # logprobs can be many
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def send_events(events: list[bytes], more: bool) -> None:
            body = b"".join(b"data: %s\n\n" % event for event in events)
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while self._ticket.unfinished:
                await send_events(list(map(encode, self._reply.chunks(await self._ticket.news()))), True)
            last = self._reply.last_chunks()
        except Refusal as refusal:
            last = [refusal.body()]
        self._driver.close(self._ticket)
        await send_events([*map(encode, last), b"[DONE]"], False)
