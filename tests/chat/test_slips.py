"""Generated calls come back exactly, as a template writes them and with the slips that models make."""

import json
import random

import pytest

from sdjax import SamplingParams
from sdjax.chat.turns import Wishes
from tests.support.chats import FORMATS, USER, pairs, scripted, tool

pytestmark = pytest.mark.quick

KEYS = ["path", "limit", "Due Date", "src/a.py", "-n", "größe", "a[0]", "xml:lang", "None"]
PIECES = [
    "a.txt",
    "007",
    "1e3",
    "true",
    "None",
    "null",
    " ",
    "\n",
    "\t",
    '"',
    "\\",
    "{a:1}",
    ", b:",
    "[1]",
    "é",
    "<",
    ";",
]


def value_of(rng, depth=0):
    kind = rng.choice(["string", "string", "integer", "boolean", *(["array", "object"] if depth < 2 else [])])
    makers = {
        "string": lambda: "".join(rng.choices(PIECES, k=rng.randrange(4))),
        "integer": lambda: rng.randrange(-9, 99),
        "boolean": lambda: rng.random() < 0.5,
        "array": lambda: [value_of(rng, depth + 1)[1] for _ in range(rng.randrange(3))],
        "object": lambda: {key: value_of(rng, depth + 1)[1] for key in rng.sample(KEYS, rng.randrange(3))},
    }
    return kind, makers[kind]()


def generated_calls(count):
    """Each is a tool, and arguments that fit it."""
    rng = random.Random(0)
    for _ in range(count):
        typed = {key: value_of(rng) for key in rng.sample(KEYS, rng.randrange(1, 4))}
        schema = {key: {"type": kind} for key, (kind, _) in typed.items()}
        yield tool("f", schema), {key: value for key, (_, value) in typed.items()}


class Model:
    def __init__(self, form):
        self.llm, self.script = scripted(form, stride=999)
        self.write = self.llm.llm_engine.inputs.chats.turn(USER, {}, Wishes()).dialect.write_calls

    def calls_in(self, reply, offered, max_tokens=2000):
        self.script.reply = reply
        params = SamplingParams(max_tokens=max_tokens)
        return pairs(self.llm.chat(USER, params, tools=[offered], use_tqdm=False)[0].outputs[0].tool_calls)


def without(text, marker, place):
    pieces = text.split(marker)
    return marker.join(pieces[: place + 1]) + marker.join(pieces[place + 1 :])


@pytest.mark.parametrize("form", FORMATS)
def test_whatever_a_format_writes_is_read_back(form):
    model = Model(form)
    for offered, arguments in generated_calls(30):
        # JSON tells 1 from true, which Python does not.
        assert json.dumps(model.calls_in(model.write([("f", arguments)]), offered)) == json.dumps([("f", arguments)])


@pytest.mark.parametrize(
    ("form", "closing", "end"),
    [("qwen3_xml", "</parameter>", "</tool_call>"), ("muse_glimmer", "</atem:parameter>", "</atem:function_calls>")],
)
def test_any_one_closing_tag_may_be_missing(form, closing, end):
    model = Model(form)
    for offered, arguments in generated_calls(20):
        text = model.write([("f", arguments)])
        line = closing + "\n" if form == "qwen3_xml" else closing
        for damaged in [*(without(text, line, place) for place in range(len(arguments))), text.removesuffix(end)]:
            assert model.calls_in(damaged, offered) == [("f", arguments)], damaged
        assert model.calls_in(text, offered, max_tokens=len(model.script.encode(text.removesuffix(end)))) == []


@pytest.mark.parametrize("spelled", ["\n<parameter=limit>\n", "\n<parameter=other>\n", " <parameter=offset>"])
def test_a_value_may_spell_an_opening_tag(spelled):
    model = Model("qwen3_xml")
    offered = tool("f", {"path": {"type": "string"}, "limit": {"type": "integer"}, "offset": {"type": "integer"}})
    call = ("f", {"path": f"a{spelled}b", "limit": 3})
    assert model.calls_in(model.write([call]), offered) == [call]


def test_llama_may_state_a_type_and_join_its_calls():
    reply = '{"type": "function", "name": "f", "parameters": {"a": "; {"}}; {"name": "f", "parameters": {}};'
    assert Model("llama3_json").calls_in(reply, tool("f", {})) == [("f", {"a": "; {"}), ("f", {})]
