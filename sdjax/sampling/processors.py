"""Masks, bias and penalties. Each sees a draft node's own path, as if its ancestors were committed."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

MAX_BAD_WORDS = 2048  # token sequences
MAX_BAD_WORD_TOKENS = 16
ANY = -2  # pads a bad word on the left; -1 is "no token"


class LogitsProcessors(struct.PyTreeNode):
    """The settings and token counts of each request's logits processors.

    They are as wide as the vocabulary, so only a request that has some fills its row. Any other's is stale and ignored.
    """

    bias: Float[Array, "rows vocab"]  # -inf masks a token
    stops: Bool[Array, "rows vocab"]  # masked until min_tokens
    in_prompt: Bool[Array, "rows vocab"]
    counts: Int[Array, "rows vocab"]  # of the committed output
    penalties: Float[Array, "rows 3"]  # repetition, frequency, presence
    min_length: Int[Array, " rows"]
    bad_words: Int[Array, "rows words length"]

    def count(
        self, row: Int[Array, " n"], tokens: Int[Array, "n width"], live: Bool[Array, "n width"]
    ) -> "LogitsProcessors":
        """Adds the `live` ones of each row's new tokens to its counts."""
        columns = jnp.where(live & (tokens >= 0), tokens, self.counts.shape[1])
        return self.replace(counts=self.counts.at[row[:, None], columns].add(1, mode="drop"))


class History(NamedTuple):
    """The output before each position that is sampled."""

    recent: Int[Array, "n length"]  # its last few tokens, with -1 before its start
    tokens: Int[Array, "n width"]  # where it differs from the committed output: these tokens
    change: Int[Array, "n width"]  # occur this much more often


def apply_processors(
    logits: Float[Array, "n vocab"],
    processors: LogitsProcessors,
    row: Int[Array, " n"],
    position: Int[Array, " n"],
    history: History,
) -> Float[Array, "n vocab"]:
    """Returns the logits after each row's bias, bad words, min_tokens and penalties, in this order."""
    size = logits.shape[1]
    each = jnp.arange(len(logits))[:, None]

    def own(table: Array) -> Array:
        return table.at[row].get(mode="clip")

    def scatter(values: Array, tokens: Array, update: Array) -> Array:
        return values.at[each, jnp.where(tokens >= 0, tokens, size)].add(update, mode="drop")

    # A drafter's vocabulary may be shorter than the tables.
    tables = processors.bias, processors.stops, processors.in_prompt, processors.counts
    bias, stops, in_prompt, counts = (own(table)[:, :size] for table in tables)
    words = own(processors.bad_words)
    begun = ((words[..., :-1] == history.recent[:, None, :]) | (words[..., :-1] == ANY)).all(-1)
    logits = scatter(logits + bias, words[..., -1], jnp.where(begun, -jnp.inf, 0))
    logits = jnp.where(stops & (position < own(processors.min_length))[:, None], -jnp.inf, logits)

    counts = scatter(counts, history.tokens, history.change)
    repetition, frequency, presence = own(processors.penalties).T[..., None]
    penalized = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(in_prompt | (counts > 0), penalized, logits)
    return logits - frequency * counts - presence * (counts > 0)
