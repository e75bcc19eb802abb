"""Measures the throughput and latencies of an OpenAI-compatible server, as its clients see them."""

import concurrent.futures
import dataclasses
import itertools
import json
import math
import random
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import httpx2
import numpy as np

from sdjax._utils.checks import check_float, check_int
from sdjax.bench.table import format_table

ROUTES = {"chat": "chat/completions", "completions": "completions"}

_TIMEOUT = 3600  # A server may be silent for this many seconds. An overloaded one is slow, not broken.


@dataclasses.dataclass(frozen=True)
class Traffic:
    """How many requests are sent, and when. They arrive as a Poisson process."""

    requests: int
    rate: float = math.inf  # This many arrive in a second.
    concurrency: int = 256  # Further ones wait, and a request's clock starts only when it is sent.
    seed: int = 0

    def __post_init__(self) -> None:
        check_int("num_prompts", self.requests, 1, 10**6)
        check_int("max_concurrency", self.concurrency, 1, 4096)
        if self.rate != math.inf:
            check_float("request_rate", self.rate, 0, open_below=True)


@dataclasses.dataclass
class Exchange:
    """The timings of one request."""

    sent: float
    chunks: list[float] = dataclasses.field(default_factory=list)  # Each piece of text came at this time.
    tokens: int = 0
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class ServingReport:
    """The results of a run. Each latency is its median and 99th percentile in seconds, or None if none was seen."""

    completed: int
    failed: int
    first_error: str | None
    seconds: float
    output_tokens: int
    time_to_first_token: tuple[float, float] | None
    time_per_output_token: tuple[float, float] | None  # It is a request's mean, after its first token.
    inter_token_latency: tuple[float, float] | None  # It is between chunks, which may hold several tokens.

    def __str__(self) -> str:
        rows = [
            [name.replace("_", " "), *(f"{1000 * seconds:.1f}" for seconds in pair)]
            for name in ("time_to_first_token", "time_per_output_token", "inter_token_latency")
            if (pair := getattr(self, name))
        ]
        lines = [
            f"{self.completed} requests in {self.seconds:.1f} s: {self.completed / self.seconds:.2f} requests/s, "
            f"{self.output_tokens / self.seconds:.1f} output tokens/s",
            format_table(["ms", "median", "p99"], rows),
        ]
        if self.failed:
            lines.append(f"{self.failed} failed, the first with: {self.first_error}")
        return "\n".join(lines)


class ApiClient:
    """Sends requests to a server, and times them. It uses no proxy or redirect, which would be timed too."""

    def __init__(self, url: str, key: str | None = None, endpoint: str = "chat") -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"the address must begin with http:// or https://, not {url!r}")
        self._base = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}/v1"
        self._endpoint = endpoint
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    def first_model(self) -> str:
        """Returns the name of the first model that the server lists."""
        try:
            return _checked(self._http.get(f"{self._base}/models")).json()["data"][0]["id"]
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ValueError(f"cannot list the models at {self._base}: {error}") from error

    def stream(self, prompt: str, fields: Mapping[str, Any]) -> Exchange:
        """Sends one prompt, with `fields` in its body, and times the streamed reply. A failure is its `error`."""
        body = {"messages": [{"role": "user", "content": prompt}]} if self._endpoint == "chat" else {"prompt": prompt}
        body |= {**fields, "stream": True, "stream_options": {"include_usage": True}}
        exchange = Exchange(time.perf_counter())
        finish = None
        try:
            with self._http.stream("POST", f"{self._base}/{ROUTES[self._endpoint]}", json=body) as reply:
                for event in httpx2.EventSource(_checked(reply)):
                    if event.data != "[DONE]":
                        finish = _note(exchange, json.loads(event.data)) or finish
            if finish in (None, "abort"):
                raise ValueError("the stream was cut short")
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, AttributeError, TypeError) as error:
            exchange.error = str(error) or type(error).__name__
        exchange.tokens = exchange.tokens or len(exchange.chunks)  # A server may leave the usage out.
        return exchange


def _checked(reply: httpx2.Response) -> httpx2.Response:
    if reply.status_code != 200:
        raise ValueError(f"HTTP {reply.status_code}: {reply.read()[:500].decode(errors='replace')}")
    return reply


def measure(client: ApiClient, prompts: Sequence[str], traffic: Traffic, fields: Mapping[str, Any]) -> ServingReport:
    """Sends the traffic, repeating the prompts if need be, and reports on it. `fields` go into each request's body."""
    rng = random.Random(traffic.seed)
    pool = concurrent.futures.ThreadPoolExecutor(traffic.concurrency)
    pending = []
    started = due = time.perf_counter()
    try:
        for prompt in itertools.islice(itertools.cycle(prompts), traffic.requests):
            time.sleep(max(0.0, due - time.perf_counter()))
            pending.append(pool.submit(client.stream, prompt, fields))
            due += rng.expovariate(traffic.rate)
        exchanges = [future.result() for future in pending]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return summarize(exchanges, time.perf_counter() - started)


def summarize(exchanges: Sequence[Exchange], seconds: float) -> ServingReport:
    """Returns the report on these requests, which took `seconds` in all. The latencies leave failed ones out."""
    good = [one for one in exchanges if not one.error]
    errors = [one.error for one in exchanges if one.error]
    if not good:
        raise ValueError(f"every request failed, the first with: {errors[0]}")
    timed = [one for one in good if one.chunks]
    first_token = [one.chunks[0] - one.sent for one in timed]
    per_token = [(one.chunks[-1] - one.chunks[0]) / (one.tokens - 1) for one in timed if one.tokens > 1]
    between_chunks = [later - earlier for one in timed for earlier, later in itertools.pairwise(one.chunks)]
    latencies = map(_percentiles, (first_token, per_token, between_chunks))
    tokens = sum(one.tokens for one in good)
    return ServingReport(len(good), len(errors), errors[0] if errors else None, seconds, tokens, *latencies)


def _note(exchange: Exchange, event: dict[str, Any]) -> str | None:
    """Adds a server-sent event to the exchange. Returns its finish reason, if it has one."""
    if event.get("error"):
        raise ValueError(str(event["error"])[:500])
    exchange.tokens = (event.get("usage") or {}).get("completion_tokens") or exchange.tokens
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    if choice.get("text") or any(delta.get(key) for key in ("content", "reasoning", "reasoning_content")):
        exchange.chunks.append(time.perf_counter())
    return choice.get("finish_reason")


def _percentiles(values: list[float]) -> tuple[float, float] | None:
    return (float(np.median(values)), float(np.percentile(values, 99))) if values else None
