"""Score: extend each request by a prompt chunk, or by its last token and draft, all in one pass of the target."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache
from sdjax.models import Decoder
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


class Batch(struct.PyTreeNode):
    step: Step
    tokens: TokenBatch
    scored: Int[Array, " size"]  # the tokens that need logits, each root and then its nodes; padding comes last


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
    scored = Runs.of(step.num_logits, size)
    return Batch(step, tokens, jnp.where(scored.live, (runs.first + known - 1)[scored.row] + scored.index, 0))


def score_hidden(
    model: Decoder, cache: KVCache, batch: Batch, feature_layers: Sequence[int] = ()
) -> tuple[Float[Array, "size hidden"], Float[Array, "size features"], KVCache]:
    """`score` short of the output projection, which the engine sizes by the few rows that need it."""
    hidden, features, cache = model.extend(cache, batch.tokens, feature_layers)
    return hidden[batch.scored], features, cache


def score(
    model: Decoder, cache: KVCache, batch: Batch, feature_layers: Sequence[int] = ()
) -> tuple[Float[Array, "size vocab"], Float[Array, "size features"], KVCache]:
    """The logits after each of `batch.scored`, the features of every token, and the cache with all of them in it."""
    hidden, features, cache = score_hidden(model, cache, batch, feature_layers)
    return model.logits(hidden, batch.step.num_logits.sum()), features, cache
