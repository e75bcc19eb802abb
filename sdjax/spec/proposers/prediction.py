"""Predicted outputs: follow a request's output through the text that its caller expects, and draft what comes next.

The *anchor* is the place in the prediction up to which the output is known to have come. An edit leaves it behind:

    prediction    for line in lines : total    += line . price
                                      ^ anchor
    output        for line in lines : subtotal +=

The draft goes on from the longest match of the output's last tokens, here "+=". A match that starts near the anchor
counts for more, and a convincing one moves the anchor. What lay between the two was replaced, and is guessed to be
replaced again, as in renaming. With no match, the draft goes on from the anchor.
Each request counts how often its doubtful guesses were right, so a useless prediction soon yields to the drafter.

The engine runs this proposer after the drafter, for the requests that have a prediction, and `merge` joins the drafts.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import Runs, put_rows
from sdjax.cache.paged import Paging
from sdjax.platform.control import map_rows
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import Proposer, per_request_state
from sdjax.spec.proposers.merged import trees
from sdjax.spec.requests import Requests

_LONGEST_MATCH = 16  # A match is measured up to this many tokens.
_LONGEST_EDIT = 4  # A match is near if it starts within this many tokens of the anchor. No replacement is longer.
_NEAR_BONUS = 4  # A match's evidence is its length, and this much more if it is near.
_MIN_EVIDENCE_TO_MOVE = 6
_REPLACEMENTS = 8  # A request remembers this many, in a hash table under the first token that each replaces.
_ODDS_OF_REPEAT = 3.0  # These are the odds that a replacement is made again.
_PRIOR_HITS = 0.5  # Before any doubtful guess is judged, this many are taken to have been expected and right.


class Progress(NamedTuple):
    """How far each request has come in its prediction. Tokens are padded with -1."""

    anchor: Int[Array, "*rows"]
    anchor_output: Int[Array, "*rows"]  # The output had this many tokens when the anchor last moved.
    old: Int[Array, "*rows replacements edit"]
    new: Int[Array, "*rows replacements edit"]
    doubted: Int[Array, "*rows 2"]  # The last draft's first token and its place in the output, if it was doubtful.
    hits: Float[Array, "*rows 2"]  # This many doubtful guesses were right, and this many were expected to be.

    @classmethod
    def start(cls, rows: int) -> "Progress":
        zeros = jnp.zeros(rows, jnp.int32)
        none = jnp.full((rows, _REPLACEMENTS, _LONGEST_EDIT), -1, jnp.int32)
        return cls(
            zeros, zeros, none, none, jnp.full((rows, 2), -1, jnp.int32), jnp.full((rows, 2), _PRIOR_HITS, jnp.float32)
        )


class Predictions(NamedTuple):
    """The proposer's state. A row is read only for the request that it was last given to."""

    tokens: Int[Array, "rows width"]  # They are padded with -1.
    progress: Progress


@dataclasses.dataclass(frozen=True)
class Prediction(Proposer):
    """Drafts a chain from each request's own prediction, which `put` gives it. `width` is the longest prediction."""

    width: int

    @per_request_state
    def init(self, weights: Any, paging: Paging) -> Predictions:
        return Predictions(jnp.full((paging.rows, self.width), -1, jnp.int32), Progress.start(paging.rows))

    def put(self, state: Predictions, row: Int[Array, " n"], tokens: Int[Array, "n width"]) -> Predictions:
        """Gives these rows new predictions. A request that already has an output finds its place by matching."""
        return put_rows(state, row, Predictions(tokens, Progress.start(len(row))))

    def propose(self, weights: Any, state: Predictions, requests: Requests) -> tuple[Draft, Predictions]:
        def guess(row: Array, recent: Array, written: Array) -> tuple[Array, Array, Progress]:
            prediction, progress = jax.tree.map(lambda field: field.at[row].get(mode="clip"), state)
            return _guess(prediction, progress, recent, written, self.depth)

        positions = requests.length[:, None] - 1 - jnp.arange(_LONGEST_MATCH + _LONGEST_EDIT + 1)[None, :]
        is_output = positions >= requests.prompt_length[:, None]
        recent = jnp.where(is_output, requests.tokens_at(positions), -2)  # This matches no padding.
        written = requests.length - requests.prompt_length
        tokens, odds, progress = map_rows(jax.vmap(guess), (~requests.done).sum(), requests.row, recent, written)

        known = (tokens >= 0).cumprod(1).sum(1)
        room = requests.limit - requests.length - 1  # The target's own token follows the draft.
        count = jnp.where(requests.done, 0, jnp.minimum(known, room))
        draft = Draft(jnp.maximum(tokens, 0), odds / (1 + odds), count)
        return draft, state._replace(progress=put_rows(state.progress, requests.row, progress))


