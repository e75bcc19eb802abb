"""`logprob_token_ids` over HTTP."""

from tests.support.serving import ask

NAMED = {"logprob_token_ids": [7, 9], "allowed_token_ids": [42], "return_tokens_as_token_ids": True, "max_tokens": 1}
EXPECTED = {"token_id:7", "token_id:9", "token_id:42"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def test_the_ids_take_the_place_of_the_likeliest_tokens(server):
    _, reply = ask(server, "/v1/chat/completions", CHAT | NAMED | {"logprobs": True, "top_logprobs": 5})
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    assert {one["token"] for one in entry["top_logprobs"]} == EXPECTED
    _, reply = ask(server, "/v1/completions", NAMED | {"prompt": "Hi", "logprobs": 0})
    assert set(reply["choices"][0]["logprobs"]["top_logprobs"][0]) == EXPECTED

    for path, body in [("/v1/chat/completions", CHAT), ("/v1/responses", {"input": "Hi"})]:
        status, reply = ask(server, path, body | {"logprob_token_ids": [7]})
        assert (status, reply["error"]["param"]) == (400, "logprob_token_ids")
