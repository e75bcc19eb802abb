"""A trainer's batch: rows that may be padded anywhere, and may each hold several sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int


class Packing(NamedTuple):
    """A batch with each row's padding moved to its end, so that every sequence is one unbroken run."""

    tokens: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]  # They count from the start of each token's sequence. Padding has 0.
    places: Int[Array, "batch length"] | None  # Each given token now stands here. With None, none has moved.

    @classmethod
    def of(cls, tokens: Any, attention_mask: Any, segment_ids: Any, vocab_size: int) -> "Packing":
        _check(tokens, attention_mask, segment_ids, vocab_size)
        tokens = jnp.asarray(tokens)
        segments = jnp.zeros_like(tokens) if segment_ids is None else jnp.asarray(segment_ids)
        is_real, places = jnp.ones(tokens.shape, bool), None
        if attention_mask is not None:
            is_real = jnp.asarray(attention_mask) != 0
            order = jnp.argsort(~is_real, axis=1, stable=True)
            places = jnp.argsort(order, axis=1)
            tokens, segments, is_real = (jnp.take_along_axis(one, order, 1) for one in (tokens, segments, is_real))
        column = jnp.arange(tokens.shape[1])[None, :]
        begins = (segments != jnp.roll(segments, 1, axis=1)) | ~is_real
        positions = column - jax.lax.cummax(jnp.where(begins, column, 0), axis=1)
        return cls(jnp.where(is_real, tokens, 0), positions, places)

    def as_given(self, values: Array) -> Array:
        """Moves each token's values back to where the token was given."""
        if self.places is None:
            return values
        return values[jnp.arange(len(values))[:, None], self.places]


def _check(tokens: Any, attention_mask: Any, segment_ids: Any, vocab_size: int) -> None:
    shape = np.shape(tokens)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"tokens must have the shape (batch, length), not {shape}")
    for name, given in (("attention_mask", attention_mask), ("segment_ids", segment_ids)):
        if given is not None and np.shape(given) != shape:
            raise ValueError(f"{name} must have the shape of tokens, {shape}, not {np.shape(given)}")
    if isinstance(tokens, jax.core.Tracer) or isinstance(attention_mask, jax.core.Tracer):
        return
    real = np.asarray(tokens) if attention_mask is None else np.asarray(tokens)[np.asarray(attention_mask) != 0]
    if len(outside := real[(real < 0) | (real >= vocab_size)]):
        raise ValueError(f"token id {outside[0]} is outside the vocabulary of {vocab_size}")
