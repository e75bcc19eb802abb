"""A chosen token's log-probability and rank, and the likeliest tokens beside it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Logprobs(NamedTuple):
    token: Int[Array, " n"]
    chosen: Float[Array, " n"]
    rank: Int[Array, " n"]  # from 1
    top_ids: Int[Array, "n top"]
    top: Float[Array, "n top"]


def logprobs_of(logits: Float[Array, "n vocab"], token: Int[Array, " n"], top: int) -> Logprobs:
    total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    chosen = jnp.take_along_axis(logits, token[:, None], 1, mode="clip")
    best, best_ids = jax.lax.top_k(logits, top) if top else (logits[:, :0], token[:, None][:, :0])
    return Logprobs(token, (chosen - total)[:, 0], 1 + (logits > chosen).sum(1), best_ids, best - total)
