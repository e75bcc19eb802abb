"""`AsyncLLM` over a core that repeats each prompt, two tokens a step, and steps only when a test allows it."""

import asyncio
import concurrent.futures
import functools
import gc
import inspect
import threading
from unittest import mock

import pytest

from sdjax import AsyncEngineArgs, AsyncLLM, LLMEngine, RequestOutputKind, SamplingParams
from sdjax.errors import EngineAsleepError, EngineDeadError
from tests.support.fake_core import fake_cores, fake_folder
from tests.support.helpers import core_of
from tests.support.serving import eventually

pytestmark = pytest.mark.quick

SIX = SamplingParams(max_tokens=6)


def new_llm():
    with fake_cores():
        return AsyncLLM.from_engine_args(AsyncEngineArgs(model=fake_folder()))


@pytest.fixture
def llm():
    llm = new_llm()
    yield llm
    llm.shutdown()


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def ending(outputs):
    (last,) = [output async for output in outputs][-1].outputs
    return last.text, last.finish_reason


async def begun(llm, request_id="r"):
    """A request that has had one step, and the semaphore that allows more."""
    steps = core_of(llm).hold()
    outputs = llm.generate("abc", SIX, request_id)
    steps.release()
    assert (await anext(outputs)).outputs[0].text == "ab"
    return outputs, steps


async def until(condition):
    await asyncio.to_thread(eventually, condition)


@in_a_loop
async def test_requests_run_together_and_each_gets_its_kind_of_output(llm):
    async def texts(prompt, kind):
        outputs = llm.generate(prompt, SamplingParams(max_tokens=5, output_kind=kind), "the same id")
        return [output.outputs[0].text async for output in outputs]

    results = await asyncio.gather(*map(texts, ["abc", "de", "f"], RequestOutputKind))
    assert results[0][-1] == "abcab" and set(results[0]) <= {"ab", "abca", "abcab"}
    assert results[1:] == [["de", "de", "d"], ["fffff"]]


@in_a_loop
async def test_a_slow_consumer_gets_only_the_latest_cumulative_output(llm):
    outputs, steps = await begun(llm)
    steps.release(2)
    await until(lambda: not llm._thread._streams)
    await llm.get_metrics()
    assert [output.outputs[0].text async for output in outputs] == ["abcabc"]


@in_a_loop
async def test_requests_stream_and_can_be_aborted_while_a_sleep_waits_for_them(llm):
    outputs, steps = await begun(llm)
    sleeping = asyncio.create_task(llm.sleep(mode="wait"))
    await until(lambda: llm._thread._after_requests)
    steps.release()
    assert (await anext(outputs)).outputs[0].text == "abca"
    with pytest.raises(EngineAsleepError):
        await ending(llm.generate("de", SIX, "late"))
    assert not await llm.is_sleeping()
    await llm.abort("r")
    assert await ending(outputs) == ("abca", "abort")
    await sleeping
    assert await llm.is_sleeping()


@in_a_loop
async def test_a_held_request_fails_when_the_engines_owner_shuts_it_down(llm):
    await llm.pause_generation()
    held = asyncio.create_task(ending(llm.generate("abc", SIX, "r")))
    await until(lambda: llm._thread._held)
    llm.llm_engine.shutdown()
    with pytest.raises(EngineDeadError):
        await held


@pytest.mark.parametrize("how", ["cancel", "close"])
@in_a_loop
async def test_a_consumer_that_leaves_aborts_its_request(llm, how):
    outputs, _ = await begun(llm)
    if how == "close":
        await outputs.aclose()
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ending(outputs), 0.01)
    await until(lambda: not core_of(llm).sequences)
    assert not llm.llm_engine.has_unfinished_requests()


@in_a_loop
async def test_abort_ends_the_requests_of_that_id_alone(llm):
    outputs, steps = await begun(llm)
    other = asyncio.create_task(ending(llm.generate("de", SIX, "other")))
    await llm.abort(["r", "unknown"])
    assert await ending(outputs) == ("ab", "abort")
    steps.release(3)
    assert await other == ("dedede", "length")


