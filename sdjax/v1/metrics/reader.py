"""vLLM's import path for the types of `sdjax.metrics`."""

from sdjax.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
