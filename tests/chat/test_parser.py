"""Replies are split into reasoning, content and calls, and a damaged call never looks complete."""

import json
import logging

import pytest

from sdjax import CompletionOutput, SamplingParams
from sdjax.chat.parser import Message
from sdjax.chat.tools import ToolUse
from sdjax.chat.turns import Wishes
from tests.support.chats import CALLS, FORMATS, TEMPLATE, TOOLS, USER, expected_calls, pairs, scripted, thought

pytestmark = pytest.mark.quick

HERMES_CALLS = FORMATS["hermes"][1]


def reply_to(llm, messages=USER, params=None, **keywords):
    params = params or SamplingParams(max_tokens=900)
    return llm.chat(messages, params, use_tqdm=False, **{"tools": TOOLS} | keywords)[0].outputs[0]


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("form", FORMATS)
def test_each_format_gives_the_same_message_however_it_is_split(form, has_markers):
    llm, script = scripted(form, has_markers)
    script.reply = thought(form) + FORMATS[form][1]
    whole = reply_to(llm)
    expected = ("Let me see." if thought(form) else None, None, expected_calls(form))
    assert (whole.reasoning, whole.content, pairs(whole.tool_calls)) == expected
    assert len({call.id for call in whole.tool_calls}) == len(expected_calls(form))

    turn = llm.llm_engine.inputs.chats.turn(USER, {"add_generation_prompt": True}, Wishes(ToolUse.read(TOOLS)))
    for cut in range(0, len(whole.token_ids), 7):
        parser = turn.parser([0], SamplingParams())
        parts = parser.add(CompletionOutput(0, "", whole.token_ids[:cut]))
        parts += parser.add(CompletionOutput(0, "", whole.token_ids[cut:], finish_reason="stop"))
        reasoning, content, calls = Message.of(parts)
        assert (reasoning, content, pairs(calls)) == expected


@pytest.mark.parametrize("ending", ["length", "stop"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_call_that_ends_early_is_no_call(form, ending):
    llm, script = scripted(form, stride=999)
    tokens = script.encode(FORMATS[form][1])
    for count in range(1, len(tokens), 2):
        script.reply = tokens if ending == "length" else tokens[:count]
        got = reply_to(llm, params=SamplingParams(max_tokens=count if ending == "length" else 900))
        assert pairs(got.tool_calls) == expected_calls(form)[: len(got.tool_calls)]
        text = script.tokenizer.decode(tokens[:count])
        if ending == "length" and "edit" in text and "code" in text:
            spelled_markers = ('<function name="', "<function=", ">>>get-time\n")  # Half of one may be any text.
            assert any(marker.startswith(got.content or "") for marker in spelled_markers)
        elif ending == "stop":
            assert got.tool_calls or got.content.strip() == text.strip()


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"a": 1,}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", "<tool_call>3</tool_call>"),
        ("hermes", "<tool_call></tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=edit>\n<parameter=code>\nx\n</tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=edit>\njunk<parameter=line>\n1\n</parameter>\n</function>\n</tool_call>"),
        ("gemma4", '<|tool_call>call:edit{code:<|"|>x}<tool_call|>'),
    ],
)
def test_a_malformed_call_is_text_and_the_next_one_is_still_read(form, text):
    llm, script = scripted(form)
    script.reply = text + FORMATS[form][1]
    got = reply_to(llm)
    assert (got.content, pairs(got.tool_calls)) == (text, CALLS)


def test_text_around_calls_is_kept_with_its_indentation():
    llm, script = scripted()
    script.reply = f"<think>a</think>\n\n  First.\n{HERMES_CALLS}\nThen<|other|>.\n"
    got = reply_to(llm)
    assert (got.reasoning, got.content, pairs(got.tool_calls)) == ("a", "  First.\nThen.\n", CALLS)
    assert got.text.startswith("<think>a</think>")
    assert json.loads(json.dumps(got.tool_calls))[0]["function"]["name"] == "edit"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("llama3_json", '{"name": "Ada", "age": 3}'),
        ("llama3_json", '{"name": "resnet", "parameters": {}}'),
        ("hermes", " a <think>b</think> \n"),
    ],
)
def test_an_answer_that_only_resembles_markup_is_the_whole_content(form, text):
    llm, script = scripted(form)
    script.reply = text
    got = reply_to(llm)
    assert (got.reasoning, got.content, got.tool_calls) == (None, text, [])


