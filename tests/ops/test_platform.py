import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from sdjax._cache_dir import cache_dir
from sdjax.ops import cuda, memory
from tests.helpers import ids, reference_greedy, tiny


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_starts_no_back_end_and_loads_no_torch():
    code = (
        "import sys, sdjax.cli, jax._src.xla_bridge as b; print(b.backends_are_initialized(), 'torch' in sys.modules)"
    )
    assert python(code).stdout.split() == ["False", "False"]


def test_without_a_compiler_or_torch_the_reference_runs_and_says_so_once():
    code = f"""
import sys
sys.modules["torch"] = None
from sdjax import LLM, SamplingParams
for _ in range(2):
    llm = LLM({tiny()!r}, skip_tokenizer_init=True)
(result,) = llm.generate({{"prompt_token_ids": {ids(9)}}}, SamplingParams(temperature=0, max_tokens=8))
print(result.outputs[0].token_ids)
"""
    done = python(code, CXX="no-such-compiler", JAX_PLATFORMS="cpu")
    assert done.stdout.strip() == str(reference_greedy(tiny(), ids(9), 8))
    assert done.stderr.count("could not be built") == 1


def test_a_cache_folder_is_private_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SDJAX_CACHE_DIR", str(tmp_path))
    assert cache_dir("programs").stat().st_mode & 0o077 == 0
    (tmp_path / "programs").chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        cache_dir("programs")


@pytest.mark.parametrize(
    ("limit", "in_use", "held", "driver_free", "expected"),
    [
        (80, 16, 16, 63, 72 - 16 - 2),  # gpu_memory_utilization decides
        (60, 16, 60, 19, 60 - 16 - 2),  # JAX's own limit, preallocated
        (60, 46, 60, 19, 60 - 46 - 2),  # a trainer in this process
        (80, 16, 16, 10, 10 - 2),  # another process
    ],
)
def test_the_gpu_pool_fits_in_the_tightest_limit(monkeypatch, limit, in_use, held, driver_free, expected):
    stats = {"bytes_limit": limit, "bytes_in_use": in_use, "pool_bytes": held}
    device = SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    monkeypatch.setattr(cuda, "memory", lambda ordinal: cuda.Memory(driver_free, 80, 0))
    assert memory.pool_budget(device, 0.9, weight_bytes=16, working_bytes=2) == expected


def test_an_array_comes_back_from_pinned_memory_as_it_was():
    array = memory.to_device(jax.numpy.arange(5))
    pinned = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    back = memory.to_device(pinned)
    assert (back.sharding, back.committed, back.tolist()) == (array.sharding, True, [0, 1, 2, 3, 4])


def test_the_pools_size_does_not_follow_small_changes_in_free_memory():
    """Or no program would ever be found in the compilation cache."""
    budgets = set()
    for free in (20.1e9, 20.9e9, 21.7e9):
        with mock.patch.object(memory, "_free_host_bytes", return_value=int(free)):
            budgets.add(memory.pool_budget(jax.devices("cpu")[0], 0.9, 0, 0))
    assert budgets == {2**32}
