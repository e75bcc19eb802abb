"""An engine's running totals, as `spec_stats`, as metrics under vLLM's names, and as a line in the log."""

import bisect
import collections
import dataclasses
import itertools
import logging
import time
from collections.abc import Sequence

from sdjax import metrics
from sdjax.core.scheduling.plan import Work
from sdjax.core.scheduling.scheduler import Scheduler
from sdjax.core.scheduling.sequence import Request
from sdjax.outputs import SpecStats

logger = logging.getLogger("sdjax.stats")

_LOG_SECONDS = 5.0
_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 2.5, 5)]
_TOKENS = [float(digits * 10**power) for power in range(6) for digits in (1, 2, 5)]


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self, name: str, labels: dict[str, str]) -> metrics.Histogram:
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts), strict=True))
        return metrics.Histogram(name, labels, buckets["+Inf"], self._sum, buckets)


class Statistics:
    def __init__(self, depth: int, log: bool) -> None:
        self.spec = SpecStats()  # never reset: counters only grow
        self.preemptions = 0
        self._by_depth = [0] * depth
        self._prompt_tokens = self._output_tokens = self._prefix_queries = self._prefix_hits = 0
        self._finished = collections.Counter({"stop": 0, "length": 0, "abort": 0})
        self._first_token, self._between_tokens, self._per_token = (_Histogram(_SECONDS) for _ in range(3))
        self._latency, self._queued = _Histogram(_SECONDS), _Histogram(_SECONDS)
        self._prompt_lengths, self._output_lengths = _Histogram(_TOKENS), _Histogram(_TOKENS)
        self._log = log
        self.restart_log()
        if log:
            _show_log()

    def sampled(self, work: Work, nodes: int, depth: int, emitted: int, now: float) -> None:
        """Call it before the request takes the tokens."""
        request, times = work.request, work.request.metrics
        if times.last_token_time is not None:
            self._between_tokens.add(now - times.last_token_time)
        else:
            self._first_token.add(now - times.arrival_time)
            self._prompt_tokens += request.prompt_length
            self._prefix_queries += request.prompt_length * (request.salt is not None)
            self._prefix_hits += request.num_cached_tokens
        self.spec.count_step(work.decodes, nodes, depth, emitted)
        if nodes and (counts := times.spec_token_acceptance_counts):
            counts[0] += 1
            for level in range(min(depth, len(self._by_depth))):
                counts[level + 1] += 1
                self._by_depth[level] += 1

    def generated(self, tokens: int) -> None:
        self._output_tokens += tokens

    def finished(self, request: Request) -> None:
        times, tokens = request.metrics, len(request.tokens) - request.prompt_length
        self._finished[request.finish_reason or "abort"] += 1
        self._latency.add((times.finished_time or times.arrival_time) - times.arrival_time)
        self._prompt_lengths.add(request.prompt_length)
        self._output_lengths.add(tokens)
        if times.time_in_queue is not None:
            self._queued.add(times.time_in_queue)
        if tokens > 1 and times.first_token_time and times.last_token_time:
            self._per_token.add((times.last_token_time - times.first_token_time) / (tokens - 1))

    def read(self, scheduler: Scheduler, model_name: str) -> list[metrics.Metric]:
        def labels(**more: str) -> dict[str, str]:
            return {"engine": "0", "model_name": model_name, **more}

        gauges = dict(
            zip(("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"), _load(scheduler), strict=True)
        )
        counters = {
            "prompt_tokens": self._prompt_tokens,
            "generation_tokens": self._output_tokens,
            "prefix_cache_queries": self._prefix_queries,
            "prefix_cache_hits": self._prefix_hits,
            "num_preemptions": self.preemptions,
        }
        histograms = {
            "time_to_first_token_seconds": self._first_token,
            "inter_token_latency_seconds": self._between_tokens,
            "request_time_per_output_token_seconds": self._per_token,
            "e2e_request_latency_seconds": self._latency,
            "request_queue_time_seconds": self._queued,
            "request_prompt_tokens": self._prompt_lengths,
            "request_generation_tokens": self._output_lengths,
        }
        found: list[metrics.Metric] = [metrics.Gauge(f"vllm:{name}", labels(), value) for name, value in gauges.items()]
        if self._by_depth:
            names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
            counters |= {f"spec_decode_{name}": getattr(self.spec, name) for name in names}
            found.append(metrics.Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels(), list(self._by_depth)))
        found += [metrics.Counter(f"vllm:{name}", labels(), value) for name, value in counters.items()]
        for reason, count in self._finished.items():
            found.append(metrics.Counter("vllm:request_success", labels(finished_reason=reason), count))
        return found + [histogram.read(f"vllm:{name}", labels()) for name, histogram in histograms.items()]

    def restart_log(self) -> None:
        self._logged = time.monotonic(), self._prompt_tokens, self._output_tokens, dataclasses.replace(self.spec)

    def log_if_due(self, scheduler: Scheduler) -> None:
        """The figures are those since the last line."""
        then, prompt_tokens, output_tokens, spec = self._logged
        if not self._log or (seconds := time.monotonic() - then) < _LOG_SECONDS:
            return
        line = (
            "Prompt: {:.1f} tokens/s, generation: {:.1f} tokens/s, running: {}, waiting: {}, KV cache: {:.1%}".format(
                (self._prompt_tokens - prompt_tokens) / seconds,
                (self._output_tokens - output_tokens) / seconds,
                *_load(scheduler),
            )
        )
        if (recent := self.spec - spec).num_drafts:
            line += f", draft acceptance rate: {recent.draft_acceptance_rate:.3f}"
            line += f", system efficiency: {recent.system_efficiency:.3f}"
        logger.info(line)
        self.restart_log()


def _load(scheduler: Scheduler) -> tuple[int, int, float]:
    waiting, allocator = sum(not request.finished for request in scheduler.waiting), scheduler.allocator
    return len(scheduler.running), waiting, 1 - allocator.num_free / allocator.num_pages


def _show_log() -> None:
    """Whoever asks for these lines wants to see them, and Python's default is to hide INFO."""
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
