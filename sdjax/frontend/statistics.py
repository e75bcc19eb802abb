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
_COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
_HISTOGRAMS = {
    "time_to_first_token_seconds": _SECONDS,
    "inter_token_latency_seconds": _SECONDS,
    "request_time_per_output_token_seconds": _SECONDS,
    "e2e_request_latency_seconds": _SECONDS,
    "request_queue_time_seconds": _SECONDS,
    "request_prefill_time_seconds": _SECONDS,
    "request_decode_time_seconds": _SECONDS,
    "request_inference_time_seconds": _SECONDS,
    "request_prompt_tokens": _TOKENS,
    "request_generation_tokens": _TOKENS,
    "request_max_num_generation_tokens": _TOKENS,
    "request_params_max_tokens": _TOKENS,
    "request_params_n": _TOKENS,
    "iteration_tokens_total": _TOKENS,
}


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
    """The counters and histograms of one replica, or of an engine that has none. Counters only grow."""

    def __init__(self, depth: int, log: bool, replica: int = 0, changes_distribution: bool = False) -> None:
        self.spec = SpecStats(changes_distribution=changes_distribution)
        self._replica = replica
        self._depth = depth
        self._accepted_depths: dict[int, int] = collections.defaultdict(int)  # Drafts, counted by accepted nodes.
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self._histograms = {name: _Histogram(bounds) for name, bounds in _HISTOGRAMS.items()}
        self._finished = collections.Counter({"stop": 0, "length": 0, "abort": 0})
        self._log = log
        self.restart_log()
        if log:
            _show_log()

    def stepped(self, choices: list[Choice], updates: list[SequenceUpdate], now: float) -> None:
        """Counts a step's updates. Call it before the choices apply them."""
        generated = sum([len(update.tokens) for update in updates])
        self._counters["generation_tokens"] += generated
        self._histograms["iteration_tokens_total"].add(generated + _prefilled_tokens(choices, updates))
        for earlier, alike in itertools.groupby([choice.last_token_time for choice in choices]):
            if earlier is not None:
                self._histograms["inter_token_latency_seconds"].add(now - earlier, len(list(alike)))
        for update in updates:
            self.spec.count_step(update.decoded, update.nodes, update.accepted, update.emitted)
            if update.nodes:
                self._accepted_depths[update.accepted] += 1

    def started(self, choice: Choice, arrival_time: float) -> None:
        """Counts a choice that has had its first update."""
        assert choice.start and choice.first_token_time
        self._histograms["time_to_first_token_seconds"].add(choice.first_token_time - arrival_time)
        self._histograms["request_queue_time_seconds"].add(choice.start.scheduled_time - arrival_time)
        self._counters["prompt_tokens"] += len(choice.sequence.prompt)
        self._counters["prefix_cache_hits"] += choice.start.cached_tokens
        if choice.sequence.salt is not None:
            self._counters["prefix_cache_queries"] += len(choice.sequence.prompt)

    def finished(self, choice: Choice, arrival_time: float) -> None:
        """Counts a choice that has ended."""
        assert choice.finish and choice.finished_time
        self._finished[choice.finish.reason] += 1
        self._histograms["e2e_request_latency_seconds"].add(choice.finished_time - arrival_time)
        self._histograms["request_prompt_tokens"].add(len(choice.sequence.prompt))
        self._histograms["request_generation_tokens"].add(len(choice.tokens))
        self._histograms["request_params_max_tokens"].add(choice.sequence.limit - len(choice.sequence.prompt))
        if not (choice.start and choice.first_token_time and choice.last_token_time):
            return
        prefill = choice.first_token_time - choice.start.scheduled_time
        decode = choice.last_token_time - choice.first_token_time
        self._histograms["request_prefill_time_seconds"].add(prefill)
        self._histograms["request_decode_time_seconds"].add(decode)
        self._histograms["request_inference_time_seconds"].add(prefill + decode)
        if len(choice.tokens) > 1:
            self._histograms["request_time_per_output_token_seconds"].add(decode / (len(choice.tokens) - 1))

    def all_finished(self, choices: list[Choice]) -> None:
        """Counts a request whose choices have all ended."""
        self._histograms["request_params_n"].add(len(choices))
        self._histograms["request_max_num_generation_tokens"].add(max(len(choice.tokens) for choice in choices))

    def read(self, whole: CoreLoad, model_name: str) -> list[metrics.Metric]:
        """Returns this replica's metrics. `whole` is the load of the whole engine."""

        def labels(**more: str) -> dict[str, str]:
            return {"engine": str(self._replica), "model_name": model_name, **more}

        load = whole.replicas[self._replica] if whole.replicas else whole
        found: list[metrics.Metric] = [
            metrics.Gauge("vllm:num_requests_running", labels(), load.running),
            metrics.Gauge("vllm:num_requests_waiting", labels(), load.waiting),
            metrics.Gauge("vllm:kv_cache_usage_perc", labels(), load.kv_cache_usage),
        ]
        if whole.replicas:
            found.append(metrics.Gauge("sdjax:replica_alive", labels(), int(load.is_alive)))
            found.append(metrics.Counter("sdjax:replica_restarts", labels(), load.restarts))
        counters = self._counters | {"num_preemptions": load.preemptions}
        if self._depth:
            names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
            counters |= {f"spec_decode_{name}": getattr(self.spec, name) for name in names}
            by_position = acceptance_counts([self._accepted_depths], self._depth)[1:]
            found.append(metrics.Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels(), by_position))
        found += [metrics.Counter(f"vllm:{name}", labels(), value) for name, value in counters.items()]
        for reason, count in self._finished.items():
            found.append(metrics.Counter("vllm:request_success", labels(finished_reason=reason), count))
        return found + [histogram.read(f"vllm:{name}", labels()) for name, histogram in self._histograms.items()]

    def restart_log(self) -> None:
        """Starts the interval that the next log line covers."""
        self._logged = time.monotonic(), dict(self._counters), dataclasses.replace(self.spec)

    def log_if_due(self, read_load: Callable[[], CoreLoad]) -> None:
        """Logs the throughput and the acceptance since the last line, if that is old enough."""
        then, counters, spec = self._logged
        if not self._log or (seconds := time.monotonic() - then) < _LOG_SECONDS:
            return
        rates = {name: (count - counters[name]) / seconds for name, count in self._counters.items()}
        load = read_load()
        line = ""
        if load.replicas:
            load = load.replicas[self._replica]
            line = f"Replica {self._replica}: "
        line += f"Prompt: {rates['prompt_tokens']:.1f} tokens/s, generation: {rates['generation_tokens']:.1f} tokens/s"
        line += f", running: {load.running}, waiting: {load.waiting}, KV cache: {load.kv_cache_usage:.1%}"
        recent = self.spec - spec
        if recent.num_drafts:
            line += f", draft acceptance rate: {recent.draft_acceptance_rate:.3f}"
            line += f", system efficiency: {recent.system_efficiency:.3f}"
            line += ", under a rule that changes the distribution" if recent.changes_distribution else ""
        logger.info(line)
        self.restart_log()


def _prefilled_tokens(choices: list[Choice], updates: list[SequenceUpdate]) -> int:
    """Returns how many tokens were computed for the prompts that this step has completed."""
    return sum(
        len(choice.sequence.prompt) - update.start.cached_tokens
        for choice, update in zip(choices, updates, strict=True)
        if update.start and not choice.start
    )


def _show_log() -> None:
    """Makes the log lines visible. Whoever asks for them wants to see them, and Python hides INFO by default."""
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
