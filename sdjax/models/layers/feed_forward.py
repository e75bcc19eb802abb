"""The feed-forward sublayers: a gated MLP, and a mixture of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.models.interleaved import from_stored, stored_shape, to_stored
from sdjax.models.layers.weights import Linear, TensorOwner, WeightSource, as_held
from sdjax.models.specs import ExpertsSpec, MLPSpec
from sdjax.ops.backend import Backend
from sdjax.ops.experts import NO_EXPERT, Stacking, apply_experts
from sdjax.ops.linear import overwrite
from sdjax.ops.quant.block_weights import BLOCK, Blocks, repeated_row, reshaped, with_zero_inputs, with_zero_rows
from sdjax.ops.tokenwise import gated, softmax

_GATE_UP, _DOWN, _BIAS = "experts.gate_up_proj", "experts.down_proj", "_bias"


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
    """A layer's experts. They are stacked as in transformers: [experts, outputs, inputs], with gate before up.

    A source gives them in that layout. `tensors` and `assign` have the checkpoint's own, which may be `interleaved`.
    """

    def __init__(self, spec: ExpertsSpec, hidden_size: int, source: WeightSource) -> None:
        self.spec = spec
        self.stacking = Stacking(spec.count, spec.size, hidden_size, source.backend.shards)
        shapes = self._shapes()
        gate_up, down = (source.weight(name, *shapes[name]) for name in (_GATE_UP, _DOWN))
        self.is_prequantized = isinstance(gate_up, Blocks) or isinstance(down, Blocks)
        self.encoding = source.block_encoding
        if source.abstract:  # Rearranging them would fill them in.
            gate_up, down = repeated_row(gate_up, 1), repeated_row(down, 1)
        # MXFP4 experts are widened with zeros until each device has whole blocks. gpt-oss has 90 of those.
        if isinstance(down, Blocks) and down.has_exponents and not spec.size % BLOCK:
            added = -spec.size % (BLOCK * self.stacking.shards)
            self.stacking = self.stacking._replace(size=spec.size + added)
            down = with_zero_inputs(down, added)
        if source.abstract:
            gate_up = repeated_row(gate_up, self.stacking.gate_up_shape[0])
            down = repeated_row(down, self.stacking.down_shape[0])
        else:
            gate_up, down = self._rows(_GATE_UP, gate_up), self._rows(_DOWN, down)
        self.gate_up = nnx.Param(source.matrix({_GATE_UP: gate_up}, by_inputs=False))
        self.down = nnx.Param(source.matrix({_DOWN: down}, by_inputs=True))

        def bias(name: str) -> nnx.Param:
            return nnx.Param(source.vector([self._rows(name, source.tensor(name, *shapes[name]))]))

        self.gate_up_bias = bias(_GATE_UP + _BIAS) if spec.bias else None
        self.down_bias = bias(_DOWN + _BIAS) if spec.bias else None

    def __call__(self, x: Array, chosen: Array, weights: Array, backend: Backend) -> Float[Array, "tokens hidden"]:
        matrices = self.gate_up.get_value(), self.down.get_value()
        biases: Any = tuple(None if bias is None else bias[...] for bias in (self.gate_up_bias, self.down_bias))
        activation = self.spec.clamp or self.spec.activation
        return apply_experts(*matrices, x, chosen, weights, self.stacking, activation, backend, biases)

    def tensors(self) -> dict[str, Array]:
        tensors = {name: self._tensor(name) for name in self._shapes()}
        return {name: to_stored(name, one) for name, one in tensors.items()} if self.spec.interleaved else tensors

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self._shapes()
        return {name: stored_shape(shape) for name, shape in shapes.items()} if self.spec.interleaved else shapes

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        param = self._param(name)
        rows = self._rows(name, from_stored(name, value) if self.spec.interleaved else value)
        if name.endswith(_BIAS):
            param.set_value(overwrite(param.get_value(), 0, rows, dtype))
        else:
            param.set_value(param.get_value().with_rows(0, as_held(rows, self.encoding)))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each tensor's shape in the usual layout."""
        count, size, hidden_size = self.spec.count, self.spec.size, self.stacking.hidden_size
        shapes: dict[str, Any] = {_GATE_UP: (count, 2 * size, hidden_size), _DOWN: (count, hidden_size, size)}
        return shapes | {name + _BIAS: shape[:2] for name, shape in shapes.items() if self.spec.bias}

    def _param(self, name: str) -> Any:
        biases = {_GATE_UP + _BIAS: self.gate_up_bias, _DOWN + _BIAS: self.down_bias}
        return {_GATE_UP: self.gate_up, _DOWN: self.down, **biases}[name]

    def _rows(self, name: str, tensor: Any) -> Any:
        """Returns a weight as the rows of its matrix, or a bias as a value for each of those."""
        if name.endswith(_BIAS):
            return self._rows(name.removesuffix(_BIAS), tensor[..., None])[:, 0]
        if name == _DOWN:
            return self.stacking.down_rows(tensor)
        halves = reshaped(tensor, self.spec.count, 2, self.spec.size)
        return self.stacking.gate_up_rows(with_zero_rows(halves, self.stacking.size - self.spec.size))

    def _tensor(self, name: str) -> Array:
        """Returns a tensor in the usual layout."""
        held, shape = self._param(name).get_value(), self._shapes()[name]
        rows = held[:, None] if name.endswith(_BIAS) else held.dense()
        if name.startswith(_DOWN):
            return self.stacking.down_tensor(rows)[..., : self.spec.size].reshape(shape)
        halves = reshaped(self.stacking.gate_up_tensor(rows), self.spec.count, 2, -1)
        return halves[:, :, : self.spec.size].reshape(shape)


class MixtureOfExperts(nnx.Module):
    """A router and its experts. A token gets all that it chooses, so its result does not depend on the batch."""

    def __init__(self, spec: ExpertsSpec, hidden_size: int, source: WeightSource) -> None:
        self.spec = spec
        self.router = router_projection(source, spec.router, hidden_size, spec.count, spec.bias)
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


def router_projection(source: WeightSource, name: str, hidden_size: int, outputs: int, bias: bool = False) -> Linear:
    """Returns a router's product. A near-tie in it changes much, so it is neither quantised nor split."""
    whole = dataclasses.replace(source.unquantized(), backend=source.backend.unsharded)
    return Linear(whole, hidden_size, {name: outputs}, bias)


def choose_experts(
    spec: ExpertsSpec, logits: Float[Array, "tokens experts"], live: Array | None, backend: Backend
) -> tuple[Int[Array, "tokens chosen"], Float[Array, "tokens chosen"]]:
    """Returns each token's experts and their weights. Padding, from `live` on, chooses none."""
    best, chosen = jax.lax.top_k(logits, spec.chosen)
    weights = softmax(best, backend) if spec.renormalizes else jnp.take_along_axis(softmax(logits, backend), chosen, 1)
    if live is not None:
        chosen = jnp.where(jnp.arange(len(logits))[:, None] < live, chosen, NO_EXPERT)
    return chosen, weights
