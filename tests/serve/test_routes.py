"""The official client against a real server, whose replies must be the library's."""

import dataclasses
import json
import logging

import openai
import pydantic
import pytest
from scipy.special import log_softmax

import sdjax
from sdjax import SamplingParams
from tests.support.helpers import greedy, ids, plain_llm, reference_logits
from tests.support.serving import ask, client, folder, sample

pytestmark = pytest.mark.quick

MESSAGES = [{"role": "user", "content": "Hello\nthere"}]


def expected(prompt, params):
    return plain_llm(folder()).generate(prompt, params, use_tqdm=False)


def test_completions_are_the_librarys(server):
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "min_tokens": 3, "bad_words": ["a"]}
    values = {"n": 2, "seed": 5, "max_tokens": 20, "stop": ["e", "zz"], "logit_bias": {"70": 2}}
    results = expected(["One", "Two"], SamplingParams(**values | extra))
    for prompt in (["One", "Two"], [result.prompt_token_ids for result in results]):
        reply = client(server).completions.create(model="tiny", prompt=prompt, **values, extra_body=extra)
        outputs = [output for result in results for output in result.outputs]
        assert [(one.index, one.text, one.finish_reason, one.stop_reason) for one in reply.choices] == [
            (index, one.text, one.finish_reason, one.stop_reason) for index, one in enumerate(outputs)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, sum(len(o.token_ids) for o in outputs))
    assert sample(server, "vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.parametrize("n", [1, 2])
def test_a_stream_adds_up_to_the_whole_reply(server, n):
    request = {"model": "tiny", "prompt": "Count", "max_tokens": 23, "logprobs": 1, "n": n, "seed": 1, "echo": True}
    whole = client(server).completions.create(**request)
    *chunks, last = client(server).completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert choice.text.startswith("Count")
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for field in ("tokens", "token_logprobs", "text_offset"):
            joined = [value for part in parts for value in getattr(part.logprobs, field)]
            assert joined == pytest.approx(getattr(choice.logprobs, field), abs=1e-4)
        assert max(len(part.logprobs.tokens) for part in parts[1:]) > 1


def test_echo_scores_a_prompt_as_transformers_does_even_when_it_is_cached(server):
    prompt, create = ids(33), client(server).completions.create
    logprobs = log_softmax(reference_logits(folder(), prompt), 1)
    create(model="tiny", prompt=prompt, max_tokens=1)
    for _ in range(2):
        reply = create(model="tiny", prompt=prompt, max_tokens=0, echo=True, logprobs=1)
        scores = reply.choices[0].logprobs
        assert scores.token_logprobs == pytest.approx([None, *logprobs[range(32), prompt[1:]]], abs=1e-4)
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(logprobs[:32].max(1), abs=1e-4)
        assert reply.usage.completion_tokens == 0
    entries = create(model="tiny", prompt=prompt, extra_body={"prompt_logprobs": 0}).choices[0].prompt_logprobs
    assert entries[5][str(prompt[5])]["logprob"] == pytest.approx(logprobs[4, prompt[5]], abs=1e-4)


def test_chat_is_the_librarys_with_one_bos(server):
    (result,) = plain_llm(folder()).chat(MESSAGES, greedy(12, logprobs=2, min_tokens=12), use_tqdm=False)
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Hello", "there")]}]
    request = {"model": "tiny", "temperature": 0, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    request["extra_body"] = {"return_token_ids": True, "min_tokens": 12}
    reply = client(server).chat.completions.create(messages=parts, **request)
    (choice,), (output,) = reply.choices, result.outputs
    assert (choice.message.role, choice.message.content) == ("assistant", output.text)
    assert (
        reply.prompt_token_ids == result.prompt_token_ids == ask(server, "/tokenize", {"messages": parts})[1]["tokens"]
    )
    assert reply.prompt_token_ids.count(0) == 1
    assert sum(one.logprob for one in choice.logprobs.content) == pytest.approx(output.cumulative_logprob, abs=1e-3)
    assert {len(one.top_logprobs) for one in choice.logprobs.content} == {2}
    with client(server).chat.completions.stream(messages=MESSAGES, **request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert (streamed.message.role, streamed.message.content, streamed.finish_reason) == (
        "assistant",
        output.text,
        output.finish_reason,
    )


def test_the_client_parses_structured_replies(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        years: int = pydantic.Field(ge=0, le=30)

    chat = client(server).chat.completions
    reply = chat.parse(model="tiny", messages=MESSAGES, response_format=Verdict, max_tokens=400, seed=0)
    assert 0 <= reply.choices[0].message.parsed.years <= 30
    reply = chat.create(model="tiny", messages=MESSAGES, response_format={"type": "json_object"}, max_tokens=2)
    assert reply.choices[0].message.content.startswith("{")
    reply = chat.create(model="tiny", messages=MESSAGES, extra_body={"structured_outputs": {"choice": ["up", "down"]}})
    assert reply.choices[0].message.content in ("up", "down")


def test_the_small_routes(server):
    assert [model.id for model in client(server).models.list()] == [client(server).models.retrieve("tiny").id]
    assert ask(server, "/version", method="GET") == (200, {"version": sdjax.__version__})
    _, reply = ask(server, "/tokenize", {"prompt": "Café", "add_special_tokens": False})
    assert reply["count"] == 5
    assert ask(server, "/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": "Café"})
    names = [f"vllm:{name}_seconds_count" for name in ("time_to_first_token", "e2e_request_latency")]
    before, cached = [sample(server, name, model_name="tiny") for name in names], []
    for reset in (False, True, False):
        cached.append(client(server).completions.create(model="tiny", prompt=ids(40)).usage.prompt_tokens_details)
        assert not reset or ask(server, "/reset_prefix_cache")[0] == 200
    assert [one.cached_tokens for one in cached] == [0, 32, 0]
    assert [sample(server, name, model_name="tiny") for name in names] == [count + 3 for count in before]
    assert sample(server, "vllm:spec_decode_num_accepted_tokens_per_pos_total", position="4") > 0


def test_a_bad_request_gets_a_400_that_names_the_cause_and_no_prompt_is_logged(server, caplog):
    caplog.set_level(logging.DEBUG, "sdjax")
    chat, text = {"messages": [{"role": "user", "content": "secret"}]}, {"prompt": "secret"}
    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}
    cases = [
        ("/v1/chat/completions", chat | {"tools": [{"type": "function"}]}, "tools"),
        ("/v1/chat/completions", chat | {"trace": True}, "trace"),
        ("/v1/chat/completions", chat | {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("/v1/chat/completions", chat | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ("/v1/chat/completions", chat | {"top_logprobs": 2}, "logprobs=true"),
        ("/v1/chat/completions", chat | {"response_format": {"type": "xml"}}, "response_format"),
        ("/v1/chat/completions", image, "image_url"),
        ("/tokenize", chat | {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("/v1/completions", text | {"suffix": "x"}, "suffix"),
        ("/v1/completions", text | {"temperature": float("nan")}, "temperature"),
        ("/v1/completions", text | {"n": 4000}, "at most 1028"),
        ("/v1/completions", text | {"max_tokens": 2**32, "min_tokens": 2**32}, "min_tokens"),
        ("/v1/completions", {"prompt": "secret" * 600, "n": 1000, "prompt_logprobs": 20}, "logprobs; ask for less"),
        ("/v1/completions", text | {"logprobs": 21}, "max_logprobs"),
        ("/v1/completions", {"prompt": "secret" * 700}, "max_model_len"),
        ("/v1/completions", {"prompt": [5, 256]}, "outside the vocabulary"),
        ("/v1/completions", {"prompt": "secret\ud800"}, "surrogate"),
        ("/v1/completions", b'{"prompt": "secret', "not valid JSON"),
        ("/v1/completions", b"[" * 100_000, "not valid JSON"),
        ("/v1/completions", b"\xff\xfe\xfd", "not valid JSON"),
        ("/detokenize", {"tokens": [-1]}, "each of tokens"),
        ("/sleep?level=3", None, "level"),
        ("/wake_up?tags=all", None, "tags"),
    ]
    for path, body, message in cases:
        status, reply = ask(server, path, body)
        assert (status, message in reply["error"]["message"]) == (400, True), (body, reply)
    with pytest.raises(openai.NotFoundError, match="'tiny'"):
        client(server).completions.create(model="other", prompt="secret")
    assert ask(server, "/nowhere")[1]["error"]["code"] == 404
    assert ask(server, "/v1/chat/completions", chat | {"tools": [], "user": "me", "max_tokens": 2})[0] == 200
    assert "secret" not in caplog.text


def test_no_value_of_any_field_gets_a_500(server):
    names = [field.name for field in dataclasses.fields(SamplingParams)]
    names += ["prompt", "messages", "model", "tokens", "stream_options", "response_format", "best_of", "tools", "echo"]
    names += ["top_logprobs", "chat_template_kwargs", "continue_final_message"]
    values = [True, -1, 10**30, 0.5, "", "\ud800", [], [[]], [None], [{}], {}, {"": {}}, {"type": []}, {"json": 3}]
    bases = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": MESSAGES}}
    for path, base in bases.items():
        for name in names:
            for value in values:
                body = {"max_tokens": 1} | base | {name: value}
                if (name, value) != ("max_tokens", 10**30):
                    assert ask(server, path, body)[0] in (200, 400, 404), json.dumps(body)
    assert ask(server, "/health", method="GET")[0] == 200


def test_a_key_guards_every_route_but_health(serve):
    server = serve(api_key="kéy\n")
    for path in ("/v1/completions", "/v1/models", "/metrics", "/version", "/sleep", "/tokenize", "/health/", "/x"):
        assert [ask(server, path, method=method, Authorization="Bearer no")[0] for method in ("GET", "POST")] == [
            401
        ] * 2
    with pytest.raises(openai.AuthenticationError):
        client(server).models.list()
    assert ask(server, "/health", method="GET")[0] == 200
    assert ask(server, "/version", method="GET", Authorization="Bearer kéy".encode())[0] == 200


def test_a_cache_salt_keeps_one_users_prompt_from_another(server):
    def cached(salt):
        messages = [{"role": "user", "content": "a secret " * 4}]
        _, reply = ask(server, "/v1/chat/completions", {"messages": messages, "max_tokens": 1, "cache_salt": salt})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("mine", "yours", "mine")] == [0, 0, 32]
