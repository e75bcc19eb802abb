"""One model's weights as a flat tuple: on the device, asleep on the host, or dropped."""

import functools
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from sdjax._utils.checks import did_you_mean
from sdjax._utils.torch_tensors import from_torch
from sdjax.models.loading.expert_names import pieces_of, stack_name, stacked
from sdjax.models.named import NamedWeights, Place
from sdjax.ops.host_table import host_bytes, leaves_on_host
from sdjax.platform import memory
from sdjax.platform.mapped import to_mapped


class _Catalog(NamedTuple):
    """What an abstract model says of its tensors. Finding that out takes longer than updating one of them."""

    shapes: dict[str, tuple[int, ...]]
    integers: set[str]
    prequantized: list[str]
    places: dict[str, list[Place]]


class Weights:
    """Holds a model's arrays, and moves, drops, reloads and updates them."""

    arrays: tuple[jax.Array, ...]  # It is empty while they are asleep.
    _stored: list[Any]  # Each is on the device or on the host, so an interrupted move loses nothing.
    _on_device: int  # This many of those, from the first on, are on the device.

    def __init__(self, load: Callable[[], Any], device: jax.Device, placement: Sharding) -> None:
        """Reads the model.

        `load` reads it onto `device`, or returns None. What it does not split then goes to `placement`.
        """
        self._load = load
        self._device = device
        self._placement = placement
        model = self._read()
        self._shardings = [leaf.sharding for leaf in jax.tree.leaves(model)]
        self.abstract: Any = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model)
        self._is_mapped = leaves_on_host(model)  # These arrays are in the host's memory, also while they are awake.
        self.mapped_bytes = host_bytes(model)
        self.nbytes = memory.bytes_of(model) - self.mapped_bytes
        self.missing: set[str] = set()  # A level 2 sleep or an interrupted update has left these empty.
        self.is_updated = False
        self._hold(model)

    @property
    def placed_abstract(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shape, the type and the placement of each of `arrays`, even while they are asleep."""
        pairs = zip(jax.tree.leaves(self.abstract), self._shardings, strict=True)
        return tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) for leaf, sharding in pairs)

    def part(self, abstract: Any) -> Callable[[], Any]:
        """Returns a quick function that gives the present weights of this part of `abstract`."""
        indices, structure = self._flatten(abstract)
        return lambda: jax.tree.unflatten(structure, [self.arrays[index] for index in indices])

    def model(self) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.abstract), self.arrays)

    def offload(self) -> None:
        """Moves the arrays to the host, one at a time, so that on a CPU the weights are never held twice."""
        self.arrays = ()
        pins = self._device.platform != "cpu"
        with memory.awaiting_free(self._in_device_memory(self._stored[: self._on_device])):
            while self._on_device:
                if self._is_mapped[self._on_device - 1]:
                    self._on_device -= 1
                    continue
                array = self._stored[self._on_device - 1]
                copy = memory.pinned(array) if pins else None
                pins = copy is not None  # XLA waits for seconds before it refuses, so one refusal has to do.
                self._stored[self._on_device - 1] = copy if pins else memory.to_host(array)
                self._on_device -= 1
                array.delete()

    def drop(self) -> None:
        """Frees the arrays, wherever they are."""
        on_device = self._stored[: self._on_device]
        self._let_go()
        memory.free(on_device)

    def restore(self) -> None:
        """Brings the arrays back to the device.

        Dropped weights come from the checkpoint, unless they had been updated: then they wait for `update`.
        """
        if not self._stored and not self.is_updated:
            return self.reload()
        if not self._stored:
            self.missing = set(self._catalog.shapes)
            self._stored = [np.zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(self.abstract)]
        while self._on_device < len(self._stored):
            index = self._on_device
            if not self._is_mapped[index]:
                self._stored[index] = memory.to_device(self._stored[index], self._shardings[index])
            elif isinstance(self._stored[index], np.ndarray):
                self._stored[index] = to_mapped(self._stored[index], self._shardings[index])
            self._on_device += 1
        self.arrays = jax.block_until_ready(tuple(self._stored))

    def reload(self) -> None:
        """Reads the checkpoint again. If that fails the weights stay dropped, and `restore` tries again."""
        self.drop()
        self.is_updated = False
        self.missing = set()
        model = self._read()
        shapes = [[(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)] for tree in (model, self.abstract)]
        if shapes[0] != shapes[1]:
            raise ValueError("the checkpoint's tensors have changed in number or shape; create a new LLM")
        self._hold(model)

    def checked(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Returns what `update` takes, from pairs of a Hugging Face name and an array, or raises ValueError."""
        if self.abstract is None:
            raise ValueError("draft=True needs a drafter that has weights")
        if fixed := self._catalog.prequantized:
            raise ValueError(
                f"update_weights cannot change a pre-quantised checkpoint, and {fixed[0]} is stored quantised; "
                'load the unquantised model, with quantization="int4" or "int8" if it has to be small'
            )
        shapes = dict(self._catalog.shapes)
        integers = self._catalog.integers
        found: dict[str, Any] = {}
        given_as: dict[str, str] = {}
        pieces: dict[str, dict[str, tuple[int, ...]]] = {}  # These stacks of experts are given in pieces.
        for pair in pairs:
            name = self.abstract.own_name(pair[0])
            if name is None:  # It is a copy that checkpoints hold, and the model does not.
                continue
            if (stack := stack_name(name)) and stack in shapes and stack not in pieces:
                pieces[stack] = pieces_of(stack, shapes[stack])
                shapes |= pieces[stack]
            if name not in shapes:
                raise ValueError(f"the model has no tensor {name!r}{did_you_mean(name, shapes)}")
            _check_tensor(pair[0], pair[1], shapes[name], name in integers)
            _check_finite(pair[0], pair[1], self.abstract.dtype)
            if given_as.setdefault(name, pair[0]) != pair[0] and not _are_equal(found[name], pair[1]):
                raise ValueError(
                    f"{given_as[name]} and {pair[0]} differ, but they are tied: the model has one tensor for both"
                )
            found[name] = pair[1]
        for stack, names in pieces.items():
            if lacking := [name for name in names if name not in found]:
                raise ValueError(f"{lacking[0]} is missing; give all the experts of a layer in one call")
            found[stack] = stacked(stack, shapes[stack], lambda name, _: found.pop(name))
        return found

    def update(self, tensors: Mapping[str, Any]) -> None:
        """Replaces these tensors. Those that an interrupt leaves without values stay in `missing`."""
        try:
            self.is_updated = True
            self.missing = self.missing | tensors.keys()
            self.arrays = ()  # Each array is then freed as it is replaced.
            for name, value in tensors.items():
                for place in self._catalog.places[name]:
                    self._write(place, value)
                self.missing.discard(name)
        finally:
            self._stored = [self._unless_lost(array) for array in self._stored]
            self.arrays = jax.block_until_ready(tuple(self._stored))

    def pin(self) -> None:
        """Pins host memory for the weights now, to spare the first sleep that time. JAX keeps it for reuse."""
        if self._device.platform != "cpu":
            copies = []
            for array in self._in_device_memory(self.arrays):
                if (copy := memory.pinned(array)) is None:
                    break
                copies.append(copy)
            memory.free(copies)

    @functools.cached_property
    def _catalog(self) -> _Catalog:
        model = self.abstract
        return _Catalog(model.tensor_shapes(), model.integer_tensors(), model.prequantized_tensors(), model.places())

    @functools.cached_property
    def _leaf_indices(self) -> dict[int, int]:
        return {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(self.abstract))}

    def _in_device_memory(self, arrays: Iterable[Any]) -> list[Any]:
        """Returns those that are not mapped, of the model's first so many arrays."""
        return [array for array, is_mapped in zip(arrays, self._is_mapped, strict=False) if not is_mapped]

    def _flatten(self, part: Any) -> tuple[list[int], Any]:
        """Returns where the leaves of a part of `abstract` are among the arrays, and the part's structure."""
        leaves, structure = jax.tree.flatten(part)
        return [self._leaf_indices[id(leaf)] for leaf in leaves], structure

    def _write(self, place: Place, value: Any) -> None:
        """Overwrites one tensor. Only its layer is put together, so the cost does not grow with the model."""
        indices, structure = self._flatten(place.layer)
        layer = jax.tree.unflatten(structure, [self._stored[index] for index in indices])
        try:
            layer.assign(place.name, value, self.abstract.dtype)
        finally:
            for index, array in zip(indices, jax.tree.leaves(layer), strict=True):
                self._stored[index] = array

    def _read(self) -> Any:
        with jax.default_device(self._device):
            model = self._load()
        devices = self._placement.device_set
        return jax.tree.map(lambda x: x if x.devices() == devices else memory.to_device(x, self._placement), model)

    def _unless_lost(self, array: jax.Array) -> jax.Array:
        """Returns the array, or zeros if an interrupt fell between donating it and getting its successor."""
        if not array.is_deleted():
            return array
        self.missing = set(self._catalog.shapes)
        return memory.to_device(np.zeros(array.shape, array.dtype), array.sharding)

    def _hold(self, model: Any) -> None:
        self._stored = jax.tree.leaves(model)
        self._on_device = len(self._stored)
        self.arrays = jax.block_until_ready(tuple(self._stored))

    def _let_go(self) -> None:
        self.arrays, self._stored, self._on_device = (), [], 0


