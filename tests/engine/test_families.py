"""Each family in the engine, against transformers. `tests/models/test_decoder.py` has their logits."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax.models import Checkpoint, load_model
from tests.support.helpers import (
    FAMILIES,
    assert_idle,
    copy_of,
    draft,
    generate,
    greedy,
    ids,
    quick_among,
    reference_greedy,
    reference_logits,
    reference_model,
    run,
    small_llm,
    tiny,
    with_tokenizer,
)

PROMPTS = [ids(70), ids(70)[:50] + ids(9), ids(3)]  # The windows are of 24 tokens.
SIZES = {"max_model_len": 128, "block_size": 8}


def assert_writes_as_transformers(llm, folder, params):
    results = run(llm, PROMPTS, params)
    assert [one.outputs[0].token_ids for one in results] == [reference_greedy(folder, one, 30) for one in PROMPTS]
    assert_idle(llm)
    return results


@pytest.mark.parametrize("family", quick_among(FAMILIES, "gemma4_moe"))
@pytest.mark.matrix_except("gemma4_moe", "qwen3_5")
def test_text_and_logprobs_cold_and_cached_plain_and_with_a_tree(family):
    folder = tiny(family)
    llm = small_llm(folder, draft(tiny(family, noise=0.05), num_tree_nodes=7), **SIZES)
    for speculate in (False, True):
        llm.reset_prefix_cache()
        for cached in (0, 64):
            first, *_ = assert_writes_as_transformers(llm, folder, greedy(30, speculate=speculate, logprobs=0))
            assert first.num_cached_tokens == cached
            output = first.outputs[0]
            expected = jax.nn.log_softmax(reference_logits(folder, PROMPTS[0] + output.token_ids)[69:-1]).max(1)
            logprobs = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
            np.testing.assert_allclose(logprobs, expected, atol=1e-3)
    assert 0 < llm.spec_stats().num_accepted_tokens < llm.spec_stats().num_draft_tokens


@pytest.mark.parametrize("family", ["gemma4_moe", "gemma4_e", "muse_glimmer", "qwen3_5", "gpt_oss"])
@pytest.mark.matrix
def test_the_gpus_kernels_and_flow(family):
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16, "block_size": 4}
    config = {"method": "recycle", "num_speculative_tokens": 2, "num_tree_nodes": 3}
    llm = small_llm(tiny(family), config, like_gpu=True, kernels="triton", **sizes)
    assert (llm.llm_engine.info.kernels, llm.llm_engine.info.disabled_kernels) == ("triton", set())
    for _ in range(2):  # The second time, the drafter knows the text.
        assert generate(llm, [ids(29)], greedy(6)) == [reference_greedy(tiny(family), ids(29), 6)]
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_has_transformers_name(family):
    model = load_model(tiny(family), kernels="reference")
    theirs = {model.own_name(name): value for name, value in reference_model(tiny(family)).state_dict().items()}
    theirs.pop(None, None)
    assert model.tensor_shapes() == {name: tuple(value.shape) for name, value in theirs.items()}
    assert sorted(model.places()) == sorted(theirs)
    for name, (place,) in model.places().items():
        place.layer.assign(place.name, np.zeros(theirs[name].shape), model.dtype)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gemma4_e", "gpt_oss"])
@pytest.mark.matrix_except("qwen3_moe")
def test_updates_take_the_names_of_files_and_of_modules_after_a_level_2_sleep(family):
    """Qwen's files hold each expert apart, Granite's have older names, and Gemma's have a wrapper's."""
    llm, other = small_llm(tiny(family), **SIZES), tiny(family, seed=1)
    llm.update_weights(load_file(f"{other}/model.safetensors"))
    assert_writes_as_transformers(llm, other, greedy(30))
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights({name: value.numpy() for name, value in reference_model(tiny(family)).state_dict().items()})
    assert_writes_as_transformers(llm, tiny(family), greedy(30))
    if family == "qwen3_moe":
        with pytest.raises(ValueError, match=r"experts\.0\.up_proj\.weight is missing"):
            llm.update_weights({"model.layers.0.mlp.experts.0.gate_proj.weight": np.zeros((40, 64))})


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    ("family", "size"),
    [("gemma4_moe", 4), ("granitemoe", 2), ("gemma4_e", 2), ("muse_glimmer", 2), ("qwen3_5_moe", 2), ("gpt_oss", 4)],
)
@pytest.mark.matrix
def test_tensor_parallelism(family, size):
    config = {"method": "recycle", "num_speculative_tokens": 2, "num_tree_nodes": 3}
    llm = small_llm(tiny(family, seed=1), config, tensor_parallel_size=size, **SIZES)
    llm.update_weights(load_file(f"{tiny(family)}/model.safetensors"))
    for _ in range(2):  # The second time, the drafter knows the text.
        assert_writes_as_transformers(llm, tiny(family), greedy(30))
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "not supported; the supported ones are .*Gemma4ForCausalLM.*SmolLM3"),
        ("gemma4_e", {"text_config": None}, "text_config must be an object"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4", {"num_kv_shared_layers": 1}, "leaves no full_attention layer"),
        ("granitemoe", {"num_experts_per_tok": 7}, "cannot choose 7 of 6 experts"),
        ("gpt_oss", {"swiglu_limit": 0.0}, "swiglu_limit must be positive"),
        ("granite", {"logits_scaling": 0.0}, "logits_scaling must be positive"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive integer"),
        ("smollm3", {"no_rope_layers": [1]}, "num_hidden_layers=2, but other fields describe 1"),
    ],
)
def test_what_a_family_cannot_run_is_refused_by_name(family, fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Checkpoint(copy_of(tiny(family), tmp_path, **fields)).config()


@pytest.mark.quick
def test_a_wrapper_takes_overrides_and_eos_from_its_text_model_and_refuses_images():
    overrides = {"sliding_window": 7, "text_config": {"eos_token_id": 5}}
    checkpoint = Checkpoint(tiny("gemma4_e"), overrides=overrides)
    assert (checkpoint.config().windows, checkpoint.eos_ids()) == ((7, None, 7, None), {5})
    llm = small_llm(with_tokenizer(tiny("gemma4_e")), **SIZES)
    with pytest.raises(ValueError, match="'image_url' is not supported"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}])
    with pytest.raises(ValueError, match="multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})


@pytest.mark.parametrize("family", ["granitemoe", "gemma4_moe", "gpt_oss"])
def test_int8_experts_stay_near_the_floats(family):
    tokens = np.array([ids(60)])
    logits = np.asarray(jax.jit(lambda model: model(tokens))(load_model(tiny(family), quantization="int8")))[0]
    exact = reference_logits(tiny(family), ids(60))
    assert 0 < np.median(np.abs(logits - exact)) < 0.1 * exact.std()


@pytest.mark.parametrize("family", ["mistral", "gemma4"])
@pytest.mark.parametrize("tokens", [100, 200])
def test_a_pool_of_about_one_window_serves_every_length_that_the_engine_takes(family, tokens):
    folder = tiny(family, sliding_window=128)
    pool = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": tokens * 512}
    llm = small_llm(folder, **pool)
    length = llm.llm_engine.model_config.max_model_len
    assert length >= 0.9 * tokens
    for prompt in (ids(length)[: length // 2], ids(length)[:-2]):
        assert generate(llm, [prompt], greedy(2)) == [reference_greedy(folder, prompt, 2)]
    assert len(generate(llm, [ids(20)], greedy(length - 20))[0]) == length - 20
    assert_idle(llm)
    if tokens < 128:
        with pytest.raises(ValueError, match="the pool holds"):
            small_llm(folder, max_model_len=200, **pool)
