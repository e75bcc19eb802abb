"""The drafters that need no weights, alone and under "auto"."""

import dataclasses
import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import softmax

from sdjax import SamplingParams, spec
from sdjax.core.speculation import timer
from sdjax.models import load_model
from sdjax.ops.linear import QuantizedMatrix
from sdjax.platform.control import top_k
from sdjax.spec.proposers import recycle
from tests.support.drafts import paths_of
from tests.support.helpers import (
    core_of,
    generate,
    greedy,
    ids,
    plain_llm,
    reference_logits,
    shared_llm,
    small_llm,
    timed_as_a_large_model,
    tiny,
)


def longest_match(text):
    """Where it ends and how long it is, for the latest of the longest."""
    sizes = {end: 0 for end in range(len(text) - 1)}
    for end in sizes:
        while sizes[end] <= end and text[end - sizes[end]] == text[-1 - sizes[end]]:
            sizes[end] += 1
    end = max(sizes, key=lambda end: (min(sizes[end], 8), end))
    return end, sizes[end]


def test_a_suffix_draft_follows_the_longest_match_and_grows_with_it():
    rng, proposer, model = np.random.default_rng(0), spec.Suffix(12), load_model(tiny())
    texts = [rng.integers(0, vocab, rng.integers(2, 300)).tolist() for vocab in (2, 4, 30, 250) for _ in range(6)]
    _, requests, state = spec.start(model, texts, greedy(), proposer)
    drafts, lengths = jax.device_get(jax.jit(proposer.propose)(None, state, requests)[0]), set()
    for row, text in enumerate(texts):
        (end, size), expected = longest_match(text), list(text)
        for ahead in range(min(12, 2 + 2 * size) if size else 0):
            expected.append(expected[end + 1 + ahead])
        assert drafts.tokens[row, : drafts.count[row]].tolist() == expected[len(text) :]
        lengths.add(drafts.count[row].item())
    assert {0, 4, 6, 12} <= lengths


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("method", ["suffix", "recycle"])
@pytest.mark.matrix_except("suffix-*", "recycle-True")
def test_earlier_outputs_help_later_requests_unless_sharing_is_off(method, shared):
    llm = small_llm(tiny(), {"method": method, "num_speculative_tokens": 4, "share_between_requests": shared})

    def tokens_per_step(**values):
        llm.spec_stats(reset=True)
        assert generate(llm, [ids(9)], greedy(230, **values)) == expected
        return llm.spec_stats().tokens_per_step

    expected = generate(plain_llm(tiny()), [ids(9)], greedy(230))
    assert tokens_per_step(speculate=False) == 1  # and it leaves no trace
    first, second = tokens_per_step(), tokens_per_step()
    assert 1 < first < 2
    assert second > 2 * first if shared else second == pytest.approx(first, rel=0.02)
    llm.reset_draft_history()
    assert tokens_per_step() == pytest.approx(first, rel=0.02)


def test_a_requests_own_output_is_found_once_though_the_store_has_it_too():
    llm = small_llm(tiny(), {"proposer": spec.Suffix(4, tree_nodes=12, store_tokens=8 * 192)}, max_model_len=512)
    alone = small_llm(tiny(), {"proposer": spec.Suffix(4, tree_nodes=12, store_tokens=0)}, max_model_len=512)
    params = SamplingParams(seed=0, max_tokens=450, allowed_token_ids=list(range(3, 9)), ignore_eos=True)
    assert generate(llm, [ids(9)], params) == generate(alone, [ids(9)], params)
    assert llm.spec_stats().num_accepted_tokens == alone.spec_stats().num_accepted_tokens > 50
    assert llm.spec_stats().num_draft_tokens == alone.spec_stats().num_draft_tokens


def test_the_suffix_store_is_bounded_and_forgets_the_oldest():
    llm, kept = small_llm(tiny(), {"proposer": spec.Suffix(4, store_tokens=3 * 192)}), []
    for seed in (0, 1, 2, 3, 2, 0):
        llm.spec_stats(reset=True)
        generate(llm, [ids(9, seed)], SamplingParams(seed=seed, max_tokens=40))
        kept.append(llm.spec_stats().tokens_per_step > 3)
    assert kept == [False, False, False, False, True, False]


