"""The protocol that every drafting method follows, and the limits that hold for all of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from sdjax._utils.checks import check_int
from sdjax.cache.batch import NO_ROW, Runs
from sdjax.cache.images import ImageInputs
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import DecoderConfig
from sdjax.ops.linear import Matrix
from sdjax.spec.batch import Accepted
from sdjax.spec.draft import MAX_NODES, Draft
from sdjax.spec.requests import Requests

ProposerState: TypeAlias = PyTree  # Its form is the proposer's own, and never changes.
LAST_OUTPUT = -1  # Among `feature_layers`, this is the last layer's output before the final norm.
TRACING_HINT = (
    "A Proposer is traced by JAX, so Python cannot loop or branch on its arrays' values. "
    "To draft in plain Python, subclass sdjax.spec.HostProposer instead."
)
_Init = TypeVar("_Init", bound=Callable[..., Any])


class News(NamedTuple):
    """What a step gives a proposer to absorb."""

    accepted: Accepted
    # These are of each token in the step's batch. With no feature layers they have no width, and only give the size.
    features: Float[Array, "size features"]
    # Each request may absorb this many tokens, `size` in all. One with a backlog gets more than the step committed.
    token_budget: Int[Array, " rows"]
    images: ImageInputs | None = None  # A proposer that `sees_images` gets these when it absorbs an image's tokens.

    def committed(self, requests: Requests) -> tuple[Runs, Int[Array, " size"]]:
        """Returns the positions whose features the step computed and kept: a run for each request, and each one."""
        start = self.accepted.step.start
        runs = Runs.of(jnp.where(self.token_budget > 0, requests.computed - start, 0), len(self.features))
        return runs, start[runs.row] + runs.index

    def features_at(self, row: Int[Array, " n"], position: Int[Array, " n"]) -> Float[Array, "n features"]:
        """Returns the target's hidden states at these positions, which this step must have committed."""
        return self.features.at[self.accepted.batch_index(row, position)].get(mode="clip")

    def unabsorbed(self, requests: Requests, absorbed: Int[Array, " rows"]) -> Runs:
        """Returns a run of each request's tokens after its first `absorbed`, the newly sampled one included.

        It leaves out those that have no slot yet, or exceed the token budget.
        """
        goal = jnp.where(self.accepted.step.samples, requests.length, requests.computed)
        backlog = jnp.minimum(goal, requests.capacity) - absorbed
        return Runs.of(jnp.clip(backlog, 0, self.token_budget), len(self.features))


def per_request_state(init: _Init) -> _Init:
    """Marks an `init` whose state keeps nothing of one request for another, so that it needs no `begin_scope`.

    The mark is on the function, so a subclass that brings a state of its own does not inherit it.
    """
    init.is_per_request = True  # type: ignore[attr-defined]
    return init