def as_pairs(tensors: Any) -> list[tuple[str, Any]]:
    """Returns (name, array) pairs from a model, a mapping or pairs, or raises ValueError."""
    if isinstance(tensors, NamedWeights):
        tensors = tensors.tensors()
    if isinstance(tensors, str | bytes | jax.Array | np.ndarray) or not isinstance(tensors, Iterable):
        raise ValueError(f"weights must be a Decoder, a mapping or (name, array) pairs, not {type(tensors).__name__}")
    pairs = list(tensors.items() if isinstance(tensors, Mapping) else tensors)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise ValueError(f"each of the weights must be a (name, array) pair, not {reprlib.repr(pair)}")
    return [(name, _readable(name, value)) for name, value in pairs]


def _readable(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{name} has been deleted, perhaps by a donation; pass the array that replaced it")
    return from_torch(name, value)


def _check_tensor(name: str, value: Any, shape: tuple[int, ...], holds_integers: bool) -> None:
    if not isinstance(value, jax.Array | np.ndarray):
        raise ValueError(f"{name} must be a JAX or NumPy array or a torch tensor, not {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(f"{name} has shape {value.shape}, but the model's is {shape}, in Hugging Face's layout")
    if jnp.issubdtype(value.dtype, jnp.floating) == holds_integers:
        kind = "integer" if holds_integers else "floating-point"
        raise ValueError(f"{name} has dtype {value.dtype}; give {kind} values")


def _check_finite(name: str, value: Any, dtype: np.dtype) -> None:
    """Raises ValueError unless every value is finite in `dtype`.

    The extremes are NaN if any value is. Unlike a test of each value, they need no array of the tensor's size.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        extremes = np.asarray(_extremes(value) if isinstance(value, jax.Array) else (value.min(), value.max()))
        if not np.isfinite(extremes.astype(dtype)).all():
            raise ValueError(f"{name} has values that are not finite in {dtype}, from {extremes[0]} to {extremes[1]}")


@jax.jit
def _extremes(value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(value).any(), jnp.nan, jnp.stack([value.min(), value.max()]))


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)
