"""Drafting from a part of a large vocabulary: its likely tokens, and the other tokens that a request's text has.

The target's output projection can be larger than all of a head's own weights, and each level reads it. The frequent
rows serve most of any text. The request's own tokens bring in its language, its names and its identifiers.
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
_LOOKS_BACK = 2**15  # A request's own tokens are found among this many of its last.
# A step gathers this many rows for all its requests' own tokens. More would take memory on a GPU, and time on a CPU.
_GATHERED = 2**14
_GATHERED_ON_CPU = 2**12
_MOST_OWN = 1024
_LEAST_OWN = 256  # If a request's share is less, the step drafts from the whole vocabulary.


def likely_tokens(vocab_size: int, size: int | None) -> LikelyTokens | None:
    """Returns the tokens of a shortlist, or None for none. With no stated size, only a large vocabulary gets one."""
    if size is None:
        size = _USUAL_SIZE if vocab_size >= 2 * _USUAL_SIZE else 0
    return LikelyTokens(size, vocab_size) if 0 < size < vocab_size else None


def shortlist_for(head: Matrix, requests: int, on_cpu: bool) -> tuple[Shortlist, int] | None:
    """Returns the shortlist that so many requests draft from, if any, and how many own tokens each adds to it."""
    share = (_GATHERED_ON_CPU if on_cpu else _GATHERED) // requests
    if not isinstance(head, Unembedding) or head.shortlist is None or share < _LEAST_OWN:
        return None
    return head.shortlist, min(share, _MOST_OWN, -(-head.shortlist.tokens.size // 4))


def own_tokens(
    tokens: Int[Array, "rows width"], length: Int[Array, " rows"], likely: LikelyTokens, count: int
) -> Int[Array, "rows count"]:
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
    return jnp.full((len(tokens), count), NO_ROW).at[row, place].set(token, mode="drop")


def narrowed(head: Matrix, requests: Requests, dtype: np.dtype, on_cpu: bool) -> Matrix:
    """Returns the target's projection as these requests draft with it. Their own rows are gathered now, as `dtype`."""
    chosen = shortlist_for(head, requests.num_rows, on_cpu)
    if chosen is None:
        return head
    assert isinstance(head, Unembedding)
    shortlist, count = chosen
    tokens = own_tokens(requests.tokens, requests.length, shortlist.tokens, count)
    rows = head.matrix.take(tokens.reshape(-1)).astype(dtype).reshape(*tokens.shape, -1)
    return Unembedding.of(_Narrowed(head.matrix, shortlist, tokens, rows), head.scale, head.cap)


class _Narrowed(struct.PyTreeNode, Matrix):
    """A projection that scores only the likely tokens and each request's own. Any other has the logit -inf.

    The logits stand under the target's ids, so that logits processors and noise apply as they do there.
    """

    whole: Matrix
    shortlist: Shortlist
    own_tokens: Int[Array, "rows own"]
    own_rows: Float[Array, "rows own hidden"]

    def apply(self, x: Array, live: Array | None = None) -> Array:
        """Returns the logits. Each request has equally many rows of `x`, which lie together."""
        logits = self.shortlist.tokens.spread(self.shortlist.matrix.apply(x, live))

        dtype = self.own_rows.dtype
        by_request = x.reshape(len(self.own_rows), -1, x.shape[1]).astype(dtype)
        own_logits = jnp.einsum(
            "rnh,roh->rno", by_request, self.own_rows, precision=precision(dtype), preferred_element_type=jnp.float32
        )
        row = jnp.arange(len(x))[:, None]
        tokens = self.own_tokens.repeat(by_request.shape[1], axis=0)
        return logits.at[row, tokens].set(own_logits.reshape(tokens.shape), mode="drop")

    def take(self, rows: Array) -> Array:
        return self.whole.take(rows)

    def dense(self) -> Array:
        return self.whole.dense()
