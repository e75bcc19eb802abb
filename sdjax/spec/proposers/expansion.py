"""Grows a draft one level at a time from a drafter's logits: a chain, or a tree of the likeliest paths.

The tree is EAGLE-2's (Li et al. 2024). Each level expands the few nodes whose paths are likeliest to be accepted, and
the draft is the best of all the nodes seen.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NodeRuns, Runs, TokenBatch
from sdjax.ops.layout import MASK_BITS, pack_bits
from sdjax.ops.scores import sum_of_exponentials, top_k
from sdjax.platform.control import loop_while, map_rows, short_loop
from sdjax.sampling import Context, perturb, process, rejection, sample
from sdjax.sampling.sampler import given_noise
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import Proposer
from sdjax.spec.requests import Requests

_WIDEST = 10
_MOST_UNROLLED = 8  # A GPU unrolls up to this many levels. Each costs XLA seconds to compile.


class Level(NamedTuple):
    """The nodes that are expanded at one depth: `width` for each request, with padding last."""

    depth: Any  # from 1; a Python integer if the loop is unrolled
    batch: TokenBatch  # their tokens, in scratch slots where each sees the committed tokens and its own ancestors


class Candidates(NamedTuple):
    """In place of logits: a few tokens that may follow each node, and their chances."""

    tokens: Int[Array, "n k"]
    probs: Float[Array, "n k"]


class Expansion(NamedTuple):
    """How a drafter expands nodes. A state is a pytree with a row for each node; `carry` is all else that changes."""

    root: Any  # the state of each request's last token
    # (state, depth, live) -> logits or Candidates for what follows each node; or one row of logits for each request
    logits: Callable[[Any, Any, Array], Any]
    # (carry, the parents' state, level) -> carry, the level's state
    advance: Callable[[Any, Any, Level], tuple[Any, Any]] = lambda carry, state, level: (carry, state)
    carry: Any = None
    unrolled: bool = False  # for a drafter that has other weights at each depth


class Reads(NamedTuple):
    """The weights that drafting reads whole. A table in which it only looks rows up is not among them."""

    each_level: Any
    once: Any = ()  # in a step


@dataclasses.dataclass(frozen=True)
class AutoregressiveProposer(Proposer):
    """The base of drafters that extend a draft level by level. A subclass's `propose` calls `grow`."""

    vocab_size: int | None = None  # the target's, where the two vocabularies are padded differently
    independent: bool = False  # draws with noise of its own, for the standard rejection sampler; needs vocab_size
    # That noise is new for each draft, as block verification needs.
    fresh_noise: bool = dataclasses.field(default=False, kw_only=True)
    tree_nodes: int | None = None  # None drafts a chain
    # A level expands this many nodes for all requests together, if that leaves each at least one. None sets no bound.
    level_nodes: int | None = dataclasses.field(default=None, kw_only=True)

    @property
    def nodes(self) -> int:
        return self.tree_nodes or self.depth

    @property
    def branches(self) -> bool:
        return self.nodes > self.depth

    @property
    def width(self) -> int:
        """The nodes that a level expands: enough to offer `nodes` in all, and few enough for the attention mask."""
        if not self.branches:
            return 1
        enough = next(width for width in itertools.count(2) if width + (self.depth - 1) * width**2 >= self.nodes)
        return min(max(enough, min(-(-self.nodes // 4), _WIDEST)), MASK_BITS // max(1, self.depth - 1))

    def width_for(self, requests: int) -> int:
        """Returns the nodes of each request that a level expands, when so many draft together."""
        return min(self.width, max(1, self.level_nodes // requests)) if self.level_nodes else self.width

    @property
    def logits_per_request(self) -> int:
        return self.width if self.absorbs else 1  # One that absorbs nothing has candidates, and no logits.

    @property
    def distribution_size(self) -> int | None:
        return self.vocab_size if self.independent else None

    @property
    def has_fresh_noise(self) -> bool:
        return self.fresh_noise

    @property
    def expanded_nodes(self) -> int:
        """How many of a request's nodes go through the drafter. Those of the last level never do."""
        return (self.depth - 1) * self.width

    def reads(self, weights: Any, requests: int) -> Reads:
        """Returns which of its bound `weights` it reads to draft for so many requests."""
        return Reads(weights)

    def grow(self, requests: Requests, expansion: Expansion, ready: Array | bool = True) -> tuple[Draft, Any]:
        """Returns the drafts, which are empty for requests that are not `ready`, and the last carry."""
        draft, carry = (_grow_tree if self.branches else _grow_chain)(self, requests, expansion)
        return draft.replace(count=jnp.where(ready & ~requests.done, draft.count, 0)), carry


def _level(proposer: AutoregressiveProposer, requests: Requests, depth: Any, batch: TokenBatch, bits: Array) -> Level:
    """Marks the batch's tokens as nodes, which a recurrent layer must keep out of its state."""
    most = max(1, proposer.expanded_nodes)
    none = jnp.zeros(requests.num_rows, jnp.int32)
    earlier = (depth - 1) * proposer.width_for(requests.num_rows)
    nodes = NodeRuns(none, none + earlier, jnp.arange(requests.num_rows) * most, bits, most)
    return Level(depth, batch.replace(state_row=requests.row, nodes=nodes))


def _grow_chain(proposer: AutoregressiveProposer, requests: Requests, expansion: Expansion) -> tuple[Draft, Any]:
    runs = Runs.of((~requests.done).astype(jnp.int32), requests.num_rows)

    def add_token(draft: Draft, state: Any, depth: Any) -> Draft:
        logits = expansion.logits(state, depth, runs.total)
        context = requests.context(jnp.arange(requests.num_rows), requests.length + depth, draft.tokens)
        if isinstance(logits, Candidates):
            token, logprob = _likeliest(logits, context, 1)
            token, prob = token[:, 0], jnp.exp(logprob[:, 0])
        elif draft.distributions is None:
            token, prob = sample(
                logits[:, : proposer.vocab_size], context.for_guessing(), requests.processors, runs.total
            )
        else:
            logits = logits[:, : proposer.vocab_size]
            context = context.with_noise_of(requests.length) if draft.has_fresh_noise else context
            token, prob, q = rejection.propose(logits, context, requests.processors, runs.total)
            draft = draft.replace(distributions=draft.distributions.at[:, depth, : q.shape[1]].set(q))
        probs = draft.probs.at[:, depth].set(jnp.nan_to_num(prob))
        return draft.replace(tokens=draft.tokens.at[:, depth].set(token), probs=probs, count=draft.count + 1)

    def descend(depth: Any, loop: tuple[Any, Any, Draft]) -> tuple[Any, Any, Draft]:
        carry, state, draft = loop
        batch = TokenBatch.causal(runs, requests.table, requests.length + depth - 1, draft.tokens[:, depth - 1])
        on_path = pack_bits(jnp.broadcast_to(jnp.arange(proposer.depth) < depth, (requests.num_rows, proposer.depth)))
        carry, state = expansion.advance(carry, state, _level(proposer, requests, depth, batch, on_path))
        return carry, state, add_token(draft, state, depth)

    def chances(depth: Array, loop: tuple[Any, Any, Draft]) -> Array:
        return jnp.where(jnp.arange(proposer.nodes)[None, :] < depth, loop[2].probs, 1).prod(1, keepdims=True)

    empty = Draft.empty(requests.num_rows, proposer.nodes, branches=False)
    if proposer.distribution_size:
        empty = empty.replace(distributions=jnp.zeros((*empty.tokens.shape, proposer.distribution_size)))
        empty = empty.replace(has_fresh_noise=proposer.has_fresh_noise)
    start = expansion.carry, expansion.root, add_token(empty, expansion.root, 0)
    carry, _, draft = _levels(proposer, requests, expansion, descend, chances, start)
    return draft, carry


class _Seen(NamedTuple):
    """The candidate nodes so far. Each array has a row for each request."""

    token: Array
    logprob: Array  # of being accepted if its parent is
    score: Array  # the sum of those along its path
    parent: Array  # its place among all that were seen; -1 is the root


class _Frontier(NamedTuple):
    """The nodes to expand next, `width` for each request."""

    score: Float[Array, " n"]
    place: Int[Array, " n"]  # among all that were seen
    path: Int[Array, "n depth"]
    bits: Int[Array, "n 2"]  # the scratch slots of its ancestors
    state: Any  # its parent's, and its own once it has been through the drafter


def _grow_tree(proposer: AutoregressiveProposer, requests: Requests, expansion: Expansion) -> tuple[Draft, Any]:
    rows, children = requests.num_rows, proposer.width
    width = proposer.width_for(rows)
    per_level = width * children
    alive = (~requests.done).astype(jnp.int32)
    runs = Runs.of(alive * width, rows * width)

    def branch(nodes: _Frontier, seen: _Seen, depth: Any) -> tuple[_Frontier, _Seen]:
        """Records the nodes' children, and returns the best of them."""
        each = len(nodes.score) // rows
        row = jnp.repeat(jnp.arange(rows), each)
        live = alive.sum() * each
        logits = expansion.logits(nodes.state, depth, live)
        context = requests.context(row, requests.length[row] + depth, nodes.path)
        if isinstance(logits, Candidates):
            token, logprob = _likeliest(logits, context, children)
        else:
            logits = (logits if len(logits) == len(row) else logits[row])[:, : proposer.vocab_size]
            token, logprob = _children(logits, context, requests, live, children)
        parent = jnp.broadcast_to(nodes.place[:, None], token.shape)
        new = _Seen(*(field.reshape(rows, -1) for field in (token, logprob, nodes.score[:, None] + logprob, parent)))
        seen = jax.tree.map(lambda old, part: old.at[:, depth, : each * children].set(part), seen, new)

        score, best = jax.lax.top_k(new.score, width)
        source = (jnp.arange(rows)[:, None] * each + best // children).reshape(-1)
        parents = jax.tree.map(lambda field: field[source], nodes)
        path = parents.path.at[:, depth].set(jnp.take_along_axis(new.token, best, 1).reshape(-1))
        return parents._replace(score=score.reshape(-1), place=depth * per_level + best.reshape(-1), path=path), seen

    def descend(depth: Any, loop: tuple[Any, _Frontier, _Seen]) -> tuple[Any, _Frontier, _Seen]:
        carry, nodes, seen = loop
        length = requests.length[runs.row]
        first = (depth - 1) * width  # The level's nodes take the scratch slots from here on.
        slot = (first + jnp.arange(rows * width) % width)[:, None]
        bits = nodes.bits | jnp.where(slot // 32 == jnp.arange(2)[None, :], 1 << slot % 32, 0)
        tokens = nodes.path[:, depth - 1]
        batch = TokenBatch(runs, requests.table, requests.length + first, tokens, length + depth - 1, length, bits)
        carry, state = expansion.advance(carry, nodes.state, _level(proposer, requests, depth, batch, bits))
        return carry, *branch(nodes._replace(bits=bits, state=state), seen, depth)

    ids = jnp.zeros((rows, proposer.depth, per_level), jnp.int32)
    scores = jnp.full(ids.shape, -jnp.inf)
    root = _Frontier(jnp.zeros(rows), jnp.full(rows, -1), ids[:, :, 0], jnp.zeros((rows, 2), jnp.int32), expansion.root)
    start = expansion.carry, *branch(root, _Seen(ids, scores, scores, ids), 0)

    def chances(depth: Array, loop: tuple[Any, _Frontier, _Seen]) -> Array:
        return jnp.exp(loop[1].score).reshape(rows, width)

    carry, _, seen = _levels(proposer, requests, expansion, descend, chances, start)
    return _best(jax.tree.map(lambda field: field.reshape(rows, -1), seen), proposer.nodes), carry


def _children(logits: Array, context: Context, requests: Requests, live: Array, count: int) -> tuple[Array, Array]:
    """Returns the tokens that the target is likeliest to sample, given its noise, and their log-chances."""

    def rank(logits: Array, context: Context) -> tuple[Array, Array]:
        scores = perturb(process(logits, context, requests.processors), context)
        best, token = top_k(scores, min(count, scores.shape[1]), context.sampling.backend)
        total = sum_of_exponentials(scores - best[:, :1], context.sampling.backend)
        logprob = jnp.minimum(best - best[:, :1] - jnp.log(total)[:, None], 0)
        padding = ((0, 0), (0, count - token.shape[1]))
        logprob = jnp.where(jnp.isnan(logprob), -jnp.inf, logprob)
        return jnp.pad(token, padding), jnp.pad(logprob, padding, constant_values=-jnp.inf)

    return map_rows(rank, live, logits, context.for_guessing())


def _likeliest(candidates: Candidates, context: Context, count: int) -> tuple[Array, Array]:
    """As `_children`, for a drafter that has candidates in place of logits."""
    probs = given_noise(*candidates, context.sampling, context.position)
    best, place = jax.lax.top_k(jnp.pad(probs, ((0, 0), (0, max(0, count - probs.shape[1])))), count)
    return jnp.take_along_axis(candidates.tokens, place, 1, mode="clip"), jnp.log(best)


def _best(seen: _Seen, nodes: int) -> Draft:
    """Returns the best nodes. A child scores no more than its parent and was seen later, so they form a tree."""
    padding = ((0, 0), (0, max(0, nodes - seen.token.shape[1])))
    seen = jax.tree.map(lambda field: jnp.pad(field, padding, constant_values=-1), seen)
    _, place = jax.lax.top_k(jnp.where(seen.token < 0, -jnp.inf, seen.score), nodes)
    token, logprob, score, parent = (jnp.take_along_axis(field, place, 1) for field in seen)
    parents = jnp.where(parent < 0, -1, jnp.argmax(place[:, None, :] == parent[:, :, None], axis=2))
    return Draft(jnp.maximum(token, 0), jnp.exp(logprob), ((token >= 0) & (score > -jnp.inf)).sum(1), parents)


def _levels(
    proposer: AutoregressiveProposer,
    requests: Requests,
    expansion: Expansion,
    descend: Callable[[Any, Any], Any],
    chances: Callable[[Array, Any], Float[Array, "rows width"]],
    loop: Any,
) -> Any:
    """Calls `descend` for each level below the first, for as long as the planner's budget allows.

    `chances` gives the chance of each node that the next level would expand.
    """
    budget, alive = requests.budget, ~requests.done
    depth = min(proposer.depth, budget.depth) if budget else proposer.depth
    if expansion.unrolled:
        return functools.reduce(lambda loop, level: descend(level, loop), range(1, depth), loop)
    # Unrolled, the levels stay in the step's one CUDA graph, and need no counter and no copies.
    is_short = depth - 1 <= _MOST_UNROLLED or expansion.carry is None  # With no cache, a level is small.
    if budget is None:
        return (short_loop if is_short else jax.lax.fori_loop)(1, depth, descend, loop)

    def pays(level: Array, loop: Any) -> Array:
        # Many unlikely nodes do not add up to a likely one, since none of their children would be verified.
        chance = budget.p_cut + jnp.maximum(chances(level, loop) - budget.p_cut, 0).sum(1)
        return jnp.where(alive, chance - budget.p_min, 0).sum() > 0

    return loop_while(1, depth, pays, descend, loop, is_short)
