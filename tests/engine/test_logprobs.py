import numpy as np
import pytest
import torch

from sdjax import Logprob, SamplingParams
from tests.support.helpers import (
    assert_same_logprobs,
    core_of,
    draft,
    greedy,
    ids,
    metric,
    reference_logits,
    repetitive,
    run,
    shared_llm,
    small_llm,
    speculation,
    tiny,
)

ENGINES = [("none", False), ("ngram", False), ("draft", False), ("draft", True)]


def entry(logits, token, top):
    logprobs = torch.as_tensor(logits).double().log_softmax(0).numpy()
    order = np.argsort(-logprobs).tolist()
    return {one: Logprob(logprobs[one], order.index(one) + 1) for one in [token, *order[:top]]}


def assert_like_transformers(result, params):
    (output,), length = result.outputs, len(result.prompt_token_ids)
    tokens = result.prompt_token_ids + output.token_ids
    logits = reference_logits(tiny(), tokens)

    def entries(positions, top):
        return None if top is None else [entry(logits[i - 1], tokens[i], top) if i else None for i in positions]

    assert_same_logprobs(result.prompt_logprobs, entries(range(length), params.prompt_logprobs))
    assert_same_logprobs(output.logprobs, expected := entries(range(length, len(tokens)), params.logprobs))
    total = expected and sum(one[token].logprob for one, token in zip(expected, output.token_ids, strict=True))
    assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize(("method", "like_gpu"), ENGINES)
@pytest.mark.quick
def test_accepted_corrected_and_bonus_tokens_have_the_targets_logprobs(method, like_gpu):
    llm, prompts = shared_llm(tiny(), speculation(method), like_gpu=like_gpu), [repetitive(20), ids(8), ids(40), ids(3)]
    sampled = SamplingParams(seed=0, max_tokens=50, temperature=0.5, top_k=3, repetition_penalty=1.2, logprobs=20)
    params = [greedy(60, logprobs=3), sampled, greedy(9), greedy(40, logprobs=0, prompt_logprobs=2)]
    results = run(llm, prompts, params)
    for result, own in zip(results, params, strict=True):
        assert_like_transformers(result, own)
    if method != "none":
        drafts, *_, whole = np.sum([result.metrics.spec_token_acceptance_counts for result in results], 0)
        assert whole < drafts and llm.spec_stats().num_accepted_tokens
        assert whole or method == "ngram"


@pytest.mark.parametrize(("method", "like_gpu"), ENGINES)
def test_prompt_logprobs_across_chunk_edges_beside_other_requests(method, like_gpu):
    llm = shared_llm(tiny(), speculation(method), like_gpu=like_gpu)
    prompts = [ids(length) for length in (32, 5, 17, 1, 33, 64, 65, 100, 50)]
    params = [greedy(1, prompt_logprobs=1) for _ in prompts]
    params[1], params[4], params[8] = greedy(40, logprobs=1), greedy(9, prompt_logprobs=5, logprobs=2), greedy(5)
    for result, own in zip(run(llm, prompts, params), params, strict=True):
        assert_like_transformers(result, own)


@pytest.mark.parametrize("length", [15, 16, 17, 33])
def test_a_prefix_hit_skips_no_logprobs(length):
    llm, asking = shared_llm(tiny(), speculation("draft")), greedy(3, prompt_logprobs=1)
    for params in (greedy(3), asking, asking, greedy(3, logprobs=1)):
        (result,) = run(llm, [ids(length)], params)
        assert_like_transformers(result, params)
    assert result.num_cached_tokens == (length - 1) // 16 * 16


@pytest.mark.parametrize("like_gpu", [False, True])
@pytest.mark.matrix
def test_preemption_loses_and_repeats_no_logprobs(like_gpu):
    llm = small_llm(tiny(), speculation("draft"), like_gpu, max_model_len=96, num_gpu_blocks_override=8)
    params = greedy(60, logprobs=1, prompt_logprobs=0)
    for result in run(llm, [ids(20 + i) for i in range(6)], params):
        assert_like_transformers(result, params)
    assert metric(llm, "num_preemptions")
    assert llm.spec_stats().num_accepted_tokens


def test_processed_logprobs_are_those_of_the_distribution_sampled_from():
    llm = small_llm(tiny(), draft(tiny()), logprobs_mode="processed_logprobs", max_logprobs=-1)
    params = SamplingParams(seed=0, max_tokens=40, temperature=0.7, top_k=5, frequency_penalty=0.5, logprobs=4)
    (result, whole), prompt = run(llm, [ids(8)] * 2, [params, greedy(1, logprobs=256, prompt_logprobs=2)]), ids(8)
    tokens, expected = result.outputs[0].token_ids, []
    for i, logits in enumerate(reference_logits(tiny(), prompt + tokens)[7:-1]):
        logits = (logits - 0.5 * np.bincount(tokens[:i], minlength=256)) / 0.7
        expected.append(entry(np.where(logits < np.sort(logits)[-5], -np.inf, logits), tokens[i], 4))
    assert_same_logprobs(result.outputs[0].logprobs, expected)
    assert_like_transformers(whole, greedy(logprobs=256, prompt_logprobs=2))
    assert llm.spec_stats().draft_acceptance_rate == 1


def test_prompt_logprobs_need_memory_for_a_chunk_only():
    llm = small_llm(tiny(vocab_size=32768))
    (result,) = run(llm, [ids(500)], greedy(1, prompt_logprobs=1))
    assert len(result.prompt_logprobs) == 500
    programs = core_of(llm).runner.compiler._executables.values()
    assert max(program.memory_analysis().temp_size_in_bytes for program in programs) < 4 * 32 * 32768 * 4