@dataclasses.dataclass(frozen=True)
class Proposer(abc.ABC):
    """A drafting method: static settings and pure functions. Only `propose` has to be written.

    `weights` and `state` are pytrees of its own. State that is kept per request is indexed by `requests.row`, which
    for a padding row lies past the end: read with mode="clip" and write with mode="drop".

        @dataclasses.dataclass(frozen=True)
        class Repeat(Proposer):
            def propose(self, weights, state, requests):
                tokens = jnp.tile(requests.last_token[:, None], (1, self.depth))
                return Draft(tokens, jnp.full(tokens.shape, 0.5), jnp.full(len(tokens), self.depth)), state

        llm = LLM(model, speculative_config={"proposer": Repeat(depth=3)})

    Attributes:
        depth: The most tokens on one path of a draft.
        max_length: No draft reaches past this length.
    """

    depth: int
    max_length: int | None = dataclasses.field(default=None, kw_only=True)

    @property
    def branches(self) -> bool:
        """Whether its drafts have `parents`."""
        return False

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
        """The target's layers whose inputs `absorb` gets as features.

        `num_layers` is the final hidden state, and -1 is that before its norm.
        """
        return ()

    @property
    def shares_prefixes(self) -> bool:
        """Whether it can go on from pages that other requests have absorbed. Otherwise it absorbs whole prompts."""
        return True

    @property
    def reads_cache(self) -> bool:
        """Whether `propose` attends to the target's keys and values, which it then finds in `requests.cache`."""
        return False

    @property
    def distribution_size(self) -> int | None:
        """The target's vocabulary size, if its drafts have `distributions`."""
        return None

    @property
    def has_fresh_noise(self) -> bool:
        """Whether the tokens of those drafts are drawn with noise that no earlier draft has used."""
        return False

    @property
    def absorbs(self) -> bool:
        return type(self).absorb is not Proposer.absorb

    @property
    def observes(self) -> bool:
        return type(self).observe is not Proposer.observe

    @property
    def sees_images(self) -> bool:
        """Whether its weights have a vision tower, whose embeddings it absorbs in place of an image's placeholders."""
        return False

    @property
    def keeps_scopes_apart(self) -> bool:
        """Whether nothing can pass from one scope to another through its state. If it can, it gets one at a time."""
        own = type(self)
        return own.begin_scope is not Proposer.begin_scope or getattr(own.init, "is_per_request", False)

    @property
    def draft_model(self) -> "Proposer | None":
        """Itself, or the part of it that has to take in every committed token before it can draft."""
        return self if self.absorbs else None

    @property
    def logits_per_request(self) -> int:
        """How many rows of logits it holds at a time for each request. The engine keeps memory free for them."""
        return 1

    @property
    def source_proposers(self) -> tuple["Proposer", ...]:
        """Those whose drafts make up its own. Traces name them."""
        return (self,)

    def odds_by_source(self, state: Any, requests: Requests) -> Float[Array, "rows nodes sources"]:
        """Returns what each of `source_proposers` claimed for each node, or 0 if it did not draft that node."""
        return jnp.ones((*requests.draft.tokens.shape, 1))

    def planner_forecast(self, state: Any) -> Array | None:
        """Returns what the planner needs to know of each row's draft. A proposer with none is wrapped in `Merged`."""
        return None

    def bind(self, weights: Any, embedding: Matrix, head: Matrix) -> Any:
        """Returns the `weights` that its other functions get: its own, with what it borrows of the target's."""
        return weights

    @per_request_state
    def init(self, weights: Any, paging: Paging) -> Any:
        """Returns the state with no requests. `weights` has only shapes and types: the values may be asleep."""
        return ()

    def reset(self, state: Any, row: Int[Array, " n"], cached: Int[Array, " n"]) -> Any:
        """Clears these rows for new requests. Other requests have absorbed the pages of their first `cached` tokens."""
        return state

    def begin_scope(self, state: Any, initial: Any, scope: Int[Array, ""]) -> Any:
        """Drops what was learned under this scope, which now stands for other requests. It may lie past the end.

        `initial` is what `init` returns. A proposer that overrides this promises to keep scopes apart.
        """
        if self.keeps_scopes_apart:
            return state

        def is_cache(part: Any) -> bool:
            return isinstance(part, KVCache)  # The prefix cache decides who shares its pages.

        def renewed(old: Any, new: Any) -> Any:
            return old if is_cache(old) else jnp.where(scope == 0, new, old)

        return jax.tree.map(renewed, state, initial, is_leaf=is_cache)

    def absorb(self, weights: Any, state: Any, requests: Requests, news: News) -> Any:
        """Takes in what has been committed: prompt chunks, accepted drafts and the target's own tokens."""
        return state

    def observe(self, state: Any, requests: Requests, accepted: Accepted, logits: Float[Array, "size vocab"]) -> Any:
        """Learns from the target's logits after each root and node, which are laid out by `accepted.step.scored`.

        The step is committed, and `requests.draft` still has the tokens and parents that it verified. Requests for
        which `accepted.count` is 0 are to be left out. Steps are not observed while speculation is paused.
        """
        return state

    def forget(self, state: Any) -> Any:
        """Drops what it has kept of requests' text for the sake of later requests."""
        return state

    @abc.abstractmethod
    def propose(self, weights: Any, state: Any, requests: Requests) -> tuple[Draft, Any]:
        """Returns a draft for each request, and the new state. Padding rows are marked done, and come last."""


