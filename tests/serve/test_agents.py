"""The official clients go through a whole tool loop, on a model that follows a script."""

import functools
import json

import anthropic
import openai
import pytest

from sdjax.serve import Server
from tests.support.chats import CALLS, FORMATS, TOOLS, USER, pairs, scripted, thought
from tests.support.helpers import core_of
from tests.support.serving import ask, client

pytestmark = pytest.mark.quick

FUNCTIONS = [one["function"] for one in TOOLS]
RESPONSES_TOOLS = [{"type": "function", **one} for one in FUNCTIONS] + [{"type": "web_search"}]
ANTHROPIC_TOOLS = [{"name": one["name"], "input_schema": one["parameters"]} for one in FUNCTIONS]
CALLING = thought("hermes") + "On it.\n" + FORMATS["hermes"][1]
ARGUMENTS = json.dumps(CALLS[0][1], ensure_ascii=False)
LOOP = f"assistant: (Let me see.) On it.edit{ARGUMENTS}get-time{{}}\ntool: saved\ntool: noon\nbot:"


@pytest.fixture(scope="module")
def running():
    llm, script = scripted()
    with Server(llm, port=0, served_model_name="m", api_key="key") as server:
        yield server, script, llm


@pytest.fixture
def agent(running):
    server, script, _ = running
    script.reply = lambda prompt: "It is noon." if "noon" in prompt else CALLING
    return server, script


def claude(server, key="key"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=60)


def post(server, path, body):
    return ask(server, path, body, **{"x-api-key": "key"})


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_chat_completions(agent, streams):
    server, script = agent
    completions = client(server, "key").chat.completions

    def reply(messages):
        if not streams:
            return completions.create(model="m", messages=messages, tools=TOOLS)
        with completions.stream(
            model="m", messages=messages, tools=TOOLS, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    first = reply(USER)
    message = first.choices[0].message
    assert (message.reasoning, message.content, pairs(message.tool_calls)) == ("Let me see.", "On it.", CALLS)
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens_details.reasoning_tokens == len("\nLet me see.\n")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["saved", "noon"], strict=True)
    ]
    (last,) = reply([*USER, message.model_dump(), *results]).choices
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("It is noon.", None, "stop")
    assert script.prompt.endswith(LOOP)


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_responses(agent, streams):
    server, script = agent
    responses = client(server, "key").responses
    common = {"model": "m", "tools": RESPONSES_TOOLS, "instructions": "Be brief.", "store": False}
    common |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "reasoning": {"summary": "auto"}}

    def reply(items):
        if not streams:
            return responses.create(input=items, **common)
        with responses.stream(input=items, **common) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            final = stream.get_final_response()
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta") == final.output_text
        )
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in final.output]
        return final

    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}, *USER]
    first = reply(items)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == ("Let me see.", "On it.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["saved", "noon"], strict=True)
    ]
    assert reply([*items, *first.output, *results]).output_text == "It is noon."
    assert script.prompt.endswith("system: Be brief.\n\nBe kind.\nuser: Go\n" + LOOP)


