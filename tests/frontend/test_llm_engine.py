"""`LLMEngine` and `LLM` over a core that repeats each prompt, two tokens a step."""

import argparse
import concurrent.futures
import importlib
import itertools
import threading
from unittest import mock

import pytest

import sdjax
from sdjax import EngineArgs, LLMEngine, RequestOutputKind, SamplingParams
from sdjax.errors import EngineAsleepError, EngineDeadError
from sdjax.frontend.lock import YieldingLock
from sdjax.frontend.statistics import Statistics
from sdjax.text.detokenizer import Detokenizer
from tests.support.fake_core import fake_cores, fake_folder, fake_llm
from tests.support.helpers import core_of, joined
from tests.support.serving import eventually

pytestmark = pytest.mark.quick

CUMULATIVE, DELTA, FINAL_ONLY = RequestOutputKind


@pytest.fixture
def llm():
    return fake_llm()


@pytest.fixture
def engine(llm):
    return llm.llm_engine


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(CUMULATIVE, ["ab", "abca", "abcab"]), (DELTA, ["ab", "ca", "b"]), (FINAL_ONLY, ["abcab"])],
)
def test_each_kind_of_output(engine, kind, expected):
    engine.add_request("r", "abc", SamplingParams(max_tokens=5, output_kind=kind, logprobs=0, prompt_logprobs=0))
    outputs = drain(engine)
    choices = [output.outputs[0] for output in outputs]
    assert texts(outputs) == expected
    assert [(len(one.token_ids), len(one.logprobs)) for one in choices] == [(len(text),) * 2 for text in expected]
    assert [output.finished for output in outputs] == [False] * (len(expected) - 1) + [True]
    assert (choices[-1].finish_reason, choices[-1].cumulative_logprob) == ("length", -5)
    assert {(output.request_id, output.prompt) for output in outputs} == {("r", "abc")}
    assert sum(output.prompt_logprobs is not None for output in outputs) == (3 if kind is CUMULATIVE else 1)


@pytest.mark.parametrize("kind", [CUMULATIVE, DELTA])
def test_no_output_shows_half_a_character_or_the_start_of_a_stop(engine, kind):
    engine.add_request("r", "é🐢 stop", SamplingParams(max_tokens=40, stop="stop", output_kind=kind))
    seen = texts(drain(engine))
    assert ("".join(seen) if kind is DELTA else seen[-1]) == "é🐢 "
    assert kind is DELTA or all(seen[-1].startswith(text) for text in seen)


def test_choices_that_end_apart_make_one_last_output(engine):
    core_of(engine).script = lambda sequence: [70] * (1 + 2 * sequence.choice) + [1]
    engine.add_request("whole", "a", SamplingParams(n=3))
    engine.add_request("delta", "a", SamplingParams(n=3, output_kind=DELTA))
    outputs = drain(engine)
    whole, delta = ([output for output in outputs if output.request_id == name] for name in ("whole", "delta"))
    assert [len(output.outputs) for output in whole] == [3] * 3
    assert [output.finished for output in whole] == [False, False, True]
    assert [len(one.token_ids) for one in whole[-1].outputs] == [2, 4, 6]
    assert [joined(delta, choice) for choice in range(3)] == whole[-1].outputs


def test_an_aborted_request_is_heard_of_no_more(engine):
    for name in ("kept", "running", "twice", "twice", "waiting"):
        engine.add_request(name, "ab", SamplingParams(max_tokens=6))
    engine.step()
    assert engine.get_num_unfinished_requests() == 5
    engine.abort_request("running")
    engine.abort_request(["twice", "waiting", "unknown"])
    assert engine.get_num_unfinished_requests() == len(core_of(engine).sequences) == 1
    assert {output.request_id for output in drain(engine)} == {"kept"}
    engine.abort_request("kept")
    assert engine.step() == []


def test_a_request_that_another_callers_steps_finished_is_still_returned(llm, engine):
    engine.add_request("0", "mine", SamplingParams(max_tokens=4))
    assert texts(llm.generate("yours", SamplingParams(max_tokens=10), use_tqdm=False)) == ["yoursyours"]
    assert texts(drain(engine)) == ["mine"]


