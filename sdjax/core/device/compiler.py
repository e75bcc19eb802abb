"""Compiles an engine's programs on first use, through JAX's persistent cache, and owns the executables."""

import logging
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding, Sharding
from tqdm.auto import tqdm

from sdjax._cache_dir import cache_dir
from sdjax.ops.control import gpu_branches, only_for_cpu
from sdjax.ops.sharded import settle

logger = logging.getLogger(__name__)

# XLA counts pools that a kernel updates in place twice. It would then recompute whole products to save memory.
_GPU_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
_PATIENCE = 5.0  # After this many seconds of compiling in silence, a log line says so.


class Compiler:
    """Compiles ahead of time, so an argument whose shape or type changed is an error and never a silent recompile."""

    def __init__(self, placement: Sharding, mimics_gpu: bool = False) -> None:
        self.show_progress = False
        self.warns = True
        self.placement = placement
        self._mimics_gpu = mimics_gpu
        self._silent_seconds = 0.0  # It has compiled for this long with no progress bar.
        self._executables: dict[Hashable, jax.stages.Compiled] = {}

    def __len__(self) -> int:
        return len(self._executables)

    def empty_copy(self) -> "Compiler":
        return Compiler(self.placement, self._mimics_gpu)

    def call(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        return self.prepare(function, *args, donate=donate, **static)(*args)

    def prepare(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        identity = (function.__name__, *static.values())
        if identity not in self._executables:
            self._executables[identity] = self._compile(function, args, donate, static)
        return self._executables[identity]

    def _compile(
        self, function: Callable[..., Any], args: tuple[Any, ...], donate: tuple[int, ...], static: dict[str, Any]
    ) -> jax.stages.Compiled:
        name, started = function.__name__, time.perf_counter()
        mesh: Any = self.placement.mesh if isinstance(self.placement, NamedSharding) else None
        device: Any = next(iter(self.placement.device_set))

        def bound(*args: Any) -> Any:
            results = function(*args, **static)
            return settle(results, mesh) if mesh else results

        bound.__name__ = name
        with tqdm(bar_format=f"Compiling the {name} program", leave=False, disable=not self.show_progress):
            program = jax.jit(bound, donate_argnums=donate, out_shardings=None if mesh else self.placement)
            with gpu_branches(self._mimics_gpu), only_for_cpu(device.platform == "cpu"):
                compiled = program.lower(*args).compile(_GPU_OPTIONS if device.platform == "gpu" else None)
        seconds = time.perf_counter() - started
        logger.debug("Compiled %s %s in %.1f s", name, static, seconds)
        if not self.show_progress and self.warns:
            self._warn_once_if_slow(seconds)
        return compiled

    def _warn_once_if_slow(self, seconds: float) -> None:
        """Programs from the persistent cache load too quickly to need a word."""
        self._silent_seconds += seconds
        if self._silent_seconds > _PATIENCE:
            self.warns = False
            logger.warning("Compiling programs for this model, which can take minutes. Later runs reuse them.")


def use_persistent_cache() -> None:
    """The setting is JAX's and so the whole process's: a folder that the user has chosen is left alone."""
    config: Any = jax.config
    if config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache:
        return
    try:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("programs")))
    except OSError as error:
        logger.warning("Compiled programs will not be kept between runs: %s", error)
        return
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.reset_cache()  # JAX decides once whether there is a cache, perhaps before now
