"""Turns a call's arguments into JSON while the model writes them, whichever format they are in.

Only markup changes. A string keeps its characters, and a number its digits.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping

from sdjax.chat.cursor import END, Cursor, MalformedError, Step, plain
from sdjax.chat.formats import KEY, CallFormat
from sdjax.chat.schemas import TYPE_NAMES

Write = Callable[[str], object]
Types = Mapping[str, Collection[str]]  # These are the JSON types that each argument of a tool may have.

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = (
    r"-?(?:0|[1-9][0-9]{0,3999})(?:\.[0-9]{1,999})?(?:[eE][+-]?[0-9]{1,99})?"  # Python refuses much longer integers.
)
_HALF = "u[dD][89abAB][0-9a-fA-F]{2}"  # A character of two escapes begins so, and is taken whole.
_ESCAPE = rf'["\\/bfnrt]|{_HALF}(?:\\u[0-9a-fA-F]{{4}}|(?=[^\\]|\\[^u]))|(?!{_HALF})u[0-9a-fA-F]{{4}}'


def typed(text: str, types: Collection[str]) -> str:
    """Returns the JSON of a value that was written as text.

    It is a string, unless it spells a value of another of these types. Where a string is allowed too, a number or a
    constant has to be spelled exactly as a template would write it: `1.10` and ` 7` stay text.
    """
    may_be_text = "string" in types
    spelled = _CONSTANTS.get(text.strip(), text.strip())
    try:
        value = json.loads(spelled, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return (None if may_be_text else _from_python(spelled, types)) or _json(text)
    kind = TYPE_NAMES.get(type(value))
    if may_be_text and kind not in ("array", "object") and text not in (str(value), _json(value)):
        return _json(text)
    if kind in types:
        return spelled
    if kind == "number" and "integer" in types and not may_be_text and re.fullmatch(r"-?\d+\.0+", spelled):
        return spelled.partition(".")[0]
    return _json(text)


def _from_python(text: str, types: Collection[str]) -> str | None:
    """Returns the JSON of a list or a dict in Python's syntax, in which some templates write them."""
    try:
        value = ast.literal_eval(text) if text.startswith(("[", "{")) else ""
        return json.dumps(value, ensure_ascii=False, allow_nan=False) if TYPE_NAMES.get(type(value)) in types else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _escaping(write: Write) -> Write:
    """Returns a function that writes text as the inside of a JSON string."""
    return lambda text: write(_json(text)[1:-1])


def _next_call(form: CallFormat) -> str:
    """Returns the pattern at which a value that was never closed runs into another call."""
    return rf"(?:{form.closing})\s*(?={form.start})" if form.closing else "(?!)"


