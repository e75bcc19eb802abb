"""Reads the types of a tool's arguments, for the formats that write them as text. It takes any schema."""

from typing import Any

from sdjax.text.schema.references import pointed_to

JSON_TYPES = ("null", "integer", "number", "boolean", "object", "array", "string")
TYPE_NAMES = {type(None): "null", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}


def _referred(reference: str, root: dict[str, Any]) -> Any:
    """Returns the part of the schema that a `$ref` points to, or None if that is no pointer into it."""
    try:
        return pointed_to(reference, root) if reference == "#" or reference.startswith("#/") else None
    except (LookupError, TypeError, ValueError):
        return None


def types_of(schema: Any, root: dict[str, Any], seen: set[str] | None = None) -> set[str]:
    """Returns the types that a value may have. What cannot be understood allows all."""
    seen = set() if seen is None else seen
    if not isinstance(schema, dict):
        return set(JSON_TYPES)
    if stated := schema.get("type"):
        types = {name for name in JSON_TYPES if name == stated or (isinstance(stated, list) and name in stated)}
        return (types | {"integer"} if "number" in types else types) or set(JSON_TYPES)
    if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        return {TYPE_NAMES.get(type(value), "string") for value in values}
    if branches := _listed(schema, "anyOf") or _listed(schema, "oneOf") or _listed(schema, "allOf")[:1]:
        return set().union(*(types_of(branch, root, seen) for branch in branches))
    if isinstance(reference := schema.get("$ref"), str):
        if reference in seen:  # Its types have been counted.
            return set()
        seen.add(reference)
        try:
            return types_of(_referred(reference, root), root, seen)
        except RecursionError:
            pass
    return set(JSON_TYPES)


def argument_types(parameters: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the types that each argument may have, in a fixed order."""
    objects: list[Any] = [parameters]
    properties: dict[str, set[str]] = {}
    followed = set()
    for one in objects:
        if not isinstance(one, dict):
            continue
        objects += _listed(one, "anyOf") + _listed(one, "oneOf") + _listed(one, "allOf")
        if isinstance(reference := one.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            objects.append(_referred(reference, parameters))
        for key, schema in one["properties"].items() if isinstance(one.get("properties"), dict) else ():
            properties[key] = properties.get(key, set()) | types_of(schema, parameters)
    return {key: [name for name in JSON_TYPES if name in types] for key, types in properties.items()}


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    """Returns the keyword's value if that is a list, and otherwise an empty one."""
    return schema[keyword] if isinstance(schema.get(keyword), list) else []
