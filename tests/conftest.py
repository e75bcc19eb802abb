import gc
import importlib.metadata
import logging
import os
import shutil
import weakref
from pathlib import Path

gc.set_threshold(50_000)  # Most of what importing and tracing allocate lives on, and a full collection takes seconds.
if not os.environ.get("SDJAX_TEST_XLA_DEFAULTS"):
    # The suite's time goes into compiling small programs, which is several times quicker unoptimised.
    flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    flags += " --xla_gpu_disable_gpuasm_optimizations=true"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
# The workers share a GPU, and some tests sleep. `sdjax doctor` checks the allocator that users get by default.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDJAX_NUM_THREADS", "1")  # Each core has a worker of its own.
if not shutil.which("nvidia-smi"):  # The CUDA plugin is then there only to compile ahead of time for other cards.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

import jax
import pytest

from tests.support import shapes, tiers

shapes.install()

from sdjax.core import build
from sdjax.core.compilation import compiler, executables
from sdjax.core.runner.precompiler import Precompiler

compiler._PATIENCE = float("inf")  # Whether the warning about compiling came would depend on the machine.
# All other quick tests also run in a checkout that is not installed.
_READ_METADATA = {"test_the_extras_and_the_version_exist"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not any("::" in argument for argument in config.args):
        tiers.check_patterns(items)
    tiers.mark_matrices(items)
    tiers.keep_files_together(items)


def pytest_collection_finish():
    """The modules and the collected tests last for the whole run, so the garbage collector can pass over them."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.name in _READ_METADATA and not any(importlib.metadata.distributions(name="sdjax")):
        pytest.skip("needs sdjax to be installed")


@pytest.fixture(autouse=True, scope="session")
def quick_child_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/no_torch"), prepend=os.pathsep)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(autouse=True)
def quiet_again():
    """The command line raises the level for its whole process."""
    yield
    logging.getLogger("sdjax").setLevel(logging.NOTSET)


_AS_FOR_USERS = {name: vars(Precompiler)[name] for name in ("add", "can_draft", "_fallback", "is_compiling")}


@pytest.fixture(autouse=True, scope="session")
def own_programs_only():
    """Each step waits for its own programs. Otherwise what a test runs would depend on how fast they compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Precompiler, "add", lambda *_: None)
        patch.setattr(Precompiler, "can_draft", lambda _: True)
        patch.setattr(Precompiler, "_fallback", lambda *_: None)
        patch.setattr(Precompiler, "is_compiling", False)
        yield


@pytest.fixture
def fallback_buckets(monkeypatch):
    """Engines compile in the background and run on fallback buckets meanwhile, as they do for users."""
    for name, method in _AS_FOR_USERS.items():
        monkeypatch.setattr(Precompiler, name, method)


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    """New engines find no program of earlier tests, and leave none to later ones. Returns the store's folder."""
    monkeypatch.setenv("SDJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(executables, "_in_process", weakref.WeakValueDictionary())
    monkeypatch.setattr(build, "keep_jitted_functions", lambda store: None)  # That would outlast the test.
    return tmp_path / "cache/programs"


@pytest.fixture
def compilations(monkeypatch):
    """A list that gains an entry whenever JAX lowers a program, and whenever an engine finds a new one in a cache."""
    seen, find = [], executables.find

    def noting(key, program, store):
        found = find(key, program, store)
        if found:
            seen.append(f"jit(sdjax_{program.function.__name__})")
        return found

    monkeypatch.setattr(executables, "find", noting)

    def listener(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)
