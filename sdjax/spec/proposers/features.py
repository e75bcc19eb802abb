"""What the drafters that read the target's hidden states have in common."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW
from sdjax.cache.paged import Paging
from sdjax.models.layers.weights import Linear, WeightSource
from sdjax.models.named import NamedWeights
from sdjax.ops.linear import Matrix
from sdjax.ops.unembedding import Unembedding
from sdjax.spec.proposer import News, per_request_state
from sdjax.spec.proposers.expansion import AutoregressiveProposer, Reads
from sdjax.spec.proposers.shortlist import narrowed, shortlist_for
from sdjax.spec.requests import Requests


class DraftVocabulary:
    """The target's ids of a drafter's logits, where it has only some. It is a setting and no weight."""

    def __init__(self, ids: np.ndarray, target_size: int) -> None:
        if not 0 <= ids.min() <= ids.max() < target_size or len(np.unique(ids)) != len(ids):
            raise ValueError(f"its draft vocabulary must name different ids below {target_size}")
        self.ids = ids
        self._columns = np.full(target_size, -1, np.int32)
        self._columns[ids] = np.arange(len(ids))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DraftVocabulary) and np.array_equal(self._columns, other._columns)

    def __hash__(self) -> int:
        return hash(self.ids[:64].tobytes())

    def spread(self, logits: Float[Array, "n draft_vocab"]) -> Float[Array, "n vocab"]:
        """Returns the logits under the target's ids, so that logits processors and noise apply as they do there."""
        return jnp.where(self._columns[None, :] >= 0, logits[:, np.maximum(self._columns, 0)], -jnp.inf)


class Head(NamedWeights):
    """The base of such drafters' weights. An embedding or output projection that they lack is the target's."""

    def __init__(
        self,
        source: WeightSource,
        hidden_size: int,
        embeddings: int | None = None,
        outputs: int | None = None,
        vocabulary: DraftVocabulary | None = None,
    ) -> None:
        super().__init__(source)
        self.hidden_size, self.vocabulary = hidden_size, vocabulary
        self.embed_tokens = Linear(source, hidden_size, {"embed_tokens": embeddings}) if embeddings else None
        self.lm_head = Linear(source, hidden_size, {"lm_head": outputs}) if outputs else None

    @property
    def borrows_projection(self) -> bool:
        """Whether its logits come from the target's output projection."""
        return self.lm_head is None

    def without_tables(self) -> list[Any]:
        """Returns its modules, other than an embedding or an output projection."""
        return [module for name, module in nnx.iter_children(self) if name not in ("embed_tokens", "lm_head")]

    def spread(self, logits: Array) -> Array:
        return self.vocabulary.spread(logits) if self.vocabulary else logits


class BoundHead(NamedTuple):
    """A head with what it may borrow. The target's arrays arrive with each call, so they follow its updates."""

    own: Any
    embedding: Matrix
    head: Matrix

    def embed(self, tokens: Int[Array, " n"]) -> Float[Array, "n hidden"]:
        own = self.own.embed_tokens
        return (own.embed(tokens) if own else self.embedding.take(tokens)).astype(self.own.activation_dtype)

    def in_own_type(self, news: News) -> News:
        """Returns the news with its features in the head's type, which may not be the target's."""
        return news._replace(features=news.features.astype(self.own.activation_dtype))

    def project(self, hidden: Float[Array, "n hidden"], live: Array | None = None) -> Float[Array, "n vocab"]:
        return self.own.spread((self.own.lm_head.matrix if self.own.lm_head else self.head).apply(hidden, live))

    def for_requests(self, requests: Requests) -> "BoundHead":
        """Returns it with a borrowed projection narrowed to the target's shortlist and these requests' own tokens."""
        if not self.own.borrows_projection:
            return self
        return self._replace(head=narrowed(self.head, requests, self.own.activation_dtype, self.own.backend.on_cpu))

    def projection_reads(self, requests: int) -> Reads:
        """Returns what `project` reads, and what `for_requests` reads before it."""
        if self.own.lm_head:
            return Reads(self.own.lm_head)
        chosen = shortlist_for(self.head, requests, self.own.backend.on_cpu)
        if chosen is None:
            return Reads(self.head.matrix if isinstance(self.head, Unembedding) else self.head)
        shortlist, count = chosen
        own_rows = jax.ShapeDtypeStruct((requests * count, self.own.hidden_size), self.own.activation_dtype)
        return Reads((shortlist.matrix, own_rows), once=own_rows)


@dataclasses.dataclass(frozen=True)
class FeatureProposer(AutoregressiveProposer):
    """The base of proposers that read the inputs of the target's `layers`. Their weights are a `BoundHead`."""

    layers: tuple[int, ...] = ()

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.layers

    def bind(self, weights: Any, embedding: Matrix, head: Matrix) -> BoundHead:
        return BoundHead(weights, embedding, head)


@dataclasses.dataclass(frozen=True)
class LastFeatureProposer(FeatureProposer):
    """The base of those whose state is only the feature from which each request's last token was sampled."""

    @per_request_state
    def init(self, weights: BoundHead, paging: Paging) -> Float[Array, "rows features"]:
        return jnp.zeros((paging.rows, weights.own.hidden_size), weights.own.activation_dtype)

    def absorb(self, weights: BoundHead, state: Array, requests: Requests, news: News) -> Array:
        last = weights.in_own_type(news).features_at(jnp.arange(requests.num_rows), requests.computed - 1)
        return state.at[jnp.where(news.token_budget > 0, requests.row, NO_ROW)].set(last, mode="drop")