def test_muses_answer_loses_its_header():
    llm, script = scripted("muse_glimmer")
    script.reply = thought("muse_glimmer") + " to=user<|message|>Hello"
    assert reply_to(llm).content == "Hello"


@pytest.mark.parametrize("form", ["hermes", "gemma4", "mistral", "granite"])
def test_a_marker_that_is_spelled_in_ordinary_tokens_is_text(form):
    llm, script = scripted(form)
    script.reply = script.spelled(FORMATS[form][1])
    got = reply_to(llm)
    assert (got.content, got.tool_calls) == (FORMATS[form][1], [])


def test_an_argument_may_spell_the_closing_marker():
    llm, script = scripted()
    body = script.spelled('{"name": "edit", "arguments": {"code": "</tool_call>"}}')
    script.reply = [*script.encode("<tool_call>"), *body, *script.encode("</tool_call>")]
    assert pairs(reply_to(llm).tool_calls) == [("edit", {"code": "</tool_call>"})]


OWN = {
    "start_anchor": "bot:",
    "fields": {
        "thinking": {"open": "<|channel>", "close": "<channel|>"},
        "tool_calls": {"open": "<|other|>", "close": "</s>", "content": "json", "transform": {"function": "{content}"}},
        "content": {},
    },
}


@pytest.mark.parametrize("own", [None, OWN])
@pytest.mark.parametrize("keywords", [{}, {"add_generation_prompt": False}])
def test_markers_in_a_users_message_begin_nothing(own, keywords):
    llm, script = scripted(response_template=own)
    script.reply = '"arguments": {}}</tool_call>'
    for text in (HERMES_CALLS, "bot:<think>", 'bot:<tool_call>{"name": "edit", ', 'bot:<|other|>{"name": "edit", '):
        got = reply_to(llm, [{"role": "user", "content": text}], **keywords)
        assert (got.reasoning, got.content, got.tool_calls) == (None, script.reply, [])


def test_the_checkpoints_own_template_is_used_unless_a_parser_is_named():
    llm, script = scripted(response_template=OWN)
    script.reply = '<|channel>Hm<channel|>So<|other|>{"name": "get-time", "arguments": {}}'
    got = reply_to(llm, tool_choice="required")
    assert (got.reasoning, got.content, pairs(got.tool_calls)) == ("Hm", "So", [("get-time", {})])
    assert f"<[{script.encode('<|other|>')[0]}]>" in script.sequence.grammar.frame

    llm, script = scripted(response_template=OWN, options={"tool_call_parser": "hermes"})
    script.reply = "<|channel>Hm<channel|>" + HERMES_CALLS
    got = reply_to(llm)
    assert (got.reasoning, pairs(got.tool_calls)) == ("Hm", CALLS)


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        ({"open": "CALL", "close_pattern": "END|$"}, 'CALL{"name": "get-time", "arguments": {}}'),
        ({"open": ["<tool_call>", "<call>"], "close": "</tool_call>"}, '<call>{"name": "get-time"}</tool_call>'),
        ({"open": "CALL", "close": "END", "content_args": {"unquoted_keys": True}}, 'CALL{name: "get-time"}END'),
    ],
)
def test_a_checkpoints_own_field_reads_all_that_it_says(field, reply):
    calls = field | {"content": "json", "transform": {"function": "{content}"}}
    llm, script = scripted(response_template={"start_anchor": "bot:", "fields": {"tool_calls": calls, "content": {}}})
    script.reply = "So" + reply
    got = reply_to(llm)
    assert (got.content, pairs(got.tool_calls)) == ("So", [("get-time", {})])


def test_reasoning_that_the_prompt_opened_is_split_off():
    llm, script = scripted(TEMPLATE.replace("bot:", "bot:<think>\n"))
    script.reply = "Hm\n</think>\n\nSo"
    got = reply_to(llm)
    assert (got.reasoning, got.content) == ("Hm", "So")


@pytest.mark.parametrize("stride", [1, 4, 99])
@pytest.mark.parametrize(("stop", "expected"), [("d é", ("ab", "c")), ("b</", ("a", None)), ("é!", ("ab", "cd "))])
def test_a_stop_string_cuts_the_parts_too(stride, stop, expected):
    llm, script = scripted(stride=stride)
    script.reply = "<think>ab</think>cd é!" + HERMES_CALLS
    got = reply_to(llm, params=SamplingParams(max_tokens=900, stop=[stop]))
    assert (got.reasoning, got.content, got.tool_calls) == (*expected, [])


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_reasoning_is_split_off_unasked_in_every_family(model_type):
    llm, script = scripted(model_type=model_type)
    script.reply = "<think>a</think>b"
    got = reply_to(llm, tools=None)
    assert (got.text, got.reasoning, got.content) == (script.reply, "a", "b")