def merge(draft: Draft, guess: Draft) -> tuple[Draft, Bool[Array, "rows nodes 2"]]:
    """Returns the likeliest nodes of a drafter's draft and a prediction's, and which of the two has each node.

    The result has the form of `draft`, so a chain stays a chain. A guessed token keeps its chance, however sure the
    drafter claims to be, and its siblings share what is left.
    """
    pool = trees.pool([draft, guess])
    drafted = trees.normalize(pool.odds[:, :, 0], pool.parent)
    guessed = trees.normalize(pool.odds[:, :, 1], pool.parent)
    guessed_sibling = trees.sum_over_siblings(guessed, pool.parent) - guessed
    probs = jnp.maximum(guessed, (1 - guessed_sibling) * drafted)
    if draft.parents is None:
        probs = jnp.where(trees.likeliest_chain(pool, probs), probs, 0)
    merged, _, place = trees.best(pool, trees.odds_of(probs, pool.parent), draft.tokens.shape[1])
    if draft.parents is None:
        merged = merged.replace(parents=None)
    return merged, jnp.take_along_axis(pool.odds > 0, place[:, :, None], 1)


def _guess(
    prediction: Array, progress: Progress, recent: Array, written: Array, depth: int
) -> tuple[Array, Array, Progress]:
    """Returns one request's next tokens, their odds and its progress. `recent` is its output, the latest first."""
    # A step's last token is where an edit begins, so the anchor first goes as far as the accepted tokens before it.
    progress, _, _ = _follow(prediction, progress, recent[1:], written - 1)
    progress, end, evidence = _follow(prediction, progress, recent, written)

    # With no match, a few new tokens probably replace as many. More of them, or a reply's first, were inserted.
    strayed = written - progress.anchor_output
    are_inserted = (strayed > _LONGEST_EDIT) | (progress.anchor == 0)
    resumed = progress.anchor + jnp.where(are_inserted, 0, strayed)
    has_match = evidence > 0
    tokens, is_replaced = _with_replacements(prediction, progress, jnp.where(has_match, end, resumed), depth)

    is_doubtful = (evidence < _MIN_EVIDENCE_TO_MOVE) & (tokens[0] >= 0)
    evidence = jnp.where(has_match, evidence, _NEAR_BONUS) + jnp.arange(depth)  # Each accepted token adds to it.
    odds = jnp.where(is_replaced, _ODDS_OF_REPEAT, evidence**1.5 / 1.8)
    first_odds = jnp.where(has_match, odds[0], 0.5 / (1 + strayed))

    # A doubtful guess is as likely as it claims, times the share of such claims that have come true.
    token, place = progress.doubted
    was_right = (token >= 0) & (_tokens_at(recent, written - 1 - place) == token)
    right, expected = progress.hits[0] + was_right, progress.hits[1]
    claimed = first_odds / (1 + first_odds)
    prob = claimed * jnp.minimum(1, right / expected)
    progress = progress._replace(
        doubted=jnp.where(is_doubtful, jnp.stack([tokens[0], written]), -1),
        hits=jnp.stack([right, expected + is_doubtful * claimed]),
    )
    return tokens, odds.at[0].set(jnp.where(is_doubtful, prob / (1 - prob), first_odds)), progress


