"""Models with recurrent layers. `test_families.py` has their text, plain and with a tree."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax import SamplingParams, spec
from sdjax.config import Options
from sdjax.core.build import EngineConfig
from sdjax.models import Checkpoint, load_model
from sdjax.ops.backend import choose_backend
from tests.support.assistants import trained_mtp_head, with_mtp_head
from tests.support.drafts import run_checking_drafts
from tests.support.helpers import (
    assert_idle,
    assert_same_output,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    plain_llm,
    reference_greedy,
    reference_logits,
    run,
    shared_llm,
    small_llm,
    timed_as_a_large_model,
    tiny,
)

SIZES = {"max_model_len": 192, "block_size": 8}


def hybrid(**changes):
    return tiny("qwen3_5", **changes)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.matrix
def test_with_itself_as_the_draft_a_chain_is_always_accepted_wherever_chunks_end(family):
    llm = small_llm(tiny(family), draft(tiny(family), 5), max_num_batched_tokens=13, **SIZES)
    prompts = [ids(length) for length in (1, 2, 3, 14, 41)]
    for core_of(llm).async_scheduling in (False, True):
        assert generate(llm, prompts, greedy(25)) == [reference_greedy(tiny(family), one, 25) for one in prompts]
    assert llm.spec_stats().num_accepted_tokens > 100 and llm.spec_stats().draft_acceptance_rate == 1
    assert_idle(llm)


@pytest.mark.matrix
def test_a_hybrid_draft_models_wide_trees_are_those_of_transformers():
    target, folder = tiny(vocab_size=8), hybrid(vocab_size=8)
    llm = small_llm(target, draft(folder, 5, num_tree_nodes=40), max_num_batched_tokens=64, **SIZES)
    run_checking_drafts(llm, lambda text, path: reference_logits(folder, text + path)[-1], [ids(9, vocab=8)], greedy(6))


@pytest.mark.matrix
def test_a_tree_of_63_nodes_on_a_hybrid_target():
    config = draft(hybrid(noise=0.1), 6, num_tree_nodes=63)
    llm = small_llm(hybrid(), config, max_num_seqs=2, max_num_batched_tokens=128, **SIZES)
    prompts = [ids(9), ids(20)]
    assert generate(llm, prompts, greedy(100)) == [reference_greedy(hybrid(), one, 100) for one in prompts]
    assert llm.spec_stats().num_accepted_tokens > 20


@pytest.mark.quick
def test_later_turns_and_other_choices_share_a_saved_state_and_write_what_a_cold_engine_does():
    llm, history = shared_llm(hybrid(), draft(hybrid(noise=0.05), num_tree_nodes=7), **SIZES), ids(60)
    params = SamplingParams(seed=0, max_tokens=12, logprobs=1, n=3)
    last_prompt = 0
    for turn in range(3):
        (result,), (expected,) = (run(engine, [history], params) for engine in (llm, plain_llm(hybrid())))
        for got, wanted in zip(result.outputs, expected.outputs, strict=True):
            assert_same_output(got, wanted)
        assert result.num_cached_tokens == max(0, last_prompt - 6) // 8 * 8
        last_prompt = len(history)
        history = history + result.outputs[0].token_ids + ids(9, turn)
    assert llm.spec_stats().num_accepted_tokens


def test_choices_read_their_prompt_once_and_prompts_save_a_state_where_they_part():
    llm, stem = shared_llm(hybrid(), draft(hybrid(noise=0.05), num_tree_nodes=7), **SIZES), ids(46)
    assert [result.num_cached_tokens for result in run(llm, [stem] * 3, greedy(2))] == [0, 40, 40]
    prompts = [stem[:27] + ids(20, seed) for seed in range(3)]
    results = run(llm, prompts, greedy(8))
    assert [result.num_cached_tokens for result in results] == [0, 24, 24]
    assert [one.outputs[0].token_ids for one in results] == [reference_greedy(hybrid(), one, 8) for one in prompts]


def test_as_many_chats_as_states_take_turns_though_each_turn_rewrites_the_last_prompts_end():
    llm = shared_llm(hybrid(), draft(hybrid(noise=0.05), num_tree_nodes=7), **SIZES)
    chats = [ids(33, seed) for seed in range(4)]
    for turn, cached in enumerate([0, 24, 48, 72]):
        for index, chat in enumerate(chats):
            (result,) = run(llm, [chat], greedy(12))
            assert result.num_cached_tokens == cached
            kept = chat[:-3] + ids(3) if index % 2 else chat
            chats[index] = kept + result.outputs[0].token_ids + ids(12, turn)


def test_the_cache_that_is_made_anew_after_the_baseline_still_fits_the_drafter():
    llm = small_llm(hybrid(), draft(hybrid(), 5), max_num_batched_tokens=13, **SIZES)
    with llm.llm_engine.without_drafter():
        core_of(llm).restart()
        generate(llm, [ids(3)], greedy(2))
    assert generate(llm, [ids(3)], greedy(25)) == [reference_greedy(hybrid(), ids(3), 25)]
    assert llm.spec_stats().draft_acceptance_rate == 1


@pytest.mark.quick
def test_commit_leaves_the_state_of_plain_decoding_at_a_stop_inside_an_accepted_run():
    model, prompt = load_model(hybrid()), ids(6)
    text = reference_greedy(hybrid(), prompt, 6)

    def final_states(proposer):
        cache, requests, _ = spec.start(model, [prompt], greedy(20, stop_token_ids=[text[3]]), proposer)
        step = jax.jit(one_step)
        while not requests.done[0]:
            cache, requests = step(model, cache, requests)
            if proposer:
                drafted = requests.draft.replace(tokens=np.array([text[1:]], np.int32), count=np.array([5], np.int32))
                requests = requests.replace(draft=drafted)
        assert requests.length[0] == len(prompt) + 4
        return [(state.states.data, state.raw) for state in cache.layers[::2]]

    for got, expected in zip(*map(jax.tree.leaves, (final_states(spec.Ngram(5)), final_states(None))), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


def one_step(model, cache, requests):
    batch = spec.make_batch(requests, 8)
    logits, _, cache = spec.score(model, cache, batch)
    return spec.commit(cache, requests, spec.accept(logits, batch.step, requests))


@pytest.mark.parametrize(("family", "nodes", "like_gpu"), [("qwen3_5", 7, True), ("qwen3_5_moe", None, False)])
@pytest.mark.matrix_except("qwen3_5_moe-*")
def test_the_mtp_heads_drafts_equal_transformers_layers_after_rejections_and_a_prefix_hit(family, nodes, like_gpu):
    folder, reference = with_mtp_head(family)
    config = {"method": "mtp", "num_speculative_tokens": 3, "num_tree_nodes": nodes}
    llm, prompts = small_llm(folder, config, like_gpu, **SIZES), [ids(46, vocab=8), ids(3, vocab=8)]
    for cached in (0, 40):
        results = run_checking_drafts(llm, reference, prompts, [greedy(10), SamplingParams(seed=1, max_tokens=20)])
        assert results[0].outputs[0].token_ids == reference_greedy(folder, prompts[0], 10)
        assert results[0].num_cached_tokens == cached
    assert 0 < llm.spec_stats().num_accepted_tokens < llm.spec_stats().num_draft_tokens

    tensors = load_file(f"{folder}/model.safetensors")
    llm.update_weights({name: 0 * value for name, value in tensors.items()})
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(tensors)
    run_checking_drafts(llm, reference, prompts[1:], greedy(5))


@pytest.mark.matrix
def test_a_trained_mtp_head_is_accepted_far_more_often_than_an_untrained_one():
    """The head learns in torch, from the text that the target writes."""
    folder, _ = with_mtp_head("qwen3_5", 256)
    llm = small_llm(folder, {"method": "mtp", "num_speculative_tokens": 1}, **SIZES)
    prompts = [ids(4, seed) for seed in range(8)]
    texts = [prompt + output for prompt, output in zip(prompts, generate(llm, prompts, greedy(24)), strict=True)]
    untrained = llm.spec_stats(reset=True).draft_acceptance_rate
    llm.update_weights(trained_mtp_head(folder, texts))
    generate(llm, prompts, greedy(24))
    assert untrained < 0.1 < 0.8 < llm.spec_stats().draft_acceptance_rate


@pytest.mark.parametrize(("name", "last"), [("mtp.fc.weight", "MTP"), ("lm_head.weight", "Recycle")])
def test_auto_learns_of_the_head_from_the_index_before_any_shard_is_there(name, last, tmp_path):
    shutil.copy(f"{with_mtp_head('qwen3_5')[0]}/config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: "later.safetensors"}}))
    options, checkpoint = Options.parse({"model": tmp_path, "speculative_config": "auto"}), Checkpoint(tmp_path)
    engine_config = EngineConfig.of(options, checkpoint, checkpoint.config(), choose_backend())
    assert type(engine_config.proposer.source_proposers[-1]).__name__ == last


@pytest.mark.matrix
def test_auto_finds_the_head_and_a_checkpoint_loads_with_it_or_without():
    folder, prompt = with_mtp_head("qwen3_5")[0], ids(9, vocab=8)
    llm = timed_as_a_large_model(small_llm(folder, "auto", **SIZES))
    assert llm.llm_engine.info.proposers == ("Suffix", "Recycle", "MTP")
    assert generate(llm, [prompt], greedy(40)) == [reference_greedy(folder, prompt, 40)]
    assert llm.spec_stats().num_accepted_tokens
    assert small_llm(hybrid(vocab_size=8), "auto", **SIZES).llm_engine.info.proposers == ("Suffix", "Recycle")
    small_llm(folder, **SIZES).update_weights(load_file(f"{folder}/model.safetensors"))
    with pytest.raises(ValueError, match=r"one layer of mtp\.\* tensors"):
        small_llm(hybrid(vocab_size=8), {"method": "qwen3_next_mtp"})
