"""Starts engines on the stand-in driver and reports on them. These functions run in its process."""

import logging.handlers
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from sdjax import LLM
from sdjax.core.compilation import tuning
from sdjax.core.compilation.executables import Program
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.models.loading import kernel_check
from sdjax.platform import memory
from tests.support.stand_in_driver.child import free_mib, launches_of, set_used_mib


def sampled_steps(requests, **options):
    """Reports the launches of a decode step with drafts, top-k and top-p, for each of these numbers of requests."""
    llm, report = _start(**options)
    report["steps"] = {count: _step(llm, count) for count in requests}
    return report | {"free_mib": free_mib()}


def sleep_and_wake(others_mib, **options):
    """Reports the free memory through a sleep, and then beside other programs that hold each of `others_mib`."""
    llm, report = _start(enable_sleep_mode=True, **options)
    weights = _weights(llm)
    report["free_mib"] = {"started": free_mib()}
    asleep = []
    for _ in range(20):  # XLA frees on a thread of its own, so a single sleep may be lucky.
        llm.sleep()
        asleep.append(free_mib())
        llm.wake_up()
    report["free_mib"]["asleep"] = min(asleep)
    report["free_mib"]["awake"] = free_mib()
    report["keeps_weights"] = _weights(llm) == weights
    llm.sleep()
    report["free_mib_when_full"] = {used: _free_when_full(used) for used in others_mib}
    return report


def embedding_on_host(**options):
    """Reports on an engine whose card has no room for its embedding, through a step, an update and a sleep."""
    before = free_mib()
    llm, report = _start(enable_sleep_mode=True, **options)
    runner = _runner(llm)
    report["taken_mib"] = before - free_mib()
    report["launches"] = _step(llm, 1)["launches"]

    shape = runner.target.abstract.embed_tokens.matrix.rows.shape
    values = np.resize(np.arange(251).astype(jnp.bfloat16), shape)
    llm.update_weights({"model.embed_tokens.weight": values})
    llm.sleep()
    llm.wake_up()
    table = runner.target.model().embed_tokens.matrix.rows
    report["keeps_values"] = table.dtype == jnp.bfloat16 and np.array_equal(table, values)
    report["launches_after"] = _step(llm, 1)["launches"]
    return report | {
        "mapped_mib": runner.target.mapped_bytes / 2**20,
        "device_mib": (runner.target.nbytes + runner.drafter.nbytes + runner.state_bytes) / 2**20,
    }


def plain_step(**options):
    """Reports on an engine whose start-up check is left on, and that has run one step."""
    llm, report = _start(skips_check=False, **options)
    runner = _runner(llm)
    runner.dummy_run(DummyRun(runner.buckets.fused_shape_for(1, 1, False, False, None)))
    runner.wait()
    return report | {"imports_triton": "sdjax.ops.triton.launch" in sys.modules}


def tuned_step(**options):
    """Reports the tilings of an engine in 4 bits, on a card where the third tiling of one trial is the fastest."""
    seconds, trials_for, programs = tuning._seconds, tuning.trials_for, []

    def rigged(program, operands):
        seconds(program, operands)
        programs.extend({program} - set(programs))
        return 1 if programs.index(program) == 2 else 2

    tuning._seconds, tuning._LEAST_MODEL_BYTES = rigged, 0
    tuning.trials_for = lambda *arguments: trials_for(*arguments)[:1]
    tuning.check_kernel = lambda *arguments: 0
    llm, _ = _start(quantization="int4", max_num_seqs=16, max_model_len=512, **options)
    runner = _runner(llm)

    def step():
        runner.dummy_run(DummyRun(runner.buckets.fused_shape_for(16, 16, False, False, None)))
        runner.wait()

    step()
    return {"timed": len(programs), "tilings": runner.programs.target.backend.tilings, "launches": launches_of(step)}


def _start(skips_check=True, **options):
    """Returns an engine whose KV cache is allocated, and a report of its choices."""
    warnings = logging.handlers.BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("sdjax").addHandler(warnings)
    if skips_check:  # Kernels that do nothing would fail it.
        kernel_check._passes = lambda *arguments: True
    llm = LLM(load_format="dummy", skip_tokenizer_init=True, **options)
    runner, info = _runner(llm), llm.llm_engine.info
    runner.wait()
    return llm, {
        "dtype": runner.programs.target.dtype.name,
        "kernels": info.kernels,
        "kv_cache_tokens": info.kv_cache_tokens,
        "warnings": [record.getMessage() for record in warnings.buffer],
    }


def _runner(llm):
    return llm.llm_engine._core.runner


def _weights(llm):
    return [jax.device_get(array).tobytes() for array in jax.tree.leaves(_runner(llm).target.arrays)]


def _step(llm, requests):
    """Returns the launches of a step, and whether its program had to be compiled.

    It is a dummy step. Kernels that do nothing write no tokens, so a real request would never reach its decode steps.
    """
    runner = _runner(llm)
    drafter = runner.buckets.limits.drafter
    shape = runner.buckets.fused_shape_for(requests, 2 * requests, True, True, drafter.planned_depth)
    assert shape.filtered and shape.drafts >= requests and shape.depth != 0

    def step():
        runner.dummy_run(DummyRun(shape))
        runner.wait()

    with mock.patch.object(Program, "compile", autospec=True, side_effect=Program.compile) as compile_program:
        step()
    return {"launches": launches_of(step), "was_compiled": compile_program.called}


def _free_when_full(used_mib):
    """Returns what is left for the driver once JAX holds all that an engine would be offered."""
    set_used_mib(used_mib)
    room = memory.room(jax.devices(), utilization=1, weight_bytes=0)
    mib = room.at_most // 2**20 - 1  # The zero itself is an array too.
    taken = jnp.zeros((mib, 2**20), jnp.uint8).block_until_ready()
    free = free_mib()
    taken.delete()
    memory.release(*jax.devices())
    return free
