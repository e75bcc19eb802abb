"""The fields, flags and metrics that vLLM and llama.cpp add to OpenAI's two routes for completions."""

from unittest import mock

import openai
import pytest

from sdjax.serve import Server, preparation
from sdjax.text.truncation import Spared
from tests.support.chats import USER, scripted
from tests.support.serving import ask, client, sample

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def running():
    llm, script = scripted()
    with Server(llm, port=0, served_model_name="m") as server:
        yield server, script


@pytest.fixture
def served(running):
    running[1].reply = "Done."
    return running


def chat(server, messages=USER, stream=False, **fields):
    return client(server).chat.completions.create(model="m", messages=messages, stream=stream, extra_body=fields)


def complete(server, prompt, **fields):
    return client(server).completions.create(model="tiny", prompt=prompt, max_tokens=1, extra_body=fields).choices[0]


@pytest.mark.parametrize(("side", "kept"), [("left", "def"), ("right", "abc")])
def test_a_text_is_cut_on_the_side_that_is_named_and_keeps_its_bos(server, side, kept):
    expected = complete(server, kept, return_token_ids=True).prompt_token_ids
    assert len(expected) == 4
    cut = {"truncate_prompt_tokens": 4, "truncation_side": side}
    for text in ("abcdef", "abc" + "x" * 200_000 + "def"):
        choice = complete(server, text, return_token_ids=True, echo=True, logprobs=0, **cut)
        assert choice.prompt_token_ids == expected and choice.text.startswith(kept)
        assert (choice.logprobs.tokens[:3], choice.logprobs.text_offset) == (list(kept), [0, 1, 2, 3])
    ids = complete(server, [5, 6, 7, 8, 9], return_token_ids=True, **cut).prompt_token_ids
    assert ids == ([6, 7, 8, 9] if side == "left" else [5, 6, 7, 8])


@pytest.mark.parametrize(
    ("count", "side", "kept"), [(3, "left", [1, 9, 2]), (3, "right", [1, 7, 2]), (2, "left", [1, 2])]
)
def test_a_cut_spares_special_tokens_at_both_ends(count, side, kept):
    ids = [1, 7, 8, 9, 2]
    assert Spared.of(ids, added=[1, 2]).cut(ids, count, side) == kept


def test_top_logprobs_begin_with_the_token_itself_and_minus_one_asks_for_all(server):
    scores = complete(server, "abcdef", echo=True, logprobs=1).logprobs
    assert [next(iter(top)) for top in scores.top_logprobs[1:]] == scores.tokens[1:]
    status, refusal = ask(server, CHAT, {"messages": USER, "logprobs": True, "top_logprobs": -1})
    assert status == 400 and "max_logprobs=20" in refusal["error"]["message"]


def test_token_ids_that_were_not_asked_for_are_null(served):
    reply = chat(served[0])
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (None, None)


def test_even_options_that_are_null_need_a_stream(served):
    with pytest.raises(openai.BadRequestError, match="stream=true"):
        chat(served[0], stream_options={"include_usage": None})
    assert chat(served[0], stream_options={}).choices


def test_a_chat_can_return_its_prompt_and_count_its_tokens(served):
    server, script = served
    reply = chat(server, return_prompt_text=True)
    assert reply.prompt_text == script.prompt
    assert ask(server, f"{CHAT}/input_tokens", {"messages": USER})[1] == {"input_tokens": reply.usage.prompt_tokens}


def test_echo_repeats_the_assistants_message_that_is_continued(served):
    server, _ = served
    begun = [*USER, {"role": "assistant", "content": [{"type": "text", "text": "Well"}]}]
    fields = {"echo": True, "continue_final_message": True}
    assert chat(server, begun, **fields).choices[0].message.content == "WellDone."
    assert "".join(one.choices[0].delta.content or "" for one in chat(server, begun, True, **fields)) == "WellDone."
    assert chat(server, echo=True).choices[0].message.content == "Done."


