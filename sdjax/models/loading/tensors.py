"""Where a model's tensors come from: a checkpoint's files, one tensor at a time, or random numbers."""

import zlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from sdjax.models.loading.checkpoint import Checkpoint
from sdjax.models.loading.expert_names import pieces_of, stacked
from sdjax.models.loading.formats.samples import sampler
from sdjax.models.loading.gguf.tensors import GgufTensors
from sdjax.models.loading.stored import FLOATS, INTEGERS, Entry, list_tensors
from sdjax.ops.quant.block_weights import Blocks, Weight, repeated_row

LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")
SHAPES_ONLY = "(shapes only)"  # in place of a load format: the model is an outline, for which only config.json is read

_PACKED_NAMES = ("weight_packed", "qweight")  # A quantised module may have one of these in place of its `weight`.
# Every format runs on its weights alone. These are for rounding activations or the KV cache.
_NOT_FOR_WEIGHTS = tuple(
    f".{what}_{kind}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "zero_point", "global_scale")
)


class Tensors(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        """A matrix is `Blocks` if the checkpoint has it quantised."""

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
    if load_format != SHAPES_ONLY:
        check_load_format(load_format, checkpoint)
    in_gguf = GgufTensors(checkpoint.gguf, checkpoint.config()) if checkpoint.gguf else None
    if load_format in (SHAPES_ONLY, "dummy"):
        sample = (
            (lambda name, _: in_gguf.first_row(name)) if in_gguf else sampler(checkpoint.scheme, checkpoint.fields())
        )
        return (_Shapes if load_format == SHAPES_ONLY else _Random)(sample)
    if in_gguf:
        return _Stored(checkpoint, in_gguf.entries().items(), rename, in_gguf.stored_names)
    listed = (pair for file in checkpoint.weight_files(other_files) for pair in list_tensors(file).items())
    return _Stored(checkpoint, listed, rename, {})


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
        """`labels` are the names that errors use, where the file has others than Hugging Face's."""
        self.checkpoint = checkpoint
        self.entries: dict[str, Entry] = {}
        self._stored_names: dict[str, str] = {}
        self._labels = labels
        for stored, entry in listed:
            if (name := rename(stored)) in self.entries:
                raise ValueError(f"{checkpoint} has the tensor {name} twice, once as {stored}")
            if name is not None:
                self.entries[name] = entry
                self._stored_names[name] = stored
        self._unread = set(self.entries)

    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self.entries and any(self.has(piece, False) for piece in pieces_of(name, shape)):
            return stacked(name, shape, self.read)
        if (codes := self._codes_name(name)) and len(shape) == 2 and (scheme := self.checkpoint.scheme):
            reader = scheme.reader_for(self._stored_names[codes].rpartition(".")[0])
            if reader is None:
                raise ValueError(f"{codes} in {self.checkpoint} is quantised, but quantization_config does not say how")
            return reader(_Module(self, name.removesuffix(".weight"), *shape))
        is_stack = len(shape) == 3 and self.checkpoint.scheme
        advice = (
            "quantised experts must be stored apart" if is_stack else "no quantization_config says how to read that"
        )
        return self.take(name, shape, FLOATS, advice)

    def read_ids(self, name: str, size: int) -> np.ndarray:
        return self.take(name, (size,), INTEGERS, "it must hold integers").astype(np.int64)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.entries[name].shape if name in self.entries else None

    def has(self, name: str, usually: bool) -> bool:
        return name in self.entries or self._codes_name(name) is not None

    def check_all_read(self) -> None:
        if unused := sorted(self._labels.get(name, name) for name in self._unread if not self._is_idle(name)):
            config = self.checkpoint.config_name
            raise ValueError(
                f"{self.checkpoint} has {len(unused)} tensors that its {config} has no use for: {unused[:3]}"
            )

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

    def _codes_name(self, name: str) -> str | None:
        """Returns the tensor that has this weight's codes, if it is quantised."""
        module, _, last = name.rpartition(".")
        if last != "weight":
            return None
        if name in self.entries:
            return None if self.entries[name].kind in FLOATS else name
        return next((one for part in _PACKED_NAMES if (one := f"{module}.{part}") in self.entries), None)

    def _is_idle(self, name: str) -> bool:
        if name.endswith("inv_freq"):
            return True
        if not self.checkpoint.scheme:
            return False
        # AutoGPTQ gives every layer a bias, of zeros if the model has none.
        is_zero_bias = (
            name.endswith(".bias") and self.entries[name].kind in FLOATS and not self.entries[name].load().any()
        )
        return is_zero_bias or name.endswith(_NOT_FOR_WEIGHTS)


class _Module:
    """A `Module` of a checkpoint."""

    def __init__(self, tensors: _Stored, name: str, outputs: int, inputs: int) -> None:
        self._tensors = tensors
        self.name, self.outputs, self.inputs = name, outputs, inputs

    def size(self, part: str) -> int:
        shape = self._tensors.shape(f"{self.name}.{part}")
        return 0 if shape is None else int(np.prod(shape))

    def read(self, part: str, shape: tuple[int, ...], kinds: Sequence[str]) -> np.ndarray:
        advice = f"quantization_config implies {' or '.join(kinds)}"
        return self._tensors.take(f"{self.name}.{part}", shape, kinds, advice)

    def scales(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        found = self._tensors.shape(f"{self.name}.{part}")
        if found is None or [size for size in found if size != 1] != [size for size in shape if size != 1]:
            found = shape
        values = self.read(part, found, ("BF16", "F16", "F32")).reshape(shape)
        if not np.isfinite(values).all():
            raise ValueError(f"{self.name}.{part} in {self._tensors.checkpoint} has values that are not finite")
        return values


class _Random:
    """Repeats one block of noise: as good for timing as fresh noise, and as quick as a copy."""

    def __init__(self, sample: Callable[[str, tuple[int, ...]], Blocks | None]) -> None:
        """`sample` gives a few rows of each weight that the checkpoint has quantised."""
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)
        self._sample = sample

    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if len(shape) == 1 and ("norm" in name or not name.endswith(("weight", "bias"))):  # It is a scale.
            return np.ones(shape, self._noise.dtype)
        if rows := self._sample(name, shape):
            return rows[np.resize(np.arange(len(rows)), shape[:-1])]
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

    def read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if rows := self._sample(name, shape):
            return repeated_row(rows, *shape[:-1])
        return np.broadcast_to(self._noise[0], shape)
