"""How a call of an operation reaches a kernel: through the table of its `Backend`, or else it runs the reference."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from sdjax.platform.devices import default_device
from sdjax.platform.gpu_specs import GpuArch

AXIS = "model"  # This is the one axis of a mesh.
WHOLE, COLUMNS = PartitionSpec(), PartitionSpec(None, AXIS)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class KernelTable:
    """A back end: the operations for which it has kernels of its own. All others run their reference.

        register_kernels(KernelTable("mine", {"gated": my_gated}))
        llm = LLM(model, kernels="mine")

    Attributes:
        name: The value of the `kernels` option that chooses it.
        operations: A function for each operation's name. It takes the arguments of the reference.
        supports: Says whether the function for this operation serves this backend, which may have a mesh, for one.
        is_checked: Whether a model that loads compares each kernel with the reference, and drops one that differs.
        has_fast_int8: Whether int8 weights decode far faster than 16-bit ones.
    """

    name: str
    operations: Mapping[str, Callable[..., Any]]
    supports: Callable[[str, "Backend"], bool] = lambda operation, backend: True
    is_checked: bool = True
    has_fast_int8: bool = False


OPERATIONS: set[str] = set()  # `operation` adds each name.
TABLES = {"reference": KernelTable("reference", {}, is_checked=False)}  # `register_kernels` adds the others.


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where a model runs, and on which table of kernels. It is a static value of the programs that use it."""

    platform: str  # This is JAX's name for it, such as "cpu" or "gpu".
    kernels: str  # This is the name of the table.
    mesh: Mesh | None = None  # A model's weights and cache are split over it.
    arch: GpuArch | None = None  # A GPU's kernels are sized for it.
    mimics_gpu: bool = False  # A CPU takes a GPU's branches and types, so that tests can run them.
    disabled: frozenset[str] = frozenset()  # These operations run their reference, though the table has them.
    before_ampere: bool = False  # The GPU has no bfloat16 arithmetic, and runs no Triton kernel.
    tilings: tuple[tuple[str, tuple[int, ...]], ...] = ()  # The card has timed these kernels, and chosen these tiles.
    # Within a process the name tells tables apart. Between processes it does not, so a program's key reads this too.
    table: KernelTable = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", TABLES[self.kernels])

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the table's functions out of a pickle."""
        return Backend, tuple(getattr(self, field.name) for field in dataclasses.fields(self) if field.init)

    def has_kernel(self, operation: str) -> bool:
        """Returns whether this operation runs a kernel of the table, and not its reference."""
        if operation in self.disabled:
            return False
        return operation in self.table.operations and self.table.supports(operation, self)

    def without(self, operations: Iterable[str]) -> "Backend":
        """Returns the same backend with the reference in place of these operations' kernels."""
        in_table = self.table.operations.keys() & operations
        return dataclasses.replace(self, disabled=self.disabled | in_table)

    @property
    def shards(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def unsharded(self) -> "Backend":
        return dataclasses.replace(self, mesh=None)

    @property
    def reference(self) -> "Backend":
        """The same backend with XLA's own operations in place of the kernels."""
        return dataclasses.replace(self, kernels="reference", arch=None, disabled=frozenset(), tilings=())

    def on_each_device(self, function: Callable[..., Any], given: Any, returned: Any) -> Callable[..., Any]:
        """Returns a function that each device calls on its own part of the arguments, since XLA cannot split a kernel.

        `given` and `returned` say how the arguments and the results lie on the mesh.
        """
        if self.mesh is None:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=given, out_specs=returned, check_vma=False)

    def held_heads(self, kv_heads: int) -> int:
        """Returns how many KV heads the devices hold together. They are repeated until each device has one."""
        return max(kv_heads, self.shards)

    def placement(self) -> Sharding:
        """Returns the sharding of an array that is not split, which lies whole on each device."""
        if self.mesh:
            return NamedSharding(self.mesh, WHOLE)
        return SingleDeviceSharding(default_device(), memory_kind="device")

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def like_gpu(self) -> bool:
        """Whether programs take an accelerator's branches and types."""
        return not self.on_cpu or self.mimics_gpu

    def activation_dtype(self, dtype: np.dtype) -> np.dtype:
        """Returns the type of the activations for weights of this type.

        A CPU computes in float32 whatever it stores, so narrower activations would only add conversions.
        """
        return dtype if self.like_gpu else np.dtype(np.float32)

    def storage_dtype(self, dtype: np.dtype) -> np.dtype:
        """Returns the type of an array that holds such values and is updated in place.

        On CPU, XLA copies a whole 16-bit float array to update a part of it, but not the same bits as integers.
        float8 is held as its bits everywhere, since older cards have no such type.
        """
        if dtype == jnp.float8_e4m3fn:
            return np.dtype(np.uint8)
        return np.dtype(np.uint16) if self.on_cpu and dtype.itemsize == 2 else dtype


NO_KERNELS = Backend("cpu", "reference")  # Under it every operation runs its reference, on whatever platform.


def operation(reference: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a function the reference of an operation, which a table can replace under the function's name.

    One of its arguments must be a `Backend`. The lookup happens as a program is traced, so it costs a step nothing.
    """
    name = reference.__name__
    OPERATIONS.add(name)

    @functools.wraps(reference)
    def dispatch(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        backend = next(value for value in (*args, *keywords.values()) if isinstance(value, Backend))
        chosen = backend.table.operations[name] if backend.has_kernel(name) else reference
        return chosen(*args, **keywords)

    return dispatch


def precision(dtype: np.dtype) -> jax.lax.Precision | None:
    """Returns the precision for a product in this type. A GPU multiplies float32 as TF32 unless told otherwise."""
    return jax.lax.Precision.HIGHEST if dtype == np.float32 else None
