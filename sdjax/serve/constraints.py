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


class Constraints:
    """Only the event loop calls its methods."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._waiting: collections.Counter[GrammarSource] = (
            collections.Counter()
        )  # Requests, by their large constraint.

    async def compile(self, source: GrammarSource) -> Grammar:
        if not source.is_large:
            return await asyncio.wrap_future(self._compiler.submit(source))
        future = self._compiler.submit(source)
        is_full = source not in self._waiting and len(self._waiting) >= _MAX_LARGE_WAITING
        if is_full and future.cancel():
            raise Refusal(429, f"{_MAX_LARGE_WAITING} large constraints are waiting to be compiled; try again later")
        self._waiting[source] += 1
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._waiting -= collections.Counter([source])


def check_properties(schema: str) -> None:
    count = 0

    def add(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal count
        names = [fields.get("properties"), fields.get("required")]
        count += max(len(each) if isinstance(each, dict | list) else 0 for each in names)
        return fields

    json.loads(schema, object_hook=add)
    if count > _MAX_PROPERTIES:
        raise Refusal(400, f"the JSON schema has {count} properties; the server's limit is {_MAX_PROPERTIES}")
