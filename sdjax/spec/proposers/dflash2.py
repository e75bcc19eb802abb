"""DFlash 2: DFlash with short convolutions along its block, and a selector that scores each token after its parent.

The selector's scores depend on the parent, so they are grown into a tree of the likeliest paths.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sdjax._utils.checks import check_int
from sdjax.models import DecoderConfig
from sdjax.models.layers.decoder_layer import DecoderLayer, LayerContext
from sdjax.models.layers.weights import Linear, Vector, WeightSource
from sdjax.models.specs import LayerSpec
from sdjax.ops.norm import Residual
from sdjax.ops.scores import top_k
from sdjax.spec.proposers import dflash
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion
from sdjax.spec.requests import Requests


class Sizes(NamedTuple):
    block: int
    taps: int
    group: int  # This many channels share the part of a tap that depends on the token.
    rank: int
    candidates: int  # The selector scores this many of each slot's best tokens.


class _Convolutions(nnx.Module):
    """Two convolutions, for a sublayer's input and its output. The input chooses a part of each tap of both."""

    def __init__(self, sizes: Sizes, hidden_size: int, source: WeightSource) -> None:
        self.sizes = sizes
        self.base_kernel = Vector(source, "base_kernel", 2, sizes.taps, hidden_size)
        outputs = 2 * sizes.taps * hidden_size // sizes.group
        self.kernel_projection = Linear(source, hidden_size, {"kernel_projection": outputs})

    def kernels(self, x: Array, live: Array | None) -> Float[Array, "2 tokens taps hidden"]:
        chosen = self.kernel_projection.matrix.apply(x, live).reshape(len(x), 2, self.sizes.taps, -1)
        return (self.base_kernel()[None] + chosen.repeat(self.sizes.group, 3)).swapaxes(0, 1)

    def filtered(self, x: Array, kernel: Float[Array, "tokens taps hidden"]) -> Array:
        block, taps = self.sizes.block, self.sizes.taps
        padded = jnp.pad(x.reshape(-1, block, x.shape[1]), ((0, 0), (taps - 1, 0), (0, 0)))
        earlier = [padded[:, taps - 1 - age :][:, :block].reshape(x.shape) for age in range(taps)]
        return (kernel * jnp.stack(earlier, 1)).sum(1).astype(x.dtype)


class _Layer(DecoderLayer):
    def __init__(self, sizes: Sizes, spec: LayerSpec, hidden_size: int, source: WeightSource) -> None:
        super().__init__(dataclasses.replace(spec, layer_class=None), hidden_size, source)
        self.attention_conv = _Convolutions(sizes, hidden_size, source / "attention_conv")
        self.mlp_conv = _Convolutions(sizes, hidden_size, source / "mlp_conv")

    @jax.jit
    def __call__(self, stream: Residual, context: LayerContext, state: Any) -> tuple[Residual, Any]:
        backend, live = stream.backend, context.live
        assert self.input_layernorm
        x, normed = self.input_layernorm.after(stream)
        before, after = self.attention_conv.kernels(normed, live)
        update, state = self.mixer(self.attention_conv.filtered(normed, before), context.view, state, live, backend)
        update = self.attention_conv.filtered(update.sum(0), after)[None]
        x, normed = self.before_mlp.after(Residual(x, update, backend))
        before, after = self.mlp_conv.kernels(normed, live)
        update = self.mlp(self.mlp_conv.filtered(normed, before), live, backend)
        return Residual(x, self.mlp_conv.filtered(update.sum(0), after)[None], backend), state


class _Selector(nnx.Module):
    def __init__(self, sizes: Sizes, config: DecoderConfig, source: WeightSource) -> None:
        self.candidates = sizes.candidates
        self.predecessors = Vector(source, "predecessor_codebook", config.vocab_size, sizes.rank)
        self.successors = Vector(source, "successor_codebook", config.vocab_size, sizes.rank)
        self.hidden_projection = Linear(source, config.hidden_size, {"hidden_projection": sizes.rank})


@dataclasses.dataclass(frozen=True)
class _LayerWith:
    sizes: Sizes

    def __call__(self, spec: LayerSpec, hidden_size: int, source: WeightSource) -> DecoderLayer:
        return _Layer(self.sizes, spec, hidden_size, source)


class DFlash2Layers(dflash.DFlashLayers):
    def __init__(self, sizes: Sizes, config: DecoderConfig, source: WeightSource, *others: Any) -> None:
        config = config.with_layers(
            dataclasses.replace(layer, layer_class=_LayerWith(sizes)) for layer in config.layers
        )
        super().__init__(config, source, *others)
        self.candidate_selector = _Selector(sizes, config, source / "candidate_selector")


@dataclasses.dataclass(frozen=True)
class DFlash2(dflash.DFlash):
    def expansion(self, own: DFlash2Layers, requests: Requests, hidden: Array, logits: Array) -> Expansion:
        """Returns how the selector scores each depth's candidates after a parent. A node's state is its token."""
        selector = own.candidate_selector
        rows, depths, vocab_size = logits.shape
        best, tokens = top_k(logits.reshape(rows * depths, -1), selector.candidates, requests.sampling.backend)
        projected = selector.hidden_projection.matrix.apply(hidden[:, self.first_slot :].reshape(rows * depths, -1))
        fits = projected[:, None] * selector.successors()[tokens]

        def after(parent: Array, depth: Any, live: Array) -> Array:
            node = jnp.arange(len(parent))
            slot = node // (len(parent) // rows) * depths + depth
            scores = best[slot] + (selector.predecessors()[parent][:, None] * fits[slot]).sum(2)
            return jnp.full((len(parent), vocab_size), -jnp.inf).at[node[:, None], tokens[slot]].set(scores)

        return Expansion(requests.last_token, after, lambda carry, parent, level: (carry, level.batch.tokens))


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    fields = checkpoint.fields
    return fields.get("speculators_model_type") == "dflash2" or "DFlash2" in str(fields.get("architectures"))


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    fields, target = checkpoint.flat_fields, checkpoint.target
    block = dflash.block_size(fields)
    sizes = Sizes(
        block=block,
        taps=check_int("conv_kernel_size", fields.get("conv_kernel_size", 2), 1, block),
        group=check_int("conv_group_size", fields.get("conv_group_size", 16), 1),
        rank=check_int("selector_rank", fields.get("selector_rank", 256), 1),
        candidates=check_int("selector_top_k", fields.get("selector_top_k", 16), 1, target.vocab_size),
    )
    if target.hidden_size % sizes.group:
        raise ValueError(f"conv_group_size={sizes.group} does not divide the hidden size of {target.hidden_size}")
    return dflash.prepare(checkpoint, DFlash2, functools.partial(DFlash2Layers, sizes))
