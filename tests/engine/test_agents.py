"""Tool calls and thinking budgets, on models with random weights."""

import jsonschema
import pytest

from sdjax import SamplingParams
from tests.support.chats import DRAFTING, USER, chat_model, pairs, tool
from tests.support.helpers import (
    assert_idle,
    core_of,
    greedy,
    shared_llm,
)

TOOLS = [
    tool("count_things", {"number": {"type": "integer", "minimum": 0, "maximum": 99}}),
    tool("name_a_thing", {"name": {"type": "string", "maxLength": 4}, "colour": {"enum": ["red", "green"]}}),
]
SCHEMAS = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
OPEN = "{# <tool_call></think> #}{{ messages[0].content }}{{ '<think>' if add_generation_prompt }}"
ENGINES = {"plain": lambda: shared_llm(chat_model()), **DRAFTING}


def calls_of(llm, **keywords):
    params = [SamplingParams(seed=seed, max_tokens=400, thinking_token_budget=3 * seed) for seed in range(4)]
    keywords = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False} | keywords
    return [result.outputs[0] for result in llm.chat([USER] * 4, params, use_tqdm=False, **keywords)]


@pytest.mark.parametrize("engine", DRAFTING)
@pytest.mark.matrix_except("chain", "auto")
def test_required_calls_fit_and_are_those_of_plain_decoding(engine):
    expected = calls_of(ENGINES["plain"]())
    llm = ENGINES[engine]()
    for got, plain in zip(calls_of(llm), expected, strict=True):
        ((name, arguments),) = pairs(got.tool_calls)
        jsonschema.validate(arguments, SCHEMAS[name])
        assert (got.token_ids, got.reasoning, pairs(got.tool_calls)) == (
            plain.token_ids,
            plain.reasoning,
            pairs(plain.tool_calls),
        )
    assert llm.spec_stats().num_accepted_tokens > 40
    assert_idle(llm)


@pytest.mark.parametrize("engine", ["chain", "async tree"])
@pytest.mark.matrix_except("chain")
def test_text_that_a_grammar_forces_is_drafted(engine):
    llm, text = ENGINES[engine](), "No drafter could guess this."
    (output,) = llm.generate("Say:", greedy(60, structured_outputs={"choice": [text]}, trace=True), False)[0].outputs
    assert output.text == text
    stats = llm.spec_stats()
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 0.7 * len(text)
    assert "draft: " in output.trace.html()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("constraint", [None, {"regex": "[a-f]{6}"}])
@pytest.mark.matrix_except("*-plain", "*-chain", "*-auto")
def test_reasoning_ends_at_its_budget_and_a_grammar_starts_there(engine, constraint):
    def replies(llm):
        params = [greedy(24, thinking_token_budget=budget, structured_outputs=constraint) for budget in range(7)]
        results = llm.chat([USER] * len(params), params, use_tqdm=False, chat_template=OPEN)
        return [result.outputs[0] for result in results]

    llm = ENGINES[engine]()
    closing = llm.get_tokenizer().convert_tokens_to_ids("</think>")
    for budget, (got, plain) in enumerate(zip(replies(llm), replies(ENGINES["plain"]()), strict=True)):
        assert got.token_ids.index(closing) == budget
        assert got.token_ids == plain.token_ids
        assert not constraint or (len(got.content) == 6 and set(got.content) <= set("abcdef"))
    assert engine == "plain" or llm.spec_stats().num_accepted_tokens > 3


def test_others_stay_async_beside_a_grammar():
    params = [greedy(40, structured_outputs={"regex": "[a-f]{30}"}), *[greedy(99, ignore_eos=True)] * 3]
    expected = [result.outputs[0].token_ids for result in ENGINES["plain"]().generate(list("abcd"), params, False)]
    llm = ENGINES["async tree"]()
    engine, outputs, ahead = llm.llm_engine, {}, []
    for prompt, own in zip("abcd", params, strict=True):
        engine.add_request(prompt, prompt, own)
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
        if len(core_of(llm).scheduler.running) == 4:
            ahead.append(core_of(llm)._in_flight is not None)
    assert [outputs[prompt].outputs[0].token_ids for prompt in "abcd"] == expected
    assert len(ahead) > 5 and all(ahead)
    assert sum(outputs["a"].metrics.spec_token_acceptance_counts[1:]) > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_second_turn_of_a_loop_hits_the_prefix_cache(family):
    llm = shared_llm(chat_model(family))
    keywords = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    (first,) = llm.chat(USER, greedy(200), False, **keywords)
    (call,) = first.outputs[0].tool_calls
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    (second,) = llm.chat([*USER, *turns], greedy(200), False, **keywords)
    assert second.num_cached_tokens >= len(first.prompt_token_ids) - 16 - 6 > 100
