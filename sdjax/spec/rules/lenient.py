"""Rules that ask a function whether to keep each draft token. They change the distribution.

The function cannot keep a token that a grammar, a bad word or another mask rules out. The step takes the longest path
of kept tokens, and of several the likeliest. The target's own sample follows it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import NO_ROW
from sdjax.platform.control import map_rows
from sdjax.sampling import Context, process, rejection
from sdjax.sampling.sampler import distribution
from sdjax.spec.rules.verdict import Rule, Scored, Verdict

_LEAST_LOGPROB = -100.0  # A token that top-k or top-p has cut counts as this unlikely when paths are compared.


class Guess(NamedTuple):
    """One draft token, and what the target makes of its place. A rule of your own takes one, and returns a bool.

    Attributes:
        token: The draft token.
        depth: Its place in the draft, from 1.
        logits: The target's logits there, after masks, penalties, the temperature and filters. The largest is 0.
        probs: The distribution that the target samples from. For a greedy request, it is 1 at the likeliest token.
        sample: The token that the target has sampled. The default rule is `guess.token == guess.sample`.
        draft_prob: The drafter's estimate that the token is accepted.
        uniform: A draw between 0 and 1, from the request's seed and the position.

    Example:
        def among_top_three(guess):
            return (guess.logits > guess.logits[guess.token]).sum() < 3
    """

    token: Array
    depth: Array
    logits: Array
    probs: Array
    sample: Array
    draft_prob: Array
    uniform: Array

    @property
    def prob(self) -> Array:
        """The target's probability of the token."""
        return self.probs[self.token]


@dataclasses.dataclass(frozen=True)
class Lenient(Rule):
    """Keeps the tokens for which a function of a `Guess` is true."""

    keeps: Callable[[Guess], Any]

    def verify(self, scored: Scored) -> Verdict:
        samples = scored.samples()
        is_kept, logprobs = self._judge(scored, samples)
        is_on_path = _best_path(scored, is_kept, logprobs)
        row = jnp.arange(len(samples))[:, None]
        parents = jnp.where(is_on_path, scored.tree.parents, NO_ROW)[:, 1:]
        return Verdict(is_on_path, samples.at[row, parents].set(scored.tokens[:, 1:], mode="drop"))

    def check(self, vocab_size: int) -> None:
        """Traces the function, so that a fault in it shows before any weights are read."""
        integer, number = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct((), jnp.float32)
        vector = jax.ShapeDtypeStruct((vocab_size,), jnp.float32)
        shapes: list[Any] = [integer, integer, vector, vector, integer, number, number]
        jax.eval_shape(lambda guess: self._answer(guess), Guess(*shapes))

    def _judge(
        self, scored: Scored, samples: Int[Array, "rows tree"]
    ) -> tuple[Bool[Array, "rows tree"], Float[Array, "rows tree"]]:
        """Returns whether each node is kept, and the target's logprob of it."""
        runs, tree, requests = scored.runs, scored.tree, scored.requests

        def judge(parent: Array, token: Array, depth: Array, sample: Array, draft_prob: Array) -> tuple[Array, Array]:
            logits, context = jax.tree.map(lambda x: x.at[parent].get(mode="clip"), (scored.logits, scored.context))
            processed = process(logits, context, requests.processors)
            probs = distribution(processed, context)
            guess = Guess(token, depth, processed, probs, sample, draft_prob, rejection.coin(context))
            is_kept = jax.vmap(self._answer)(guess) & (sample >= 0) & is_allowed(logits, context, token)
            return is_kept, _of_token(jax.nn.log_softmax(processed), token)

        def is_allowed(logits: Array, context: Context, token: Array) -> Array:
            masked = process(logits, context.with_masks_alone(), requests.processors)
            return _of_token(masked, token) > -jnp.inf

        parent = runs.first[runs.row] + scored.flat(tree.parents)
        sample = jnp.take_along_axis(samples, tree.parents, axis=1)
        draft_prob = jnp.pad(requests.draft.probs, ((0, 0), (1, 0)))
        facts = map(scored.flat, (scored.tokens, tree.depths, sample, draft_prob))
        is_kept, logprobs = map_rows(judge, runs.total, parent, *facts)
        return scored.by_node(is_kept), scored.by_node(logprobs)

    def _answer(self, guess: Guess) -> Bool[Array, ""]:
        answer = self.keeps(guess)
        if not isinstance(answer, bool | jax.Array) or jnp.shape(answer) or jnp.result_type(answer) != jnp.bool_:
            name = getattr(self.keeps, "__name__", type(self.keeps).__name__)
            raise ValueError(f"the acceptance rule {name} must return one bool for its guess, not {answer!r}")
        return jnp.asarray(answer)


def _of_token(values: Float[Array, "n vocab"], token: Int[Array, " n"]) -> Float[Array, " n"]:
    """Returns each row's value for its token, or -inf for an id outside the vocabulary."""
    own = jnp.take_along_axis(values, token[:, None], 1, mode="clip")[:, 0]
    return jnp.where((token >= 0) & (token < values.shape[1]), own, -jnp.inf)


def _best_path(
    scored: Scored, is_kept: Bool[Array, "rows tree"], logprobs: Float[Array, "rows tree"]
) -> Bool[Array, "rows tree"]:
    """Returns which nodes lie on the longest path of kept nodes. Of several, it is the one that is likeliest."""
    tree = scored.tree
    node = jnp.arange(is_kept.shape[1])[None, :]
    is_reached = tree.holds_from_root((is_kept & (node <= scored.step.nodes[:, None])) | (node == 0))
    if scored.requests.draft.parents is None:
        return is_reached
    depths = jnp.where(is_reached, tree.depths, -1)
    is_deepest = depths == depths.max(1, keepdims=True)
    logprobs = jnp.where(is_reached & (node > 0), jnp.maximum(logprobs, _LEAST_LOGPROB), 0)
    path_logprobs = jnp.where(tree.ancestry, logprobs[:, None, :], 0).sum(2)
    last = jnp.argmax(jnp.where(is_deepest, path_logprobs, -jnp.inf), axis=1)
    return tree.ancestry[jnp.arange(len(last)), last]
