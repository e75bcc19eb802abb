"""Writes the expressions for numbers and texts."""

import decimal
import functools
import importlib
import json
import math
from collections.abc import Callable
from typing import Any

from sdjax.text.schema.pattern_syntax import Characters
from sdjax.text.schema.patterns import Spelling, any_text
from sdjax.text.schema.rules import Rules, either, literal, regex
from sdjax.text.schema.shapes import INTEGER, Constants, Number, String, meet

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_EXPONENT = r"[eE](?:-[0-9]+|\+?1?[0-9]{1,2})"  # With a larger one, a float could overflow.
_PLAIN_NUMBERS = {INTEGER: _INTEGER, Number(): rf"{_INTEGER}(?:\.[0-9]+)?(?:{_EXPONENT})?"}
_LARGEST_BOUND = 10**18  # llguidance takes no bound that is much larger.
_MAX_TRIED_TERMINALS = 100  # It follows them by recursion, and only the compiler's thread has a stack for any number.
_MAX_REMAINDERS = 2**21  # Its lexer has a state for each remainder.


def check_step(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a part of a schema, or raises if its `multipleOf` would keep llguidance busy for minutes."""
    step = schema.get("multipleOf")
    if isinstance(step, int | float) and abs(step) < math.inf:
        digits = "".join(map(str, decimal.Decimal(str(step)).as_tuple().digits)).rstrip("0")
        if int(digits or 0) > _MAX_REMAINDERS:
            raise ValueError(f"multipleOf={step} cannot be enforced, since it has too many digits")
    return schema


def plain_number(shape: Number) -> str | None:
    """Returns a terminal's expression for all integers or all numbers, if the shape is one of those."""
    return regex(_PLAIN_NUMBERS[shape]) if shape in _PLAIN_NUMBERS else None


def number_rule(shape: Number, rules: Rules) -> str:
    """Returns the expression for a number. llguidance has the arithmetic for bounds and multiples."""
    if plain := plain_number(shape):
        return rules.terminal(plain)
    schema: dict[str, Any] = {"type": "integer" if shape.step and shape.step.denominator == 1 else "number"}
    if shape.step and shape.step != 1:
        schema["multipleOf"] = float(shape.step)
        check_step(schema)
    within = meet(shape, Number(low=(-_LARGEST_BOUND, False), high=(_LARGEST_BOUND, True)))
    if not isinstance(within, Number):
        raise ValueError(f"a number that has to be beyond {_LARGEST_BOUND:g} cannot be enforced")
    if shape.low[0] != -math.inf:
        schema["exclusiveMinimum" if within.low[1] else "minimum"] = within.low[0]
    if shape.high[0] != math.inf:
        schema["maximum" if within.high[1] else "exclusiveMaximum"] = within.high[0]
    return rules.rule(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}")


def spellings(value: bool | float) -> list[str]:
    """Returns the usual ways to write a boolean or a number."""
    if isinstance(value, bool) or value % 1:
        return [json.dumps(value)]
    return [str(int(value)), json.dumps(value)]


def may_have_texts(shape: String) -> bool:
    """Returns False if llguidance finds that no string meets all of a shape's demands, which would be a dead end."""
    demands = len(shape.matched) + bool(shape.least or shape.most is not None) + bool(shape.excluded)
    if not shape.unmatched and (not shape.matched or demands == 1):
        return True
    try:
        library = importlib.import_module("llguidance")
    except ImportError:  # The compiler will say so.
        return True
    rules = Rules()
    if not (text := text_of(shape, Characters.regex, literal, rules)):
        return False
    grammar = rules.text(rules.terminal(f'{text} "."'))
    if grammar.count("\n") > _MAX_TRIED_TERMINALS:
        return True
    matcher = library.LLMatcher(_byte_tokenizer(library), grammar, log_level=0)
    matcher.compute_bitmask()
    return not matcher.get_error().startswith("NoExtension")


@functools.cache
def _byte_tokenizer(library: Any) -> Any:
    return library.LLTokenizer("byte")


def text_of(shape: String | Constants, spell: Spelling, spell_text: Callable[[str], str], rules: Rules) -> str | None:
    """Returns a terminal's expression for a string without its quotes, or None if it is plain that there is none."""
    if isinstance(shape, Constants):
        return rules.terminal(either(map(spell_text, shape.values)))
    parts = [pattern.expression(spell, rules) for pattern in shape.matched]
    if None in parts:
        return None
    if not parts or shape.least or shape.most is not None:
        parts.append(any_text(spell, shape.least, shape.most))
    banned = [pattern.expression(spell, rules) for pattern in shape.unmatched]
    if banned := [*filter(None, banned), *map(spell_text, shape.excluded)]:
        parts.append(f"~({either(filter(None, banned))})")
    return rules.terminal(" & ".join(filter(None, parts)))
