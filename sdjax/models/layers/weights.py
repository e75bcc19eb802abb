"""The layers that own weights. Each reads its own from a `WeightSource`, by their Hugging Face names."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.backend import Backend
from sdjax.ops.host_table import abstract_host_table, make_host_table
from sdjax.ops.linear import Matrix, overwrite
from sdjax.ops.low_rank import LowRank
from sdjax.ops.norm import Residual, rms_norm, with_offset
from sdjax.ops.quant.block_matrix import ConcatenatedMatrix
from sdjax.ops.quant.block_weights import Blocks, GroupIsCut, Weight, decoded
from sdjax.ops.quant.rounding import abstract_rounded, round_to_blocks, rounded_noise
from sdjax.ops.sharded import abstract_matrix, make_sharded
from sdjax.platform import memory

_PIECE_BYTES = 2**28
_PIECE_ROWS = 128  # A piece has a multiple of this, so that it is whole tiles of a product.


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """Where a module's tensors come from, and how they are to be held."""

    read: Callable[[str, tuple[int, ...]], Weight]  # It takes a tensor's name and the shape that it must have.
    dtype: np.dtype
    backend: Backend
    prefix: str = ""
    rounding: str | None = None  # Matrices of floats are rounded to this: "int8", or an encoding of `Blocks`.
    load_format: str = "auto"
    # An embedding then stays in the host's memory. A head is held in pieces, since XLA needs room for a copy of the
    # largest matrix while it compiles.
    saves_memory: bool = False
    use: Literal["layer", "lookup", "logits"] = "layer"

    @property
    def abstract(self) -> bool:
        """Whether each weight is only a shape and a type."""
        return self.load_format == SHAPES_ONLY

    def __truediv__(self, name: str) -> "WeightSource":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def unquantized(self) -> "WeightSource":
        """Returns a source whose matrices are held as floats, however they are stored."""
        return dataclasses.replace(self, read=lambda name, shape: decoded(self.read(name, shape)), rounding=None)

    def for_logits(self) -> "WeightSource":
        """Returns the source for a head, in which four bits cost far more accuracy than they save memory."""
        return dataclasses.replace(self, use="logits", rounding="int6" if self.rounding == "int4" else self.rounding)

    def for_lookup(self) -> "WeightSource":
        """Returns the source for an embedding that nothing is multiplied by."""
        return dataclasses.replace(self, use="lookup")

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        """Reads a tensor as floats."""
        return decoded(self.weight(name, *shape))

    def weight(self, name: str, *shape: int) -> Weight:
        """Reads a tensor, which is quantised if the checkpoint has it so."""
        return self.read(self.prefix + name, shape)

    @property
    def block_encoding(self) -> str | None:
        return None if self.rounding == "int8" else self.rounding

    def matrix(self, parts: Mapping[str, Weight], by_inputs: bool) -> Matrix:
        """Stacks the rows of the named parts."""
        weights = [self._rounded(part) for part in parts.values()]
        to_int8 = self.rounding == "int8" and not any(isinstance(weight, Blocks) for weight in weights)
        if self.saves_memory and self.use == "lookup":
            return self._host_table(weights[0], to_int8)
        make = abstract_matrix if self.abstract else make_sharded
        if self.saves_memory and self.use == "logits" and len(starts := self._piece_starts(weights[0])) > 1:
            pieces = [weights[0][start : start + starts.step] for start in starts]
            matrices = tuple(make([piece], self.dtype, self.backend, to_int8, by_inputs) for piece in pieces)
            return ConcatenatedMatrix(matrices, tuple(starts))
        try:
            return make(weights, self.dtype, self.backend, to_int8, by_inputs)
        except GroupIsCut as error:
            name = self.prefix + next(iter(parts))
            raise ValueError(f"{name} cannot be split over {self.backend.shards} devices: {error}") from error

    def _host_table(self, weight: Weight, to_int8: bool) -> Matrix:
        if self.abstract:
            return abstract_host_table(weight, self.dtype, to_int8)
        return make_host_table(weight, self.dtype, self.backend.placement(), to_int8)

    def _piece_starts(self, head: Weight) -> range:
        """Returns the first row of each of a head's pieces. One that XLA does not multiply itself stays whole."""
        rows, inputs = head.shape
        if isinstance(head, Blocks) and self.backend.has_kernel("block_product"):
            return range(1)
        fitting = _PIECE_BYTES * self.backend.shards // (inputs * self.dtype.itemsize)
        return range(0, rows, max(_PIECE_ROWS, fitting - fitting % _PIECE_ROWS))

    def _rounded(self, weight: Weight) -> Weight:
        if isinstance(weight, Blocks) or not (encoding := self.block_encoding):
            return weight
        if self.abstract:
            return abstract_rounded(weight.shape, encoding)
        return (rounded_noise if self.load_format == "dummy" else round_to_blocks)(weight, encoding)

    def vector(self, parts: Sequence[np.ndarray]) -> Any:
        """Joins small tensors into one array on the device, in the activations' type."""
        values = np.concatenate(parts).astype(self.dtype).astype(self.backend.activation_dtype(self.dtype))
        return jax.ShapeDtypeStruct(values.shape, values.dtype) if self.abstract else memory.to_device(values)


