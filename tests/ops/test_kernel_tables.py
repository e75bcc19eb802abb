"""Back ends that are added from outside the package, and platforms that have none."""

import dataclasses
import logging
import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from sdjax.core.compilation.program_keys import CannotBeKeyed, digest
from sdjax.models import load_model
from sdjax.models.loading.kernel_cases import KERNEL_CASES, QUANTIZED
from sdjax.models.loading.kernel_check import OPERATIONS_OF
from sdjax.ops import backend as backends
from sdjax.ops.backend import Backend, KernelTable, aot_backend, choose_backend, register_kernels
from sdjax.ops.dispatch import OPERATIONS, TABLES
from sdjax.ops.experts import expert_product
from sdjax.ops.norm import add_and_norm
from sdjax.ops.quant.block_matrix import block_matrices, block_product, largest_operand
from sdjax.platform import allocator, cuda, memory
from sdjax.platform.gpu_specs import GPU_SPECS
from tests.support.helpers import generate, greedy, ids, reference_greedy, small_llm, tiny

quick = pytest.mark.quick


@pytest.fixture(autouse=True)
def forget_tables():
    before = set(TABLES)
    yield
    for name in TABLES.keys() - before:
        del TABLES[name]


def test_a_table_of_one_operation_runs_a_model_and_the_rest_is_the_reference():
    widths = set()

    def gated_by_tanh(activation, gate, up, backend):
        widths.add(gate.shape[-1])
        return gate * (1 + jnp.tanh(gate / 2)) / 2 * up

    register_kernels(KernelTable("tanh", {"gated": gated_by_tanh}))
    llm = small_llm(tiny(), kernels="tanh")
    assert generate(llm, [ids(9)], greedy(8)) == [reference_greedy(tiny(), ids(9), 8)]
    assert (llm.llm_engine.info.kernels, widths) == ("tanh", {96})


def test_a_wrong_kernel_of_a_new_table_is_found_as_a_model_loads(caplog):
    register_kernels(KernelTable("no norm", {"add_and_norm": lambda x, update, weight, offset, eps, backend: (x, x)}))
    assert not load_model(tiny(), kernels="no norm").backend.has_kernel("add_and_norm")
    assert "add and norm kernel failed its check" in caplog.text


def refuse(*arguments, **keywords):
    raise RuntimeError("too much shared memory")


@pytest.mark.parametrize(
    ("wrong", "case", "left"),
    [
        ("expert_product", "experts", {"block_product", "add_and_norm"}),
        ("block_product", "quantised product", {"add_and_norm"}),
    ],
)
def test_quantised_matrices_keep_their_kernel_unless_it_is_the_one_that_failed(wrong, case, left, caplog):
    sound = {one.__name__: one.__wrapped__ for one in (add_and_norm, block_product, expert_product)}
    register_kernels(KernelTable(f"wrong {wrong}", sound | {wrong: refuse}))
    model = load_model(tiny("qwen3_moe"), kernels=f"wrong {wrong}", quantization="int4")
    assert set(filter(model.backend.has_kernel, sound)) == left
    assert {matrix.backend for matrix in block_matrices(model)} == {model.backend}
    assert re.findall("The (.*) kernel failed", caplog.text) == [case]
    # The reference decodes a whole matrix, for which the engine has to keep room.
    assert (largest_operand(block_matrices(model)) == 0) == ("block_product" in left)


@quick
def test_every_triton_kernel_has_a_case_that_can_disable_it():
    assert OPERATIONS_OF.keys() == {*KERNEL_CASES, QUANTIZED}
    covered = set().union(*OPERATIONS_OF.values())
    assert TABLES["triton"].operations.keys() <= covered <= OPERATIONS


@quick
@pytest.mark.parametrize(
    ("name", "operation", "message"),
    [("mine", "gate", "'gate' is no operation.* gated,"), ("avx2", "gated", "already"), ("auto", "gated", "already")],
)
def test_a_table_with_a_taken_name_or_an_unknown_operation_is_refused(name, operation, message):
    with pytest.raises(ValueError, match=message):
        register_kernels(KernelTable(name, {operation: print}))


@quick
def test_no_two_tables_share_a_key_even_under_one_name():
    own = [Backend("cpu", name) for name in TABLES]
    own.append(Backend("cpu", "triton").without(["attention"]))
    assert len(set(own)) == len(set(map(digest, own))) == len(TABLES) + 1
    assert pickle.loads(pickle.dumps(own)) == own
    keys = set()
    for operations in ({}, {"gated": TABLES["avx2"].operations["gated"]}):  # Each could be another process's.
        register_kernels(KernelTable("mine", operations))
        keys.add(digest(Backend("cpu", "mine")))
        del TABLES["mine"]
    assert len(keys) == 2
    register_kernels(KernelTable("mine", {"gated": lambda *arguments: None}))
    with pytest.raises(CannotBeKeyed):  # Its programs are then found by their code.
        digest(Backend("cpu", "mine"))


@quick
@pytest.mark.parametrize(
    ("platform", "version"), [("tpu", "PJRT C API\nTFRT TPU v5"), ("gpu", "PJRT C API\nrocm 60342"), ("METAL", "metal")]
)
def test_another_platform_gets_the_reference_and_never_meets_cuda(platform, version, monkeypatch, caplog):
    @dataclasses.dataclass(frozen=True)
    class Device:
        platform: str
        device_kind = "some accelerator"
        local_hardware_id = 0
        client = SimpleNamespace(platform_version=version)

        def memory_stats(self):
            return {"bytes_limit": 80, "bytes_in_use": 16}

    device = Device(platform)
    monkeypatch.setattr(backends, "default_device", lambda: device)
    monkeypatch.setattr(cuda, "_call", lambda name, *arguments: pytest.fail(f"{name} was called"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    with caplog.at_level(logging.INFO):
        assert choose_backend() == Backend(platform, "reference")
        assert memory.room([device], 0.9, weight_bytes=16).bytes == 64
        allocator.keep_freed_memory(device)
        memory.release(device)
    assert not caplog.text
    assert choose_backend("triton") == Backend(platform, "reference")
    assert "do not run on some accelerator" in caplog.text and "cuda" not in caplog.text.lower()
    with pytest.raises(ValueError, match="cannot run on this machine"):
        choose_backend("portable")


@quick
def test_a_gpu_that_is_not_there_takes_no_cpu_build():
    arch = GPU_SPECS["h100"].arch
    assert aot_backend("auto", arch) == Backend("gpu", "triton", arch=arch)
    assert not aot_backend("reference", arch).has_kernel("attention")
    with pytest.raises(ValueError, match=r"on a GPU.*not 'avx2'"):
        aot_backend("avx2", arch)


def test_triton_is_not_imported_until_a_kernel_is_traced():
    code = """
import sys
from sdjax.ops.backend import aot_backend, choose_backend
from sdjax.platform.gpu_specs import GPU_SPECS
choose_backend("reference")
print(aot_backend("auto", GPU_SPECS["h100"].arch).has_kernel("attention"), "triton" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
