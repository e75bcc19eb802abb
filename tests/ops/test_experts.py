import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from sdjax.ops.backend import make_mesh
from sdjax.ops.experts import NO_EXPERT, Stacking, apply_experts
from sdjax.ops.sharded import make_sharded
from sdjax.ops.tokenwise import SwigluClamp
from tests.support.helpers import CPU_BUILDS, backend_or_skip

pytestmark = pytest.mark.quick

EXPERTS, SIZE, HIDDEN = 5, 44, 531
UNCHOSEN = 2


def tensors(dtype):
    rng = np.random.default_rng(0)
    shapes = (EXPERTS, 2 * SIZE, HIDDEN), (EXPERTS, HIDDEN, SIZE)
    return [rng.normal(0, shape[2] ** -0.5, shape).astype(dtype) for shape in shapes]


def inputs(tokens):
    """Expert 0 gets every token, which takes several tiles."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(70, HIDDEN)).astype(jnp.bfloat16).astype(np.float32)
    chosen = np.array([rng.permutation([0, *rng.permutation([1, 3, 4])[:2]]) for _ in range(70)], np.int32)
    return x[:tokens], chosen[:tokens], rng.random((70, 3), np.float32)[:tokens]


def made(gate_up, down, backend, quantized=False, activation="silu", **options):
    stacking = Stacking(EXPERTS, SIZE, HIDDEN, backend.shards)
    matrices = (
        make_sharded([stacking.gate_up_rows(gate_up)], gate_up.dtype, backend, quantized, by_inputs=False),
        make_sharded([stacking.down_rows(down)], down.dtype, backend, quantized, by_inputs=True),
    )
    matrices = jax.tree.map(lambda x: x if len(x.devices()) > 1 else jax.device_put(x, backend.placement()), matrices)
    apply = jax.jit(
        functools.partial(apply_experts, stacking=stacking, activation=activation, backend=backend, **options)
    )
    return lambda *arguments: np.asarray(apply(*matrices, *arguments))


def in_float64(gate_up, down, x, chosen, weights):
    gate, up = np.split(np.einsum("th,tkoh->tko", x, gate_up.astype(np.float64)[chosen]), 2, axis=2)
    return np.einsum("tk,tki,tkhi->th", weights, gate * expit(gate) * up, down.astype(np.float64)[chosen])


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("kernels", ["reference", "triton", *CPU_BUILDS])
def test_experts_match_float64_beside_padding_that_is_not_finite(kernels, kind):
    weights = tensors(jnp.dtype("float32" if kind == "int8" else kind))
    apply = made(*weights, backend_or_skip(kernels), quantized=kind == "int8")
    x, chosen, shares = inputs(9 if kernels == "triton" and kind != "float32" else 70)
    x[-2:], chosen[-2:] = np.nan, NO_EXPERT
    expected = in_float64(*weights, x[:-2], chosen[:-2], shares[:-2])
    error = np.abs(apply(x, chosen, shares)[:-2] - expected).max() / np.abs(expected).max()
    assert error < {"float32": 1e-5, "bfloat16": 1e-2, "float16": 2e-3, "int8": 3e-2}[kind]


@pytest.mark.parametrize("kernels", ["reference", "triton", *CPU_BUILDS])
def test_biases_and_the_clamped_swiglu_match_float64(kernels):
    (gate_up, down), (x, chosen, shares) = tensors(np.float32), inputs(9)
    first, second = (np.random.default_rng(2).normal(size=one.shape[:2]).astype(np.float32) for one in (gate_up, down))
    stacking = Stacking(EXPERTS, SIZE, HIDDEN, 1)
    biases = stacking.gate_up_rows(first[..., None])[:, 0], stacking.down_rows(second[..., None])[:, 0]
    apply = made(
        gate_up, down, backend_or_skip(kernels), activation=SwigluClamp(1.5, 1.702), biases=jax.device_put(biases)
    )

    gate, up = np.split(np.einsum("th,tkoh->tko", x, gate_up.astype(np.float64)[chosen]) + first[chosen], 2, axis=2)
    gate, up = np.minimum(gate, 1.5), np.clip(up, -1.5, 1.5)
    outputs = np.einsum("tki,tkhi->tkh", gate * expit(1.702 * gate) * (up + 1), down[chosen]) + second[chosen]
    np.testing.assert_allclose(apply(x, chosen, shares), np.einsum("tk,tkh->th", shares, outputs), atol=3e-5)


@pytest.mark.parametrize("kernels", CPU_BUILDS)
def test_a_token_gets_the_same_bits_in_any_batch_and_none_from_an_unchosen_expert(kernels):
    gate_up, down = tensors(jnp.bfloat16)
    gate_up[UNCHOSEN] = down[UNCHOSEN] = np.nan
    apply, (x, chosen, shares) = made(gate_up, down, backend_or_skip(kernels)), inputs(70)
    alone, *others = (
        apply(x, np.where(np.arange(70)[:, None] < live, chosen, NO_EXPERT), shares)[0] for live in (1, 5, 70)
    )
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(others, [alone, alone])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("quantized", [False, True])
def test_four_devices_give_the_result_of_one(quantized):
    weights, backend = tensors(np.float32), backend_or_skip("auto")
    split = dataclasses.replace(backend, mesh=make_mesh(4))
    one, four = (made(*weights, each, quantized)(*inputs(20)) for each in (backend, split))
    np.testing.assert_allclose(four, one, atol=2e-4)


def test_the_stacked_rows_give_the_tensors_back():
    stacking, (gate_up, down) = Stacking(EXPERTS, SIZE, HIDDEN, 4), tensors(np.float32)
    np.testing.assert_array_equal(stacking.gate_up_tensor(stacking.gate_up_rows(gate_up)), gate_up)
    np.testing.assert_array_equal(stacking.down_tensor(stacking.down_rows(down)), down)
