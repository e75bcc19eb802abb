"""Whatever an agent's history holds fits a template, whatever that refuses."""

import random
import re

import pytest

from tests.support.chats import TEMPLATE, TOOLS, USER, scripted

pytestmark = pytest.mark.quick


def refusing(condition):
    return "{% for m in messages if " + condition + " %}{{ raise_exception('no') }}{% endfor %}" + TEMPLATE


def calling(*names, text=""):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": name.upper()}


def prompt_of(template, messages, **keywords):
    llm, script = scripted(template)
    llm.chat(messages, use_tqdm=False, **keywords)
    return script.prompt


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    ("template", "written"),
    [
        (TEMPLATE, "system"),
        (refusing("m.role == 'system' and m != messages[0]"), "user"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), "user"),
    ],
    ids=["takes", "refuses", "drops"],
)
def test_a_late_system_message_is_a_users_only_where_it_has_to_be(template, written, role):
    assert prompt_of(template, [*USER, {"role": role, "content": "Mind."}]) == f"<s>user: Go\n{written}: Mind.\nbot:"


def test_a_reminder_after_a_result_begins_no_turn():
    history = [*USER, calling("a"), result("a"), {"role": "system", "content": "Mind."}]
    assert prompt_of(TEMPLATE, history).endswith("assistant: a{}\ntool: A\n\nMind.\nbot:")


def test_parallel_calls_take_turns_where_a_template_has_room_for_one():
    history = [
        *USER,
        calling("a", "b", "c", text="So "),
        result("b"),
        result("c"),
        result("a"),
        calling("d", "e"),
        *USER,
    ]
    in_turns = "assistant: So a{}\ntool: A\nassistant: b{}\ntool: B\nassistant: c{}\ntool: C\n"
    unanswered = "assistant: d{}\nassistant: e{}\nuser: Go\nbot:"
    assert prompt_of(refusing("m.tool_calls | length > 1"), history, tools=TOOLS).endswith(in_turns + unanswered)
    assert "assistant: So a{}b{}c{}\ntool: B\n" in prompt_of(TEMPLATE, history, tools=TOOLS)


def test_a_result_follows_its_own_call_when_another_has_none():
    prompt = prompt_of(refusing("m.tool_calls | length > 1"), [*USER, calling("a", "b"), result("b")])
    assert prompt.endswith("assistant: a{}\nassistant: b{}\ntool: B\nbot:")


def test_half_a_surrogate_pair_in_an_agents_history_is_written_as_its_escape():
    assert "tool: \\ud83d\n" in prompt_of(TEMPLATE, [*USER, calling("a"), result("a") | {"content": "\ud83d"}])


def test_past_calls_reach_the_model_when_no_tools_are_offered():
    only_text = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    assert '{"name": "a", "arguments": {}}' in prompt_of(only_text, [*USER, calling("a"), result("a"), *USER])


@pytest.mark.parametrize(
    ("asked", "used"),
    [("none", "none"), ("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(asked, used):
    template = (
        "{% if enable_thinking and reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}"
        "{% endif %}{{ messages[0].content }} {{ reasoning_effort }}"
    )
    assert prompt_of(template, USER, reasoning_effort=asked) == f"Go {used}"


# As Gemma's does, it keeps only the running task's reasoning, and would end the model's turn at text beside a call.
LIKE_GEMMA = (
    "{% set asked = namespace(at=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.reasoning and loop.index > asked.at %}({{ m.reasoning }}){% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{}<tool_call|>{% endfor %}"
    "{% if m.content %}[{{ m.content }}]{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([], "[Go](B is cheaper.)CALL[A]"),
        ([{"role": "assistant", "content": "Done."}, *USER], "[Go]CALL[A][B is cheaper.\n\nDone.][Go]"),
        (USER, "[Go]CALL[A][B is cheaper.][Go]"),
    ],
    ids=["running", "answered", "interrupted"],
)
def test_text_beside_a_call_stays_in_the_prompt(later, expected):
    prompt = prompt_of(LIKE_GEMMA, [*USER, calling("a", text="B is cheaper."), result("a"), *later])
    assert prompt == expected.replace("CALL", "<|tool_call>call:a{}<tool_call|>")


def test_a_model_that_is_told_a_form_sees_its_past_calls_in_that():
    own_form = "{% for m in messages %}{{ m.content }}"
    own_form += "{% for c in m.tool_calls %}@{{ c.function.name }}{% endfor %}{% endfor %}"
    prompt = prompt_of(own_form, [*USER, calling("a"), result("a")], tools=TOOLS)
    assert prompt.endswith(
        'Go<tool_call>\n{"name": "a", "arguments": {}}\n</tool_call><tool_response>\nA\n</tool_response>'
    )


@pytest.mark.parametrize("arguments", ['{"path": "half', '["half"]'])
def test_a_past_call_with_broken_arguments_keeps_them_and_its_form(arguments):
    by_items = TEMPLATE.replace("| tojson }}{% endfor", "| items | list }}{% endfor")
    broken = calling("a")
    broken["tool_calls"][0]["function"]["arguments"] = arguments
    assert f"assistant: a[('arguments', '{arguments}')]" in prompt_of(by_items, [*USER, broken, result("a")])


def test_a_history_that_a_summary_has_left_without_a_question_gets_one():
    needs_user = refusing("m == messages[0] and m.role != 'user'")
    assert prompt_of(needs_user, [calling("a"), result("a")]) == "<s>user: Go on.\nassistant: a{}\ntool: A\nbot:"


def test_a_result_whose_call_is_gone_is_a_users_message_and_the_others_stay():
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' or loop.previtem.tool_calls }}")
    prompt = prompt_of(template, [*USER, result("z"), calling("a"), result("a")])
    assert prompt.endswith("user: <tool_response>\nZ\n</tool_response>\nassistant: a{}\ntool: A\nbot:")


STRICT = {
    "in turns": "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index is odd) or not m.content }}{% endfor %}" + TEMPLATE,
    "no tools": "{{ raise_exception('no') if tools }}" + TEMPLATE,
    "answered calls": "{% for m in messages %}"
    "{{ raise_exception('no') if m.tool_calls and (loop.last or loop.nextitem.role != 'tool') }}{% endfor %}"
    + TEMPLATE,
}


@pytest.mark.parametrize("template", STRICT.values(), ids=STRICT)
def test_no_generated_history_is_refused_or_loses_a_word(template):
    llm, script = scripted(template, stride=999)
    rng = random.Random(0)
    for _ in range(40):
        words = [f"word{place}." for place in range(rng.randrange(1, 8))]
        kinds = [
            lambda word: calling("a", text=word),
            lambda word: calling(word, "b"),
            lambda word: result("a") | {"content": word},
            *(lambda word, role=role: {"role": role, "content": word} for role in ("user", "assistant", "system")),
        ]
        history = [rng.choice(kinds)(word) for word in words]
        llm.chat(history, tools=TOOLS, use_tqdm=False)
        assert re.findall(r"word\d\.", script.prompt) == words, history
        assert "get-time" in script.prompt


def test_a_refusal_that_no_fitting_mends_is_reported():
    with pytest.raises(ValueError, match="refused the conversation: no"):
        prompt_of(refusing("'Go' in m.content"), [*USER, calling("a"), result("a")], tools=TOOLS)
