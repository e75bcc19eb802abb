"""A stand-in for NVIDIA's driver, on which JAX's CUDA client and the real engine start with no card.

    driver = StandInDriver(folder)
    report = driver.run(some_function, GPU_SPECS["t4"], used_mib=400, **keywords)

Programs are compiled for the card that it plays, memory is accounted for, and copies happen. Kernels do nothing.
So it shows what an engine allocates and launches, and nothing of what it computes or how long that takes.
XLA reports a function that the stand-in lacks as a CUDA error. Add that function to the C file of its kind.
"""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
# One file stands in for all of these. Once they are preloaded, XLA finds no real library of the same name.
_LIBRARIES = (
    "libcuda.so.1",
    "libcudart.so.13",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libnvidia-ml.so.1",
)
_JAX_VERSIONS = ("0.10.2", "0.12.1")  # It has only the functions that these call. They are those of constraints.txt.
# The autotuner would compare the results of kernels that do nothing. The other flags save time.
_XLA_FLAGS = (
    "--xla_gpu_autotune_level=0",
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_gpu_disable_gpuasm_optimizations=true",
)


def why_unavailable():
    """Returns why the stand-in cannot run here, or None if it can."""
    if shutil.which("nvidia-smi"):
        return "this machine has a real driver"
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        return "needs the cuda13 extra"
    if importlib.metadata.version("jaxlib") not in _JAX_VERSIONS:
        return f"needs jaxlib {' or '.join(_JAX_VERSIONS)}"
    return None


class StandInDriver:
    """The stand-in, built into a folder. Its processes keep their compiled programs there too."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._toolkit = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0])
        library = self.folder / "stand_in.so"
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic", "-isystem", self._toolkit / "include"]
        subprocess.run(["cc", *flags, *sorted(_HERE.glob("*.c")), "-o", library], check=True)
        for name in _LIBRARIES:
            (self.folder / name).symlink_to(library)

    def run(self, function, card, used_mib, **keywords):
        """Calls a module's function in a new process, and returns its result, which has to be JSON.

        The stand-in plays `card`, a `GpuSpec`, of which `used_mib` are taken before the process allocates anything.
        """
        call = json.dumps([function.__module__, function.__name__, keywords])
        done = subprocess.run(
            [sys.executable, "-m", f"{__name__}.child", call],
            env=self._environment() | _settings_for(card, used_mib),
            cwd=_ROOT,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr[-2500:]
        return json.loads(done.stdout.splitlines()[-1])

    def _environment(self):
        """Returns a user's environment, without the test suite's settings for JAX."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
        return inherited | {
            "LD_LIBRARY_PATH": str(self.folder),
            "LD_PRELOAD": " ".join(_LIBRARIES),
            "PATH": f"{self._toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "JAX_PLATFORMS": "cuda,cpu",
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
            "XLA_FLAGS": " ".join(_XLA_FLAGS),
            "SDJAX_CACHE_DIR": str(self.folder / "cache"),
        }


def _settings_for(card, used_mib):
    figures = {
        "NAME": card.name,
        "CAPABILITY": card.arch.capability,
        "CORES": card.arch.cores,
        "THREADS_PER_CORE": card.arch.threads_per_core,
        "SHARED_BYTES": card.arch.shared_bytes,
        "MEMORY_BYTES": card.memory_bytes,
        "USED_BYTES": used_mib * 2**20,
    }
    return {f"STAND_IN_{name}": str(value) for name, value in figures.items()}
