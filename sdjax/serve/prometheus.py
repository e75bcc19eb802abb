"""The engine's metrics in Prometheus's text format."""

from collections.abc import Iterable, Sequence

import prometheus_client
from prometheus_client import core

from sdjax import metrics

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST


class _Snapshot:
    def __init__(self, found: Sequence[metrics.Metric]) -> None:
        self._found = found

    def collect(self) -> Iterable[core.Metric]:
        families: dict[str, core.Metric] = {}
        for one in self._found:
            kind = "counter" if isinstance(one, metrics.Vector) else type(one).__name__.lower()
            family = families.setdefault(one.name, core.Metric(one.name, one.name.partition(":")[2], kind))
            if isinstance(one, metrics.Histogram):
                for bound, count in one.buckets.items():
                    family.add_sample(f"{one.name}_bucket", one.labels | {"le": bound}, count)
                family.add_sample(f"{one.name}_count", one.labels, one.count)
                family.add_sample(f"{one.name}_sum", one.labels, one.sum)
            elif isinstance(one, metrics.Vector):
                for position, value in enumerate(one.values):
                    family.add_sample(f"{one.name}_total", one.labels | {"position": str(position)}, value)
            elif isinstance(one, metrics.Counter | metrics.Gauge):
                family.add_sample(one.name + "_total" * (kind == "counter"), one.labels, one.value)
        return families.values()


def render(found: Sequence[metrics.Metric]) -> bytes:
    """With those of the process, such as its memory."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Snapshot(found))
    prometheus_client.ProcessCollector(registry=registry)
    return prometheus_client.generate_latest(registry)
