"""The feed-forward sublayers: a gated MLP, and a mixture of them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.models.layers.weights import Linear, TensorOwner, WeightSource, as_held
from sdjax.models.specs import ExpertsSpec, MLPSpec
from sdjax.ops.backend import Backend
from sdjax.ops.experts import NO_EXPERT, Stacking, apply_experts
from sdjax.ops.quant.block_weights import Blocks, repeated_row
from sdjax.ops.tokenwise import gated, softmax


class MLP(nnx.Module):
    def __init__(self, spec: MLPSpec, hidden_size: int, source: WeightSource) -> None:
        self.activation = spec.activation
        self.gate_up_proj = Linear(source, hidden_size, {"gate_proj": spec.size, "up_proj": spec.size}, spec.bias)
        self.down_proj = Linear(source, spec.size, {"down_proj": hidden_size}, spec.bias, by_inputs=True)

    def __call__(self, x: Array, live: Array | None, backend: Backend) -> Array:
        """Returns an update of the residual stream."""
        gate, up = self.gate_up_proj.each(x, live)
        return self.down_proj.update(gated(self.activation, gate, up, backend).astype(x.dtype), live, backend)


class ExpertMLPs(TensorOwner):
    """A layer's experts. They are stacked as in transformers: [experts, outputs, inputs], with gate before up."""

    def __init__(self, spec: ExpertsSpec, hidden_size: int, source: WeightSource) -> None:
        self.spec = spec
        self.stacking = Stacking(spec.count, spec.size, hidden_size, source.backend.shards)
        gate_up, down = (source.weight(name, *shape) for name, shape in self.tensor_shapes().items())
        self.is_prequantized = isinstance(gate_up, Blocks) or isinstance(down, Blocks)
        self.encoding = source.block_encoding
        if source.abstract:  # Rearranging them would fill them in.
            gate_up = repeated_row(gate_up, self.stacking.gate_up_shape[0])
            down = repeated_row(down, self.stacking.down_shape[0])
        else:
            gate_up, down = self.stacking.gate_up_rows(gate_up), self.stacking.down_rows(down)
        self.gate_up = nnx.Param(source.matrix({"experts.gate_up_proj": gate_up}, by_inputs=False))
        self.down = nnx.Param(source.matrix({"experts.down_proj": down}, by_inputs=True))

    def __call__(self, x: Array, chosen: Array, weights: Array, backend: Backend) -> Float[Array, "tokens hidden"]:
        matrices = self.gate_up.get_value(), self.down.get_value()
        return apply_experts(*matrices, x, chosen, weights, self.stacking, self.spec.activation, backend)

    def tensors(self) -> dict[str, Array]:
        return {
            "experts.gate_up_proj": self.stacking.gate_up_tensor(self.gate_up.get_value().dense()),
            "experts.down_proj": self.stacking.down_tensor(self.down.get_value().dense()),
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        count, size, hidden_size, _ = self.stacking
        return {"experts.gate_up_proj": (count, 2 * size, hidden_size), "experts.down_proj": (count, hidden_size, size)}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        if name == "experts.gate_up_proj":
            param, rows = self.gate_up, self.stacking.gate_up_rows(value)
        else:
            param, rows = self.down, self.stacking.down_rows(value)
        param.set_value(param.get_value().with_rows(0, as_held(rows, self.encoding)))


class MixtureOfExperts(nnx.Module):
    """A router and its experts. A token gets all that it chooses, so its result does not depend on the batch."""

    def __init__(self, spec: ExpertsSpec, hidden_size: int, source: WeightSource) -> None:
        self.spec = spec
        self.router = router_projection(source, spec.router, hidden_size, spec.count)
        self.experts = ExpertMLPs(spec, hidden_size, source)
        if spec.shared_size:
            self.shared_expert = MLP(MLPSpec(spec.shared_size, spec.activation), hidden_size, source / "shared_expert")
            self.shared_expert_gate = router_projection(source, "shared_expert_gate", hidden_size, 1)

    def __call__(self, x: Array, live: Array | None, backend: Backend) -> Array:
        """Returns an update of the residual stream."""
        chosen, weights = choose_experts(self.spec, self.router.in_float32(x, live), live, backend)
        total = self.experts(x, chosen, weights, backend)
        if self.spec.shared_size:
            gate = jax.nn.sigmoid(self.shared_expert_gate.in_float32(x, live))
            total += gate * self.shared_expert(x, live, backend).sum(0)
        return total[None]


def router_projection(source: WeightSource, name: str, hidden_size: int, outputs: int) -> Linear:
    """Returns a router's product. A near-tie in it changes much, so it is neither quantised nor split."""
    whole = dataclasses.replace(source.unquantized(), backend=source.backend.unsharded)
    return Linear(whole, hidden_size, {name: outputs})


def choose_experts(
    spec: ExpertsSpec, logits: Float[Array, "tokens experts"], live: Array | None, backend: Backend
) -> tuple[Int[Array, "tokens chosen"], Float[Array, "tokens chosen"]]:
    """Returns each token's experts and their weights. Padding, from `live` on, chooses none."""
    best, chosen = jax.lax.top_k(logits, spec.chosen)
    weights = softmax(best, backend) if spec.renormalizes else jnp.take_along_axis(softmax(logits, backend), chosen, 1)
    if live is not None:
        chosen = jnp.where(jnp.arange(len(logits))[:, None] < live, chosen, NO_EXPERT)
    return chosen, weights
