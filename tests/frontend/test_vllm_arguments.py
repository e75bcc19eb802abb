"""vLLM's `tokenization_kwargs`, `priority` and `structured_outputs_config`, and what an `LLM` says of itself."""

import asyncio

import pytest

from sdjax import LLM, AsyncLLM, EngineArgs, SamplingParams
from sdjax.config import Options
from sdjax.frontend import inputs
from tests.support.helpers import greedy, shared_llm, small_llm, tiny, with_tokenizer

TEXT = "abcdefgh"
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture
def llm():
    return shared_llm(with_tokenizer(tiny()), max_model_len=32)


def seen(llm, result):
    return llm.get_tokenizer().decode(result.prompt_token_ids)


@pytest.mark.parametrize(
    ("prompt", "keys", "expected"),
    [
        (TEXT, {}, "<s>abcdefgh"),
        (TEXT, {"truncate_prompt_tokens": 3}, "fgh"),
        (TEXT, {"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<s>ab"),
        (TEXT, {"truncation": True, "max_length": 3, "truncation_side": "left"}, "<s>gh"),
        ({"prompt": TEXT, "cache_salt": "s"}, {"add_special_tokens": False}, TEXT),
        ({"prompt_token_ids": [1, 0, 0]}, {"truncate_prompt_tokens": 2, "truncation_side": "right"}, "</s><s>"),
        ("a" * 99, {"truncate_prompt_tokens": -1}, "a" * 31),
        ("a" * 99, {"truncation": True}, "a" * 31),
    ],
)
def test_tokenization_kwargs_decide_the_prompts_tokens(llm, prompt, keys, expected):
    (result,) = llm.generate(prompt, greedy(1), use_tqdm=False, tokenization_kwargs=keys)
    assert seen(llm, result) == expected


def test_every_way_to_run_a_request_takes_them(llm):
    params, keys = greedy(1, truncate_prompt_tokens=3), {"truncation_side": "right"}
    results = [
        next(llm.stream(TEXT, params, tokenization_kwargs=keys)),
        next(llm.as_completed(TEXT, params, tokenization_kwargs=keys))[1],
        *llm.chat(CHAT, params, use_tqdm=False, tokenization_kwargs=keys),
    ]
    llm.llm_engine.add_request("r", TEXT, params, tokenization_kwargs=keys)
    while llm.llm_engine.has_unfinished_requests():
        results += llm.llm_engine.step()

    async def run():
        engine = AsyncLLM(small_llm(with_tokenizer(tiny()), max_model_len=32).llm_engine)
        results.extend([result async for result in engine.generate(TEXT, params, "r", tokenization_kwargs=keys)])
        engine.shutdown()

    asyncio.run(run())
    assert [seen(llm, result) for result in results] == ["<s>ab", "<s>ab", "<s>us", "<s>ab", "<s>ab"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("left", "must be a dict"),
        ({"truncation_side": "middle"}, "'left' or 'right', not 'middle'"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ({"truncation": True, "truncate_prompt_tokens": 2}, "not both"),
        ({"max_length": 4}, "needs truncation=True"),
        ({"padding": "max_length"}, "padding='max_length' is not supported"),
        ({"truncation_sid": "left"}, "did you mean 'truncation_side'"),
    ],
)
def test_bad_tokenization_kwargs_are_refused(llm, keys, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(TEXT, tokenization_kwargs=keys)


def test_priority_is_checked_and_said_once_to_have_no_effect(llm, caplog):
    inputs._warn_of_priority.cache_clear()
    llm.generate([TEXT] * 2, greedy(1), use_tqdm=False, priority=[0, 0])
    assert "priority" not in caplog.text
    for priority in (1, [0, -1]):
        assert len(llm.chat([CHAT] * 2, greedy(1), use_tqdm=False, priority=priority)) == 2
    assert caplog.text.count("priority has no effect") == 1
    for wrong, message in [([0], "2 prompts but 1 priorities"), ([1, "high"], "priority must be an integer")]:
        with pytest.raises(ValueError, match=message):
            llm.generate([TEXT] * 2, priority=wrong)


def test_structured_outputs_config_can_keep_all_json_compact(llm):
    config = {"backend": "xgrammar", "disable_any_whitespace": True}
    compact = small_llm(with_tokenizer(tiny()), max_model_len=32, structured_outputs_config=config)
    (space,) = llm.get_tokenizer().encode(" ", add_special_tokens=False)

    def text(llm, **keys):
        wanted = {"json": {"const": [1, 2]}, **keys}
        params = SamplingParams(temperature=0, max_tokens=24, logit_bias={space: 100}, structured_outputs=wanted)
        return llm.generate("a", params, use_tqdm=False)[0].outputs[0].text

    assert " " in text(llm)
    assert text(compact) == "[1,2]"
    assert " " in text(compact, whitespace_pattern=" ?")


def test_structured_outputs_config_is_checked():
    def parse(keys, **others):
        return Options.parse({"model": "m", "structured_outputs_config": keys, **others})

    assert parse({"reasoning_parser": "qwen3"}, config_format="hf", load_format="hf").reasoning_parser == "qwen3"
    with pytest.raises(ValueError, match="reasoning_parser differs"):
        parse({"reasoning_parser": "qwen3"}, reasoning_parser="gemma4")
    for keys in ({"enable_in_reasoning": True}, {"bakend": "auto"}, {"disable_any_whitespace": "yes"}):
        with pytest.raises(ValueError, match=next(iter(keys))):
            parse(keys)


def test_an_llm_from_engine_args_describes_itself():
    llm = LLM.from_engine_args(EngineArgs(tiny(), max_model_len=24, max_num_seqs=1, skip_tokenizer_init=True))
    assert (llm.model_config.model, llm.model_config.max_model_len) == (tiny(), 24)
    assert repr(llm) == f"LLM(model={tiny()!r})"
