"""What `LLM.get_metrics` returns: a snapshot in vLLM's types."""

import dataclasses


@dataclasses.dataclass
class Metric:
    """One series, with a name such as "vllm:prompt_tokens"."""

    name: str
    labels: dict[str, str]


@dataclasses.dataclass
class Counter(Metric):
    """A total since the engine was made."""

    value: int


@dataclasses.dataclass
class Gauge(Metric):
    """A present value."""

    value: float


@dataclasses.dataclass
class Vector(Metric):
    """A counter for each position in a draft."""

    values: list[int]


@dataclasses.dataclass
class Histogram(Metric):
    """The distribution of a value, such as a latency."""

    count: int
    sum: float
    buckets: dict[str, int]  # for each upper bound, "+Inf" last, how many values were at most that
