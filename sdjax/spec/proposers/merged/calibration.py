"""Turns what proposers claim into odds of acceptance, and learns how from the tokens that the target samples.

It is a multinomial logistic regression over a node's children, with one gradient step for each engine step. A node
teaches whenever the target samples after its parent, whether or not the node itself was verified.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from sdjax.spec.proposers.merged.trees import path_steps

_LEARNING_RATE = 0.3
_DECAY = 0.998  # of the squared gradients, so that learning never stops
_EPSILON = 6.0  # is added to them, which keeps the first steps small


class Evidence(struct.PyTreeNode):
    """A pool of nodes, kept until the next step has been sampled."""

    start: Int[Array, " rows"]  # the root's position
    path: UInt32[Array, "rows n"]
    parent: UInt32[Array, "rows n"]
    odds: Float[Array, "rows n sources"]


class Calibration(struct.PyTreeNode):
    """Learned corrections to each source's probabilities, for each group of requests. All zeros means none."""

    # For each source: a change of slope, a bias, and a bias below the first level. Then one for each set that agrees.
    values: Float[Array, "groups count"]
    squares: Float[Array, "groups count"]

    @classmethod
    def neutral(cls, sources: int, groups: int) -> "Calibration":
        return cls(*(jnp.zeros((groups, 3 * sources + 2**sources)) for _ in range(2)))

    def without(self, forgotten: Bool[Array, " groups"]) -> "Calibration":
        """Returns it with these groups' corrections set back to none."""
        return jax.tree.map(lambda field: jnp.where(forgotten[:, None], 0, field), self)

    def odds(self, evidence: Evidence, group: Int[Array, " rows"]) -> Float[Array, "rows n"]:
        """Returns each node's calibrated odds, from those that the sources claim."""
        values = self.values[group]
        sources = evidence.odds.shape[2]
        slope, bias, deeper = (values[:, None, i * sources : (i + 1) * sources] for i in range(3))
        claims = evidence.odds > 0
        below = (evidence.parent != 0)[:, :, None]
        scores = jnp.exp(slope) * jnp.log(jnp.where(claims, evidence.odds, 1)) + bias + below * deeper
        agreeing = (claims << jnp.arange(sources)[None, None, :]).sum(2)
        bonus = jnp.take_along_axis(values[:, 3 * sources :], agreeing, 1) + 0.5 * (claims.sum(2) - 1)
        return jnp.where(claims, jnp.exp(jnp.minimum(scores + bonus[:, :, None], 12)), 0).sum(2)

    def learn(
        self, evidence: Evidence, group: Int[Array, " rows"], tokens: Int[Array, "rows k"], count: Int[Array, " rows"]
    ) -> "Calibration":
        """Takes one gradient step. The first `count` of `tokens` are what the target sampled after `evidence`."""
        depths = jnp.arange(1, tokens.shape[1] + 1)[None, :]
        steps = path_steps(tokens, depths)
        paths = steps.cumsum(1, dtype=jnp.uint32)
        sampled = (depths <= count[:, None])[:, :, None]
        tried = sampled & (evidence.parent[:, None, :] == (paths - steps)[:, :, None])
        hit = (tried & (evidence.path[:, None, :] == paths[:, :, None])).any(1) & (evidence.odds.sum(2) > 0)

        def cross_entropy(values: Array) -> Array:
            odds = self.replace(values=values).odds(evidence, group)
            total = jnp.log1p(jnp.where(tried, odds[:, None, :], 0).sum(2)).sum()
            return total - jnp.log(jnp.where(hit, odds + 1e-12, 1)).sum()

        gradient = jnp.nan_to_num(jax.grad(cross_entropy)(self.values))
        squares = jnp.where(gradient == 0, 1, _DECAY) * self.squares + gradient**2
        values = self.values - _LEARNING_RATE * gradient / jnp.sqrt(_EPSILON + squares)
        return Calibration(jnp.clip(values, -8, 8), squares)
