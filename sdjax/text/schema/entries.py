"""Writes the rule for entries that may each come once: an object's members, or the items of a set.

A rule's parameter has a bit for each entry that has been written, so n entries take n alternatives and not n!. The
entries that one parameter has bits for are a group. They come in any order, and the groups come one after another.
Where the number of entries is bounded, the parameter's highest bits count the optional ones.
"""

from typing import NamedTuple

from sdjax.text.schema.rules import NOTHING, Rules, either

_BITS = 64


class Entry(NamedTuple):
    expression: str
    is_required: bool = False


class Entries(NamedTuple):
    """What a list may hold."""

    listed: list[Entry]
    others: str | None = None  # This is the expression for an entry that may come any number of times.
    least: int = 0
    most: int | None = None

    @property
    def is_possible(self) -> bool:
        return bool(self.others) or len(self.listed) >= self.least


def entries_rule(entries: Entries, separator: str, any_order: bool, rules: Rules) -> str:
    """Returns the expression for the entries. Without `any_order` they keep their order, and the others come last."""
    if entries.listed:
        return _Groups(entries, separator, any_order, rules).start()
    if not entries.others or entries.most == 0:
        return NOTHING
    more = repeated(f"({separator} {entries.others})", entries.least - 1, entries.most and entries.most - 1)
    return f"({entries.others} {more}){'' if entries.least else '?'}"


def repeated(expression: str, least: int, most: int | None) -> str:
    """Returns the expression for from `least` to `most` of these."""
    return "" if most == 0 else f"{expression}{{{max(least, 0)},{'' if most is None else most}}}"


class _Groups:
    """Writes each group's rules.

    llguidance misjudges whether a rule can be empty if it hands another parameter to one that can. So all these rules
    write at least one entry, but for the one that ends the list.
    """

    def __init__(self, entries: Entries, separator: str, any_order: bool, rules: Rules) -> None:
        self._entries = entries
        self._separator = separator
        self._any_order = any_order
        self._rules = rules
        self._required = sum(entry.is_required for entry in entries.listed)
        self._least = max(entries.least - self._required, 0)  # These two bound the count of optional entries.
        self._most = None if entries.most is None else entries.most - self._required
        counter_bits = max(self._least, 0 if self._most is None else self._most + 1).bit_length()
        self._counter = f"[{_BITS - counter_bits}:{_BITS}]" if counter_bits else None
        self._counter_mask = 2**_BITS - 2 ** (_BITS - counter_bits)
        self._size = _BITS - counter_bits if any_order else 1

    def start(self) -> str:
        """Writes the groups from the last to the first, and returns the expression for all of them."""
        listed, others = self._entries.listed, self._entries.others
        groups = [listed[place : place + self._size] for place in range(0, len(listed), self._size)]
        if others and not self._any_order:
            groups.append([])
        # These write an entry of a later group. The first has no separator before it, as no entry has been written.
        next_first: str | None = None
        next_later: str | None = None
        optional_later = 0
        may_end = True
        for group in reversed(groups):
            self._rules.deadline.check()
            group = sorted(group, key=lambda entry: not entry.is_required)
            first, later = self._rules.reserve(), self._rules.reserve()
            after = later
            if may_end:
                after = self._named([f"{later}::_", _if(NOTHING, _has_required(group) + self._has_count(self._least))])
            for name, lead, following in ((first, "", next_first), (later, self._separator, next_later)):
                alternatives = self._writing(group, lead, after)
                if following:
                    has_enough = [] if others else self._has_count(self._least - optional_later)
                    leaving = f"{following}::bit_and({self._counter_mask:#x})"
                    alternatives.append(_if(leaving, _has_required(group) + has_enough))
                self._rules.define(name, either(alternatives), has_parameter=True)
            next_first, next_later = first, later
            optional_later += sum(not entry.is_required for entry in group)
            may_end = may_end and not _has_required(group)
        return f"{next_first}::0x0" if self._required or self._least else f"({next_first}::0x0)?"

    def _writing(self, group: list[Entry], lead: str, after: str) -> list[str]:
        """Returns the alternatives that write one entry of a group, and go on with the rule `after`."""
        required: list[str] = []
        optional: list[str] = []
        for bit, entry in enumerate(group):
            alternative = _if(f"{lead} {entry.expression} {after}::set_bit({bit})", [f"bit_clear({bit})"])
            (required if entry.is_required else optional).append(alternative)
        if self._entries.others and (self._any_order or not group):
            optional.append(f"{lead} {self._entries.others} {after}::_")
        if not (self._counter and optional):
            return required + optional
        # It always has a condition. If a rule is only another's name, llguidance drops the change of the parameter.
        has_room = f"ge({self._counter}, 0)" if self._most is None else f"lt({self._counter}, {self._most})"
        return [*required, _if(f"{self._named(optional)}::incr({self._counter})", [has_room])]

    def _named(self, alternatives: list[str]) -> str:
        name = self._rules.reserve()
        self._rules.define(name, either(alternatives), has_parameter=True)
        return name

    def _has_count(self, count: int) -> list[str]:
        return [f"ge({self._counter}, {count})"] if count > 0 else []


def _has_required(group: list[Entry]) -> list[str]:
    """Returns the condition that a group's required entries, which have its first bits, have been written."""
    count = sum(entry.is_required for entry in group)
    return [f"is_ones([0:{count}])"] if count else []


def _if(expression: str, conditions: list[str]) -> str:
    """Returns an alternative that is open only under these conditions, of which there are at most two."""
    if not conditions:
        return expression
    return f"{expression} %if {conditions[0] if len(conditions) == 1 else 'and({}, {})'.format(*conditions)}"
