"""Propose: the protocol that every drafting method follows, and the part of the work that they share."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.paged import Paging
from sdjax.spec.accepting import Accepted
from sdjax.spec.requests import NO_ROW, Requests
from sdjax.spec.tree import Draft


@dataclasses.dataclass(frozen=True)
class Proposer(abc.ABC):
    """A drafting method: static settings and pure functions. Only `propose` has to be written.

    `weights` and `state` are pytrees of its own. State that is kept per request is indexed by `requests.row`, which
    for a padding row lies past the end: read with mode="clip" and write with mode="drop".
    """

    depth: int  # the most tokens on one path of a draft
    max_length: int | None = dataclasses.field(default=None, kw_only=True)  # no draft reaches past this length

    branches: ClassVar[bool] = False  # whether its drafts have `parents`

    @property
    def nodes(self) -> int:
        """The width of its drafts."""
        return self.depth

    @property
    def scratch(self) -> int:
        """How many slots past a request's length it writes in a KV cache of its own."""
        return 0

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs `absorb` gets as features."""
        return ()

    @property
    def absorbs(self) -> bool:
        return type(self).absorb is not Proposer.absorb

    def init(self, weights: Any, paging: Paging) -> Any:
        return ()

    def reset(self, state: Any, row: Int[Array, " n"]) -> Any:
        """Called when new requests take these rows."""
        return state

    def absorb(
        self, weights: Any, state: Any, requests: Requests, accepted: Accepted, features: Float[Array, "size features"]
    ) -> Any:
        """Takes in what a step committed: prompt chunks, accepted drafts and the target's own tokens.

        Requests that will not draft again are marked done. `features` has a row for each token of the step's batch.
        """
        return state

    @abc.abstractmethod
    def propose(self, weights: Any, state: Any, requests: Requests) -> tuple[Draft, Any]:
        """A draft for each of the requests. Padding rows are marked done, and come last."""


def propose(
    proposer: Proposer, weights: Any, state: Any, requests: Requests, accepted: Accepted, features: Array
) -> tuple[Requests, Any]:
    """Ends a step: the requests come back with the drafts that the next one verifies."""
    state = absorb(proposer, weights, state, requests, accepted, features)
    return draft_next(proposer, weights, state, requests, accepted.step.samples, requests.num_rows)


def absorb(
    proposer: Proposer, weights: Any, state: Any, requests: Requests, accepted: Accepted, features: Array
) -> Any:
    return proposer.absorb(weights, state, requests.replace(done=~_may_draft(proposer, requests)), accepted, features)


def draft_next(
    proposer: Proposer, weights: Any, state: Any, requests: Requests, sampled: Bool[Array, " rows"], size: int
) -> tuple[Requests, Any]:
    """Drafts for the requests that have just sampled, of which there are at most `size`."""
    wanted = sampled & _may_draft(proposer, requests) & (requests.length + proposer.scratch <= requests.capacity)
    (index,) = jnp.nonzero(wanted, size=size, fill_value=NO_ROW)
    draft, state = proposer.propose(weights, state, requests.take(index))
    if draft.tokens.shape != (size, proposer.nodes) or (draft.parents is not None) != proposer.branches:
        raise ValueError(
            f"{type(proposer).__name__} declares nodes={proposer.nodes} and branches={proposer.branches}, but for "
            f"{size} rows it drafted tokens of shape {draft.tokens.shape}, "
            f"{'without' if draft.parents is None else 'with'} parents"
        )
    draft = draft.replace(count=jnp.clip(draft.count, 0, proposer.nodes))
    stored = jax.tree.map(lambda old, new: old.at[index].set(new.astype(old.dtype), mode="drop"), requests.draft, draft)
    return requests.replace(draft=stored), state


def drafting_limit(proposer: Proposer, max_model_len: int) -> int:
    """The longest request that still gets a draft."""
    return min(max_model_len, proposer.max_length or max_model_len) - proposer.depth


def _may_draft(proposer: Proposer, requests: Requests) -> Bool[Array, " rows"]:
    within = requests.length <= drafting_limit(proposer, requests.tokens.shape[1] - 1)
    return requests.speculate & ~requests.done & within
