"""With the target as its own draft, full acceptance shows that the drafter's half of each shared page is right."""

import pytest

from sdjax import SamplingParams
from tests.support.helpers import (
    assert_idle,
    draft,
    generate,
    greedy,
    ids,
    metric,
    ngram,
    reference_greedy,
    repetitive,
    run,
    shared_llm,
    small_llm,
    tiny,
)

pytestmark = pytest.mark.quick


@pytest.fixture(params=[False, True], ids=["cpu", "like_gpu"])
def llm(request):
    return shared_llm(tiny(), draft(tiny()), like_gpu=request.param)


def cached(llm, prompts, params=None):
    params = params or greedy(21)
    results = run(llm, prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.outputs[0].token_ids == reference_greedy(tiny(), prompt, params.max_tokens)
    return [result.num_cached_tokens for result in results]


def test_whole_pages_of_a_known_prefix_are_reused(llm):
    prompt = ids(70)
    assert cached(llm, [prompt]) == [0]
    others = [prompt, prompt[:64], prompt[:47] + ids(9), prompt[:17], prompt[16:], ids(16) + prompt[16:]]
    assert cached(llm, others) == [64, 48, 32, 16, 0, 0]
    assert llm.spec_stats().num_accepted_tokens == 7 * 15 == llm.spec_stats().num_draft_tokens
    assert llm.reset_prefix_cache()
    assert cached(llm, [prompt]) == [0]
    assert_idle(llm)


def test_requests_that_arrive_together_share_their_prefix(llm):
    assert cached(llm, [ids(50) + ids(3, seed) for seed in range(4)]) == [0, 48, 48, 48]
    assert llm.spec_stats().draft_acceptance_rate == 1


def test_generated_pages_are_reused_but_none_past_a_stop(llm):
    text = ids(10) + reference_greedy(tiny(), ids(10), 60)
    generate(llm, [ids(10)], greedy(22))  # 32 tokens, and the last has no keys
    assert cached(llm, [text], greedy(5)) == [16]
    llm.reset_prefix_cache()
    generate(llm, [ids(10)], greedy(23))
    assert cached(llm, [text], greedy(5)) == [32]
    assert llm.spec_stats().draft_acceptance_rate == 1


def test_the_drafter_fills_its_half_of_pages_that_were_cached_without_it(llm):
    assert cached(llm, [ids(100, 1)], greedy(21, speculate=False)) == [0]
    assert cached(llm, [ids(100, 1)]) == [96]
    catching_up = llm.spec_stats(reset=True)
    assert catching_up.draft_acceptance_rate == 1
    assert 0 < catching_up.num_drafts < catching_up.num_steps
    assert cached(llm, [ids(100, 1)]) == [96]
    assert (llm.spec_stats().num_accepted_tokens, llm.spec_stats().num_steps) == (15, 5)


def test_a_lookup_drafts_after_a_hit_as_after_a_miss():
    llm = shared_llm(tiny(), ngram(), like_gpu=False)
    miss, hit = (run(llm, [repetitive(40)], greedy(60))[0] for _ in range(2))
    assert hit.num_cached_tokens == 32
    assert hit.metrics.spec_token_acceptance_counts == miss.metrics.spec_token_acceptance_counts
    assert hit.metrics.spec_token_acceptance_counts[1] > 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end(llm):
    first, second = ids(401), ids(401, 1)  # 26 pages each, of 64
    for prompt, expected in [(first, 0), (second, 0), (first, 400), (ids(401, 2), 0), (first, 400), (second, 208)]:
        assert cached(llm, [prompt], greedy(1)) == [expected]


@pytest.mark.parametrize("level", [1, 2])
def test_nothing_stays_cached_across_sleep(llm, level):
    cached(llm, [ids(60)])
    llm.sleep(level)
    llm.wake_up()
    assert cached(llm, [ids(60)]) == [0]
    assert llm.spec_stats().draft_acceptance_rate == 1


@pytest.mark.parametrize("caching", [False, True])
def test_choices_share_their_prompts_pages(caching):
    llm = small_llm(tiny(), draft(tiny()), enable_prefix_caching=caching, num_gpu_blocks_override=16, max_model_len=256)
    stream = llm.stream({"prompt_token_ids": ids(161)}, SamplingParams(n=4, max_tokens=14))  # 11 pages each
    while len(next(stream).outputs) < 4:
        pass
    assert (metric(llm, "num_requests_running"), metric(llm, "num_preemptions")) == (4, 0)
    stream.close()
    assert cached(llm, [ids(161)]) == [160 * caching]
    assert llm.spec_stats().draft_acceptance_rate == 1


def test_prompts_share_pages_only_under_the_same_salt(llm):
    prompts = [{"prompt_token_ids": ids(40), "cache_salt": salt} for salt in ("a", "b", None, "a", "b", None)]
    results = llm.generate(prompts, greedy(5), use_tqdm=False)
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 32, 32, 32]
    assert llm.spec_stats().draft_acceptance_rate == 1
    for bad in ("", 3, "x" * 1025):
        with pytest.raises(ValueError, match="cache_salt"):
            llm.generate(prompts[0] | {"cache_salt": bad})
