import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.ops.linear import make_matrix
from tests.support.helpers import CPU_BUILDS, backend_or_skip

pytestmark = pytest.mark.quick

apply = jax.jit(lambda matrix, x, live: matrix.apply(x, live))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kernels", ["reference", *CPU_BUILDS])
@pytest.mark.parametrize(("outputs", "inputs"), [(7, 3), (1100, 1037)])
def test_product_matches_float64_at_every_row_count(kernels, dtype, outputs, inputs):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    weight = rng.normal(size=(outputs, inputs)).astype(dtype)
    x = rng.normal(size=(40, inputs)).astype(dtype).astype(np.float32)
    matrix = make_matrix([weight[:3], weight[3:]], dtype, backend_or_skip(kernels))
    expected = x.astype(np.float64) @ weight.astype(np.float64).T
    for live in [*range(15), 25, 40]:
        np.testing.assert_allclose(np.asarray(apply(matrix, x, live))[:live], expected[:live], atol=5e-4)
    np.testing.assert_allclose(apply(matrix, x[:1], 1), expected[:1], atol=5e-4)
    np.testing.assert_array_equal(jax.jit(type(matrix).dense)(matrix), weight)


@pytest.mark.parametrize("kernels", CPU_BUILDS)
def test_a_row_gets_the_same_bits_in_any_batch(kernels):
    rng = np.random.default_rng(0)
    matrix = make_matrix([rng.normal(size=(1100, 1037))], jnp.dtype("bfloat16"), backend_or_skip(kernels))
    x = rng.normal(size=(40, 1037)).astype(np.float32)
    first_rows = [np.asarray(apply(matrix, x, live))[0] for live in (1, 2, 5, 9, 40)]
    np.testing.assert_array_equal(first_rows[1:], first_rows[:-1])


@pytest.mark.parametrize("kernels", CPU_BUILDS)
def test_every_float16_value_is_widened_exactly(kernels):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    matrix = make_matrix([values[:, None]], values.dtype, backend_or_skip(kernels))
    np.testing.assert_array_equal(apply(matrix, np.ones((1, 1), np.float32), 1)[0], values.astype(np.float32))
