"""A GGUF file's metadata, and where its tensors lie.

The `gguf` package names the types and their sizes. Its reader makes NumPy arrays of every token, which for a large
vocabulary takes longer than loading the weights, and it cannot say which tensor a cut file lacks.
"""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sdjax.models.loading.gguf import ollama

_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"}
_TEXT, _LIST = 8, 9
_MOST_AXES = 4
# A wrong count must not be believed. The largest published vocabularies need about a quarter of these.
_MOST_ITEMS = 2**22  # Its lists have this many together.
_MOST_ENTRIES = 2**17  # It has this many keys, and this many tensors.
_MOST_BYTES = 2**27


class TensorInfo(NamedTuple):
    name: str
    file: Path
    start: int
    shape: tuple[int, ...]  # The inputs come last, as in safetensors.
    kind: str
    row_bytes: int

    def outputs(self, first: int, count: int) -> "TensorInfo":
        """Returns a part of a matrix or of its bias."""
        each = (self.end - self.start) // self.shape[0]
        row_bytes = self.row_bytes if len(self.shape) > 1 else count * each
        return self._replace(start=self.start + first * each, shape=(count, *self.shape[1:]), row_bytes=row_bytes)

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes

    def mapped(self) -> np.ndarray:
        """Returns [rows, bytes]. Dropping the array unmaps it, which keeps the peak low."""
        data = np.memmap(self.file, np.uint8, "r", self.start, (self.end - self.start,))
        return np.asarray(data).reshape(-1, self.row_bytes)


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> Any:
        return self.metadata.get("general.architecture")

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value of a key that lies under the architecture's name."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"the key {self.architecture}.{key} is missing")
        return value

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ValueError(f"the tensor {name} is missing")
        return self.tensors[name]

    def floats(self, name: str) -> np.ndarray:
        """Reads a small tensor that stands for a field of the config."""
        if (tensor := self.tensor(name)).kind != "F32":
            raise ValueError(f"the tensor {name} is stored as {tensor.kind}, not as F32")
        return np.array(tensor.mapped()).view(np.float32).ravel()

    def layer_types(self) -> list[str]:
        """Returns that field of config.json. A file lists the sliding layers, or gives the period of the others."""
        pattern = self["attention.sliding_window_pattern"]
        slides = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(self["block_count"])]
        return ["sliding_attention" if one else "full_attention" for one in slides]

    def expert_fields(self) -> dict[str, Any]:
        """Returns the fields of config.json that Qwen's mixtures share."""
        return {
            "num_experts": self["expert_count"],
            "num_experts_per_tok": self["expert_used_count"],
            "moe_intermediate_size": self["expert_feed_forward_length"],
        }


class GgufForm(NamedTuple):
    """How a family lies in a GGUF file."""

    architecture: str
    # This gives the fields of config.json that are the family's own, from a file and the fields that all share.
    fields: Callable[[Header, dict[str, Any]], dict[str, Any]] = lambda header, common: {}
    interleaves_rope: bool = False  # The file has the rows of queries and keys in llama.cpp's order.


def read_header(files: Sequence[Path]) -> Header:
    """Reads a model's header. It may be split over several files, of which the first has the metadata."""
    try:
        parts = [_read_file(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error
    tensors: dict[str, TensorInfo] = {}
    for tensor in (tensor for _, own in parts for tensor in own):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ValueError(f"{tensor.file} has the tensor {tensor.name} twice")
    metadata = parts[0][0]
    if metadata.get("split.count", 1) not in (0, len(files)):
        raise ValueError(f"{files[0]} is one of {metadata['split.count']} files; give them their published names")
    return Header(ollama.usual_metadata(metadata), tensors)


def read_streamed_header(stream: BinaryIO, name: str, size: int) -> Header:
    """Reads one file's header from its start. Its tensors cannot be read."""
    metadata, tensors = _parse(stream, Path(name), size)
    return Header(metadata, {tensor.name: tensor for tensor in tensors})


@functools.lru_cache(maxsize=4)
def _read_file(file: Path, size: int, modified: int) -> tuple[dict[str, Any], list[TensorInfo]]:
    with file.open("rb") as stream:
        return _parse(stream, file, size)


def _parse(stream: BinaryIO, file: Path, size: int) -> tuple[dict[str, Any], list[TensorInfo]]:
    if stream.read(4) != b"GGUF":
        raise ValueError(f"{file} is not a GGUF file; if git fetched it, it may be only a pointer to one")
    try:
        metadata, tensors = _Parser(stream, file, size).header()
    except EOFError as error:
        raise ValueError(f"{file} is truncated or damaged within its header; download it again") from error
    for tensor in tensors:
        if tensor.end > size:
            raise ValueError(f"{file} is truncated: it ends before the tensor {tensor.name} does; download it again")
    return metadata, tensors


class _Parser:
    def __init__(self, stream: BinaryIO, file: Path, size: int) -> None:
        self._stream, self._file, self._size = stream, file, size
        self._items_left = _MOST_ITEMS
        self._bytes_left = _MOST_BYTES

    def header(self) -> tuple[dict[str, Any], list[TensorInfo]]:
        version = self._integer("<I")
        if version not in (2, 3):
            raise ValueError(f"{self._file} has GGUF version {version}; only 2 and 3, little-endian, are supported")
        tensor_count, key_count = self._count(_MOST_ENTRIES), self._count(_MOST_ENTRIES)
        metadata = {self._text(): self._value(self._integer("<I")) for _ in range(key_count)}
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment in {self._file} must be a positive integer, not {alignment!r}")
        data_start = self._stream.tell() + -self._stream.tell() % alignment
        return metadata, [tensor._replace(start=data_start + tensor.start) for tensor in tensors]

    def _tensor(self) -> TensorInfo:
        import gguf

        name, axes = self._text(), self._integer("<I")
        if not 1 <= axes <= _MOST_AXES:
            raise EOFError
        shape = tuple(reversed([self._integer("<Q") for _ in range(axes)]))
        number, start = self._integer("<I"), self._integer("<Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name} in {self._file} has the type number {number}, which is not supported")
        kind = gguf.GGMLQuantizationType(number)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % block_size or 0 in shape:
            raise ValueError(f"{name} in {self._file} has shape {shape}, which {kind.name} cannot hold")
        return TensorInfo(
            ollama.usual_tensor_name(name), self._file, start, shape, kind.name, shape[-1] // block_size * block_bytes
        )

    def _value(self, kind: int) -> Any:
        if kind == _TEXT:
            return self._text()
        if kind != _LIST:
            (number,) = self._numbers(kind, 1)
            # A float32 is read by its shortest digits, so that 1e-05 stays that.
            return float(str(number)) if number.dtype == np.float32 else number.item()
        kind, count = self._integer("<I"), self._count(self._items_left)
        self._items_left -= count
        return [self._text() for _ in range(count)] if kind == _TEXT else self._numbers(kind, count).tolist()

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise EOFError
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _text(self) -> str:
        return self._bytes(self._count(self._bytes_left)).decode(errors="replace")

    def _count(self, most: int) -> int:
        if (count := self._integer("<Q")) > self._size:
            raise EOFError
        if count > most:
            raise ValueError(f"{self._file} is damaged within its header, where a count of {count} is past the limit")
        return count

    def _integer(self, form: str) -> int:
        return struct.unpack(form, self._bytes(struct.calcsize(form)))[0]

    def _bytes(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0 or len(data := self._stream.read(count)) < count:
            raise EOFError
        return data
