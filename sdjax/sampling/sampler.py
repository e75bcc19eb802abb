"""The token at a position is the argmax of the processed logits plus that position's Gumbel noise.

The target and its drafter both call `sample`, so they tend to pick the same token.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from sdjax.ops.dispatch import NO_KERNELS, Backend
from sdjax.ops.scores import argmax, largest, sum_of_exponentials
from sdjax.platform.control import map_rows, only_if
from sdjax.sampling import filters, noise
from sdjax.sampling.processors import History, LogitsProcessors, apply_processors


class Sampling(struct.PyTreeNode):
    """Each request's sampling values."""

    key: UInt32[Array, "rows 2"]
    temperature: Float[Array, " rows"]  # 0 is greedy
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    has_logits_processors: Bool[Array, " rows"]
    filtered: bool = struct.field(pytree_node=False, default=True)  # False compiles no logits processors or filters
    suppressed: tuple[int, ...] = struct.field(pytree_node=False, default=())  # The model may never write these.
    filters_roughly: bool = struct.field(pytree_node=False, default=False)  # top-k and top-p may keep a few more.
    backend: Backend = struct.field(pytree_node=False, default=NO_KERNELS)  # Its kernels search the logits.

    def take(self, rows: Int[Array, " n"]) -> "Sampling":
        return jax.tree.map(lambda values: values[rows], self)

    def without_suppressed(self, logits: Float[Array, "n vocab"]) -> Float[Array, "n vocab"]:
        """Masks the suppressed tokens. A drafter's vocabulary may end before some of them."""
        ids = [token for token in self.suppressed if token < logits.shape[1]]
        return logits.at[:, jnp.array(ids)].set(-jnp.inf) if ids else logits


class Context(struct.PyTreeNode):
    """All that decides how each row of logits is sampled. `Requests.context` makes one."""

    sampling: Sampling
    row: Int[Array, " n"]  # in the `LogitsProcessors`
    position: Int[Array, " n"]  # of the token to be sampled
    history: History

    def for_guessing(self) -> "Context":
        """Returns it for a drafter that only guesses the target's token, and so can do with cheaper filters."""
        return self.replace(sampling=self.sampling.replace(filters_roughly=True))

    def with_stream(self, stream: int) -> "Context":
        """Returns it with noise that is independent of the target's and of any other stream's."""
        return self.replace(sampling=self.sampling.replace(key=noise.fork(self.sampling.key, stream)))

    def with_noise_of(self, draft_start: Int[Array, " n"]) -> "Context":
        """Returns it with noise that no draft which starts at another position has."""
        return self.replace(sampling=self.sampling.replace(key=noise.fold_in(self.sampling.key, draft_start)))

    def with_masks_alone(self) -> "Context":
        """Returns it with no temperature and no filters, so that `process` gives -inf only to a masked token."""
        zeros = jnp.zeros_like(self.sampling.top_p)
        unfiltered = {"top_k": jnp.zeros_like(self.sampling.top_k), "top_p": zeros + 1, "min_p": zeros}
        return self.replace(sampling=self.sampling.replace(temperature=zeros, **unfiltered))


@jax.jit  # so that it is traced once for all the programs that use it
def process(logits: Float[Array, "n vocab"], context: Context, processors: LogitsProcessors) -> Float[Array, "n vocab"]:
    """Returns the logits of the distribution to sample from, with the largest at 0. Greedy rows keep their scale."""
    sampling = context.sampling
    logits = sampling.without_suppressed(logits)

    def with_processors(logits: Array) -> Array:
        changed = apply_processors(logits, processors, context.row, context.position, context.history)
        return jnp.where(sampling.has_logits_processors[:, None], changed, logits)

    if sampling.filtered:
        logits = only_if(sampling.has_logits_processors.any(), with_processors, logits)
    temperature = jnp.where(sampling.temperature > 0, sampling.temperature, 1)
    logits = (logits - largest(logits, sampling.backend)) / temperature[:, None]  # shifted first, so nothing overflows
    if sampling.filtered:
        search = sampling.filters_roughly, sampling.backend
        logits = jnp.where(logits < jnp.log(sampling.min_p)[:, None], -jnp.inf, logits)
        logits = only_if((sampling.top_k > 0).any(), lambda x: filters.top_k(x, sampling.top_k, *search), logits)
        logits = only_if((sampling.top_p < 1).any(), lambda x: filters.top_p(x, sampling.top_p, *search), logits)
    return logits


def distribution(processed: Float[Array, "n vocab"], context: Context) -> Float[Array, "n vocab"]:
    """Returns the probabilities with which `draw` picks each token. A greedy row's are 1 at its argmax."""
    is_greedy = context.sampling.temperature[:, None] == 0
    best = jax.nn.one_hot(argmax(processed, context.sampling.backend), processed.shape[1])
    return jnp.where(is_greedy, best, jax.nn.softmax(processed))


def perturb(processed: Float[Array, "n vocab"], context: Context) -> Float[Array, "n vocab"]:
    """Returns scores whose argmax is the sample. A drafter that branches ranks a node's children by them."""
    random = context.sampling.temperature[:, None] > 0

    def add_noise(scores: Array) -> Array:
        gumbel = noise.gumbel(context.sampling.key, context.position, jnp.arange(scores.shape[1]))
        return scores + jnp.where(random, gumbel, 0)

    return only_if(random.any(), add_noise, processed)


def given_noise(
    tokens: Int[Array, "n k"], probs: Float[Array, "n k"], sampling: Sampling, position: Int[Array, " n"]
) -> Float[Array, "n k"]:
    """Returns a few tokens' chances, given the noise that the target will add. It serves drafters with no logits."""
    if sampling.suppressed:
        probs = jnp.where(jnp.isin(tokens, jnp.array(sampling.suppressed)), 0, probs)
    raised = probs * jnp.exp(noise.gumbel(sampling.key, position, tokens))
    others = 2 * jnp.maximum(1 - probs.sum(1, keepdims=True), 0)  # the noise raises the best of them about twofold
    return jnp.where(sampling.temperature[:, None] > 0, raised / (raised.sum(1, keepdims=True) + others), probs)


@jax.jit
def draw(processed: Float[Array, "n vocab"], context: Context) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Returns each row's token and its probability, which is NaN if the logits were not finite or all were masked."""
    backend = context.sampling.backend
    token = argmax(perturb(processed, context), backend)
    weight = jnp.exp(jnp.take_along_axis(processed, token[:, None], 1)[:, 0])
    return token, weight / sum_of_exponentials(processed, backend)


def sample(
    logits: Float[Array, "n vocab"], context: Context, processors: LogitsProcessors, live: Int[Array, ""]
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Returns each row's token and its probability, by `process` and `draw`. Rows from `live` on are padding."""
    return map_rows(lambda logits, context: draw(process(logits, context, processors), context), live, logits, context)
