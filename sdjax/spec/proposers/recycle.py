"""Token recycling (Luo et al. 2024): keep the target's best candidates from every row it scores, and draft from those.

The paper keeps the latest list for each token. Here a list is a running mean of probabilities, there is one for the
last one, two and three tokens, and a longer key counts for more the more often it has been seen.

Two more lists serve a token of which little is known. One leaves the last token out of its key: when the target
corrects a draft, what would have followed the wrong token often follows the right one. The other has no key at all.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from sdjax.cache.batch import NO_ROW, Runs, put_rows
from sdjax.cache.paged import Paging
from sdjax.ops.dispatch import Backend
from sdjax.ops.scores import sum_of_exponentials, top_k
from sdjax.platform.control import map_rows
from sdjax.sampling.noise import mix
from sdjax.spec.batch import Accepted
from sdjax.spec.draft import Draft, Tree
from sdjax.spec.proposers.expansion import AutoregressiveProposer, Candidates, Expansion, Level
from sdjax.spec.requests import Requests

_KEPT = 10  # candidates in a list
_SLOTS = 2**16  # lists for each kind of key
_RECENT = 3  # A key is made from this many of the last tokens.
_MIN_TEMPERATURE = 0.6  # under greedy decoding, a runner-up here may win in the next context


class _Key(NamedTuple):
    places: tuple[int, ...]  # It has these of the last tokens, where 0 is the latest.
    doubt: float  # A list that has been seen this often counts half.
    window: int = 8  # A list is the mean of about this many rows.


# A later one outranks an earlier one.
_KEYS = (
    _Key((), 2.0, window=64),
    _Key((1, 2), 2.0),
    _Key((0,), 1.0),
    _Key((0, 1), 1.2),
    _Key((0, 1, 2), 0.8),
)
_PRIOR_COUNTS = np.array([[key.doubt for key in _KEYS]], np.float32)
_WINDOWS = np.array([[key.window for key in _KEYS]], np.float32)


class Table(struct.PyTreeNode):
    """A hash table for each kind of key, end to end. A new key takes the slot of an old one."""

    keys: UInt32[Array, " slots"]
    seen: Float[Array, " slots"]
    tokens: Int[Array, "slots kept"]
    probs: Float[Array, "slots kept"]


@dataclasses.dataclass(frozen=True)
class Recycle(AutoregressiveProposer):
    """Drafts from the target's own earlier candidates, as in `Recycle(depth=4, tree_nodes=15)`.

    Its state is a `Table`, and for each scope a number that goes into its keys.
    """

    @property
    def width(self) -> int:
        return min(max(2, -(-self.nodes // 4)), _KEPT) if self.branches else 1  # no attention mask bounds it

    def init(self, weights: Any, paging: Paging) -> tuple[Table, Array]:
        slots = len(_KEYS) * _SLOTS
        lists = jnp.zeros((slots, _KEPT), jnp.int32), jnp.zeros((slots, _KEPT))
        table = Table(jnp.zeros(slots, jnp.uint32), jnp.zeros(slots), *lists)
        return table, jnp.arange(paging.scopes, dtype=jnp.uint32)

    def begin_scope(self, state: tuple[Table, Array], initial: Any, scope: Array) -> tuple[Table, Array]:
        table, owners = state
        return table, owners.at[scope].set(owners.max() + 1, mode="drop")

    def forget(self, state: tuple[Table, Array]) -> tuple[Table, Array]:
        return jax.tree.map(jnp.zeros_like, state[0]), state[1]

    def observe(self, state: tuple[Table, Array], requests: Requests, accepted: Accepted, logits: Array) -> Any:
        table, owners = state
        runs = Runs.of(accepted.step.num_logits, len(logits))
        live = runs.live & (accepted.count > 0)[runs.row]
        logits = requests.sampling.without_suppressed(logits)
        temperature = jnp.maximum(requests.sampling.temperature[runs.row], _MIN_TEMPERATURE)
        new = map_rows(functools.partial(_best_of, backend=requests.sampling.backend), runs.total, logits, temperature)
        keys, slots = _locate(_recent(requests, accepted, runs), owners[requests.scope[runs.row]])

        seen = jnp.where(table.keys[slots] == keys, table.seen[slots], 0)
        share = (1 / jnp.minimum(seen + 1, _WINDOWS))[..., None]
        fresh = jnp.broadcast_to(new.tokens[:, None], table.tokens[slots].shape)
        tokens = jnp.concatenate([fresh, table.tokens[slots]], 2).reshape(slots.size, -1)
        probs = jnp.concatenate([share * new.probs[:, None], (1 - share) * table.probs[slots]], 2)
        probs, place = jax.lax.top_k(_added_up(tokens, probs.reshape(tokens.shape)), _KEPT)

        # Of the rows that want one slot the first wins, which is the likeliest node.
        earlier = jnp.tri(len(slots), k=-1, dtype=bool) & live[None, :]
        taken = ((slots[:, None] == slots[None, :]) & earlier[:, :, None]).any(1)
        slots = jnp.where(live[:, None] & ~taken, slots, NO_ROW).reshape(-1)
        lists = Table(keys.reshape(-1), seen.reshape(-1) + 1, jnp.take_along_axis(tokens, place, 1), probs)
        return put_rows(table, slots, lists), owners

    def propose(self, weights: Any, state: tuple[Table, Array], requests: Requests) -> tuple[Draft, Any]:
        def advance(carry: None, parent: tuple[Array, Array], level: Level) -> tuple[None, tuple[Array, Array]]:
            return None, (jnp.column_stack([level.batch.tokens, parent[0][:, :-1]]), parent[1])

        recent = requests.tokens_at(jnp.maximum(requests.length[:, None] - 1 - jnp.arange(_RECENT)[None, :], 0))
        root = recent, state[1][requests.scope]
        draft, _ = self.grow(requests, Expansion(root, lambda node, *_: _look_up(state[0], *node), advance))
        known = (draft.probs > 0).cumprod(1).sum(1)
        return draft.replace(count=jnp.minimum(draft.count, known)), state


def _best_of(logits: Array, temperature: Array, backend: Backend) -> Candidates:
    """Returns each row's likeliest tokens and their probabilities."""
    best, tokens = top_k(logits, min(_KEPT, logits.shape[1]), backend)
    highest = best.max(1, keepdims=True)  # `control.top_k` says why this is not a slice.
    weights = jnp.exp((best - highest) / temperature[:, None])
    total = sum_of_exponentials((logits - highest) / temperature[:, None], backend)
    padding = ((0, 0), (0, _KEPT - best.shape[1]))
    return Candidates(jnp.pad(tokens, padding), jnp.pad(jnp.nan_to_num(weights / total[:, None]), padding))


