"""A web page cannot call the server, and a reply that was cut off is an error."""

import json

import pytest

from sdjax.serve import Server
from tests.support.fake_core import fake_llm
from tests.support.helpers import core_of
from tests.support.serving import address, ask

pytestmark = pytest.mark.quick

BODY = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def default():
    with Server(fake_llm(options={"enable_sleep_mode": True}), port=0) as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/completions", "/sleep", "/v1/messages", "/reset_prefix_cache", "/nowhere"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Host": "example.com"},
        {"Host": "localhost.example.com:8000"},
        {"Host": "127.0.0.1.example.com"},
    ],
    ids=str,
)
def test_a_foreign_origin_or_host_is_refused(default, path, headers):
    status, reply = ask(default, path, BODY, **headers, **{"Content-Type": "text/plain"})
    assert (status, reply["error"]["type"]) == (403, "permission_error")
    assert "--allowed-" in reply["error"]["message"]
    assert ask(default, "/is_sleeping", method="GET")[1] == {"is_sleeping": False}


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:{}", "127.0.0.1:{}", "[::1]:{}", "0.0.0.0:{}"])
def test_curl_works_under_any_local_name(default, host):
    headers = {"Host": host.format(address(default)[1]), "Content-Type": "application/x-www-form-urlencoded"}
    assert ask(default, "/v1/completions", BODY, **headers)[0] == 200


def test_origins_and_hosts_can_be_allowed():
    def statuses(**options):
        tried = [
            {"Origin": "https://a.example"},
            {"Origin": "https://b.example"},
            {"Host": "a.example:80"},
            {"Host": "b"},
        ]
        with Server(fake_llm(), port=0, **options) as server:
            return [ask(server, "/v1/completions", BODY, **headers)[0] for headers in tried]

    assert statuses(allowed_origins=["https://a.example"], allowed_hosts=["A.example"]) == [200, 403, 200, 403]
    assert statuses(allowed_origins=["*"], allowed_hosts=["*"]) == [200] * 4


def test_each_of_several_keys_opens_it():
    with Server(fake_llm(), port=0, api_key=["a", "b\n"]) as server:
        keys = ("a", "b", "ab", "")
        assert [ask(server, "/v1/completions", BODY, Authorization=f"Bearer {key}")[0] for key in keys] == [
            200,
            200,
            401,
            401,
        ]
    with pytest.raises(ValueError, match="api_key must be"):
        Server(fake_llm(), port=0, api_key=["a", " "])


CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9}
ROUTES = {
    "/v1/completions": {"prompt": "a", "n": 2},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "a"},
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_request_that_the_engine_aborts_is_an_error_with_its_cause(path):
    llm = fake_llm()
    core_of(llm).fails = lambda sequence: len(sequence.output) > 2
    with Server(llm, port=0) as server:
        status, reply = ask(server, path, ROUTES[path])
        assert (status, reply["error"]["message"]) == (500, "the request was aborted: it has overflowed")
        _, text = ask(server, path, ROUTES[path] | {"stream": True})
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    last = events[-1].get("response", events[-1])
    assert "it has overflowed" in last["error"]["message"]
    assert len(events) > 1
