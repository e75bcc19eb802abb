"""Drafting from a part of a large vocabulary: its likely tokens, and the other tokens that a request's text has.

The target's output projection can be larger than all of a head's own weights, and each level reads it. Reading only
the frequent rows is FR-Spec (Zhao et al. 2025). The request's own tokens bring in its language, names and identifiers.
"""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW
from sdjax.ops.dispatch import precision
from sdjax.ops.linear import Matrix
from sdjax.ops.shortlist import LikelyTokens, Shortlist
from sdjax.ops.unembedding import Unembedding
from sdjax.spec.requests import Requests

_USUAL_SIZE = 3 * 2**14
_MOST_OWN = 1024  # A request adds at most this many tokens,
_LOOKS_BACK = 2**15  # which it finds among this many of its last.
_MOST_GATHERED = 1 / 8  # A step gathers at most this share of the projection's rows, which bounds its memory.


def likely_tokens(vocab_size: int, size: int | None) -> LikelyTokens | None:
    """Returns the tokens of a shortlist, or None for none. With no stated size, only a large vocabulary gets one."""
    if size is None:
        size = _USUAL_SIZE if vocab_size >= 2 * _USUAL_SIZE else 0
    return LikelyTokens(size, vocab_size) if 0 < size < vocab_size else None


def own_count(likely: LikelyTokens) -> int:
    """Returns how many tokens a request may add to the likely ones."""
    return min(_MOST_OWN, -(-likely.size // 4))


def shortlist_for(head: Matrix, requests: int) -> Shortlist | None:
    """Returns the projection's shortlist, unless it has none or so many requests would add too many rows."""
    if not isinstance(head, Unembedding) or head.shortlist is None:
        return None
    likely = head.shortlist.tokens
    is_few = requests == 1 or requests * own_count(likely) <= _MOST_GATHERED * likely.vocab_size
    return head.shortlist if is_few else None


def own_tokens(
    tokens: Int[Array, "rows width"], length: Int[Array, " rows"], likely: LikelyTokens
) -> Int[Array, "rows own"]:
    """Returns the latest different tokens of each text that are not among the likely ones, and then NO_ROW."""
    row = jnp.arange(len(tokens))[:, None]
    age = jnp.arange(min(_LOOKS_BACK, tokens.shape[1]))[None, :]
    position = length[:, None] - 1 - age
    token = tokens.at[row, position].get(mode="clip")
    is_wanted = (position >= 0) & likely.lacks(token)

    never = jnp.full((len(tokens), likely.vocab_size), _LOOKS_BACK)
    least_age = never.at[row, jnp.where(is_wanted, token, NO_ROW)].min(age, mode="drop")
    is_latest = is_wanted & (least_age.at[row, token].get(mode="clip") == age)

    place = jnp.where(is_latest, is_latest.cumsum(1) - 1, NO_ROW)
    return jnp.full((len(tokens), own_count(likely)), NO_ROW).at[row, place].set(token, mode="drop")


def narrowed(head: Matrix, requests: Requests, dtype: np.dtype) -> Matrix:
    """Returns the target's projection as these requests draft with it. Their own rows are gathered now, as `dtype`."""
    shortlist = shortlist_for(head, requests.num_rows)
    if shortlist is None:
        return head
    assert isinstance(head, Unembedding)
    likely = shortlist.tokens
    tokens = own_tokens(requests.tokens, requests.length, likely)
    own_rows = head.matrix.take(tokens.reshape(-1)).astype(dtype).reshape(*tokens.shape, -1)

    ids = jnp.broadcast_to(jnp.arange(likely.vocab_size), (len(tokens), likely.vocab_size))
    columns = jnp.where(likely.lacks(ids), -1, likely.places(ids))
    own_columns = likely.size + jnp.arange(tokens.shape[1])[None, :]
    columns = columns.at[jnp.arange(len(tokens))[:, None], tokens].set(own_columns, mode="drop")
    return Unembedding.of(_Narrowed(head.matrix, shortlist.matrix, own_rows, columns), head.scale, head.cap)


class _Narrowed(struct.PyTreeNode, Matrix):
    """A projection that scores only the likely tokens and each request's own. Any other has the logit -inf.

    The logits stand under the target's ids, so that logits processors and noise apply as they do there.
    """

    whole: Matrix
    likely: Matrix
    own_rows: Float[Array, "rows own hidden"]
    columns: Int[Array, "rows vocab"]  # This is each token's place among the likely and then the own, or -1.

    def apply(self, x: Array, live: Array | None = None) -> Array:
        """Returns the logits. Each request has equally many rows of `x`, which lie together."""
        rows, dtype = len(self.own_rows), self.own_rows.dtype
        by_request = x.reshape(rows, -1, x.shape[1]).astype(dtype)
        own = jnp.einsum(
            "rnh,roh->rno", by_request, self.own_rows, precision=precision(dtype), preferred_element_type=jnp.float32
        )
        likely = self.likely.apply(x, live).reshape(*by_request.shape[:2], -1)
        scored = jnp.concatenate([likely, own], axis=2).reshape(len(x), -1)
        columns = self.columns.repeat(len(x) // rows, axis=0)
        return jnp.where(columns >= 0, jnp.take_along_axis(scored, columns, 1, mode="clip"), -jnp.inf)

    def take(self, rows: Array) -> Array:
        return self.whole.take(rows)

    def dense(self) -> Array:
        return self.whole.dense()
