"""The public interface: prompts, stops, defaults and errors."""

import functools
import json
import math

import numpy as np
import pytest

from sdjax import LLM, SamplingParams, StructuredOutputsParams
from sdjax.config import Options, SpeculativeConfig
from sdjax.frontend import inputs
from tests.support.helpers import (
    assert_idle,
    copy_of,
    draft,
    generate,
    greedy,
    ids,
    ngram,
    reference_greedy,
    run,
    shared_llm,
    small_llm,
    tiny,
    with_tokenizer,
)

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def llm():
    return shared_llm(with_tokenizer(tiny()), draft(tiny(), 5))


def test_every_form_of_prompt(llm):
    tokens, params = llm.get_tokenizer().encode("héllo"), greedy(ignore_eos=True)
    forms = ["héllo", {"prompt": "héllo"}, {"prompt_token_ids": tokens}, {"prompt_token_ids": np.array(tokens)}]
    results = [*llm.generate(forms, params, use_tqdm=False), *llm.generate("héllo", params, use_tqdm=False)]
    expected = reference_greedy(tiny(), tokens, 24)
    assert [result.prompt for result in results] == ["héllo", "héllo", None, None, "héllo"]
    assert len({result.request_id for result in results}) == 5
    for result in results:
        (output,), times = result.outputs, result.metrics
        assert (result.prompt_token_ids, output.token_ids, output.finish_reason) == (tokens, expected, "length")
        assert output.text == llm.get_tokenizer().decode(expected, skip_special_tokens=True)
        assert (
            times.arrival_time
            <= times.first_scheduled_time
            < times.first_token_time
            < times.last_token_time
            <= times.finished_time
        )
    assert llm.generate([], use_tqdm=False) == []


def test_chat_uses_the_template_and_one_bos(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    results = llm.chat([[{"role": "user", "content": "hi"}], parts], greedy(2), use_tqdm=False)
    results += llm.chat(parts, greedy(2), use_tqdm=False)
    assert [result.prompt for result in results] == ["<s>user: hi\nbot:"] * 3
    assert results[0].prompt_token_ids.count(0) == 1
    assert results[0].prompt_token_ids == llm.generate("user: hi\nbot:", greedy(2), use_tqdm=False)[0].prompt_token_ids


def test_a_stop_anywhere_in_an_accepted_run(llm):
    text = reference_greedy(tiny(), ids(8), 24)
    places = [j for j in range(14) if text[j] not in text[:j]]
    results = run(llm, [ids(8)] * len(places), [greedy(12, stop_token_ids=[text[j]]) for j in places])
    for j, result in zip(places, results, strict=True):
        (output,) = result.outputs
        expected = (text[: j + 1], "stop", text[j]) if j < 12 else (text[:12], "length", None)
        assert (output.token_ids, output.finish_reason, output.stop_reason) == expected
        assert output.text == llm.get_tokenizer().decode(text[: min(j, 12)], skip_special_tokens=True)
    many = [token for token in range(2, 256) if token not in text[: places[-1]]]  # more than the device checks
    assert generate(llm, [ids(8)], greedy(stop_token_ids=many)) == [text[: places[-1] + 1]]
    assert llm.spec_stats().num_accepted_tokens


def test_the_earliest_stop_in_an_accepted_run_wins_and_outranks_max_tokens(llm):
    letters = llm.get_tokenizer().convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    rules = {"allowed_token_ids": letters, "presence_penalty": 2}
    (whole,) = run(llm, [ids(8)], greedy(5, **rules))[0].outputs
    assert len(set(whole.text)) == 5
    stops = {"stop": [whole.text[2]], "stop_token_ids": [whole.token_ids[4]]}
    llm.spec_stats(reset=True)
    for result in run(llm, [ids(8)] * 2, [greedy(count, **rules, **stops) for count in (40, 3)]):
        (output,) = result.outputs
        assert (output.text, output.finish_reason, output.stop_reason) == (whole.text[:2], "stop", whole.text[2])
    assert llm.spec_stats().num_accepted_tokens


def test_max_tokens_is_exact_whatever_the_run(llm):
    text = reference_greedy(tiny(), ids(8), 24)
    assert generate(llm, [ids(8)] * 14, [greedy(count) for count in range(1, 15)]) == [text[:n] for n in range(1, 15)]
    assert len(generate(llm, [ids(500)], greedy(None, ignore_eos=True))[0]) == 12


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_the_generation_config_gives_eos_and_defaults(tmp_path, async_scheduling):
    text = reference_greedy(tiny(), ids(8), 24)
    fields = {"eos_token_id": [text[5], 255], "temperature": 0.5, "top_k": 1, "max_new_tokens": 20}
    copy_of(tiny(), tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(fields))
    llm = small_llm(tmp_path, draft(tiny()), async_scheduling=async_scheduling)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, top_k=1, max_tokens=20)
    for params in (None, greedy()):
        (output,) = run(llm, [ids(8)], params)[0].outputs
        assert (output.token_ids, output.finish_reason, output.stop_reason) == (text[:6], "stop", None)
        assert llm.spec_stats(reset=True).num_steps == 2  # the step launched past the stop is not counted
    assert generate(llm, [ids(8)], greedy(ignore_eos=True)) == [text]
    assert run(llm, [ids(8)], greedy(ignore_eos=True, stop_token_ids=[text[5]]))[0].outputs[0].stop_reason == text[5]
    assert small_llm(tmp_path, generation_config="vllm").get_default_sampling_params() == SamplingParams()
    assert small_llm(tiny(), generation_config=tmp_path).get_default_sampling_params().top_k == 1