def test_later_changes_to_the_params_do_not_reach_a_request(engine):
    params = SamplingParams(max_tokens=6, stop=["x"])
    engine.add_request("r", "abc", params, arrival_time=5)
    params.max_tokens = 1
    params.stop.append("b")
    last = drain(engine)[-1]
    assert (last.outputs[0].text, last.metrics.arrival_time) == ("abcabc", 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.add_request(7, "a", SamplingParams()), "request_id must be a string"),
        (lambda engine: engine.add_request("r", ["a"], SamplingParams()), "a prompt is a string"),
        (lambda engine: engine.add_request("r", "a", {"n": 1}), "SamplingParams"),
        (lambda engine: engine.add_request("r", "a", SamplingParams(), data_parallel_rank=1), "data_parallel_rank"),
        (lambda engine: engine.add_request("r", "a", SamplingParams(), arrival_time="now"), "arrival_time"),
        (lambda engine: engine.abort_request([7]), "a request id is a string"),
        (lambda engine: engine.sleep(mode="later"), "mode must be"),
        (lambda engine: SamplingParams(output_kind="delta"), "RequestOutputKind"),
        (lambda engine: LLMEngine.from_engine_args({"model": "m"}), "EngineArgs"),
        (lambda engine: LLMEngine.from_engine_args(EngineArgs("m", max_num_seq=2)), "max_num_seq"),
    ],
)
def test_a_bad_call_names_its_cause_and_adds_nothing(engine, call, message):
    with pytest.raises(ValueError, match=message):
        call(engine)
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("mode", "text", "reason"), [("abort", "ab", "abort"), ("wait", "abcabc", "length"), ("keep", "abcabc", "length")]
)
def test_what_each_mode_of_sleep_does_to_a_request(engine, mode, text, reason):
    engine.add_request("r", "abc", SamplingParams(max_tokens=6))
    engine.step()
    engine.sleep(mode=mode)
    assert len(core_of(engine).sequences) == (mode == "keep")
    with pytest.raises(EngineAsleepError):
        engine.add_request("late", "abc", SamplingParams())
    if mode == "keep":
        with pytest.raises(EngineAsleepError):
            engine.step()
    engine.wake_up()
    (last,) = drain(engine)[-1].outputs
    assert (last.text, last.finish_reason) == (text, reason)


def test_another_threads_call_waits_through_a_sleep_that_keeps_it(llm):
    steps = core_of(llm).hold()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(llm.generate, "abc", SamplingParams(max_tokens=6), False)
        eventually(llm.llm_engine.has_unfinished_requests)
        llm.sleep(mode="keep")
        steps.release(3)
        assert not concurrent.futures.wait([call], 0.1).done
        llm.wake_up()
        assert texts(call.result(60)) == ["abcabc"]


def test_an_interrupt_that_loses_a_steps_tokens_loses_no_text(engine):
    core, step = core_of(engine), core_of(engine).step

    def interrupted(show_compiling):
        step(show_compiling)
        raise KeyboardInterrupt

    engine.add_request("r", "abcde", SamplingParams(max_tokens=20, stop="cdea", output_kind=DELTA))
    outputs = engine.step() + engine.step()
    with mock.patch.object(core, "step", interrupted), pytest.raises(KeyboardInterrupt):
        engine.step()
    result = joined(outputs + drain(engine))
    assert (result.text, len(result.token_ids), result.stop_reason) == ("ab", 6, "cdea")


def test_a_shut_down_engine_says_so(engine):
    core = core_of(engine)
    engine.shutdown()
    engine.shutdown()
    assert core.calls == ["shutdown"]
    with pytest.raises(EngineDeadError, match="shut down"):
        engine.add_request("r", "a", SamplingParams())


def test_as_completed_yields_in_order_of_finishing(llm):
    params = [SamplingParams(max_tokens=count) for count in (6, 2, 4)]
    results = [(index, output.outputs[0].text) for index, output in llm.as_completed(["a", "b", "c"], params)]
    assert results == [(1, "bb"), (2, "cccc"), (0, "aaaaaa")]


def test_as_completed_checks_everything_first_and_aborts_the_rest_when_closed(llm):
    with pytest.raises(ValueError, match="prompt 1"):
        llm.as_completed(["a", ""])
    results = llm.as_completed(["a"] * 50, [SamplingParams(max_tokens=2)] + [SamplingParams(max_tokens=900)] * 49)
    assert next(results)[0] == 0
    assert 0 < len(core_of(llm).sequences) < 10
    results.close()
    assert not core_of(llm).sequences


def test_threads_get_their_own_outputs_from_shared_steps(llm):
    together = threading.Barrier(4)

    def call(letter):
        together.wait(60)
        return texts(llm.generate([letter, letter * 2], SamplingParams(max_tokens=30), use_tqdm=False))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, "abcd")) == [[letter * 30] * 2 for letter in "abcd"]


