"""Products with quantised weights against float64, on every kind of kernel. test_formats.py checks the decoding."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.ops.attention import FLOAT8, KVPool
from sdjax.ops.cpu import native
from sdjax.ops.experts import NO_EXPERT, Stacking, apply_experts
from sdjax.ops.heads import Heads
from sdjax.ops.quant import rounding
from sdjax.ops.quant.block_forms import COMMON_FORMS, BlockForm
from sdjax.ops.quant.block_matrix import BlockMatrix, make_concatenated
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.quant.block_weights import BITS, Blocks, GroupIsCut, reshaped
from sdjax.ops.quant.rounding import round_to_blocks
from tests.ops.test_experts import in_float64
from tests.support.cards import backend_like, launches_of
from tests.support.helpers import CPU_BUILDS, backend_or_skip, quick_among

FORMS = COMMON_FORMS | {
    "a scale for each row": BlockForm("int8", 2**16, "float32", zero=128, zero_points="int8"),
    "groups of 48": BlockForm("int4", 48, "bfloat16", zero=8),
    "Q2_K": dataclasses.replace(COMMON_FORMS["Q4_K"], group=16),
}
KERNELS = quick_among(["reference", "triton", *CPU_BUILDS], "reference", "triton", native.preferred()[0])
apply = jax.jit(lambda matrix, x, live: matrix.apply(x, live))


def relative_error(got, expected):
    return np.abs(np.asarray(got) - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.matrix_except("*-bfloat16")
def test_the_product_matches_float64_where_no_size_is_a_whole_tile(kernels, form, dtype):
    blocks, backend = FORMS[form].random(83, 300), backend_or_skip(kernels)
    x = np.random.default_rng(1).normal(size=(20, 300)).astype(dtype).astype(np.float32)
    matrix = make_concatenated([blocks[:3], blocks[3:]], jnp.dtype(dtype), backend)
    expected = x.astype(np.float64) @ blocks.decoded().astype(np.float64).T
    whole = np.asarray(apply(matrix, x, 20))
    assert relative_error(whole, expected) < (1e-5 if dtype == "float32" else 2e-2)
    assert relative_error(jax.jit(type(matrix).dense)(matrix), blocks.decoded()) < 1e-6
    if kernels in CPU_BUILDS:
        for live in range(1, 20):
            np.testing.assert_array_equal(np.asarray(apply(matrix, x, live))[:live], whole[:live])


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize(("encoding", "code"), [("int4", 15), ("int5", 31), ("int6", 63), ("int8", 255), ("iq4", 15)])
@pytest.mark.parametrize("kernels", KERNELS[2:])
def test_the_largest_sums_do_not_overflow_and_a_fault_stays_in_its_row(kernels, encoding, code, group):
    scales = np.ones((16, 64 // group), np.float16)
    blocks = Blocks.pack(encoding, np.full((16, 64), code, np.uint8), group=group, scales=scales)
    x = np.array([1, -1, 0, 1, 1], np.float32)[:, None].repeat(64, 1)
    x[3, 2], x[4, 40] = np.nan, np.inf
    got = np.asarray(apply(make_concatenated([blocks], jnp.dtype("bfloat16"), backend_or_skip(kernels)), x, 5))
    np.testing.assert_allclose(got[:3], x[:3] @ blocks.decoded().T, rtol=1e-6)
    assert not np.isfinite(got[3:]).any()


@pytest.mark.parametrize(("form", "dtype"), [("Q4_K", "bfloat16"), ("NVFP4", "float32"), ("FP8", "bfloat16")])
@pytest.mark.parametrize("kernels", KERNELS)
def test_experts_match_float64_beside_padding_that_is_not_finite(kernels, form, dtype):
    stacking, backend, rng = Stacking(3, 48, 80, 1), backend_or_skip(kernels), np.random.default_rng(0)
    gate_up, down = reshaped(FORMS[form].random(3 * 96, 80), 3, 96), reshaped(FORMS[form].random(3 * 80, 48), 3, 80)
    rows = stacking.gate_up_rows(gate_up), stacking.down_rows(down)
    matrices = [make_concatenated([one], jnp.dtype(dtype), backend) for one in rows]
    x, shares = rng.normal(size=(20, 80)).astype(dtype).astype(np.float32), rng.random((20, 2), np.float32)
    chosen = np.array([[2, 0], [0, 2], [1, 2], [2, 0]] * 5, np.int32)
    x[-1], chosen[-1] = np.nan, NO_EXPERT
    run = jax.jit(functools.partial(apply_experts, stacking=stacking, activation="silu", backend=backend))
    expected = in_float64(gate_up.decoded(), down.decoded(), x[:-1], chosen[:-1], shares[:-1])
    assert relative_error(run(*matrices, x, chosen, shares)[:-1], expected) < (1e-5 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize(("rows", "cores"), [(3, 1), (3, 2), (3, 7), (40, 3), (40, 12), (40, 100)])
def test_the_gpu_product_matches_float64_wherever_its_tiles_are_cut(rows, cores):
    blocks, backend = FORMS["W4A16"].random(190, 640), backend_or_skip("triton")
    backend = dataclasses.replace(backend, arch=dataclasses.replace(backend.arch, cores=cores))
    x = np.random.default_rng(1).normal(size=(rows, 640)).astype(np.float32)
    got = apply(make_concatenated([blocks], x.dtype, backend), x, rows)
    assert relative_error(got, x.astype(np.float64) @ blocks.decoded().T) < 1e-5


@pytest.mark.quick
@pytest.mark.parametrize("card", ["rtx3090", "rtx4090", "rtx5090", "h100"])
def test_the_busiest_core_has_at_most_a_tenth_more_than_the_mean_of_a_27b_product(card):
    """The shares are worked out from each launch, as the kernel does it. The cores get the programs in turn."""
    backend = backend_like(card)
    shapes = [(16480, 5120), (14336, 5120), (5120, 6144), (34816, 5120), (5120, 17408), (248320, 5120)]
    for shape, rows in itertools.product(shapes, (1, 16, 32, 64, 128, 256, 2048)):
        matrix = BlockMatrix(Tiles.abstract(FORMS["Q4_K"], *shape), jnp.dtype("bfloat16"), backend)
        ((launch, _),) = launches_of(BlockMatrix.apply, matrix, jax.ShapeDtypeStruct((rows, shape[1]), matrix.dtype))
        tiles = -(-rows // launch.constants["ROWS"]) * -(-shape[0] // launch.constants["COLUMNS"])
        shares = list(map(len, np.array_split(np.zeros(tiles * shape[1] // 128, bool), launch.grid[0])))
        by_core = np.bincount(np.arange(len(shares)) % backend.arch.cores, shares, backend.arch.cores)
        assert by_core.max() <= 1.1 * by_core.mean(), (shape, rows)


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_rows_of_a_gpus_tiles_can_be_overwritten_and_looked_up(form):
    blocks = FORMS[form].random(150, 300)
    matrix = make_concatenated([blocks[:100]], np.dtype(np.float32), backend_or_skip("reference"))
    expected = np.concatenate([blocks[:30].decoded(), blocks[100:].decoded(), blocks[80:100].decoded()])
    rows = np.array([99, 30, 79, 64, 0, 500])
    got = jax.jit(BlockMatrix.take)(matrix.with_rows(30, blocks[100:]), rows)
    assert relative_error(got, expected[np.minimum(rows, 99)]) < 1e-6


@pytest.mark.quick
@pytest.mark.parametrize("width", [48, 64, 384])
@pytest.mark.parametrize("form", FORMS)
def test_pieces_of_the_inputs_keep_their_values(form, width):
    blocks = FORMS[form].random(5, 768)
    expected = blocks.decoded().reshape(5, -1, width)[:, [1, 0]].reshape(5, -1)
    np.testing.assert_array_equal(blocks.columns(width, [1, 0]).decoded(), expected)


@pytest.mark.quick
def test_a_cut_that_leaves_groups_too_small_is_refused():
    with pytest.raises(GroupIsCut, match="groups of 32 inputs cannot be cut into pieces of 24"):
        FORMS["Q4_K"].random(5, 96).columns(24, [0])


def test_a_weight_that_is_rounded_in_many_pieces_keeps_their_order(monkeypatch):
    weight = np.random.default_rng(0).normal(size=(14, 256)).astype(np.float32)
    monkeypatch.setattr(rounding, "_AT_ONCE", 2 * 256)
    apart = [round_to_blocks(rows, "int4").codes for rows in np.split(weight, 7)]
    np.testing.assert_array_equal(round_to_blocks(weight, "int4").codes, np.concatenate(apart))


@pytest.mark.quick
def test_rounding_to_four_bits_beats_the_range_of_each_group():
    weight = np.random.default_rng(0).standard_t(5, size=(40, 600)).astype(np.float32)
    weight[0], weight[1] = 0, -3
    rounded = round_to_blocks(weight, "int4").decoded()
    np.testing.assert_allclose(rounded[:2], weight[:2], rtol=1e-2)
    groups = weight[2:, :576].reshape(-1, 32)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    plain = np.round((groups - low) / step) * step + low
    assert np.square(rounded[2:, :576].reshape(-1, 32) - groups).mean() < np.square(plain - groups).mean()


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["int4", "int6"])
def test_a_group_of_equal_weights_does_not_spoil_the_rounding_of_its_neighbours(encoding):
    """The last 256 inputs share their factors' unit with the padding, and the first with a group like it."""
    weight = np.random.default_rng(0).normal(size=(400, 576)).astype(np.float32)
    weight[:, :32] = weight[:, :1]
    step = np.ptp(weight, axis=1, keepdims=True) / (2 ** BITS[encoding] - 1)
    assert (np.abs(round_to_blocks(weight, encoding).decoded() - weight) < 1.5 * step).all()


