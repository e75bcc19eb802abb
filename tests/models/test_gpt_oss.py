"""gpt-oss as it is published, with MXFP4 experts. The tests of all families have it with floats."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from sdjax.models import Checkpoint, load_model
from sdjax.models.layers.feed_forward import ExpertMLPs
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import Backend, make_mesh
from sdjax.ops.quant.block_matrix import block_matrices
from sdjax.platform.memory import bytes_of
from tests.models.test_formats import assert_same_model
from tests.support.drafts import run_checking_drafts
from tests.support.exports import with_mxfp4_experts
from tests.support.heads import head
from tests.support.helpers import (
    backend_or_skip,
    copy_of,
    draft,
    greedy,
    ids,
    reference_greedy,
    reference_logits,
    small_llm,
    tiny,
)

DOWN = "model.layers.0.mlp.experts.down_proj"


def published(**sizes):
    return with_mxfp4_experts(tiny("gpt_oss", **sizes))


@pytest.mark.quick
def test_the_weights_and_logits_are_those_of_transformers():
    assert f"{DOWN}_bias" in assert_same_model(*published(), tolerance=0).prequantized_tensors()


@pytest.mark.quick
@pytest.mark.parametrize("load_format", ["auto", SHAPES_ONLY, "dummy"])
def test_a_weight_takes_four_bits_and_a_quarter(load_format):
    checkpoint = Checkpoint(published(hidden_size=128, intermediate_size=128)[0])
    model = load_decoder(
        checkpoint, checkpoint.config(), jnp.dtype("bfloat16"), Backend("gpu", "reference"), load_format
    )
    layers, experts, weights = 2, 6, 3 * 128 * 128
    assert bytes_of(block_matrices(model)) == layers * experts * weights * 4.25 / 8


@pytest.mark.quick
def test_a_config_that_names_no_type_runs_in_bfloat16(tmp_path):
    assert Checkpoint(copy_of(tiny("gpt_oss"), tmp_path, dtype=None)).config().resolve_dtype("auto") == jnp.bfloat16


@pytest.mark.parametrize(("kernels", "new_tokens"), [("auto", 12), ("triton", 3)])
@pytest.mark.matrix_except("auto-*")
def test_eagle3_drafts_as_its_reference_does_and_the_text_is_transformers(kernels, new_tokens, tmp_path):
    """The head names the layers by their outputs, as the published one does. With 8 tokens it is sometimes right."""
    folder, decoded = published(vocab_size=8, num_hidden_layers=5, sliding_window=8)
    made = head("eagle3", "authors", decoded)
    drafter = copy_of(made.folder, tmp_path, eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 1, 1]})
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16, "block_size": 4}
    llm = small_llm(folder, draft(drafter, 2, num_tree_nodes=5), kernels=kernels, **sizes)
    prompt = ids(21, vocab=8)
    for cached in (0, 16):
        (result,) = run_checking_drafts(llm, made.reference, [prompt], greedy(new_tokens))
        assert result.num_cached_tokens >= cached
        assert result.outputs[0].token_ids == reference_greedy(decoded, prompt, new_tokens)
    assert not llm.llm_engine.info.disabled_kernels
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.matrix_except("auto")
def test_four_devices_can_share_three_blocks(kernels):
    folder, decoded = published()
    checkpoint, backend = Checkpoint(folder), dataclasses.replace(backend_or_skip(kernels), mesh=make_mesh(4))
    given = checkpoint, checkpoint.config(), np.dtype(np.float32), backend
    model = load_decoder(*given, "auto")
    assert model.layers[0].mlp.experts.stacking == load_decoder(*given, SHAPES_ONLY).layers[0].mlp.experts.stacking
    model = jax.tree.map(lambda x: x if len(x.devices()) > 1 else jax.device_put(x, backend.placement()), model)
    logits = jax.jit(type(model).__call__)(model, np.array([ids(30)]))[0]
    np.testing.assert_allclose(logits, reference_logits(decoded, ids(30)), atol=3e-4)
    expected = load_file(f"{decoded}/model.safetensors")
    for name, values in jax.jit(ExpertMLPs.tensors)(model.layers[0].mlp.experts).items():
        np.testing.assert_array_equal(values, expected[f"model.layers.0.mlp.{name}"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", None, f"lacks the tensor {DOWN}_scales"),
        ("scales", lambda x: x | 255, f"{DOWN}_scales .* not finite"),
        ("scales", lambda x: x.float(), f"{DOWN}_scales .* stored as F32"),
        ("blocks", lambda x: x[:, :-1], f"{DOWN}_blocks .* has shape"),
        ("bias", None, f"lacks the tensor {DOWN}_bias"),
    ],
)
def test_an_inconsistent_tensor_is_named(tmp_path, part, change, message):
    tensors = load_file(f"{published()[0]}/model.safetensors")
    original = tensors.pop(f"{DOWN}_{part}")
    if change:
        tensors[f"{DOWN}_{part}"] = change(original).contiguous()
    save_file(tensors, Path(copy_of(published()[0], tmp_path)) / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, kernels="reference")
