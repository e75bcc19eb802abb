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
from sdjax.serve.admission import AdmissionControl
from sdjax.serve.app import make_app
from sdjax.serve.connection import connection_class
from sdjax.serve.options import ServeOptions

_GRACE = 2.0  # Aborted requests get this many seconds to tell their clients.


class Server:
    """Serves a model over OpenAI's and Anthropic's HTTP APIs, in the background until `close`.

    Example:
        with Server(llm, port=0) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    Args:
        llm: The `LLM` or `LLMEngine` to serve. It stays usable meanwhile, and afterwards.
        **keywords: The fields of `ServeOptions`.

    Attributes:
        url: The address that it listens on, such as "http://127.0.0.1:8000".
    """

    def __init__(self, llm: LLM | LLMEngine, **keywords: Any) -> None:
        check_fields(keywords, ServeOptions, "option")
        self._options = options = ServeOptions(**keywords)
        self._llm = AsyncLLM(llm.llm_engine if isinstance(llm, LLM) else llm)
        self._admission = AdmissionControl(self._llm, options)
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
        """Waits for the engine's warm-up, and returns False if `timeout` seconds pass first.

        Raises:
            EngineDeadError: The engine has died.
        """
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
        """Runs uvicorn until `close`. It then drains, aborts the requests that are left, and drops their clients."""
        serving = asyncio.create_task(self._uvicorn.serve([self._socket]))
        while not (self._admission.draining and self._uvicorn.started) and not serving.done():
            await asyncio.sleep(0.1)
        self._uvicorn.should_exit = True
        await asyncio.wait([serving], timeout=self._options.drain_timeout)
        if not serving.done():
            with contextlib.suppress(EngineDeadError):
                await self._llm.abort_all()
            await asyncio.wait([serving], timeout=_GRACE)
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
        await serving


def listen(options: ServeOptions) -> socket.socket:
    """Returns a socket that listens on the options' host and port."""
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot listen on {options.host}, port {options.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit both options.
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Without it, a reply that is never read holds its connection for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * options.client_timeout))
    return listener
