"""What /v1/responses has beyond a plain reply: logprobs, the background, and a search for tools."""

import json
import threading

import openai
import pytest

from sdjax.serve import Server, encoding, http
from tests.support.chats import TEMPLATE, scripted
from tests.support.helpers import core_of
from tests.support.serving import ask, client, eventually

pytestmark = pytest.mark.quick

CALL = '<tool_call>\n{"name": "%s", "arguments": {"query": "notes"}}\n</tool_call>'
FIND = {"type": "function", "name": "find", "parameters": {"type": "object"}}
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}


@pytest.fixture(scope="module")
def running():
    llm, script = scripted()
    with Server(llm, port=0, served_model_name="m", api_key=["none", "other"], max_stored_bytes=5000) as server:
        yield server, script, core_of(llm)


@pytest.fixture
def served(running):
    _, script, core = running
    script.reply = "Done."
    yield running
    core.allowed_steps = None
    core.fails = lambda sequence: False


def events_of(server, **fields):
    body = {"input": "Go", "stream": True} | fields
    lines = ask(server, "/v1/responses", body, Authorization="Bearer none")[1].splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def spelled(logprobs):
    return bytes(byte for one in logprobs for byte in one["bytes"]).decode()


@pytest.mark.parametrize(
    ("reply", "text"),
    [("It is é.\n", "It is é.\n"), ("<think>\nt\n</think>\n\nthe é" + CALL % "find", "the é"), ("a\n\nb", "a\n\nb")],
)
def test_logprobs_are_those_of_the_text_and_of_nothing_else(served, reply, text):
    server, script, _ = served
    script.reply = reply
    whole = client(server).responses.create(input="Go", tools=[FIND], store=False, **LOGPROBS).model_dump()
    (part,) = next(item["content"] for item in whole["output"] if item["type"] == "message")
    assert spelled(part["logprobs"]) == part["text"] == text
    assert all(len(one["top_logprobs"]) == 1 for one in part["logprobs"])
    events = events_of(server, tools=[FIND], store=False, **LOGPROBS)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [spelled(delta["logprobs"]) for delta in deltas] == [delta["delta"] for delta in deltas]
    (done,) = (event for event in events if event["type"] == "response.output_text.done")
    assert [one for delta in deltas for one in delta["logprobs"]] == done["logprobs"] == part["logprobs"]


@pytest.mark.parametrize("is_parsed", [False, True])
def test_logprobs_leave_out_a_token_only_if_the_text_does(is_parsed):
    llm, script = scripted() if is_parsed else scripted(TEMPLATE.replace("<think></think>", ""), has_markers=False)
    script.reply = "ab<s>cd"
    with Server(llm, port=0) as server:
        for text, fields in [
            ("abcd", {}),
            ("ab<s>cd", {"skip_special_tokens": False}),
            ("abc", {"stop_token_ids": script.encode("c"), "include_stop_str_in_output": True}),
        ]:
            (part,) = ask(server, "/v1/responses", {"input": "Go"} | LOGPROBS | fields)[1]["output"][0]["content"]
            assert spelled(part["logprobs"]) == part["text"] == text


def test_the_last_events_of_a_stream_with_many_logprobs_are_written_off_the_event_loop(served, monkeypatch):
    server, script, _ = served
    script.reply = "a" * 200
    threads = {}

    def framed(chunk, encoder):
        threads[chunk["type"]] = threading.current_thread().name
        return encoding.framed(chunk, encoder)

    monkeypatch.setattr(http, "framed", framed)
    events_of(server, top_logprobs=20, store=False)
    assert threads["response.created"] != threads["response.output_item.done"] == threads["response.completed"]


def ended(responses, response_id):
    eventually(lambda: responses.retrieve(response_id).status != "queued")
    return responses.retrieve(response_id)


def test_a_response_in_the_background_is_read_by_its_id_and_can_then_be_continued(served):
    server, script, core = served
    responses, steps = client(server).responses, core.hold()
    queued = responses.create(input="Go", background=True)
    assert (queued.status, responses.retrieve(queued.id).status) == ("queued", "queued")
    with pytest.raises(openai.BadRequestError, match="not finished"):
        responses.create(input="More", previous_response_id=queued.id)
    steps.release(100)
    assert ended(responses, queued.id).output_text == "Done."
    assert responses.cancel(queued.id).status == "completed"
    responses.create(input="More", previous_response_id=queued.id)
    assert "assistant: Done." in script.prompt


