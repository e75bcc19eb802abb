"""Noise that is a function of (request key, position, token id), and of nothing else.

It is a keyed hash and not jax.random: a drafter can ask for any subset of the target's vocabulary, no JAX setting or
version changes a seed's text, and it takes a few multiplications for each value.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

_GOLDEN = 0x9E3779B9


def uniform(
    keys: UInt32[Array, "rows 2"], positions: Int[Array, " rows"], ids: Int[Array, "*rows n"]
) -> Float[Array, "rows n"]:
    """Returns a uniform draw for each row's position and each token id. It lies strictly between 0 and 1."""
    position = positions.astype(jnp.uint32)
    a = mix(mix(position ^ keys[:, 0]) + keys[:, 1])
    b = mix(mix(position + keys[:, 1]) ^ keys[:, 0] ^ jnp.uint32(_GOLDEN))
    bits = mix(mix(jnp.atleast_2d(ids).astype(jnp.uint32) + a[:, None]) ^ b[:, None])
    return jnp.minimum(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def gumbel(
    keys: UInt32[Array, "rows 2"], positions: Int[Array, " rows"], ids: Int[Array, "*rows n"]
) -> Float[Array, "rows n"]:
    """Returns a standard Gumbel draw for each row's position and each token id."""
    # The large draws, which decide whether a rare token wins, come from the values near 0, where float32 is finest.
    return -jnp.log(-jax.lax.log1p(-uniform(keys, positions, ids)))


def fork(keys: UInt32[Array, "rows 2"], stream: int) -> UInt32[Array, "rows 2"]:
    """Returns keys whose noise is independent of these keys' and of any other stream's."""
    return mix(keys + jnp.uint32(stream * _GOLDEN % 2**32))


def fold_in(keys: UInt32[Array, "rows 2"], values: Int[Array, " rows"]) -> UInt32[Array, "rows 2"]:
    """Returns keys whose noise is independent for each value."""
    return mix(mix(keys) ^ mix(values.astype(jnp.uint32) + jnp.uint32(_GOLDEN))[:, None])


def mix(x: Array) -> Array:
    """Hashes 32 bits one to one, with MurmurHash3's constants. Each input bit flips about half the output bits."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
