"""What a layer does to each token between its products. The CPU has kernels, in which sums have one order."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sdjax.ops.backend import Backend
from sdjax.ops.cpu import native

Activation = Literal["silu", "gelu"]  # GELU is in its tanh form.


def gated(activation: Activation, gate: Array, up: Array, backend: Backend) -> Array:
    """In float32."""
    if backend.fixes_order:
        both = jnp.concatenate([gate, up], axis=-1)  # If they are the halves of one product, XLA copies nothing.
        return native.kernel("gate", backend.kernels, gate.shape)(both, is_gelu=activation == "gelu")
    function = jax.nn.silu if activation == "silu" else jax.nn.gelu
    return function(gate.astype(jnp.float32)) * up.astype(jnp.float32)


def softmax(logits: Float[Array, "tokens n"], backend: Backend) -> Float[Array, "tokens n"]:
    if backend.fixes_order:
        return native.kernel("softmax", backend.kernels, logits.shape)(logits)
    return jax.nn.softmax(logits)


def weighted_sum(
    rows: Float[Array, "tokens n size"], weights: Float[Array, "tokens n"], backend: Backend
) -> Float[Array, "tokens size"]:
    if backend.fixes_order:
        return native.kernel("weighted_sum", backend.kernels, (len(rows), rows.shape[2]))(rows, weights)
    return (rows * weights[..., None]).sum(1)
