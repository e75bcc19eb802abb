"""Block verification (Sun et al. 2024). It keeps the distribution, and accepts at least as much as the standard rule.

The standard rule ends at the first token that fails. This one judges every prefix of the chain and keeps the longest
that passes, so a later token that the target likes can make up for an earlier one. With p and q for the target's and
the drafter's distribution after the first i tokens:

    weight[0] = 1
    weight[i + 1] = min(1, weight[i] * p(token) / q(token))
    residual[i] = max(0, weight[i] * p - q)                     After the last token, q is 0.
    chance[i] = sum(residual[i]) / (sum(residual[i]) + 1 - weight[i])

Prefix i passes with that chance, and the token after the longest one that passes is drawn from its residual.

The outcome thus depends on draft tokens and coins beyond it. The next step drafts for those positions again, so it must
not get the same noise there. Both kinds of noise therefore depend on where the draft starts, too.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sdjax.platform.control import map_rows
from sdjax.sampling import Context, process, rejection
from sdjax.sampling.sampler import distribution, draw
from sdjax.spec.rules.verdict import Rule, Scored, Verdict


@dataclasses.dataclass(frozen=True)
class Block(Rule):
    """Keeps the longest prefix of a chain that passes as a whole."""

    def verify(self, scored: Scored) -> Verdict:
        requests, runs = scored.requests, scored.runs
        draft = requests.draft
        assert draft.distributions is not None
        if not draft.has_fresh_noise:
            raise ValueError(
                "block verification needs a drafter that was loaded with rejection_sample_method='block'; "
                "one for 'standard' reuses its noise, which would change the distribution"
            )

        def distributions(logits: Array, context: Context, child: Array, q: Array) -> tuple[Array, Array, Array]:
            """Returns the processed logits, p and q. A greedy request's draft is not random."""
            processed = process(logits, context, requests.processors)
            is_greedy = context.sampling.temperature[:, None] == 0
            p = jnp.nan_to_num(distribution(processed, context))
            return processed, p, jnp.where(is_greedy, jax.nn.one_hot(child, q.shape[1]), q)

        def log_ratio(logits: Array, context: Context, child: Array, q: Array) -> Array:
            _, p, q = distributions(logits, context, child, q)
            p_child, q_child = (jnp.take_along_axis(one, child[:, None], 1, mode="clip")[:, 0] for one in (p, q))
            return jnp.log(p_child) - jnp.log(jnp.maximum(q_child, jnp.finfo(q.dtype).tiny))

        def from_residual(
            logits: Array, context: Context, child: Array, q: Array, has_child: Array, weight: Array
        ) -> tuple[Array, Array, Array]:
            """Returns a token from the residual, its probability, and the residual's sum."""
            processed, p, q = distributions(logits, context, child, q)
            residual = jnp.maximum(weight[:, None] * p - jnp.where(has_child[:, None], q, 0), 0)
            mass = residual.sum(1)
            use_residual = has_child & (mass > 0)  # Rounding can end a draft though p equals q.
            token, prob = draw(jnp.where(use_residual[:, None], jnp.log(residual), processed), context)
            return token, prob, mass

        # In a chain, the child of node i is draft token i.
        nodes = scored.logits, scored.context, scored.flat(draft.tokens), scored.flat(draft.distributions)
        weight = _weights(scored.by_node(map_rows(log_ratio, runs.total, *nodes)))
        has_child = runs.index < scored.step.nodes[runs.row]
        token, prob, mass = map_rows(from_residual, runs.total, *nodes, has_child, scored.flat(weight))

        coin = scored.by_node(rejection.coin(scored.context.with_noise_of(requests.length[runs.row])))
        mass = scored.by_node(mass)
        passes = (weight == 1) | (coin * (mass + (1 - weight)) < mass)
        node = jnp.arange(weight.shape[1])[None, :]
        depth = jnp.where(passes & (node <= scored.step.nodes[:, None]), node, 0).max(1, keepdims=True)
        children = jnp.roll(scored.tokens, -1, axis=1)
        return Verdict(node <= depth, jnp.where(node < depth, children, scored.drawn(token, prob)))


def _weights(log_ratios: Float[Array, "rows tree"]) -> Float[Array, "rows tree"]:
    """Returns each prefix's weight, from log(p / q) of each node's child.

    A running product that is capped at 1 is the plain product over its own highest value so far, which needs no loop.
    """
    log_products = jnp.cumsum(jnp.pad(log_ratios[:, :-1], ((0, 0), (1, 0))), axis=1)
    return jnp.exp(log_products - jax.lax.cummax(log_products, axis=1))
