"""What Codex, Claude Code and opencode send and need, in the shapes that they were seen to use."""

import contextlib
import http.client
import json
import re

import anthropic
import openai
import pytest

from sdjax.serve import Server
from sdjax.serve import http as exchange
from tests.support.chats import CALLS, FORMATS, TOOLS, USER, scripted
from tests.support.helpers import core_of
from tests.support.serving import address, ask, client

pytestmark = pytest.mark.quick

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SHORTEST = {CHAT: {"messages": USER}, RESPONSES: {"input": "Go"}, MESSAGES: {"messages": USER}}
WORD = {"type": "object", "properties": {"word": {"type": "string"}}}
CODEX_TOOLS = [
    {"type": "function", "name": "lookup", "strict": False, "parameters": WORD},
    {"type": "namespace", "name": "mcp__notes", "tools": [{"type": "function", "name": "lookup", "parameters": WORD}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}},
    {"type": "web_search", "external_web_access": False},
]


@pytest.fixture(scope="module")
def running():
    llm, script = scripted()
    with Server(llm, port=0, served_model_name=["m", "other"]) as server:
        yield server, script, llm


@pytest.fixture
def served(running):
    server, script, _ = running
    script.reply = "Done."
    return server, script


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextlib.contextmanager
def lines_of(server, path, body):
    with contextlib.closing(http.client.HTTPConnection(*address(server), timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": True}))
        yield (line.decode().strip() for line in connection.getresponse())


@pytest.mark.parametrize("streams", [False, True])
def test_namespaces_and_custom_tools_are_called_as_codex_knows_them(served, streams):
    server, script = served
    patch = '*** Begin\n+ "é"\n'
    script.reply = call("mcp__notes__lookup", word="a") + call("lookup", word="b") + call("patch", input=patch)
    strict = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True)
    common = {"model": "m", "tools": CODEX_TOOLS, "store": False}
    response = strict.responses.create(input="Go", stream=streams, **common)
    if streams:
        events = list(response)
        assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == [patch]
        response = events[-1].response
    inside, outside, custom = (item.model_dump(exclude_none=True) for item in response.output)
    assert (inside["namespace"], inside["name"], inside["arguments"]) == ("mcp__notes", "lookup", '{"word": "a"}')
    assert (outside.get("namespace"), outside["name"]) == (None, "lookup")
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert "start: PATCH" in script.prompt

    later = [
        {"type": "function_call_output", "call_id": inside["call_id"], "output": [{"type": "input_text", "text": "A"}]},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "B"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "newer"}]},
        {"type": "agent_message", "author": "/root/a", "content": [{"type": "input_text", "text": "C"}]},
    ]
    strict.responses.create(input=[*USER, inside, custom, *later], **common)
    written = 'mcp__notes__lookup{"word": "a"}patch' + json.dumps({"input": patch}, ensure_ascii=False)
    assert script.prompt.endswith(f"{written}\ntool: A\ntool: B\nuser: C\nbot:")
    assert '"name": "newer"' in script.prompt


def test_a_choice_may_name_a_custom_tool_or_one_in_a_namespace(served):
    server, script = served
    in_namespace = {"type": "function", "namespace": "mcp__notes", "name": "lookup"}
    for name, choice in {"patch": {"type": "custom", "name": "patch"}, "mcp__notes__lookup": in_namespace}.items():
        ask(server, RESPONSES, {"input": "Go", "tools": CODEX_TOOLS, "tool_choice": choice})
        assert re.findall(r"patch|\w*lookup", script.sequence.grammar.frame) == [name]


def test_claude_codes_request_runs_and_its_reminders_join_a_result(served, caplog):
    server, script = served
    use = {"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {"query": "a"}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "look"}]}
    body = {
        "messages": [
            *USER,
            {"role": "system", "content": "# Environment"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "unsigned"}, use]},
            {"role": "user", "content": [found]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {}}, {"type": "text", "text": "Mind."}]},
        ],
        "tools": [{"name": "look", "input_schema": WORD, "defer_loading": True}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high", "task_budget": {"total": 9}},
        **{"context_management": {"edits": []}, "safeguards": [{}], "speed": "fast", "max_tokens": 32000},
    }
    for _ in range(2):
        assert ask(server, MESSAGES, body)[0] == 200
    history = 'system: # Environment\nassistant: (Hm.) ToolSearch{"query": "a"}\n'
    assert script.prompt.endswith(f"{history}tool: The tool look can now be called.\n\nMind.\nbot:")
    assert caplog.messages.count("The field 'safeguards' is unknown, and is ignored") == 1


