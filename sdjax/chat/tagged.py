"""The grammar of arguments that each stand between tags.

A string stands there as it is, and any other value as JSON. The parser tries the text as each type that the argument
may have, and takes it for a string last. So a string must not look like a value that the schema rules out.
"""

import re
from collections.abc import Iterator
from typing import Any

from sdjax.chat.formats import KEY, CallFormat
from sdjax.chat.lark import Lark, without
from sdjax.chat.schemas import argument_types
from sdjax.text.schema.entries import Entries, entries_rule
from sdjax.text.schema.formulas import Conditions
from sdjax.text.schema.pattern_syntax import Characters
from sdjax.text.schema.patterns import Pattern
from sdjax.text.schema.rules import literal
from sdjax.text.schema.scalars import plain_number, spellings, text_of
from sdjax.text.schema.shapes import INTEGER, KINDS, Constants, Number, Shape, String, meet
from sdjax.text.schema.writer import Writer

# The parser may read a text in which one of these matches as a value of that kind.
_LOOKS_LIKE = {
    "null": Pattern(r"^\s*(null|None)\s*$"),
    "boolean": Pattern(r"^\s*(?i:true|false|0|1)\s*$"),
    "number": Pattern(r"^\s*[+-]?\.?\p{Nd}[\p{Nd}_.]*([eE][+-]?[\p{Nd}_]+)?\s*$"),
    "array": Pattern(r"^\s*\["),
    "object": Pattern(r"^\s*\{"),
}
_BEGINS_LIKE_A_NUMBER = Pattern(r"^[\d-]")


class TaggedArguments:
    """Writes one tool's arguments. It leaves the values that are JSON to the writer."""

    def __init__(self, schema: dict[str, Any], form: CallFormat, writer: Writer, lark: Lark) -> None:
        self._types = argument_types(schema)
        self._opening, self._closing = form.tags
        self._writer = writer
        self._lark = lark

    def object(self, members: Entries | None) -> str | None:
        return members and entries_rule(members, "", any_order=True, rules=self._lark)

    def member(self, key: str | String, wanted: Conditions) -> str | None:
        """Returns the expression for an argument with its tags. It is a `MemberWriter`."""
        # With no name to look its type up by, a value comes out as text.
        types = self._types.get(key, []) if isinstance(key, str) else []
        values = list(filter(None, self._values(self._writer.shapes(wanted), types)))
        opening = self._opening_tag(key) if values else None
        return opening and f"{opening} {self._lark.any_of(values)}"

    def _opening_tag(self, key: str | String) -> str | None:
        if isinstance(key, str):
            if not key or re.search('[>"\n]', key):
                raise ValueError(f"the argument name {key!r} cannot stand in a tag")
            return literal(self._opening.replace(KEY, key))
        before, _, after = self._opening.partition(KEY)
        text = self._text(key)
        return text and self._lark.terminal(f'{literal(before)} ({text} & /[^>"\\n]+/) {literal(after)}')

    def _values(self, shapes: list[Shape], types: list[str]) -> Iterator[str | None]:
        """Yields the expressions for a value with its closing tag. The parser tries it as each of the `types`."""
        kinds = dict.fromkeys("number" if name == "integer" else name for name in types if name != "string")
        # Free text can spell any value. That is safe where the schema allows all that the parser would make of it.
        free = KINDS | {"number": Number() if "number" in types else INTEGER}
        safe = {kind for kind in kinds if free[kind] in shapes}
        if String() not in shapes:
            safe -= {"array", "object"}
        typed = [shape for shape in shapes if shape.kind in kinds and not (String() in shapes and shape.kind in safe)]
        yield from map(self._typed, typed)

        misread = [_LOOKS_LIKE[kind] for kind in kinds if kind not in safe]
        if any(isinstance(shape, Number) and not plain_number(shape) for shape in typed):
            misread.append(_BEGINS_LIKE_A_NUMBER)  # The lexer cannot follow a text and a bounded number at once.
        for shape in shapes:
            string = meet(shape, String(unmatched=tuple(misread)))
            if isinstance(string, String | Constants) and (text := self._text(string)):
                yield self._closed(f"{text} & {without(self._closing.strip())}")

    def _typed(self, shape: Shape) -> str | None:
        """Returns the expression for a value that is no string, with its closing tag."""
        if isinstance(shape, Constants):
            return self._closed(" | ".join(literal(text) for value in shape.values for text in _spellings(value)))
        if isinstance(shape, Number) and (number := plain_number(shape)):
            return self._closed(number)
        value = self._writer.shape(shape)
        return value and f"{value} {literal(self._closing)}"

    def _closed(self, text: str) -> str:
        return self._lark.terminal(f"({text}) {literal(self._closing)}")

    def _text(self, shape: String | Constants) -> str | None:
        return text_of(shape, Characters.regex, literal, self._lark)


def _spellings(value: bool | float | None) -> list[str]:
    """Returns the ways to write a constant. Qwen's template writes Python's."""
    return ["null", "None"] if value is None else [*spellings(value), str(value)]