class JsonReader:
    """Reads JSON. If the format has a quote of its own, strings may stand in that, and keys may be bare.

    It also takes a line break within a string, and Python's constants.
    """

    def __init__(self, cursor: Cursor, form: CallFormat) -> None:
        self._cursor = cursor
        self._quote = re.escape(form.quote) or "(?!)"
        self._has_bare_keys = form.arguments == "bare"
        self._next_call = _next_call(form)

    def arguments(self, types: Types, write: Write) -> Step[None]:
        """Reads an object, and writes its members. A string gets the type that its argument has to have."""

        def member(key: str) -> Step[None]:
            wanted = types.get(key, ("string",))
            if "string" not in wanted and (yield from self._cursor.peek(rf'\s*(?:"|{self._quote})')):
                write(typed((yield from self.text()), wanted))
            else:
                yield from self.value(write)

        yield from self.members(member, write, types)

    def members(self, read_value: Callable[[str], Step[None]], write: Write, known: Collection[str] = ()) -> Step[None]:
        """Reads an object, and writes its keys and commas. `read_value` gets each key, and reads what follows it."""
        yield from self._cursor.expect(r"\s*\{")
        if (yield from self._cursor.take(r"\s*\}")):
            return
        while True:
            key = yield from self._key(known)
            write(f"{_json(key)}: ")
            yield from read_value(key)
            if (yield from self._cursor.expect(r"\s*([,}])"))[1] == "}":
                return
            write(", ")

    def value(self, write: Write) -> Step[None]:
        """Reads any value, and writes it."""
        cursor = self._cursor
        first = yield from cursor.peek(rf"\s*({self._quote}|[^\s<])")
        if first is None:
            raise MalformedError("expected a value")
        if first[1] == "{":
            write("{")
            yield from self.members(lambda key: self.value(write), write)
            write("}")
        elif first[1] == "[":
            yield from self._array(write)
        elif first[1].startswith(('"', "<")):
            yield from self._string(write)
        else:
            word = (yield from cursor.expect(rf"\s*({'|'.join(_CONSTANTS)}|{_NUMBER})(?=[^\w.+-])"))[1]
            write(_CONSTANTS.get(word, word))

    def source(self) -> Step[str]:
        """Reads any value, and returns its JSON."""
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def text(self) -> Step[str]:
        """Reads a string, and returns it."""
        pieces: list[str] = []
        yield from self._string(pieces.append)
        return str(json.loads("".join(pieces)))

    def _key(self, known: Collection[str]) -> Step[str]:
        cursor = self._cursor
        if self._has_bare_keys and not (yield from cursor.peek(rf'\s*(?:"|{self._quote})')):
            # A template writes any key bare, such as `Due Date` or `xml:lang`. An unknown one ends at the last colon.
            any_known = "|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)"
            run = yield from cursor.peek(rf'[^"{{}},{END}]{{0,1024}}+(?=.)')
            stated = yield from cursor.peek(rf"\s*(?:{any_known})(?=:)")
            key = stated[0] if stated else run[0].rpartition(":")[0] if run else ""
            cursor.place += len(key)
            key = plain(key).strip()
        else:
            key = yield from self.text()
        yield from cursor.expect(r"\s*:")
        return key

    def _array(self, write: Write) -> Step[None]:
        yield from self._cursor.expect(r"\s*\[")
        write("[")
        if not (yield from self._cursor.take(r"\s*\]")):
            yield from self.value(write)
            while (yield from self._cursor.expect(r"\s*([,\]])"))[1] == ",":
                write(", ")
                yield from self.value(write)
        write("]")

    def _string(self, write: Write) -> Step[None]:
        cursor = self._cursor
        opening = yield from cursor.expect(rf'\s*("|{self._quote})')
        stop = r'["\\]' if opening[1] == '"' else self._quote
        write('"')
        while True:
            found = yield from cursor.through(f"(?P<stop>{stop})|{self._next_call}", _escaping(write))
            if not found["stop"]:
                raise MalformedError("a string has no end")
            if found["stop"] != "\\":
                break
            write("\\" + (yield from cursor.expect(_ESCAPE))[0])
        write('"')


