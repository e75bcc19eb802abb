"""The layers that own weights. Each reads its own from a Source, by their Hugging Face names."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.ops import memory
from sdjax.ops.backend import Backend
from sdjax.ops.linear import Matrix, make_matrix, overwrite


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a module's tensors come from, and how they are to be held."""

    read: Callable[[str, tuple[int, ...]], np.ndarray]  # by name and expected shape
    dtype: np.dtype
    backend: Backend
    prefix: str = ""
    quantized: bool = False

    def __truediv__(self, name: str) -> "Source":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, shapes: Mapping[str, tuple[int, int]]) -> Matrix:
        parts = [self.read(self.prefix + name, shape) for name, shape in shapes.items()]
        return make_matrix(parts, self.dtype, self.backend, self.quantized)

    def vector(self, sizes: Mapping[str, int]) -> Array:
        values = np.concatenate([self.read(self.prefix + name, (size,)) for name, size in sizes.items()])
        return memory.to_device(values.astype(self.dtype).astype(self.backend.activation_dtype(self.dtype)))


class Linear(nnx.Module):
    """One or more projections of the same input, fused into one product. `parts` maps their names to output sizes."""

    def __init__(self, source: Source, inputs: int, parts: Mapping[str, int], bias: bool = False) -> None:
        self.inputs, self.parts = inputs, tuple(parts.items())
        self.weight = nnx.Param(source.matrix({f"{name}.weight": (size, inputs) for name, size in self.parts}))
        self.bias = nnx.Param(source.vector({f"{name}.bias": size for name, size in self.parts})) if bias else None

    def __call__(self, x: Float[Array, "rows inputs"], live: Array | None = None) -> Float[Array, "rows outputs"]:
        y = self.matrix.apply(x, live)
        return (y if self.bias is None else y + self.bias[...][None, :]).astype(x.dtype)

    @property
    def matrix(self) -> Matrix:
        return self.weight.get_value()

    def embed(self, tokens: Int[Array, " n"]) -> Float[Array, "n inputs"]:
        return self.matrix.take(tokens)

    def tensors(self) -> dict[str, Array]:
        """The weights by name, relative to the module that holds this one."""
        ends = np.cumsum([size for _, size in self.parts])[:-1]
        fused = {"weight": self.matrix.dense()} | ({} if self.bias is None else {"bias": self.bias[...]})
        return {
            f"{name}.{kind}": part
            for kind, whole in fused.items()
            for (name, _), part in zip(self.parts, jnp.split(whole, ends), strict=True)
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        biases: dict[str, tuple[int, ...]] = {
            f"{name}.bias": (size,) for name, size in self.parts if self.bias is not None
        }
        return {**{f"{name}.weight": (size, self.inputs) for name, size in self.parts}, **biases}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        part, kind = name.rsplit(".", 1)
        start = sum(size for _, size in self.parts[: [own for own, _ in self.parts].index(part)])
        if kind == "weight":
            self.weight.set_value(self.matrix.with_rows(start, value))
        elif self.bias is not None:
            self.bias.set_value(overwrite(self.bias.get_value(), start, value, dtype))


class RMSNorm(nnx.Module):
    def __init__(self, source: Source, name: str, size: int, eps: float, bias: bool = False) -> None:
        self.name, self.size, self.eps = name, size, eps
        self.weight = nnx.Param(source.vector({f"{name}.weight": size}))
        self.bias = nnx.Param(source.vector({f"{name}.bias": size})) if bias else None

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        y = wide * scale * jnp.broadcast_to(self.weight[...], x.shape)
        return (y if self.bias is None else y + jnp.broadcast_to(self.bias[...], x.shape)).astype(x.dtype)

    def tensors(self) -> dict[str, Array]:
        return {name: param[...] for name, param in self._params().items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self._params(), (self.size,))

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        param = self._params()[name]
        param.set_value(overwrite(param.get_value(), 0, value, dtype))

    def _params(self) -> dict[str, nnx.Param]:
        return {f"{self.name}.weight": self.weight} | ({} if self.bias is None else {f"{self.name}.bias": self.bias})
