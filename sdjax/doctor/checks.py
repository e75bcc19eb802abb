"""What `sdjax doctor` checks. A check returns a line and its figures, or raises."""

import dataclasses
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.bench.machine import measure_machine, product_seconds
from sdjax.bench.shapes import folder_for
from sdjax.bench.steps import Case, start_jax_for, step_costs
from sdjax.core.compilation.program_store import open_store
from sdjax.core.compilation.tuning import choose_tilings
from sdjax.core.runner.sizing import DoesNotFit
from sdjax.doctor import tiny
from sdjax.llm import LLM
from sdjax.models import Checkpoint
from sdjax.models.loading.kernel_cases import KERNEL_CASES, QUANTIZED, BlockShape, LayerShape
from sdjax.models.loading.kernel_check import check_kernel
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.models.specs import DeltaNetSpec
from sdjax.ops.backend import GPU_KERNELS, Backend, choose_backend
from sdjax.ops.cpu import native
from sdjax.ops.host_table import make_host_table
from sdjax.ops.quant.block_forms import COMMON_FORMS
from sdjax.ops.sharded import make_sharded
from sdjax.ops.tokenwise import SwigluClamp
from sdjax.platform import cuda, memory
from sdjax.platform.devices import default_device, is_nvidia

Result = tuple[str, dict[str, Any]]

_RECURRENCE = DeltaNetSpec(key_heads=16, value_heads=48, key_size=128, value_size=128, taps=4)
_SMALL_RECURRENCE = dataclasses.replace(_RECURRENCE, value_heads=16, key_size=24, value_size=72)
_SMALL_LAYER = LayerShape(192, 6, 2, 64, True, True, jnp.dtype("bfloat16"), 2.0, True, 48, _SMALL_RECURRENCE)
_LIKE_GPT_OSS: dict[str, Any] = {"sinks": True, "expert_bias": True, "expert_clamp": SwigluClamp(7.0, 1.702)}
_GPU_LAYERS = (
    LayerShape(4096, 32, 8, 128, False, False, jnp.dtype("bfloat16"), expert_size=768, recurrence=_RECURRENCE),
    LayerShape(896, 14, 2, 64, True, False, jnp.dtype("float16"), expert_size=512),
    LayerShape(2560, 8, 4, 256, False, True, jnp.dtype("float32"), expert_size=352),
    LayerShape(2560, 8, 2, 512, False, True, jnp.dtype("bfloat16"), 512**0.5, True, expert_size=704),
    LayerShape(5120, 24, 4, 256, False, True, jnp.dtype("bfloat16"), caches_in_fp8=True),
    LayerShape(2880, 64, 8, 64, True, False, jnp.dtype("bfloat16"), expert_size=360, **_LIKE_GPT_OSS),
)
_SMALL_LAYERS = (
    _SMALL_LAYER,
    dataclasses.replace(_SMALL_LAYER, caches_in_fp8=True),
    dataclasses.replace(_SMALL_LAYER, recurrence=None, **_LIKE_GPT_OSS),
)
_LARGE_MODEL = "Qwen3.5-27B"
# Each has the milliseconds that a bare JAX model took on an H100 80 GB, with no sampling and no engine around it.
# The most telling come first, since there may not be time for all.
_GPU_STEPS = {
    Case("Llama-3.1-8B", 1, 1, 512): 5.82,
    Case("Llama-3.1-8B", 1, 64, 512, "auto"): None,
    Case(_LARGE_MODEL, 1, 1, 512, quantization="int4"): None,
    Case(_LARGE_MODEL, 1, 64, 512, "auto", quantization="int4"): None,
    Case("Llama-3.1-8B", 1, 33, 512, "EAGLE-3-8B", depth=5): None,
    Case("Qwen2.5-3B", 1, 6, 512, "Qwen2.5-0.5B"): 7.68,
    Case("Llama-3.1-8B", 1, 64, 512): 6.99,
    Case("Llama-3.1-8B", 32, 4, 1024): 8.64,
    Case("Qwen2.5-3B", 1, 1, 512): 3.04,
    Case("Llama-3.1-8B", 1, 2048, 0): 53.7,
}
_TIMED_FORMS = ("W4A16", "NVFP4", "FP8", "Q4_K", "Q6_K")
_TIMED_ROWS = (1, 16, 64, 256)


