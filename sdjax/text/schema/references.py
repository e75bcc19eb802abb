"""Finds what a `$ref` points to. Only the schema itself is searched, and nothing is fetched."""

import functools
import re
import reprlib
import urllib.parse
from typing import Any

_ROOT = "https://schema.invalid/"  # A schema with no `$id` has this address, so that relative ones can be joined to it.
_OF_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")


class References:
    """The parts of one schema, by their addresses."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def target(self, schema: dict[str, Any]) -> Any:
        """Returns the part that this part's `$ref` points to."""
        reference = schema["$ref"]
        if not isinstance(reference, str):
            raise ValueError(f"$ref must be a string, not {reprlib.repr(reference)}")
        parts, bases = self._index
        document, fragment = _joined(bases.get(id(schema), _ROOT), reference)
        if (document, "") not in parts:
            raise ValueError(f"the reference {reference!r} is not supported; only those within the schema are")
        try:
            return pointed_to(fragment, parts[document, ""]) if fragment[:1] == "/" else parts[document, fragment]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the reference {reference!r} leads nowhere") from None

    @functools.cached_property
    def _index(self) -> tuple[dict[tuple[str, str], Any], dict[int, str]]:
        """The parts that have an address, by document and anchor, and each part's document, by its `id`."""
        parts = {(_ROOT, ""): self._root}
        bases = {}
        named = re.search(r"draft-0(\d)", str(self._root.get("$schema")))
        draft = int(named[1]) if named else 2020
        waiting = [(self._root, _ROOT)]
        for part, base in waiting:
            if isinstance(part, list):
                waiting += [(one, base) for one in part]
            if not isinstance(part, dict):
                continue
            has_old_name = draft <= 4 or (part is self._root and "$id" not in part)
            is_hidden = draft <= 7 and "$ref" in part and part is not self._root
            if isinstance(address := part.get("id" if has_old_name else "$id"), str) and not is_hidden:
                base, anchor = _joined(base, address)
                parts.setdefault((base, anchor), part)
                parts.setdefault((base, ""), part)
            if isinstance(part.get("$anchor"), str):
                parts.setdefault((base, part["$anchor"]), part)
            bases[id(part)] = base
            for keyword, value in part.items():
                if keyword in _BY_NAME and isinstance(value, dict):
                    waiting.append((list(value.values()), base))
                elif keyword not in _OF_DATA:
                    waiting.append((value, base))
        return parts, bases


def pointed_to(pointer: str, found: Any) -> Any:
    """Returns the part of a document that a JSON pointer names, as it is written in an address."""
    for step in urllib.parse.unquote(pointer).split("/")[1:]:
        found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    return found


def _joined(base: str, address: str) -> tuple[str, str]:
    """Returns the document and the fragment of an address, which may be relative to the base."""
    document, _, fragment = address.partition("#")
    return urllib.parse.urljoin(base, document) if document else base, fragment
