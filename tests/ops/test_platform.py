import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import psutil
import pytest
from jax.sharding import SingleDeviceSharding

from sdjax._utils.cache_dir import cache_dir
from sdjax.core.runner.weights import Weights
from sdjax.ops.cpu import native
from sdjax.platform import allocator, cuda, memory, processor
from tests.support.helpers import backend_or_skip, ids, reference_greedy, tiny

CUDA = SimpleNamespace(platform_version="PJRT C API\ncuda 12090")


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_importing_starts_no_back_end_and_loads_no_torch():
    code = (
        "import sys, sdjax.cli, jax._src.xla_bridge as b; print(b.backends_are_initialized(), 'torch' in sys.modules)"
    )
    assert python(code, PYTHONPATH="").stdout.split() == ["False", "False"]


@pytest.mark.matrix
def test_without_kernels_or_torch_the_reference_runs_and_says_so_once():
    code = f"""
import sys
sys.modules["torch"] = sys.modules["sdjax_kernels"] = None
from sdjax import LLM, SamplingParams
for _ in range(2):
    llm = LLM({tiny()!r}, skip_tokenizer_init=True)
(result,) = llm.generate({{"prompt_token_ids": {ids(9)}}}, SamplingParams(temperature=0, max_tokens=8))
print(result.outputs[0].token_ids)
"""
    done = python(code, JAX_PLATFORMS="cpu")
    assert done.stdout.strip() == str(reference_greedy(tiny(), ids(9), 8))
    assert done.stderr.count("without its CPU kernels") == 1


@pytest.mark.matrix
def test_the_cpu_kernels_pass_their_tests_on_several_threads():
    """The suite's own processes have one thread, and the count is fixed when the kernels load."""
    files = [str(Path(__file__).with_name(name)) for name in ("test_linear.py", "test_attention.py")]
    chosen = backend_or_skip(native.preferred()[0]).kernels
    code = f"import pytest; raise SystemExit(pytest.main(['-q', '-k', {chosen!r}, *{files}]))"
    assert " passed" in python(code, SDJAX_NUM_THREADS="3", PYTHONPATH="").stdout


@pytest.mark.parametrize("name", ["simd.h", "block_kernels.cc"])
def test_kernels_are_refused_once_a_source_has_changed(name, tmp_path, monkeypatch):
    backend_or_skip("portable")
    monkeypatch.setattr(native, "_SOURCES", shutil.copytree(native._SOURCES, tmp_path / "ops"))
    native._check_sources(native._folder())
    with (tmp_path / "ops" / name).open("a") as source:
        source.write("// an edit\n")
    with pytest.raises(RuntimeError, match=f"{name} has changed .* `make install`"):
        native.load.__wrapped__("portable")


def test_a_library_that_does_not_load_is_named_and_passed_over(tmp_path, monkeypatch, caplog):
    (tmp_path / "sources.sha256").touch()
    (tmp_path / "kernels_avx2.so").write_text("not a library")
    monkeypatch.setattr(native, "_folder", lambda: tmp_path)
    assert native.installed() == ["avx2"]
    assert native.load.__wrapped__("avx512") is None and not caplog.text  # An older compiler leaves it out.
    assert native.load.__wrapped__("avx2") is None
    assert "avx2 CPU kernels cannot be loaded" in caplog.text


@pytest.mark.parametrize(
    ("vendor", "features", "expected"),
    [
        ("AuthenticAMD", "avx512_bf16", ["avx512_bf16", "avx512", "avx2", "portable"]),
        ("GenuineIntel", "avx512_bf16", ["avx512", "avx2", "portable"]),
        ("AuthenticAMD", "avx2", ["avx2", "portable"]),
        ("ARM", "neon_bf16", ["neon_bf16", "neon_dot", "portable"]),
        ("ARM", "neon_dot", ["neon_dot", "portable"]),
        ("", "portable", ["portable"]),
    ],
)
def test_a_cpu_is_offered_only_the_builds_that_it_can_run(vendor, features, expected, monkeypatch):
    cpu = processor.Processor(vendor, frozenset(native.INSTRUCTION_SETS[features]))
    monkeypatch.setattr(processor, "detect", lambda: cpu)
    assert native.preferred() == expected


