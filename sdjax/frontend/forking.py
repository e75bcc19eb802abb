"""Refuses an engine in a forked child. JAX's threads do not survive a fork, so it would wait for them for ever."""

import functools
import os


def check_not_forked() -> None:
    """Raises if this process was forked from one that has engines. The first call marks its process as having them."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had created an LLM, and JAX cannot run after a fork; "
            "start it with multiprocessing's 'spawn' method, and create the LLM there"
        )


@functools.cache
def _first_process() -> int:
    return os.getpid()
