"""A long call's arguments reach the official clients while they are written, and half of them never look whole."""

import json
import sys

import anthropic
import pytest

from sdjax.serve import Server
from tests.support.chats import USER, pairs, scripted, tool
from tests.support.helpers import core_of
from tests.support.serving import client

pytestmark = pytest.mark.quick

TEXT = 'print("é😀\\n")\n' * 40
WRITE = tool("write", {"input": {"type": "string"}})
FUNCTION = WRITE["function"]
CALLS = [("write", {"input": TEXT}), ("write", {"input": "short"})]
REPLY = "".join(f"<tool_call>{json.dumps({'name': name, 'arguments': given})}</tool_call>" for name, given in CALLS)
MALFORMED = '<tool_call>{"name": "write", "arguments": {"input": "%s", "keep": "\\d"}}</tool_call>' % ("a" * 900)
LARGE = '<tool_call>{"name": "write", "arguments": {"n": 1e999}}</tool_call>'
CUT = 600  # The first call has more tokens.


@pytest.fixture(scope="module")
def server():
    llm, script = scripted(stride=7)
    script.reply = lambda prompt: MALFORMED if "Slip" in prompt else LARGE if "Large" in prompt else REPLY
    core_of(llm).seconds = 0.002  # A stream joins the steps that it has fallen behind.
    with Server(llm, port=0, served_model_name="m") as running:
        yield running


@pytest.mark.parametrize("is_cut", [False, True])
def test_chat_completions(server, is_cut):
    limit = CUT if is_cut else None
    chunks = list(
        client(server).chat.completions.create(model="m", messages=USER, tools=[WRITE], max_tokens=limit, stream=True)
    )
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    first, *others = (delta for delta in deltas if delta.index == 0)
    assert first.id and first.function.name == "write"
    assert others and not any(delta.id or delta.function.name for delta in others)
    assert not any(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == ("length" if is_cut else "tool_calls")
    if is_cut:
        with pytest.raises(json.JSONDecodeError):
            json.loads("".join(delta.function.arguments for delta in deltas))
    else:
        with client(server).chat.completions.stream(model="m", messages=USER, tools=[WRITE]) as stream:
            assert pairs(stream.get_final_completion().choices[0].message.tool_calls) == CALLS


@pytest.mark.parametrize("is_cut", [False, True])
def test_messages(server, is_cut):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    tools = [{"name": "write", "input_schema": FUNCTION["parameters"]}]
    with messages.stream(model="m", messages=USER, tools=tools, max_tokens=CUT if is_cut else 3000) as stream:
        assert sum(event.type == "input_json" for event in stream) > 2
        message = stream.get_final_message()
    assert message.stop_reason == ("max_tokens" if is_cut else "tool_use")
    assert [(block.name, block.input) for block in message.content] == ([("write", {})] if is_cut else CALLS)


def test_a_number_too_large_for_a_float_stays_json(server):
    asked = {"messages": [{"role": "user", "content": "Large"}], "tools": [{"name": "write", "input_schema": {}}]}
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    assert messages.create(model="m", max_tokens=99, **asked).content[0].input == {"n": sys.float_info.max}


def test_a_client_that_takes_any_start_of_json_does_not_take_a_malformed_call(server):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    asked = {"messages": [{"role": "user", "content": "Slip"}], "tools": [{"name": "write", "input_schema": {}}]}
    with messages.stream(model="m", max_tokens=3000, **asked) as stream, pytest.raises(ValueError, match="line"):
        stream.get_final_message()


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("kind", ["function", "custom"])
def test_responses(server, kind, is_cut):
    tools = [{"type": kind, **FUNCTION}]
    limit = CUT if is_cut else None
    events = list(
        client(server).responses.create(model="m", input="Go", tools=tools, max_output_tokens=limit, stream=True)
    )
    deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == 0]
    item = events[-1].response.output[0]
    whole = TEXT if kind == "custom" else json.dumps({"input": TEXT})
    assert len(deltas) > 1 and whole.startswith("".join(deltas))
    assert item.status == events[-1].response.status == ("incomplete" if is_cut else "completed")
    if kind == "custom":
        assert item.input == ("" if is_cut else TEXT)
    else:
        assert item.arguments == "".join(deltas)
    assert ("".join(deltas) == whole) != is_cut