class Skipped(Exception):
    """The check does not apply to this machine."""


class Check(NamedTuple):
    name: str
    run: Callable[[], Result]
    alone: bool = False  # It needs a process in which JAX has not started, and leaves it unfit for others.
    is_timing: bool = False  # It is left out when the run has taken too long.
    is_slow: bool = False  # It loads and compiles a large model, so it may take longer before it counts as hung.


def checks_for(on_gpu: bool) -> list[Check]:
    """Returns the checks for a CPU or an accelerator, in the order in which they run."""
    checks = [] if on_gpu else [Check("CPU kernels", cpu_kernels)]
    checks.append(Check("kernel: matrix product", matrix_product))
    layers = _GPU_LAYERS if on_gpu else _SMALL_LAYERS
    checks += [Check(f"kernel: {name}", partial(kernel, name, "auto", layers)) for name in KERNEL_CASES]
    checks.append(Check(f"kernel: {QUANTIZED}", partial(quantized_kernel, "auto", 1056)))
    if not on_gpu and importlib.util.find_spec("triton"):
        interpreted = {name: partial(kernel, name, GPU_KERNELS, [_SMALL_LAYER]) for name in KERNEL_CASES}
        interpreted[QUANTIZED] = partial(quantized_kernel, GPU_KERNELS, 96, ["Q4_K"])
        checks += [Check(f"interpreted GPU kernel: {name}", run) for name, run in interpreted.items()]
    checks += [
        Check("engine: no drafts", partial(engine, on_gpu, "bfloat16", None)),
        Check("engine: a draft model's trees", partial(engine, on_gpu, "float32", "trees")),
        Check('engine: "auto"', partial(engine, on_gpu, "bfloat16", "auto")),
        Check("engine: experts and sliding windows", partial(engine, on_gpu, "float32", "auto", tiny.MIXED)),
        Check("engine: recurrent layers", partial(engine, on_gpu, "float32", "auto", tiny.HYBRID)),
        Check("engine: 4-bit weights and an fp8 cache", partial(quantized_engine, on_gpu)),
        Check("sleep and wake", partial(sleep_and_wake, on_gpu), alone=on_gpu),
        Check("speed: quantised products", partial(quantized_speed, on_gpu), is_timing=True),
    ]
    if on_gpu:
        checks.append(Check("embedding on the host", host_embedding))
        checks.append(Check("memory", partial(largest_step, "Llama-3.1-8B", speculative_config="auto")))
        checks.append(Check("tilings", partial(tilings, _LARGE_MODEL, "int4")))
        for case in _GPU_STEPS:
            is_slow = case.model == _LARGE_MODEL
            checks.append(Check(f"step: {case}", partial(step_cost, case), is_timing=True, is_slow=is_slow))
    return checks


def device() -> Result:
    """Describes the default device, and fails if JAX overlooks an NVIDIA GPU."""
    found, backend = default_device(), choose_backend()
    if backend.on_cpu and cuda.gpu_count() and not os.environ.get("JAX_PLATFORMS"):
        raise RuntimeError("this machine has an NVIDIA GPU, but JAX does not use it; run `pip install 'sdjax[cuda]'`")
    details: dict[str, Any] = {"platform": found.platform, "kind": found.device_kind, "count": jax.local_device_count()}
    details |= {"runtime": found.client.platform_version, "kernels": backend.kernels}
    if backend.arch:
        details |= dataclasses.asdict(backend.arch)
    if driver := memory.at_driver(found):
        details["memory_bytes"] = driver.total
    return f"{details['count']} x {found.device_kind}, with the {backend.kernels} kernels", details


