"""Warm-up, sleep, interrupts and shutdown."""

import collections
import concurrent.futures
import gc
import json
import multiprocessing
import os
import threading
import time
import weakref
from unittest import mock

import jax
import numpy as np
import pytest

from sdjax import LLM, SamplingParams
from sdjax.bench.shapes import SHAPES
from sdjax.frontend.lock import YieldingLock
from sdjax.platform import cuda
from tests.support.helpers import (
    assert_idle,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    joined,
    ngram,
    reference_greedy,
    repetitive,
    shared_llm,
    small_llm,
    tiny,
)


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays() if array.sharding.memory_kind == "device")


@pytest.fixture
def baseline():
    gc.collect()
    return device_bytes()


@pytest.mark.parametrize("like_gpu", [False, True])
@pytest.mark.matrix_except("False")
def test_nothing_compiles_after_warmup_even_across_sleep(like_gpu, compilations):
    llm = small_llm(tiny(), draft(tiny(noise=0.1)), like_gpu, all_buckets=True, enable_sleep_mode=True)
    rng = np.random.default_rng(0)
    runner = core_of(llm).runner
    assert llm.warmup(use_tqdm=False) == runner.buckets.num_programs
    named = {name for dummy_run in runner.buckets.dummy_runs() for name in dummy_run.programs(runner.buckets.limits)}
    assert set(runner.compiler._executables) == named | {("allocate",)}
    compilations.clear()
    for batch in (1, 2, 3, 7, 20, 1, 5):
        settings = {
            "temperature": [0, 0.5, 1],
            "top_k": [0, 0, 5],
            "top_p": [1, 1, 0.8],
            "max_tokens": range(1, 30),
            "speculate": [True, True, False],
            "logprobs": [None, None, 0, 7],
            "prompt_logprobs": [None, None, 0, 20],
            "frequency_penalty": [0, 0, 1],
        }
        params = [
            SamplingParams(**{name: values[rng.integers(len(values))] for name, values in settings.items()})
            for _ in range(batch)
        ]
        generate(llm, [ids(rng.integers(1, 90)) for _ in range(batch)], params)
        llm.sleep(level=1 + batch % 2)
        llm.wake_up()
    assert compilations == []
    assert len(runner.compiler) == runner.buckets.num_programs
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.quick
@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_sleep_empties_the_device_and_waking_restores_text_and_acceptance(method, baseline, caplog):
    caplog.set_level("INFO")
    llm = small_llm(tiny(), ngram() if method == "ngram" else draft(tiny(noise=0.1)), enable_sleep_mode=True)
    prompts, params = [repetitive(40), ids(8)], [greedy(60), SamplingParams(seed=1, max_tokens=30)]
    before, stats, awake = generate(llm, prompts, params), llm.spec_stats(reset=True), device_bytes()
    assert stats.num_accepted_tokens
    for levels, first in [((1, 1), "weights"), ((2, 2), "weights"), ((1, 2), "kv_cache"), ((2, 1), "kv_cache")]:
        for level in levels:
            llm.sleep(level=level)
        assert device_bytes() == baseline < awake
        assert "Sleep freed" in caplog.text
        for tags in ([first], ["weights", "kv_cache"]):
            assert llm.is_sleeping()
            with pytest.raises(RuntimeError, match="asleep"):
                generate(llm, prompts, params)
            with pytest.raises(RuntimeError, match="asleep"):
                llm.stream({"prompt_token_ids": prompts[0]})
            llm.wake_up(tags=tags)
        llm.wake_up()
        assert not llm.is_sleeping()
        assert (generate(llm, prompts, params), llm.spec_stats(reset=True)) == (before, stats)
        assert device_bytes() <= awake


def test_sleep_aborts_a_stream():
    llm = small_llm(tiny(), draft(tiny()), async_scheduling=True)
    stream = llm.stream({"prompt_token_ids": ids(8)}, greedy(200))
    chunks = [next(stream) for _ in range(3)]
    llm.sleep()
    output = joined([*chunks, *stream])
    assert (output.token_ids, output.finish_reason) == (reference_greedy(tiny(), ids(8), 9), "abort")
    llm.wake_up()
    assert generate(llm, [ids(8)], greedy()) == [reference_greedy(tiny(), ids(8), 24)]


def test_unseeded_randomness_advances_across_sleep():
    llm = small_llm(tiny(), seed=0)
    first = generate(llm, [ids(8)], SamplingParams())
    llm.sleep()
    llm.wake_up()
    assert generate(llm, [ids(8)], SamplingParams()) != first


