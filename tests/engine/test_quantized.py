"""Quantised weights and the fp8 cache in a whole engine."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sdjax import SamplingParams
from sdjax.models import load_model
from tests.support.assistants import with_mtp_head
from tests.support.exports import exported
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import (
    copy_of,
    draft,
    generate,
    greedy,
    ids,
    quick_among,
    reference_greedy,
    reference_logits,
    repetitive,
    run,
    small_llm,
    tiny,
)


@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("mixed", "llama", {}),
        ("awq", "qwen2", {"like_gpu": True, "kernels": "reference"}),
        ("W4A16_ASYM", "llama", {"tensor_parallel_size": 2}),
        ("FP8_DYNAMIC", "qwen3_5_moe", {"tensor_parallel_size": 2}),
    ],
)
@pytest.mark.matrix_except("mixed-*")
def test_an_export_writes_what_transformers_does_with_drafts_and_after_sleep(name, family, options):
    if jax.local_device_count() < options.get("tensor_parallel_size", 1):
        pytest.skip("needs more devices")
    folder, decoded = exported(tiny(family), name)
    llm = small_llm(folder, draft(tiny(family), num_tree_nodes=5, quantization="int4"), **options)
    expected = [reference_greedy(decoded, ids(40), 24)]
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert generate(llm, [ids(40)], greedy()) == expected
    assert llm.spec_stats().num_accepted_tokens
    with pytest.raises(ValueError, match=r"update_weights cannot change a pre-quantised checkpoint.*_proj"):
        llm.update_weights({"model.norm.weight": np.ones(64, np.float32)})
    assert generate(llm, [ids(40)], greedy()) == expected


def rounded_copy(folder, destination):
    model = load_model(folder, dtype="float32", quantization="int4")
    tensors = jax.device_get(jax.jit(type(model).tensors)(model))
    save_file(tensors, f"{copy_of(folder, destination)}/model.safetensors")
    return str(destination)


def test_an_int4_model_takes_new_weights_and_keeps_them_over_sleep(tmp_path):
    llm = small_llm(tiny("qwen2"), "auto", quantization="int4")
    for seed in (0, 1):
        if seed:
            llm.update_weights(load_file(f"{tiny('qwen2', seed)}/model.safetensors"))
            llm.sleep()
            llm.wake_up()
        folder = rounded_copy(tiny("qwen2", seed), tmp_path / str(seed))
        assert generate(llm, [ids(40)] * 2, greedy()) == [reference_greedy(folder, ids(40), 24)] * 2


@pytest.mark.parametrize("method", [*LAYOUTS, "mtp"])
@pytest.mark.matrix
def test_every_drafter_runs_in_four_bits_beside_an_fp8_cache(method):
    """The vocabulary is so small, and the shared noise so strong, that a random head is sometimes right."""
    if method == "mtp":
        target, config = with_mtp_head("qwen3_5")[0], {"method": "mtp", "num_speculative_tokens": 3}
    else:
        target = tiny(vocab_size=8, num_hidden_layers=4)
        config = draft(head(method, LAYOUTS[method][0], target).folder)
    llm = small_llm(target, config | {"quantization": "int4"}, quantization="int4", kv_cache_dtype="fp8")
    params = [SamplingParams(seed=0, temperature=8, max_tokens=48, speculate=on) for on in (True, False)]
    drafted, plain = generate(llm, [ids(20, vocab=8)] * 2, params)
    assert drafted == plain
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.parametrize("family", quick_among(["llama", "gemma4_e"], "llama"))
@pytest.mark.matrix_except("llama")
def test_the_fp8_cache_holds_twice_the_tokens_and_stays_close(family):
    sizes = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**17, "max_model_len": 64, "dtype": "bfloat16"}
    llms = [small_llm(tiny(family), kv_cache_dtype=kind, max_num_seqs=32, **sizes) for kind in ("auto", "fp8")]
    usual, halved = (llm.llm_engine.info for llm in llms)
    assert usual.kv_bytes_read(50) == 2 * halved.kv_bytes_read(50)
    assert halved.kv_cache_tokens >= 32 / 17 * usual.kv_cache_tokens - 16  # A head of 16 has one byte for its scale.

    (result,) = run(llms[1], [repetitive(50)], greedy(1, prompt_logprobs=0))
    got = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], repetitive(50)[1:], strict=True)]
    expected = jax.nn.log_softmax(reference_logits(tiny(family), repetitive(50)))[np.arange(49), repetitive(50)[1:]]
    assert np.abs(np.array(got) - expected).mean() < 0.15


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_fp8_caches_error_does_not_depend_on_the_size_of_keys_or_values(kernels):
    """Each scale changes nothing of the model: the next matrix undoes it."""
    llm, prompt = small_llm(tiny(), kv_cache_dtype="fp8", kernels=kernels), ids(200)
    expected = jax.nn.log_softmax(reference_logits(tiny(), prompt))[np.arange(199), prompt[1:]]
    tensors, errors = load_file(f"{tiny()}/model.safetensors"), []
    for scale in (1, 1 / 1024, 1 / 100, 3, 700, 4096):
        factors = {"k_proj": scale, "q_proj": 1 / scale, "v_proj": scale, "o_proj": 1 / scale}
        llm.update_weights({name: one * factors.get(name.split(".")[-2], 1) for name, one in tensors.items()})
        (result,) = run(llm, [prompt], greedy(1, prompt_logprobs=0))
        got = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
        errors.append(np.abs(np.array(got) - expected).mean())
    assert max(errors) < min(1.5 * min(errors), 0.15), errors


@pytest.mark.matrix
def test_the_gpu_kernels_run_an_export_with_an_fp8_cache_and_a_tree():
    folder = exported(tiny(num_hidden_layers=1), "W4A16")[0]
    config = {"method": "recycle", "num_speculative_tokens": 2, "num_tree_nodes": 4}
    llms = [small_llm(folder, config, kernels=kernels, kv_cache_dtype="fp8") for kernels in ("triton", "auto")]
    interpreted, usual = ([generate(llm, [ids(9)], greedy(6)) for _ in range(2)] for llm in llms)
    assert interpreted == usual
    assert (llms[0].llm_engine.info.kernels, llms[0].llm_engine.info.disabled_kernels) == ("triton", set())
    assert llms[0].spec_stats().num_accepted_tokens
