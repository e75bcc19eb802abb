"""Whatever a reply's grammar lets through fits the tools, and it lets through what models write."""

import itertools
import json
import re

import jsonschema
import pytest

from sdjax import SamplingParams
from sdjax.chat.lark import without
from tests.support.chats import FORMATS, TEXT_OPENINGS, TOOLS, USER, pairs, scripted, thought, tool
from tests.support.follower import Follower

pytestmark = pytest.mark.quick

SHORT = {"type": "string", "maxLength": 4}
NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}},
    "required": ["id"],
}
HARD = [
    tool(
        "search",
        {
            "a": {"type": "string", "minLength": 2, "maxLength": 5},
            "ab": {"type": "integer", "minimum": -3, "maximum": 40},
            "kind": {"enum": ["one", "one more", 3, None]},
            "flag": {"type": "boolean"},
            "format": SHORT | {"format": "path"},
            "maybe": {"anyOf": [SHORT, {"type": "null"}]},
            "a-b": {"type": "array", "items": {"type": ["boolean", "number"]}, "minItems": 1, "maxItems": 3},
        },
        required=["ab", "kind"],
    ),
    tool(
        "search_more",
        {
            "tree": {"$ref": "#/$defs/node"},
            "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
            "mode": {"$ref": "#/$defs/mode"},
        },
        **{"$defs": {"node": NODE | {"additionalProperties": False}, "mode": {"type": "string", "enum": ["1", "up"]}}},
    ),
    tool(
        "use", {"counts": {"type": "object", "additionalProperties": {"type": "integer"}}, "text": {"type": "string"}}
    ),
]
CALL_WITH_TEXT = {
    "hermes": '<tool_call>\n{"name": "a", "arguments": {"x": "%s"}}\n</tool_call>',
    "qwen3_xml": "<tool_call>\n<function=a>\n<parameter=x>\n%s\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:a{x:<|"|>%s<|"|>}<tool_call|>',
    "muse_glimmer": (
        ' to=a<|message|><atem:function_calls>\n<atem:invoke name="a">\n'
        '<atem:parameter name="x">%s</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    ),
}
SCHEMAS = {one["function"]["name"]: one["function"]["parameters"] for one in HARD}


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", FORMATS)
def test_every_reply_that_is_required_to_call_has_calls_that_fit(form, has_markers):
    follower = Follower(form, has_markers, tools=HARD, tool_choice="required")
    assert follower.grammar.allows_drafts
    names = set()
    for seed in range(16):
        got = follower.read(follower.walk(seed))
        assert got.tool_calls and not got.content, got.text
        for name, arguments in pairs(got.tool_calls):
            jsonschema.validate(arguments, SCHEMAS[name])
            names.add(name)
    assert names == set(SCHEMAS)


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", FORMATS)
def test_each_choice_takes_what_it_should(form, has_markers):
    calls, thinking = FORMATS[form][1], thought(form)
    text = TEXT_OPENINGS.get(form, "") + "Hi <t"
    wrong = calls.replace("3", "true")
    is_single = form == "llama3_json"
    strict = [{**one, "function": one["function"] | {"strict": True}} for one in TOOLS]
    named = {"type": "function", "function": {"name": "get-time"}}
    for keywords, taken, refused in [
        ({"tool_choice": "required"}, [calls, thinking + calls], [text, wrong, thinking, ""]),
        ({"tools": strict}, [calls, thinking + calls, text, thinking + text], [wrong]),
        ({"tool_choice": "none"}, [text, thinking + text], [calls]),
        ({"tool_choice": named}, [], [calls, text]),
        ({"parallel_tool_calls": False}, [text, *[wrong] * is_single], [calls] * (not is_single)),
    ]:
        follower = Follower(form, has_markers, **{"tools": TOOLS} | keywords)
        for reply in taken + refused:
            assert follower.takes(reply) == (reply in taken), (keywords, reply)


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4"])
@pytest.mark.parametrize("keywords", [{"tool_choice": "required"}, {"parallel_tool_calls": False}])
def test_a_call_ends_the_reasoning_and_is_held_to_the_rules(form, has_markers, keywords):
    follower = Follower(form, has_markers, tools=[tool("a", {"x": SHORT}, strict=True)], **keywords)
    unclosed = thought(form).partition("see.")[0]
    call = CALL_WITH_TEXT[form] % "b"
    assert follower.takes(unclosed + call)
    assert not follower.takes(unclosed + CALL_WITH_TEXT[form] % "too long")
    assert follower.takes(f"{unclosed}{call}{'' if form == 'gemma4' else chr(10)}{call}") == ("tool_choice" in keywords)


@pytest.mark.parametrize("has_markers", [True, False])
def test_a_thinking_budget_forces_nothing_into_a_call(has_markers):
    llm, script = scripted(has_markers=has_markers)
    llm.chat(USER, SamplingParams(thinking_token_budget=20), tools=TOOLS, use_tqdm=False)
    budget, vocabulary = script.sequence.thinking_budget, llm.llm_engine.inputs.vocabulary
    for text, is_forced in [
        ("Hm. " * 9, True),
        ("<tool_call>? " + "Hm. " * 9, True),
        ("Hm. " + FORMATS["hermes"][1], False),
    ]:
        tokens = script.encode("<think>" + text)
        assert any(budget.forced_token(tokens[:count], vocabulary) for count in range(len(tokens))) == is_forced


@pytest.mark.parametrize("form", FORMATS)
def test_a_call_that_is_not_strict_may_have_any_arguments(form):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
    follower = Follower(form, tools=[*TOOLS, tool("other", {})], tool_choice=allowed)
    assert follower.takes(FORMATS[form][1].replace("line", "row"))
    assert not follower.takes(FORMATS[form][1].replace("edit", "other"))


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"json": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}}, json.dumps({"a": 1})),
        ({"regex": "a/b+"}, "a/bb"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "a" [0-9]'}, "a7"),
    ],
)
def test_a_requests_own_constraint_starts_after_reasoning(constraint, answer, has_markers):
    follower = Follower("hermes", has_markers, constraint, tools=TOOLS)
    thinking = thought("hermes")
    assert all(map(follower.takes, [answer, thinking + answer, thinking + FORMATS["hermes"][1]]))
    assert not any(map(follower.takes, ["Hi", thinking + "Hi", thinking]))
    assert follower.read(thinking + answer).content == answer
    without_tools = Follower("hermes", has_markers, constraint)
    assert without_tools.takes(thinking + answer)
    assert not without_tools.takes(thinking + FORMATS["hermes"][1])


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "unevaluatedItems": False}, "unevaluatedItems"),
        ({"type": "integer", "not": {"multipleOf": 2}}, "no multiple of 2"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "string", "maxLength": "3"}, "maxLength"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(form, schema, message):
    with pytest.raises(ValueError, match=f"(?s)tools.*{message}"):
        Follower(form, tools=[tool("a", {"x": schema})], tool_choice="required")


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4", "muse_glimmer"])
def test_long_bounds_and_patterns_mean_the_same_in_every_format(form, has_markers):
    for schema, taken, refused in [
        ({"maxLength": 100}, ["a", "a < b </p <", "é" * 100], ["a" * 101]),
        ({"maxLength": 10_000}, ["<<a"], []),
        ({"pattern": r"^[\d-]\w$"}, ["1a", "-_"], ["\u0661a", "1é"]),
        ({"pattern": r"^a$|b[$|]"}, ["a", "cb$c"], ["ac", "ca", "b"]),
        ({"pattern": r"(^a|,b)(?!c)"}, ["a", "x,bd"], ["xa", "ac", ",bc"]),
    ]:
        follower = Follower(
            form, has_markers, tools=[tool("a", {"x": {"type": "string"} | schema})], tool_choice="required"
        )
        for value in taken + refused:
            assert follower.takes(CALL_WITH_TEXT[form] % value) == (value in taken), (schema, value)


def test_text_without_a_marker_is_any_that_lacks_it():
    lacks = re.compile(re.sub(r"x\{(..)\}", r"x\1", without("<ab").strip("/")))
    for text in map("".join, itertools.product("<ab\n", repeat=6)):
        assert bool(lacks.fullmatch(text)) == ("<ab" not in text)


def test_an_object_whose_patterns_match_only_listed_keys_has_no_dead_end():
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    follower = Follower("hermes", structured_outputs={"json": schema | {"patternProperties": {"^a$": {}}}})
    assert {follower.read(follower.walk(seed)).content.strip()[-1] for seed in range(12)} == {"}"}