def _recent(requests: Requests, accepted: Accepted, runs: Runs) -> Int[Array, "size recent"]:
    """Returns each scored node's token and those before it, latest first."""
    parents = Tree.of(requests.draft).parents
    row, node = runs.row, runs.index
    drafted = jnp.pad(requests.draft.tokens, ((0, 0), (1, 0)))
    position = (accepted.step.start + accepted.step.known - 1)[row]
    recent = []
    for _ in range(_RECENT):
        committed = requests.tokens.at[row, jnp.maximum(position, 0)].get(mode="clip")
        recent.append(jnp.where(node > 0, drafted.at[row, node].get(mode="clip"), committed))
        position -= node == 0
        node = parents.at[row, node].get(mode="clip")
    return jnp.column_stack(recent)


def _locate(recent: Int[Array, "n recent"], owner: Array) -> tuple[UInt32[Array, "n keys"], Int[Array, "n keys"]]:
    """Returns each kind of key for these tokens, and its slot.

    Keys and slots come from separate hashes, so that all of a key's bits tell it from another's in its slot.
    An owner only permutes the slots, so which of its own keys collide does not depend on its number.
    """
    keys, places = mix(owner + 1)[:, None], mix(~jnp.uint32(0))
    for place, token in enumerate(jnp.split(recent.astype(jnp.uint32), _RECENT, axis=1)):
        part = token * np.array([[place in key.places for key in _KEYS]], np.uint32)
        keys, places = mix(keys + part), mix(places + part)
    places = places * (mix(owner) | 1)[:, None] + (mix(owner) >> 16)[:, None]
    return keys, (places % _SLOTS).astype(jnp.int32) + _SLOTS * jnp.arange(len(_KEYS))[None, :]


def _look_up(table: Table, recent: Array, owner: Array) -> Candidates:
    """Returns the candidates of all keys. Each list gets a share of the weight that the longer keys leave."""
    keys, slots = _locate(recent, owner)
    seen = jnp.where(table.keys[slots] == keys, jnp.minimum(table.seen[slots], _WINDOWS), 0)
    share = seen / (seen + _PRIOR_COUNTS)
    outranks = np.triu(np.ones((1, len(_KEYS), len(_KEYS)), bool), k=1)
    left = jnp.where(outranks, 1 - share[:, None, :], 1).prod(2)
    tokens = table.tokens[slots].reshape(len(slots), -1)
    probs = (share * left)[:, :, None] * table.probs[slots]
    return Candidates(tokens, _added_up(tokens, probs.reshape(tokens.shape)))


def _added_up(tokens: Int[Array, "n k"], probs: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Returns the probabilities with those of a repeated token all in its first entry."""
    same = tokens[:, :, None] == tokens[:, None, :]
    repeated = (same & jnp.tri(tokens.shape[1], k=-1, dtype=bool)[None]).any(2)
    return jnp.where(repeated, 0, jnp.where(same, probs[:, None, :], 0).sum(2))
