"""Runs the checks in a worker process, so that a crash or a hang of the device costs one check and not the report."""

import multiprocessing
import os
import platform
import threading
import time
import traceback
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import psutil

import sdjax
from sdjax._utils.versions import installed_versions
from sdjax.core.compilation.compile_threads import SPARE
from sdjax.doctor import checks
from sdjax.doctor.checks import Check, Skipped

_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "triton", "flax", "numpy", "transformers")
_SETTINGS = ("XLA_", "JAX_", "SDJAX_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_CHECK_SECONDS = 300  # A check that takes longer has hung.
_EXIT_SECONDS = 5
_TIMING_SECONDS = 900  # No timing is begun once the whole run has taken this long.


class Finding(NamedTuple):
    name: str
    status: str  # It is "passed", "failed" or "skipped".
    seconds: float
    summary: str
    details: dict[str, Any]


def versions() -> dict[str, str]:
    """Returns the versions of the system, and of the packages that matter to a bug report."""
    own = {"sdjax": sdjax.__version__, "python": platform.python_version(), "system": platform.platform()}
    return own | installed_versions(_PACKAGES)


def settings() -> dict[str, str]:
    """Returns the environment variables that steer JAX and sdjax."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)}


def examine() -> Generator[Finding, None, None]:
    """Yields each check's finding. This process never starts JAX, or it would take the GPU's memory from the worker."""
    deadline, worker = time.monotonic() + _TIMING_SECONDS, _Worker()
    try:
        device = worker.run(checks.DEVICE, _CHECK_SECONDS)
        yield device
        for check in checks.checks_for(on_gpu=device.details.get("platform", "cpu") != "cpu"):
            if check.is_timing and time.monotonic() >= deadline:
                yield Finding(check.name, "skipped", 0.0, "the time for timings is spent", {})
            else:
                yield worker.run(check, _CHECK_SECONDS * (3 if check.is_slow else 1))
    finally:
        worker.stop()


def _run_to_the_end(check: Check) -> checks.Result:
    """Runs a check and waits for its compiling, which would slow the next check."""
    result = check.run()
    SPARE.wait_for_task()
    return result


class _Worker:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._process: psutil.Process | None = None

    def run(self, check: Check, allowed_seconds: float) -> Finding:
        if check.alone:
            self.stop()
        started = time.monotonic()
        details: dict[str, Any] = {}
        try:
            summary, details = self._started().submit(_run_to_the_end, check).result(allowed_seconds)
            status = "passed"
        except KeyboardInterrupt:
            self.stop(patience=0)
            raise
        except Skipped as reason:
            status, summary = "skipped", str(reason)
        except TimeoutError:
            status, summary = "failed", f"it took over {allowed_seconds:.0f} s"
        except BrokenProcessPool:
            status, summary = "failed", "its process crashed"
        except Exception as error:  # Whatever a check raises is its finding.
            status, summary = "failed", " ".join(f"{type(error).__name__}: {error}".split())[:500]
            details = {"traceback": "".join(traceback.format_exception(error))}
        if check.alone or status != "passed":  # After a CUDA error, nothing else works in that process.
            self.stop()
        return Finding(check.name, status, round(time.monotonic() - started, 1), summary, details)

    def stop(self, patience: float | None = None) -> None:
        """Ends the process, and kills it if that takes more than `patience` seconds."""
        if self._pool and self._process:
            killer = threading.Timer(_EXIT_SECONDS if patience is None else patience, self._process.kill)
            killer.start()
            self._pool.shutdown(cancel_futures=True)
            killer.cancel()
        self._pool = self._process = None

    def _started(self) -> ProcessPoolExecutor:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process = psutil.Process(self._pool.submit(os.getpid).result())
        return self._pool