DEVICE = Check("device", device)


def cpu_kernels() -> Result:
    """Says which builds are installed, and fails if the best that suits this CPU does not load."""
    installed = native.installed()
    if not installed:
        raise Skipped(native.NOT_INSTALLED)
    best = next(name for name in native.preferred() if name in installed)
    if not native.load(best):
        raise RuntimeError(f"the {best} kernels cannot be loaded; install sdjax again")
    return f"built for {', '.join(installed)}; this CPU runs {best}", {"installed": installed}


def matrix_product() -> Result:
    """Compares the product of one row and of several with float64."""
    backend, errors = choose_backend(), {}
    rng = np.random.default_rng(0)
    for kind, allowed in {"float32": 1e-4, "bfloat16": 2e-2, "int8": 4e-2}.items():
        dtype = jnp.dtype("bfloat16" if kind == "int8" else kind)
        weight = rng.normal(size=(384, 1024)).astype(dtype)
        matrix = make_sharded([weight], dtype, backend, quantized=kind == "int8", by_inputs=False)
        multiply = jax.jit(lambda matrix, x: matrix.apply_unsummed(x, None, backend).sum(0))
        for rows in (1, 20):
            x = rng.normal(size=(rows, 1024)).astype(backend.activation_dtype(dtype))
            expected = x.astype(np.float64) @ weight.astype(np.float64).T
            error = float(np.abs(np.asarray(multiply(matrix, x)) - expected).max() / np.abs(expected).max())
            if not error <= allowed:
                raise ArithmeticError(f"{rows} rows in {kind} differ from float64 by {error:.2g}")
            errors[f"{kind}, {rows} rows"] = error
    return f"within {max(errors.values()):.1g} of float64", errors


def host_embedding() -> Result:
    """Has the device look rows up in the host's memory, as it does when its own is short."""
    rng = np.random.default_rng(0)
    weight, rows = rng.normal(size=(4096, 1024)).astype(jnp.bfloat16), rng.integers(0, 4096, 256)
    table = make_host_table(weight, weight.dtype, choose_backend().placement(), quantized=False)
    if not np.array_equal(jax.jit(type(table).take)(table, rows), weight[rows]):
        raise ArithmeticError("the rows differ; state a max_model_len that fits with the embedding on the device")
    return "the device reads its rows in place", {}


def kernel(name: str, kernels: str, layers: Sequence[LayerShape]) -> Result:
    """Compares one kernel with the reference, at each of these layers that uses it."""
    return _compare(name, kernels, {str(layer): layer for layer in layers if layer.uses(name)})


def quantized_kernel(kernels: str, inputs: int, forms: Sequence[str] = tuple(COMMON_FORMS)) -> Result:
    """Compares the products of these forms of weights with the reference."""
    shapes = {name: BlockShape(COMMON_FORMS[name], inputs, jnp.dtype("bfloat16"), has_experts=True) for name in forms}
    summary, errors = _compare(QUANTIZED, kernels, shapes)
    return f"{summary}, for {', '.join(forms)}", errors


def _compare(name: str, kernels: str, shapes: Mapping[str, LayerShape | BlockShape]) -> Result:
    backend, errors = _backend_with(kernels), {}
    for label, shape in shapes.items():
        try:
            errors[label] = check_kernel(name, shape, backend)
        except Exception as error:
            raise RuntimeError(f"with {label}, {error}") from error
    return f"within {max(errors.values()):.1g} of the reference", errors


def _backend_with(kernels: str) -> Backend:
    """Returns a backend that has kernels to check. Only on an NVIDIA GPU is it a failure that there are none."""
    backend = choose_backend(kernels)
    if backend.table.operations:
        return backend
    if kernels == "auto" and (backend.before_ampere or not is_nvidia(default_device())):
        raise Skipped("there are no kernels to check")
    raise RuntimeError("the Triton kernels cannot be loaded; run `pip install 'sdjax[cuda]'`")


