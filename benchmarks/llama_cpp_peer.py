"""llama.cpp as a contender: a `llama-server` of our own on loopback, timed by its own clock."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

from sdjax.bench import Contender, Timing

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def llama_server(program: str, gguf: str, flags: Sequence[str], max_tokens: int) -> Iterator[Contender]:
    def run(prompts: list[list[int]]) -> Timing:
        (prompt,) = prompts
        settings = {"n_predict": max_tokens, "temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
        reply = _ask(url, "completion", {"prompt": prompt, **settings})
        clock = reply["timings"]
        tokens = reply.get("tokens") or [-1] * clock["predicted_n"]  # ik_llama.cpp gives only their count.
        steps = len(tokens) - 1 - clock.get("draft_n_accepted", 0)
        return Timing(len(prompt), clock["prompt_ms"] / 1e3, clock["predicted_ms"] / 1e3, [tokens], steps)

    with running(program, gguf, ["--parallel", "1", *flags]) as url:
        yield run


@contextlib.contextmanager
def running(program: str, gguf: str, flags: Sequence[str]) -> Iterator[str]:
    """Its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, command = (
        f"http://127.0.0.1:{port}",
        [program, "--model", gguf, "--host", "127.0.0.1", "--port", str(port), *flags],
    )
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 600
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    _ask(url, "health")
                    break
                time.sleep(0.5)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read()[-2000:]}")
            yield url
        finally:
            server.terminate()


def _ask(url: str, route: str, body: Any = None) -> Any:
    data = body and json.dumps(body).encode()
    with _DIRECT.open(
        urllib.request.Request(f"{url}/{route}", data, {"Content-Type": "application/json"}), timeout=3600
    ) as reply:
        return json.load(reply)
