import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.layout import Layout
from sdjax.ops.triton.attention import plan_shares
from tests.support.cards import backend_like, launches_of
from tests.support.helpers import CPU_BUILDS, backend_or_skip

# For each sequence: tokens already cached, new tokens, whether those form a random tree.
MIXED = [(0, 37, False), (150, 1, False), (70, 6, True), (33, 64, True), (48, 19, False)]


@pytest.mark.parametrize("kernels", ["reference", "triton", *CPU_BUILDS])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "window", "page"),
    [
        (14, 2, 64, "bfloat16", None, 16),
        (9, 3, 128, "float32", None, 16),
        (4, 2, 96, "float16", None, 5),
        (4, 1, 256, "bfloat16", 70, 32),
        (2, 2, 10, "float32", 70, 1),
        (4, 2, 72, "float8_e4m3fn", None, 16),
    ],
)
@pytest.mark.quick
def test_attention_matches_float64(kernels, heads, kv_heads, size, dtype, window, page):
    compare_with_float64(backend_or_skip(kernels), heads, kv_heads, size, dtype, window, page)


@pytest.mark.parametrize("kernels", ["reference", "triton", *CPU_BUILDS])
@pytest.mark.quick
def test_a_sink_counts_once_in_its_heads_softmax(kernels):
    """The GPU's kernel splits the longer sequences. One sink takes nearly all, and one takes nothing."""
    backend = backend_or_skip(kernels)
    if backend.arch:
        backend = dataclasses.replace(backend, arch=dataclasses.replace(backend.arch, cores=30))
    sinks = np.array([4, -1, 95, 2.5, -np.inf, 6], np.float32)
    compare_with_float64(backend, 6, 2, 16, "float32", None, 16, sinks)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "window", "cores"),
    [
        pytest.param(3, 1, 64, "bfloat16", None, 17, id="some splits", marks=pytest.mark.quick),
        pytest.param(2, 2, 80, "float32", 70, 50, id="more cores than keys need"),
        pytest.param(4, 2, 64, "float8_e4m3fn", None, 1, id="fp8"),
        pytest.param(18, 1, 512, "float32", 40, 1, id="more heads than a tile has rows"),
    ],
)
@pytest.mark.matrix_except("some splits", "fp8")
def test_the_gpu_kernel_matches_float64_however_its_work_is_shared(heads, kv_heads, size, dtype, window, cores):
    backend = backend_or_skip("triton")
    backend = dataclasses.replace(backend, arch=dataclasses.replace(backend.arch, cores=cores))
    compare_with_float64(backend, heads, kv_heads, size, dtype, window, 16)