def _follow(prediction: Array, progress: Progress, recent: Array, written: Array) -> tuple[Progress, Array, Array]:
    """Moves the anchor to a convincing match. Returns the progress, and the best match's end and evidence."""
    end, evidence = _best_match(prediction, recent, progress.anchor)
    back = jnp.arange(_LONGEST_MATCH)
    matched = (_tokens_at(prediction, end - 1 - back) == recent[back]).cumprod().sum()
    moves = evidence >= _MIN_EVIDENCE_TO_MOVE

    # What lies between the anchor and the match, in each of the two texts, is a replacement.
    old_length = end - matched - progress.anchor
    new_length = written - matched - progress.anchor_output
    offset = jnp.arange(_LONGEST_EDIT)
    old = jnp.where(offset < old_length, _tokens_at(prediction, progress.anchor + offset), -1)
    new = jnp.where(offset < new_length, _tokens_at(recent, matched + new_length - 1 - offset), -1)
    lengths = jnp.stack([old_length, new_length])
    is_replacement = moves & (lengths.min() > 0) & (lengths.max() <= _LONGEST_EDIT) & (old != new).any()
    slot = jnp.where(is_replacement, old[0] % _REPLACEMENTS, _REPLACEMENTS)

    moved = progress._replace(
        anchor=jnp.where(moves, end, progress.anchor),
        anchor_output=jnp.where(moves, written, progress.anchor_output),
        old=progress.old.at[slot].set(old, mode="drop"),
        new=progress.new.at[slot].set(new, mode="drop"),
    )
    return moved, end, evidence


def _best_match(prediction: Array, recent: Array, anchor: Array) -> tuple[Array, Array]:
    """Returns the end of the match with the most evidence, and that evidence. Of equals, the next past the anchor."""
    width = len(prediction)
    padded = jnp.pad(prediction, (_LONGEST_MATCH, 0), constant_values=-1)
    matching = jnp.ones(width, bool)
    matched = jnp.zeros(width, jnp.int32)
    for back in range(_LONGEST_MATCH):
        matching &= padded[_LONGEST_MATCH - back :][:width] == recent[back]
        matched += matching

    ahead = jnp.arange(1, width + 1) - anchor
    is_near = (matched > 0) & (ahead >= 0) & (ahead - matched <= _LONGEST_EDIT)
    evidence = matched + _NEAR_BONUS * is_near
    # One integer holds both criteria, since XLA's CPU argmax is slow and its max is not.
    span = width + 1
    distance = jnp.where(ahead < 0, ahead + span, ahead)
    most, closeness = jnp.divmod((evidence * span + width - distance).max(), span)
    return (anchor + width - closeness) % span, most


def _with_replacements(prediction: Array, progress: Progress, start: Array, depth: int) -> tuple[Array, Array]:
    """Returns `depth` tokens from `start` on with the known replacements made, and whether one begins at each."""
    place = jnp.arange(depth + _LONGEST_EDIT)
    following = _tokens_at(prediction, start + place[:, None] + jnp.arange(_LONGEST_EDIT)[None, :])
    slot = following[:, 0] % _REPLACEMENTS
    old = progress.old[slot]
    new = progress.new[slot]
    begins = (old[:, 0] >= 0) & ((old == following) | (old < 0)).all(1)

    # A place yields its own token, or a whole replacement, or nothing if it lies within what is replaced.
    old_end = jnp.where(begins, place + (old >= 0).sum(1), 0)
    is_within = ((place[None, :] < place[:, None]) & (place[:, None] < old_end[None, :])).any(1)
    runs = Runs.of(jnp.where(is_within, 0, jnp.where(begins, (new >= 0).sum(1), 1)), depth)
    yielded = jnp.where(begins[:, None], new, following)
    tokens = jnp.where(runs.live, yielded.at[runs.row, runs.index].get(mode="clip"), -1)
    return tokens, begins[runs.row] & (runs.index == 0)


def _tokens_at(tokens: Array, index: Array) -> Array:
    """Returns -1 for an index that lies outside, on either side."""
    return tokens.at[index].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
