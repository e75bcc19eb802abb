"""Gemma 4's and Muse Glimmer's own drafters, against transformers' classes."""

import jax
import pytest
from safetensors.numpy import load_file

from sdjax import SamplingParams, spec
from sdjax.models import load_model
from tests.support.assistants import gemma_assistant, gemma_reference, muse_assistant, muse_reference, small_vocabulary
from tests.support.drafts import run_checking_drafts
from tests.support.helpers import (
    assert_idle,
    draft,
    generate,
    greedy,
    ids,
    reference_greedy,
    small_llm,
    timed_as_a_large_model,
    tiny,
)

SIZES = {"block_size": 4, "max_model_len": 96}


def drafter_for(family):
    target = small_vocabulary(family)
    if family == "muse_glimmer":
        return target, muse_assistant(), muse_reference(target, muse_assistant())
    folder = gemma_assistant(family, 8, clusters=family == "gemma4_e")
    return target, folder, gemma_reference(target, folder)


@pytest.mark.parametrize(
    ("family", "nodes", "options"),
    [
        ("gemma4", 7, {}),
        ("gemma4_e", 5, {"like_gpu": True}),
        ("gemma4_unified", None, {}),
        pytest.param(
            "gemma4",
            None,
            {"tensor_parallel_size": 2},
            marks=pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices"),
        ),
        ("muse_glimmer", 7, {}),
    ],
    ids=str,
)
@pytest.mark.matrix_except("gemma4-7-*")
def test_drafts_equal_those_of_transformers_beyond_the_window_and_after_a_prefix_hit(family, nodes, options):
    target, folder, reference = drafter_for(family)
    llm = small_llm(target, draft(folder, 3, num_tree_nodes=nodes), **SIZES, **options)
    prompts = [ids(45, vocab=8), ids(3, vocab=8)]
    params = [greedy(16), SamplingParams(seed=1, max_tokens=30)]
    for cached in (0, 44):
        results = run_checking_drafts(llm, reference, prompts, params)
        assert results[0].outputs[0].token_ids == reference_greedy(target, prompts[0], 16)
        assert results[0].num_cached_tokens == cached
    assert 0 < llm.spec_stats().num_accepted_tokens < llm.spec_stats().num_draft_tokens
    assert_idle(llm)


@pytest.mark.matrix
def test_gemmas_assistant_on_the_gpus_kernels_after_its_weights_have_been_replaced():
    target, folder, reference = drafter_for("gemma4_e")
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    llm = small_llm(target, draft(folder, 2, method="mtp", num_tree_nodes=3), kernels="triton", **SIZES, **sizes)
    tensors = load_file(f"{folder}/model.safetensors")
    llm.update_weights({name: 0 * value for name, value in tensors.items()}, draft=True)
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(tensors, draft=True)
    run_checking_drafts(llm, reference, [ids(29, vocab=8)], greedy(3))


@pytest.mark.matrix
def test_gemmas_assistant_conforms_and_serves_auto():
    target, folder, _ = drafter_for("gemma4")
    model = load_model(target)
    proposer, weights = spec.load_drafter(model, **draft(folder, 2, num_tree_nodes=4))
    assert spec.check_proposer(proposer, model, [ids(7, vocab=8) * 4], weights, max_tokens=10).num_accepted_tokens
    llm = timed_as_a_large_model(small_llm(target, {"method": "auto", "model": folder}, **SIZES))
    assert generate(llm, [ids(30, vocab=8)], greedy(40)) == [reference_greedy(target, ids(30, vocab=8), 40)]
    assert "GemmaAssistant" in llm.llm_engine.info.proposers and llm.spec_stats().num_accepted_tokens


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target", "config", "message"),
    [
        (lambda: tiny(), lambda: draft(gemma_assistant("gemma4")), "need a Gemma 4 target"),
        (lambda: tiny("gemma4", hidden_size=32), lambda: draft(gemma_assistant("gemma4")), "backbone_hidden_size"),
        (lambda: tiny("gemma4", head_dim=8), lambda: draft(gemma_assistant("gemma4")), "heads of 16, and the target 8"),
        (lambda: tiny(), lambda: draft(tiny(), method="mtp"), "takes a Gemma 4 assistant"),
    ],
)
def test_an_assistant_for_another_target_is_refused(target, config, message):
    with pytest.raises(ValueError, match=message):
        small_llm(target(), config())