def observe(proposer: Proposer, state: Any, requests: Requests, accepted: Accepted, logits: Array) -> Any:
    """Calls `proposer.observe` for the requests that it serves."""
    count = jnp.where(_in_its_scope(proposer, requests), accepted.count, 0)
    return proposer.observe(state, requests, accepted.replace(count=count), logits)


def absorb(proposer: Proposer, weights: Any, state: Any, requests: Requests, news: News) -> Any:
    """Calls `proposer.absorb` for the requests that were in the step and are short enough to be drafted for."""
    active = _serves(proposer, requests) & (news.accepted.step.known > 0)
    token_budget = jnp.where(active, news.token_budget, 0)
    return proposer.absorb(weights, state, requests, news._replace(token_budget=token_budget))


def draft_for(
    proposer: Proposer, weights: Any, state: Any, requests: Requests, wanted: Bool[Array, " rows"], size: int
) -> tuple[Draft, Any, Int[Array, " size"]]:
    """Calls `proposer.propose` for at most `size` requests. Returns the drafts, the state, and each draft's place."""
    has_room = requests.length + proposer.scratch <= requests.capacity
    wanted &= ~requests.done & has_room & _serves(proposer, requests)
    (index,) = jnp.nonzero(wanted, size=size, fill_value=NO_ROW)
    try:
        draft, state = proposer.propose(weights, state, requests.take(index))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        if TRACING_HINT not in getattr(error, "__notes__", ()):  # `Merged` calls this for each of its sources.
            error.add_note(TRACING_HINT)
        raise
    if draft.tokens.shape != (size, proposer.nodes) or (draft.parents is not None) != proposer.branches:
        raise ValueError(
            f"{type(proposer).__name__} declares nodes={proposer.nodes} and branches={proposer.branches}, but for "
            f"{size} rows it drafted tokens of shape {draft.tokens.shape}, "
            f"{'without' if draft.parents is None else 'with'} parents"
        )
    return draft.replace(count=jnp.clip(draft.count, 0, proposer.nodes)), state, index


def check_settings(proposer: Proposer, target: DecoderConfig) -> None:
    """Raises ValueError if the proposer's static settings do not suit the engine or the target."""
    for name in ("depth", "nodes", "scratch"):
        check_int(f"a proposer's {name}", getattr(proposer, name), 0)
    if not 1 <= proposer.depth <= proposer.nodes <= MAX_NODES:
        raise ValueError(
            f"a proposer needs 1 <= depth <= nodes <= {MAX_NODES}, not {proposer.depth} and {proposer.nodes}"
        )
    if not all(LAST_OUTPUT <= layer <= target.num_layers for layer in proposer.feature_layers):
        raise ValueError(f"feature_layers={proposer.feature_layers} must lie between -1 and {target.num_layers}")
    # A window cuts by slot, which within a tree is not the position.
    if proposer.branches and any(window and window <= proposer.depth for window in target.windows):
        raise ValueError(f"trees of depth={proposer.depth} do not fit in the target's sliding window; lower the depth")


def drafting_limit(proposer: Proposer, max_model_len: int) -> int:
    """Returns the length of the longest request that still gets a draft."""
    return min(max_model_len, proposer.max_length or max_model_len) - proposer.depth


def _serves(proposer: Proposer, requests: Requests) -> Bool[Array, " rows"]:
    is_short_enough = requests.length <= drafting_limit(proposer, requests.tokens.shape[1] - 1)
    return is_short_enough & _in_its_scope(proposer, requests)


def _in_its_scope(proposer: Proposer, requests: Requests) -> Bool[Array, " rows"]:
    return jnp.ones(requests.num_rows, bool) if proposer.keeps_scopes_apart else requests.scope == 0
