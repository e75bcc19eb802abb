"""Builds a Decoder from safetensors, one tensor at a time, or from random numbers."""

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from sdjax.models.checkpoint import Checkpoint
from sdjax.models.config import DecoderConfig
from sdjax.models.decoder import Decoder
from sdjax.models.layers import Source
from sdjax.ops.backend import Backend, choose_backend

LOAD_FORMATS = ("auto", "safetensors", "dummy")


def load_model(
    model: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    load_format: str = "auto",
    kernels: str = "auto",
) -> Decoder:
    """Loads a hub id or a folder onto JAX's default device. For gradients on CPU, pass kernels="reference"."""
    checkpoint = Checkpoint(model, revision)
    config = checkpoint.config()
    return load_decoder(checkpoint, config, config.resolve_dtype(dtype), choose_backend(kernels), load_format)


def load_decoder(
    checkpoint: Checkpoint, config: DecoderConfig, dtype: np.dtype, backend: Backend, load_format: str
) -> Decoder:
    if load_format not in LOAD_FORMATS:
        raise ValueError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, not {load_format!r}")
    if load_format == "dummy":
        return Decoder(config, Source(_RandomTensors(dtype).read, dtype, backend))
    tensors = _StoredTensors(checkpoint)
    if config.tied and tensors.differ("lm_head.weight", "model.embed_tokens.weight"):
        config = dataclasses.replace(config, tied=False)  # a head trained apart outranks the flag, as in transformers
    model = Decoder(config, Source(tensors.read, dtype, backend))
    if unused := sorted(name for name in tensors.unread if not name.endswith(("lm_head.weight", "inv_freq"))):
        raise ValueError(f"{checkpoint} has {len(unused)} tensors that its config.json has no use for: {unused[:3]}")
    return model


class _StoredTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._files: dict[str, Path] = {}
        for file in checkpoint.weight_files():
            try:
                with safe_open(file, "np") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{file} is truncated or damaged ({error}); download it again") from error
        self.unread = set(self._files)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._files:
            raise ValueError(f"{self._checkpoint} lacks the tensor {name}, which its config.json calls for")
        tensor = self._load(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} in {self._checkpoint} has shape {tensor.shape}, but config.json implies {shape}")
        self.unread.discard(name)
        return tensor

    def differ(self, a: str, b: str) -> bool:
        return a in self._files and b in self._files and not np.array_equal(self._load(a), self._load(b))

    def _load(self, name: str) -> np.ndarray:
        with safe_open(self._files[name], "np") as tensors:  # closing unmaps what was read, which keeps the peak low
            if (stored := tensors.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                raise ValueError(f"{name} in {self._checkpoint} is stored as {stored}; use an unquantised checkpoint")
            return tensors.get_tensor(name)


class _RandomTensors:
    """Repeats one block of noise: as good for timing as fresh noise, and as quick as a copy."""

    def __init__(self, dtype: np.dtype) -> None:
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("norm.weight"):
            return np.ones(shape, self._noise.dtype)
        return np.resize(np.roll(self._noise, zlib.crc32(name.encode())), shape)
