"""The Triton kernels against float64: interpreted on a CPU, and for real on a GPU. Attention has a file of its own."""

import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from sdjax.cache.paged import NO_SLOT, KVCache
from sdjax.models import load_model
from sdjax.models.loading import kernel_check
from sdjax.ops import backend as backends
from sdjax.ops.attention import KVPool
from sdjax.ops.heads import Heads
from sdjax.ops.norm import Residual
from sdjax.ops.triton.launch import launch
from tests.support.broken_kernels import BREAKS, broken
from tests.support.exports import exported
from tests.support.helpers import (
    backend_or_skip,
    generate,
    greedy,
    ids,
    quick_among,
    reference_greedy,
    small_llm,
    tiny,
)

quick = pytest.mark.quick
both = pytest.mark.parametrize("kernels", ["triton", "reference"])


def assert_close(got, expected, dtype):
    tolerance = max(1e-5, 2 * float(jnp.finfo(dtype).eps))
    np.testing.assert_allclose(np.asarray(got).astype(np.float64), expected, rtol=tolerance, atol=2 * tolerance)


def normed(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-2) * weight.astype(np.float64)


def pool_of(values, backend, page=4):
    return KVPool(values.view(backend.storage_dtype(values.dtype)), values.dtype, page, backend)


@quick
@both
@pytest.mark.parametrize(("size", "dtype"), [(896, "bfloat16"), (4096, "float16"), (10, "float32")])
def test_add_and_norm(kernels, size, dtype):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    x, weight = rng.normal(size=(3, size)).astype(dtype), rng.normal(size=size).astype(dtype)
    update = rng.normal(size=(2, *x.shape)).astype(np.float32)

    stream = Residual(x, update, backend_or_skip(kernels))
    total, norm = jax.jit(Residual.total_and_norm, static_argnums=2)(stream, weight, 1e-2)

    expected = x.astype(np.float64) + update.sum(0, np.float64)
    assert (total.dtype, norm.dtype) == (dtype, dtype)
    assert_close(total, expected, dtype)
    assert_close(norm, normed(expected, weight), dtype)


