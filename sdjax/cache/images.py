"""What images change in a batch: some tokens' embeddings, their positions for rope, and how far ahead they see."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import ImageTokens, TokenBatch


class ImageInputs(struct.PyTreeNode):
    """A stretch of each row's prompt, as the host describes it. The stretches lie end to end."""

    start: Int[Array, " rows"]  # This is the position of a stretch's first token.
    count: Int[Array, " rows"]
    first: Int[Array, " rows"]  # The stretch lies from here on in the arrays below.
    is_image: Bool[Array, " size"]
    embeddings: Float[Array, "size hidden"]
    rope_positions: Int[Array, "3 size"] | None  # Only a multimodal rope has them.
    ends: Int[Array, " size"] | None  # If an image's tokens see each other, each sees up to here. Text has 0.

    def into(self, batch: TokenBatch) -> TokenBatch:
        """Returns the batch, with these inputs for the tokens that the stretches cover."""
        row = batch.runs.row
        offset = batch.indices - self.start[row]
        is_covered = batch.runs.live & (offset >= 0) & (offset < self.count[row])
        place = jnp.where(is_covered, self.first[row] + offset, 0)
        ends = None if self.ends is None else jnp.where(is_covered, self.ends[place], 0)
        batch = batch.replace(images=ImageTokens(is_covered & self.is_image[place], self.embeddings[place], ends))
        if self.rope_positions is None:
            return batch
        own = jnp.where(is_covered[None, :], self.rope_positions[:, place], batch.rope_positions[None, :])
        return batch.replace(shifted_positions=own)
