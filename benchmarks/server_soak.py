"""Loads a server of your own with requests, early disconnects, malformed bodies and sleep cycles, and checks it.

Start it with `sdjax serve MODEL --enable-sleep-mode`, in float32 so that a seed's text is exact.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import http.client
import json
import random
import re
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

_MALFORMED = [b"{", b"[]", b'{"prompt": []}', b'{"prompt": "a", "n": 0}', b'{"prompt": "a", "tools": [1]}', b"\xff"]
_SLEEP_EVERY = 100  # requests


class _Soak:
    def __init__(self, url: str) -> None:
        self._address, self._sleeping = urllib.parse.urlsplit(url), threading.Lock()
        self._bodies = [
            {"prompt": "Tell me more. " * (1 + i % 6), "seed": i, "max_tokens": 4 + 3 * i, "return_token_ids": True}
            for i in range(12)
        ]
        self._expected = [self._complete(body, stream=False)[1] for body in self._bodies]

    def act(self, number: int) -> str:
        rng = random.Random(number)
        if number % _SLEEP_EVERY == _SLEEP_EVERY // 2:
            with self._sleeping:
                for path in (f"/sleep?level={rng.choice([1, 2])}", "/wake_up"):
                    with self._open(path) as reply:
                        assert reply.status == 200, (path, reply.status)
            return "sleep cycles"
        if rng.random() < 0.1:
            with self._open("/v1/completions", rng.choice(_MALFORMED)) as reply:
                assert reply.status == 400, reply.status
            return "malformed"
        index = rng.randrange(len(self._bodies))
        if rng.random() < 0.1:
            with self._open("/v1/completions", self._bodies[index] | {"stream": True, "max_tokens": 200}) as reply:
                assert reply.status in (200, 503), reply.status
                reply.readline()
            return "left early"
        while not (outcome := self._complete(self._bodies[index], stream=rng.random() < 0.5))[0]:
            time.sleep(0.05)
        (reason, tokens), expected = outcome, self._expected[index]
        assert tokens == (expected[: len(tokens)] if reason == "abort" else expected), (number, reason)
        return "ended by sleep" if reason == "abort" else "finished"

    def gauge(self, name: str) -> float:
        with self._open("/metrics", method="GET") as reply:
            return float(re.findall(rf"^{name}\S* (\S+)$", reply.read().decode(), re.MULTILINE)[0])

    def _complete(self, body: dict[str, Any], stream: bool) -> tuple[str | None, list[int]]:
        """The finish reason, which is None if the server was asleep, and the tokens."""
        with self._open("/v1/completions", body | {"stream": stream}) as reply:
            text = reply.read().decode()
        if reply.status == 503 and "asleep" in text:
            return None, []
        if reply.status == 503 and "was aborted" in text:
            return "abort", []
        assert reply.status == 200, text
        assert not stream or text.endswith("data: [DONE]\n\n"), text
        events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if stream else [text]
        chunks = list(map(json.loads, events))
        choices = [chunk["choices"][0] for chunk in chunks if "error" not in chunk]
        assert ("error" in chunks[-1]) == (choices[-1]["finish_reason"] == "abort"), text
        assert choices[-1]["finish_reason"], text
        return choices[-1]["finish_reason"], [token for choice in choices for token in choice["token_ids"]]

    @contextlib.contextmanager
    def _open(self, path: str, body: Any = None, method: str = "POST") -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(self._address.netloc, timeout=300)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body)
            with connection.getresponse() as reply:
                yield reply


def soak(url: str, requests: int, clients: int, rounds: int = 1) -> collections.Counter[str]:
    """Raises if a request is lost or wrong, or a page leaks. Prints the server's memory after each round."""
    run, seen = _Soak(url), collections.Counter[str]()
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        for turn in range(rounds):
            seen.update(pool.map(run.act, range(turn * requests // rounds, (turn + 1) * requests // rounds)))
            deadline = time.monotonic() + 30
            while run.gauge("vllm:kv_cache_usage_perc") or run.gauge("vllm:num_requests_waiting"):
                assert time.monotonic() < deadline, "pages have leaked"
                time.sleep(0.05)
            if rounds > 1:
                print(f"{seen.total()} requests: {run.gauge('process_resident_memory_bytes') / 1e6:.0f} MB")
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()
    print(dict(soak(args.url, args.requests, args.clients, rounds=5)))
