"""uvicorn's HTTP connection, with the time limit on a request's headers that it lacks."""

import asyncio

from uvicorn.protocols.http.auto import AutoHTTPProtocol


def connection_class(timeout: float) -> type[asyncio.Protocol]:
    """Returns a protocol class that closes a connection whose headers take more than `timeout` seconds.

    The time runs from connecting or, for a later request of the connection, from its first byte.
    """

    class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._set_deadline()

        def data_received(self, data: bytes) -> None:
            exchange = self.cycle  # uvicorn makes a new one when a request's headers are complete.
            super().data_received(data)
            if self.cycle is not exchange:
                self._clear_deadline()
            elif exchange is None or exchange.response_complete:
                self._set_deadline()

        def connection_lost(self, error: Exception | None) -> None:
            self._clear_deadline()
            super().connection_lost(error)

        def _set_deadline(self) -> None:
            if self._deadline is None:
                self._deadline = self.loop.call_later(timeout, self.transport.close)

        def _clear_deadline(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
                self._deadline = None

    return Connection
