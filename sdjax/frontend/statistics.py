"""An engine's running totals, as `spec_stats`, as metrics under vLLM's names, and as a line in the log."""

import bisect
import collections
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Sequence

from sdjax import metrics
from sdjax.core.messages import CoreLoad, SequenceUpdate
from sdjax.frontend.choice import Choice, acceptance_counts
from sdjax.outputs import SpecStats

logger = logging.getLogger("sdjax.stats")

_LOG_SECONDS = 5.0
_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 2.5, 5)]
_TOKENS = [float(digits * 10**power) for power in range(6) for digits in (1, 2, 5)]


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def read(self, name: str, labels: dict[str, str]) -> metrics.Histogram:
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts), strict=True))
        return metrics.Histogram(name, labels, buckets["+Inf"], self._sum, buckets)


class Statistics:
    """Those of one replica. Counters only grow."""

    def __init__(self, depth: int, log: bool, replica: int = 0) -> None:
        self.spec = SpecStats()
        self._replica = replica
        self._depth = depth
        self._accepted_depths: dict[int, int] = collections.defaultdict(int)  # It counts drafts, as a choice's does.
        self._prompt_tokens = 0
        self._output_tokens = 0
        self._prefix_queries = 0
        self._prefix_hits = 0
        self._finished = collections.Counter({"stop": 0, "length": 0, "abort": 0})
        self._first_token = _Histogram(_SECONDS)
        self._between_tokens = _Histogram(_SECONDS)
        self._per_token = _Histogram(_SECONDS)
        self._latency = _Histogram(_SECONDS)
        self._queued = _Histogram(_SECONDS)
        self._prompt_lengths = _Histogram(_TOKENS)
        self._output_lengths = _Histogram(_TOKENS)
        self._log = log
        self.restart_log()
        if log:
            _show_log()

    def stepped(self, choices: list[Choice], updates: list[SequenceUpdate], now: float) -> None:
        """Call it before the choices take their updates."""
        self._output_tokens += sum([len(update.tokens) for update in updates])
        for earlier, alike in itertools.groupby([choice.last_token_time for choice in choices]):
            if earlier is not None:
                self._between_tokens.add(now - earlier, len(list(alike)))
        for update in updates:
            self.spec.count_step(update.decoded, update.nodes, update.accepted, update.emitted)
            if update.nodes:
                self._accepted_depths[update.accepted] += 1

    def started(self, choice: Choice, arrival_time: float) -> None:
        assert choice.start and choice.first_token_time
        self._first_token.add(choice.first_token_time - arrival_time)
        self._queued.add(choice.start.scheduled_time - arrival_time)
        self._prompt_tokens += len(choice.sequence.prompt)
        self._prefix_hits += choice.start.cached_tokens
        if choice.sequence.salt is not None:
            self._prefix_queries += len(choice.sequence.prompt)

    def finished(self, choice: Choice, arrival_time: float) -> None:
        assert choice.finish and choice.finished_time
        self._finished[choice.finish.reason] += 1
        self._latency.add(choice.finished_time - arrival_time)
        self._prompt_lengths.add(len(choice.sequence.prompt))
        self._output_lengths.add(len(choice.tokens))
        if len(choice.tokens) > 1 and choice.first_token_time and choice.last_token_time:
            self._per_token.add((choice.last_token_time - choice.first_token_time) / (len(choice.tokens) - 1))

    def read(self, whole: CoreLoad, model_name: str) -> list[metrics.Metric]:
        def labels(**more: str) -> dict[str, str]:
            return {"engine": str(self._replica), "model_name": model_name, **more}

        load = whole.replicas[self._replica] if whole.replicas else whole
        gauges = {
            "num_requests_running": load.running,
            "num_requests_waiting": load.waiting,
            "kv_cache_usage_perc": load.kv_cache_usage,
        }
        counters = {
            "prompt_tokens": self._prompt_tokens,
            "generation_tokens": self._output_tokens,
            "prefix_cache_queries": self._prefix_queries,
            "prefix_cache_hits": self._prefix_hits,
            "num_preemptions": load.preemptions,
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
        if whole.replicas:
            found.append(metrics.Gauge("sdjax:replica_alive", labels(), int(load.is_alive)))
            found.append(metrics.Counter("sdjax:replica_restarts", labels(), load.restarts))
        if self._depth:
            names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
            counters |= {f"spec_decode_{name}": getattr(self.spec, name) for name in names}
            found.append(
                metrics.Vector(
                    "vllm:spec_decode_num_accepted_tokens_per_pos",
                    labels(),
                    acceptance_counts([self._accepted_depths], self._depth)[1:],
                )
            )
        found += [metrics.Counter(f"vllm:{name}", labels(), value) for name, value in counters.items()]
        for reason, count in self._finished.items():
            found.append(metrics.Counter("vllm:request_success", labels(finished_reason=reason), count))
        return found + [histogram.read(f"vllm:{name}", labels()) for name, histogram in histograms.items()]

    def restart_log(self) -> None:
        self._logged = time.monotonic(), self._prompt_tokens, self._output_tokens, dataclasses.replace(self.spec)

    def log_if_due(self, read_load: Callable[[], CoreLoad]) -> None:
        """The figures are those since the last line."""
        then, prompt_tokens, output_tokens, spec = self._logged
        if not self._log or (seconds := time.monotonic() - then) < _LOG_SECONDS:
            return
        load = read_load()
        line = ""
        if load.replicas:
            load = load.replicas[self._replica]
            line = f"Replica {self._replica}: "
        line += (
            f"Prompt: {(self._prompt_tokens - prompt_tokens) / seconds:.1f} tokens/s, "
            f"generation: {(self._output_tokens - output_tokens) / seconds:.1f} tokens/s, "
            f"running: {load.running}, waiting: {load.waiting}, KV cache: {load.kv_cache_usage:.1%}"
        )
        if (recent := self.spec - spec).num_drafts:
            line += f", draft acceptance rate: {recent.draft_acceptance_rate:.3f}"
            line += f", system efficiency: {recent.system_efficiency:.3f}"
        logger.info(line)
        self.restart_log()


def _show_log() -> None:
    """Whoever asks for these lines wants to see them, and Python's default is to hide INFO."""
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
