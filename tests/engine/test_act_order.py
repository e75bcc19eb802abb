"""Checkpoints whose groups of inputs are scattered, in an engine: against transformers on the decoded weights."""

import jax
import numpy as np
import pytest

from sdjax.bench.estimate import Estimate
from sdjax.lora.request import LoRARequest
from sdjax.ops.quant.permuted import PermutedMatrix
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform.gpu_specs import GPU_SPECS
from tests.support.adapters import adapter, peft_logits
from tests.support.exports import exported
from tests.support.helpers import core_of, draft, generate, greedy, ids, reference_greedy, small_llm, tiny


def permuted(model):
    leaves = jax.tree.leaves(model, is_leaf=lambda value: isinstance(value, PermutedMatrix))
    return [leaf for leaf in leaves if isinstance(leaf, PermutedMatrix)]


@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"kernels": "triton"}], ids=["sharded", "triton"])
@pytest.mark.matrix_except("sharded")
def test_dense_layers_and_experts_stay_packed_and_give_transformers_text(options):
    folder, decoded = exported(tiny("qwen3_moe", moe_intermediate_size=64, num_hidden_layers=2), "gptq_act_order")
    llm = small_llm(folder, draft(folder) if "kernels" not in options else None, **options)
    assert generate(llm, [ids(9)], greedy(6)) == [reference_greedy(decoded, ids(9), 6)]
    assert "kernels" in options or llm.spec_stats().num_accepted_tokens > 0
    model = core_of(llm).runner.target.model()
    assert len(permuted(model.layers[0].mlp.experts)) == 2
    assert len(permuted(model.layers[1].mlp)) == 2  # Gate and up share their order, so they are one product.
    assert not model.backend.disabled


def test_sharded_weights_read_back_in_the_checkpoints_order():
    folder, decoded = exported(tiny("qwen3_moe", moe_intermediate_size=64, num_hidden_layers=2), "gptq_act_order")
    got, expected = (core_of(small_llm(one, tensor_parallel_size=2)).runner.target.model() for one in (folder, decoded))
    read = jax.jit(lambda model: model.tensors())
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), read(got), read(expected))


def test_an_adapter_reads_the_inputs_in_their_own_order():
    folder, decoded = exported(tiny(), "W4A16_act_order")
    lora = adapter(decoded)
    llm = small_llm(folder, enable_lora=True)
    (result,) = llm.generate({"prompt_token_ids": ids(9)}, greedy(8), lora_request=LoRARequest("one", 1, lora))
    tokens = result.outputs[0].token_ids
    assert peft_logits(decoded, lora, ids(9) + tokens)[8:].argmax(1).tolist() == tokens


def test_an_estimate_counts_the_orders():
    plain, ordered = (
        Estimate.of(exported(tiny(), name)[0], GPU_SPECS["h100"], tensor_parallel_size=2).sizing.programs.target
        for name in ("gptq", "gptq_act_order")
    )
    assert bytes_per_device(ordered) - bytes_per_device(plain) == 2 * 4 * (64 + 32 + 64 + 48)
