"""The engine's metrics in Prometheus's text format."""

from collections.abc import Iterable, Sequence
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from sdjax import metrics

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST

_FAMILIES = {metrics.Gauge: GaugeMetricFamily, metrics.Histogram: HistogramMetricFamily}  # The others are counters.


class _Snapshot:
    """A collector of metrics that have been read already. Those of one name have the same labels, in the same order."""

    def __init__(self, found: Sequence[metrics.Metric]) -> None:
        self._found = found

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Any] = {}
        for one in self._found:
            if one.name not in families:
                kind = _FAMILIES.get(type(one), CounterMetricFamily)
                names = [*one.labels, "position"] if isinstance(one, metrics.Vector) else list(one.labels)
                families[one.name] = kind(one.name, one.name.partition(":")[2], labels=names)
            family, labels = families[one.name], list(one.labels.values())
            if isinstance(one, metrics.Histogram):
                family.add_metric(labels, list(one.buckets.items()), one.sum)
            elif isinstance(one, metrics.Vector):
                for position, value in enumerate(one.values):
                    family.add_metric([*labels, str(position)], value)
            elif isinstance(one, metrics.Counter | metrics.Gauge):
                family.add_metric(labels, one.value)
        return families.values()


def render(found: Sequence[metrics.Metric]) -> bytes:
    """Returns the text of these metrics, and of those of the process, such as its memory."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Snapshot(found))
    prometheus_client.ProcessCollector(registry=registry)
    return prometheus_client.generate_latest(registry)