def quantized_speed(on_gpu: bool) -> Result:
    """Times quantised products against bfloat16.

    The matrices have an 8B model's width, and together they are too large for any cache.
    """
    start_jax_for({})
    backend, dtype = choose_backend(), jnp.dtype("bfloat16")
    copies = 32 if on_gpu else 8
    weights = {name: COMMON_FORMS[name].random(8192, 4096) for name in _TIMED_FORMS}
    speedups: dict[str, Any] = {}
    plain = product_seconds(np.ones((8192, 4096), dtype), copies, dtype, backend, _TIMED_ROWS)
    for name, weight in weights.items():
        seconds = product_seconds(weight, copies, dtype, backend, _TIMED_ROWS)
        speedups[name] = {rows: round(plain[rows] / seconds[rows], 2) for rows in _TIMED_ROWS}
    figures = "; ".join(f"{name} {', '.join(map(str, own.values()))}" for name, own in speedups.items())
    summary = f"times the speed of bfloat16 at {', '.join(map(str, _TIMED_ROWS))} rows: {figures}"
    return summary, {"bfloat16_ms": {rows: 1e3 * one for rows, one in plain.items()}, "speedups": speedups}


def quantized_engine(on_gpu: bool) -> Result:
    """Checks that drafts do not change a quantised model's text. In float32, rounding is too small to do so."""
    options = {"dtype": "float32", "quantization": "int4", "kv_cache_dtype": "fp8"}
    with tempfile.TemporaryDirectory() as scratch:
        target = tiny.write_checkpoint(Path(scratch))
        config = {"model": target, "num_speculative_tokens": 3, "quantization": "int4"}
        with tiny.start(target, on_gpu, speculative_config=config, **options) as llm:
            _check_kernels_run(llm)
            tiny.check_seed(llm)
            stats = llm.spec_stats()
    if stats.num_accepted_tokens < 0.8 * stats.num_draft_tokens or not stats.num_draft_tokens:
        raise RuntimeError(f"the model accepted {stats.num_accepted_tokens} of its own {stats.num_draft_tokens} drafts")
    details = {"drafted": stats.num_draft_tokens, "accepted": stats.num_accepted_tokens}
    return "the same text with drafts as without", details


def _check_kernels_run(llm: LLM) -> None:
    if disabled := sorted(llm.llm_engine.info.disabled_kernels):
        raise RuntimeError(f"a kernel failed its check at start-up, so the reference runs for {', '.join(disabled)}")


def engine(on_gpu: bool, dtype: str, drafts: str | None, fields: dict[str, Any] = tiny.LLAMA) -> Result:
    """Checks a tiny model's greedy text against the reference, and that some drafts are accepted."""
    with tempfile.TemporaryDirectory() as scratch:
        target = tiny.write_checkpoint(Path(scratch, "target"), fields=fields)
        config: Any = drafts
        if drafts == "trees":
            drafter = tiny.write_checkpoint(Path(scratch, "drafter"), noise=0.1)
            config = {"model": drafter, "num_speculative_tokens": 3, "num_tree_nodes": 7}
        with tiny.start(target, on_gpu, dtype=dtype, speculative_config=config) as llm:
            _check_kernels_run(llm)
            shortfall = tiny.check_greedy(llm, target, dtype)
            if dtype == "float32":  # In 16 bits, rounding may change a token.
                tiny.check_seed(llm)
            stats = llm.spec_stats()
    if drafts and not stats.num_accepted_tokens:
        raise RuntimeError(f"none of {stats.num_draft_tokens} draft tokens was accepted")
    details = {"shortfall": shortfall, "drafted": stats.num_draft_tokens, "accepted": stats.num_accepted_tokens}
    summary = f"the reference's tokens in {dtype}"
    if drafts:
        summary += f", and {stats.num_accepted_tokens} of {stats.num_draft_tokens} draft tokens accepted"
    return summary, details


