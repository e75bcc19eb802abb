"""Each vision tower gives the embeddings that transformers puts in the place of an image's tokens."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch

from sdjax.models import Checkpoint, load_model
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.models.towers import load_tower, tower_bytes
from sdjax.models.towers.attention import BLOCK, attend
from sdjax.models.vision_spec import CHANNELS, LEVELS
from sdjax.ops.backend import Backend, aot_backend, choose_backend
from sdjax.ops.sharded import placed
from sdjax.platform.control import gpu_branches
from sdjax.platform.gpu_specs import GPU_SPECS, aot_devices
from sdjax.text.image_processing import ImageProcessor
from tests.support.cards import backend_like, needs_cuda_extra
from tests.support.helpers import copy_of, ids, reference_logits, reference_model, tiny
from tests.support.vision import (
    PLACEHOLDERS,
    SMOLVLM_256M,
    SMOLVLM_500M,
    drawn,
    reference_embeddings,
    tiny_vision,
)

FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
encode = jax.jit(lambda tower, arrays: tower(**arrays))


def tile_shapes(spec, tokens=None):
    """Returns the arrays of a tile that has room for this many tokens. By default it is the largest."""
    patches = (tokens or spec.max_tile_tokens) * spec.patches_per_token
    return {
        "pixels": jax.ShapeDtypeStruct((patches, CHANNELS, spec.patch_size**2), np.uint8),
        "positions": jax.ShapeDtypeStruct((patches, 2), np.int32),
        "levels": jax.ShapeDtypeStruct((CHANNELS, LEVELS), np.float32),
    }


@functools.cache
def processor_of(folder):
    return ImageProcessor.load(folder, Checkpoint(folder).tokenizer())


def embeddings(tower, image):
    rows = [np.asarray(encode(tower, tile.arrays), np.float32) for tile in image.tiles]
    assert not any(own[tile.num_tokens :].any() for own, tile in zip(rows, image.tiles, strict=True))
    return np.concatenate([own[: tile.num_tokens] for own, tile in zip(rows, image.tiles, strict=True)])


def error_of(got, expected):
    assert got.shape == expected.shape
    return np.abs(got - expected).max() / np.abs(expected).max()


def changed(folder, destination, **vision_changes):
    return copy_of(folder, destination, vision_config=Checkpoint(folder).fields()["vision_config"] | vision_changes)


@pytest.mark.parametrize("family", PLACEHOLDERS)
@pytest.mark.matrix_except("idefics3", "qwen3_5", "gemma4", "gemma4_e", "gemma4_unified")
def test_a_tower_equals_transformers(family):
    folder = tiny_vision(family, resizes=family.startswith("gemma"))
    tower = load_tower(Checkpoint(folder), FLOAT32, choose_backend())
    for size in [(32, 32), (75, 21), (9, 60), (200, 130), (3, 3)]:
        image = drawn(*size)
        got = embeddings(tower, processor_of(folder).process(image))
        assert error_of(got, reference_embeddings(folder, image)) < 1e-5, size


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_e"])
def test_a_tower_is_close_in_a_gpus_types(family):
    folder, image = tiny_vision(family), drawn(40, 24)
    with gpu_branches(True):
        tower = load_tower(Checkpoint(folder), BFLOAT16, choose_backend("reference"))
        got = embeddings(tower, processor_of(folder).process(image))
    assert 1e-4 < error_of(got, reference_embeddings(folder, image)) < 0.05


@pytest.mark.parametrize(
    ("kernels", "count", "live"),
    [
        ("cpu", 2 * BLOCK + 76, 2 * BLOCK + 9),
        ("cpu", 2 * BLOCK + 76, 30),
        ("reference", BLOCK + 76, BLOCK + 9),
        pytest.param("triton", 150, 133, marks=needs_cuda_extra),
    ],
)
def test_attention_sees_all_patches_and_no_padding(kernels, count, live):
    backend = Backend("cpu", "reference", mimics_gpu=kernels != "cpu")
    if kernels == "triton":
        backend = backend_like("rtx4090", cores=4)
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(count, heads, 72)) for heads in (4, 2, 2))
    q[live:] = k[live:] = v[live:] = np.nan
    weights = np.exp(np.einsum("qhd,khd->hqk", q[:live], k[:live].repeat(2, 1), optimize=True) / 72**0.5)
    weights /= weights.sum(2, keepdims=True)
    expected = np.einsum("hqk,khd->qhd", weights, v[:live].repeat(2, 1), optimize=True).reshape(live, -1)
    got = attend(*(one.astype(np.float32) for one in (q, k, v)), jnp.int32(live), backend)
    assert error_of(np.asarray(got)[:live], expected) < 1e-5


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
@pytest.mark.matrix_except("idefics3")
def test_smolvlms_text_model_equals_transformers(family):
    folder, tokens = tiny_vision(family), ids(12)
    logits = jax.jit(lambda model: model(np.array([tokens])))(load_model(folder))[0]
    assert error_of(np.asarray(logits), reference_logits(folder, tokens)) < 1e-5


def test_a_quantised_tower_is_read_and_stays_quantised(tmp_path):
    original, image = tiny_vision("qwen3_5"), drawn(40, 24)
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    quantised = copy_of(original, tmp_path / "quantised", quantization_config=stated)
    rounded = copy_of(original, tmp_path / "rounded")
    tensors = safetensors.torch.load_file(Path(original) / "model.safetensors")
    name = "model.visual.merger.linear_fc2.weight"
    codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
    packed = {name: codes, f"{name}_scale": torch.tensor([1 / 64])}
    safetensors.torch.save_file(tensors | packed, Path(quantised) / "model.safetensors")
    safetensors.torch.save_file(tensors | {name: codes.float() / 64}, Path(rounded) / "model.safetensors")
    tower = load_tower(Checkpoint(quantised), FLOAT32, choose_backend())
    assert name.removeprefix("model.") in tower.prequantized_tensors()
    got = embeddings(tower, processor_of(original).process(image))
    assert error_of(got, reference_embeddings(rounded, image)) < 1e-5


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4_e", "gemma4_unified"])
def test_the_config_alone_gives_a_towers_shapes_and_bytes(family, tmp_path):
    folder = tiny_vision(family)
    (tmp_path / "config.json").write_bytes((Path(folder) / "config.json").read_bytes())
    bare = Checkpoint(tmp_path)
    stored = safetensors.torch.load_file(Path(folder) / "model.safetensors")
    values = sum(tensor.numel() for name, tensor in stored.items() if "vis" in name or "connector" in name)
    assert tower_bytes(bare.config(), BFLOAT16).weights == 2 * values
    tile = processor_of(folder).process(drawn(16, 16)).tiles[0]
    room = len(tile.arrays["pixels"]) // bare.config().vision.patches_per_token
    abstract_tile = tile_shapes(bare.config().vision, room)
    assert abstract_tile == {name: jax.ShapeDtypeStruct(one.shape, one.dtype) for name, one in tile.arrays.items()}
    for load_format in (SHAPES_ONLY, "dummy"):
        tower = load_tower(bare, FLOAT32, choose_backend(), load_format)
        assert encode.eval_shape(tower, abstract_tile).shape == (room, 64)


def test_the_spec_says_whether_an_images_tokens_see_each_other():
    assert Checkpoint(tiny_vision("gemma4", bidirectional=True)).config().vision.bidirectional
    assert not Checkpoint(tiny_vision("gemma4")).config().vision.bidirectional


@pytest.mark.parametrize(
    "changes",
    [{"hidden_act": "relu"}, {"depth": "many"}, {"num_heads": 0}, {"out_hidden_size": 8}, {"patch_size": None}],
    ids=str,
)
def test_an_odd_tower_leaves_the_text_model_as_it_is(changes, tmp_path):
    folder = tiny_vision("qwen3_5")
    odd = Checkpoint(changed(folder, tmp_path, **changes))
    assert odd.config() == dataclasses.replace(Checkpoint(folder).config(), vision=None)
    with pytest.raises(ValueError, match="has no vision tower that sdjax supports"):
        load_tower(odd, FLOAT32, choose_backend())


def test_a_text_model_has_no_tower():
    config = Checkpoint(tiny()).config()
    assert config.vision is None
    assert tower_bytes(config, FLOAT32) == (0, 0)


@pytest.mark.parametrize(("depth", "message"), [(3, "lacks the tensor visual.blocks.2"), (1, "has no use for")])
def test_tensors_that_do_not_fit_are_named_only_when_the_tower_loads(depth, message, tmp_path):
    folder = changed(tiny_vision("qwen3_5"), tmp_path, depth=depth)
    load_model(folder)
    with pytest.raises(ValueError, match=message):
        load_tower(Checkpoint(folder), FLOAT32, choose_backend())


# These are the published widths. Two layers stand for all.
_WIDE = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_REAL_TOWERS = {
    "idefics3": {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    | {"patch_size": 16, "image_size": 512},
    "qwen3_5": _WIDE | {"num_heads": 16, "num_position_embeddings": 2304},
    "gemma4": _WIDE | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72, "pooling_kernel_size": 3},
    "gemma4_unified": {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "output_proj_dims": 3840},
}


@pytest.mark.parametrize("family", _REAL_TOWERS)
@pytest.mark.parametrize("card", ["cpu", *(pytest.param(one, marks=needs_cuda_extra) for one in ("rtx4090", "t4"))])
@pytest.mark.matrix_except("cpu-qwen3_5")
def test_the_largest_tile_compiles_and_stays_within_its_budget(card, family, tmp_path):
    fields = Checkpoint(tiny_vision(family)).fields()
    fields["vision_config"] |= _REAL_TOWERS[family]
    (tmp_path / "config.json").write_text(json.dumps(fields | {"vision_soft_tokens_per_image": 280}))
    checkpoint, dtype = Checkpoint(tmp_path), jnp.dtype("float16" if card == "t4" else "bfloat16")
    backend, device = choose_backend(), jax.devices("cpu")[0]
    if card != "cpu":
        backend, device = aot_backend("auto", GPU_SPECS[card].arch, compiles=True), aot_devices(GPU_SPECS[card])[0]
    tower = load_tower(checkpoint, dtype, backend, "dummy" if card == "cpu" else SHAPES_ONLY)
    arguments = tower, tile_shapes(checkpoint.config().vision)
    if card != "cpu":
        arguments = placed(arguments, jax.sharding.SingleDeviceSharding(device))
    program = encode.lower(*arguments).compile()
    if card == "rtx4090" and tower.spec.num_layers:
        assert "paged_attention" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < tower_bytes(checkpoint.config(), dtype).working


@pytest.mark.download
@pytest.mark.full
def test_smolvlms_published_tower_equals_transformers_on_the_larger_models_tiles():
    image, settings = drawn(640, 300), {"size": {"longest_edge": 1024}}
    processed = processor_of(SMOLVLM_500M).process(image, settings)
    assert len(processed.tiles) == 3
    got = embeddings(load_tower(Checkpoint(SMOLVLM_256M), FLOAT32, choose_backend()), processed)
    assert error_of(got, reference_embeddings(SMOLVLM_256M, image, **settings)) < 1e-4
    reference_model.cache_clear()
