"""A causal language model, built from the specs of its layers."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import ImageTokens, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.lora.adapter import Adapter, Target
from sdjax.models.config import DecoderConfig
from sdjax.models.layers.decoder_layer import (
    LayerContext,
    empty_cache,
    make_layers,
    paged_contexts,
    run_layers,
    whole_contexts,
)
from sdjax.models.layers.shortlist import ShortlistCopy, ShortlistSpec
from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.models.loading.checkpoint import Checkpoint
from sdjax.models.loading.saving import Origin, save
from sdjax.models.loading.tensor_names import usual_name, with_body_prefix
from sdjax.models.named import NamedWeights, Place
from sdjax.models.packing import Packing
from sdjax.models.projections import Projection, attach_adapter, projections_in_layers, targets_of
from sdjax.ops.backend import Backend
from sdjax.ops.linear import Matrix
from sdjax.ops.norm import Residual, rms_norm
from sdjax.ops.unembedding import Unembedding, with_adapters

_LOGITS_AT_ONCE = 256  # `logprobs` holds the logits of this many tokens.


class SharedWeights(NamedTuple):
    """The parts of a target that its drafter may borrow."""

    embedding: Matrix  # It is as the checkpoint has it, before any scale or norm.
    head: Matrix  # It gives the target's logits, with their scale and cap. It has the target's shortlist, if any.


class Decoder(NamedWeights):
    """A causal language model, as `load_model` returns it.

    Call it for the logits of whole sequences: `model(tokens)`. An engine uses `extend`, which goes through a cache.
    """

    def __init__(self, config: DecoderConfig, source: WeightSource) -> None:
        super().__init__(source)
        self.config = config
        self.origin = Origin()
        self.saves_memory = source.saves_memory
        body = source / "model"
        embedding = body.for_logits() if config.tied else body.for_lookup()
        self.embed_tokens = Linear(embedding, config.hidden_size, {"embed_tokens": config.vocab_size})
        self.layers = nnx.List(make_layers(config, body))
        self.norm = RMSNorm(body, "norm", config.hidden_size, config.norm_eps, offset=config.norm_offset)
        head = {"lm_head": config.vocab_size}
        self.lm_head = None if config.tied else Linear(source.for_logits(), config.hidden_size, head)
        self.shortlist: ShortlistCopy | None = nnx.data(None)

    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        attention_mask: Any = None,
        segment_ids: Any = None,
        adapter: Adapter | None = None,
    ) -> Float[Array, "batch length vocab"]:
        """Returns the logits of whole sequences, with no cache. It has a gradient if loaded with kernels="reference".

        Tokens are padding where `attention_mask` is 0. A new sequence starts wherever `segment_ids` changes in a row.
        With an `adapter` from `sdjax.lora`, the model's own weights are frozen, and only the adapter has a gradient.
        """
        if adapter is not None:
            return self._under(adapter)(tokens, attention_mask, segment_ids)
        packing = Packing.of(tokens, attention_mask, segment_ids, self.config.vocab_size)
        hidden = packing.as_given(self._hidden(packing))
        return self.logits(hidden.reshape(-1, hidden.shape[2])).reshape(*hidden.shape[:2], -1)

    def logprobs(
        self,
        tokens: Any,
        attention_mask: Any = None,
        segment_ids: Any = None,
        temperature: float | Array = 1.0,
        adapter: Adapter | None = None,
    ) -> Float[Array, "batch length"]:
        """Returns each token's logprob after those before it. It is 0 for padding, and for a sequence's first token.

        Only a few tokens' logits exist at a time, in its gradient too. A temperature of 0 counts as 1, as it does in
        the logprobs of a greedy request. An `adapter` acts as it does in a call of the model.
        """
        if adapter is not None:
            return self._under(adapter).logprobs(tokens, attention_mask, segment_ids, temperature)
        packing = Packing.of(tokens, attention_mask, segment_ids, self.config.vocab_size)
        before = jnp.roll(self._hidden(packing), 1, axis=1).reshape(-1, self.config.hidden_size)
        count = len(before)
        size = min(count, _LOGITS_AT_ONCE)
        temperature = jnp.where(temperature == 0, 1, temperature)

        @jax.checkpoint
        def score(chunk: tuple[Array, Array]) -> Array:
            hidden, chosen = chunk
            logits = self.logits(hidden) / temperature
            return jnp.take_along_axis(logits, chosen[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, axis=1)

        hidden = jnp.pad(before, ((0, -count % size), (0, 0))).reshape(-1, size, before.shape[1])
        chosen = jnp.pad(packing.tokens.reshape(-1), (0, -count % size)).reshape(-1, size)
        scores = jax.lax.map(score, (hidden, chosen)).reshape(-1)[:count].reshape(packing.tokens.shape)
        return packing.as_given(jnp.where(packing.positions > 0, scores, 0))

    def save_pretrained(self, folder: str | os.PathLike[str], like: str | os.PathLike[str] | None = None) -> None:
        """Writes a checkpoint with these weights, and all else from `like`, by default the one that it was read from.

        A jitted function that has had models of one architecture from several checkpoints returns the first's origin.
        """
        origin = self.origin if like is None else Origin(Checkpoint(like))
        if origin.checkpoint and (layers := origin.checkpoint.config().num_layers) != self.config.num_layers:
            raise ValueError(f"{origin.checkpoint} has {layers} layers, but the model has {self.config.num_layers}")
        save(self, origin, folder)

    def extend(
        self, cache: KVCache, batch: TokenBatch, feature_layers: Sequence[int] = ()
    ) -> tuple[Float[Array, "size hidden"], Float[Array, "size features"], KVCache]:
        """Adds the batch to the cache. Returns the final hidden states, the auxiliary ones and the new cache.

        The auxiliary ones are the inputs of `feature_layers`, joined; layer `num_layers` is the final hidden state.
        """
        contexts = paged_contexts(self.config, cache, batch)
        streams, states = self._run(batch.tokens, contexts, cache.layers, self.backend, batch.images)
        _, hidden = self.norm.after(streams[-1])
        features = [hidden if i == self.config.num_layers else streams[i].total() for i in feature_layers]
        return hidden, jnp.concatenate([hidden[:, :0], *features], axis=1), cache.replace(layers=states)

    def logits(self, hidden: Float[Array, "rows hidden"], live: Array | None = None) -> Float[Array, "rows vocab"]:
        """Returns the logits of these hidden states, in float32. Rows from `live` on are padding."""
        return self.head.apply(hidden, live)

    @property
    def head(self) -> Matrix:
        """The output projection, from which sampling, logprobs and drafters all get their logits."""
        linear = self.lm_head or self.embed_tokens
        head = Unembedding.of(linear.matrix, self.config.logit_scale, self.config.logit_cap)
        return with_adapters(head, linear.adapters) if linear.adapters else head

    @property
    def name(self) -> str | None:
        """The hub id or the path that `load_model` read it from."""
        return os.fspath(self.origin.checkpoint.name) if self.origin.checkpoint else None

    @property
    def shared(self) -> SharedWeights:
        shortlist = self.shortlist() if self.shortlist else None
        head = Unembedding.of(self.head, self.config.logit_scale, self.config.logit_cap, shortlist)
        return SharedWeights(self.embed_tokens.matrix, head)

    def add_shortlist(self, source: WeightSource, spec: ShortlistSpec) -> None:
        """Reads a copy of the output projection's likeliest rows, which updates then keep current."""
        name = "lm_head.weight" if self.lm_head else "model.embed_tokens.weight"
        self.shortlist = ShortlistCopy(source, name, self.config.hidden_size, spec)

    def places(self) -> dict[str, list[Place]]:
        places = super().places()
        if self.shortlist:
            places[self.shortlist.name].append(Place(self.shortlist, self.shortlist.name))
        return places

    def projections(self) -> list[Projection]:
        """Returns the layers that LoRA can adapt. The last is the head, which may be the embedding too."""
        return [*projections_in_layers(self), Projection(("lm_head",), self.lm_head or self.embed_tokens)]

    def lora_targets(self) -> list[Target]:
        """Returns the parts of those layers, under the names that they have in transformers' model."""
        return targets_of(self.projections(), self.config, self.origin.checkpoint)

    def make_cache(self, paging: Paging) -> KVCache:
        """Returns an empty cache of these sizes."""
        return empty_cache(self.config, self.dtype, self.backend, paging)

    def layer_inputs(self, tokens: Array, embedded: Array, live: Array | None, backend: Backend) -> list[Array | None]:
        """Returns an input of its own for each layer. Only a family's subclass has any."""
        return [None] * self.config.num_layers

    def rounded(self, scale: float) -> float:
        """Returns an embedding's scale in the weights' type, as the model was trained with it."""
        return float(np.asarray(scale, self.dtype))

    def own_name(self, name: str) -> str | None:
        own = self.config.rename(with_body_prefix(usual_name(name)))
        return "model.embed_tokens.weight" if own == "lm_head.weight" and self.config.tied else own

    def _prefix(self, path: tuple[object, ...]) -> str:
        return "" if path == ("lm_head",) else "model." + super()._prefix(path)

    def _under(self, adapter: Adapter) -> "Decoder":
        """Returns a frozen copy that shares these weights, and computes under the adapter."""
        frozen = jax.lax.stop_gradient(self)
        attach_adapter(frozen.projections(), adapter, self.config, self.activation_dtype, self.backend.reference)
        return frozen

    def _hidden(self, packing: Packing) -> Float[Array, "batch length hidden"]:
        contexts = whole_contexts(self.config, packing.positions)
        streams, _ = self._run(packing.tokens.reshape(-1), contexts, [None] * len(contexts), self.backend.reference)
        return self.norm(streams[-1].total()).reshape(*packing.tokens.shape, -1)

    def _run(
        self,
        tokens: Array,
        contexts: list[LayerContext],
        states: Sequence[object],
        backend: Backend,
        images: ImageTokens | None = None,
    ) -> tuple[list[Residual], tuple]:
        embedded = self.embed_tokens.embed(tokens).astype(self.activation_dtype)
        if self.config.embedding_scale != 1:
            embedded *= self.rounded(self.config.embedding_scale)
        if self.config.embedding_norm:
            embedded = rms_norm(embedded, None, self.config.norm_eps, backend)
        if images:
            embedded = jnp.where(images.is_image[:, None], images.embeddings, embedded)
            tokens = jnp.where(images.is_image, self.config.pad_token_id, tokens)
        inputs = self.layer_inputs(tokens, embedded, contexts[0].live, backend)
        contexts = [context._replace(layer_input=own) for context, own in zip(contexts, inputs, strict=True)]
        return run_layers(self.config, self.layers, Residual.start(embedded, backend), contexts, states)