def sleep_and_wake(on_gpu: bool) -> Result:
    """Checks the text before and after a sleep, and that NVIDIA's driver gets the memory back."""
    with tempfile.TemporaryDirectory() as scratch:
        target = tiny.write_checkpoint(Path(scratch))
        with tiny.start(target, on_gpu, dtype="bfloat16", enable_sleep_mode=True, num_gpu_blocks_override=2**14) as llm:
            tiny.check_greedy(llm, target, "bfloat16")
            held, free_before = llm.llm_engine.memory_use().state_bytes, _free_at_driver()
            started = time.perf_counter()
            llm.sleep(level=1)
            asleep, returned = time.perf_counter(), _free_at_driver() - free_before
            llm.wake_up()
            details = {"sleep_seconds": asleep - started, "wake_seconds": time.perf_counter() - asleep}
            tiny.check_greedy(llm, target, "bfloat16")
    if not is_nvidia(default_device()):
        return "the reference's tokens before and after", details
    summary = f"{returned / 1e6:.0f} MB went back to the driver, of {held / 1e6:.0f} MB that the engine held"
    if returned < 0.8 * held:
        raise RuntimeError(f"only {summary}")
    return summary, details | {"held_bytes": held, "returned_bytes": returned}


def largest_step(model: str, **options: Any) -> Result:
    """Runs the step that needs the most memory, beside a KV cache that takes all that it is allowed."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            llm = LLM(folder_for(model, Path(scratch)), load_format="dummy", skip_tokenizer_init=True, **options)
        except DoesNotFit as error:
            raise Skipped(f"{model} does not fit this card") from error
        with llm:
            llm.llm_engine.run_largest_dummy_step()
            peak = llm.llm_engine.memory_use().peak_bytes
    tokens = llm.llm_engine.info.kv_cache_tokens
    rows = llm.llm_engine.info.max_num_seqs
    summary = f"{model} gets {tokens:,} KV tokens and {rows} rows, and its largest step runs beside them"
    return summary, {"kv_cache_tokens": tokens, "max_num_seqs": rows, "peak_bytes": peak}


def tilings(model: str, quantization: str) -> Result:
    """Reports the tilings that this card chooses for a model, and times them if it has not yet done so."""
    start_jax_for({})
    with tempfile.TemporaryDirectory() as scratch:
        files = Checkpoint(folder_for(model, Path(scratch)))
        outline = load_decoder(
            files, files.config(), jnp.dtype("bfloat16"), choose_backend(), SHAPES_ONLY, quantization
        )
    winners = choose_tilings(outline, False, open_store())
    if not winners:
        raise Skipped("tilings are timed only for the Triton kernels, and only if compiled programs are kept")
    faster = [f"{one.name}: {one.tiling}, {one.speedup} times as fast" for one in winners if not one.is_default]
    summary = f"of {len(winners)} kernels of {model}, {len(faster)} have a better tiling than their default"
    return "; ".join([summary, *faster]), {one.name: one._asdict() for one in winners}


def step_cost(case: Case) -> Result:
    """Times one step, and compares it with the least that the machine's limits allow."""
    start_jax_for({})
    machine = _machine()
    try:
        (cost,) = step_costs([case], machine)
    except DoesNotFit as error:
        raise Skipped("it does not fit this card") from error
    details = {"ms": 1e3 * cost.seconds, "floor_ms": 1e3 * cost.floor_seconds, **dataclasses.asdict(machine)}
    summary = f"{details['ms']:.2f} ms, over a floor of {details['floor_ms']:.2f} ms"
    if case.draft == "auto":
        summary += f", with {cost.drafted:.0f} nodes to a draft"
        details["nodes"] = cost.drafted
    if "H100" in default_device().device_kind and (bare := _GPU_STEPS.get(case)):
        summary += f"; a bare model takes {bare} ms on an H100"
        details["bare_model_ms"] = bare
    return summary, details


_machine = cache(measure_machine)


def _free_at_driver() -> int:
    driver = memory.at_driver(default_device())
    return driver.free if driver else 0
