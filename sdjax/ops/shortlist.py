"""The part of a vocabulary that most text is made of, and those rows of an output projection."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.ops.linear import Matrix


@dataclasses.dataclass(frozen=True)
class LikelyTokens:
    """The first and the last ids of a vocabulary, `size` in all.

    BPE numbers its tokens roughly by frequency. The special tokens, such as the end of a turn, come after them all.
    """

    size: int
    vocab_size: int

    @property
    def ids(self) -> np.ndarray:
        return np.r_[: self._first, self._first + self._skipped : self.vocab_size]

    def lacks(self, tokens: Int[Array, "*shape"]) -> Array:
        """Returns whether each token is outside it."""
        return (tokens >= self._first) & (tokens < self._first + self._skipped)

    def spread(self, logits: Float[Array, "n size"]) -> Float[Array, "n vocab"]:
        """Returns the logits of `ids` under those ids, with -inf for the tokens that it lacks."""
        skipped = jnp.full((len(logits), self._skipped), -jnp.inf, logits.dtype)
        return jnp.concatenate([logits[:, : self._first], skipped, logits[:, self._first :]], axis=1)

    @property
    def _first(self) -> int:
        return self.size - self.size // 16

    @property
    def _skipped(self) -> int:
        return self.vocab_size - self.size


class Shortlist(struct.PyTreeNode):
    """An output projection's rows for the likely tokens, as a matrix of their own."""

    matrix: Matrix
    tokens: LikelyTokens = struct.field(pytree_node=False)
