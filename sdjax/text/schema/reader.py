"""Reads a JSON schema's keywords into a formula. It takes those of every draft from 4 on, and ignores annotations."""

import functools
import math
import reprlib
from collections.abc import Iterator
from typing import Any

from sdjax.text.schema import formulas
from sdjax.text.schema.deadline import Deadline
from sdjax.text.schema.formats import FORMATS
from sdjax.text.schema.formulas import ALWAYS, NEVER, AllOf, AnyOf, Formula, If, Is, Limit, Reference, conditions
from sdjax.text.schema.patterns import Pattern
from sdjax.text.schema.references import References
from sdjax.text.schema.shapes import INTEGER, KINDS, Array, Constants, Members, Number, Object, Shape, String, exact

_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems", "maxContains")
_JOINING = {"allOf": AllOf, "anyOf": AnyOf, "oneOf": formulas.OneOf}
_OF_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_SIZED: dict[str, type[String | Array | Object]] = {"Length": String, "Items": Array, "Properties": Object}
_SCALAR_KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_NOUNS: dict[Any, str] = {dict: "an object", list: "an array", str: "a string", bool: "a boolean"}
_MAX_SIZE = 2**31


class Reader:
    """Reads one schema, with the parts that it refers to."""

    def __init__(self, root: Any, deadline: Deadline) -> None:
        self._deadline = deadline
        self._references = References(root)
        self._referred: dict[int, Reference] = {}  # These are by the `id` of their target.
        self._pattern = functools.cache(lambda text: Pattern(text, deadline))

    def read(self, schema: Any) -> Formula:
        """Returns the formula for a part of the schema."""
        if isinstance(schema, bool):
            return ALWAYS if schema else NEVER
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {reprlib.repr(schema)}")
        self._deadline.check()
        if unsupported := [keyword for keyword in _UNSUPPORTED if keyword in schema]:
            raise ValueError(f"{unsupported[0]} cannot be enforced")
        limits = [*_numbers(schema), *_sizes(schema), *self._strings(schema), *self._arrays(schema)]
        # What rules values out comes last, when the solver knows most about them.
        parts = [*_types(schema), *map(Limit, limits), *self._stated(schema), *self._conditional(schema)]
        formula = _all_of(parts)
        if "unevaluatedProperties" in schema:
            return formulas.Evaluated(formula, self.read(schema["unevaluatedProperties"]))
        return formula

    def _stated(self, schema: dict[str, Any]) -> Iterator[Formula]:
        """Yields the formulas that may list properties. They keep the schema's order, so that those do."""
        if required := _required(schema):
            yield Limit(Object(required=required))
        if "propertyNames" in schema:
            yield Limit(Object(names=conditions([self.read(schema["propertyNames"])])))
        members_keyword = next((keyword for keyword in _OF_MEMBERS if keyword in schema), None)
        for keyword in schema:
            if keyword == members_keyword:
                yield Limit(Object(members=(self._members(schema),)))
            elif keyword == "const":
                yield _one_value_of([schema["const"]])
            elif keyword == "enum":
                yield _one_value_of(_checked(schema, "enum", list))
            elif keyword == "$ref":
                yield self._reference(self._references.target(schema))
            elif keyword in _JOINING:
                yield _JOINING[keyword](tuple(map(self.read, _checked(schema, keyword, list))))

    def _conditional(self, schema: dict[str, Any]) -> Iterator[Formula]:
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needed in _checked(schema, keyword, dict).items():
                has_key = Is((Object(required=(key,)),))
                yield If(has_key, self.read({"required": needed} if isinstance(needed, list) else needed), ALWAYS)
        if "if" in schema:
            yield If(*(self.read(schema.get(keyword, True)) for keyword in ("if", "then", "else")))
        if "contains" in schema and (least := _size(schema, "minContains")) != 0:
            if least not in (None, 1):
                raise ValueError("minContains cannot be enforced")
            lacking = Limit(Array(rest=conditions([self.read(schema["contains"]).negation])))
            yield If(Is((Array(),)), lacking.negation, ALWAYS)
        if "not" in schema:
            yield formulas.Not(self.read(schema["not"]))

    def _reference(self, target: Any) -> Formula:
        return self._referred.setdefault(id(target), Reference(lambda: self.read(target)))

    def _members(self, schema: dict[str, Any]) -> Members:
        listed = {key: self.read(one) for key, one in _checked(schema, "properties", dict).items()}
        by_pattern = _checked(schema, "patternProperties", dict)
        patterns = tuple((self._pattern(text), self.read(one)) for text, one in by_pattern.items())
        others = self.read(schema["additionalProperties"]) if "additionalProperties" in schema else None
        return Members(listed, patterns, others)

    def _strings(self, schema: dict[str, Any]) -> Iterator[Shape]:
        if text := _checked(schema, "pattern", str):
            yield String(matched=(self._pattern(text),))
        if isinstance(name := schema.get("format"), str) and name in FORMATS:
            yield String(matched=(FORMATS[name],))

    def _arrays(self, schema: dict[str, Any]) -> Iterator[Shape]:
        is_old_tuple = isinstance(schema.get("items"), list)
        first_keyword, rest_keyword = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        first = tuple(conditions([self.read(one)]) for one in _checked(schema, first_keyword, list))
        rest = self.read(schema.get(rest_keyword, True))
        if rest is NEVER:
            yield Array(first=first, most=len(first))
        elif first or rest is not ALWAYS:
            yield Array(first=first, rest=conditions([rest]))
        if _checked(schema, "uniqueItems", bool):
            yield Array(is_unique=True)