def test_only_its_own_key_cancels_or_deletes_a_response_and_that_ends_its_request(served):
    server, _, core = served
    responses = client(server).responses
    core.hold()
    first, second = (responses.create(input="Go", background=True).id for _ in range(2))
    for end in (client(server, "other").responses.cancel, client(server, "other").responses.delete):
        with pytest.raises(openai.NotFoundError):
            end(first)
    assert len(core.sequences) == 2
    assert responses.cancel(first).status == responses.retrieve(first).status == "cancelled"
    responses.delete(second)
    assert not core.sequences
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(second)


def test_a_failure_in_the_background_is_stored_with_its_cause(served):
    server, _, core = served
    core.fails = lambda sequence: True
    responses = client(server).responses
    failed = ended(responses, responses.create(input="Go", background=True).id)
    assert failed.status == "failed" and "overflowed" in failed.error.message


def test_a_response_that_fits_the_store_is_not_pushed_out_by_its_own_items(served):
    server, script, _ = served
    script.reply = "é" * 400
    responses = client(server).responses
    assert responses.retrieve(responses.create(input="Go").id).output_text == script.reply


def test_a_response_that_outgrows_the_store_does_not_stay_queued(served):
    server, script, _ = served
    script.reply = "é" * 900
    url = f"/v1/responses/{client(server).responses.create(input='Go', background=True).id}"
    eventually(lambda: ask(server, url, method="GET", Authorization="Bearer none")[0] == 404)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"background": True, "store": False}, "store=true"),
        ({"background": True, "stream": True}, "cannot be streamed"),
        ({"background": True, "input": "é" * 900}, "too long to be stored"),
        (LOGPROBS | {"extra_body": {"stop": ["a"]}}, "stop strings"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_leaves_no_request(served, fields, cause):
    server, _, core = served
    core.hold()
    with pytest.raises(openai.APIStatusError, match=cause):
        client(server).responses.create(**{"input": "Go"} | fields)
    eventually(lambda: not core.sequences)


def test_a_response_that_was_waited_for_cannot_be_cancelled(served):
    responses = client(served[0]).responses
    with pytest.raises(openai.BadRequestError, match="background"):
        responses.cancel(responses.create(input="Go").id)


@pytest.mark.parametrize("streams", [False, True])
def test_the_model_searches_for_tools_and_calls_one_that_the_client_has_found(served, streams):
    server, script, _ = served
    responses, tools = client(server).responses, [{"type": "tool_search", "execution": "client"}]
    script.reply = CALL % "tool_search"
    response = responses.create(input="Go", tools=tools, stream=streams)
    if streams:
        events = list(response)
        assert [event.type for event in events[2:-1]] == ["response.output_item.added", "response.output_item.done"]
        response = events[-1].response
    (search,) = response.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "notes"})

    script.reply = CALL % "notes__find"
    found = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id}
    found["tools"] = [{"type": "namespace", "name": "notes", "tools": [FIND]}]
    (call,) = responses.create(input=[found], tools=tools, previous_response_id=response.id).output
    assert (call.namespace, call.name) == ("notes", "find")
    assert 'tool_search{"query": "notes"}\ntool: These tools can now be called: notes__find.' in script.prompt


def test_the_count_of_a_requests_tokens_is_what_it_then_uses(served):
    responses = client(served[0]).responses
    request = {"input": "More", "tools": [FIND], "previous_response_id": responses.create(input="Go").id}
    assert responses.input_tokens.count(**request).input_tokens == responses.create(**request).usage.input_tokens


def test_responses_that_fail_have_the_fields_and_types_of_open_responses(served):
    server, _, core = served
    complete = events_of(server)[-1]["response"]
    overflow = events_of(server, input="a" * 5000, temperature=0.5)[-1]["response"]
    assert overflow.keys() == complete.keys() and overflow["temperature"] == 0.5
    core.fails = lambda sequence: True
    assert events_of(server)[-2]["error"]["code"] == "server_error"


def test_a_response_repeats_its_settings_with_their_defaults(served):
    allowed = {"type": "allowed_tools", "tools": [{"type": "function", "name": "find"}]}
    text = {"format": {"type": "json_schema", "name": "any", "schema": {}}}
    response = events_of(served[0], tools=[FIND], tool_choice=allowed, text=text, metadata={"a": "b"})[0]["response"]
    assert (response["tool_choice"], response["metadata"]) == (allowed | {"mode": "auto"}, {"a": "b"})
    assert response["text"]["format"] == text["format"] | {"description": None, "strict": False}


def test_a_response_repeats_only_the_strings_of_its_metadata(served):
    metadata = {"a": "b", "not JSON": float("nan"), "nested": [{}]}
    assert events_of(served[0], metadata=metadata)[0]["response"]["metadata"] == {"a": "b"}
