"""On the four host devices that conftest.py asks for, or on four GPUs."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax import LLM, SamplingParams
from sdjax.ops.backend import Backend, choose_backend, make_mesh
from sdjax.ops.sharded import make_sharded
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import (
    assert_same_logprobs,
    assert_same_output,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    plain_llm,
    reference_greedy,
    repetitive,
    run,
    small_llm,
    tiny,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

PROMPTS = [ids(45), repetitive(20), ids(3)]  # the first takes two chunks


def bytes_by_device(arrays):
    held = collections.Counter()
    for array in jax.tree.leaves(arrays):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return list(held.values())


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("by_inputs", [False, True])
def test_a_sharded_matrix_is_the_matrix(quantized, by_inputs):
    rng, backend = np.random.default_rng(0), Backend(jax.default_backend(), choose_backend().kernels, make_mesh(4))
    parts = [rng.normal(size=(size, 24)).astype(np.float32) for size in ((10,) if by_inputs else (10, 7))]
    matrix = make_sharded(parts, np.dtype("float32"), backend, quantized, by_inputs)
    matrix = jax.tree.map(lambda x: x if len(x.devices()) > 1 else jax.device_put(x, backend.placement()), matrix)
    parts[-1] = parts[-1] * 2
    matrix = matrix.with_rows(sum(map(len, parts[:-1])), jnp.asarray(parts[-1]))
    whole, x = np.concatenate(parts), rng.normal(size=(3, 24)).astype(np.float32)
    dense, product = jax.jit(lambda matrix: (matrix.dense(), matrix.apply(x)))(matrix)
    np.testing.assert_allclose(dense, whole, atol=0.03 * quantized)
    np.testing.assert_allclose(product, x @ np.asarray(dense).T, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "size", "options"), [("qwen2", 4, {}), ("qwen3", 2, {"like_gpu": True, "kernels": "reference"})]
)
@pytest.mark.matrix_except("qwen2-*")
def test_it_writes_what_one_device_writes_and_moves_no_weights(family, size, options):
    folder = tiny(family, vocab_size=259)
    config = draft(tiny(family, noise=0.1, vocab_size=259), num_tree_nodes=6, draft_tensor_parallel_size=size)
    llm = small_llm(folder, config, tensor_parallel_size=size, **options)
    params = [greedy(prompt_logprobs=1), SamplingParams(seed=1, top_p=0.9, logprobs=2), greedy(repetition_penalty=1.3)]
    results = run(llm, PROMPTS, params)
    assert results[0].outputs[0].token_ids == reference_greedy(folder, PROMPTS[0], 24)
    for got, expected in zip(results, run(plain_llm(folder), PROMPTS, params), strict=True):
        assert_same_output(got.outputs[0], expected.outputs[0])
        assert_same_logprobs(got.prompt_logprobs, expected.prompt_logprobs)
    assert llm.spec_stats().num_accepted_tokens > 10

    runner = core_of(llm).runner
    for (name, *_), program in runner.compiler._executables.items():
        found = re.findall(
            r"= (.*?) (all-\w+?|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", program.as_text()
        )
        if name == "score":  # and one for the embedding
            assert [kind for _, kind in found] == ["all-reduce"] * (2 * 2 + 1)
        for shape, kind in found:  # only logits are gathered
            assert kind == "all-reduce" or re.search(r"[\[,]260[,\]]", shape), (name, shape, kind)


def test_a_device_holds_its_share():
    folder = tiny(hidden_size=512, intermediate_size=1024, num_attention_heads=8, num_key_value_heads=4)
    single, split = (core_of(small_llm(folder, tensor_parallel_size=size)).runner for size in (1, 4))
    for part in (lambda runner: runner.target.arrays, lambda runner: runner.state.cache):
        (whole,) = bytes_by_device(part(single))
        assert bytes_by_device(part(split)) == pytest.approx([whole / 4] * 4, rel=0.02)


@pytest.mark.matrix
def test_int8_sleep_and_updates_work_with_a_drafter_on_every_device(compilations):
    folder, other, options = tiny("qwen2"), tiny("qwen2", seed=1), {"quantization": "int8"}
    llm = small_llm(folder, {"method": "auto", "model": folder, "adaptive": False}, tensor_parallel_size=4, **options)
    single = small_llm(folder, **options)
    expected = generate(single, PROMPTS, greedy())
    assert generate(llm, PROMPTS, greedy()) == expected
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert generate(llm, PROMPTS, greedy()) == expected
    tensors = load_file(f"{other}/model.safetensors")
    single.update_weights(tensors)
    llm.update_weights(tensors)
    llm.update_weights({name: jnp.asarray(value) for name, value in tensors.items()}, draft=True)
    llm.spec_stats(reset=True)
    assert expected != generate(single, PROMPTS, greedy())
    expected, before = generate(single, PROMPTS, greedy()), len(compilations)
    assert generate(llm, PROMPTS, greedy()) == expected
    assert len(compilations) == before
    assert llm.spec_stats().tokens_per_step > 3


@pytest.mark.parametrize(("method", "size"), list(zip(LAYOUTS, [4, 1, 1, 4, 4], strict=True)))
@pytest.mark.matrix
def test_a_head_drafts_what_it_drafts_on_one_device(method, size):
    config, drafts = draft(head(method, LAYOUTS[method][1], tiny()).folder), []
    for target_size, draft_size in ((1, 1), (4, size)):
        llm = small_llm(tiny(), config | {"draft_tensor_parallel_size": draft_size}, tensor_parallel_size=target_size)
        stream = llm.stream({"prompt_token_ids": PROMPTS[0]}, greedy())
        assert [next(stream).outputs[0].token_ids[0] for _ in range(2)] == reference_greedy(tiny(), PROMPTS[0], 2)
        runner = core_of(llm).runner
        drafts.append(jax.device_get(runner.state.rows).unpack(runner.programs.row_format).draft)
        stream.close()
    assert drafts[0].count.tolist() == drafts[1].count.tolist() == [3, 0, 0, 0]
    assert drafts[0].tokens[0].tolist() == drafts[1].tokens[0].tolist()
    np.testing.assert_allclose(drafts[0].probs[0], drafts[1].probs[0], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, r"use one of \[1, 2, 4\]"),
        ({"tensor_parallel_size": 64}, "needs that many devices"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"tensor_parallel_size": 4, "speculative_config": draft("any", draft_tensor_parallel_size=2)}, "must be 1 or"),
    ],
)
def test_a_size_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny(), skip_tokenizer_init=True, **options)
