"""Admits requests' constraints to the compiler, so that no client can fill it with work."""

import asyncio
import collections
import json
from typing import Any

from sdjax.serve.errors import Refusal
from sdjax.text.grammar import Grammar
from sdjax.text.grammar_compiler import GrammarCompiler, GrammarSource

_MAX_PROPERTIES = 10_000  # Of all that a constraint can hold, these take longest to compile.
_MAX_LARGE_WAITING = 16


class ConstraintQueue:
    """Bounds how many large constraints wait for the compiler. Only the event loop calls its methods."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        # This counts the requests that wait for each large constraint.
        self._waiting: collections.Counter[GrammarSource] = collections.Counter()

    async def compile(self, source: GrammarSource) -> Grammar:
        """Returns the compiled grammar, or raises a 429 if it would have to wait in a full queue."""
        future = self._compiler.submit(source)
        if not source.is_large:
            return await asyncio.wrap_future(future)
        is_full = source not in self._waiting and len(self._waiting) >= _MAX_LARGE_WAITING
        if is_full and future.cancel():  # That fails for one which is compiled already.
            raise Refusal(429, f"{_MAX_LARGE_WAITING} large constraints are waiting to be compiled; try again later")
        self._waiting[source] += 1
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._waiting -= collections.Counter([source])


def check_properties(schema: str) -> None:
    """Raises a 400 if the JSON schema has too many properties in all."""
    count = 0

    def add(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal count
        names = [fields.get("properties"), fields.get("required")]
        count += max(len(each) if isinstance(each, dict | list) else 0 for each in names)
        return fields

    json.loads(schema, object_hook=add)
    if count > _MAX_PROPERTIES:
        raise Refusal(400, f"the JSON schema has {count} properties; the server's limit is {_MAX_PROPERTIES}")
