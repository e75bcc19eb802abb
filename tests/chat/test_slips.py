"""Generated calls come back exactly, as a template writes them and with the slips that models make."""

import json
import random
import re

import pytest

from sdjax import CompletionOutput, SamplingParams
from sdjax.chat.parser import CallPiece
from sdjax.chat.tools import ToolUse
from sdjax.chat.turns import Wishes
from tests.support.chats import FORMATS, USER, pairs, scripted, thought, tool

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
    "😀",
    "\x01",
    "<|other|>",
    "<tool_call>",
    "</tool_call>x",
    "</function>x",
    "</parameter>x",
    "<tool_call|>x",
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
    def __init__(self, form, has_markers=True):
        self.llm, self.script = scripted(form, has_markers, stride=999)
        self.write = self.llm.llm_engine.inputs.chats.turn(USER, {}, Wishes()).dialect.write_calls

    def output(self, reply, offered, max_tokens=2000, constraint=None, **keywords):
        self.script.reply = reply
        params = SamplingParams(max_tokens=max_tokens, structured_outputs=constraint)
        return self.llm.chat(USER, params, tools=[offered], use_tqdm=False, **keywords)[0].outputs[0]

    def calls_in(self, reply, offered, max_tokens=2000):
        return pairs(self.output(reply, offered, max_tokens).tool_calls)

    def pieces(self, tokens, offered, reason="stop"):
        """Streams the tokens one by one, and returns the pieces of calls."""
        turn = self.llm.llm_engine.inputs.chats.turn(USER, {}, Wishes(ToolUse.read([offered])))
        parser = turn.parser([0], SamplingParams(), streams=True)
        outputs = [CompletionOutput(0, "", [token]) for token in tokens]
        outputs.append(CompletionOutput(0, "", [1] * (reason == "stop"), finish_reason=reason))
        return [part for output in outputs for part in parser.add(output) if isinstance(part, CallPiece)]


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


OPENERS = {
    "hermes": ("<tool_call>", "</tool_call>"),
    "qwen3_xml": ("<tool_call>", "</tool_call>"),
    "gemma4": ("<|tool_call>", "<tool_call|>"),
}
READ = tool("f", {"path": {"type": "string"}})
CALL = ("f", {"path": "a"})


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", OPENERS)
def test_markers_may_be_missing_unless_the_reply_is_cut(form, has_markers):
    model, (opening, closing) = Model(form, has_markers), OPENERS[form]
    for offered, arguments in generated_calls(8):
        call = ("f", arguments)
        whole = model.write([call])
        inner = whole.removeprefix(opening).removesuffix(closing)
        for text, count in [(inner + closing, 1), (inner, 1), (inner + inner, 2), (opening + inner + whole, 2)]:
            got = model.output("So:\n" + text, offered)
            assert (got.content, pairs(got.tool_calls)) == ("So:", [call] * count), text
        for text in (inner + closing, inner, opening + inner):
            tokens = model.script.encode("So:\n" + text)
            got = model.output(tokens, offered, max_tokens=len(tokens))
            assert (got.content, got.tool_calls) == ("So:", []), text


@pytest.mark.parametrize("form", OPENERS)
def test_what_lacks_its_markers_is_text_unless_it_is_plainly_a_call(form):
    model, (opening, closing) = Model(form), OPENERS[form]
    inner = model.write([CALL]).removeprefix(opening).removesuffix(closing).strip()
    strict = tool("f", {"path": {"type": "string"}}, strict=True)
    for text, offered, keywords in [
        (f"Write this:\n```\n{inner}\n{inner}\n```", READ, {}),
        (f"{inner} would do it.", READ, {}),
        (inner, tool("other", {}), {}),
        (opening + inner, tool("other", {}), {}),
        (inner, strict, {}),  # No grammar has checked it.
        (inner, READ, {"constraint": {"regex": "(?s).*"}}),
    ]:
        got = model.output(text, offered, **keywords)
        assert (got.content, got.tool_calls) == (text, [])
    assert pairs(model.output(inner + inner, READ, parallel_tool_calls=False).tool_calls) == [CALL]


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", OPENERS)
def test_a_call_ends_the_reasoning_and_a_mention_of_its_marker_does_not(form, has_markers):
    model, (opening, _) = Model(form, has_markers), OPENERS[form]
    closing = "<channel|>" if form == "gemma4" else "</think>"
    unclosed = thought(form).partition(closing)[0] + f"Use {opening} now.\n"
    for ending in ["", closing + "\n"]:
        got = model.output(unclosed + model.write([CALL]) + ending, READ)
        assert (got.reasoning, got.content, pairs(got.tool_calls)) == (f"Let me see.\nUse {opening} now.", None, [CALL])