@in_a_loop
async def test_abort_reaches_a_request_that_is_still_being_read(llm):
    go_on, prepare = threading.Event(), llm.llm_engine.prepare
    with mock.patch.object(llm.llm_engine, "prepare", lambda *args: go_on.wait(60) and prepare(*args)):
        request = asyncio.create_task(ending(llm.generate("abc", SIX, "r")))
        await asyncio.sleep(0)
        await llm.abort("r")
        go_on.set()
        assert await request == ("", "abort")


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@pytest.mark.parametrize("clear_cache", [True, False])
@in_a_loop
async def test_a_pause_holds_new_requests_back(llm, mode, clear_cache):
    core = core_of(llm)
    outputs, steps = await begun(llm)
    pausing = asyncio.create_task(llm.pause_generation(mode=mode, clear_cache=clear_cache))
    if mode == "wait":
        assert not (await asyncio.wait([pausing], timeout=0.05))[0]
        steps.release(2)
    await pausing
    assert await llm.is_paused()
    assert core.calls == ["reset_prefix_cache"] * clear_cache

    steps.release(100)
    steps_before = core.steps
    late = asyncio.create_task(ending(llm.generate("de", SIX, "late")))
    assert not (await asyncio.wait([late], timeout=0.1))[0]
    assert (core.steps, len(core.sequences)) == (steps_before, mode == "keep")

    await llm.resume_generation()
    assert not await llm.is_paused()
    assert await ending(outputs) == (("ab", "abort") if mode == "abort" else ("abcabc", "length"))
    assert await late == ("dedede", "length")


@in_a_loop
async def test_a_held_request_can_be_aborted_and_outlasts_a_sleep(llm):
    await llm.pause_generation()
    await llm.sleep()
    aborted, kept = (asyncio.create_task(ending(llm.generate("abc", SIX, name))) for name in ("aborted", "kept"))
    await until(lambda: len(llm._thread._held) == 2)
    await llm.abort("aborted")
    assert await aborted == ("", "abort")
    with pytest.raises(EngineAsleepError):
        await llm.resume_generation()
    await llm.wake_up()
    await llm.resume_generation()
    assert await kept == ("abcabc", "length")


@in_a_loop
async def test_a_sleep_can_keep_requests_and_refuses_new_ones(llm):
    outputs, steps = await begun(llm)
    await llm.sleep(mode="keep")
    steps.release(100)
    with pytest.raises(EngineAsleepError):
        await ending(llm.generate("de", SIX, "late"))
    await llm.wake_up()
    assert await ending(outputs) == ("abcabc", "length")


@in_a_loop
async def test_bad_input_fails_only_its_own_call(llm):
    with pytest.raises(ValueError, match="empty"):
        await ending(llm.generate("", SIX, "r"))
    with pytest.raises(ValueError, match="mode must be"):
        await llm.pause_generation(mode="later")
    with pytest.raises(ValueError, match="level"):
        await llm.sleep(3)
    await llm.check_health()
    assert await ending(llm.generate("abc", SIX, "r")) == ("abcabc", "length")


@in_a_loop
async def test_a_failed_step_fails_every_request_and_later_call(llm):
    outputs, _ = await begun(llm)
    failing = mock.patch.object(core_of(llm), "step", side_effect=MemoryError)
    with failing, pytest.raises(EngineDeadError, match="MemoryError"):
        await ending(outputs)
    assert llm.errored
    for call in (llm.check_health(), llm.get_metrics(), ending(llm.generate("a", SIX, "r"))):
        with pytest.raises(EngineDeadError):
            await call


@in_a_loop
async def test_shutdown_aborts_what_runs(llm):
    core = core_of(llm)
    outputs, _ = await begun(llm)
    llm.shutdown()
    assert await ending(outputs) == ("ab", "abort")
    assert core.calls == ["shutdown"]
    with pytest.raises(EngineDeadError, match="shut down"):
        await ending(llm.generate("a", SIX, "r"))


def test_it_serves_several_loops_at_once_and_in_turn(llm):
    def call(letter):
        return asyncio.run(ending(llm.generate(letter, SIX, letter)))[0]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, "abcd")) == [letter * 6 for letter in "abcd"]


def test_a_request_whose_loop_has_closed_is_aborted(llm):
    loop = asyncio.new_event_loop()
    steps = core_of(llm).hold()
    outputs = llm.generate("abc", SamplingParams(max_tokens=1000), "r")
    steps.release()
    loop.run_until_complete(anext(outputs))
    loop.close()
    steps.release()
    eventually(lambda: not core_of(llm).sequences)
    assert not llm.errored


@pytest.mark.parametrize("name", ["wake_up", "update_weights", "collective_rpc", "reset_prefix_cache", "add_lora"])
def test_a_coroutine_shows_the_signature_and_the_help_of_the_engines_method(name):
    coroutine, method = getattr(AsyncLLM, name), getattr(LLMEngine, name)
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.signature(coroutine) == inspect.signature(method)
    assert coroutine.__doc__ and coroutine.__doc__ == method.__doc__


def test_dropping_it_ends_its_thread():
    llm = new_llm()
    thread = llm._thread._thread
    del llm
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
