"""Reads tool calls while the model writes them. A call that is malformed or cut is no call.

transformers' `ResponseParser` raises when a call is malformed, takes one that is cut for complete, and gives none
before its end. So it only finds where a call begins, and a `CallScan` takes over from there.
"""

import dataclasses
import json
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from sdjax.chat.cursor import BREAK, END, Cursor, MalformedError, Step, plain
from sdjax.chat.dialect import CALLS_FIELD, NO_ANCHOR, Dialect, border_pattern
from sdjax.chat.formats import Spelling
from sdjax.chat.schemas import argument_types
from sdjax.chat.tools import ToolUse
from sdjax.chat.values import JsonReader, TagReader, typed


class CallRules:
    """What counts as a call in the replies to one request.

    A slip gets past the grammar. So it counts only for a tool whose arguments are free, and not in a reply whose text
    is constrained, where it is an answer.
    """

    def __init__(self, dialect: Dialect, use: ToolUse, has_answer: bool) -> None:
        self.dialect = dialect
        self.own_field: dict[str, Any] = dialect.template["fields"].get(CALLS_FIELD, {})  # It is the checkpoint's.
        self.is_parallel = use.parallel
        self.types = {tool.name: argument_types(tool.parameters) for tool in use.tools}
        takes_slips = use.mode == "auto" and not has_answer
        self.loose_tools = {tool.name for tool in use.allowed if takes_slips and not tool.strict}
        self.spellings = [one for one in dialect.calls.spellings if self.loose_tools or not one.is_slip]

    @property
    def start(self) -> str:
        """The pattern at which a scan begins."""
        form = self.dialect.calls
        own = border_pattern(self.own_field, "open")
        if not self.dialect.knows_calls:
            return own or "(?s:.)"
        unmarked = [one.opening for one in self.spellings if one.is_slip and form.follows_text]
        return "|".join(filter(None, [form.start, own, *unmarked]))

    @property
    def closing(self) -> str:
        """The pattern of the marker that closes a call, which is empty if there is none."""
        if self.dialect.knows_calls:
            return self.dialect.calls.closing
        return border_pattern(self.own_field, "close") or ""

    def new_id(self) -> str:
        """Returns an id for a call, of the kind that the model's template takes."""
        unique, length = secrets.token_hex(12), self.dialect.calls.id_length
        return unique[:length] if length else f"call_{unique}"


@dataclasses.dataclass
class Call:
    """A call, as far as it has been read."""

    id: str
    is_slip: bool = False  # It lacks a marker.
    name: str = ""
    members: list[str] = dataclasses.field(default_factory=list)  # These pieces stand between the arguments' braces.
    is_begun: bool = False  # A stream has had its start, and `members` has only what is new since.