def test_every_event_of_a_response_has_the_clients_schema(agent):
    server, _ = agent
    strict = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", _strict_response_validation=True)
    events = list(strict.responses.create(model="m", input="Go", tools=RESPONSES_TOOLS, stream=True))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_messages(agent, streams):
    server, script = agent
    messages = claude(server).messages
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    common = {"model": "m", "tools": ANTHROPIC_TOOLS, "system": system}

    def reply(turns):
        if not streams:
            return messages.create(messages=turns, max_tokens=900, **common)
        with messages.stream(messages=turns, max_tokens=900, **common) as stream:
            return stream.get_final_message()

    first = reply(USER)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Let me see.", "On it.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    assert first.usage.input_tokens == len(script.sequence.prompt)
    assert first.usage.output_tokens == len(script.encode(CALLING)) + 1
    assert messages.count_tokens(messages=USER, **common).input_tokens == first.usage.input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(calls, ["saved", "noon"], strict=True)
    ]
    last = reply([*USER, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert ([block.text for block in last.content], last.stop_reason) == (["It is noon."], "end_turn")
    assert script.prompt.endswith("system: Be brief.\nuser: Go\n" + LOOP)


def test_a_cut_call_is_never_one_on_any_route(agent):
    server, script = agent
    limit = len(script.encode(CALLING[: CALLING.index("line")]))
    (choice,) = (
        client(server, "key").chat.completions.create(model="m", messages=USER, tools=TOOLS, max_tokens=limit).choices
    )
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    response = client(server, "key").responses.create(
        model="m", input="Go", tools=RESPONSES_TOOLS, max_output_tokens=limit
    )
    assert (response.status, [item.type for item in response.output]) == ("incomplete", ["reasoning", "message"])
    message = claude(server).messages.create(model="m", messages=USER, tools=ANTHROPIC_TOOLS, max_tokens=limit)
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["thinking", "text"])
    assert choice.message.content == response.output_text == message.content[1].text


def test_the_fields_of_messages_reach_the_engine(agent):
    server, script = agent
    create = claude(server).messages.create
    common = {"model": "m", "max_tokens": 900, "tools": ANTHROPIC_TOOLS}
    stopped = create(messages=USER, stop_sequences=[" it"], thinking={"type": "enabled", "budget_tokens": 70}, **common)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == ("stop_sequence", " it", "On")
    assert script.sequence.thinking_budget.tokens == 70
    create(messages=USER, tool_choice={"type": "tool", "name": "get-time"}, thinking={"type": "disabled"}, **common)
    assert "get-time" in script.sequence.grammar.frame and "edit" not in script.sequence.grammar.frame
    assert script.prompt.endswith("</think>")
    create(messages=[*USER, {"role": "assistant", "content": "It is"}], **common)
    assert script.prompt.endswith("assistant: It is")


def test_an_image_in_a_tools_result_is_left_out_and_a_long_prompt_is_called_so(agent):
    server, script = agent
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": {}}]}
    claude(server).messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [result]}])
    assert script.prompt.endswith("tool: [image left out]\nbot:")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude(server).messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": "a" * 5000}])


@pytest.mark.parametrize(
    ("text", "is_too_long"), [("a" * 5000, True), ("a" * 10**6, True), ("\ud800", False)], ids=["long", "huge", "bad"]
)
def test_only_a_long_prompt_tells_an_agent_to_shorten_it(agent, text, is_too_long):
    status, reply = post(agent[0], "/v1/messages", {"messages": [{"role": "user", "content": text}]})
    assert (status, reply["error"]["message"].startswith("prompt is too long: ")) == (400, is_too_long)


@pytest.mark.parametrize(("reply", "texts"), [("", []), ("é", ["é"])])
def test_a_model_with_no_markers_sends_no_empty_text(reply, texts):
    llm, script = scripted("{{ messages[0].content }}", has_markers=False, stride=1)
    script.reply = reply
    with Server(llm, port=0, served_model_name="m") as server:
        create = functools.partial(claude(server).messages.create, model="m", messages=USER, max_tokens=9)
        assert [part.text for part in create().content] == texts
        assert [one.delta.text for one in create(stream=True) if one.type == "content_block_delta"] == texts


def test_a_chat_with_no_tools_has_its_reasoning_split_off_and_its_calls_as_text(running, agent):
    server, _ = agent
    chat = "/v1/chat/completions"
    assert post(server, chat, {"messages": USER})[1]["choices"][0]["message"] == {
        "role": "assistant",
        "reasoning": "Let me see.",
        "content": CALLING[CALLING.index("On it.") :],
    }
    (choice,) = post(server, chat, {"messages": USER, "include_reasoning": False})[1]["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"][:6]) == (None, "On it.")
    with Server(running[2], port=0, reasoning_parser="qwen3") as flagged:
        assert ask(flagged, chat, {"messages": USER})[1]["choices"][0]["message"]["reasoning"] == "Let me see."


def test_empty_items_change_nothing(agent):
    server, script = agent
    begun = [*USER, {"role": "assistant", "content": "It is"}, {"role": "system", "content": ""}]
    claude(server).messages.create(model="m", max_tokens=9, messages=begun)
    assert script.prompt.endswith("assistant: It is")

    thoughts = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]} for text in ("One.", "")]
    client(server, "key").responses.create(model="m", input=[*USER, *thoughts, *USER])
    assert "assistant: (One.)" in script.prompt

    llm, script = scripted()
    template = "{% for m in messages %}{{ 'tool_calls' in m }} {% endfor %}"
    llm.chat([*USER, {"role": "assistant", "content": "Hi", "tool_calls": []}], chat_template=template, use_tqdm=False)
    assert script.prompt == "False False "


