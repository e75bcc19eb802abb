"""What `LLM.get_metrics` returns: a snapshot in vLLM's types."""

import dataclasses


@dataclasses.dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclasses.dataclass
class Counter(Metric):
    value: int


@dataclasses.dataclass
class Gauge(Metric):
    value: float


@dataclasses.dataclass
class Vector(Metric):
    """A counter for each position in a draft."""

    values: list[int]


@dataclasses.dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # for each upper bound, "+Inf" last, how many values were at most that