def test_recycling_keeps_the_targets_candidates_after_every_node_rejected_ones_too():
    model, proposer, prompt = load_model(tiny()), spec.Recycle(2, tree_nodes=3), ids(9)
    cache, requests, state = spec.start(model, [prompt], greedy(), proposer)
    tree = spec.Draft(np.array([[200, 201, 202]]), np.ones((1, 3), np.float32), np.array([3]), np.array([[-1, -1, 1]]))

    @jax.jit
    def step(model, cache, requests, state):
        batch = spec.make_batch(requests, 12)
        logits, features, cache = spec.score(model, cache, batch)
        accepted = spec.accept(logits, batch.step, requests)
        requests = spec.commit(cache, requests, accepted)[1]
        return spec.propose(proposer, None, state, requests, accepted, features, logits)[1][0]

    table, look_up = step(model, cache, requests.replace(draft=tree), state), jax.jit(recycle._look_up)
    paths = [(), *paths_of(tree, 0)]
    after = {path: softmax(reference_logits(tiny(), [*prompt, *path])[-1] / 0.6) for path in paths}
    for path in paths:
        for known in itertools.product([True, False], repeat=3):  # The more of the key fits, the more its list counts.
            recent = [token * fits for token, fits in zip([*prompt, *path][::-1], known, strict=False)]
            expected = np.zeros(256)
            for key in recycle._KEYS:
                # Of the nodes that have this key, the first has written the list.
                same = (one for one in paths if all([*prompt, *one][-1 - i] == recent[i] for i in key.places))
                if (first := next(same, None)) is not None:
                    best = np.where(after[first] >= np.sort(after[first])[-10], after[first], 0)
                    expected += (best - expected) / (1 + key.doubt)
            tokens, chances = (np.asarray(x[0]) for x in look_up(table, np.array([recent]), np.zeros(1, np.uint32)))
            np.testing.assert_allclose(np.bincount(tokens, chances, 256), expected, rtol=1e-3, atol=1e-7)


def test_top_k_by_blocks_equals_a_sort():
    scores = np.random.default_rng(0).permuted(np.tile(np.arange(5003.0), (3, 1)), axis=1)
    scores[1, -6:], scores[2, 640:650] = 6000 + np.arange(6), 6000 + np.arange(10)
    np.testing.assert_array_equal(jax.jit(top_k, static_argnums=1)(scores, 10)[1], np.argsort(-scores)[:, :10])


@pytest.mark.matrix
def test_auto_gives_the_plain_text_and_its_int8_draft_model_is_accepted():
    llm = shared_llm(tiny(), {"method": "auto", "model": tiny(noise=0.02)})
    assert isinstance(core_of(llm).runner.drafter.abstract.head, QuantizedMatrix)
    prompts, planner = [ids(5 + i, i) for i in range(4)], core_of(llm).scheduler.policy.planner
    params = [SamplingParams(seed=i, temperature=i / 3, max_tokens=120) for i in range(4)]
    assert generate(timed_as_a_large_model(llm), prompts, params) == generate(plain_llm(tiny()), prompts, params)
    assert llm.spec_stats().tokens_per_step > 2
    assert planner.best.depth


def test_a_forecast_also_has_the_model_free_nodes_that_the_draft_model_has_ruled_out():
    """With only those that it agrees with, the model-free drafters would seem to do as well alone."""
    llm = shared_llm(tiny(), {"method": "auto", "model": tiny(noise=0.02)})
    planner = core_of(llm).scheduler.policy.planner
    with mock.patch.object(planner, "record_drafts", wraps=planner.record_drafts) as recorded:
        generate(timed_as_a_large_model(llm), [ids(7)], SamplingParams(seed=0, max_tokens=120))
    forecast = [one for call in recorded.call_args_list for one in call.args[0] if one.depth][-1]
    is_model_free = (forecast.min_depths == 0) & (forecast.accept_probs > 0)
    assert is_model_free[:15].sum() < 15 <= is_model_free.sum()


def test_the_clock_reaches_the_planner_and_compiling_does_not():
    """On the timer's clock a step takes a second, and compiling a program takes an hour."""
    llm, clock = small_llm(tiny(), "auto"), mock.Mock()
    runner, costs = core_of(llm).runner, core_of(llm).scheduler.policy.planner.costs
    with (
        mock.patch.object(timer, "time", clock),
        mock.patch.object(runner, "execute_model", wraps=runner.execute_model) as launch,
        mock.patch.object(costs, "record", wraps=costs.record) as record,
    ):
        clock.perf_counter = lambda: launch.call_count + 3600.0 * len(runner.compiler)
        assert generate(llm, [ids(9)], greedy(40)) == generate(plain_llm(tiny()), [ids(9)], greedy(40))
    assert 0 < record.call_count < launch.call_count
    assert {call.args[1] for call in record.call_args_list} == {1}


@dataclasses.dataclass(frozen=True)
class Absorbing(spec.Ngram):
    def absorb(self, weights, state, requests, news):
        return state


def test_only_one_merged_proposer_may_absorb():
    with pytest.raises(ValueError, match="at most one absorbs"):
        spec.Merged.of([Absorbing(2), Absorbing(3)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "auto", "rejection_sample_method": "standard"}, "fixed length"),
        ({"method": "ngram", "adaptive": 1}, "adaptive must be True or False"),
        ({"method": "ngram", "share_between_requests": False}, "no meaning"),
        ({"method": "suffix", "model": "x"}, "no meaning"),
        ({"method": "auto", "quantization": "int8"}, "no meaning without a 'model'"),
        ({"method": "auto", "model": "x", "quantization": "fp8"}, "'fp8' is not supported"),
        ("automatic", "give a method such as 'auto'"),
    ],
)
def test_bad_keys_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tiny(), config)
