"""A call's arguments in each format: as text, and as the grammar of those that fit a schema."""

import dataclasses
import json
import re
from typing import Any

from sdjax.chat.formats import KEY, CallFormat
from sdjax.chat.lark import Lark, without
from sdjax.chat.tagged import TaggedArguments
from sdjax.text.schema.formulas import NEVER
from sdjax.text.schema.notation import Json, Notation
from sdjax.text.schema.pattern_syntax import Characters
from sdjax.text.schema.rules import literal, regex
from sdjax.text.schema.shapes import Object
from sdjax.text.schema.writer import writing

# A template writes any key bare, and these are the ones that the parser reads back. It strips a key's whitespace.
_KEY_EDGE = r'[^"{},\s\x00-\x1f]'
_BARE_KEY = rf'{_KEY_EDGE}(?:[^"{{}},\x00-\x1f]*{_KEY_EDGE})?'


def written(arguments: dict[str, Any], form: CallFormat) -> str:
    """Returns a call's arguments as a model of this format writes them."""
    if form.arguments == "json":
        return _json(arguments)
    if form.arguments == "bare":
        return _bare(arguments, form.quote)
    opening, closing = form.tags
    return "".join(opening.replace(KEY, key) + _plain(value) + closing for key, value in arguments.items())


def arguments_rule(schema: dict[str, Any], form: CallFormat, lark: Lark) -> str:
    """Returns the rule for arguments that fit a schema, in any order, and adds it to the grammar.

    A call gets no arguments beyond those that its schema lists, unless the schema asks for them.
    """
    # Chat templates write JSON with these separators, and fixing them lets the grammar force more tokens.
    notation: Notation = _Bare(lark, form.quote) if form.arguments == "bare" else Json(lark, gap=" ")
    with writing(schema, notation, lark, any_order=True) as writer:
        tagged = TaggedArguments(schema, form, writer, lark) if form.arguments == "tags" else None
        alternatives = []
        for shape in writer.shapes(writer.root):
            if isinstance(shape, Object):
                members = writer.members(shape, (tagged or writer).member, _takes_unlisted(shape))
                alternatives.append((tagged or writer).object(members))
        return writer.any_of(alternatives)


def _takes_unlisted(shape: Object) -> bool:
    """Returns whether a schema lists no arguments, or says outright that there may be others."""
    stated = [one for one in shape.members if one.is_stated]
    return not stated or any(one.patterns or one.others not in (None, NEVER) for one in stated)


@dataclasses.dataclass(frozen=True)
class _Bare:
    """The `Notation` of JSON with bare keys, and with a quote of its own around strings that have no escapes."""

    lark: Lark
    quote: str
    nulls = ("null", "None")  # Gemma's template writes Python's.

    def mark(self, character: str) -> str:
        return literal(character)

    def spell(self, characters: Characters) -> str:
        return characters.regex()

    def spell_text(self, text: str) -> str:
        return literal(text)

    def string(self, text: str) -> str:
        lark, quote = self.lark, self.quote
        content = f"{text} & /[^\\x01\\x02]*/ & {without(quote)}"  # transformers' parser reserves those two.
        if lark.is_token(quote):
            return f"{lark.markup(quote)} {lark.terminal(content)} {lark.markup(quote)}"
        return lark.terminal(f"{literal(quote)} ({content}) {literal(quote)}")

    def key(self, name: str) -> str:
        return self.lark.markup(_bare_key(name, self.quote) + ":")

    def any_key(self, text: str) -> str:
        # With a colon in a key, the lexer would take the value for more of the key.
        return self.lark.terminal(f'({text} & {regex(_BARE_KEY)} & /[^:]*/) ":"')


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _bare(value: Any, quote: str) -> str:
    """Returns a value as JSON with bare keys, and with `quote` around its strings."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_bare_key(key, quote)}:{_bare(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _bare_key(key: str, quote: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else quote + key + quote