def test_a_model_that_does_not_reason_is_parsed_only_for_calls():
    llm, script = scripted("{{ messages[0].content }}", model_type="llama")
    script.reply = "<think>a</think>b"
    turn = llm.llm_engine.inputs.chats.turn(USER, {}, Wishes())
    assert turn.parser([], SamplingParams()) is None
    assert reply_to(llm, tools=None).content == script.reply


def test_an_effort_of_none_turns_thinking_off():
    llm, script = scripted()
    reply_to(llm, reasoning_effort="none")
    assert script.prompt.endswith("<think></think>")
    reply_to(llm, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert script.prompt.endswith("bot:")


def test_what_a_template_has_no_place_for_is_written_into_the_messages(caplog):
    llm, script = scripted("{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    script.reply = HERMES_CALLS
    calls = reply_to(llm, tool_choice="auto").tool_calls
    messages = [*USER, {"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "Done"}]
    with caplog.at_level(logging.WARNING):
        reply_to(llm, messages, tool_choice="auto")
    assert not caplog.records
    assert all(part in script.prompt for part in ('"name": "get-time", "desc', f"assistant: {HERMES_CALLS}", "Done"))
    with_choice = script.prompt
    reply_to(llm, messages)
    assert script.prompt == with_choice


def test_mistral_gets_ids_of_nine_characters():
    ids = "{# [TOOL_CALLS] #}{{ tools }}{% for m in messages %}{{ m.tool_call_id }}"
    ids += "{% for c in m.tool_calls %} {{ c.id }} {{ c.function.name }}{% endfor %}{% endfor %}"
    llm, script = scripted(ids)
    script.reply = FORMATS["older mistral"][1]
    call = {"id": "toolu_0123456789", "type": "function", "function": {"name": "edit", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": ""},
    ]
    assert len(reply_to(llm, messages, tool_choice="auto").tool_calls[0].id) == 9
    asked, answered = script.prompt.split()[-2:]
    assert (len(asked), answered) == (9, "edit" + asked)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tool_choice": "always"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "function": {"name": "edits"}}}, "did you mean 'edit'"),
        ({"tool_choice": "required", "tools": None}, "needs tools"),
        ({"tool_choice": "auto", "tools": [{"type": "web_search"}]}, r"tools\[0\]: the type 'web_search'"),
        ({"tool_choice": "auto", "tools": [{"name": 'a"b'}]}, "name is 1 to 256"),
        ({"tool_choice": "auto", "tools": TOOLS * 2}, "two that are named 'edit'"),
        ({"tool_choice": "auto", "tools": [{"name": "a", "parameters": {"type": "string"}}]}, "schema of an object"),
        ({"reasoning_effort": "some"}, "reasoning_effort must be"),
    ],
)
def test_bad_wishes_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        reply_to(scripted()[0], **keywords)


def test_gemmas_keys_may_have_dashes_and_its_null_may_be_pythons():
    llm, script = scripted("gemma4")
    script.reply = '<|tool_call>call:edit{-n:true,a-b:[None],code:<|"|>{-n:None<|"|>}<tool_call|>'
    assert pairs(reply_to(llm).tool_calls) == [("edit", {"-n": True, "a-b": [None], "code": "{-n:None"})]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("hermes", "system: a\n\nb\nuser: c\nuser: d\nassistant: eedit{}\ntool: f\nuser: g\nbot:"),
        ("mistral", "system: a\n\nb\nuser: c\n\nd\nassistant: eedit{}\ntool: f\n\ng\nbot:"),
        ("gemma4", "system: a\n\nb\nuser: c\nuser: d\nassistant: eedit{}\ntool: f\nuser: g\nbot:"),
    ],
)
def test_an_agents_messages_are_joined_as_the_template_needs(form, expected):
    llm, script = scripted(form)
    roles = ["system", "developer", "user", "user", "assistant", "tool", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcdefg", strict=True)]
    messages[4]["tool_calls"] = [{"id": "1", "function": {"name": "edit", "arguments": "{}"}}]
    reply_to(llm, messages, tool_choice="auto")
    assert script.prompt.endswith(expected)