def test_errors_name_the_clients_own_fields(agent):
    server, _ = agent
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0\.type: Field required"):
        claude(server).messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": [{"text": "a"}]}])
    with pytest.raises(anthropic.BadRequestError, match="stop_sequences"):
        claude(server).messages.create(model="m", max_tokens=9, messages=USER, stop_sequences=5)
    with pytest.raises(openai.BadRequestError, match="max_output_tokens"):
        client(server, "key").responses.create(model="m", input="Go", max_output_tokens=0)


def test_a_completions_thinking_budget_follows_the_servers_parser_and_is_never_dropped_silently(caplog):
    llm, script = scripted("llama3_json")
    with Server(llm, port=0, served_model_name="m", reasoning_parser="qwen3") as server:
        create = functools.partial(client(server).completions.create, model="m", prompt="a<think>")
        create(extra_body={"thinking_token_budget": 3})
        assert script.sequence.thinking_budget.tokens == 3
        create(extra_body={"thinking_token_budget": 3, "structured_outputs": {"regex": "a+"}})
        assert "no effect beside structured_outputs" in caplog.text


def test_each_route_has_its_own_errors(agent):
    server, _ = agent
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude(server, "wrong").messages.create(model="m", messages=USER, max_tokens=9)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError):
        claude(server).messages.count_tokens(model="other", messages=USER)
    with pytest.raises(anthropic.BadRequestError, match="'image' is not supported"):
        claude(server).messages.create(
            model="m", messages=[{"role": "user", "content": [{"type": "image"}]}], max_tokens=9
        )
    with pytest.raises(openai.NotFoundError, match="the response 'resp_1' is not stored"):
        client(server, "key").responses.create(model="m", input="Go", previous_response_id="resp_1")


def test_an_abort_in_mid_stream_is_an_error_for_both_clients(running, agent):
    server, _, llm = running
    starts = {
        openai.APIError: lambda: client(server, "key").responses.create(model="m", input="Go", stream=True),
        anthropic.APIError: lambda: claude(server).messages.create(
            model="m", messages=USER, max_tokens=900, stream=True
        ),
    }
    try:
        for error, start in starts.items():
            core_of(llm).hold().release()
            stream = start()
            next(stream)
            llm.sleep()
            llm.wake_up()
            with pytest.raises(error, match="aborted"):
                list(stream)
    finally:
        core_of(llm).allowed_steps = None


def _places(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _places(item, (*path, key))


def _replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy


_SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"enum": ["b"]}]}}, "required": []}
_CALL = {"name": "f", "arguments": "{}"}
BODIES = {
    "/v1/chat/completions": {
        "messages": [{"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": _CALL}]}],
        "tools": [{"type": "function", "function": {"name": "f", "description": "a", "parameters": _SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "prediction": {"type": "content", "content": [{"text": "a"}]},
        **{"reasoning_effort": "low", "thinking_token_budget": 3, "max_tokens": 3},
    },
    "/v1/responses": {
        "input": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"type": "function_call", **_CALL}],
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        **{"text": {"format": {"type": "json_schema", "schema": {}}}, "max_output_tokens": 3},
    },
    "/v1/messages": {
        "messages": [{"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]}],
        "tools": [{"name": "f", "input_schema": {}}],
        **{"tool_choice": {"type": "tool", "name": "f"}, "thinking": {"type": "enabled", "budget_tokens": 1}},
        **{"system": [{"type": "text", "text": "a"}], "max_tokens": 3},
    },
}


@pytest.mark.parametrize("path", BODIES)
def test_no_value_in_any_place_is_a_server_error(path):
    with Server(scripted("gemma4")[0], port=0) as server:
        assert ask(server, path, BODIES[path])[0] == 200
        for place in _places(BODIES[path]):
            for value in (None, -1, "\ud800", "x", [], [[]], {"a": {}}):
                body = json.dumps(_replaced(BODIES[path], place, value))
                assert ask(server, path, body)[0] in (200, 400), (place, value)
