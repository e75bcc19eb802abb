"""A causal language model, built from the specs of its layers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models.blocks import LayerContext, empty_cache, make_blocks, paged_contexts, run_layers, whole_contexts
from sdjax.models.config import DecoderConfig
from sdjax.models.layers import Linear, RMSNorm, Source
from sdjax.models.named import NamedWeights
from sdjax.ops.backend import Backend
from sdjax.ops.linear import Matrix
from sdjax.ops.norm import Residual, rms_norm
from sdjax.ops.unembedding import Unembedding


class SharedWeights(NamedTuple):
    """The parts of a target that its drafter may borrow."""

    embedding: Matrix  # It is as the checkpoint has it, before any scale or norm.
    head: Matrix  # It gives the target's logits, with their scale and cap.


class Decoder(NamedWeights):
    """A causal language model."""

    def __init__(self, config: DecoderConfig, source: Source) -> None:
        super().__init__(source)
        self.config = config
        body = source / "model"
        embedding = body.for_logits() if config.tied else body
        self.embed_tokens = Linear(embedding, config.hidden_size, {"embed_tokens": config.vocab_size})
        self.layers = nnx.List(make_blocks(config, body))
        self.norm = RMSNorm(body, "norm", config.hidden_size, config.norm_eps, offset=config.norm_offset)
        head = {"lm_head": config.vocab_size}
        self.lm_head = None if config.tied else Linear(source.for_logits(), config.hidden_size, head)

    def __call__(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocab"]:
        """Logits for whole sequences, with no cache. Differentiable when loaded with kernels="reference"."""
        batch, length = tokens.shape
        contexts = whole_contexts(self.config, batch, length)
        streams, _ = self._run(tokens.reshape(-1), contexts, [None] * len(contexts), self.backend.reference)
        return self.logits(self.norm(streams[-1].total())).reshape(batch, length, -1)

    def extend(
        self, cache: KVCache, batch: TokenBatch, feature_layers: Sequence[int] = ()
    ) -> tuple[Float[Array, "size hidden"], Float[Array, "size features"], KVCache]:
        """Adds the batch to the cache. Returns the final hidden states, the features and the new cache.

        The features are the inputs of `feature_layers`, joined; layer `num_layers` is the final hidden state.
        """
        contexts = paged_contexts(self.config, cache, batch)
        streams, states = self._run(batch.tokens, contexts, cache.layers, self.backend)
        _, hidden = self.norm.after(streams[-1])
        features = [hidden if i == self.config.num_layers else streams[i].total() for i in feature_layers]
        return hidden, jnp.concatenate([hidden[:, :0], *features], axis=1), cache.replace(layers=states)

    def logits(self, hidden: Float[Array, "rows hidden"], live: Array | None = None) -> Float[Array, "rows vocab"]:
        """In float32. Rows from `live` on are padding."""
        return self.head.apply(hidden, live)

    @property
    def head(self) -> Matrix:
        """Sampling, logprobs and drafters all get their logits from it."""
        matrix = (self.lm_head or self.embed_tokens).matrix
        return Unembedding.of(matrix, self.config.logit_scale, self.config.logit_cap)

    @property
    def shared(self) -> SharedWeights:
        return SharedWeights(self.embed_tokens.matrix, self.head)

    def make_cache(self, paging: Paging) -> KVCache:
        return empty_cache(self.config, self.dtype, self.backend, paging)

    def layer_inputs(self, tokens: Array, embedded: Array, live: Array | None) -> list[Array | None]:
        """A family's subclass may give each layer an input of its own."""
        return [None] * self.config.num_layers

    def rounded(self, scale: float) -> float:
        """Models are trained with their embeddings' scale in the weights' type."""
        return float(np.asarray(scale, self.dtype))

    def own_name(self, name: str) -> str | None:
        own = self.config.rename(name)
        return "model.embed_tokens.weight" if own == "lm_head.weight" and self.config.tied else own

    def _prefix(self, path: tuple[object, ...]) -> str:
        return "" if path == ("lm_head",) else "model." + super()._prefix(path)

    def _run(
        self, tokens: Array, contexts: list[LayerContext], states: Sequence[object], backend: Backend
    ) -> tuple[list[Residual], tuple]:
        embedded = self.embed_tokens.embed(tokens).astype(self.activation_dtype)
        if self.config.embedding_scale != 1:
            embedded *= self.rounded(self.config.embedding_scale)
        if self.config.embedding_norm:
            embedded = rms_norm(embedded, None, self.config.norm_eps)
        inputs = self.layer_inputs(tokens, embedded, contexts[0].live)
        contexts = [context._replace(layer_input=own) for context, own in zip(contexts, inputs, strict=True)]
        return run_layers(self.config, self.layers, Residual.start(embedded, backend), contexts, states)