class CallScan:
    """Reads from where a call may begin up to its end, or up to where it proves to be none.

    With `names`, only calls of those tools count.
    """

    def __init__(self, rules: CallRules, names: Collection[str] | None) -> None:
        self._names = rules.types if names is None and not rules.dialect.calls.is_marked else names
        self.rest: str | None = None  # When the scan is over, this is the text that follows it.
        self._rules = rules
        self._form = rules.dialect.calls
        self._cursor = Cursor()
        self._steps = self._read()
        self._open: list[Call] = []  # What follows these has yet to show that they are calls.
        self._ready: list[Call] = []
        self._settled = 0  # The text up to here has become calls.

    def add(self, text: str) -> Iterator[Call | str]:
        """Reads more text. Yields the calls that it completes, and then any text that has proved to be none."""
        cursor = self._cursor
        cursor.text += text
        refused = ""
        try:
            next(self._steps)
        except StopIteration:
            self.rest = cursor.text[cursor.place :]
        except (MalformedError, RecursionError):
            end = max(cursor.place, 1)
            refused, self.rest = cursor.text[self._settled : end], cursor.text[end:]
        ready, self._ready = self._ready, []
        yield from ready
        if refused:
            yield refused

    @property
    def has_name(self) -> bool:
        """Whether a call that is being read has named its tool."""
        return any(call.name for call in self._open)

    @property
    def being_written(self) -> Call | None:
        """The call that is being read, if it has begun properly and names its tool."""
        is_only = len(self._open) == 1 and self._open[0].name and not self._open[0].is_slip
        return self._open[0] if is_only else None

    @property
    def is_plainly_a_call(self) -> bool:
        """Whether a marker or a tool's name shows that what is being read was meant as a call."""
        return self.has_name or (self._form.is_marked and not any(call.is_slip for call in self._open))

    @property
    def unsettled_text(self) -> str:
        """The text that has not become calls."""
        return self._cursor.text[self._settled :]

    def _read(self) -> Step[None]:
        """Reads by the format. A checkpoint's own field for JSON may take more than that, and so gets a second try."""
        if self._rules.dialect.knows_calls:
            try:
                return (yield from self._calls())
            except MalformedError:
                has_left = self._settled or any(call.is_begun or call.is_slip for call in self._open)
                if has_left or self._rules.own_field.get("content") != "json":
                    raise
            self._cursor.place, self._open = 0, []
        yield from self._by_own_field()

    def _calls(self) -> Step[None]:
        """Reads a call. One with no closing marker counts if the reply ends there, or another call follows."""
        cursor, form = self._cursor, self._form
        while True:
            spelling = yield from self._opened_call()
            if spelling.closing and (yield from cursor.take(rf"\s*(?:{spelling.closing})")):
                return self._confirm()
            if not spelling.closing and form.is_marked:  # Its end is known only by the JSON's.
                yield from cursor.peek(".")
                return self._confirm()
            for call in self._open:
                self._check(call.name in self._rules.types)
            yield from cursor.take(r"[\s;]{0,128}+(?=.)")
            if (yield from cursor.peek(f"{END}|{form.start}" if form.is_marked else END)):
                for call in self._open:
                    call.is_slip = True
                return self._confirm()

    def _opened_call(self) -> Step[Spelling]:
        """Reads a call up to its closing marker, and returns how it is spelled."""
        for spelling in self._rules.spellings:
            if opening := (yield from self._cursor.take(rf"\s*(?:{spelling.opening})")):
                break
        else:
            raise MalformedError("no call begins here")
        if name := opening.groupdict().get("name"):
            call = self._begin(spelling)
            self._name(call, plain(name))
            types = self._rules.types.get(call.name, {})
            if self._form.arguments == "tags":
                yield from TagReader(self._cursor, self._form, types, call.name in self._rules.loose_tools).arguments(
                    call.members.append
                )
            else:
                yield from JsonReader(self._cursor, self._form).arguments(types, call.members.append)
        elif (yield from self._cursor.take(r"\s*\[")):
            yield from self._object(self._begin(spelling))
            while (yield from self._cursor.expect(r"\s*([,\]])"))[1] == ",":
                if not spelling.closing:
                    self._confirm()
                yield from self._object(self._begin(spelling))
        else:
            yield from self._object(self._begin(spelling))
        return spelling

    def _object(self, call: Call) -> Step[None]:
        """Reads a call that is a JSON object, with a name and arguments in either order."""
        cursor = self._cursor
        reader = JsonReader(cursor, self._form)
        needs_arguments = call.is_slip and self._form.is_marked
        seen: set[str] = set()
        early = []  # Arguments that come before the name, or as a string, are read afterwards.

        def member(key: str) -> Step[None]:
            # In a call with no marker, "parameters" would take a tool's definition for a call.
            key = "arguments" if key == "parameters" and not needs_arguments else key
            self._check(key not in seen)
            seen.add(key)
            if key == "name":
                self._name(call, (yield from reader.text()))
            elif key == "function":
                yield from reader.members(member, _ignore)
            elif key != "arguments":
                self._check(key in ("type", "id") or (self._form.is_marked and not call.is_slip))
                yield from reader.value(_ignore)
            elif (yield from cursor.peek(r'\s*"')):
                early.append((yield from reader.text()))
            elif call.name and (yield from cursor.peek(r"\s*\{")):
                yield from reader.arguments(self._rules.types.get(call.name, {}), call.members.append)
            else:
                early.append((yield from reader.source()))

        yield from reader.members(member, _ignore)
        others = seen - {"name", "arguments", "function", "type", "id"}
        self._check(bool(call.name) and others.isdisjoint(self._rules.types.get(call.name, ())))  # Those would be lost.
        self._check("arguments" in seen or (call.name in self._rules.types and not others and not needs_arguments))
        if early and early != ["null"]:
            whole = Cursor(plain(early[0]) + END)
            yield from JsonReader(whole, self._form).arguments(
                self._rules.types.get(call.name, {}), call.members.append
            )
            yield from whole.expect(rf"\s*{END}")

    def _by_own_field(self) -> Step[None]:
        """Reads calls of a format that only the checkpoint's response template knows, once they are whole."""
        from transformers.utils.chat_parsing import parse_response

        cursor = self._cursor
        field = self._rules.own_field
        closing = border_pattern(field, "close")
        yield from cursor.expect(border_pattern(field, "open") or "")
        found = yield from cursor.find(closing or END)
        while found[0] != END and not found.re.match(cursor.text + BREAK, found.start()):  # It only saw the text's end.
            cursor.place = found.start()
            yield
            found = yield from cursor.find(closing or END)
        cursor.place = found.end()
        is_whole = found[0] != END or not closing or field.get("content") in ("json", "python-call-list")
        self._check(is_whole)  # Other kinds of content would be parsed although they have been broken off.
        template = NO_ANCHOR | {"fields": {CALLS_FIELD: field | {"repeats": True}}}
        try:
            message = parse_response(cursor.text[: cursor.place].removesuffix(END), template, prefix="")
            self._open = list(map(self._parsed_call, _functions(message[CALLS_FIELD])))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise MalformedError(str(error)) from error
        self._confirm()

    def _parsed_call(self, function: dict[str, Any]) -> Call:
        """Returns the call for a function that `parse_response` has read."""
        name = plain(function["name"])
        arguments = function.get("arguments", function.get("parameters")) or {}
        types = self._rules.types.get(name, {})
        members = []
        self._check(self._names is None or name in self._names)
        for key, value in (json.loads(arguments) if isinstance(arguments, str) else arguments).items():
            is_text = isinstance(value, str) and "string" not in types.get(key, ("string",))
            written = typed(plain(value), types[key]) if is_text else _json(value)
            members.append(f"{_json(key)}: {written}")
        return Call(self._rules.new_id(), name=name, members=[", ".join(members)])

    def _begin(self, spelling: Spelling) -> Call:
        is_slip = spelling.is_slip or any(call.is_slip for call in self._open)
        self._open.append(Call(self._rules.new_id(), is_slip))
        return self._open[-1]

    def _name(self, call: Call, name: str) -> None:
        """Gives the call its name. Without a marker, only the name of a tool shows that it is one."""
        names = self._rules.loose_tools if call.is_slip else self._names
        self._check(names is None or name in names)
        call.name = name

    def _confirm(self) -> None:
        self._ready += self._open
        self._open = []
        self._settled = self._cursor.place

    @staticmethod
    def _check(is_call: bool) -> None:
        if not is_call:
            raise MalformedError("it is no call")


def _ignore(text: str) -> None:
    pass


def _json(value: Any) -> str:
    return plain(json.dumps(value, ensure_ascii=False, allow_nan=False))


def _functions(value: Any) -> list[dict[str, Any]]:
    """Returns the calls in a parsed value as a flat list. A format may put several between one pair of markers."""
    if isinstance(value, list):
        return [function for item in value for function in _functions(item)]
    return _functions(value["function"]) if isinstance(value.get("function"), dict | list) else [value]
