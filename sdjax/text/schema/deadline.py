"""Bounds the work on a request's schemas, which could otherwise grow exponentially."""

import time

TOO_COMPLEX = "the schema is too complex"
_SECONDS = 3.0


class Deadline:
    """A limit on the time of the thread that made it. A busy machine thus makes no schema too complex."""

    def __init__(self) -> None:
        self._end = time.thread_time() + _SECONDS

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise ValueError(f"{TOO_COMPLEX}: its grammar was not written within {_SECONDS:g} seconds")
