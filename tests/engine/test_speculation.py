"""Acceptance and its statistics. A broken drafter still gives the right text, so these are what would show it."""

from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sdjax import SamplingParams, SpecStats
from sdjax.bench.steps import _Filler
from sdjax.core import build
from tests.support.helpers import (
    copy_of,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    joined,
    ngram,
    reference_greedy,
    run,
    small_llm,
    tiny,
    with_tokenizer,
)


@pytest.mark.parametrize(
    ("bonus", "efficiency", "options"),
    [
        (True, 1.0, {}),
        (True, 1.0, {"async_scheduling": True}),
        (True, 1.0, {"like_gpu": True}),
        (False, 0.75, {}),
        (False, 0.75, {"like_gpu": True}),
    ],
    ids=str,
)
@pytest.mark.matrix_except("*-{}", "*async_scheduling*")
def test_the_target_as_its_own_draft_is_always_accepted(bonus, efficiency, options):
    llm = small_llm(tiny(), draft(tiny(), 3, disable_bonus_tokens=not bonus), **options)
    prompts = [ids(length) for length in (32, 70, 1, 33, 100, 16, 64, 5, 47)]
    lengths = [40, 7, 90, 2, 30, 1, 55, 18, 23]
    for values in ({"temperature": 0}, {"temperature": 1.3}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}):
        generate(llm, prompts, [SamplingParams(max_tokens=count, seed=count, **values) for count in lengths])
        stats = llm.spec_stats(reset=True)
        llm.reset_prefix_cache()
        assert (stats.draft_acceptance_rate, stats.system_efficiency) == (1.0, efficiency)
        assert stats.num_drafts == stats.num_steps > 60


def test_statistics_of_a_run_worked_out_from_transformers():
    prompt, drafter = ids(9), tiny(noise=0.1)
    text, depths = reference_greedy(tiny(), prompt, 44), []
    length = 1
    while length < 40:
        guess = reference_greedy(drafter, prompt + text[:length], 3)
        depths.append(next((i for i in range(3) if guess[i] != text[length + i]), 3))
        length += depths[-1] + 1
    for async_scheduling in (False, True):
        llm = small_llm(tiny(), draft(drafter), async_scheduling=async_scheduling)
        (result,) = run(llm, [prompt], greedy(40))
        assert result.metrics.spec_token_acceptance_counts == [sum(depth >= i for depth in depths) for i in range(4)]
        assert llm.spec_stats(reset=True) == SpecStats(
            len(depths), 3 * len(depths), sum(depths), length - 1, len(depths)
        )
        assert llm.spec_stats() == SpecStats()


@pytest.mark.parametrize("stated", [False, True])
def test_drafting_ends_at_the_drafters_context_for_that_request_alone(stated):
    config = draft(tiny(), 4, max_model_len=32) if stated else draft(tiny(max_position_embeddings=32), 4)
    prompts = [ids(8), ids(22), ids(100)]
    results = run(small_llm(tiny(), config), prompts, greedy(21))
    assert [result.outputs[0].token_ids for result in results] == [reference_greedy(tiny(), p, 21) for p in prompts]
    assert [result.metrics.spec_token_acceptance_counts for result in results] == [[4] * 5, [2] * 5, [0] * 5]


def test_a_request_can_turn_drafting_off():
    results = run(small_llm(tiny(), draft(tiny())), [ids(8)] * 2, [greedy(21), greedy(21, speculate=False)])
    assert [result.metrics.spec_token_acceptance_counts for result in results] == [[5] * 4, [0] * 4]
    assert results[0].outputs == results[1].outputs


@pytest.mark.parametrize("like_gpu", [False, True])
def test_drafting_pauses_under_load_and_catches_up_afterwards(like_gpu):
    llm = small_llm(tiny(), draft(tiny(), disable_by_batch_size=2), like_gpu)
    stream = llm.stream({"prompt_token_ids": ids(8)}, greedy(200))
    chunks = [next(stream) for _ in range(3)]
    assert llm.spec_stats().num_drafts == 2
    short = run(llm, [ids(20, seed) for seed in range(4)], greedy(25))  # long enough to need two chunks of catching up
    assert all(result.metrics.spec_token_acceptance_counts == [0] * 4 for result in short)
    assert llm.spec_stats(reset=True).num_drafts <= 4  # those that were under way
    assert joined([*chunks, *stream]).token_ids == reference_greedy(tiny(), ids(8), 200)
    stats = llm.spec_stats()
    assert stats.draft_acceptance_rate == 1
    assert stats.num_drafts >= stats.num_steps - 4 > 25


