"""The activation functions of gated MLPs."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

Activation = Literal["silu", "gelu"]  # GELU is in its tanh form.


def gated(activation: Activation, gate: Array, up: Array) -> Array:
    """In float32."""
    function = jax.nn.silu if activation == "silu" else jax.nn.gelu
    return function(gate.astype(jnp.float32)) * up.astype(jnp.float32)
