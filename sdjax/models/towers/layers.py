"""The layers that towers share. The residual stream is in float32, since a tower's grows too large for float16."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.models.towers.attention import attend
from sdjax.models.towers.tower import Patches
from sdjax.models.vision_spec import VisionSpec
from sdjax.ops.backend import Backend
from sdjax.ops.heads import rotate
from sdjax.ops.quant.block_weights import Weight, decoded


class LayerNorm(RMSNorm):
    """The RMS norm of a row less its mean, with a bias. It returns the activations' type."""

    def __init__(self, source: WeightSource, name: str, size: int, eps: float) -> None:
        super().__init__(source, name, size, eps, bias=True)

    def __call__(self, x: Float[Array, "... size"], backend: Backend | None = None) -> Float[Array, "... size"]:
        x = x.astype(jnp.float32)
        return super().__call__(x - x.mean(-1, keepdims=True), backend).astype(self.weight[...].dtype)


class ReshapedLinear(Linear):
    """A `Linear` whose weight a checkpoint has in another shape, and perhaps under a name with another `ending`.

    So are held a convolution whose stride is its kernel, and a table with three axes. The first `output_axes` of the
    stored shape make up the outputs.
    """

    def __init__(
        self,
        source: WeightSource,
        name: str,
        stored_shape: tuple[int, ...],
        output_axes: int = 1,
        bias: bool = False,
        ending: str = ".weight",
    ) -> None:
        def read(full_name: str, shape: tuple[int, ...]) -> Weight:
            if not full_name.endswith(".weight"):
                return source.read(full_name, shape)
            return decoded(source.read(full_name.removesuffix(".weight") + ending, stored_shape)).reshape(shape)

        outputs, inputs = math.prod(stored_shape[:output_axes]), math.prod(stored_shape[output_axes:])
        super().__init__(dataclasses.replace(source, read=read), inputs, {name: outputs}, bias)
        self.held_name = f"{name}.weight"
        self.stored_name = name + ending
        self.stored_shape = stored_shape

    def tensors(self) -> dict[str, Array]:
        tensors = super().tensors()
        tensors[self.stored_name] = tensors.pop(self.held_name).reshape(self.stored_shape)
        return tensors

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().tensor_shapes()
        del shapes[self.held_name]
        return shapes | {self.stored_name: self.stored_shape}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        if name == self.stored_name:
            name, value = self.held_name, value.reshape(-1, self.inputs)
        super().assign(name, value, dtype)


def axial_angles(
    positions: Int[Array, "patches 2"], head_size: int, theta: float
) -> Float[Array, "2 patches 2 quarter"]:
    """Returns the cosines and sines of a rope in which each of a patch's two coordinates turns half of a head."""
    half = head_size // 2
    frequencies = 1 / theta ** (np.arange(0, half, 2, dtype=np.float32) / half)
    angles = positions[:, :, None] * frequencies[None, None, :]
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


class LayerNames(NamedTuple):
    """What a checkpoint calls the parts of an `EncoderLayer`."""

    attention_norm: str
    qkv: tuple[str, ...]  # There are three, or one that holds all.
    output: str
    mlp_norm: str
    up: str
    down: str


class EncoderLayer(nnx.Module):
    """A vision transformer's layer: a layer norm before attention and before a plain MLP, and biases throughout."""

    def __init__(self, spec: VisionSpec, names: LayerNames, source: WeightSource) -> None:
        size = spec.hidden_size
        self.spec = spec
        self.attention_norm = LayerNorm(source, names.attention_norm, size, spec.norm_eps)
        self.qkv = Linear(source, size, dict.fromkeys(names.qkv, 3 * size // len(names.qkv)), bias=True)
        self.output = Linear(source, size, {names.output: size}, bias=True)
        self.mlp_norm = LayerNorm(source, names.mlp_norm, size, spec.norm_eps)
        self.up = Linear(source, size, {names.up: spec.intermediate_size}, bias=True)
        self.down = Linear(source, spec.intermediate_size, {names.down: size}, bias=True)

    def __call__(
        self, x: Float[Array, "patches size"], patches: Patches, angles: Array | None = None
    ) -> Float[Array, "patches size"]:
        live, backend = patches.live, patches.backend
        qkv = self.qkv(self.attention_norm(x, backend), live).reshape(len(x), 3, self.spec.heads, -1)
        q, k, v = qkv[:, 0], qkv[:, 1], qkv[:, 2]
        if angles is not None:
            q, k = rotate(q, angles), rotate(k, angles)
        x += self.output.in_float32(attend(q, k, v, live, backend), live)
        activation = jax.nn.silu if self.spec.activation == "silu" else jax.nn.gelu
        inner = activation(self.up.in_float32(self.mlp_norm(x, backend), live))
        return x + self.down.in_float32(inner.astype(q.dtype), live)
