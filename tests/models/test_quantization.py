import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sdjax.ops.sharded import make_sharded
from tests.support.helpers import (
    CPU_BUILDS,
    backend_or_skip,
    copy_of,
    core_of,
    generate,
    greedy,
    ids,
    ngram,
    reference_greedy,
    small_llm,
    tiny,
)

apply = jax.jit(lambda matrix, x, live: matrix.apply(x, live))


def rounded(weight):
    scales = np.abs(weight).max(1, keepdims=True) / np.float32(127)
    return np.round(weight / np.maximum(scales, 1e-30)) * scales


@pytest.mark.parametrize("kernels", ["reference", *CPU_BUILDS])
@pytest.mark.parametrize(("outputs", "inputs"), [(7, 3), (1100, 1037)])
def test_the_product_matches_float64_on_the_rounded_weights(kernels, outputs, inputs):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(outputs, inputs)).astype(np.float32), rng.normal(size=(40, inputs)).astype(np.float32)
    weight[0], weight[1], x[0], x[1], x[2, 1] = 1, 0, 1, 0, 100  # the largest sum, zeros, and an outlier
    parts = [weight[:3], weight[3:]]
    matrix = make_sharded(parts, jnp.dtype("float32"), backend_or_skip(kernels), quantized=True, by_inputs=False)
    dense = np.asarray(jax.jit(type(matrix).dense)(matrix))
    assert (np.abs(dense - weight).max(1) <= np.abs(weight).max(1) / 253.9).all()
    expected, whole = x.astype(np.float64) @ dense.astype(np.float64).T, np.asarray(apply(matrix, x, 40))
    assert (np.abs(whole - expected).max(1) <= 2e-3 * np.abs(x).max(1)).all()
    for live in [*range(1, 15), 25]:
        np.testing.assert_array_equal(np.asarray(apply(matrix, x, live))[:live], whole[:live])
    x[3, 2], x[4, 0] = np.nan, np.inf
    assert np.isfinite(apply(matrix, x, 6)[:6, 0]).tolist() == [True, True, True, False, False, True]


def test_an_int8_model_writes_what_transformers_does_with_the_rounded_weights(tmp_path):
    llm = small_llm(tiny("qwen2"), ngram(), quantization="int8")
    for seed in (0, 1):
        tensors, folder = (
            load_file(f"{tiny('qwen2', seed)}/model.safetensors"),
            copy_of(tiny("qwen2"), tmp_path / str(seed)),
        )
        save_file(
            {name: rounded(x) if x.ndim == 2 else x for name, x in tensors.items()}, f"{folder}/model.safetensors"
        )
        if seed:
            llm.update_weights(tensors)
            llm.sleep()
            llm.wake_up()
        assert generate(llm, [ids(40)], greedy(30)) == [reference_greedy(folder, ids(40), 30)]
    assert core_of(llm).runner.target.nbytes < 0.3 * sum(x.nbytes for x in tensors.values())
