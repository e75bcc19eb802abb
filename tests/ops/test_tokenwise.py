"""The CPU kernels between a layer's products, against float64 and NumPy's own rounding."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from sdjax.ops.attention import KVPool, untouched_zeros
from sdjax.ops.cpu import native
from sdjax.ops.heads import Heads
from sdjax.ops.low_rank import LowRank
from sdjax.ops.norm import Residual, rms_norm
from sdjax.ops.tokenwise import gated, softmax, weighted_sum
from tests.support.helpers import CPU_BUILDS, backend_or_skip

pytestmark = pytest.mark.quick
FLOAT32 = np.dtype(np.float32)


@pytest.fixture(params=CPU_BUILDS)
def backend(request):
    return backend_or_skip(request.param)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5)


def normed(x, eps=1e-2):
    return x / np.sqrt(np.mean(np.float64(x) ** 2, -1, keepdims=True) + eps)


def test_norms(backend):
    x, weight = normal(300, 37), normal(37)
    assert_close(rms_norm(x, None, 1e-2, backend), normed(x))
    assert_close(rms_norm(x, weight, 1e-2, backend), normed(x) * weight)
    update = normal(2, 300, 37)
    total, result = Residual(x, update, backend).total_and_norm(weight, 1e-2)
    assert_close(total, x + update.sum(0))
    assert_close(result, normed(x + update.sum(0)) * weight)


def test_gates_of_any_size(backend):
    gate, up = np.float64(normal(9, 37)) * 10.0 ** np.arange(-4, 5)[:, None], normal(2, 9, 37)[0]
    inner = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)
    assert_close(gated("silu", np.float32(gate), up, backend), gate * (1 + np.tanh(gate / 2)) / 2 * up)
    assert_close(gated("gelu", np.float32(gate), up, backend), gate * (1 + np.tanh(inner)) / 2 * up)
    assert np.isnan(gated("silu", np.full((1, 3), np.nan, np.float32), up[:1, :3], backend)).all()


def test_the_experts_weights_and_sum(backend):
    logits, rows = 30 * normal(5, 11), normal(5, 11, 37)
    weights = np.exp(np.float64(logits))
    weights /= weights.sum(1, keepdims=True)
    assert_close(weighted_sum(rows, softmax(logits, backend), backend), np.einsum("tn,tns->ts", weights, rows))


def test_each_token_gets_its_own_adapter(backend):
    x, down, up = normal(4, 37), normal(2, 3, 5, 37), normal(3, 5, 30)
    slots = np.array([2, -1, 0, 2], np.int32)
    terms = np.concatenate(LowRank(down, up, slots, backend).terms(x, [21, 9]), axis=1)
    for token, slot in enumerate(slots):
        low = np.float64(down[:, slot]) @ x[token]
        expected = np.concatenate([low[0] @ up[slot, :, :21], low[1] @ up[slot, :, 21:]])
        assert_close(terms[token], expected * (slot >= 0))


def test_heads_are_finished_and_stored(backend):
    size, parts = 22, (normal(1, 3, 4 * 22), *normal(2, 1, 3, 2 * 22))
    biases, norms, angle = (normal(4 * size), *normal(2, 2 * size)), tuple(normal(2, size)), normal(3, 1, size // 2)
    heads = Heads(parts, biases, norms, np.stack([np.cos(angle), np.sin(angle)]), 1e-2, FLOAT32, 0.7, True)
    pool = KVPool(jnp.ones((5, 2, 2, size)), FLOAT32, 1, backend)
    queries, written = pool.write(np.array([3, 2**31 - 1, 0], np.int32), heads)

    def turned(x):
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * np.float64(angle))
        return np.concatenate([pairs.real, pairs.imag], -1)

    q, k, v = (normed((part[0] + bias).reshape(3, -1, size)) for part, bias in zip(parts, biases, strict=True))
    expected = np.ones(pool.data.shape)
    expected[[3, 0]] = np.stack([turned(k * norms[1]), v], 2)[[0, 2]]
    assert_close(queries, 0.7 * turned(q * norms[0]))
    assert_close(written.data, expected)
    only_queries = heads.replace(parts=parts[:1], biases=biases[:1], norms=norms[:1])
    np.testing.assert_array_equal(pool.queries(only_queries), queries)


def stored(backend, dtype, keys, values):
    """Returns the keys and values as a pool of this type holds them. Each pair has a slot of its own."""
    parts = tuple(np.stack([one, 0 * np.nan_to_num(one)], 1)[None] for one in (keys, keys, values))
    still = np.stack([np.ones((len(keys), 1, 1), np.float32), np.zeros((len(keys), 1, 1), np.float32)])
    pool = KVPool(jnp.zeros((len(keys), 1, 2, 2), backend.storage_dtype(dtype)), dtype, 1, backend)
    _, pool = jax.jit(KVPool.write)(pool, jnp.arange(len(keys)), Heads(parts, (), (), still, 0.0, FLOAT32))
    return np.asarray(pool.data).view(dtype).astype(np.float32)[:, 0, :, 0].T


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_narrow_pool_rounds_to_the_nearest_and_marks_faults_in_the_key(backend, name):
    dtype = jnp.dtype(name)
    every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)
    every = np.unique(every[(np.abs(every) > 1e-36) & np.isfinite(every)])  # XLA flushes float32's subnormals.
    ties = every[:-1] / 2 + every[1:] / 2
    near = [np.nextafter(ties[ties != 0], side) for side in np.float32([-np.inf, np.inf])]
    values = np.concatenate([every, ties, *near])
    for got in stored(backend, dtype, values, values):
        np.testing.assert_array_equal(got, values.astype(dtype).astype(np.float32))

    keys, values = stored(
        backend, dtype, np.float32([1, 1, np.nan, np.inf, 1]), np.float32([np.nan, -np.inf, 1, 1, 1e6])
    )
    assert np.isnan(keys[:4]).all()
    assert values.tolist() == [0, 0, 1, 1, {"bfloat16": 999424, "float16": 0}[name]]
    assert np.isnan(keys[4]) == (name == "float16")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the zeros are written")
@pytest.mark.parametrize("backend", native.supported(), indirect=True)  # An emulated build's arrays are copied.
def test_pools_are_zeros_that_take_memory_only_as_they_are_written(backend):
    make = jax.jit(lambda: [untouched_zeros((2**26 + 3,), np.dtype(np.uint8), backend) for _ in range(4)])
    make = make.lower().compile()
    before = psutil.Process().memory_info().rss
    pools = jax.block_until_ready(make())
    assert psutil.Process().memory_info().rss - before < 2**25
    assert not any(np.asarray(pool).any() for pool in pools)
