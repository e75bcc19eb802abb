"""The schemas that pydantic and zod write work as answers, and as tools in each format, with arguments in any order."""

import enum
import itertools
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from sdjax.chat.arguments import written
from sdjax.chat.formats import CALL_FORMATS, NAME
from tests.support.chats import pairs, tool
from tests.support.follower import Follower

pytestmark = pytest.mark.quick

FORMS = ["hermes", "qwen3_xml", "gemma4"]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"


class Tree(pydantic.BaseModel):
    parent: "Tree | None" = pydantic.Field(None, description="It stands beside a reference.")


class Everything(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    counts: dict[Literal["a", "b"], int] = {}
    shades: dict[Colour, bool] = {}
    path: Path = Path()
    data: bytes = b""
    pair: tuple[int, str] = (0, "")
    colours: set[Colour] = set()
    price: Annotated[Decimal, pydantic.Field(gt=0)] = Decimal(1)
    note: Annotated[str, pydantic.Field(max_length=3)] | None = None
    tree: Tree = Tree()
    user: Annotated[str, pydantic.Field(pattern=re.compile(r"^(?!root)[a-z]+$"))] = "a"
    key: pydantic.UUID4 | None = None


PET = {"pet": {"kind": "dog"}}
FOR_PYDANTIC = [
    {"pet": {"kind": "cat", "lives": 3}, "counts": {"a": 1, "b": 2}, "shades": {"rose": True}},
    PET | {"path": "/tmp/a b", "data": "xyz", "pair": [1, "a"], "colours": ["rose", "red"], "price": 1.5},
    PET | {"note": None, "tree": {"parent": {"parent": None}}, "user": "roo"},
    PET | {"note": "abc", "key": "0b9e3f0a-5c1d-4e2f-8a3b-1c2d3e4f5a6b"},
    *({"pet": pet} for pet in ({}, {"lives": 3}, {"kind": "cow"}, {"kind": "cat", "lives": []})),
    *(PET | wrong for wrong in ({"counts": {"c": 1}}, {"shades": {"blue": True}}, {"pair": [1]}, {"price": -1})),
    *(PET | wrong for wrong in ({"note": "abcd"}, {"tree": {"parent": 1}}, {"user": "rooted"}, {"colours": ["x"]})),
    PET | {"key": "0b9e3f0a-5c1d-1e2f-8a3b-1c2d3e4f5a6b"},
]
# These have the keywords that zod 3 and 4 write for a tuple, records, an optional, an intersection and a float.
LIKE_ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "row": {"type": "array", "items": [STRING], "additionalItems": INTEGER, "minItems": 1},
        "map": {"type": "object", "propertyNames": STRING | {"pattern": "^x"}, "additionalProperties": INTEGER},
        "maybe": {"anyOf": [{"anyOf": [{"not": {}}, INTEGER]}, {"type": "null"}]},
        "both": {"allOf": [{"type": "object", "required": ["a"]}, {"type": "object", "required": ["b"]}]},
        "real": {"type": "number", "minimum": -3.4e38, "maximum": 3.4e38},
        "word": STRING | {"format": "starts_with", "allOf": [{"pattern": r"^a\-"}, {"pattern": "z$"}]},
        "again": {"$ref": "#/properties/row"},
    },
    "additionalProperties": False,
}
FOR_ZOD = [
    {"row": ["a", 1, 2], "map": {"x 1": 1, "x": 2}, "maybe": None, "both": {"a": 1, "b": [True]}},
    {"maybe": 3, "real": -2.5, "word": "a-z", "again": ["b"]},
    *({"row": []}, {"row": ["a", "b"]}, {"map": {"y": 1}}, {"maybe": "a"}, {"both": {"a": 1}}, {"word": "az"}),
]


def fits_pydantic(value):
    try:
        return bool(Everything.model_validate_json(json.dumps(value)))
    except pydantic.ValidationError:
        return False


