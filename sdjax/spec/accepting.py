"""Accept and commit.

The target samples at every node as it would with no draft, and acceptance follows the child that equals the sample.
So a draft decides only how many tokens a step yields, never which.
"""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import Runs
from sdjax.cache.paged import KVCache
from sdjax.sampling import rejection, sample
from sdjax.spec.requests import NO_ROW, Requests
from sdjax.spec.scoring import Step
from sdjax.spec.tree import Tree


class Accepted(struct.PyTreeNode):
    step: Step
    path: Int[Array, "rows nodes"]  # the accepted node at each depth, from the root (0) on
    depth: Int[Array, " rows"]  # how many draft tokens were accepted
    tokens: Int[Array, "rows nodes"]  # those, then the target's own: a correction, or the bonus token
    count: Int[Array, " rows"]  # how many of `tokens` are emitted, before a stop trims them
    broken: Bool[Array, " rows"]  # The last emitted token is -1: the logits there were not finite, or all masked.

    def batch_index(self, row: Int[Array, " n"], position: Int[Array, " n"]) -> Int[Array, " n"]:
        """Where in the step's batch the known or accepted token at each position lay."""
        offset, root = position - self.step.start[row], self.step.known[row] - 1
        node = self.path.at[row, jnp.maximum(offset - root, 0)].get(mode="clip")
        return self.step.first[row] + jnp.maximum(jnp.minimum(offset, root), 0) + node


def accept(logits: Float[Array, "size vocab"], step: Step, requests: Requests, bonus: bool = True) -> Accepted:
    """With bonus=False, a draft that is accepted down to a leaf yields no further token."""
    tree = Tree.of(requests.draft)
    node = jnp.arange(tree.parents.shape[1])[None, :]
    sampled = _sample_each_node(logits, step, requests, tree)

    verified = node <= step.nodes[:, None]
    agrees = jnp.pad(requests.draft.tokens, ((0, 0), (1, 0))) == jnp.take_along_axis(sampled, tree.parents, 1)
    last, row = tree.deepest((node == 0) | (verified & agrees)), jnp.arange(requests.num_rows)
    path, depth = tree.paths(row, last), tree.depths[row, last]
    tokens = jnp.take_along_axis(sampled, path, 1)

    count = jnp.where(step.samples, depth + 1, 0)
    if not bonus:
        has_child = (verified & (tree.parents == last[:, None])).any(1)
        count -= (depth > 0) & ~has_child
    broken = ((tokens < 0) & (node < count[:, None])).any(1)
    return Accepted(step, path, depth, tokens, count, broken)


def _sample_each_node(logits: Array, step: Step, requests: Requests, tree: Tree) -> Int[Array, "rows nodes"]:
    """The token that the target puts after each node; -1 where it has none."""
    runs, draft = Runs.of(step.num_logits, len(logits)), requests.draft
    row, node = runs.row, runs.index
    path = jnp.take_along_axis(jnp.pad(draft.tokens, ((0, 0), (1, 0)))[row], tree.paths(row, node)[:, 1:], 1)
    context = requests.context(row, requests.length[row] + tree.depths.at[row, node].get(mode="clip"), path)
    if draft.distributions is None:
        token, prob = sample(logits, context, requests.rules, runs.total)
    else:
        child, q = (field.at[row, node].get(mode="clip") for field in (draft.tokens, draft.distributions))
        token, prob = rejection.verify(logits, context, requests.rules, runs.total, node < step.nodes[row], child, q)
    places = runs.first[:, None] + jnp.arange(tree.parents.shape[1])[None, :]
    return jnp.where(jnp.isnan(prob), -1, token).at[places].get(mode="clip")


def commit(
    cache: KVCache, requests: Requests, accepted: Accepted, max_nodes: int | None = None
) -> tuple[KVCache, Requests]:
    """Appends the new tokens, up to a stop or the limit. Rejected nodes are forgotten by the shorter length.

    `max_nodes`, a bound on the nodes that the step verified, saves work on trees when few of the rows are in use.
    """
    step, offset = accepted.step, jnp.arange(accepted.tokens.shape[1])[None, :]
    if requests.draft.parents is not None:
        most = max_nodes or requests.draft.parents.size
        cache = cache.keep_paths(requests.table, requests.length - 1, accepted.path, accepted.depth, most)

    stops = (accepted.tokens[:, :, None] == requests.stop_ids[:, None, :]).any(2)
    ends = (stops | (requests.length[:, None] + offset + 1 >= requests.limit[:, None])) & (
        offset < accepted.count[:, None]
    )
    count = jnp.where(ends.any(1), jnp.argmax(ends, axis=1) + 1, accepted.count)
    positions = jnp.where(offset < count[:, None], requests.length[:, None] + offset, NO_ROW)
    tokens = requests.tokens.at[jnp.arange(requests.num_rows)[:, None], positions].set(accepted.tokens, mode="drop")
    return cache, requests.replace(
        tokens=tokens,
        rules=requests.rules and requests.rules.count(requests.row, accepted.tokens, offset < count[:, None]),
        length=requests.length + count,
        computed=requests.computed + step.known + jnp.maximum(count - 1, 0),
        done=requests.done | ends.any(1) | accepted.broken,
        draft=requests.draft.replace(count=jnp.where(step.samples, 0, requests.draft.count)),
    )