@pytest.mark.quick
@pytest.mark.parametrize("card", ["rtx3090", "rtx4090", "rtx5090", "h100"])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(24, 4, 256), (32, 8, 128)])
@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_one_long_request_keeps_every_core_busy_however_many_rows_the_engine_has(card, heads, kv_heads, size, tokens):
    """A step with a grammar has room for a tile in each of 256 rows. A short request beside it takes few programs."""
    backend, interpreted = backend_like(card), backend_or_skip("triton")
    tile = tile_tokens(backend, heads // kv_heads, size, tokens + 1)
    counts, starts = np.zeros((2, 256), np.int32)
    counts[[7, 200]], starts[[7, 200]] = (tokens, 1), (16_000, 40)
    batch = TokenBatch.causal(
        Runs.of(jnp.asarray(counts), 256), jnp.zeros((256, 1024), int), jnp.asarray(starts), jnp.zeros(256, int)
    )
    layout = batch.layout(tile, None)

    pool = KVPool(jax.ShapeDtypeStruct((2**15, kv_heads, 2, size), np.float32), np.dtype(np.float32), 16, backend)
    q = jax.ShapeDtypeStruct((256, heads, size), np.float32)
    (plan, _), (attend, _), _ = launches_of(functools.partial(paged_attention, tile=tile), q, pool, layout)
    programs = np.asarray(plan_shares(layout, plan.constants["SPLITS"], interpreted).programs)
    sequence, _, _, _, _, splits = programs[programs[:, 2] > 0, :6].T
    head_groups = attend.constants["HEAD_GROUPS"]
    assert (sequence == 7).sum() * head_groups >= backend.arch.cores
    assert (len(sequence) - 1) * head_groups <= 2 * backend.arch.cores
    assert splits[sequence == 200].tolist() == [1]


def compare_with_float64(backend, heads, kv_heads, size, dtype, window, page, sinks=None):
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    query_dtype = jnp.dtype("float32") if dtype.itemsize == 1 else dtype
    q = rng.normal(size=(130, heads, size)).astype(query_dtype)
    tile = tile_tokens(backend, heads // kv_heads, size, len(q))
    table = rng.permutation(len(MIXED) * 160 // page).reshape(len(MIXED), -1).astype(np.int32)
    data = np.full((table.size * page, kv_heads, 2, size), np.nan, dtype)  # what nobody owns must not be read
    exponents = rng.integers(124, 129, data.shape[:-1], np.uint8) if dtype.itemsize == 1 else None
    scales = np.ones(data.shape[:-1]) if exponents is None else 2.0 ** (exponents - 127.0)
    fields, tiles, expected = [], [], []
    for sequence, (cached, new, is_tree) in enumerate(MIXED):
        slots = (table[sequence, :, None] * page + np.arange(page)).ravel()[: cached + new]
        data[slots] = rng.normal(size=data[slots].shape)
        tiles += [
            (sequence, len(fields) + i, min(tile, new - i), cached + min(i + tile, new)) for i in range(0, new, tile)
        ]
        paths = []
        for i in range(new):
            paths.append([*paths[rng.integers(i) if is_tree else i - 1], i] if i else [0])
            seen = [*range(cached), *(cached + node for node in paths[i])][-(window or 999) :]
            entries = data[slots[seen]].astype(np.float64) * scales[slots[seen], ..., None]
            k, v = np.repeat(entries, heads // kv_heads, 1).transpose(2, 1, 0, 3)
            weights = np.exp(np.einsum("hd,hsd->hs", q[len(fields)].astype(np.float64), k) / np.sqrt(size))
            totals = weights.sum(1) + (0 if sinks is None else np.exp(sinks.astype(np.float64)))
            expected.append(np.einsum("hs,hsd->hd", weights / totals[:, None], v))
            bits = sum(1 << node for node in paths[i]) if is_tree else 0
            fields.append((seen[0], cached if is_tree else cached + i + 1, bits % 2**32, bits >> 32))
    fields = np.array(fields + [(0, 0, 0, 0)] * (len(q) - len(fields)), np.uint32).view(np.int32)
    layout = Layout(table, fields[:, 0], fields[:, 1], fields[:, 2:], np.array([*tiles, (0, 0, 0, 0)], np.int32))
    pool = KVPool(data.view(backend.storage_dtype(dtype)), dtype, page, backend, exponents=exponents)

    got = jax.jit(paged_attention, static_argnums=3)(
        q.astype(backend.activation_dtype(query_dtype)), pool, layout, tile, sinks
    )

    exact = query_dtype == np.float32 or (backend.on_cpu and backend.kernels != "triton")
    np.testing.assert_allclose(np.asarray(got, np.float64)[: len(expected)], expected, atol=2e-5 if exact else 3e-2)


def test_the_gpu_kernel_merges_more_splits_than_it_holds_at_once():
    backend, rng = backend_or_skip("triton"), np.random.default_rng(0)
    backend = dataclasses.replace(backend, arch=dataclasses.replace(backend.arch, cores=10))
    q, data = 3 * rng.normal(size=(1, 2, 16)).astype(np.float32), rng.normal(size=(1600, 1, 2, 16)).astype(np.float32)
    zero, end = np.zeros(1, np.int32), np.array([1600], np.int32)
    layout = Layout(jnp.arange(100)[None], zero, end, np.zeros((1, 2), np.int32), jnp.array([[0, 0, 1, 1600]]))
    got = jax.jit(paged_attention, static_argnums=3)(q, KVPool(data, data.dtype, 16, backend), layout, 8)
    weights = np.exp(q[0].astype(np.float64) @ data[:, 0, 0].T / 4)
    np.testing.assert_allclose(got[0], weights @ data[:, 0, 1] / weights.sum(1, keepdims=True), atol=2e-5)


def test_the_cpu_kernel_refuses_a_tile_outside_the_batch():
    pool = KVPool(np.zeros((16, 1, 2, 8), np.float32), np.dtype(np.float32), 16, backend_or_skip("portable"))
    zeros = np.zeros(2, np.int32)
    layout = Layout(zeros[:1, None], zeros, zeros, np.zeros((2, 2), np.int32), np.array([[0, 1, 2, 2]], np.int32))
    with pytest.raises(Exception, match="outside the batch"):
        np.asarray(paged_attention(jnp.zeros((2, 1, 8)), pool, layout, 2))


@pytest.mark.quick
@pytest.mark.parametrize("kernels", CPU_BUILDS)
@pytest.mark.parametrize(("cached", "window", "spread"), [(5, 999, 1), (61, 999, 1), (100, 50, 1), (40, 999, 12)])
def test_a_node_gets_the_bits_that_its_path_gets_in_consecutive_slots(kernels, cached, window, spread):
    backend, rng = backend_or_skip(kernels), np.random.default_rng(0)
    q, data = rng.normal(size=(64, 4, 24)).astype(np.float32), rng.normal(size=(176, 2, 2, 24)).astype(np.float32)
    q *= spread  # With scores far apart, the running softmax is rescaled often and by much.
    paths = [[0]]
    for node in range(1, 64):
        paths.append([*paths[rng.integers(max(0, node - 6), node)], node])
    low = np.array([max(0, cached + len(path) - window) for path in paths], np.int32)

    @jax.jit
    def attend(q, data, low, base, bits, end):
        tiles = jnp.array([[0, 0, len(q), end]])
        layout = Layout(jnp.arange(11)[None], low, jnp.full(len(q), base), bits, tiles)
        return paged_attention(q, KVPool(data, data.dtype, 16, backend), layout, len(q))

    bits = np.array([sum(1 << node for node in path) for path in paths], np.uint64).view(np.int32).reshape(64, 2)
    in_tree = np.asarray(attend(q, data, low, cached, bits, cached + 64))
    for node, path in enumerate(paths):
        end, moved = cached + len(path), data.copy()
        moved[cached:end] = data[cached + np.array(path)]
        alone = attend(q[node : node + 1], moved, low[node : node + 1], end, 0 * bits[:1], end)
        np.testing.assert_array_equal(alone[0], in_tree[node])
