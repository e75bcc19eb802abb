"""What a layer does to each token between its products. The CPU has kernels, in which sums have one order."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sdjax.ops.dispatch import Backend, operation

Activation = Literal["silu", "gelu"]  # GELU is in its tanh form.


class SwigluClamp(NamedTuple):
    """The settings of `clamped_swiglu`."""

    limit: float
    alpha: float


@operation
def gated(activation: Activation, gate: Array, up: Array, backend: Backend) -> Array:
    """Returns activation(gate) * up, in float32."""
    function = jax.nn.silu if activation == "silu" else jax.nn.gelu
    return function(gate.astype(jnp.float32)) * up.astype(jnp.float32)


@operation
def clamped_swiglu(clamp: SwigluClamp, gate: Array, up: Array, backend: Backend) -> Array:
    """Returns gate * sigmoid(alpha * gate) * (up + 1), in float32. The limit bounds `gate` above and `up` both ways."""
    gate = jnp.minimum(gate.astype(jnp.float32), clamp.limit)
    up = jnp.clip(up.astype(jnp.float32), -clamp.limit, clamp.limit)
    return gate * jax.nn.sigmoid(clamp.alpha * gate) * (up + 1)


@operation
def softmax(logits: Float[Array, "tokens n"], backend: Backend) -> Float[Array, "tokens n"]:
    """Returns the softmax of each token's logits for its experts."""
    return jax.nn.softmax(logits)


@operation
def weighted_sum(
    rows: Float[Array, "tokens n size"], weights: Float[Array, "tokens n"], backend: Backend
) -> Float[Array, "tokens size"]:
    """Returns the sum of each token's rows, under its weights."""
    return (rows * weights[..., None]).sum(1)
