"""Lists the tensors of a safetensors file or a pickle, without reading them."""

import contextlib
import importlib
import json
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

FLOATS = {"BF16": jnp.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"}
INTEGERS = {"I64": "<i8", "I32": "<i4", "I16": "<i2", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?"}
_DTYPES: dict[str, Any] = FLOATS | INTEGERS | {"I8": "i1", "F8_E4M3": jnp.float8_e4m3fn}
_LONGEST_HEADER = 100_000_000  # This is the library's own limit.


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: str  # This is its type, as safetensors names it.
    load: Callable[[], Any]


def list_tensors(file: Path) -> dict[str, Entry]:
    """Returns an entry for each of the file's tensors, which can load it."""
    return (_list_safetensors if file.suffix == ".safetensors" else _list_pickle)(file)


def _list_safetensors(file: Path) -> dict[str, Entry]:
    """Lists tensors that load as mapped arrays.

    The library checks the file. Its reader would copy each tensor, which takes longer than all else in loading.
    """

    def load(entry: dict[str, Any]) -> np.ndarray:
        dtype, (start, end) = np.dtype(_DTYPES[entry["dtype"]]), entry["data_offsets"]
        with _reporting(file):  # Dropping the array unmaps it, which keeps the peak low.
            data = np.memmap(file, np.uint8, "r", 8 + length + start, (end - start,))
        return np.require(np.asarray(data).view(dtype).reshape(entry["shape"]), requirements="A")

    with _reporting(file), _naming_cut_tensor(file), safe_open(file, "np") as tensors:
        length, header = _read_header(file)
        entries = {name: header[name] for name in tensors.keys()}  # noqa: SIM118 (not a dict)
    return {name: Entry(tuple(one["shape"]), one["dtype"], partial(load, one)) for name, one in entries.items()}


def _read_header(file: Path) -> tuple[int, Any]:
    with file.open("rb") as raw:
        length = int.from_bytes(raw.read(8), "little")
        return length, json.loads(raw.read(min(length, _LONGEST_HEADER)))


@contextlib.contextmanager
def _naming_cut_tensor(file: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        cut = []
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # The header may be damaged too.
            length, header = _read_header(file)
            ends = sorted((entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__")
            cut = [name for end, name in ends if 8 + length + end > file.stat().st_size]
        if not cut:
            raise
        raise ValueError(f"it ends before the tensor {cut[0]} does") from error


@contextlib.contextmanager
def _reporting(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise ValueError(f"{file} is truncated or damaged ({error}); download it again") from error


def _list_pickle(file: Path) -> dict[str, Entry]:
    """Lists a pickle's tensors. A pickle can run code, so only torch's reader for plain tensors is let near it."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ValueError(
            f"{file} is a pickle, which needs torch; install it, or convert the file to safetensors"
        ) from error
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(f"{file} is damaged, or holds more than tensors: {str(error)[:200]}") from error
    if not isinstance(tensors, dict) or not all(isinstance(n, str) and torch.is_tensor(t) for n, t in tensors.items()):
        raise ValueError(f"{file} must hold a dict from names to tensors")
    floats = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    integers = {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.bool: "BOOL"}

    def entry(tensor: Any) -> Entry:
        if tensor.dtype in floats:
            return Entry(tuple(tensor.shape), "F32", lambda: tensor.detach().float().numpy())
        return Entry(tuple(tensor.shape), integers.get(tensor.dtype, str(tensor.dtype)), tensor.numpy)

    return {name: entry(tensor) for name, tensor in tensors.items()}
