"""Whatever an agent's history holds fits a template, whatever that refuses."""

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
