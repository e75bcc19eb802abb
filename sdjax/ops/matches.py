"""Finds where a request's last tokens have occurred before: in a store of earlier texts, or in its own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from sdjax.ops.dispatch import Backend, operation
from sdjax.platform.control import top_k


@operation
def best_matches(
    store: Int[Array, "segments size"],
    shown: Bool[Array, "rows segments"],
    tokens: Int[Array, "rows width"],
    length: Int[Array, " rows"],
    recent: Int[Array, "rows longest"],
    count: int,
    backend: Backend,
) -> Int[Array, "rows count"]:
    """Returns the places at which the longest matches end, and then -1. Of equal matches, the latest comes first.

    Places run through the store, and on into the request's own text. A match counts only if a token follows it.

    Args:
        store: Earlier texts. Each segment ends with at least one -1.
        shown: The segments that each request may see.
        tokens: Each request's own text, up to its `length`.
        length: How many tokens each has.
        recent: Its last tokens, the latest first, and then -2.
        count: How many matches to find.
        backend: Where it runs.
    """
    longest = recent.shape[1]

    def search(shown: Array, tokens: Array, length: Array, recent: Array) -> Array:
        others = jnp.where(shown[:, None], store, -1).reshape(-1)
        own = jnp.where(jnp.arange(len(tokens)) < length, tokens, -1)
        text = jnp.concatenate([jnp.full(longest, -1), others, own])
        size = len(text) - longest - 1
        matching = text[longest + 1 :] >= 0
        matched = jnp.zeros(size, jnp.float32)
        for back in range(longest):
            matching &= text[longest - back :][:size] == recent[back]
            matched += matching
        merit, place = top_k((matched + jnp.arange(size) / (size + 1))[None], count)
        return jnp.where(merit >= 1, place, -1).reshape(count)

    return jax.vmap(search)(shown, tokens, length, recent)
