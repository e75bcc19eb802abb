"""Engines with different drafters over one copy of a target's weights."""

import contextlib
from collections.abc import Iterator, Mapping

from sdjax.config import Options
from sdjax.core.build import SharedTarget
from sdjax.frontend.llm_engine import LLMEngine


@contextlib.contextmanager
def engines_over_one_target(options: Mapping[str, Options]) -> Iterator[dict[str, LLMEngine]]:
    """Yields an engine for each name, and shuts all down at the end. Only their drafters may differ."""
    if any(one.has_replicas for one in options.values()):
        raise ValueError("replicas cannot share one copy of the target; remove data_parallel_size and its backend")
    shared = SharedTarget()
    engines = {}
    with contextlib.ExitStack() as stack:
        for name, own in options.items():
            try:
                engines[name] = LLMEngine(own, shared)
            except ValueError as error:
                error.add_note(f"This is the engine {name!r}.")
                raise
            stack.callback(engines[name].shutdown)
        yield engines
