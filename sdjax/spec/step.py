"""Speculative decoding: one step is `make_batch`, `score`, `accept`, `commit` and `propose`, in this order.

A drafter has guessed how the text goes on. Its draft is a tree under the last committed token, which is the root:

    0 "The"            The target samples "cat" here,
    |-- 1 "dog"
    `-- 2 "cat"        "sat" here,
        |-- 3 "sat"    and "on" here.
        `-- 4 "ran"

`score` runs the target once over all five nodes. Each sees the committed text and its own ancestors, so its logits
are those that plain decoding would compute if it had written that path.

`accept` samples the target's next token at every node. It then walks down from the root, for as long as a child equals
the sample: 0, 2, 3. The step yields the samples along that path, "cat sat on". The last of them had no child to match.
It is the bonus token after a leaf, and otherwise a correction.

`commit` appends those tokens and keeps the path's keys and values. `propose` drafts the next tree, under "on".

Why this is exact. A sample is the argmax of the target's logits plus Gumbel noise, which is a draw from the target's
distribution. The noise depends only on the request's seed, the position and the token id. So at the root the target
samples the very token that plain decoding would. A child that equals it has the text of plain decoding behind it, and
the same then holds there. Every token that a step yields is such a sample. A draft decides how many there are, and
never which. A drafter adds the same noise to its own logits, which is why it often guesses right at any temperature.

This is not the rule of Leviathan et al. (2023), which keeps a draft token with probability min(1, p / q). That rule
preserves the distribution but not a seed's text. It is an option, as are block verification and rules that give up the
distribution. Each is a file in `rules/`, and differs from `_coupled` only in the `Verdict` that it hands to `accept`.

Plain decoding is the same step with empty drafts, and without `propose`. Every function here is pure.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import NO_ROW, NodeRuns, Runs, TokenBatch, put_rows
from sdjax.cache.images import ImageInputs
from sdjax.cache.paged import KVCache
from sdjax.models import Decoder
from sdjax.ops.linear import Matrix
from sdjax.ops.unembedding import for_rows
from sdjax.spec.batch import Accepted, Batch, Step
from sdjax.spec.draft import Tree
from sdjax.spec.proposer import News, Proposer, ProposerState, absorb, draft_for, observe
from sdjax.spec.requests import Requests, within_budget
from sdjax.spec.rules.standard import Standard
from sdjax.spec.rules.verdict import Rule, Scored, Verdict


def make_batch(requests: Requests, size: int, counts: Int[Array, " rows"] | None = None) -> Batch:
    """Lays each request's uncomputed tokens and then its draft into one flat batch of `size` tokens.

    A request gets at most its entry of `counts`. That is only a bound: positions come from the device's own state,
    so the host may plan from stale figures.
    """
    start = requests.computed
    uncomputed = requests.length - start
    wanted = jnp.where(requests.done, 0, jnp.minimum(uncomputed + requests.draft.count, requests.capacity - start))
    counts = within_budget(wanted if counts is None else jnp.minimum(counts, wanted), size)
    known = jnp.minimum(counts, uncomputed)
    step = Step(start, known, nodes=counts - known, samples=(counts > 0) & (known == uncomputed))

    runs = Runs.of(counts, size)
    row = runs.row
    slot = start[row] + runs.index
    ids = requests.tokens.at[row, slot].get(mode="clip")
    tokens = TokenBatch.causal(runs, requests.table, start, ids, requests.row)
    width = requests.draft.tokens.shape[1]
    if not width:
        return Batch(step, tokens.shifted(requests.rope_shift))

    # A node takes the next free slot. Its position comes from its depth, and it attends to its ancestors alone.
    tree = Tree.of(requests.draft)
    root = (requests.length - 1)[row]
    is_node = runs.live & (slot > root)
    node = jnp.where(is_node, slot - root, 0)
    tokens = tokens.replace(
        tokens=jnp.where(is_node, requests.draft.tokens[row, node - 1], tokens.tokens),
        positions=jnp.where(is_node, root + tree.depths[row, node], tokens.positions),
        base=jnp.where(is_node, root, tokens.base),
        bits=jnp.where(is_node[:, None], tree.bits[row, node], 0),
    )
    nodes = NodeRuns(known, jnp.zeros_like(known), step.first_node, _without_root(tokens.bits), width)
    return Batch(step, tokens.replace(nodes=nodes).shifted(requests.rope_shift))


def _without_root(bits: Int[Array, "size 2"]) -> Int[Array, "size 2"]:
    """Shifts 64 bits down by one."""
    shifted = jax.lax.shift_right_logical(bits, jnp.ones_like(bits))
    return shifted | jnp.pad(bits[:, 1:] << 31, ((0, 0), (0, 1)))


def score(
    model: Decoder, cache: KVCache, batch: Batch, feature_layers: Sequence[int] = (), max_logits: int | None = None
) -> tuple[Float[Array, "scored vocab"], Float[Array, "size features"], KVCache]:
    """Runs the target. Returns the logits after each root and node, every token's features, and the new cache.

    `max_logits` is a bound on the roots and nodes. It saves work in a batch that is mostly prompts.
    """
    hidden, features, cache = model.extend(cache, batch.tokens, feature_layers)
    return step_logits(model.head, hidden, batch.step, max_logits or len(hidden)), features, cache


def step_logits(
    head: Matrix, hidden: Float[Array, "tokens hidden"], step: Step, size: int
) -> Float[Array, "size vocab"]:
    """Projects the final hidden states of the roots and nodes onto the vocabulary."""
    head = for_rows(head, Runs.of(step.num_logits, size).row)
    return head.apply(hidden[step.scored(size)], step.num_logits.sum())


def accept(
    logits: Float[Array, "size vocab"], step: Step, requests: Requests, bonus: bool = True, rule: Rule | None = None
) -> Accepted:
    """Follows each draft for as long as it equals the target's samples, or as another `rule` keeps its tokens.

    With bonus=False, a draft that is accepted down to a leaf yields no further token.
    """
    tree = Tree.of(requests.draft)
    row = jnp.arange(requests.num_rows)
    node = jnp.arange(tree.parents.shape[1])[None, :]
    verified = node <= step.nodes[:, None]
    verdict = _verify(Scored.of(logits, step, requests, tree), rule)

    # A node is accepted if it and all its ancestors are kept.
    is_accepted = tree.holds_from_root((verified & verdict.is_kept) | (node == 0))

    last = jnp.argmax(jnp.where(is_accepted, tree.depths, -1), axis=1)
    path = tree.paths(row, last)
    depth = tree.depths[row, last]
    tokens = jnp.take_along_axis(verdict.following, path, axis=1)
    count = jnp.where(step.samples, depth + 1, 0)
    if not bonus:
        has_child = (verified & (tree.parents == last[:, None])).any(1)
        count = jnp.where((depth > 0) & ~has_child, count - 1, count)
    broken = ((tokens < 0) & (node < count[:, None])).any(1)
    return Accepted(step, path, depth, tokens, count, broken)


def _coupled(scored: Scored) -> Verdict:
    """This is the default rule: it keeps a node that equals the target's sample at its parent."""
    return Verdict.matching(scored, scored.samples())


