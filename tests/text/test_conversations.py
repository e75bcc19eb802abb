"""What reaches the model of a conversation, under templates written in the ways that published ones are."""

import json

import pytest
import transformers

from sdjax.text import conversations
from tests.support.helpers import SMOL
from tests.support.tokenizer_kinds import tokenizer_of

pytestmark = pytest.mark.quick

USER = {"role": "user", "content": "Weather?"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "", "parameters": {}}}]
# It writes only the roles that it knows, and nothing of tools.
PICKY = "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}: {{ m.content }};{% endfor %}"
THOROUGH = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] | trim | tojson }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}(ARGUMENTS){% endfor %}{% endfor %}"
)
ENCODES = THOROUGH.replace("ARGUMENTS", "{{ call.function.arguments | tojson }}")


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    conversations._warn_once.cache_clear()


def render(messages, template, **options):
    return conversations.render(tokenizer_of("bytes"), messages, chat_template=template, **options)


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}


def test_a_developer_message_is_a_system_message_unless_the_template_knows_the_role(caplog):
    messages = [{"role": "developer", "content": "Be brief."}, USER]
    assert render(messages, PICKY) == "system: Be brief.;user: Weather?;"
    assert render(messages, PICKY.replace("'system'", "'developer'")) == "developer: Be brief.;user: Weather?;"
    assert messages[0]["role"] == "developer"
    assert not caplog.messages


@pytest.mark.parametrize("written", ["{{ X | tojson }}", "{{ X }}", "{{ '' + X }}"])
def test_a_past_calls_arguments_are_encoded_once(written):
    template = THOROUGH.replace("ARGUMENTS", written.replace("X", "call.function.arguments"))
    assert 'weather({"city": "Paris", "hourly": true})' in render(
        [USER, call(json.dumps({"city": "Paris", "hourly": True}))], template
    )


@pytest.mark.parametrize(("arguments", "written"), [("", "{}"), ({"a": 1}, '{"a": 1}'), ("{oops", '"{oops"')])
def test_other_forms_of_arguments(arguments, written):
    assert f"weather({written})" in render([USER, call(arguments)], ENCODES)


def test_each_part_that_a_template_leaves_out_is_warned_of_once_without_its_text(caplog):
    messages = [USER, call("{}"), {"role": "tool", "content": "Weather?"}]
    for _ in range(2):
        render(messages, PICKY, tools=TOOLS)
    parts = ["past tool_calls", "a message with the role 'tool'", "tools"]
    assert [message.split(" leaves ")[1].split(" out ")[0] for message in caplog.messages] == parts
    assert "Weather" not in caplog.text


def test_a_template_that_trims_and_encodes_leaves_nothing_out(caplog):
    thought = {"role": "assistant", "content": '<think>Hm.</think> "Rain"\n'}
    assert "Hm." not in render([USER, call("{}"), {"role": "tool", "content": "é\n"}, thought], ENCODES, tools=TOOLS)
    assert not caplog.messages


@pytest.mark.download
@pytest.mark.parametrize(("name", "left_out"), [(SMOL, 2), ("HuggingFaceTB/SmolLM3-3B", 1)])
def test_published_templates(name, left_out, caplog):
    """Both drop past calls, and the first one also the tools."""
    messages = [{"role": "developer", "content": "Be brief."}, USER, call("{}"), {"role": "tool", "content": "Rain"}]
    text = conversations.render(transformers.AutoTokenizer.from_pretrained(name), messages, tools=TOOLS)
    assert all(part in text for part in ("Be brief.", "Weather?", "Rain"))
    assert "developer" not in text
    assert len([message for message in caplog.messages if " leaves " in message]) == left_out
