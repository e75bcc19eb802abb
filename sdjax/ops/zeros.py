"""Zeros for the KV cache's pools."""

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ops.backend import Backend
from sdjax.ops.cpu import native


def untouched_zeros(shape: tuple[int, ...], dtype: np.dtype, backend: Backend) -> jax.Array:
    """Returns zeros. With the CPU kernels they take memory, and time, only as they are written."""
    if not backend.is_native or backend.mesh:
        return jnp.zeros(shape, dtype)
    return native.kernel("zeros", backend.kernels, jax.ShapeDtypeStruct(shape, dtype))()
