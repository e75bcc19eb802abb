"""Reads the LoRA adapters that requests name, and caches them in host memory."""

import functools
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cachetools
import numpy as np

from sdjax.config import Options
from sdjax.core.messages import Adapter
from sdjax.frontend.model_files import ModelFiles
from sdjax.frontend.peft import PeftReader
from sdjax.lora.request import LoRARequest
from sdjax.models.loading.loader import open_decoder_tensors

_USUALLY_KEPT = 8


class Lora(NamedTuple):
    """A `LoRARequest` with the values that it stood for when it was read."""

    request: LoRARequest
    adapter: Adapter


class _Kept(NamedTuple):
    lora: Lora
    stamps: dict[Path, tuple[int, int] | None]  # The `_stamp` of each of its files when it was read.

    def serves(self, request: LoRARequest) -> bool:
        """Returns whether the request can use this adapter without reading it again."""
        earlier = self.lora.request
        if isinstance(request.lora_path, Mapping) or isinstance(earlier.lora_path, Mapping):
            return request is earlier
        if request.load_inplace or request.lora_path != earlier.lora_path:
            return False
        return all(_stamp(file) in (stamp, None) for file, stamp in self.stamps.items())


class Adapters:
    """An LRU cache of adapters by id. A request holds on to its own. Several threads may call it at once."""

    def __init__(self, options: Options, files: ModelFiles, modules: Mapping[str, tuple[int, int]]) -> None:
        self._is_enabled = options.enable_lora
        self._checkpoint = files.checkpoint
        base_floats = functools.partial(_base_floats, options, files)
        self._reader = PeftReader(str(files.checkpoint), modules, files.config.rename, options.lora_rank, base_floats)
        self._kept = cachetools.LRUCache[int, _Kept](options.max_cpu_loras or max(options.lora_slots, _USUALLY_KEPT))
        self._lock = threading.Lock()

    def resolve(self, request: Any) -> Lora | None:
        """Checks a `lora_request`, and returns it with its adapter, which is read unless it is cached."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise ValueError(f"lora_request must be sdjax.lora.request.LoRARequest, not {type(request).__name__}")
        with self._lock:
            kept = self._kept.get(request.lora_int_id)
            if kept is None or not kept.serves(request):
                kept = self._kept[request.lora_int_id] = self._read(request)
        return Lora(request, kept.lora.adapter)

    def read(self, request: LoRARequest) -> Lora:
        """Reads an adapter past the cache, for a caller that keeps it itself."""
        return self._read(request).lora

    def resolver(self) -> Callable[[Any], Lora | None]:
        """Returns a `resolve` for the many requests of one call. It reads each adapter once, however few are kept."""
        seen: dict[Any, Lora | None] = {}

        def resolve(request: Any) -> Lora | None:
            if not isinstance(request, LoRARequest):
                return self.resolve(request)
            has_arrays = isinstance(request.lora_path, Mapping)
            key = id(request) if has_arrays else (request.lora_int_id, request.lora_path, request.base_model_name)
            lora = seen[key] = seen.get(key) or self.resolve(request)
            return lora and lora._replace(request=request)

        return resolve

    def remove(self, lora_id: int) -> bool:
        """Drops an adapter from the cache. Returns whether it was there."""
        with self._lock:
            return self._kept.pop(lora_id, None) is not None

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._kept)

    def _read(self, request: LoRARequest) -> _Kept:
        if not self._is_enabled:
            raise ValueError(f"the adapter {request.lora_name!r} needs an engine with enable_lora=True")
        try:
            return self._read_values(request)
        except (ValueError, OSError) as error:
            raise ValueError(f"the adapter {request.lora_name!r} is refused: {error}") from error

    def _read_values(self, request: LoRARequest) -> _Kept:
        overrides = {"base_model_name_or_path": request.base_model_name} if request.base_model_name else {}
        if isinstance(request.lora_path, Mapping):
            adapter = self._reader.read_arrays({**(request.peft_config or {}), **overrides}, request.lora_path)
            return _Kept(Lora(request, adapter), {})
        config, config_file, tensor_file = self._checkpoint.beside(request.path).adapter_files()
        stamps = {file: _stamp(file) for file in (config_file, tensor_file)}
        return _Kept(Lora(request, self._reader.read_file(config | overrides, tensor_file)), stamps)


def _stamp(file: Path) -> tuple[int, int] | None:
    """Returns a file's modification time and size. One that has gone has none, and what was read of it stays valid."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _base_floats(options: Options, files: ModelFiles, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """Reads the base's head or embedding. Returns None if it is quantised or random, or may be on another machine."""
    if options.load_format == "dummy" or options.data_parallel_backend == "ray" or files.checkpoint.gguf:
        return None
    tensors = open_decoder_tensors(files.checkpoint, files.config, options.load_format)
    weight = tensors.read(name if tensors.has(name, True) else "model.embed_tokens.weight", shape)
    return weight if isinstance(weight, np.ndarray) else None