@pytest.mark.parametrize(("has_bf16", "best"), [(0, "neon_dot"), (1, "neon_bf16")])
def test_an_apple_processors_features_are_read_from_sysctl(has_bf16, best, monkeypatch):
    features = {"FEAT_DotProd": 1, "FEAT_I8MM": has_bf16, "FEAT_BF16": has_bf16, "FEAT_EBF16": 0}
    listed = "".join(f"hw.optional.arm.{name}: {value}\n" for name, value in features.items())
    monkeypatch.setattr(processor, "detected_info", lambda: SimpleNamespace(vendor="Apple", features=set()))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listed))
    monkeypatch.setattr(processor, "detect", processor.detect.__wrapped__)
    assert native.preferred()[0] == best


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="the reference is Linux's own list")
def test_the_builds_that_are_offered_follow_the_operating_systems_list_of_features():
    words = set(Path("/proc/cpuinfo").read_text().split())
    assert native.supported() == [name for name, needs in native.INSTRUCTION_SETS.items() if words.issuperset(needs)]
    assert (processor.detect().vendor == "AuthenticAMD") == ("AuthenticAMD" in words)


def test_a_cache_folder_is_private_or_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SDJAX_CACHE_DIR", str(tmp_path))
    assert cache_dir("programs").stat().st_mode & 0o077 == 0
    (tmp_path / "programs").chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        cache_dir("programs")


@pytest.mark.parametrize(
    ("limit", "in_use", "held", "driver_free", "expected", "named"),
    [
        (80, 16, 16, 63, 72 - 16, "gpu_memory_utilization=0.9"),
        (72, 16, 72, 7, 72 - 16, "gpu_memory_utilization=0.9"),  # JAX has been given the same share.
        (60, 16, 60, 19, 60 - 16, "XLA_CLIENT_MEM_FRACTION"),  # JAX had started with its own.
        (60, 46, 60, 19, 60 - 46, "XLA_CLIENT_MEM_FRACTION"),  # A trainer shares the process.
        (80, 16, 16, 10, 9, "other programs"),  # The driver keeps 1.
        (72, 16, 72, 0, 72 - 16, "gpu_memory_utilization=0.9"),  # What JAX holds already is of no use to the driver.
    ],
)
def test_a_gpu_offers_its_tightest_limit_and_names_it(monkeypatch, limit, in_use, held, driver_free, expected, named):
    stats = {"bytes_limit": limit, "bytes_in_use": in_use, "pool_bytes": held}
    device = SimpleNamespace(platform="gpu", client=CUDA, local_hardware_id=0, memory_stats=lambda: stats)
    monkeypatch.setattr(cuda, "memory", lambda ordinal: cuda.Memory(driver_free, 80, 0))
    monkeypatch.setattr(cuda, "DRIVER_RESERVE", 1)
    room = memory.room([device], 0.9, weight_bytes=16)
    assert room.bytes == expected
    assert named in room.limit