class TensorOwner(nnx.Module):
    """A module that holds weights itself. Their names are relative to the module that it is part of."""

    is_prequantized = False  # The checkpoint had it quantised, so it takes no new values.

    @abc.abstractmethod
    def tensors(self) -> dict[str, Array]:
        """Returns the weights in the checkpoint's layout."""

    @abc.abstractmethod
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        """Overwrites one tensor with values that are rounded to `dtype`."""


def as_held(rows: np.ndarray | Array, encoding: str | None) -> Any:
    """Returns new rows for a matrix that was made under this `WeightSource.block_encoding`."""
    return round_to_blocks(rows, encoding) if encoding else rows


class Linear(TensorOwner):
    """One or more projections of the same input, fused into one product. `parts` maps their names to output sizes.

    Over a mesh it is split by outputs, or `by_inputs`. `heads` says how many heads a part has, where a device needs
    whole ones: if there are fewer than devices, it holds copies.
    """

    adapters: LowRank | None = None  # An engine attaches these for the length of a step.

    def __init__(
        self,
        source: WeightSource,
        inputs: int,
        parts: Mapping[str, int],
        bias: bool = False,
        by_inputs: bool = False,
        heads: Mapping[str, int] | None = None,
    ) -> None:
        backend = source.backend
        self.inputs, self.parts = inputs, tuple(parts.items())
        self.heads = tuple((heads or {}).get(name, backend.shards) for name in parts)
        self.copies = tuple(backend.held_heads(count) // count for count in self.heads)

        def read(kind: str, *shape: int) -> dict[str, Any]:
            stored = {f"{name}.{kind}": source.weight(f"{name}.{kind}", size, *shape) for name, size in self.parts}
            return {name: self.with_head_copies(part, rows) for part, (name, rows) in enumerate(stored.items())}

        weights = read("weight", inputs)
        self.is_prequantized = any(isinstance(weight, Blocks) for weight in weights.values())
        self.encoding = source.block_encoding
        self.weight = nnx.Param(source.matrix(weights, by_inputs))
        self.bias = nnx.Param(source.vector(list(read("bias").values()))) if bias else None

    def __call__(self, x: Float[Array, "rows inputs"], live: Array | None = None) -> Float[Array, "rows outputs"]:
        return self.in_float32(x, live).astype(x.dtype)

    def in_float32(self, x: Float[Array, "rows inputs"], live: Array | None) -> Float[Array, "rows outputs"]:
        y = self.matrix.apply(x, live)
        if self.adapters:
            y += jnp.concatenate(self.adapters.terms(x, self.widths), axis=1)
        return y if self.bias is None else y + self.bias[...][None, :]

    def update(self, x: Float[Array, "rows inputs"], live: Array | None, backend: Backend) -> Array:
        """Returns the result as terms in float32 that are still to be summed, as the residual stream takes it."""
        if self.bias is None and not self.adapters:
            return self.matrix.apply_unsummed(x, live, backend)
        return self.in_float32(x, live)[None]

    def each(self, x: Float[Array, "rows inputs"], live: Array | None = None) -> list[Array]:
        """Returns the parts' results apart. Over a mesh, they stay split."""
        parts = self._unbiased_parts(x, live)
        if self.bias is not None:
            parts = [y + bias[None, :] for y, bias in zip(parts, self.biases(), strict=True)]
        return [y.astype(x.dtype) for y in parts]

    def products(self, x: Float[Array, "rows inputs"], live: Array | None, backend: Backend) -> tuple[Array, ...]:
        """Returns `each` without the `biases`, as terms in float32 that are still to be summed."""
        if backend.mesh or self.adapters:
            return tuple(part[None] for part in self._unbiased_parts(x, live))
        return tuple(self.matrix.cut(self.matrix.apply_unsummed(x, live, backend), self.widths))

    def biases(self) -> tuple[Array, ...]:
        return () if self.bias is None else tuple(self.matrix.cut(self.bias[...], self.widths))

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
            for index, part in enumerate(jnp.split(whole, np.cumsum(self.widths)[:-1]))
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        rows = {"weight": (self.inputs,)} | ({} if self.bias is None else {"bias": ()})
        return {f"{name}.{kind}": (size, *row) for kind, row in rows.items() for name, size in self.parts}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        part, kind = name.rsplit(".", 1)
        index = [own for own, _ in self.parts].index(part)
        start = sum(self.widths[:index])
        value = self.with_head_copies(index, value)
        if kind == "weight":
            self.weight.set_value(self.matrix.with_rows(start, as_held(value, self.encoding)))
        elif self.bias is not None:
            self.bias.set_value(overwrite(self.bias.get_value(), start, value, dtype))

    @property
    def widths(self) -> list[int]:
        """Each part's number of outputs, its copies included."""
        return [size * copies for (_, size), copies in zip(self.parts, self.copies, strict=True)]

    def with_head_copies(self, part: int, rows: Any) -> Any:
        """Returns a part's rows with each head repeated, if there are fewer heads than devices."""
        if self.copies[part] == 1:
            return rows
        by_head = np.arange(len(rows)).reshape(self.heads[part], -1)
        return rows[by_head.repeat(self.copies[part], 0).ravel()]

    def _unbiased_parts(self, x: Array, live: Array | None) -> list[Array]:
        parts = self.matrix.apply_parts(x, self.widths, live)
        if not self.adapters:
            return parts
        return [y + term for y, term in zip(parts, self.adapters.terms(x, self.widths), strict=True)]

    def _single(self, part: int, rows: Array) -> Array:
        if self.copies[part] == 1:
            return rows
        return rows.reshape(self.heads[part], self.copies[part], -1)[:, 0].reshape(-1, *rows.shape[1:])


class Vector(TensorOwner):
    """A small tensor of a family's own, such as a scale. A `wide` one stays in float32, whatever the model's type."""

    def __init__(self, source: WeightSource, name: str, *shape: int, wide: bool = False) -> None:
        self.name = name
        self.shape = shape
        self.wide = wide
        if wide:
            source = dataclasses.replace(source, dtype=np.dtype(np.float32))
        self.values = nnx.Param(source.vector([np.atleast_1d(source.tensor(name, *shape))]))

    def __call__(self) -> Array:
        return self.values[...]

    def tensors(self) -> dict[str, Array]:
        return {self.name: self.values[...]}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.name: self.shape}

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        old = self.values.get_value()
        value = value.reshape(old.shape)  # A scalar is held with one axis.
        self.values.set_value(overwrite(old, 0, value, old.dtype if self.wide else dtype))


