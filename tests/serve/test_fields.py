"""What the server makes of a request's fields and headers. No model runs."""

import concurrent.futures
import contextlib
import dataclasses
import http.client
import threading
from unittest import mock

import pytest

from sdjax import SamplingParams
from sdjax.serve import ServeOptions, Server, protocol
from sdjax.serve.api.completions import _Texts
from tests.support.fake_core import fake_llm
from tests.support.serving import address, ask, client

pytestmark = pytest.mark.quick

MESSAGES = [{"role": "user", "content": "hi"}]
ORIGIN = "https://example.com"


@pytest.fixture(scope="module")
def server():
    with Server(fake_llm().llm_engine, port=0, served_model_name="tiny") as server:
        yield server


def chat(server, **extra):
    return client(server).chat.completions.create(model="tiny", messages=MESSAGES, max_tokens=4, extra_body=extra)


def test_every_sampling_parameter_is_a_field_or_is_known_to_be_left_out():
    ours = {field.name for field in dataclasses.fields(SamplingParams)}
    assert ours - protocol.SAMPLING_FIELDS == {
        "max_tokens",
        "logprobs",
        "detokenize",
        "trace",
        "output_kind",
    }


def test_fields_that_clients_send_by_default_change_nothing(server):
    defaults = {"parallel_tool_calls": True, "echo": False, "store": False, "include_reasoning": True}
    assert chat(server, **defaults, add_special_tokens=False).choices[0].message.content == "user"


def test_a_field_that_sdjax_lacks_is_taken_only_where_it_asks_for_nothing(server):
    assert chat(server, best_of=1, use_beam_search=False).choices[0].message.content == "user"
    asking = {"best_of": 2, "use_beam_search": True, "guided_json": {}, "guided_decoding": {}, "detokenize": False}
    for name, value in asking.items():
        status, reply = ask(server, "/v1/completions", {"prompt": "a", "n": 2, name: value})
        assert (status, reply["error"]["param"]) == (400, name)
        assert reply["error"]["message"] == f"the field {name!r} is not supported; leave it out"


@pytest.mark.parametrize(
    ("path", "body", "name", "causes"),
    [
        ("/v1/completions", {}, "prompt", ["required"]),
        ("/v1/completions", {"prompt": 5}, "prompt", ["string", "list"]),
        ("/v1/completions", {"prompt": "a", "stream_options": {"str": 1}}, "stream_options.str", ["not supported"]),
        ("/v1/responses", {"input": [{"role": "user", "content": 5}]}, "input.0.content", ["string", "list"]),
        ("/detokenize", {"tokens": [5, True]}, "tokens.1", ["integer"]),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_with_its_place_and_the_right_types(server, path, body, name, causes):
    status, reply = ask(server, path, body)
    assert (status, reply["error"]["param"]) == (400, name)
    assert all(words in reply["error"]["message"] for words in [name, *causes])


def test_special_tokens_are_added_on_request_and_prompts_truncated(server):
    def prompt(**extra):
        return chat(server, return_token_ids=True, **extra).prompt_token_ids

    assert prompt(add_special_tokens=True) == [0, *prompt()]
    assert prompt(truncate_prompt_tokens=3) == prompt()[-3:]


def test_tokens_can_be_spelled_as_their_ids(server):
    (choice,) = chat(server, logprobs=True, return_token_ids=True, return_tokens_as_token_ids=True).choices
    assert [one.token for one in choice.logprobs.content] == [f"token_id:{token}" for token in choice.token_ids]
    body = {"prompt": [0, 70], "max_tokens": 1, "logprobs": 1, "return_tokens_as_token_ids": True}
    logprobs = ask(server, "/v1/completions", body)[1]["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["top_logprobs"]) == (["token_id:70"], [{"token_id:70": -1}])


def test_a_refusal_leaves_one_log_line_without_the_prompt(server, caplog):
    assert ask(server, "/v1/completions", {"prompt": "secret", "bad\nname": 1})[0] == 400
    assert ask(server, "/v1/completions", {"prompt": {"secret": 1}})[0] == 400
    assert caplog.messages == [
        f"Refused a request to '/v1/completions' with status 400, because of the field {name!r}"
        for name in ("bad\nname", "prompt")
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("port", 65536),
        ("host", ""),
        ("warmup", 1),
        ("client_timeout", 0),
        ("allowed_origins", ORIGIN),
        ("allowed_hosts", [5]),
        ("api_key", 5),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        ServeOptions(**{name: value})


def allowed_origin(server, method, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(*address(server), timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.getheader("access-control-allow-origin")


def test_only_the_named_origins_may_call_it_from_a_page(server):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert allowed_origin(server, "OPTIONS", "/v1/completions", Origin=ORIGIN, **preflight)[1] is None
    with Server(fake_llm(), port=0, allowed_origins=[ORIGIN], api_key="k") as open_to_one:
        assert allowed_origin(open_to_one, "OPTIONS", "/v1/completions", Origin=ORIGIN, **preflight) == (200, ORIGIN)
        assert allowed_origin(open_to_one, "GET", "/v1/models", Origin=ORIGIN) == (401, ORIGIN)
        assert allowed_origin(open_to_one, "GET", "/health", Origin="https://example.org") == (403, None)


@pytest.mark.parametrize("stream", [False, True])
def test_formatting_a_heavy_reply_delays_nobody_else(server, stream):
    begun, go_on, offsets = threading.Event(), threading.Event(), _Texts._prompt_offsets

    def slowly(self, result):
        begun.set()
        assert go_on.wait(60)
        return offsets(self, result)

    heavy = {"prompt": "a" * 4000, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    with concurrent.futures.ThreadPoolExecutor() as pool, mock.patch.object(_Texts, "_prompt_offsets", slowly):
        reply = pool.submit(ask, server, "/v1/completions", heavy)
        assert begun.wait(60)
        assert ask(server, "/health", method="GET")[0] == 200
        assert chat(server).choices[0].message.content == "user"
        go_on.set()
        assert reply.result(60)[0] == 200
