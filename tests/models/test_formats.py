"""Pre-quantised safetensors, against what compressed-tensors decodes and what transformers makes of that."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sdjax import LLM
from sdjax.models import Checkpoint, load_model
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import Backend
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.platform.memory import bytes_of
from tests.support.exports import FORMATS, exported
from tests.support.helpers import copy_of, ids, quick_among, reference_logits, tiny

Q = "model.layers.0.self_attn.q_proj"


def assert_same_model(folder, decoded, tolerance=1e-6):
    model = load_model(folder, dtype="float32")
    got = jax.jit(type(model).tensors)(model)
    expected = load_model(decoded, dtype="float32", kernels="reference").tensors()
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, rtol=tolerance, atol=1e-6, err_msg=name)
    logits = jax.jit(type(model).__call__)(model, np.array([ids(30)]))[0]
    np.testing.assert_allclose(logits, reference_logits(decoded, ids(30)), atol=max(3e-4, 10 * tolerance))
    return model


@pytest.mark.parametrize("name", quick_among(FORMATS, "W4A16_ASYM", "mixed"))
def test_weights_and_logits_are_those_of_an_independent_decoder_and_the_weights_stay_packed(name):
    # compressed-tensors rounds NVFP4's values to bfloat16.
    model = assert_same_model(*exported(tiny(), name), 1e-2 if name in ("NVFP4", "modelopt", "mixed") else 1e-6)
    assert bytes_of(model.layers) < 0.5 * bytes_of(load_model(tiny(), dtype="float32").layers)


@pytest.mark.parametrize(
    ("family", "name", "sizes"),
    [
        ("qwen2", "awq", {}),
        ("qwen3_moe", "gptq", {"moe_intermediate_size": 32}),
        ("qwen3_moe", "gptq_act_order", {"moe_intermediate_size": 64}),
        ("qwen3_5", "fp8", {"linear_value_head_dim": 24}),
        ("qwen3_5_moe", "FP8_DYNAMIC", {}),
        ("gemma4_e", "W4A16", {}),
    ],
)
@pytest.mark.matrix_except("qwen3_moe-*")
def test_biases_experts_recurrent_layers_and_wrappers(family, name, sizes):
    assert assert_same_model(*exported(tiny(family, **sizes), name)).prequantized_tensors()


@pytest.mark.parametrize("name", ["W4A16_ASYM", "awq", "fp8", "modelopt", "mixed", "MXFP8"])
def test_the_config_alone_gives_the_shapes_of_the_loaded_model(name):
    checkpoint = Checkpoint(exported(tiny(), name)[0])
    given = checkpoint, checkpoint.config(), jnp.dtype("bfloat16"), Backend("gpu", "reference")
    model, abstract, dummy = (load_decoder(*given, form) for form in ("auto", SHAPES_ONLY, "dummy"))

    def outline(leaf):
        """A config does not say which type its scales have."""
        return (leaf.shape, dataclasses.replace(leaf.form, scales="")) if isinstance(leaf, Tiles) else leaf.shape

    leaves = functools.partial(jax.tree.leaves, is_leaf=lambda value: isinstance(value, Tiles))
    shapes = [list(map(outline, leaves(one))) for one in (model, abstract, dummy)]
    assert shapes[0] == shapes[1] == shapes[2]


def with_tensors(name, destination, edit):
    file = Path(copy_of(exported(tiny(), name)[0], destination)) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    edit(tensors)
    save_file({key: value.contiguous() for key, value in tensors.items()}, file)
    return destination


def changed(part, change):
    return lambda tensors: tensors.update({f"{Q}.{part}": change(tensors.get(f"{Q}.{part}"))})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("W4A16", lambda tensors: tensors.pop(f"{Q}.weight_scale"), f"lacks the tensor {Q}.weight_scale"),
        ("W4A16", changed("weight_scale", lambda x: x[:, :1]), f"{Q}.weight_scale .* has shape"),
        ("W4A16", changed("weight_scale", lambda x: x / 0), f"{Q}.weight_scale .* not finite"),
        ("W4A16", changed("weight_packed", lambda x: x[:-1]), f"{Q}.weight_packed .* has shape"),
        ("W4A16", changed("weight_packed", lambda x: x.float()), f"{Q}.weight_packed .* stored as F32"),
        ("W4A16", changed("weight_shape", lambda x: x + 1), f"{Q}.weight_shape is"),
        ("W4A16", changed("weight_zero_point", lambda _: torch.ones(8, 2).int()), f"no use for.*{Q}.weight_zero_point"),
        ("awq", changed("qzeros", lambda x: x[:1]), f"{Q}.qzeros .* has shape"),
        ("gptq", changed("g_idx", lambda x: x * 0), f"{Q}.g_idx does not give each group 32"),
        ("gptq_act_order", lambda tensors: tensors.pop(f"{Q}.g_idx"), f"lacks the tensor {Q}.g_idx"),
        ("MXFP8", changed("weight_scale", lambda x: x | 255), f"{Q}.weight_scale has .* not finite"),
        ("gptq", changed("bias", lambda _: torch.ones(64)), f"no use for.*{Q}.bias"),
        ("fp8", changed("weight", lambda x: (x.float() * torch.nan).to(x.dtype)), f"{Q}.weight has .* not finite"),
        ("fp8", changed("weight", lambda x: x.float()), f"no use for.*{Q}.weight_scale_inv"),
        ("NVFP4", changed("weight_global_scale", lambda x: x * 0), f"{Q}.weight_global_scale is zero"),
    ],
)
def test_an_inconsistent_tensor_is_named(tmp_path, name, edit, message):
    with pytest.raises(ValueError, match=message):
        load_model(with_tensors(name, tmp_path, edit), kernels="reference")


@pytest.mark.quick
def test_a_cut_file_names_the_tensor(tmp_path):
    file = Path(copy_of(exported(tiny(), "fp8")[0], tmp_path)) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"truncated.*ends before the tensor model\.layers\.1\.self_attn\.v_proj"):
        load_model(tmp_path)


def stated_config(name):
    return json.loads(Path(exported(tiny(), name)[0], "config.json").read_text())["quantization_config"]


def group_with(**weights):
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    return {"config_groups": {"one": {"targets": ["Linear"], "weights": usual | weights}}}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"bits": 3}, "bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"dynamic": {"(": {}}}, "invalid"),
        ("gptq", {"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"group_size": 24}, "group size of 24"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("fp8", {"weight_block_size": 128}, "rows, columns"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("W8A8", group_with(actorder="group"), "act-order"),
        ("modelopt", {"quant_algo": "INT8_PB_WO"}, "needs a group_size"),
        ("W4A16", group_with(num_bits=3), "int3"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "rotates"),
        ("W4A16", {"config_groups": ["one"]}, "invalid"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_weights_are_read(tmp_path, name, changes, message):
    copy_of(tiny(), tmp_path, quantization_config=stated_config(name) | changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, skip_tokenizer_init=True)


@pytest.mark.parametrize(("name", "file"), [("gptq", "quantize_config.json"), ("modelopt", "hf_quant_config.json")])
def test_older_exports_state_their_format_in_a_file_of_its_own(tmp_path, name, file):
    folder, decoded = exported(tiny(), name)
    copy_of(folder, tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match=Q):
        load_model(tmp_path)
    fields = {key: value for key, value in stated_config(name).items() if key != "quant_method"}
    (tmp_path / file).write_text(json.dumps({"quantization": fields} if name == "modelopt" else fields))
    assert_same_model(tmp_path, decoded, 1e-2)


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
NVFP4_LAYERS = {
    f"model.layers.{layer}.{module}_proj": {"quant_algo": "nvfp4"}
    for layer in range(2)
    for module in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down")
}
UNREAD_LAYERS = {name: {"quant_algo": "UNHEARD_OF"} for name in ("mtp.fc", "model.visual.merger")}


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("gptq", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
        ("gptq_v2", AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}),
        ("gptq_8", AUTO_ROUND | {"extra_config": {".*mlp.*": {"bits": 8}, r".*attn\..*": {"bits": 8}}}),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        ("awq", {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": False}),
        ("FP8", {"producer": {"name": "modelopt"}, "quant_algo": "W8A16_FP8"}),
        (
            "modelopt",
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": NVFP4_LAYERS | UNREAD_LAYERS,
            },
        ),
    ],
)
def test_other_tools_name_the_same_tensors_in_their_own_way(tmp_path, name, stated):
    folder, _ = exported(tiny(), name)
    copy_of(folder, tmp_path, quantization_config=stated)
    got, expected = (load_model(one, kernels="reference").layers for one in (tmp_path, folder))
    assert jax.tree.all(jax.tree.map(np.array_equal, got, expected))


def test_modelopts_tiles_have_scales_of_four_axes(tmp_path):
    folder = tiny(intermediate_size=256)
    name = "model.layers.0.mlp.up_proj.weight"
    file = Path(copy_of(folder, tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}))
    tensors = {key: value.clone() for key, value in load_file(file / "model.safetensors").items()}
    codes, scales = (tensors[name] * 100).to(torch.float8_e4m3fn), torch.tensor([0.5, 0.25])
    save_file(tensors | {name: codes, f"{name}_scale": scales.reshape(2, 1, 1, 1)}, file / "model.safetensors")
    got = load_model(tmp_path, dtype="float32", kernels="reference").tensors()[name]
    np.testing.assert_array_equal(got, codes.float() * scales.repeat_interleave(128)[:, None])


@pytest.mark.quick
def test_vllms_name_of_a_method_is_taken_only_for_a_checkpoint_that_is_quantised():
    assert load_model(exported(tiny(), "awq")[0], quantization="awq_marlin", kernels="reference").prequantized_tensors()
    with pytest.raises(ValueError, match="quantization='fp8' is not supported"):
        LLM(tiny(), quantization="fp8", skip_tokenizer_init=True)
