"""The classic rejection sampler (Leviathan et al. 2023; Chen et al. 2023). It keeps the distribution, not the text.

It is an option. The default rule, which keeps the text, is `accept` in `spec/step.py`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.platform.control import map_rows
from sdjax.sampling import noise
from sdjax.sampling.processors import LogitsProcessors
from sdjax.sampling.sampler import Context, draw, process

_DRAFT_STREAM, _COIN_STREAM = 1, 2


def propose(
    logits: Float[Array, "n vocab"], context: Context, processors: LogitsProcessors, live: Int[Array, ""]
) -> tuple[Int[Array, " n"], Float[Array, " n"], Float[Array, "n vocab"]]:
    """Samples with noise of the drafter's own. Returns the token, its probability and the whole distribution q."""

    def pick(logits: Array, context: Context) -> tuple[Array, Array, Array]:
        processed = process(logits, context, processors)
        broken = jnp.isnan(processed).any(1, keepdims=True)  # then any q will do, so long as the token is drawn from it
        processed = jnp.where(broken, 0, processed)
        token, prob = draw(processed, context.with_stream(_DRAFT_STREAM))
        return token, prob, jax.nn.softmax(processed)

    return map_rows(pick, live, logits, context)


def coin(context: Context) -> Float[Array, " n"]:
    """Returns a uniform draw for each row's position. It is independent of the target's and the drafter's noise."""
    return noise.uniform(noise.fork(context.sampling.key, _COIN_STREAM), context.position, jnp.arange(1))[:, 0]


def verify(
    logits: Float[Array, "n vocab"],
    context: Context,
    processors: LogitsProcessors,
    live: Int[Array, ""],
    drafted: Bool[Array, " n"],
    token: Int[Array, " n"],
    q: Float[Array, "n vocab"],
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Keeps each drafted token with probability p / q, or else draws one from p - q. Other rows are as in `sample`."""

    def pick(logits: Array, context: Context, drafted: Array, token: Array, q: Array) -> tuple[Array, Array]:
        processed = process(logits, context, processors)
        p = jax.nn.softmax(processed)
        drafted &= context.sampling.temperature > 0
        p_token, q_token = (jnp.take_along_axis(x, token[:, None], 1)[:, 0] for x in (p, q))
        uniform = coin(context)
        residual = jnp.maximum(p - q, 0)
        use_residual = drafted & (residual.sum(1) > 0)  # rounding can reject a token though p equals q
        other, prob = draw(jnp.where(use_residual[:, None], jnp.log(residual), processed), context)
        return jnp.where(drafted & (uniform * q_token < p_token), token, other), prob

    return map_rows(pick, live, logits, context, drafted, token, q)
