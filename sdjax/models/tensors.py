"""Where a model's tensors come from: a checkpoint's files, one tensor at a time, or random numbers."""

import contextlib
import functools
import importlib
import json
import zipfile
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from sdjax.models.checkpoint import Checkpoint
from sdjax.models.expert_names import pieces_of, stacked

LOAD_FORMATS = ("auto", "safetensors", "dummy")
SHAPES_ONLY = "(shapes only)"  # in place of a load format: the model is an outline, for which only config.json is read

_FLOATS = {"BF16": jnp.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_INTEGERS = {
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "?",
}
_DTYPES: dict[str, Any] = _FLOATS | _INTEGERS


class Tensors(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...

    def read_ids(self, name: str, size: int) -> np.ndarray: ...

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such tensor."""

    def has(self, name: str, usually: bool) -> bool:
        """Random weights have what a checkpoint `usually` has."""

    def check_all_read(self) -> None: ...


def open_tensors(
    checkpoint: Checkpoint,
    load_format: str,
    rename: Callable[[str], str | None] = str,
    other_files: Sequence[str] = (),
) -> Tensors:
    """`rename` gives the name that a stored tensor goes by, or None to leave it out."""
    if load_format == SHAPES_ONLY:
        return _Shapes()
    check_load_format(load_format)
    return _Random() if load_format == "dummy" else _Stored(checkpoint, checkpoint.weight_files(other_files), rename)


def check_load_format(load_format: str) -> None:
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, not {load_format!r}")


class _Stored:
    def __init__(self, checkpoint: Checkpoint, files: Sequence[Path], rename: Callable[[str], str | None]) -> None:
        self._checkpoint = checkpoint
        self._entries: dict[str, tuple[tuple[int, ...], str, Callable[[], np.ndarray]]] = {}
        for file in files:
            for stored, entry in (_list_safetensors if file.suffix == ".safetensors" else _list_pickle)(file).items():
                if (name := rename(stored)) in self._entries:
                    raise ValueError(f"{checkpoint} has the tensor {name} twice, once as {stored}")
                if name is not None:
                    self._entries[name] = entry
        self._unread = set(self._entries)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._entries and not self._entries.keys().isdisjoint(pieces_of(name, shape)):
            return stacked(name, shape, self.read)
        return self._take(name, shape, _FLOATS, "use an unquantised checkpoint")

    def read_ids(self, name: str, size: int) -> np.ndarray:
        return self._take(name, (size,), _INTEGERS, "it must hold integers").astype(np.int64)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._entries[name][0] if name in self._entries else None

    def has(self, name: str, usually: bool) -> bool:
        return name in self._entries

    def check_all_read(self) -> None:
        if unused := sorted(name for name in self._unread if not name.endswith("inv_freq")):
            raise ValueError(
                f"{self._checkpoint} has {len(unused)} tensors that its config.json has no use for: {unused[:3]}"
            )

    def _take(self, name: str, shape: tuple[int, ...], kinds: Container[str], advice: str) -> np.ndarray:
        if name not in self._entries:
            raise ValueError(f"{self._checkpoint} lacks the tensor {name}, which its config.json calls for")
        found, kind, load = self._entries[name]
        if kind not in kinds:
            raise ValueError(f"{name} in {self._checkpoint} is stored as {kind}; {advice}")
        if found != shape:
            raise ValueError(f"{name} in {self._checkpoint} has shape {found}, but config.json implies {shape}")
        self._unread.discard(name)
        return load()


class _Random:
    """Repeats one block of noise: as good for timing as fresh noise, and as quick as a copy."""

    def __init__(self) -> None:
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1 and ("norm" in name or not name.endswith(("weight", "bias"))):  # It is a scale.
            return np.ones(shape, self._noise.dtype)
        return np.resize(np.roll(self._noise, zlib.crc32(name.encode())), shape)

    def read_ids(self, name: str, size: int) -> np.ndarray:
        return np.zeros(size, np.int64) if name == "d2t" else np.arange(size)

    def shape(self, name: str) -> None:
        return None

    def has(self, name: str, usually: bool) -> bool:
        return usually

    def check_all_read(self) -> None:
        pass


class _Shapes(_Random):
    """Its tensors take no memory."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(self._noise[0], shape)


def _list_safetensors(file: Path) -> dict[str, Any]:
    """The library checks the file. Its reader would copy each tensor, which takes longer than all else in loading."""

    def load(entry: dict[str, Any]) -> np.ndarray:
        dtype, (start, end) = np.dtype(_DTYPES[entry["dtype"]]), entry["data_offsets"]
        with _reporting(file):  # dropping the array unmaps it, which keeps the peak low
            data = np.memmap(file, np.uint8, "r", 8 + length + start, (end - start,))
        return np.require(np.asarray(data).view(dtype).reshape(entry["shape"]), requirements="A")

    with _reporting(file), safe_open(file, "np") as tensors, file.open("rb") as raw:
        length = int.from_bytes(raw.read(8), "little")
        header = json.loads(raw.read(length))
        entries = {name: header[name] for name in tensors.keys()}  # noqa: SIM118 (not a dict)
    return {name: (tuple(one["shape"]), one["dtype"], functools.partial(load, one)) for name, one in entries.items()}


@contextlib.contextmanager
def _reporting(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise ValueError(f"{file} is truncated or damaged ({error}); download it again") from error


def _list_pickle(file: Path) -> dict[str, Any]:
    """A pickle can run code, so only torch's reader for plain tensors is let near it."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ValueError(
            f"{file} is a pickle, which needs torch; install it, or convert the file to safetensors"
        ) from error
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # unpickling can raise anything
        raise ValueError(f"{file} is damaged, or holds more than tensors: {str(error)[:200]}") from error
    if not isinstance(tensors, dict) or not all(isinstance(n, str) and torch.is_tensor(t) for n, t in tensors.items()):
        raise ValueError(f"{file} must hold a dict from names to tensors")
    floats = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

    def entry(tensor: Any) -> Any:
        if tensor.dtype in floats:
            return tuple(tensor.shape), "F32", lambda: tensor.detach().float().numpy()
        plain = tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.bool)
        return tuple(tensor.shape), "I64" if plain else str(tensor.dtype), tensor.numpy

    return {name: entry(tensor) for name, tensor in tensors.items()}
