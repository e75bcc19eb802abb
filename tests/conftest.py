import gc
import importlib.metadata
import logging
import os
import shutil

gc.set_threshold(10_000)  # Most of what importing and tracing allocate lives on, and a full collection takes seconds.
# The suite's time goes into compiling small programs, which is several times quicker unoptimised.
flags = "--xla_backend_optimization_level=0"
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
if not shutil.which("nvidia-smi"):  # The CUDA plugin is then there only to compile for cards that are absent.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

import jax
import pytest

from tests import shapes
from tests.exhaustive import is_exhaustive

shapes.install()

from sdjax.core.device import compiler

compiler._PATIENCE = float("inf")  # Whether the warning about compiling came would depend on the machine.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_exhaustive, items):
        item.add_marker("exhaustive")


def pytest_collection_finish():
    """The modules and the collected tests last for the whole run, so the garbage collector can pass over them."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def quiet_again():
    """The command line raises the level for its whole process."""
    yield
    logging.getLogger("sdjax").setLevel(logging.NOTSET)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX lowers a program, whether or not a cache then has it."""
    seen = []

    def listener(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)