@pytest.mark.parametrize(
    "refused",
    [{"refusal": "No."}, {"content": [], "refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}],
)
def test_a_refusal_in_a_history_is_the_assistants_text(served, refused):
    server, script = served
    chat(server, [*USER, {"role": "assistant", **refused}, *USER])
    assert "assistant: No.\n" in script.prompt


def test_a_batch_answers_each_conversation(served):
    server, script = served
    script.reply = lambda prompt: f"<think>So</think>{prompt.count('a')}"
    conversations = [[{"role": "user", "content": "a" * count}] for count in (1, 2)]
    status, reply = ask(server, f"{CHAT}/batch", {"messages": conversations, "n": 2, "return_prompt_text": True})
    assert (status, [choice["index"] for choice in reply["choices"]]) == (200, [0, 1, 2, 3])
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["1", "1", "2", "2"]
    assert [choice["prompt_text"].count("a") for choice in reply["choices"]] == [1, 1, 2, 2]
    assert reply["usage"]["prompt_tokens"] == sum(chat(server, one).usage.prompt_tokens for one in conversations)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": USER}, "list of conversations"),
        ({"messages": []}, "messages"),
        ({"messages": [USER, []]}, "at least one message"),
        ({"messages": [USER] * 2000}, "at most 1028"),
        ({"messages": [USER], "stream": True}, "stream"),
        (
            {
                "messages": [[*USER, {"role": "assistant", "content": text}] for text in ("<think>So", "So")],
                "continue_final_message": True,
            },
            "differently",
        ),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(served, fields, cause):
    status, refusal = ask(served[0], f"{CHAT}/batch", fields)
    assert status == 400 and cause in refusal["error"]["message"]


def test_a_batch_is_rendered_no_further_than_its_first_prompt_that_is_too_long(served):
    long = [{"role": "user", "content": "a" * 5000}]
    with mock.patch.object(preparation, "render", wraps=preparation.render) as render:
        status, refusal = ask(served[0], f"{CHAT}/batch", {"messages": [USER, long, USER, USER]})
    assert (status, refusal["error"]["code"], render.call_count) == (400, "context_length_exceeded", 2)


def test_llama_cpps_ways_to_give_a_constraint_mean_what_vllms_do(served):
    server, script = served
    schema, grammar = {"const": "42"}, 'root ::= "a"'

    def constraint(**fields):
        chat(server, **fields)
        return script.sequence.grammar

    expected = constraint(structured_outputs={"json": schema})
    assert constraint(json_schema=schema, id_slot=0) == expected
    assert constraint(response_format={"type": "json_object", "schema": schema}) == expected
    assert constraint(response_format={"type": "json_schema", "schema": schema}) == expected
    assert constraint(grammar=grammar) == constraint(structured_outputs={"grammar": grammar}) != expected
    for both in ({"json_schema": schema}, {"response_format": {"type": "json_object"}}):
        with pytest.raises(openai.BadRequestError, match="structured_outputs"):
            chat(server, grammar=grammar, **both)


def test_the_routes_and_their_guards_are_found_under_a_root_path_too():
    with Server(scripted()[0], port=0, root_path="/llm/", api_key="key") as server:
        for prefix in ("", "/llm"):
            assert ask(server, f"{prefix}/health", method="GET")[0] == 200
            assert ask(server, f"{prefix}{CHAT}", {"messages": USER}, Authorization="Bearer key")[0] == 200
            status, refusal = ask(server, f"{prefix}/v1/messages", {"messages": USER})
            assert (status, refusal["type"]) == (401, "error")


def test_flags_set_the_usage_of_streams_and_the_names_of_tokens():
    llm, script = scripted()
    script.reply = "Done."
    with Server(llm, port=0, served_model_name="m", enable_force_include_usage=True) as server:
        assert [one.usage.completion_tokens for one in chat(server, stream=True)][-2:] == [6, 6]
    with Server(llm, port=0, served_model_name="m", return_tokens_as_token_ids=True) as server:
        assert chat(server, logprobs=True).choices[0].logprobs.content[0].token.startswith("token_id:")
        assert chat(server, logprobs=True, return_tokens_as_token_ids=False).choices[0].logprobs.content[0].token == "D"


def test_a_requests_times_agree_with_the_histograms(served):
    assert "metrics" not in chat(served[0]).model_extra
    llm, script = scripted()
    script.reply = "<think>Let me see.</think>Done."
    with Server(llm, port=0, served_model_name="m", enable_per_request_metrics=True) as server:
        *_, last = chat(server, stream=True, stream_options={"include_usage": True})
        times, usage = last.metrics, last.usage

        def total(name):
            return sample(server, f"vllm:{name}_sum")

        prefill, decode = times["time_to_first_token_ms"], times["generation_time_ms"]
        assert 1000 * total("request_prefill_time_seconds") == pytest.approx(prefill)
        assert 1000 * total("request_decode_time_seconds") == pytest.approx(decode)
        assert 1000 * total("request_inference_time_seconds") == pytest.approx(prefill + decode)
        assert 1000 * total("request_queue_time_seconds") == pytest.approx(times["queue_time_ms"])
        assert times["mean_itl_ms"] == pytest.approx(decode / (usage.completion_tokens - 1))
        assert prefill <= times["time_to_first_content_token_ms"] <= prefill + decode + 1e-6
        assert total("iteration_tokens_total") == usage.total_tokens

        assert "metrics" not in chat(server, n=3, max_tokens=2).model_extra
        assert (total("request_params_n"), total("request_max_num_generation_tokens")) == (
            4,
            usage.completion_tokens + 2,
        )
        assert total("request_params_max_tokens") == 4096 - usage.prompt_tokens + 3 * 2
        assert chat(server).metrics["time_to_first_content_token_ms"] is None