@pytest.mark.parametrize("path", SHORTEST)
def test_a_hint_is_ignored_and_a_wish_for_other_text_is_not(served, path):
    hints = {"verbosity": "low", "prompt_cache_retention": "24h", "service_tier": "flex", "priority": 3}
    hints |= {"cache_prompt": True, "keep_alive": "5m", "prompt_cache_options": {"mode": "explicit"}}
    assert ask(served[0], path, SHORTEST[path] | hints)[0] == 200
    status, reply = ask(served[0], path, SHORTEST[path] | {"use_beam_search": True})
    assert status == 400 and "'use_beam_search' is not supported" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "opening", "sign_of_life", "last"),
    [
        (CHAT, None, ": keep-alive", "data: [DONE]"),
        (RESPONSES, "event: response.created", "event: response.in_progress", "event: response.completed"),
        (MESSAGES, "event: message_start", "event: ping", "event: message_stop"),
    ],
)
def test_a_stream_lives_before_its_first_token(running, served, monkeypatch, path, opening, sign_of_life, last):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    core = core_of(running[2])
    core.hold()
    try:
        with lines_of(served[0], path, SHORTEST[path]) as lines:
            assert opening is None or next(lines) == opening
            assert all(sign_of_life in lines for _ in range(3))
            core.allowed_steps = None
            assert last in lines
    finally:
        core.allowed_steps = None


def test_a_stream_lives_while_a_call_is_written(running, served, monkeypatch):
    server, script = served
    script.reply = call("edit", code="a" * 600)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(core_of(running[2]), "seconds", 0.002)
    with lines_of(server, MESSAGES, {"messages": USER, "tools": [{"name": "edit"}]}) as lines:
        before_the_call = list(iter(lambda: next(lines), "event: content_block_start"))
    assert before_the_call.count("event: ping") >= 2