def _verify(scored: Scored, rule: Rule | None) -> Verdict:
    """Applies the rule. By default, a draft that was drawn with noise of its own gets the standard one."""
    if not isinstance(rule, Rule | None):
        raise ValueError(f"rule must come from spec.load_rule(proposer, rejection_sample_method=...), not be {rule!r}")
    draft = scored.requests.draft
    if rule is None and draft.distributions is not None:
        rule = Standard()
    return rule.verify(scored) if rule and draft.tokens.size else _coupled(scored)


def commit(
    cache: KVCache, requests: Requests, accepted: Accepted, max_nodes: int | None = None
) -> tuple[KVCache, Requests]:
    """Appends the new tokens, up to a stop or the limit. Rejected nodes are forgotten by the shorter length.

    `max_nodes` is a bound on the nodes that the step verified. It saves work on trees when few rows are in use.
    """
    step = accepted.step
    most = max_nodes or requests.draft.tokens.size
    if requests.draft.parents is not None:  # A chain's accepted nodes already lie in consecutive slots.
        cache = cache.keep_paths(requests.table, requests.length - 1, accepted.path, accepted.depth, most)

    offset = jnp.arange(accepted.tokens.shape[1])[None, :]
    positions = requests.length[:, None] + offset
    is_stop = (accepted.tokens[:, :, None] == requests.stop_ids[:, None, :]).any(2)
    is_last = positions + 1 >= requests.limit[:, None]
    ends = (is_stop | is_last) & (offset < accepted.count[:, None])
    count = jnp.where(ends.any(1), jnp.argmax(ends, axis=1) + 1, accepted.count)

    computed_nodes = jnp.maximum(count - 1, 0)  # The newest token is the next root.
    if requests.draft.tokens.size and cache is not None and cache.is_recurrent:
        # A recurrent state cannot be wound back, so it follows the path only now that the stops are known.
        runs = Runs.of(computed_nodes, most)
        node = accepted.path.at[runs.row, runs.index + 1].get(mode="clip")
        batch = TokenBatch.causal(runs, requests.table, requests.length, node, requests.row)
        # Padding has the root for its node, which is not among the pending.
        cache = cache.replay(batch, jnp.where(node > 0, step.first_node[runs.row] + node - 1, NO_ROW))

    is_kept = offset < count[:, None]
    row = jnp.arange(requests.num_rows)[:, None]
    return cache, requests.replace(
        tokens=requests.tokens.at[row, jnp.where(is_kept, positions, NO_ROW)].set(accepted.tokens, mode="drop"),
        processors=requests.processors and requests.processors.count(requests.row, accepted.tokens, is_kept),
        length=requests.length + count,
        computed=requests.computed + step.known + computed_nodes,
        done=requests.done | ends.any(1) | accepted.broken,
        draft=requests.draft.replace(count=jnp.where(step.samples, 0, requests.draft.count)),
    )