def test_engine_args_from_a_command_line():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    args = EngineArgs.from_cli_args(parser.parse_args(["--model", fake_folder(), "--seed", "3", "--enforce-eager"]))
    assert (args.seed, args.block_size) == (3, 16)
    args.max_logprobs = 2
    with fake_cores():
        options = LLMEngine.from_engine_args(args).options
    assert (options.seed, options.max_logprobs) == (3, 2)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("engine.arg_utils", "EngineArgs"),
        ("engine.arg_utils", "AsyncEngineArgs"),
        ("engine.llm_engine", "LLMEngine"),
        ("engine.async_llm_engine", "AsyncLLMEngine"),
        ("v1.engine.llm_engine", "LLMEngine"),
        ("v1.engine.async_llm", "AsyncLLM"),
        ("sampling_params", "RequestOutputKind"),
    ],
)
def test_vllms_import_paths(path, name):
    assert getattr(importlib.import_module(f"sdjax.{path}"), name) is getattr(sdjax, name)


def test_a_stream_that_is_collected_within_a_step_is_aborted_after_it(llm):
    core = core_of(llm)
    streams = [llm.stream("de", SamplingParams(max_tokens=100))]
    next(streams[0])
    step = core.step

    def dropping_the_stream(show_compiling):
        updates = step(show_compiling)
        streams.clear()
        return updates

    with mock.patch.object(core, "step", dropping_the_stream), mock.patch.object(core, "restart") as restart:
        assert texts(llm.generate("abc", SamplingParams(max_tokens=5), use_tqdm=False)) == ["abcab"]
    assert not restart.called and not core.sequences


@pytest.mark.parametrize("kind", [DELTA, FINAL_ONLY])
def test_an_interrupt_while_decoding_loses_and_repeats_no_text(engine, kind):
    add, calls = Detokenizer.add, itertools.count()

    def interrupted_once(self, *args, **kwargs):
        add(self, *args, **kwargs)
        if next(calls) == 1:
            raise KeyboardInterrupt

    for name in ("abc", "def"):
        engine.add_request(name, name, SamplingParams(max_tokens=2, output_kind=kind))
    with mock.patch.object(Detokenizer, "add", interrupted_once), pytest.raises(KeyboardInterrupt):
        engine.step()
    assert texts(drain(engine)) == ["ab", "de"]


def test_an_interrupt_within_an_abort_harms_no_later_call(llm, engine):
    engine.add_request("r", "de", SamplingParams(max_tokens=100))
    with mock.patch.object(Statistics, "finished", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.abort_request("r")
    assert texts(llm.generate("abc", SamplingParams(max_tokens=5), use_tqdm=False)) == ["abcab"]


def test_the_lock_waits_for_another_thread_only_when_it_is_really_freed():
    lock = YieldingLock()
    with mock.patch.object(lock, "_let_another_in") as let_in, lock:
        lock._waiting.add(0)
        with lock:
            pass
        assert not let_in.called
    assert let_in.call_count == 1


def test_a_sleep_keeps_requests_for_a_thread_that_starts_after_the_sleepers_end(llm):
    stream = llm.stream("abc", SamplingParams(max_tokens=4))
    next(stream)
    sleeper = threading.Thread(target=llm.sleep, args=(1, "keep"))
    sleeper.start()
    sleeper.join()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, stream)
        assert not concurrent.futures.wait([rest], 0.05).done
        llm.wake_up()
        assert texts(rest.result(60)) == ["ca"]


def test_as_completed_yields_what_a_sleep_has_finished_before_it_raises(llm):
    results = llm.as_completed(["a"] * 20, [SamplingParams(max_tokens=2 + 2 * place) for place in range(20)])
    assert next(results)[0] == 0
    llm.sleep(mode="wait")
    assert [next(results)[0] for _ in range(7)] == list(range(1, 8))
    with pytest.raises(EngineAsleepError):
        next(results)


def test_without_the_drafter_other_threads_run_on_the_baseline_core_and_sleep_is_refused(llm, engine):
    core = core_of(llm)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, engine.without_drafter():
        assert texts(pool.submit(llm.generate, "abc", SamplingParams(max_tokens=2), False).result(60)) == ["ab"]
        with pytest.raises(RuntimeError, match="without_drafter"):
            llm.sleep()
    llm.sleep()
    assert core_of(llm) is core
    assert (core.calls, core.steps, core.baseline.steps) == (["enter_baseline", "leave_baseline"], 0, 2)