class TagReader:
    """Reads arguments that each stand between tags, up to and with the tag that ends them.

    A value may spell any tag, and a model may leave a closing one out. So an opening tag ends a value only if it names
    an argument of the tool that the call does not give in the proper way. Likewise, the tag that ends the arguments
    ends a value only if no closing tag follows in this call. Nothing is mended unless the reader `mends`.
    """

    def __init__(self, cursor: Cursor, form: CallFormat, types: Types, mends: bool) -> None:
        self._cursor = cursor
        self._form = form
        self._types = types
        self._mends = mends
        self._missing = set(types if mends else ())  # The call has not given these so far.
        opening, closing = form.tags
        self._before_key, _, self._after_key = map(re.escape, opening.strip().partition(KEY))
        self._opening = rf'{self._before_key}(?P<key>[^>"\n]{{1,1024}}){self._after_key}'
        self._closing = re.escape(closing.strip())
        self._own_end = re.escape(form.tail.split()[0])
        self._end = f"(?:{self._own_end}|(?={form.closing or '(?!)'}))"
        self._has_padding = opening.endswith("\n")
        self._another_call = "|".join([form.start, *(spelling.opening for spelling in form.spellings)])

    def _after_value(self, has_lines: bool) -> str:
        """Returns the pattern of all that may end a value. If it `has_lines`, each tag should begin one."""
        padding = r"\n?" if self._has_padding else ""
        line_start = r"\n?(?<=\n)" if has_lines else ""
        any_missing = "|".join(map(re.escape, sorted(self._missing))) or "(?!)"
        endings = [rf"(?P<proper>{padding}{self._closing})(?=\s*(?:{self._before_key}|{self._end}))"]
        slips = [
            f"{line_start}(?={self._opening})",
            rf"\n?(?=(?P<end>{self._own_end}))",
            # After these, the call is malformed. The model has begun another, or has misspelled an argument's tag.
            _next_call(self._form),
            rf"{self._closing}\s*(?={self._form.spellings[0].opening})",
            rf"{self._closing}\s*(?=[^\n>]{{0,32}}?(?:{any_missing})\W?>)",
        ]
        return "|".join(endings + slips * self._mends)

    def arguments(self, write: Write) -> Step[None]:
        """Reads the arguments, and writes them as an object's members."""
        comma = ""
        while tag := (yield from self._cursor.take(rf"\s*{self._opening}")):
            key = plain(tag["key"])
            self._missing.discard(key)
            write(f"{comma}{_json(key)}: ")
            comma = ", "
            yield from self._value(self._types.get(key, ("string",)), write)
        yield from self._cursor.expect(rf"\s*{self._end}")

    def _value(self, types: Collection[str], write: Write) -> Step[None]:
        """Reads a value. One that can only be text is written as it comes."""
        cursor = self._cursor
        has_lines = bool((yield from cursor.take(r"\n"))) if self._has_padding else "\n" in self._form.tags[1]
        opening, closing = map(re.escape, self._form.verbatim)
        is_verbatim = opening and (yield from cursor.take(opening))
        may_be_null = "null" in types and (yield from cursor.peek("null|None"))
        if not is_verbatim and (may_be_null or set(types) - {"null"} != {"string"}):
            pieces: list[str] = []
            yield from self._text(has_lines, pieces.append)
            write(typed("".join(pieces), types))
            return
        write('"')
        if is_verbatim:
            yield from cursor.through(closing + self._closing, _escaping(write))
        else:
            yield from self._text(has_lines, _escaping(write))
        write('"')

    def _text(self, has_lines: bool, passed: Write) -> Step[None]:
        """Reads up to a value's end, and past its closing tag."""
        cursor = self._cursor
        while True:
            found = yield from cursor.through(self._after_value(has_lines), passed)
            if found["proper"]:
                return
            if not found["key"] and not found["end"]:
                raise MalformedError("a value has no end")
            if (yield from self._is_next_argument(found["key"]) if found["key"] else self._is_last_tag()):
                return self._check_end(found.start())
            passed(found[0] + (yield from cursor.expect("."))[0])

    def _check_end(self, end: int) -> None:
        """Raises if a value that lacks its closing tag ends with a damaged one, which would become part of it."""
        pieces = re.findall(r"[\w:]+|.", self._form.tags[1].strip())
        damaged = [
            *("".join(pieces[:place] + pieces[place + 1 :]) for place in range(len(pieces))),
            "".join(pieces[2:]),
        ]
        if self._cursor.text.endswith(tuple(damaged), 0, end):
            raise MalformedError("a closing tag is damaged")

    def _is_next_argument(self, key: str) -> Step[bool]:
        """Whether the tag that comes next opens this argument. Otherwise it is part of a value."""
        if key not in self._missing:
            return False
        proper = rf"{self._closing}\s*{self._before_key}{re.escape(key)}{self._after_key}"
        found = yield from self._cursor.find(rf"(?P<proper>{proper})|{self._own_end}")
        self._missing.remove(key)
        return not found["proper"]

    def _is_last_tag(self) -> Step[bool]:
        """Whether the tag that comes next ends the arguments. Otherwise it is part of a value."""
        form = self._form
        if form.closing and not (
            yield from self._cursor.peek(rf"{self._own_end}\s*(?:{form.closing}|{self._another_call}|{END})")
        ):
            return False
        found = yield from self._cursor.find(f"(?P<proper>{self._closing})|{self._another_call}")
        return not found["proper"]