def test_tiny_temperatures_and_top_p_are_greedy(llm):
    params = [SamplingParams(temperature=t, max_tokens=24) for t in (1e-4, 2e-5, 1e-7)] + [
        SamplingParams(top_p=1e-4, max_tokens=24)
    ]
    assert generate(llm, [ids(8)] * 4, params) == [reference_greedy(tiny(), ids(8), 24)] * 4


def test_the_progress_bar_shows_both_speeds(llm, capsys):
    llm.generate(["a", "b"], greedy(4))
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("2/2", "input:", "output:", "tokens/s"))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ("x" * 600, "601 tokens.*max_model_len=512"),
        pytest.param("x" * 10**7, "cannot fit", id="huge"),
        pytest.param("a\ud800", "surrogate", id="surrogate"),
        ({"prompt_token_ids": [3, 256]}, "256 is outside"),
        ({"prompt_token_ids": [-1]}, "-1 is outside"),
        ({"prompt_token_ids": [1.5]}, "1.5"),
        ({"prompt_token_ids": "12"}, "list of integers"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, "multi_modal_data"),
        (7, "a prompt is a string"),
        (None, "a prompt is a string"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_prompt_is_refused_before_any_request_starts(llm, prompt, message):
    steps = llm.spec_stats().num_steps
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        llm.generate(["fine", prompt], greedy(), use_tqdm=False)
    assert llm.spec_stats().num_steps == steps
    assert generate(llm, [ids(8)], greedy()) == [reference_greedy(tiny(), ids(8), 24)]
    assert_idle(llm)


@pytest.mark.parametrize(
    "messages", ["hi", [], [{"content": "hi"}], [{"role": "user", "content": [{"type": "image"}]}]], ids=str
)
def test_a_bad_conversation_is_refused(llm, messages):
    with pytest.raises(ValueError, match=r"conversation|message"):
        llm.chat(messages, use_tqdm=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, math.nan, math.inf, "hot", 10**400)),
        *(("top_p", value) for value in (0, 1.1, math.nan)),
        *(("top_k", value) for value in (-2, 1.5)),
        *(("max_tokens", value) for value in (0, True)),
        ("seed", 0.5),
        ("seed", 2**64),
        ("ignore_eos", "no"),
        ("stop_token_ids", 5),
        ("stop_token_ids", [-1]),
        *(("n", value) for value in (0, 5000)),
        ("min_p", 1.5),
        ("presence_penalty", 3),
        ("frequency_penalty", math.nan),
        ("repetition_penalty", 0),
        ("min_tokens", 17),
        ("logprobs", -2),
        ("prompt_logprobs", True),
        *(("stop", value) for value in ("", [3], ["a"] * 2000, "a" * 2000)),
        *(("logit_bias", value) for value in ([1], {1: math.nan}, {"a": 1}, {-1: 1})),
        ("allowed_token_ids", []),
        ("bad_words", "word"),
        ("structured_outputs", "a"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_sampling_value_is_refused_at_construction_and_at_submission(llm, name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(ValueError, match=name):
        llm.generate("a", params, use_tqdm=False)


def test_other_bad_calls(llm):
    with pytest.raises(ValueError, match="2 prompts but 1 sampling_params"):
        llm.generate(["a", "b"], [greedy()])
    with pytest.raises(ValueError, match="not dict"):
        llm.generate("a", {"temperature": 0})
    for values, message in [
        ({"stop_token_ids": [999]}, "stop_token_ids.*999"),
        ({"allowed_token_ids": [999]}, "allowed_token_ids.*999"),
        ({"logit_bias": {999: 1}}, "logit_bias.*999"),
        ({"logprobs": 21}, "max_logprobs=20"),
        ({"bad_words": ["x" * 17]}, "17 tokens"),
        ({"bad_words": ["\ud800"]}, "surrogate"),
        ({"allowed_token_ids": [1], "min_tokens": 1}, "rule out"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.stream("a", greedy(**values))
    for call, message in [
        (lambda: llm.sleep(3), "level"),
        (lambda: llm.wake_up("weights"), "tags"),
        (lambda: llm.wake_up(["cache"]), "tags"),
        (lambda: llm.collective_rpc("sleep"), "reload_weights"),
        (lambda: run(small_llm(tiny()), [[1]], greedy(stop="a")), "tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match="lora_request"):
        llm.generate("a", lora_request=object())
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        small_llm(tiny()).generate("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int4"}, "dtype.*int4"),
        ({"load_format": "gguf"}, "load_format.*gguf"),
        ({"kernels": "magic"}, "kernels.*magic"),
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"max_model_len": 513}, "513 exceeds.*512"),
        ({"max_model_len": 512, "num_gpu_blocks_override": 4}, "max_model_len=512 needs"),
        ({"kv_cache_memory_bytes": 100}, "holds 0 tokens"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"block_size": "16"}, "block_size"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "max_num_seqs=9"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "at least max_model_len"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
        ({"async_scheduling": "yes"}, "async_scheduling"),
        ({"enable_lora": True, "max_loras": 0}, "max_loras"),
        ({"data_parallel_backend": "threads"}, "data_parallel_backend"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size=2"),
        ({"max_logprobs": -2}, "max_logprobs"),
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode.*raw_logits"),
        ({"spec_tokens": 2, "speculative_config": ngram()}, "spec_tokens stands for .* 'num_speculative_tokens'"),
        ({"spec_model": "a", "speculative_model": "b"}, "speculative_model stands for .* 'model'"),
        ({"speculative_config": ngram(rejection_sample_method="fly")}, "fly"),
        ({"speculative_config": ngram(disable_by_batch_size=0)}, "disable_by_batch_size"),
        ({"speculative_config": "fast"}, "speculative_config"),
        ({"speculative_config": {"method": "magic", "num_speculative_tokens": 2}}, "magic"),
        ({"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}}, "needs the key 'model'"),
        ({"quantization": "fp8"}, "quantization=.fp8"),
        ({"speculative_config": ngram(64)}, "num_speculative_tokens.*63"),
        ({"speculative_config": ngram(prompt_lookup_min=5)}, "prompt_lookup_min"),
        ({"speculative_config": ngram(depth=2)}, "'depth'"),
        ({"speculative_config": ngram(model="other/model")}, "'model' has no meaning"),
        ({"speculative_config": {"proposer": print}}, "Proposer"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny(), skip_tokenizer_init=True, **options)


def test_harmless_and_switched_off_options_are_accepted(caplog):
    small_llm(
        tiny(),
        enforce_eager=True,
        trust_remote_code=True,
        enable_lora=False,
        quantization=None,
        seed=None,
        tensor_parallel_size=1,
    )
    assert caplog.messages == ["These options have no effect in sdjax: enforce_eager, trust_remote_code"]


def test_an_option_that_another_overrules_is_logged(caplog):
    llm = small_llm(tiny(), kv_cache_memory_bytes=2**20, revision="main", max_model_len=-1, hf_overrides={})
    assert caplog.messages == [
        "These options have no effect beside num_gpu_blocks_override: kv_cache_memory_bytes",
        "These options have no effect on a folder: revision",
    ]
    assert llm.llm_engine.model_config.max_model_len == 512


def test_minus_one_logprobs_are_the_whole_vocabulary(llm):
    with pytest.raises(ValueError, match="max_logprobs=20"):
        run(llm, [ids(3)], greedy(1, logprobs=-1))
    (result,) = run(small_llm(tiny(), max_logprobs=-1), [ids(3)], greedy(1, logprobs=-1))
    assert sum(np.exp(one.logprob) for one in result.outputs[0].logprobs[0].values()) == pytest.approx(1)


def test_vllms_other_keywords_are_accepted_only_when_switched_off(llm):
    assert SamplingParams(n=2, logits_processors=None) == SamplingParams(n=2)
    assert SamplingParams.from_optional(top_p=None, logits_processors=[], flat_logprobs=False) == SamplingParams()
    assert StructuredOutputsParams({}, structural_tag=None) == StructuredOutputsParams(json={})
    assert llm.reset_prefix_cache(reset_running_requests=False)
    assert list(llm.stream("a", greedy(1), lora_request=None))
    for call in (llm.reset_prefix_cache, StructuredOutputsParams, functools.partial(llm.stream, "a")):
        with pytest.raises(ValueError, match="reset_connector"):
            call(reset_connector=True)
    assert llm.chat(
        [{"role": "user", "content": "a"}], use_tqdm=False, chat_template_content_format="auto", priority=None
    )
    for values in ({"best_of": 1}, {"logits_processors": [print]}, {"temprature": 1}):
        with pytest.raises(ValueError, match=next(iter(values))):
            SamplingParams(**values)


@pytest.mark.parametrize(
    ("keywords", "config"),
    [
        ({"spec_method": "ngram", "spec_tokens": 2}, {"method": "ngram", "num_speculative_tokens": 2}),
        ({"spec_model": "a/b", "speculative_config": "auto"}, {"method": "auto", "model": "a/b"}),
        (
            {"speculative_model": "[ngram]", "speculative_config": {"prompt_lookup_max": 4}},
            {"method": "ngram", "prompt_lookup_max": 4},
        ),
        (
            {"speculative_model": "a/b", "num_speculative_tokens": 2, "speculative_draft_tensor_parallel_size": 2},
            {"model": "a/b", "num_speculative_tokens": 2, "draft_tensor_parallel_size": 2},
        ),
    ],
)
def test_vllms_shorthands_are_keys_of_speculative_config(keywords, config):
    options = Options.parse({"model": "m", "tensor_parallel_size": 2, **keywords})
    assert options.speculative_config == SpeculativeConfig(**config)


def test_vllms_import_paths(llm):
    from sdjax.inputs import TokensPrompt
    from sdjax.outputs import RequestOutput
    from sdjax.sampling_params import SamplingParams as Params

    (result,) = llm.generate(TokensPrompt(prompt_token_ids=[5]), Params(), use_tqdm=False)
    assert isinstance(result, RequestOutput)
    assert llm.llm_engine.model_config.max_model_len == 512


def test_an_unstated_context_is_lowered_to_what_the_cache_holds(caplog):
    llm = small_llm(tiny(), num_gpu_blocks_override=None, kv_cache_memory_bytes=3 * 16 * 512)
    assert "lowered from 512 to 48" in caplog.text
    assert generate(llm, [ids(8)], greedy(None)) == [reference_greedy(tiny(), ids(8), 40)]


def test_a_seed_of_minus_one_is_a_seed_and_says_so_once(llm, caplog):
    inputs._warn_of_minus_one.cache_clear()
    first, second = generate(llm, [ids(8)] * 2, [SamplingParams(seed=-1)] * 2)
    assert first == second
    (message,) = caplog.messages
    assert "seed=-1" in message


def test_values_that_state_what_sdjax_does_are_accepted():
    keywords = {"allowed_local_media_path": "", "runner": "generate", "scheduling_policy": "fcfs"}
    keys = {"parallel_drafting": False, "disable_padded_drafter_batch": False}
    plain = {"model": "any", "speculative_config": ngram()}
    assert Options.parse(plain | keywords | {"speculative_config": ngram(**keys)}) == Options.parse(plain)
    for name, wrong in [("runner", "pooling"), ("scheduling_policy", "priority")]:
        with pytest.raises(ValueError, match=f"{name}='{wrong}' is not supported"):
            Options.parse(plain | {name: wrong})
    with pytest.raises(ValueError, match="parallel_drafting=True is not supported"):
        Options.parse(plain | {"speculative_config": ngram(parallel_drafting=True)})
