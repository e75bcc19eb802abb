"""Gumbel noise that is a function of (request key, position, token id), and of nothing else."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


def gumbel(
    keys: UInt32[Array, "rows 2"], positions: Int[Array, " rows"], ids: Int[Array, " n"]
) -> Float[Array, "rows n"]:
    """A keyed hash of each id, and not jax.random: a drafter can ask for any subset of the target's vocabulary,
    no JAX setting or version changes a seed's text, and on CPU it costs a fraction of threefry."""
    position = positions.astype(jnp.uint32)
    a = _mix(_mix(position ^ keys[:, 0]) + keys[:, 1])
    b = _mix(_mix(position + keys[:, 1]) ^ keys[:, 0] ^ jnp.uint32(0x9E3779B9))
    bits = _mix(_mix(ids.astype(jnp.uint32)[None, :] + a[:, None]) ^ b[:, None])
    # The large draws, which decide whether a rare token wins, come from the values near 0, where float32 is finest.
    uniform = jnp.minimum(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jax.lax.log1p(-uniform))


def _mix(x: Array) -> Array:
    """A bijection in which each input bit flips about half the output bits, with MurmurHash3's constants."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
