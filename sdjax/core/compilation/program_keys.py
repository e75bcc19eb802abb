"""Digests of everything that shapes a compiled program. A program is reused only under an equal key."""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
import types
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.lib import xla_client
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.tree_util import PyTreeDef

from sdjax._utils.versions import installed_versions

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes", "triton")
# The key holds the code of these packages: sdjax's as its sources, and the others' as their versions.
_KNOWN_CODE = ("sdjax", "jax", "jaxlib", "flax", "numpy", "ml_dtypes")
_FLAG_PREFIXES = ("XLA_FLAGS", "TRITON_")
# These words mark the settings of JAX that say where things go and what is reported.
_IDLE_WORDS = {"cache", "log", "logging", "dump", "traceback", "platforms", "device"}
# Importing more of JAX adds settings, for parts that no program uses.
_SETTINGS = sorted(name for name in jax.config.values if _IDLE_WORDS.isdisjoint(name.split("_")))
# A class has this flag unless it is written in C. Its module would not tell: under `exec`, that is "builtins" too.
_MADE_AT_RUN_TIME = 1 << 9
_PLAIN = (type(None), bool, int, float, str, bytes)


class CannotBeKeyed(TypeError):
    """The value may behave in ways that its digest would not show, as a user's own class can."""


def digest(value: Any) -> str:
    """Returns a digest of the value and of all that it holds, which is the same in every process."""
    return _Digests().of(value)


def engine_key(description: Any, placement: Sharding) -> str | None:
    """Returns the key that an engine's programs have in common, or None if only tracing can tell what they do."""
    if sources_have_changed():
        return None
    try:
        return digest((_SOURCES, environment(placement), description))
    except CannotBeKeyed:
        return None


def sources_have_changed() -> bool:
    """Returns whether a source file of sdjax has changed since the import.

    The code that runs may then be the old one, the new one or some of each.
    """
    return _source_times() != _TIMES_AT_IMPORT


def environment(placement: Sharding) -> tuple[Any, ...]:
    """Returns what shapes every program, whatever it computes: versions, flags and devices."""
    return _versions(), _flags(), _devices(placement)


def devices_of(placement: Sharding) -> list[Any]:
    """Returns the placement's devices, in the order in which a program uses them."""
    mesh: Any = placement.mesh if isinstance(placement, NamedSharding) else None
    return list(mesh.devices.flat if mesh else placement.device_set)


def jax_settings() -> str:
    """Returns JAX's global settings. A compile thread sees those, and none of the caller's `with` blocks."""
    holders = jax.config._value_holders
    return repr([(name, _global_value(holders[name])) for name in _SETTINGS])


def _global_value(holder: Any) -> Any:
    """Returns a setting's value outside any `with` block. A plain flag has no other value."""
    return holder.get_global() if hasattr(holder, "get_global") else holder.value


@functools.cache
def _versions() -> tuple[str, ...]:
    installed = installed_versions(_LIBRARIES)
    return (sys.version, *(installed.get(name, "") for name in _LIBRARIES))


@functools.cache
def _flags() -> tuple[tuple[str, str], ...]:
    """Returns the compilers' environment variables. XLA reads its own only once, too."""
    return tuple(sorted(pair for pair in os.environ.items() if pair[0].startswith(_FLAG_PREFIXES)))


def _devices(placement: Sharding) -> tuple[Any, ...]:
    """Describes the devices. The topology has a CPU's instruction sets and a card's capability."""
    devices = devices_of(placement)
    topology = xla_client.get_topology_for_devices(devices).fingerprint()
    return tuple(devices), devices[0].client.platform_version, topology, os.cpu_count()


def _read_sources() -> str:
    digests = [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in _TIMES_AT_IMPORT]
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _source_times() -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in sorted(_PACKAGE.rglob("*.py")) if file.is_file()}


_TIMES_AT_IMPORT = _source_times()
_SOURCES = _read_sources()


class _Digests:
    """Digests each object once: a model's layers hold the same specs many times over."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # It holds each object, so that no id is used again.

    def of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return hashlib.sha256(repr(value).encode()).hexdigest()
        if isinstance(value, type):
            return _name_of(value)
        if id(value) not in self._known:
            parts = [_name_of(type(value)), *map(self._short, self._parts(value))]
            self._known[id(value)] = value, hashlib.sha256(repr(parts).encode()).hexdigest()
        return self._known[id(value)][1]

    def _short(self, value: Any) -> Any:
        return value if type(value) in _PLAIN else [self.of(value)]

    def _parts(self, value: Any) -> Any:
        """Returns the values that, beside its type, say all about this one."""
        match value:
            case tuple() | list():
                return value
            case dict():
                return value.items()
            case set() | frozenset():
                return sorted(map(self.of, value))
            case types.FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                return _name_of(value), value.__code__.co_firstlineno, cells, value.__defaults__, value.__kwdefaults__
            case functools.partial():
                return value.func, value.args, value.keywords
            case enum.Enum() | np.dtype():
                return [repr(value)]
            case np.ndarray() | np.generic() if value.dtype != object:
                return value.dtype, value.shape, value.tobytes().hex()
            case jax.ShapeDtypeStruct():
                return str(value.dtype), value.shape
            case jax.Device():
                return value.platform, value.device_kind, value.id
            case Mesh():
                return value.axis_names, value.axis_types, value.devices.shape, list(value.devices.flat)
            case PyTreeDef():
                return value.node_data(), value.children()
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
        if type(value).__module__.startswith(("sdjax.", "flax.")) and hasattr(value, "__dict__"):
            return [vars(value)]
        raise CannotBeKeyed(f"a {type(value).__name__} has no digest")


def _name_of(code: Any) -> str:
    """Returns the name of a class or a function whose code the key covers."""
    is_built_in = code is functools.partial or (isinstance(code, type) and not code.__flags__ & _MADE_AT_RUN_TIME)
    if not is_built_in and str(code.__module__).partition(".")[0] not in _KNOWN_CODE:
        raise CannotBeKeyed(f"{code.__qualname__} is defined in {code.__module__}")
    return f"{code.__module__}.{code.__qualname__}"
