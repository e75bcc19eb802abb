"""The layers that own weights. Each reads its own from a Source, by their Hugging Face names."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.ops import memory
from sdjax.ops.backend import Backend
from sdjax.ops.linear import Matrix, overwrite
from sdjax.ops.norm import Residual, rms_norm
from sdjax.ops.sharded import make_sharded, outline_matrix


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a module's tensors come from, and how they are to be held."""

    read: Callable[[str, tuple[int, ...]], np.ndarray]  # by name and expected shape
    dtype: np.dtype
    backend: Backend
    prefix: str = ""
    quantized: bool = False
    outline: bool = False  # each weight is only a shape and a type

    def __truediv__(self, name: str) -> "Source":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        return self.read(self.prefix + name, shape)

    def matrix(self, parts: Sequence[np.ndarray], by_inputs: bool) -> Matrix:
        if self.outline:
            sizes, inputs = [len(part) for part in parts], parts[0].shape[1]
            return outline_matrix(sizes, inputs, self.dtype, self.backend, self.quantized, by_inputs)
        return make_sharded(parts, self.dtype, self.backend, self.quantized, by_inputs)

    def matrix_outline(self, shape: tuple[int, int], by_inputs: bool) -> Matrix:
        return outline_matrix(shape[:1], shape[1], self.dtype, self.backend, self.quantized, by_inputs)

    def vector(self, parts: Sequence[np.ndarray]) -> Any:
        values = np.concatenate(parts).astype(self.dtype).astype(self.backend.activation_dtype(self.dtype))
        return jax.ShapeDtypeStruct(values.shape, values.dtype) if self.outline else memory.to_device(values)


class TensorOwner(nnx.Module):
    """Every weight of a model belongs to one of these. Names are relative to the module that holds it."""

    @abc.abstractmethod
    def tensors(self) -> dict[str, Array]:
        """The weights in the checkpoint's layout."""

    @abc.abstractmethod
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        """Overwrites one tensor with values that are rounded to `dtype`."""