class RMSNorm(TensorOwner):
    def __init__(
        self, source: WeightSource, name: str, size: int, eps: float, bias: bool = False, offset: float = 0.0
    ) -> None:
        self.name, self.size, self.eps = name, size, eps
        self.offset = offset
        self.weight = nnx.Param(source.vector([source.tensor(f"{name}.weight", size)]))
        self.bias = nnx.Param(source.vector([source.tensor(f"{name}.bias", size)])) if bias else None

    def __call__(self, x: Float[Array, "... size"], backend: Backend | None = None) -> Float[Array, "... size"]:
        return rms_norm(x, self.scales(), self.eps, backend, None if self.bias is None else self.bias[...])

    def after(self, stream: Residual) -> tuple[Array, Array]:
        """Returns the stream's total, and the norm of that."""
        assert self.bias is None
        return stream.total_and_norm(self.weight[...], self.eps, self.offset)

    def scales(self) -> Float[Array, " size"]:
        """Returns the weight plus the offset. That is not added at loading, so the weight stays the checkpoint's."""
        return with_offset(self.weight[...], self.offset)

    def tensors(self) -> dict[str, Array]:
        return {name: param[...] for name, param in self._params().items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self._params(), (self.size,))

    def assign(self, name: str, value: np.ndarray | Array, dtype: np.dtype) -> None:
        param = self._params()[name]
        param.set_value(overwrite(param.get_value(), 0, value, dtype))

    def _params(self) -> dict[str, nnx.Param]:
        return {f"{self.name}.weight": self.weight} | ({} if self.bias is None else {f"{self.name}.bias": self.bias})