@pytest.mark.gpu
def test_sleep_returns_memory_to_the_driver(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen2.5-0.5B"]))
    llm = LLM(
        tmp_path, load_format="dummy", skip_tokenizer_init=True, enable_sleep_mode=True, kv_cache_memory_bytes=2**32
    )
    before, awake = generate(llm, [ids(8)], greedy()), cuda.memory(0).free
    llm.sleep()
    assert cuda.memory(0).free - awake > 2**32 + 0.9e9
    llm.wake_up()
    assert generate(llm, [ids(8)], greedy()) == before


def held_on_the_host():
    """Counts the package's objects by type, and JAX's arrays and executables."""
    gc.collect()
    kinds = collections.Counter(map(type, gc.get_objects()))
    held = {kind.__qualname__: count for kind, count in kinds.items() if str(kind.__module__).startswith("sdjax.")}
    executables = jax.devices()[0].client.live_executables()
    return collections.Counter(held, arrays=len(jax.live_arrays()), executables=len(executables))


def test_engines_in_turn_leave_nothing_behind(baseline):
    held = []
    gc.disable()  # dropping the last reference must be enough
    try:
        for turn in range(4):
            llm = small_llm(tiny(), draft(tiny()))
            generate(llm, [ids(4)], greedy(5))
            engine = weakref.ref(core_of(llm))
            if turn % 2:
                llm.shutdown()
            else:
                del llm
            assert engine() is None
            assert device_bytes() == baseline
            if turn % 2:
                held.append(held_on_the_host())
    finally:
        gc.enable()
    assert not held[1] - held[0]  # The first two engines may fill caches.


def test_leaving_a_with_block_shuts_down(baseline):
    with small_llm(tiny()) as llm:
        assert device_bytes() > baseline
    assert device_bytes() == baseline
    llm.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        generate(llm, [ids(4)], greedy())


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_an_interrupt_after_any_program_leaves_the_engine_usable(async_scheduling):
    llm = small_llm(tiny(), draft(tiny()), async_scheduling=async_scheduling)
    compiler, prompts = core_of(llm).runner.compiler, [ids(40), ids(8)]
    call = compiler.call
    for calls in range(1, 14):
        countdown = iter(range(calls, 0, -1))

        def interrupted(*args, countdown=countdown, **keywords):
            result = call(*args, **keywords)  # what it donated is gone, and the result is lost
            if next(countdown) == 1:
                raise KeyboardInterrupt
            return result

        bystander = llm.stream({"prompt_token_ids": ids(5)}, greedy(logprobs=0))
        chunk = next(bystander)
        with mock.patch.object(compiler, "call", interrupted), pytest.raises(KeyboardInterrupt):
            generate(llm, prompts, greedy())
        assert joined([chunk, *bystander]).token_ids == reference_greedy(tiny(), ids(5), 24)
        assert generate(llm, prompts, greedy()) == [reference_greedy(tiny(), prompt, 24) for prompt in prompts]
        assert_idle(llm)


def test_a_kept_traceback_holds_no_pool(baseline):
    llm = small_llm(tiny())
    call = core_of(llm).runner.compiler.call

    def interrupted(program, *args, **keywords):
        if program.__name__ == "accept":
            raise KeyboardInterrupt
        return call(program, *args, **keywords)

    with mock.patch.object(core_of(llm).runner.compiler, "call", interrupted), pytest.raises(KeyboardInterrupt) as kept:
        generate(llm, [ids(8)], greedy())
    llm.sleep()
    assert kept.traceback
    assert device_bytes() - baseline < 1000  # the step's two small tables


def test_a_waiting_thread_gets_the_lock_before_a_loop_takes_it_again(monkeypatch):
    monkeypatch.setattr("sdjax.frontend.lock._PATIENCE", 60)  # A busy machine may be slow to wake the waiter.
    lock, order = YieldingLock(), []

    def wait():
        with lock:
            order.append("waiter")

    with lock:
        (waiter := threading.Thread(target=wait)).start()
        while not lock._waiting:
            time.sleep(0.001)
    with lock:
        order.append("loop")
    waiter.join()
    assert order == ["waiter", "loop"]


def test_threads_share_an_engine():
    llm, prompts = shared_llm(tiny(), draft(tiny())), [ids(10 + i) for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda prompt: generate(llm, [prompt], greedy())[0], prompts))
    assert outputs == [reference_greedy(tiny(), prompt, 24) for prompt in prompts]
    assert_idle(llm)


def test_two_engines_share_a_process():
    a, b = small_llm(tiny()), small_llm(tiny("qwen3"))
    a.sleep()
    assert generate(b, [ids(8)], greedy()) == [reference_greedy(tiny("qwen3"), ids(8), 24)]
    a.wake_up()
    b.shutdown()
    assert generate(a, [ids(8)], greedy()) == [reference_greedy(tiny(), ids(8), 24)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_cannot_generate():
    llm, context = small_llm(tiny()), multiprocessing.get_context("fork")

    def child():
        for attempt in (lambda: generate(llm, [ids(8)], greedy(2)), lambda: small_llm(tiny())):
            with pytest.raises(RuntimeError, match=r"forked.*spawn"):
                attempt()
        os._exit(7)

    process = context.Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 7
