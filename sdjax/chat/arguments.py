"""A call's arguments in each format: as text, and as the grammar of those that fit a schema.

llguidance compiles JSON schemas itself. For the other formats, this file takes a schema apart down to the values
that are JSON there too. It refuses a keyword that it cannot enforce.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from sdjax._utils.checks import check_int
from sdjax.chat.formats import KEY, CallFormat
from sdjax.chat.lark import ANY_TEXT, NOTHING, Lark, literal, regex, without
from sdjax.chat.schemas import JSON_TYPES, referred, types_of

# Chat templates write JSON with these separators, and fixing them lets the grammar force more tokens.
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_BARE_KEY = "[A-Za-z0-9_$.@-]+"
# llguidance enforces these values of `format`, and refuses others. To a validator, those are only annotations.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # It is an escape, a class or one character.
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_VALUES = (
    *_OF_NUMBERS,
    *("minLength", "maxLength", "pattern", "items", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
)
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum")
_UNSUPPORTED = (
    *("not", "if", "contains", "prefixItems", "unevaluatedItems", "uniqueItems", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "$dynamicRef"),
)


def written(arguments: dict[str, Any], form: CallFormat) -> str:
    """Returns a call's arguments as a model of this format writes them."""
    if form.arguments == "json":
        return _json(arguments)
    if form.arguments == "bare":
        return _bare(arguments, form.quote)
    opening, closing = form.tags
    return "".join(opening.replace(KEY, key) + _plain(value) + closing for key, value in arguments.items())


def arguments_rule(schema: dict[str, Any], form: CallFormat, lark: Lark) -> str:
    """Returns the rule for arguments that fit a schema, and adds it to the grammar.

    An object gets no arguments beyond those that it lists, unless its schema asks for them.
    """
    schema = {"type": "object"} | _without_annotations(schema)
    try:
        if form.arguments == "json":
            return lark.rule(_json_expression(_closed(schema)))
        rules = _Rules(schema, form, lark)
        return rules.value(schema, rules.bare if form.arguments == "bare" else rules.tagged_arguments)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"its schema is invalid: {error}") from error