def in_an_fp8_pool(kernels, keys, values):
    """Returns the keys and values of four heads of size 128, as the pool holds them."""
    no_turn = np.stack([np.ones((4, 1, 64)), np.zeros((4, 1, 64))]).astype(np.float32)
    heads = Heads((keys[None], keys[None], values[None]), (), (), no_turn, 1e-6, np.dtype(np.float32))
    data, exponents = np.zeros((4, 1, 2, 128), np.uint8), np.zeros((4, 1, 2), np.uint8)
    pool = KVPool(data, FLOAT8, 4, backend_or_skip(kernels), exponents=exponents)
    _, pool = jax.jit(KVPool.write)(pool, np.arange(4, dtype=np.int32), heads)
    return np.asarray(pool.values)[:, 0].swapaxes(0, 1)


@pytest.mark.quick
@pytest.mark.parametrize("kernels", ["reference", "triton", *CPU_BUILDS])
def test_the_fp8_cache_marks_faults_in_the_key_and_holds_zeros(kernels):
    keys, values = np.ones((2, 4, 128), np.float32)
    values[0, 3], values[1, 70], keys[2, 5], keys[3], values[3] = np.nan, -np.inf, np.inf, 0, 0
    got_keys, got_values = in_an_fp8_pool(kernels, keys, values)
    assert np.isnan(got_keys).any(1).tolist() == [True, True, True, False]
    np.testing.assert_array_equal(got_values, np.where(np.isfinite(values), values, 0))
    assert not got_keys[3].any()


@pytest.mark.quick
@pytest.mark.parametrize("kernels", ["reference", "triton", *CPU_BUILDS])
def test_the_fp8_cache_rounds_to_the_nearest_at_any_scale(kernels):
    """The values are every float8 that a head uses, and the ties between neighbours. Each head has its own scale."""
    exact = np.arange(121, dtype=np.uint8).view(FLOAT8).astype(np.float32)
    sizes = np.concatenate([exact[:-1], (exact[1:] + exact[:-1]) / 2, np.full(16, 255.9)]).astype(np.float32)
    values = np.concatenate([sizes, -sizes]).reshape(128, 4).T
    scales = np.float32([[2.0**-40], [1], [2.0**12], [2.0**90]])
    expected = values.astype(FLOAT8).astype(np.float32)
    keys, values = in_an_fp8_pool(kernels, values * scales, values * scales[::-1])
    for stored in (keys / scales, values / scales[::-1]):
        np.testing.assert_array_equal(stored, expected)
