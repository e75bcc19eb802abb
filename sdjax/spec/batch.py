"""What the functions of `step.py` hand to each other."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from sdjax.cache.batch import Runs, TokenBatch


class Step(struct.PyTreeNode):
    """What a step does for each request. In the batch its known tokens come first, then its draft nodes."""

    start: Int[Array, " rows"]  # the position of its first token in this step
    known: Int[Array, " rows"]  # how many of its own tokens go through the target
    nodes: Int[Array, " rows"]  # how many draft nodes are verified
    samples: Bool[Array, " rows"]  # whether its last token is among them, so that new ones follow

    @property
    def num_logits(self) -> Int[Array, " rows"]:
        return jnp.where(self.samples, 1 + self.nodes, 0)

    @property
    def first(self) -> Int[Array, " rows"]:
        """Where each request's tokens start in the batch."""
        counts = self.known + self.nodes
        return jnp.cumsum(counts) - counts

    @property
    def first_node(self) -> Int[Array, " rows"]:
        """Where each request's nodes start among all the step's."""
        return jnp.cumsum(self.nodes) - self.nodes

    def scored(self, size: int) -> Int[Array, " size"]:
        """Returns where the tokens that need logits lie in the batch: each root, then its nodes. Padding comes last."""
        runs = Runs.of(self.num_logits, size)
        return jnp.where(runs.live, (self.first + self.known - 1)[runs.row] + runs.index, 0)


class Batch(struct.PyTreeNode):
    """What `make_batch` returns: each request's part in the step, and the flat tokens that the target reads."""

    step: Step
    tokens: TokenBatch


class Accepted(struct.PyTreeNode):
    """What `accept` returns: the path that the target took through each draft, and the tokens that it yields."""

    step: Step
    path: Int[Array, "rows tree"]  # the accepted node at each depth, from the root (0) on
    depth: Int[Array, " rows"]  # how many draft tokens were accepted
    tokens: Int[Array, "rows tree"]  # those, then the target's own: a correction, or the bonus token
    count: Int[Array, " rows"]  # how many of `tokens` are emitted, before a stop trims them
    broken: Bool[Array, " rows"]  # The last emitted token is -1: the logits there were not finite, or all masked.

    def batch_index(self, row: Int[Array, " n"], position: Int[Array, " n"]) -> Int[Array, " n"]:
        """Returns where in the step's batch the known or accepted token at each position lay."""
        offset = position - self.step.start[row]
        root = self.step.known[row] - 1
        node = self.path.at[row, jnp.maximum(offset - root, 0)].get(mode="clip")
        return self.step.first[row] + jnp.maximum(jnp.minimum(offset, root), 0) + node
