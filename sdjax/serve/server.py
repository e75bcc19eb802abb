"""Listens, serves on a thread of its own, and drains."""

import asyncio
import contextlib
import socket
import threading
from typing import Any, Self

import uvicorn

from sdjax._utils.checks import check_fields
from sdjax.async_llm import AsyncLLM
from sdjax.errors import EngineDeadError
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.llm import LLM
from sdjax.serve.admission import Admission
from sdjax.serve.app import make_app
from sdjax.serve.connection import connection_class
from sdjax.serve.options import ServeOptions

_GRACE = 2.0  # seconds for aborted requests to say so


class Server:
    """Serves an `LLM` or `LLMEngine` in the background until `close`. The keywords are the fields of `ServeOptions`.

    with Server(llm, port=0) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    """

    def __init__(self, llm: LLM | LLMEngine, **keywords: Any) -> None:
        check_fields(keywords, ServeOptions, "option")
        self._options = options = ServeOptions(**keywords)
        self._llm = AsyncLLM(llm.llm_engine if isinstance(llm, LLM) else llm)
        self._admission = Admission(self._llm, options)
        app = make_app(self._llm, self._admission, options)
        self._socket = listen(options)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        # No access log: a line for each request costs time, and a path can hold anything.
        config = uvicorn.Config(
            app,
            http=connection_class(options.client_timeout),
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            timeout_keep_alive=60,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="sdjax-server", daemon=True)
        self._thread.start()

    def wait_until_ready(self, timeout: float | None = None) -> bool:
        """Until the engine has warmed up. Raises if it has died."""
        ready = self._admission.ready.wait(timeout)
        if self._admission.failure and not self._admission.draining:
            raise EngineDeadError(self._admission.failure)
        return ready

    def close(self) -> None:
        """Takes no new requests, and gives those that run `drain_timeout` to finish. The `LLM` stays usable."""
        self._admission.draining = True
        self._thread.join()

    def __enter__(self) -> Self:
        try:
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._uvicorn.serve([self._socket]))
        while not (self._admission.draining and self._uvicorn.started) and not serving.done():
            await asyncio.sleep(0.1)
        self._uvicorn.should_exit = True
        if (await asyncio.wait([serving], timeout=self._options.drain_timeout))[1]:
            with contextlib.suppress(EngineDeadError):
                await self._llm.abort_all()
            await asyncio.wait([serving], timeout=_GRACE)
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
        await serving


def listen(options: ServeOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot listen on {options.host}, port {options.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit both
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a reply that is never read would hold its connection for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * options.client_timeout))
    return listener
