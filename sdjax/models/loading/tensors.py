"""Where a model's tensors come from: a checkpoint's files, one tensor at a time, or random numbers."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from sdjax.models.interleaved import from_stored, stored_shape
from sdjax.models.loading.checkpoint import Checkpoint
from sdjax.models.loading.expert_names import pieces_of, stacked
from sdjax.models.loading.formats.mxfp4 import MXFP4_GROUP, groups_in_row, mxfp4_blocks
from sdjax.models.loading.formats.samples import sampler
from sdjax.models.loading.formats.scheme import WORDS, Module
from sdjax.models.loading.gguf.drafters import DrafterTensors, is_drafter
from sdjax.models.loading.gguf.tensors import GgufTensors
from sdjax.models.loading.stored import FLOATS, INTEGERS, Entry, list_tensors
from sdjax.models.loading.tensor_names import is_buffer, usual_name
from sdjax.ops.quant.block_weights import Blocks, Weight, repeated_row

LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")
SHAPES_ONLY = "(shapes only)"  # As a load format, it gives an abstract model, for which only config.json is read.

_PACKED_NAMES = ("weight_packed", "qweight")  # A quantised module may have one of these in place of its `weight`.
# Every format runs on its weights alone. These are for rounding activations or the KV cache.
_NOT_FOR_WEIGHTS = tuple(
    f".{what}_{kind}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "zero_point", "global_scale")
)


class Tensors(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Returns a tensor that must have this shape. A matrix is `Blocks` if the checkpoint has it quantised."""

    def read_ids(self, name: str, size: int) -> np.ndarray: ...

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns a tensor's shape, or None if there is no such tensor."""

    def has(self, name: str, usually: bool) -> bool:
        """Returns whether there is such a tensor. Random weights have what a checkpoint `usually` has."""

    def check_all_read(self) -> None:
        """Raises a ValueError if the checkpoint has tensors that the model has no use for."""


def open_tensors(
    checkpoint: Checkpoint,
    load_format: str,
    rename: Callable[[str], str | None] = str,
    other_files: Sequence[str] = (),
) -> Tensors:
    """Returns the tensors for this load format. `rename` gives a stored tensor's own name, or None to leave it out."""
    if load_format != SHAPES_ONLY:
        check_load_format(load_format, checkpoint)
    in_gguf: GgufTensors | DrafterTensors | None = None
    if header := checkpoint.gguf:
        in_gguf = DrafterTensors(header) if is_drafter(header) else GgufTensors(header, checkpoint.config())
    if load_format in (SHAPES_ONLY, "dummy"):
        sample = in_gguf.first_row if in_gguf else sampler(checkpoint.scheme, checkpoint.fields())
        return (_Shapes if load_format == SHAPES_ONLY else _Random)(sample)
    if in_gguf:
        return _Stored(checkpoint, in_gguf.entries().items(), rename, in_gguf.stored_names)
    listed = (pair for file in checkpoint.weight_files(other_files) for pair in list_tensors(file).items())
    return _Stored(checkpoint, listed, rename, {})


def unstored_floats(load_format: str) -> Tensors:
    """Returns the tensors for "dummy" or `SHAPES_ONLY`, of a part that quantisers leave as floats."""
    return (_Shapes if load_format == SHAPES_ONLY else _Random)(lambda name, shape: None)


def check_load_format(load_format: str, checkpoint: Checkpoint) -> None:
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, not {load_format!r}")
    if load_format == "gguf" and not checkpoint.gguf:
        raise ValueError(f"load_format='gguf' needs a .gguf file or repo:QUANT, not {checkpoint}")
    if load_format == "safetensors" and checkpoint.gguf:
        raise ValueError(f"load_format='safetensors' cannot read the GGUF file {checkpoint}")


