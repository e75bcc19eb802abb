"""How a value is spelled: its punctuation, its strings and its keys."""

import dataclasses
import functools
import json
from collections.abc import Hashable
from typing import Protocol

import regex as python_regex

from sdjax.text.schema.pattern_syntax import ANY_CHARACTER, Characters
from sdjax.text.schema.rules import Rules, literal, regex

_ESCAPES = {character: json.dumps(character)[1:-1] for character in ['"', "\\", *map(chr, range(32))]}
_UNESCAPED = r'[^"\\\x00-\x1f]'
_ANY_ESCAPE = r'\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f])'


class Notation(Hashable, Protocol):
    """A way of writing JSON's values. Each method returns an expression, and `text` is that of a terminal."""

    @property
    def nulls(self) -> tuple[str, ...]:
        """The spellings of null."""

    def mark(self, character: str) -> str:
        """Returns a bracket, a brace or the comma."""

    def spell(self, characters: Characters) -> str:
        """Returns the regex for one of these characters within a string."""

    def spell_text(self, text: str) -> str:
        """Returns exactly this text within a string."""

    def string(self, text: str) -> str:
        """Returns a string with its quotes."""

    def key(self, name: str) -> str:
        """Returns a listed key with its colon."""

    def any_key(self, text: str) -> str:
        """Returns any key with such a text, and its colon."""


@dataclasses.dataclass(frozen=True)
class Json:
    """The `Notation` of JSON. A character has only the spelling that `json.dumps` gives it, so a negation holds."""

    rules: Rules
    whitespace: str | None = None  # This regex may match once between any two parts.
    gap: str = ""  # This follows each comma and colon.
    nulls = ("null",)

    def mark(self, character: str) -> str:
        text = literal(character + self.gap if character in ",:" else character)
        if not self.whitespace:
            return text
        space = f"{self.rules.terminal(regex(self.whitespace))}?"
        return self.rules.terminal(f"{'' if character in '[{' else space} {text} {'' if character in ']}' else space}")

    def spell(self, characters: Characters) -> str:
        return _spelled(characters)

    def spell_text(self, text: str) -> str:
        return literal(json.dumps(text, ensure_ascii=False)[1:-1])

    def string(self, text: str) -> str:
        return self.rules.terminal(rf'"\"" ({text}) "\""')

    def key(self, name: str) -> str:
        return f"{literal(json.dumps(name, ensure_ascii=False))} {self.mark(':')}"

    def any_key(self, text: str) -> str:
        return f"{self.string(text)} {self.mark(':')}"


@functools.lru_cache(1024)
def _spelled(characters: Characters) -> str:
    if characters == ANY_CHARACTER:
        return f"(?:{_UNESCAPED}|{_ANY_ESCAPE})"
    members = python_regex.compile(characters.regex(), python_regex.VERSION1)
    escapes = [escape.replace("\\", "\\\\") for character, escape in _ESCAPES.items() if members.match(character)]
    if not escapes:
        return characters.regex()
    escaped = _ANY_ESCAPE if len(escapes) == len(_ESCAPES) else "|".join(escapes)
    return f"(?:{characters.regex(within=_UNESCAPED)}|{escaped})"
