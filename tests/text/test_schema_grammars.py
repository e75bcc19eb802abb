"""The grammar that is written for a schema takes no invalid value, and as many valid ones as a grammar can."""

import datetime
import functools
import ipaddress
import itertools
import json
import random
import re

import jsonschema
import llguidance
import numpy as np
import pytest

from sdjax.text.schema import deadline
from sdjax.text.schema.formats import FORMATS
from sdjax.text.schema.notation import Json
from sdjax.text.schema.rules import Rules
from sdjax.text.schema.writer import answer_grammar, writing
from tests.support.random_schemas import random_schema, random_value

pytestmark = pytest.mark.quick

EOS = 256
STRING = {"type": "string"}


class Bytes:
    """A tokenizer whose tokens are the bytes."""

    tokens = (*(bytes([byte]) for byte in range(EOS)), b"<eos>")
    eos_token_id = EOS
    bos_token_id = None
    special_token_ids = (EOS,)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


@functools.cache
def tokenizer():
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))


class Language:
    """The texts of a grammar."""

    def __init__(self, grammar):
        self._start = llguidance.LLMatcher(tokenizer(), grammar, log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    @classmethod
    def of(cls, schema, any_order=True):
        rules = Rules()
        with writing(schema, Json(rules, gap=" "), rules, any_order) as writer:
            start = writer.any_of([writer.value(writer.root)])
        return cls(rules.text(start))

    def takes(self, value):
        return self.takes_text(json.dumps(value, ensure_ascii=False))

    def takes_text(self, text):
        matcher, tokens = self._start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, rng, favoured=b'"abc1}],{['):
        """Returns a random text, or None if it gets long. It must never come to a dead end."""
        matcher, text = self._start.deep_copy(), b""
        while len(text) < 100:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            if EOS in allowed:
                assert matcher.is_accepting(), text
                return text.decode()
            likely = [token for token in favoured if bits[token]]
            text += bytes([rng.choice(likely if likely and rng.random() < 0.85 else allowed)])
            matcher.consume_token(text[-1])
        return None


def test_without_negations_it_takes_just_the_valid_values():
    verdicts = []
    for seed in range(80):
        rng = random.Random(seed)
        schema = {"anyOf": [random_schema(rng, 1 + seed % 2, is_exact=True), {"const": "x"}]}
        language, validator = Language.of(schema), jsonschema.Draft202012Validator(schema)
        for value in (random_value(rng) for _ in range(25)):
            verdicts.append(validator.is_valid(value))
            assert language.takes(value) == verdicts[-1], (schema, value)
    assert 0.3 < np.mean(verdicts) < 0.8