def _without_annotations(schema: Any) -> Any:
    """Returns the schema without the keywords that pydantic and zod write, and that rule nothing out."""
    if isinstance(schema, list):
        return list(map(_without_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            kept[key] = {name: _without_annotations(one) for name, one in value.items()}
        elif key in ("const", "enum"):
            kept[key] = value
        elif not (key == "format" and value not in _FORMATS) and (key, value) != ("propertyNames", {"type": "string"}):
            kept[key] = _without_annotations(value)
    return kept


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema with unlisted properties ruled out, if it is plain and does not say otherwise."""
    is_plain = "properties" in schema and not any(keyword in schema for keyword in (*_COMBINING, *_UNSUPPORTED))
    if is_plain and all(key in schema["properties"] for key in schema.get("required", ())):
        return {"additionalProperties": False} | schema
    return schema


_Writer = Callable[[str, dict[str, Any]], str]  # It takes one type, and a schema that combines nothing.


class _Rules:
    """Writes the grammar of one tool's arguments, for a format in which they are not JSON."""

    def __init__(self, root: dict[str, Any], form: CallFormat, lark: Lark) -> None:
        self._root = root
        self._form = form
        self._lark = lark
        self._referred: dict[tuple[str, _Writer], str] = {}

    def value(self, schema: Any, writer: _Writer) -> str:
        """Returns the rule for a value. It resolves references and unions, and leaves the rest to the writer."""
        schema = {} if schema is True else schema
        self._check(schema)
        if "$ref" in schema:
            key = schema["$ref"], writer
            if key not in self._referred:
                name = self._referred[key] = self._lark.reserve()
                self._lark.define(name, self.value(referred(schema["$ref"], self._root), writer))
            return self._referred[key]
        if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            stated = {"type": schema["type"]} if "type" in schema else {}
            return self._lark.any_of([self.value(stated | branch, writer) for branch in branches])
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return self._lark.any_of([writer("const", {"const": value}) for value in values])
        types = types_of(schema, self._root)
        if "number" in types:
            types.remove("integer")
        return self._lark.any_of([writer(name, schema) for name in JSON_TYPES if name in types])

    def bare(self, kind: str, schema: dict[str, Any]) -> str:
        """Returns the expression for a value of one type, in JSON with bare keys. It is a `_Writer`."""
        lark = self._lark
        if kind == "const":
            return lark.markup(_bare(schema["const"], self._form.quote))
        if kind == "string":
            return self._quoted(_string(schema))
        if kind == "null":
            return lark.any_of(['"null"', '"None"'])  # Gemma's template writes Python's.
        if kind == "array":
            return self._bare_array(schema)
        if kind == "object":
            return f'"{{" {self._bare_members(schema)} "}}"'
        return lark.rule(_json_expression({"type": kind} | {key: schema[key] for key in _OF_NUMBERS if key in schema}))

    def tagged_arguments(self, kind: str, schema: dict[str, Any]) -> str:
        """Returns the expression for all the arguments, each between tags. It is a `_Writer`."""
        lark = self._lark
        opening = self._form.tags[0]
        if kind == "const":
            return lark.markup(written(schema["const"], self._form))
        if (members := _members(schema)) is None:
            before, _, after = opening.partition(KEY)
            any_opening = lark.terminal(f'{literal(before)} /[^>"\\n]+/ {literal(after)}')
            # With no name to look its type up by, a value comes out as text.
            others = schema.get("additionalProperties", True)
            if others is False or "string" not in types_of(others, self._root):
                return NOTHING
            return f"({any_opening} {self._tagged_value(others)})*"
        parts = []
        for key, value, is_required in members:
            if not key or re.search('[>"\n]', key):
                raise ValueError(f"the argument name {key!r} cannot stand in a tag")
            argument = f"{literal(opening.replace(KEY, key))} {self._tagged_value(value)}"
            parts.append(argument if is_required else f"({argument})?")
        return " ".join(parts) or NOTHING

    def _tagged_value(self, schema: Any) -> str:
        """Returns the expression for a value between tags, with its closing tag."""
        types = types_of(schema, self._root)
        if types == {"boolean"} and not any(keyword in schema for keyword in _COMBINING):
            spellings = ("true", "false", "True", "False")  # Qwen's template writes Python's.
            return self._lark.any_of([literal(one + self._form.tags[1]) for one in spellings])
        if "string" not in types:
            return self._tagged_json(schema)
        return self.value(schema, self._tagged_text)

    def _tagged_text(self, kind: str, schema: dict[str, Any]) -> str:
        """Returns the expression for a tagged value that may be text. It is a `_Writer`."""
        closing = self._form.tags[1]
        if kind == "const":
            return literal(_plain(schema["const"]) + closing)
        if kind == "string":
            return self._lark.terminal(f"({_string(schema)} & {without(closing.strip())}) {literal(closing)}")
        if kind == "null":
            return literal("null" + closing)
        # The lexer cannot follow text and JSON at once. Text can spell the JSON, and is read as that.
        if "string" in types_of(schema, self._root):
            return self._tagged_text("string", schema)
        return self._tagged_json(schema | {"type": kind})

    def _tagged_json(self, schema: Any) -> str:
        """Returns the expression for a tagged value that is written as JSON."""
        if '"$ref"' in (text := json.dumps(schema)):
            # Its references lead from the arguments' root, which has to come along.
            moved = json.loads(f"[{text}, {json.dumps(self._root)}]".replace('"$ref": "#', '"$ref": "#/$defs/root'))
            schema = moved[0] | {"$defs": {"root": moved[1]}}
        return f"{self._lark.rule(_json_expression(schema))} {literal(self._form.tags[1])}"

    def _quoted(self, text: str) -> str:
        """Returns the expression for a quoted string. transformers' parser reserves the characters 1 and 2."""
        lark, quote = self._lark, self._form.quote
        content = f"{text} & /[^\\x01\\x02]*/ & {without(quote)}"
        if lark.is_token(quote):
            return f"{lark.markup(quote)} {lark.terminal(content)} {lark.markup(quote)}"
        return lark.terminal(f"{literal(quote)} ({content}) {literal(quote)}")

    def _bare_array(self, schema: dict[str, Any]) -> str:
        least = check_int("minItems", schema.get("minItems", 0), 0)
        most = None if schema.get("maxItems") is None else check_int("maxItems", schema["maxItems"], least)
        if most == 0:
            return '"[" "]"'
        item = self._bare_value(schema.get("items", True))
        repeats = (
            f"{max(least - 1, 0)},{'' if most is None else most - 1}"  # These are the bounds after the first item.
        )
        more = "" if most == 1 else f'("," {item}){{{repeats}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _bare_members(self, schema: dict[str, Any]) -> str:
        """Returns the expression for what stands between the braces of a bare object."""
        lark = self._lark
        if (members := _members(schema)) is None:
            others = schema.get("additionalProperties", True)
            member = others is not False and f"/{_BARE_KEY}:/ {self._bare_value(others)}"
            return f'({member} ("," {member})*)?' if member else NOTHING
        # Gemma's template sorts the keys. `first` is what may follow the brace, and `later` what may follow a member.
        first = later = NOTHING
        for key, value, is_required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
            rest = f"{lark.markup(_bare_key(key, self._form.quote) + ':')} {self._bare_value(value)} {later}"
            first = lark.rule(rest if is_required else f"{rest} | {first}")
            later = lark.rule(f'"," {first}' if is_required else f'"," {rest} | {later}')
        return first

    def _bare_value(self, schema: Any) -> str:
        """Returns the rule for a bare value. One with no schema may hold others like it, so its rule is recursive."""
        if schema not in (True, {}):
            return self.value(schema, self.bare)
        key = "", self.bare
        if key not in self._referred:
            name = self._referred[key] = self._lark.reserve()
            self._lark.define(name, self.value({}, self.bare))
        return self._referred[key]

    def _check(self, schema: dict[str, Any]) -> None:
        """Raises if the schema has a keyword that cannot be enforced here."""
        combining = [keyword for keyword in _COMBINING if keyword in schema]
        refused = [keyword for keyword in _UNSUPPORTED if schema.get(keyword, False) is not False]
        if len(schema.get("allOf", ())) > 1:
            refused.append("allOf")
        if "oneOf" in schema and "discriminator" not in schema and self._overlap(schema["oneOf"]):
            refused.append("oneOf")
        if combining and (beside := [keyword for keyword in (*combining[1:], *_OF_VALUES) if keyword in schema]):
            refused.append(f"{beside[0]} beside {combining[0]}")
        if refused:
            raise ValueError(f"{refused[0]} cannot be enforced in this model's format, {self._form.names[0]}")

    def _overlap(self, branches: list[Any]) -> bool:
        """Whether a value might fit more than one of these schemas."""
        types = [name for branch in branches for name in types_of(branch, self._root)]
        return len(set(types)) < len(types) and not all("const" in branch for branch in branches)


def _members(schema: dict[str, Any]) -> list[tuple[str, Any, bool]] | None:
    """Returns each member's key and schema, and whether it is required. None means that the object lists none."""
    required = dict.fromkeys(schema.get("required", ()), schema.get("additionalProperties", True))
    listed = schema.get("properties", {})
    if not listed and not required and ("properties" not in schema or schema.get("additionalProperties")):
        return None
    unlisted = {key: value for key, value in required.items() if key not in listed}
    return [(key, value, key in required) for key, value in (listed | unlisted).items()]


def _string(schema: dict[str, Any]) -> str:
    """Returns a terminal's expression for the strings that fit a schema."""
    parts = [ANY_TEXT]
    if "minLength" in schema or "maxLength" in schema:
        least = check_int("minLength", schema.get("minLength", 0), 0)
        most = check_int("maxLength", schema["maxLength"], least) if "maxLength" in schema else ""
        parts.append(regex(f"(?s:.{{{least},{most}}})"))
    if pattern := schema.get("pattern"):
        parts.append(regex(_whole_text_pattern(pattern)))
    return " & ".join(parts)


def _whole_text_pattern(pattern: str) -> str:
    """Returns a regex for the whole texts in which a schema's pattern matches.

    That may match anywhere, and a terminal's has to match all. Its classes are also only ASCII.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)

    def whole(pieces: list[str]) -> str:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[starts : len(pieces) - ends]
        if "^" in inner or "$" in inner:
            raise ValueError(f"the pattern {pattern!r} cannot be enforced in this format, since a group holds ^ or $")
        core = re.sub(r"\\.", lambda found: _ASCII_CLASSES.get(found[0], found[0]), "".join(inner))
        return f"{'' if starts else '(?s:.*)'}(?:{core}){'' if ends else '(?s:.*)'}"

    return "|".join(map(whole, branches))


def _json_expression(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _JSON_STYLE)}"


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
    return key if re.fullmatch(_BARE_KEY, key, re.ASCII) else quote + key + quote