@pytest.mark.parametrize("form", OPENERS)
def test_a_call_that_reasoning_only_quotes_or_drafts_is_reasoning(form):
    model = Model(form)
    closing = "<channel|>" if form == "gemma4" else "</think>"
    opened, call, example = thought(form).partition(closing)[0], model.write([CALL]), model.write([("example", {})])
    for reasoning, rest, expected in [
        (f"{call} Yes.", closing + call, (None, [CALL])),
        (f"{call} No.", closing + "Hello.", ("Hello.", [])),
        (f"{example} So.", call, (None, [CALL])),
        (example, "", (None, [])),
    ]:
        got = model.output(opened + reasoning + rest, READ)
        assert (got.reasoning, got.content, pairs(got.tool_calls)) == (f"Let me see.\n{reasoning}", *expected)
    got = model.output(opened + call, READ, max_tokens=len(model.script.encode(opened + call)))
    assert (got.reasoning, got.content, got.tool_calls) == (f"Let me see.\n{call}", None, [])


BOTH = tool("f", {"path": {"type": "string"}, "limit": {"type": "integer"}})


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4", "minicpm5", "muse_glimmer"])
def test_a_call_that_loses_a_word_of_its_markup_is_whole_or_none(form):
    model, call = Model(form), ("f", {"path": "a", "limit": 3})
    words = re.findall(r'<\|?[\w"]+\|?>|</?|[\w:]+|.', model.write([call]), re.DOTALL)
    for place, word in enumerate(words):
        if not re.search(r"\b(a|3|f|path|limit)\b", word):
            damaged = "".join(words[:place] + words[place + 1 :])
            assert model.calls_in(damaged, BOTH) in ([], [call]), damaged


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (
            "qwen3_xml",
            "<function=f><parameter=path>a<parameter=limit>3</parameter></function>",
            [{"path": "a", "limit": 3}],
        ),
        ("qwen3_xml", "<function=f>\n<parameter=path>\na\n</function>\n<function=f>\n</function>", [{"path": "a"}, {}]),
        ("qwen3_xml", "<function=f>\n<parameter=path>\na\n</parameter>\n<tool_call>\n<function=f>\n</function>", [{}]),
        ("qwen3_xml", "<function=f>\n<parameter=path>\na\n</parameter>\n<limit>\n3\n</parameter>\n</function>", []),
        ("gemma4", "call:f{path:localhost:8080}", []),
        ("hermes", 'You want {"name": "f"}', []),
        ("hermes", 'It is {"name": "f", "parameters": {"type": "object"}}', []),
        ("hermes", '<tool_call>{"index": 0, "name": "f", "arguments": {}}</tool_call>', [{}]),
    ],
)
def test_a_slip_never_gives_other_arguments(form, text, expected):
    assert Model(form).calls_in(text, BOTH) == [("f", arguments) for arguments in expected]


def test_gemmas_key_may_hold_anything_if_the_tool_has_it():
    model, call = Model("gemma4"), ("f", {"Last, First": 1, "/users/{id}": 2})
    assert model.calls_in(model.write([call]), tool("f", {key: {} for key in call[1]})) == [call]


def test_nothing_that_a_grammar_has_not_checked_calls_a_strict_tool():
    model, pay = Model("llama3_json"), '{"name": "pay", "parameters": {"x": 1}}'
    for text in ('{"type": "function", "name": "f", "parameters": {}}; ' + pay, "Hm</think>" + pay):
        model.script.reply = text
        tools = [READ, tool("pay", {}, strict=True)]
        (got,) = model.llm.chat(USER, SamplingParams(max_tokens=900), tools=tools, use_tqdm=False)[0].outputs
        assert (got.content, got.tool_calls) == (text, [])
    model, call = Model("qwen3_xml"), ("f", {"path": "a\n<parameter=limit>\nb"})
    assert pairs(model.output(model.write([call]), BOTH, tool_choice="required").tool_calls) == [call]


@pytest.mark.parametrize(
    ("stop", "content", "calls"),
    [("</tool_call>", None, [CALL]), ('"path', '<tool_call>\n{"name": "f", "arguments": {', [])],
)
def test_a_stop_string_loses_no_call_silently(stop, content, calls):
    model = Model("hermes")
    model.script.reply = model.write([CALL])
    (got,) = model.llm.chat(USER, SamplingParams(max_tokens=900, stop=stop), tools=[READ], use_tqdm=False)[0].outputs
    assert (got.content, pairs(got.tool_calls)) == (content, calls)