def test_with_speculation_off_no_drafter_is_built_or_traced(compilations):
    with mock.patch.object(build, "choose_drafter", wraps=build.choose_drafter) as choose:
        llm = small_llm(tiny())
        llm.warmup(use_tqdm=False)
        (result,) = run(llm, [ids(8)], greedy())
        runner, traced = core_of(llm).runner, set(compilations)
        assert (choose.call_count, runner.programs.proposer, runner.drafter.nbytes) == (0, None, 0)
        assert core_of(small_llm(tiny(), draft(tiny()))).runner.drafter.nbytes == runner.target.nbytes
        assert choose.call_count == 1
    assert traced == {
        f"jit(sdjax_{name})"
        for name in ("allocate", "admit", "admit_processors", "put_masks", "score", "accept", "logprobs")
    }
    assert result.metrics.spec_token_acceptance_counts is None
    assert llm.spec_stats() == SpecStats(num_steps=23)
    assert llm.spec_stats().tokens_per_step == 1


def test_a_lookup_that_finds_nothing_costs_no_rows():
    llm = small_llm(tiny(), ngram(prompt_lookup_min=4), async_scheduling=False)
    runner = core_of(llm).runner
    with mock.patch.object(runner, "execute_model", wraps=runner.execute_model) as launch:
        generate(llm, [ids(8)], greedy(6))
    assert [call.args[0].scheduled[0].tokens for call in launch.call_args_list] == [8, 1, 1, 1, 1, 1]


def overflowing(destination):
    tensors = load_file(f"{tiny()}/model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"] *= np.float32(5e4)
    save_file(tensors, f"{copy_of(tiny(), destination)}/model.safetensors")
    return str(destination)


@pytest.mark.matrix
def test_nan_in_the_draft_model_does_no_harm(tmp_path):
    llm, plain = (small_llm(tiny(), config, dtype="float16") for config in (draft(overflowing(tmp_path)), None))
    for params in (greedy(12), SamplingParams(seed=0, max_tokens=12)):
        assert generate(llm, [ids(20)], params) == generate(plain, [ids(20)], params)
    assert llm.spec_stats().num_drafts > 15


def test_nan_in_the_target_is_reported_and_not_emitted(tmp_path, caplog):
    (result,) = run(small_llm(overflowing(tmp_path), dtype="float16"), [ids(20)], greedy())
    assert (result.outputs[0].finish_reason, result.outputs[0].token_ids) == ("abort", [])
    assert "not finite" in caplog.text
    assert len(generate(small_llm(tmp_path, dtype="bfloat16"), [ids(20)], greedy())[0]) == 24


@pytest.mark.parametrize("kernels", ["auto", "reference", "triton"])
@pytest.mark.matrix_except("auto", "reference")
def test_a_token_that_overflows_spoils_none_before_it(kernels, tmp_path):
    """Neither as a rejected draft, nor through a page that its request leaves in the prefix cache."""
    tensors = load_file(f"{tiny()}/model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.inf  # the token that _Filler drafts
    save_file(tensors, f"{copy_of(tiny(), tmp_path)}/model.safetensors")
    llm = small_llm(tmp_path, {"proposer": _Filler(3)}, kernels=kernels, max_num_seqs=1, max_num_batched_tokens=6)
    assert run(llm, [[*ids(16), 0]], greedy(6))[0].outputs[0].finish_reason == "abort"
    (result,) = run(llm, [[*ids(16), 5]], greedy(6))
    assert (result.outputs[0].token_ids, result.num_cached_tokens) == (reference_greedy(tiny(), [*ids(16), 5], 6), 16)
    assert llm.spec_stats().num_drafts == 5


def test_a_draft_model_with_another_tokenizer_is_refused():
    target, other = with_tokenizer(tiny()), with_tokenizer(tiny(), reverse=True)
    with pytest.raises(ValueError, match=f"{other}.*{target}"):
        small_llm(target, draft(other))
    small_llm(target, draft(with_tokenizer(tiny(seed=1))))