@pytest.mark.parametrize(
    ("before", "utilization", "added"),
    [
        ({}, 0.9, {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
        ({}, 0.75, {}),
        ({}, 0.3, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, 0.3, {}),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.9, {}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.9, {}),
    ],
)
def test_on_an_idle_card_jaxs_limit_is_raised_but_never_lowered_nor_set_twice(before, utilization, added, monkeypatch):
    seen = []
    monkeypatch.setattr(allocator, "_ordinals", list)
    monkeypatch.setattr(allocator, "_started_with", {})
    monkeypatch.setattr(allocator, "has_started", lambda: bool(seen))
    monkeypatch.setattr(jax, "devices", lambda: seen.append(dict(os.environ)))
    with mock.patch.dict(os.environ, before, clear=True):
        allocator.start_jax(utilization, sleeps=False)
        allocator.start_jax(0.99, sleeps=True)
        assert seen == [before | added]
        assert os.environ == before


@pytest.mark.parametrize(
    ("before", "utilization", "gpus", "share"),
    [
        ({}, 0.9, 1, "0.9"),  # The second card is not the engine's.
        ({}, 0.9, 2, "0.623"),
        ({}, 0.3, 2, "0.623"),  # JAX's pool doubles as it grows, up to its limit.
        ({}, 0.9, 3, "0.001"),
        ({"JAX_CUDA_VISIBLE_DEVICES": "1,2"}, 0.9, 1, "0.623"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.8"}, 0.9, 2, "0.8"),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}, 0.9, 2, "0.9"),  # It takes only what arrays need.
    ],
)
def test_jaxs_limit_is_lowered_to_what_the_fullest_card_can_spare(before, utilization, gpus, share, monkeypatch):
    seen, free_mib = [], [9900, 7000, 500]
    monkeypatch.setattr(cuda, "gpu_count", lambda: 3)
    monkeypatch.setattr(cuda, "memory", lambda ordinal: cuda.Memory(free_mib[ordinal] << 20, 9990 << 20, 0))
    monkeypatch.setattr(allocator, "_may_use_cuda", lambda: True)
    monkeypatch.setattr(allocator, "_started_with", {})
    monkeypatch.setattr(allocator, "_share_was_lowered", False)
    monkeypatch.setattr(allocator, "has_started", lambda: False)
    monkeypatch.setattr(jax, "devices", lambda: seen.append(os.environ["XLA_CLIENT_MEM_FRACTION"]))
    with mock.patch.dict(os.environ, before, clear=True):
        allocator.start_jax(utilization, sleeps=False, gpus=gpus)
    assert seen == [share]
    assert ("free when JAX started" in allocator.limit_name()) == (float(share) < 0.75)


@pytest.mark.parametrize(("free_mib", "lines"), [(24, 1), (700, 0)])
def test_a_driver_that_has_lost_its_reserve_gets_a_log_line(free_mib, lines, monkeypatch, caplog):
    monkeypatch.setattr(memory, "at_driver", lambda device: cuda.Memory(free_mib << 20, 24_100 << 20, 0))
    memory.warn_if_driver_is_short(jax.devices())
    assert caplog.text.count(f"Only {free_mib} MiB") == lines


def test_an_engine_sets_the_allocator_up_before_anything_starts_jax():
    code = f"""
import os
from jax._src import xla_bridge
from sdjax import LLM
from sdjax.platform import allocator
for name in [name for name in os.environ if name.startswith(("XLA_PYTHON", "XLA_CLIENT"))]:
    del os.environ[name]
start, seen = xla_bridge._init_backend, []
xla_bridge._init_backend = lambda platform: seen.append(dict(os.environ)) or start(platform)
LLM({tiny()!r}, skip_tokenizer_init=True, gpu_memory_utilization=0.85, enable_sleep_mode=True)
print(*(seen[0]["XLA_" + name] for name in ("CLIENT_MEM_FRACTION", "PYTHON_CLIENT_ALLOCATOR")))
print(seen[0]["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"], allocator._kind())
assert not any(name.startswith(("XLA_PYTHON", "XLA_CLIENT", "XLA_PJRT")) for name in os.environ)
"""
    fraction, kind, pinned, remembered = python(code).stdout.split()
    assert remembered == "cuda_async"
    assert (fraction, kind) == ("0.85", "cuda_async")
    assert int(pinned) * 2**30 >= psutil.virtual_memory().total


def test_the_driver_is_told_to_keep_the_memory_that_steps_free(monkeypatch):
    calls = {}
    monkeypatch.setattr(cuda, "_call", lambda name, *arguments: calls.setdefault(name, arguments))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    allocator.keep_freed_memory(SimpleNamespace(platform="gpu", client=CUDA, local_hardware_id=0))
    _, attribute, threshold = calls["cuMemPoolSetAttribute"]
    assert (attribute, threshold._obj.value) == (4, 2**64 - 1)


@pytest.mark.parametrize("refusal", [jax.errors.JaxRuntimeError, ValueError])
def test_weights_that_cannot_be_pinned_go_to_ordinary_memory_after_one_refusal(refusal):
    device = jax.devices()[0]
    weights = Weights(lambda: [jax.numpy.arange(3) + i for i in range(4)], device, SingleDeviceSharding(device))
    weights._device = SimpleNamespace(platform="gpu")
    answers = [jax.numpy.arange(3) + 3, refusal("RESOURCE_EXHAUSTED")]
    with mock.patch.object(jax, "device_put", side_effect=answers) as device_put:
        weights.offload()
    assert device_put.call_count == 2
    assert [isinstance(array, np.ndarray) for array in weights._stored] == [True, True, True, False]
    weights.restore()
    assert [int(array[0]) for array in weights.arrays] == [0, 1, 2, 3]


def test_an_array_comes_back_from_pinned_memory_as_it_was():
    array = memory.to_device(jax.numpy.arange(5))
    back = memory.to_device(memory.pinned(array))
    assert (back.sharding, back.committed, back.tolist()) == (array.sharding, True, [0, 1, 2, 3, 4])


def test_the_pools_size_does_not_follow_small_changes_in_free_memory():
    """Or no program would ever be found in the compilation cache."""
    budgets = set()
    for free in (20.1e9, 20.9e9, 21.7e9):
        with mock.patch.object(memory.host_limits, "free_bytes", return_value=int(free)):
            budgets.add(memory.room(jax.devices("cpu")[:1], 0.9, 0).bytes)
    assert budgets == {2**32}