class Linear(TensorOwner):
    """One or more projections of the same input, fused into one product. `parts` maps their names to output sizes.

    Over a mesh it is split by outputs, or `by_inputs`. `heads` says how many heads a part has, where a device needs
    whole ones: if there are fewer than devices, it holds copies.
    """

    def __init__(
        self,
        source: Source,
        inputs: int,
        parts: Mapping[str, int],
        bias: bool = False,
        by_inputs: bool = False,
        heads: Mapping[str, int] | None = None,
    ) -> None:
        self.inputs, self.parts, backend = inputs, tuple(parts.items()), source.backend
        self.heads = tuple((heads or {}).get(name, backend.shards) for name in parts)
        self.copies = tuple(backend.held_heads(count) // count for count in self.heads)

        def read(kind: str, *shape: int) -> list[np.ndarray]:
            tensors = (source.tensor(f"{name}.{kind}", size, *shape) for name, size in self.parts)
            return [self._copied(index, tensor) for index, tensor in enumerate(tensors)]

        self.weight = nnx.Param(source.matrix(read("weight", inputs), by_inputs))
        self.bias = nnx.Param(source.vector(read("bias"))) if bias else None

    def __call__(self, x: Float[Array, "rows inputs"], live: Array | None = None) -> Float[Array, "rows outputs"]:
        y = self.matrix.apply(x, live)
        return (y if self.bias is None else y + self.bias[...][None, :]).astype(x.dtype)

    def update(self, x: Float[Array, "rows inputs"], live: Array | None, backend: Backend) -> Array:
        """The result as an update of the residual stream."""
        if self.bias is None:
            return self.matrix.apply_unsummed(x, live, backend)
        return (self.matrix.apply(x, live) + self.bias[...][None, :])[None]

    def each(self, x: Float[Array, "rows inputs"], live: Array | None = None) -> list[Array]:
        """The parts' results apart. Over a mesh, they stay split."""
        parts = self.matrix.apply_parts(x, self._widths, live)
        if self.bias is not None:
            parts = [y + bias[None, :] for y, bias in zip(parts, self.biases(), strict=True)]
        return [y.astype(x.dtype) for y in parts]

    def products(self, x: Float[Array, "rows inputs"], live: Array | None, backend: Backend) -> tuple[Array, ...]:
        """As `each`, but without the `biases`, and as terms in float32 that are still to be summed."""
        if backend.mesh:
            return tuple(part[None] for part in self.matrix.apply_parts(x, self._widths, live))
        return tuple(self.matrix.cut(self.matrix.apply_unsummed(x, live, backend), self._widths))

    def biases(self) -> tuple[Array, ...]:
        return () if self.bias is None else tuple(self.matrix.cut(self.bias[...], self._widths))

    @property
    def matrix(self) -> Matrix:
        return self.weight.get_value()

    def embed(self, tokens: Int[Array, " n"]) -> Float[Array, "n inputs"]:
        return self.matrix.take(tokens)

    def tensors(self) -> dict[str, Array]:
        fused = {"weight": self.matrix.dense()} | ({} if self.bias is None else {"bias": self.bias[...]})
        return {
            f"{self.parts[index][0]}.{kind}": self._single(index, part)
            for kind, whole in fused.items()
            for index, part in enumerate(jnp.split(whole, np.cumsum(self._widths)[:-1]))
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        biases: dict[str, tuple[int, ...]] = {
            f"{name}.bias": (size,) for name, size in self.parts if self.bias is not None
        }
        return {**{f"{name}.weight": (size, self.inputs) for name, size in self.parts}, **biases}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        part, kind = name.rsplit(".", 1)
        index = [own for own, _ in self.parts].index(part)
        start, value = sum(self._widths[:index]), self._copied(index, value)
        if kind == "weight":
            self.weight.set_value(self.matrix.with_rows(start, value))
        elif self.bias is not None:
            self.bias.set_value(overwrite(self.bias.get_value(), start, value, dtype))

    @property
    def _widths(self) -> list[int]:
        return [size * copies for (_, size), copies in zip(self.parts, self.copies, strict=True)]

    def _copied(self, part: int, rows: Any) -> Any:
        if self.copies[part] == 1:
            return rows
        return rows.reshape(self.heads[part], -1).repeat(self.copies[part], 0).reshape(-1, *rows.shape[1:])

    def _single(self, part: int, rows: Array) -> Array:
        if self.copies[part] == 1:
            return rows
        return rows.reshape(self.heads[part], self.copies[part], -1)[:, 0].reshape(-1, *rows.shape[1:])


class Vector(TensorOwner):
    """A small tensor of a family's own, such as a scale. A `wide` one stays in float32, whatever the model's type."""

    def __init__(self, source: Source, name: str, *shape: int, wide: bool = False) -> None:
        self.name = name
        self.shape = shape
        self.wide = wide
        if wide:
            source = dataclasses.replace(source, dtype=np.dtype(np.float32))
        self.values = nnx.Param(source.vector([source.tensor(name, *shape)]))

    def __call__(self) -> Array:
        return self.values[...]

    def tensors(self) -> dict[str, Array]:
        return {self.name: self.values[...]}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.name: self.shape}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        old = self.values.get_value()
        self.values.set_value(overwrite(old, 0, value, old.dtype if self.wide else dtype))


class RMSNorm(TensorOwner):
    def __init__(
        self, source: Source, name: str, size: int, eps: float, bias: bool = False, offset: float = 0.0
    ) -> None:
        self.name, self.size, self.eps = name, size, eps
        self.offset = offset
        self.weight = nnx.Param(source.vector([source.tensor(f"{name}.weight", size)]))
        self.bias = nnx.Param(source.vector([source.tensor(f"{name}.bias", size)])) if bias else None

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return rms_norm(x, self.scales(), self.eps, None if self.bias is None else self.bias[...])

    def after(self, stream: Residual) -> tuple[Array, Array]:
        """The stream's total, and the norm of that."""
        assert self.bias is None
        return stream.total_and_norm(self.scales(), self.eps)

    def scales(self) -> Float[Array, " size"]:
        """The offset is added here and not at loading, so that the weight stays the checkpoint's."""
        return self.weight[...].astype(jnp.float32) + self.offset if self.offset else self.weight[...]

    def tensors(self) -> dict[str, Array]:
        return {name: param[...] for name, param in self._params().items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self._params(), (self.size,))

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        param = self._params()[name]
        param.set_value(overwrite(param.get_value(), 0, value, dtype))

    def _params(self) -> dict[str, nnx.Param]:
        return {f"{self.name}.weight": self.weight} | ({} if self.bias is None else {f"{self.name}.bias": self.bias})