@quick
@both
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype", "has_bias", "has_norm"),
    [(14, 2, 64, "bfloat16", True, False), (4, 4, 96, "float32", True, True), (2, 1, 512, "float16", False, True)],
)
def test_rope_and_cache_write(kernels, heads, kv_heads, size, dtype, has_bias, has_norm):
    rng, dtype, slots = np.random.default_rng(0), jnp.dtype(dtype), np.array([7, NO_SLOT, 0, 8, 3], np.int32)
    widths = [count * size for count in (heads, kv_heads, kv_heads)]
    parts = tuple(rng.normal(size=(2, len(slots), width)).astype(np.float32) for width in widths)
    biases = tuple(rng.normal(size=width).astype(dtype) for width in widths if has_bias)
    norms = tuple(rng.uniform(0.5, 1, size).astype(dtype) for _ in range(2 * has_norm))
    angle, before = rng.uniform(0, 7, (len(slots), 1, size // 2)), rng.normal(size=(8, kv_heads, 2, size)).astype(dtype)

    angles = np.stack([np.cos(angle), np.sin(angle)]).astype(np.float32)
    given = Heads(parts, biases, norms, angles, 1e-2, dtype)
    got, pool = jax.jit(KVPool.write)(pool_of(before, backend_or_skip(kernels)), slots, given)

    def finished(index):
        x = parts[index].sum(0, np.float64) + (biases[index].astype(np.float64) if has_bias else 0)
        x = x.reshape(len(slots), -1, size)
        if index == 2:
            return x
        x = normed(x, norms[index]) if has_norm else x
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angle)
        return np.concatenate([turned.real, turned.imag], -1)

    expected, inside = before.astype(np.float64), slots < len(before)
    expected[slots[inside]] = np.stack([finished(1), finished(2)], 2)[inside]
    assert_close(got, finished(0), dtype)
    assert_close(pool.values, expected, dtype)


@quick
@both
@pytest.mark.parametrize("value", [np.inf, np.nan, 7e4])
def test_a_value_that_is_not_finite_spoils_its_key_instead(kernels, value):
    parts, dtype = np.ones((3, 1, 1, 16), np.float32), np.dtype(np.float16)
    parts[2, 0, 0, 11] = value
    heads = Heads(tuple(parts), (), (), np.ones((2, 1, 1, 8), np.float32), 1e-6, dtype)
    empty = pool_of(np.zeros((4, 1, 2, 16), dtype), backend_or_skip(kernels))
    key, value = np.asarray(jax.jit(KVPool.write)(empty, np.array([2], np.int32), heads)[1].values)[2, 0]
    assert np.isnan(key).any()
    assert np.isfinite(value).all()


@quick
@both
@pytest.mark.parametrize(("kv_heads", "size", "dtype"), [(3, 10, "float32"), (9, 128, "bfloat16")])
def test_accepted_paths_move_into_line(kernels, kv_heads, size, dtype):
    rng, backend = np.random.default_rng(0), backend_or_skip(kernels)
    table, root = rng.permutation(16).reshape(4, 4).astype(np.int32), np.array([3, 0, 6, 5], np.int32)
    path = np.array([[0, 2, 3, 4, 9], [0, 1, 2, 7, 0], [0, 5, 6, 0, 0], [0, 0, 0, 0, 0]], np.int32)
    depth = np.array([4, 3, 1, 0], np.int32)
    before = rng.normal(size=(3, 64, kv_heads, 2, size)).astype(jnp.dtype(dtype))

    cache = KVCache(tuple(pool_of(layer, backend) for layer in before))
    cache = jax.jit(KVCache.keep_paths, static_argnums=5)(cache, table, root, path, depth, 12)

    expected = before.astype(np.float64)
    for pages, first, nodes, count in zip(table, root, path, depth, strict=True):
        slots = (pages[:, None] * 4 + np.arange(4)).ravel()[first:]
        expected[:, slots[: count + 1]] = before[:, slots[nodes[: count + 1]]]
    np.testing.assert_array_equal(np.array([pool.values for pool in cache.layers]).astype(np.float64), expected)


@triton.jit
def read_past_the_end(x_ptr, out_ptr):
    tl.store(out_ptr + tl.arange(0, 4), tl.load(x_ptr + 1 + tl.arange(0, 4)))


@quick
def test_the_interpreter_refuses_a_stray_load():
    backend, x = backend_or_skip("triton"), jnp.zeros(4)
    if not backend.on_cpu:
        pytest.skip("only a CPU interprets")
    with pytest.raises(Exception, match="read_past_the_end reaches outside its arrays"):
        jax.block_until_ready(launch(read_past_the_end, backend, (1, 1, 1), [x], [jax.ShapeDtypeStruct((4,), x.dtype)]))


def warnings_of(caplog):
    return [
        record.getMessage() for record in caplog.records if record.name.startswith("sdjax") and record.levelno >= 30
    ]


FALLING_BACK = {
    "add and norm": {"add_and_norm"},
    "rope and cache write": {"rotate_and_write"},
    "attention": {"attention", "tile_tokens"},
    "path move": {"keep_paths"},
    "quantised product": {"block_product", "expert_product"},
}


@pytest.mark.parametrize("name", quick_among(BREAKS, "add and norm"))
@pytest.mark.matrix_except("attention")
def test_a_broken_kernel_is_found_at_start_up_and_falls_back_alone(name, caplog):
    folder, decoded = exported(tiny(), "W4A16") if name.startswith("quantised") else (tiny(), tiny())
    with broken(name), caplog.at_level(logging.WARNING):
        llm = small_llm(folder, kernels="triton")
        assert generate(llm, [ids(9)], greedy(6)) == [reference_greedy(decoded, ids(9), 6)]
    info = llm.llm_engine.info
    assert (info.kernels, info.disabled_kernels) == ("triton", FALLING_BACK[name])
    (line,) = warnings_of(caplog)
    assert f"The {name} kernel failed its check" in line
    assert "\n" not in line


def test_a_kernel_that_leaves_the_device_unusable_is_an_error_that_names_the_way_out(monkeypatch):
    monkeypatch.setattr(kernel_check, "_device_works", lambda: False)
    with broken("add and norm"), pytest.raises(RuntimeError, match=r'add and norm.*kernels="reference"'):
        load_model(tiny(), kernels="triton")


def test_the_triton_kernels_pass_their_check(caplog):
    backend = load_model(tiny(), kernels="triton").backend
    assert (backend.kernels, backend.disabled) == ("triton", set())
    assert not warnings_of(caplog)


@quick
def test_without_triton_the_reference_runs_and_the_log_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sdjax.ops.triton.launch", None)
    monkeypatch.setattr(backends, "_arch_for_triton", backends._arch_for_triton.__wrapped__)
    assert backends.choose_backend("triton").kernels == "reference"
    assert "sdjax[cuda]" in warnings_of(caplog)[0]