class Calls:
    """The calls that a strict tool allows."""

    def __init__(self, name, parameters):
        self.form = next(form for form in CALL_FORMATS if name in form.names)
        self.follower = Follower(name, tools=[{"name": "a", "parameters": parameters, "strict": True}])

    def reply(self, text):
        return self.form.marker + self.form.head.replace(NAME, "a") + text + self.form.tail

    def takes(self, arguments):
        """Whether the grammar takes these arguments. If it does, they have to be parsed back."""
        reply = self.reply(written(arguments, self.form))
        if not self.follower.takes(reply):
            return False
        assert pairs(self.follower.read(reply).tool_calls) == [("a", arguments)]
        return True


def parameters_of(properties, required=()):
    return tool("a", properties, required=list(required))["function"]["parameters"]


@pytest.mark.parametrize("form", [*FORMS, "answer"])
@pytest.mark.parametrize(
    ("schema", "values", "fits"),
    [
        (Everything.model_json_schema(), FOR_PYDANTIC, fits_pydantic),
        (LIKE_ZOD, FOR_ZOD, jsonschema.Draft7Validator(LIKE_ZOD).is_valid),
    ],
    ids=["pydantic", "zod"],
)
def test_a_grammar_takes_what_its_validator_takes(form, schema, values, fits):
    if form == "answer":
        follower = Follower("hermes", structured_outputs={"json": schema})
        verdicts = [follower.takes(json.dumps(value)) for value in values]
    else:
        verdicts = list(map(Calls(form, schema).takes, values))
    assert verdicts == list(map(fits, values))
    assert set(verdicts) == {True, False}


@pytest.mark.parametrize("form", FORMS)
def test_arguments_come_in_any_order_and_at_most_once(form):
    inner = parameters_of({"x": INTEGER, "y": INTEGER}, ["x"])
    calls = Calls(form, parameters_of({"path": STRING, "offset": INTEGER, "limit": inner}, ["path"]))
    values = {"path": "a", "offset": 1, "limit": {"y": 1, "x": 2}}
    for keys in (keys for count in range(4) for keys in itertools.permutations(values, count)):
        assert calls.takes({key: values[key] for key in keys}) == ("path" in keys), keys
    assert not calls.takes({"path": "a", "other": 1})
    for key, value in [("offset", 1), ("path", "a")]:
        twice = written({"offset": 1, "path": "a", "TWICE": value}, calls.form).replace("TWICE", key)
        assert not calls.follower.takes(calls.reply(twice))


@pytest.mark.parametrize("form", FORMS)
def test_of_many_arguments_each_64_come_in_any_order(form):
    keys = [f"k{number:03}" for number in range(132)]
    calls = Calls(form, parameters_of(dict.fromkeys(keys, True), ["k003", "k130"]))
    shuffled = ["k063", "k003", "k040", "k000", "k127", "k064", "k131", "k130", "k128"]
    assert calls.takes(dict.fromkeys(shuffled, 1))
    for missing in ("k003", "k130"):
        assert not calls.takes({key: 1 for key in shuffled if key != missing})


def test_gemmas_keys_are_bare_wherever_its_parser_reads_them_so():
    calls = Calls("gemma4", parameters_of({"Due Date": INTEGER, "a,b": {"type": "object"}}))
    arguments = {"Due Date": 1, "a,b": {"prix (€)": True}}
    assert written(arguments, calls.form) == '{Due Date:1,<|"|>a,b<|"|>:{prix (€):true}}'
    assert calls.takes(arguments)


def test_between_tags_no_text_is_read_as_a_value_that_the_schema_rules_out():
    array = {"type": "array", "items": INTEGER}
    schema = parameters_of({"x": {"anyOf": [STRING, INTEGER | {"minimum": 10}, array, {"const": True}]}})
    calls = Calls("qwen3_xml", schema)
    assert all(calls.takes({"x": value}) for value in ("some text", 12, [1], True))
    assert not any(calls.takes({"x": text}) for text in ("9", " 9", '["a"]', "False"))
