"""What an acceptance rule is given, and what it returns."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import Runs
from sdjax.sampling import Context, sample
from sdjax.spec.batch import Step
from sdjax.spec.draft import Tree
from sdjax.spec.requests import Requests


class Scored(NamedTuple):
    """A step's drafts, with the target's logits after each root and node.

    Values come in two layouts. A flat one has an entry for each row of `logits`, and the other is [rows, tree].
    """

    logits: Float[Array, "size vocab"]
    context: Context  # This says how each row of logits is sampled.
    runs: Runs  # Its `row` and `index` are the request and the node of each row of logits.
    step: Step
    requests: Requests
    tree: Tree

    @classmethod
    def of(cls, logits: Float[Array, "size vocab"], step: Step, requests: Requests, tree: Tree) -> "Scored":
        runs = Runs.of(step.num_logits, len(logits))
        row, node = runs.row, runs.index

        # Penalties and bad words see a node's own path, as if it had been committed.
        path = jnp.take_along_axis(_node_tokens(requests)[row], tree.paths(row, node)[:, 1:], axis=1)
        position = requests.length[row] + tree.depths.at[row, node].get(mode="clip")
        return cls(logits, requests.context(row, position, path), runs, step, requests, tree)

    @property
    def tokens(self) -> Int[Array, "rows tree"]:
        """The draft's tokens under `Tree`'s numbers. The root's entry means nothing."""
        return _node_tokens(self.requests)

    def samples(self) -> Int[Array, "rows tree"]:
        """Returns the target's sample after each node, or -1 where its logits allow none."""
        return self.drawn(*sample(self.logits, self.context, self.requests.processors, self.runs.total))

    def drawn(self, token: Int[Array, " size"], prob: Float[Array, " size"]) -> Int[Array, "rows tree"]:
        """Returns flat tokens by node, with -1 for one whose probability is NaN."""
        places = self._places()
        return jnp.where(jnp.isnan(prob), -1, token).at[places].get(mode="clip")

    def by_node(self, flat: Array) -> Array:
        """Returns flat values as [rows, tree]. Those of a node that is not verified mean nothing."""
        return flat.at[self._places()].get(mode="clip")

    def flat(self, by_node: Array) -> Array:
        """Returns the entry of each row of logits, from values that are indexed by request and node."""
        return by_node.at[self.runs.row, self.runs.index].get(mode="clip")

    def _places(self) -> Int[Array, "rows tree"]:
        return self.runs.first[:, None] + jnp.arange(self.tree.parents.shape[1])[None, :]


class Verdict(NamedTuple):
    """Which nodes a rule keeps, and what it puts after each. The kept nodes that the root reaches are one path."""

    is_kept: Bool[Array, "rows tree"]
    following: Int[Array, "rows tree"]  # This is a node's kept child if it has one, and else the target's own token.

    @classmethod
    def matching(cls, scored: Scored, following: Int[Array, "rows tree"]) -> "Verdict":
        """Keeps each node that equals the token which follows its parent."""
        at_parent = jnp.take_along_axis(following, scored.tree.parents, axis=1)
        return cls(scored.tokens == at_parent, following)


class Rule(abc.ABC):
    """A way to decide how much of a draft is accepted. It is a frozen dataclass, since programs are keyed by it."""

    @abc.abstractmethod
    def verify(self, scored: Scored) -> Verdict: ...


def _node_tokens(requests: Requests) -> Int[Array, "rows tree"]:
    return jnp.pad(requests.draft.tokens, ((0, 0), (1, 0)))
