"""Finds an executable in the process or in the store, and otherwise traces, compiles and stores it.

A stored executable lies under the key of its lowered code. A small entry under the engine's key points there, which
spares a later process the tracing. A program that has no such key, as with a user's own proposer, is traced again.
"""

import hashlib
import io
import logging
import math
import pickle
import re
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax._src import config as jax_config
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding, Sharding
from jax.stages import Compiled, Lowered

from sdjax.core.compilation import program_keys
from sdjax.core.compilation.program_store import ProgramStore
from sdjax.ops.sharded import settle
from sdjax.platform.control import gpu_branches, only_for_cpu

logger = logging.getLogger(__name__)

# XLA counts pools that a kernel updates in place twice. It would then recompute whole products to save memory.
_GPU_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
_PYTHON_CALL = re.compile(r"custom_call @xla_(ffi_)?(partitioned_)?python")

_in_process: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()  # Engines hold them.


class Program(NamedTuple):
    """A function, with all that its executable is specialised for."""

    function: Callable[..., Any]
    args: tuple[Any, ...]  # Each array is only a shape, a type and a place.
    donate: tuple[int, ...]
    static: dict[str, Any]
    placement: Sharding
    mimics_gpu: bool = False

    @property
    def devices(self) -> list[Any]:
        return program_keys.devices_of(self.placement)

    def lower(self) -> Lowered:
        mesh: Any = self.placement.mesh if isinstance(self.placement, NamedSharding) else None

        def bound(*args: Any) -> Any:
            results = self.function(*args, **self.static)
            return settle(results, mesh) if mesh else results

        bound.__name__ = f"sdjax_{self.function.__name__}"
        jitted = jax.jit(bound, donate_argnums=self.donate, out_shardings=None if mesh else self.placement)
        with gpu_branches(self.mimics_gpu), only_for_cpu(self.devices[0].platform == "cpu"):
            return jitted.lower(*self.args)

    def compile(self, lowered: Lowered) -> Compiled:
        """Compiles the lowered program, outside JAX's own cache.

        An executable that came from that cache loses its code if it is stored again.
        """
        with jax_config.persistent_cache_min_compile_time_secs(math.inf):
            return lowered.compile(_GPU_OPTIONS if self.devices[0].platform == "gpu" else None)


def abstractify(tree: Any, placement: Sharding) -> Any:
    """Returns the shape, the type and the place of each array. One that is on the host goes to `placement`."""

    def abstract(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=getattr(array, "sharding", placement))

    return jax.tree.map(abstract, tree)


def exists(key: str, store: ProgramStore) -> bool:
    """Returns whether `find` should succeed, without loading anything."""
    if key in _in_process:
        return True
    entry = store.get(key)
    return entry is not None and entry.partition(b"\n")[0].decode() in store


def find(key: str, program: Program, store: ProgramStore) -> Compiled | None:
    """Returns the executable that is kept under this key, with no tracing."""
    executable = _in_process.get(key)
    if executable is None and (entry := store.get(key)):
        code_key, _, results = entry.partition(b"\n")
        if executable := _load(code_key.decode(), program, _Unpickler(results, program.devices).load(), store):
            _in_process[key] = executable
    return executable


def build(program: Program, store: ProgramStore) -> tuple[Compiled, str | None]:
    """Traces the program, and compiles it unless the store has the same code. Also returns the key of that code."""
    started = time.perf_counter()
    lowered = program.lower()
    code_key = _key_of_code(program, lowered)
    executable = _load(code_key, program, lowered.out_tree, store) if code_key else None
    if executable is None:
        executable = program.compile(lowered)
        if code_key:
            store.put(code_key, serialize_executable.serialize(executable)[0])
    logger.debug("Built %s %s in %.1f s", program.function.__name__, program.static, time.perf_counter() - started)
    return executable, code_key


def keep(key: str, executable: Compiled, code_key: str | None, store: ProgramStore) -> None:
    """Lets `find` return what `build` has made."""
    _in_process[key] = executable
    if code_key and code_key in store:
        store.put(key, code_key.encode() + b"\n" + _pickled(executable.out_tree))


def _key_of_code(program: Program, lowered: Lowered) -> str | None:
    """Returns the key of the lowered code.

    A program that needs more than its code has none: one with a Python callback, or with arrays that JAX passes in.
    """
    text = lowered.as_text()
    details: Any = lowered._lowering
    if _PYTHON_CALL.search(text) or details.const_args:
        return None
    used_args = sorted(details.compile_args["kept_var_idx"])  # The code does not say which were dropped.
    code = hashlib.sha256(text.encode()).hexdigest()
    environment = program_keys.environment(program.placement), program_keys.jax_settings()
    args = [(str(arg.dtype), arg.shape, arg.donated) for arg in jax.tree.leaves(lowered.args_info)]
    return "code-" + program_keys.digest((environment, code, args, used_args, _GPU_OPTIONS))


def _load(code_key: str, program: Program, results: Any, store: ProgramStore) -> Compiled | None:
    serialized = store.get(code_key)
    if serialized is None:
        return None
    args = jax.tree.structure((program.args, {}))
    devices = program.devices
    try:
        return serialize_executable.deserialize_and_load(serialized, args, results, devices[0].client, devices)
    except jax.errors.JaxRuntimeError as error:  # A driver may refuse what another one has accepted.
        logger.info("A stored program cannot be loaded, so it is compiled again: %s", error)
        return None


class _Pickler(pickle.Pickler):
    """Pickles devices by their ids. The structure of a program's results names the devices of a mesh."""

    def persistent_id(self, value: Any) -> int | None:
        return value.id if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, contents: bytes, devices: list[Any]) -> None:
        super().__init__(io.BytesIO(contents))
        self._devices = {device.id: device for device in devices}

    def persistent_load(self, device_id: int) -> Any:
        return self._devices[device_id]


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