class _Stored:
    def __init__(
        self,
        checkpoint: Checkpoint,
        listed: Iterable[tuple[str, Entry]],
        rename: Callable[[str], str | None],
        labels: Mapping[str, str],
    ) -> None:
        """Indexes the listed tensors.

        `labels` are the names for errors, where a file has others than Hugging Face's.
        """
        self.checkpoint = checkpoint
        self.entries: dict[str, Entry] = {}
        self._stored_names: dict[str, str] = {}
        self._labels = labels
        for stored, entry in listed:
            if (name := rename(usual_name(stored))) in self.entries:
                raise ValueError(f"{checkpoint} has the tensor {name} twice, once as {stored}")
            if name is not None:
                self.entries[name] = entry
                self._stored_names[name] = stored
        self._unread = set(self.entries)

    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if self._is_interleaved(name):
            return from_stored(name, self._read_interleaved(name, shape))
        if name not in self.entries and any(self.has(piece, False) for piece in pieces_of(name, shape)):
            return stacked(name, shape, self.read)
        if (codes := self._codes_name(name)) and len(shape) == 2 and (scheme := self.checkpoint.scheme):
            reader = scheme.reader_for(self._stored_names[codes].rpartition(".")[0])
            if reader is None:
                raise ValueError(f"{codes} in {self.checkpoint} is quantised, but quantization_config does not say how")
            return reader(_Module(name.removesuffix(".weight"), shape[0], shape[1], self))
        if len(shape) == 3 and self.checkpoint.scheme:
            return self.take(name, shape, FLOATS, "quantised experts must be stored apart")
        return self.take(name, shape, FLOATS, "no quantization_config says how to read that")

    def read_ids(self, name: str, size: int) -> np.ndarray:
        return self.take(name, (size,), INTEGERS, "it must hold integers").astype(np.int64)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.entries[name].shape if name in self.entries else None

    def has(self, name: str, usually: bool) -> bool:
        return name in self.entries or self._codes_name(name) is not None

    def check_all_read(self) -> None:
        if unused := sorted(self._labels.get(name, name) for name in self._unread if not self._is_idle(name)):
            count, config = len(unused), self.checkpoint.config_name
            raise ValueError(f"{self.checkpoint} has {count} tensors that its {config} has no use for: {unused[:3]}")

    def take(self, name: str, shape: tuple[int, ...], kinds: Container[str], advice: str) -> np.ndarray:
        label, config = self._labels.get(name, name), self.checkpoint.config_name
        if name not in self.entries:
            raise ValueError(f"{self.checkpoint} lacks the tensor {label}, which its {config} calls for")
        found, kind, load = self.entries[name]
        if kind not in kinds:
            raise ValueError(f"{label} in {self.checkpoint} is stored as {kind}; {advice}")
        if found != shape:
            raise ValueError(f"{label} in {self.checkpoint} has shape {found}, but {config} implies {shape}")
        self._unread.discard(name)
        return load()

    def _is_interleaved(self, name: str) -> bool:
        """Returns whether this is a stack of experts, or its bias, in gpt-oss's layout. GGUF has the usual one."""
        return ".experts." in name and not self.checkpoint.gguf and self._interleaves_experts

    @functools.cached_property
    def _interleaves_experts(self) -> bool:
        """Whether the experts are gpt-oss's, which alone have biases."""
        return any(name.endswith(("experts.gate_up_proj_bias", "experts.down_proj_bias")) for name in self.entries)

    def _read_interleaved(self, name: str, shape: tuple[int, ...]) -> Weight:
        if f"{name}_blocks" not in self.entries:
            return self.take(name, stored_shape(shape), FLOATS, "these experts must be floats or MXFP4")
        groups, advice = (*shape[:-1], groups_in_row(name, shape[-1])), "MXFP4 is stored as U8"
        pairs = self.take(f"{name}_blocks", (*groups, MXFP4_GROUP // 2), ("U8",), advice)
        exponents = self.take(f"{name}_scales", groups, ("U8",), advice)
        return mxfp4_blocks(f"{name}_scales in {self.checkpoint}", pairs, exponents)

    def _codes_name(self, name: str) -> str | None:
        """Returns the tensor that has this weight's codes, if it is quantised."""
        module, _, last = name.rpartition(".")
        if last != "weight":
            return None
        if name in self.entries:
            return None if self.entries[name].kind in FLOATS else name
        return next((one for part in _PACKED_NAMES if (one := f"{module}.{part}") in self.entries), None)

    def _is_idle(self, name: str) -> bool:
        if is_buffer(name):
            return True
        if not self.checkpoint.scheme:
            return False
        # AutoGPTQ gives every layer a bias, of zeros if the model has none.
        entry = self.entries[name]
        is_zero_bias = name.endswith(".bias") and entry.kind in FLOATS and not entry.load().any()
        return is_zero_bias or name.endswith(_NOT_FOR_WEIGHTS)


@dataclasses.dataclass
class _Module(Module):
    """A `Module` of a checkpoint."""

    tensors: _Stored

    def size(self, part: str) -> int:
        shape = self.tensors.shape(f"{self.name}.{part}")
        return 0 if shape is None else int(np.prod(shape))

    def read(self, part: str, shape: tuple[int, ...], kinds: Sequence[str] = WORDS) -> np.ndarray:
        advice = f"quantization_config implies {' or '.join(kinds)}"
        return self.tensors.take(f"{self.name}.{part}", shape, kinds, advice)

    def scales(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        found = self.tensors.shape(f"{self.name}.{part}")
        if found is None or [size for size in found if size != 1] != [size for size in shape if size != 1]:
            found = shape
        values = self.read(part, found, ("BF16", "F16", "F32")).reshape(shape)
        if not np.isfinite(values).all():
            raise ValueError(f"{self.name}.{part} in {self.tensors.checkpoint} has values that are not finite")
        return values


class _Random:
    """Random tensors, which are views of one array of noise: as good for timing as fresh noise, and far quicker."""

    def __init__(self, sample: Callable[[str, tuple[int, ...]], Blocks | None]) -> None:
        """Draws the noise. `sample` gives a few rows of each weight that the checkpoint has quantised."""
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)
        self._sample = sample

    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if len(shape) == 1 and ("norm" in name or not name.endswith(("weight", "bias"))):  # It is a scale.
            return np.ones(shape, self._noise.dtype)
        if rows := self._sample(name, shape):
            return rows[np.resize(np.arange(len(rows)), shape[:-1])]
        return _rows_from(np.roll(self._noise, zlib.crc32(name.encode())), shape)

    def read_ids(self, name: str, size: int) -> np.ndarray:
        return np.zeros(size, np.int64) if name == "d2t" else np.arange(size)

    def shape(self, name: str) -> None:
        return None

    def has(self, name: str, usually: bool) -> bool:
        return usually

    def check_all_read(self) -> None:
        pass


def _rows_from(noise: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a view of the noise with this shape. Its rows overlap if the noise is too short for them all."""
    count, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    enough = np.resize(noise, max(len(noise), width + count))
    stride = min(width, (len(enough) - width) // count)
    return np.lib.stride_tricks.sliding_window_view(enough, width)[::stride][:count].reshape(shape)


class _Shapes(_Random):
    """Tensors that have shapes and types, and take no memory."""

    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if rows := self._sample(name, shape):
            return repeated_row(rows, *shape[:-1])
        return np.broadcast_to(self._noise[0], shape)