def test_a_full_context_is_told_as_each_agent_expects(served):
    server, script = served
    long = [{"role": "user", "content": "a" * 5000}]
    tokens = len(script.encode(f"<s>user: {'a' * 5000}\nbot:"))
    message = ask(server, MESSAGES, {"messages": long})[1]["error"]["message"]
    assert message == f"prompt is too long: {tokens} tokens > 4096 maximum"
    message = ask(server, MESSAGES, {"messages": [{"role": "user", "content": "a" * 10**6}]})[1]["error"]["message"]
    assert 4096 < int(re.fullmatch(r"prompt is too long: (\d+) tokens > 4096 maximum", message)[1]) < 10**6

    for path, body in {CHAT: {"messages": long, "stream": True}, RESPONSES: {"input": long}}.items():
        status, reply = ask(server, path, body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "maximum context length is 4096 tokens" in reply["error"]["message"]
    *_, last = client(server).responses.create(model="m", input=long, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(("max_tokens", "reason"), [(5, "max_tokens"), (900, "model_context_window_exceeded")])
def test_a_message_says_which_limit_has_cut_it(served, max_tokens, reason):
    server, script = served
    script.reply = "b" * 200
    create = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create
    nearly_full = [{"role": "user", "content": "a" * 4000}]
    assert create(model="m", messages=nearly_full, max_tokens=max_tokens).stop_reason == reason


def test_replies_have_the_fields_that_clients_read(served):
    server, _ = served
    response = ask(server, RESPONSES, {"input": "Go", "reasoning": {"effort": "low"}})[1]
    assert (response["text"], response["reasoning"]["effort"]) == ({"format": {"type": "text"}}, "low")
    assert response["completed_at"] >= response["created_at"]
    assert (response["id"][:5], ask(server, MESSAGES, SHORTEST[MESSAGES])[1]["id"][:4]) == ("resp_", "msg_")
    completion = ask(server, "/v1/completions", {"prompt": "a", "model": "other"})[1]
    assert (completion["choices"][0]["prompt_logprobs"], completion["model"]) == (None, "other")
    assert completion["system_fingerprint"].startswith("sdjax-")
    cards = ask(server, "/v1/models", method="GET")[1]["data"]
    assert [(card["id"], card["root"], card["parent"]) for card in cards] == [("m", "m", None), ("other", "m", None)]


def test_what_makes_no_sense_is_refused(served):
    unstreamed = {"messages": USER, "stream_options": {"include_usage": True}}
    assert ask(served[0], CHAT, unstreamed)[1]["error"]["param"] == "stream_options"
    assert "needs a role and content" in ask(served[0], RESPONSES, {"input": [{"role": "user"}]})[1]["error"]["message"]


@pytest.mark.parametrize("streams", [False, True])
def test_a_conversation_goes_on_from_a_stored_response_or_its_items(served, streams):
    server, script = served
    responses = client(server).responses
    common = {"model": "m", "tools": [{"type": "function", **one["function"]} for one in TOOLS]}
    script.reply = "<think>\nHm.\n</think>\nOn it." + FORMATS["hermes"][1]
    first = responses.create(input="Go", instructions="Only now.", stream=streams, **common)
    first = list(first)[-1].response if streams else first
    assert responses.retrieve(first.id) == first
    results = [{"type": "function_call_output", "call_id": one.call_id, "output": "ok"} for one in first.output[2:]]
    assert len(results) == len(CALLS)

    script.reply = "Done."
    responses.create(input=[*USER, *first.output, *results], **common)
    in_full = script.prompt
    responses.create(
        input=[*USER, *({"type": "item_reference", "id": one.id} for one in first.output), *results], **common
    )
    assert script.prompt == in_full
    second = responses.create(input=results, previous_response_id=first.id, **common)
    assert script.prompt == in_full

    responses.delete(first.id)
    responses.create(input="More", previous_response_id=second.id, **common)
    assert script.prompt == in_full.removesuffix("bot:") + "assistant: Done.\nuser: More\nbot:"
    for gone in ({"previous_response_id": first.id, "input": "Go"}, {"input": [{"id": first.output[0].id}]}):
        assert ask(server, RESPONSES, gone)[0] == 404


def test_the_store_is_bounded_and_keeps_keys_apart(running, served):
    limits = {"max_stored_bytes": 4000, "max_body_bytes": 2000}
    with Server(running[2], port=0, served_model_name="m", api_key=["a", "b"], **limits) as server:
        mine, theirs = (client(server, key).responses for key in "ab")
        kept, unkept = (mine.create(model="m", input="Go", store=store) for store in (True, False))
        for attempt in (
            lambda: mine.retrieve(unkept.id),
            lambda: mine.retrieve(kept.output[0].id),
            lambda: theirs.retrieve(kept.id),
            lambda: theirs.delete(kept.id),
            lambda: theirs.create(model="m", input="Go", previous_response_id=kept.id),
            lambda: theirs.create(model="m", input=[{"id": kept.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
        with pytest.raises(openai.APIStatusError, match="refers to are longer than 2000 bytes"):
            mine.create(model="m", input=[{"id": kept.output[0].id}] * 30)

        oldest, *_, newest = (theirs.create(model="m", input="Go") for _ in range(8))
        assert (theirs.retrieve(newest.id), mine.retrieve(kept.id)) == (newest, kept)
        with pytest.raises(openai.NotFoundError):
            theirs.retrieve(oldest.id)


def test_the_servers_template_variables_give_way_to_a_requests(running, served):
    script = served[1]
    with Server(running[2], port=0, default_chat_template_kwargs={"enable_thinking": False}) as server:
        wishes = [{}, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}]
        for wish, thinks in zip(wishes, [False, True, True], strict=True):
            ask(server, CHAT, {"messages": USER} | wish)
            assert script.prompt.endswith("bot:") is thinks