def test_with_any_keywords_it_takes_no_invalid_value_and_nearly_all_valid_ones():
    valid_ones_taken = []
    for seed in range(100):
        rng = random.Random(seed)
        schema = {"anyOf": [random_schema(rng, 1 + seed % 2), {"const": "x"}]}
        language, validator = Language.of(schema, any_order=seed % 3 > 0), jsonschema.Draft202012Validator(schema)
        for value in (random_value(rng) for _ in range(15)):
            if not validator.is_valid(value):
                assert not language.takes(value), (schema, value)
            elif seed % 3:
                valid_ones_taken.append(language.takes(value))
        for text in filter(None, (language.walk(rng) for _ in range(2))):
            assert validator.is_valid(json.loads(text)), (schema, text)
    assert np.mean(valid_ones_taken) > 0.95


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*a)(?=.*\d).{2,3}$",
        r"^(?!ab)\w+$",
        r"a(?!b|$)",
        r"^((?!a1)(?!-).)*$",
        r"(^a|-b)(1|$)",
        r"^(a(?=1))?[^\W\d]?[\d-]",
        r'^["\n]{2}|\\$',
        r"^[^a\n]+?$",
        r"(?i)^A[B1]",
        r"^$|^(?:[a-b-1]\x2d){1,}$",
    ],
)
def test_a_pattern_and_its_negation_agree_with_python(pattern):
    matching = Language.of(STRING | {"pattern": pattern})
    others = Language.of(STRING | {"not": {"pattern": pattern}})
    python = re.compile(pattern.replace("$", r"\Z"), re.ASCII)
    for text in ("".join(one) for size in range(4) for one in itertools.product('ab1-"\n\\é', repeat=size)):
        is_match = bool(python.search(text))
        assert (matching.takes(text), others.takes(text)) == (is_match, not is_match), text


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2000-02-29"),
        ("date-time", lambda text: datetime.datetime.fromisoformat(text.upper()), "2024-12-31T23:59:59.5+01:00"),
        ("ipv4", ipaddress.IPv4Address, "10.0.0.255"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::1"),
        ("regex", re.compile, r"^(?:[a-z]+|\d{1,3})\.?$"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_python_can_parse_the_texts_of_a_format(name, parse, example):
    language, rng = Language.of(STRING | {"format": name}), random.Random(0)
    assert language.takes(example)
    texts = [language.walk(rng, b'"029:-([{*)') for _ in range(30)]
    assert sum(map(bool, texts)) > 10
    for text in filter(None, texts):
        parse(json.loads(text))


def test_every_format_compiles_and_an_unknown_one_is_an_annotation():
    for name in [*FORMATS, "path"]:
        assert Language.of(STRING | {"format": name}).takes("( ") == (name == "path")


@pytest.mark.parametrize(
    ("items", "taken", "refused"),
    [
        ({"enum": ["a", "ab", 1, None]}, [[], ["ab", None, 1, "a"]], [["a", 1, "a"]]),
        ({"type": "integer", "minimum": 1, "maximum": 9}, [[9, 1, 5]], [[2, 2], [0]]),
    ],
)
def test_a_set_has_no_item_twice(items, taken, refused):
    language = Language.of({"type": "array", "items": items, "uniqueItems": True})
    assert [value for value in taken + refused if language.takes(value)] == taken


def test_a_host_name_can_be_followed_through_its_dashes():
    language = Language.of(STRING | {"format": "hostname"})
    assert [language.takes(name) for name in ("0-a.b--c.org", "xn--x", "a" * 64)] == [True, False, False]
    assert any(language.walk(random.Random(seed), b'0-."') for seed in range(3))


def test_an_answer_keeps_the_order_of_its_schema_and_bounds_its_whitespace():
    schema = {"allOf": [{"properties": {"b": {}}}], "properties": {"a": {"minimum": 1}}, "required": ["a"]}
    language = Language(answer_grammar(schema, " {1,2}"))
    taken = ['{"b":[],"a":1}', '{  "b" : [ 1 ,  2 ] , "a" :  3 , "c":null }']
    refused = ['{"a":1,"b":1}', '{"c":1,"a":1}', '{"a":   1}', ' {"a":1}', '{"a":1} ']
    assert list(filter(language.takes_text, taken + refused)) == taken


def test_a_reference_may_go_by_an_id_or_an_anchor():
    definitions = {"a": {"$id": "sub/a.json", "$ref": "#/$defs/b", "$defs": {"b": {"const": 1}}}}
    definitions["b"] = {"$anchor": "two", "const": 2}
    schema = {"$defs": definitions, "prefixItems": [{"$ref": "sub/a.json"}, {"$ref": "#two"}]}
    assert [Language.of(schema).takes(value) for value in ([1, 2], [2, 2], [1, 1])] == [True, False, False]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (STRING | {"pattern": r"(a)\1"}, r"\\1 is not supported"),
        (STRING | {"pattern": "(?<=a)b"}, r"\(\?<= is not supported"),
        (STRING | {"pattern": "(a"}, "a group is not closed"),
        (STRING | {"pattern": "[a"}, "a class is not closed"),
        (STRING | {"pattern": r"\p{Nothing}"}, "unknown property"),
        ({"enum": ["a"], "pattern": "((a{999}){999}){999}"}, "repeats too much"),
        ({"type": "integer", "multipleOf": 123456789}, "too many digits"),
        ({"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "uniqueItems beside"),
        ({"properties": {"urls": {"items": STRING, "uniqueItems": True}}}, "use a list in place of a set"),
        ({"prefixItems": [{"const": 1}], "uniqueItems": True}, "uniqueItems cannot be enforced in a tuple"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value fits"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value fits"),
        (STRING | {"pattern": "^aa", "maxLength": 1}, "no value fits"),
        ({"anyOf": [{"$ref": "#"}]}, "in a circle"),
        ({"$ref": "#/$defs/a"}, "leads nowhere"),
        ({"required": True}, "required must be an array"),
        ({"items": 3}, "a schema must be"),
        ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(40)}}, "more than 2048 alternatives"),
    ],
)
def test_a_refusal_names_its_cause(schema, message):
    with pytest.raises(ValueError, match=message):
        answer_grammar(schema, None)


def test_work_that_doubles_with_each_reference_is_cut_short(monkeypatch):
    monkeypatch.setattr(deadline, "_SECONDS", 0.05)
    definitions = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    with pytest.raises(ValueError, match="too complex"):
        answer_grammar({"$ref": "#/$defs/0", "$defs": definitions | {"40": STRING}}, None)