@pytest.mark.parametrize(
    ("text", "kinds", "expected"),
    [
        *((text, ["string"], json.dumps(text)) for text in ("7", "true", "null", '"a"', "[1]")),
        *((text, ["string", "number"], json.dumps(text)) for text in ("007", "1.10", "1e3", " 7", "1_000", "NaN")),
        *((text, ["number"], text) for text in ("7", "1.10", "0.12345678901234567890123")),
        *((text, ["integer"], json.dumps(text)) for text in ("007", "1_000", "1.5")),
        ("7", ["string", "integer"], "7"),
        ("9007199254740993.0", ["integer"], "9007199254740993"),
        ("None", ["string", "null"], "null"),
        ("None yet", ["string", "null"], '"None yet"'),
        ("True", ["boolean"], "true"),
        ("['a', True]", ["array"], '["a", true]'),
    ],
)
def test_tagged_text_gets_its_arguments_type_only_if_it_spells_that(text, kinds, expected):
    model = Model("qwen3_xml")
    (call,) = model.output(model.write([("f", {"x": text})]), tool("f", {"x": {"type": kinds}})).tool_calls
    assert call.function.arguments == f'{{"x": {expected}}}'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"arguments": {"n": "3", "path": "3"}, "name": "f"}', {"n": 3, "path": "3"}),
        ('{"name": "f", "arguments": "{\\"n\\": \\"03\\"}"}', {"n": "03"}),
        ('{"type": "function", "function": {"name": "f", "arguments": {"path": "a\nb\\u00e9"}}}', {"path": "a\nbé"}),
        ('{"name": "f"}', {}),
        (
            '{"name": "f", "arguments": {"n": 1}, "path": "a"}',
            None,
        ),  # The brace is misplaced, and `path` would be lost.
        ('{"name": "f", "arguments": {"path": "\\d"}}', None),
    ],
)
def test_a_call_in_json_may_take_other_shapes(body, expected):
    offered = tool("f", {"n": {"type": "integer"}, "path": {"type": "string"}})
    got = Model("hermes").calls_in(f"<tool_call>{body}</tool_call>", offered)
    assert got == ([] if expected is None else [("f", expected)])


@pytest.mark.parametrize("form", FORMATS)
def test_a_long_call_is_streamed_and_is_json_only_once_it_is_whole(form):
    model, rng = Model(form), random.Random(0)
    plain = [piece for piece in PIECES if "</" not in piece]  # The parser has to see what follows a closing tag.
    arguments = {"path": "".join(rng.choices(plain, k=150)), "n": [1, {"a": None}]}
    offered = tool("f", {"path": {"type": ["string", "null"]}, "n": {"type": "array"}})
    tokens = model.script.encode(model.write([("f", arguments)]))

    def joined(pieces):
        return "".join(piece.call.function.arguments for piece in pieces)

    pieces = model.pieces(tokens, offered)
    assert len(pieces) > 30 and len({piece.call.id for piece in pieces}) == 1
    assert [(one.is_first, one.is_last) for one in pieces] == [
        (place == 0, place == len(pieces) - 1) for place in range(len(pieces))
    ]
    assert json.loads(joined(pieces)) == arguments
    assert joined(pieces) == model.output(tokens, offered).tool_calls[0].function.arguments
    for count, reason in [(len(tokens) - 1, "length"), (len(tokens) * 3 // 4, "stop")]:
        broken = model.pieces(tokens[:count], offered, reason)
        assert broken and not any(piece.is_last for piece in broken)
        with pytest.raises(json.JSONDecodeError):
            json.loads(joined(broken))


@pytest.mark.parametrize("form", FORMATS)
def test_a_reply_that_loses_any_one_token_never_raises_and_keeps_the_call_before(form):
    model = Model(form)
    first = model.script.encode(model.write([CALL]))
    tokens = model.script.encode(model.write([CALL, ("f", {"path": "b"})]))
    is_held = form in ("llama3_json", "granite", "older mistral", "firefunction")  # Only its end shows a call there.
    for place in range(len(first) + 2 * is_held, len(tokens), 2):
        got = model.output(tokens[:place] + tokens[place + 1 :], READ)
        assert pairs(got.tool_calls)[:1] == [CALL] or (form == "llama3_json" and got.content)


def test_deepseeks_own_spelling_is_read_too():
    def marker(name):
        return f"<\uff5ctool▁{name}\uff5c>"

    model = Model("{{ messages[0].content }}{# ```json " + marker("sep") + " #}")
    one = f'{marker("call▁begin")}function{marker("sep")}f\n```json\n{{"path": "a"}}\n```{marker("call▁end")}'
    got = model.output(f"{marker('calls▁begin')}{one}\n{one}{marker('calls▁end')}", READ)
    assert (got.content, pairs(got.tool_calls)) == (None, [CALL, CALL])


def test_a_call_that_runs_into_endless_white_space_is_given_up():
    model = Model("hermes")
    text = '<tool_call>{"name": "f", "arguments": ' + " " * 200 + "{}}</tool_call>"
    assert model.output(text, READ).content == text