def _types(schema: dict[str, Any]) -> Iterator[Formula]:
    if "type" not in schema:
        return
    shapes: dict[str, Shape] = {}
    for name in schema["type"] if isinstance(schema["type"], list) else [schema["type"]]:
        if name == "integer":
            shapes.setdefault("number", INTEGER)
        elif isinstance(name, str) and name in KINDS:
            shapes[name] = KINDS[name]
        else:
            raise ValueError(f"{reprlib.repr(name)} is no type of JSON Schema")
    yield Is(tuple(shapes.values()))


def _numbers(schema: dict[str, Any]) -> Iterator[Shape]:
    # In draft 4, `exclusiveMinimum` is a boolean that changes the meaning of `minimum`.
    if "minimum" in schema:
        yield Number(low=(_number(schema, "minimum"), schema.get("exclusiveMinimum") is True))
    if "maximum" in schema:
        yield Number(high=(_number(schema, "maximum"), schema.get("exclusiveMaximum") is not True))
    if not isinstance(schema.get("exclusiveMinimum", False), bool):
        yield Number(low=(_number(schema, "exclusiveMinimum"), True))
    if not isinstance(schema.get("exclusiveMaximum", False), bool):
        yield Number(high=(_number(schema, "exclusiveMaximum"), False))
    if "multipleOf" in schema:
        if _number(schema, "multipleOf") <= 0:
            raise ValueError(f"multipleOf must be above 0, not {schema['multipleOf']}")
        yield Number(step=exact(schema["multipleOf"]))


def _sizes(schema: dict[str, Any]) -> Iterator[Shape]:
    for noun, kind in _SIZED.items():
        if least := _size(schema, f"min{noun}"):
            yield kind(least=least)
        if (most := _size(schema, f"max{noun}")) is not None:
            yield kind(most=most)


def _required(schema: dict[str, Any]) -> tuple[str, ...]:
    """Returns the keys that an object has to have.

    A union's tag is among them even if it has a default. pydantic picks the branch by it, and so needs it.
    """
    keys = _checked(schema, "required", list)
    if not all(isinstance(key, str) for key in keys):
        raise ValueError(f"required must be an array of strings, not {reprlib.repr(keys)}")
    discriminator = schema.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) and "oneOf" in schema else None
    return tuple(dict.fromkeys([*keys, tag] if isinstance(tag, str) else keys))


def _one_value_of(values: list[Any]) -> Formula:
    """Returns the formula for a value that equals one of these."""
    scalars: dict[str, dict[Any, None]] = {}
    containers: list[Formula] = []
    for value in values:
        if isinstance(value, dict):
            listed = {key: _one_value_of([item]) for key, item in value.items()}
            members = Members(listed, others=NEVER, is_stated=False)
            containers.append(Is((Object(members=(members,), required=tuple(value)),)))
        elif isinstance(value, list):
            first = tuple((_one_value_of([item]),) for item in value)
            containers.append(Is((Array(first=first, least=len(value), most=len(value)),)))
        elif isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{value} is no value of JSON")
        else:
            scalars.setdefault(_SCALAR_KINDS[type(value)], {})[value] = None
    scalar = Is(tuple(Constants(kind=kind, values=tuple(found)) for kind, found in scalars.items()))
    return AnyOf((scalar, *containers)) if containers else scalar


def _all_of(parts: list[Formula]) -> Formula:
    needed = conditions(parts)
    return AllOf(needed) if len(needed) > 1 else next(iter(needed), ALWAYS)


def _checked(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """Returns a keyword's value, or the empty one of its kind if it is absent."""
    value = schema.get(keyword, kind())
    if not isinstance(value, kind):
        raise ValueError(f"{keyword} must be {_NOUNS[kind]}, not {reprlib.repr(value)}")
    return value


def _number(schema: dict[str, Any], keyword: str) -> float:
    value = schema[keyword]
    if type(value) not in (int, float) or not abs(value) < math.inf:
        raise ValueError(f"{keyword} must be a number, not {reprlib.repr(value)}")
    return value


def _size(schema: dict[str, Any], keyword: str) -> int | None:
    """Returns a bound on a size, if there is one. No reply reaches the largest that it returns."""
    if keyword not in schema:
        return None
    value = _number(schema, keyword)
    if value < 0 or value % 1:
        raise ValueError(f"{keyword} must be an integer of at least 0, not {value}")
    return min(int(value), _MAX_SIZE)
