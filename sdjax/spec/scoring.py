"""Score: extend each request by a prompt chunk, or by its last token and draft, all in one pass of the target."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache
from sdjax.models import Decoder
from sdjax.ops.linear import Matrix
from sdjax.spec.requests import Requests, within_budget
from sdjax.spec.tree import Tree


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

    def scored(self, size: int) -> Int[Array, " size"]:
        """The batch's tokens that need logits: each root and then its nodes. Padding comes last."""
        runs = Runs.of(self.num_logits, size)
        return jnp.where(runs.live, (self.first + self.known - 1)[runs.row] + runs.index, 0)


class Batch(struct.PyTreeNode):
    step: Step
    tokens: TokenBatch


def make_batch(requests: Requests, size: int, counts: Int[Array, " rows"] | None = None) -> Batch:
    """Lays out at most `counts` tokens of each request (by default all it has), and at most `size` in all.

    The counts are only bounds. Positions come from the device's own state, so the host may plan from stale figures.
    """
    start, pending = requests.computed, requests.length - requests.computed
    wanted = jnp.where(requests.done, 0, jnp.minimum(pending + requests.draft.count, requests.capacity - start))
    counts = within_budget(wanted if counts is None else jnp.minimum(counts, wanted), size)
    known = jnp.minimum(counts, pending)
    step = Step(start, known, counts - known, (counts > 0) & (known == pending))

    runs = Runs.of(counts, size)
    row, root = runs.row, (requests.length - 1)[runs.row]
    index = start[row] + runs.index
    tokens = TokenBatch.causal(runs, requests.table, start, requests.tokens.at[row, index].get(mode="clip"))
    if requests.draft.tokens.shape[1]:
        tree, drafted = Tree.of(requests.draft), runs.live & (index > root)
        node = jnp.where(drafted, index - root, 0)
        tokens = tokens.replace(
            tokens=jnp.where(drafted, requests.draft.tokens[row, node - 1], tokens.tokens),
            positions=jnp.where(drafted, root + tree.depths[row, node], tokens.positions),
            base=jnp.where(drafted, root, tokens.base),
            bits=jnp.where(drafted[:, None], tree.bits[row, node], 0),
        )
    return Batch(step, tokens)


def score(
    model: Decoder, cache: KVCache, batch: Batch, feature_layers: Sequence[int] = ()
) -> tuple[Float[Array, "size vocab"], Float[Array, "size features"], KVCache]:
    """The logits after each root and node, the features of every token, and the cache with all of them in it."""
    hidden, features, cache = model.extend(cache, batch.tokens, feature_layers)
    return step_logits(model.head, hidden, batch.step, len(hidden)), features, cache


def step_logits(
    head: Matrix, hidden: Float[Array, "tokens hidden"], step: Step, size: int
) -> Float[Array, "size vocab"]:
    """The end of `score`. The engine runs it apart, sized by the few rows that need it."""
    return head.apply(hidden[step.scored(size)], step.num_logits.sum())