class Assignment(NamedTuple):
    """What `propose` is to do. The engine uses it to pause a drafter, and to compile the three parts apart."""

    drafts: Bool[Array, " rows"]  # These requests are drafted for, and only they are observed.
    token_budget: Int[Array, " rows"]  # Each request absorbs at most this many tokens.
    observes: bool = False
    absorbs: bool = False
    max_drafts: int = 0  # This is a static bound on the sum of `drafts`. At 0 nothing is drafted.
    images: ImageInputs | None = None  # These are among the tokens that a draft model absorbs.

    @classmethod
    def everything(cls, step: Step, size: int) -> "Assignment":
        """Absorbs the whole batch of `size` tokens, and drafts for every request that has sampled."""
        in_batch = step.known + step.nodes
        newest = within_budget(step.samples.astype(in_batch.dtype), size - in_batch.sum())
        return cls(step.samples, in_batch + newest, observes=True, absorbs=True, max_drafts=len(in_batch))


def propose(
    proposer: Proposer,
    weights: Any,
    state: ProposerState,
    requests: Requests,
    accepted: Accepted,
    features: Array | None,
    logits: Array | None = None,
    assignment: Assignment | None = None,
    cache: KVCache | None = None,
) -> tuple[Requests, ProposerState]:
    """Lets the proposer take in the step. The requests come back with the drafts that the next step verifies."""
    name = type(proposer).__name__
    if features is None:
        features = jnp.zeros((0, 0))
    if assignment is None:
        assignment = Assignment.everything(accepted.step, len(features))

    if assignment.observes and proposer.observes:
        if logits is None:
            raise ValueError(f"{name} learns from the target's logits; pass those of `score`")
        observed = accepted.replace(count=jnp.where(assignment.drafts, accepted.count, 0))
        state = observe(proposer, state, requests, observed, logits)

    if assignment.absorbs:
        if proposer.absorbs and not len(features):
            raise ValueError(f"{name} absorbs at most a token for each row of the features; pass those of `score`")
        if proposer.feature_layers and not features.shape[1]:
            raise ValueError(f"{name} reads the target's features; pass its feature_layers to `score`")
        news = News(accepted, features, assignment.token_budget, assignment.images)
        state = absorb(proposer, weights, state, requests, news)

    if assignment.max_drafts:
        if proposer.reads_cache and cache is None:
            raise ValueError(f"{name} attends to the target's cache; pass that of `commit` as cache=")
        lent = requests.replace(cache=cache) if proposer.reads_cache else requests
        draft, state, index = draft_for(proposer, weights, state, lent, assignment.drafts, assignment.max_drafts)
        requests = requests.replace(draft=put_rows(requests.draft, index, draft))
    return requests, state
