"""How long one request took, as `--enable-per-request-metrics` reports it beside the usage."""

from sdjax.chat.parser import Text
from sdjax.outputs import RequestMetrics
from sdjax.serve.events import Delta


class Timings:
    """Follows the deltas of a request that has one choice."""

    def __init__(self) -> None:
        self._latest: RequestMetrics | None = None
        self._tokens = 0
        self._first_content_time: float | None = None

    def note(self, delta: Delta, is_streamed: bool) -> None:
        """Takes the choice's next delta. Only a stream shows when the content began."""
        self._latest = metrics = delta.result.metrics
        self._tokens += len(delta.output.token_ids)
        has_content = any(isinstance(part, Text) and part.kind == "content" for part in delta.parts)
        if is_streamed and has_content and metrics and self._first_content_time is None:
            self._first_content_time = metrics.last_token_time

    def report(self) -> dict[str, float | None]:
        """Returns the times, under vLLM's names. They count from when the request left the queue."""
        times = self._latest
        if not (times and times.first_scheduled_time and times.first_token_time and times.last_token_time):
            return {}
        scheduled, first, last = times.first_scheduled_time, times.first_token_time, times.last_token_time
        content = self._first_content_time
        return {
            "queue_time_ms": 1000 * (scheduled - times.arrival_time),
            "time_to_first_token_ms": 1000 * (first - scheduled),
            "time_to_first_content_token_ms": 1000 * (content - scheduled) if content else None,
            "generation_time_ms": 1000 * (last - first),
            "mean_itl_ms": 1000 * (last - first) / (self._tokens - 1) if self._tokens > 1 else None,
            "tokens_per_second": self._tokens / (last - scheduled) if last > scheduled else None,
        }
