"""No reply waits for a program. The tests hold the compile threads up, so nothing here depends on their speed."""

import contextlib
import dataclasses
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.core.compilation import compiler
from sdjax.core.compilation.compile_threads import SPARE, URGENT
from sdjax.core.compilation.program_store import open_store
from sdjax.spec import Ngram
from tests.support.heads import head
from tests.support.helpers import (
    assert_same_output,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    ngram,
    plain_llm,
    reference_greedy,
    repetitive,
    run,
    small_llm,
    timed_as_a_large_model,
    tiny,
)

pytestmark = pytest.mark.usefixtures("fallback_buckets")


@contextlib.contextmanager
def held_up(thread):
    go_on = threading.Event()
    thread.submit(go_on.wait)
    try:
        yield
    finally:
        go_on.set()


def cold_llm(config=None, like_gpu=False, **options):
    """An engine with its real buckets. It takes a program for missing until it has used it, whatever is stored."""
    llm = small_llm(tiny(), config, like_gpu, all_buckets=True, **options)
    programs = core_of(llm).runner.compiler
    programs.is_ready = programs._executables.__contains__
    return llm


def programs_of(llm):
    return set(core_of(llm).runner.compiler._executables)


def launched_by(llm, action):
    programs = core_of(llm).runner.compiler
    with mock.patch.object(programs, "call", wraps=programs.call) as call:
        action()
    return {(one.args[0].__name__, one.kwargs.get("size")) for one in call.call_args_list}


@pytest.mark.parametrize("like_gpu", [pytest.param(False, marks=pytest.mark.quick), True])
@pytest.mark.matrix_except("False")
def test_after_the_first_token_every_step_has_a_fallback_and_the_text_is_the_same(like_gpu):
    llm = cold_llm(draft(tiny(noise=0.1)), like_gpu)
    prompts = [ids(3), repetitive(70), ids(9)]
    params = [
        greedy(40),
        SamplingParams(seed=1, top_k=5, logprobs=2),
        greedy(9, frequency_penalty=1, prompt_logprobs=0),
    ]
    expected = run(plain_llm(tiny()), prompts, params)
    engine, results = llm.llm_engine, {}
    with held_up(SPARE):
        for index, prompt in enumerate(prompts):
            engine.add_request(str(index), {"prompt_token_ids": prompt}, params[index])
        engine.step()
        at_first = programs_of(llm)
        while engine.has_unfinished_requests():
            results |= {int(result.request_id): result for result in engine.step()}
        assert programs_of(llm) == at_first
        llm.shutdown()
    assert [name for name in at_first if name[0] == "score"] == [("score", 32)]
    for index, result in results.items():
        assert_same_output(result.outputs[0], expected[index].outputs[0])
    assert len(results) == 3
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.parametrize(("like_gpu", "own"), [(False, {("score", 1), ("accept", 1)}), (True, {("fused", None)})])
def test_a_steps_own_programs_take_over_when_they_are_ready(like_gpu, own):
    llm = cold_llm(like_gpu=like_gpu)
    chunks = llm.stream({"prompt_token_ids": ids(30)}, greedy(12))
    tokens = []

    def two_more():
        for _ in range(2):
            tokens.extend(next(chunks).outputs[0].token_ids)

    with held_up(SPARE):
        two_more()
        assert launched_by(llm, two_more) == {("score", 32), ("accept", 4)}
    llm.llm_engine.finish_compiling()
    assert launched_by(llm, two_more) == own
    assert tokens == reference_greedy(tiny(), ids(30), 6)


@pytest.mark.parametrize("drafter", ["draft model", "head"])
@pytest.mark.matrix_except("draft model")
def test_under_the_planner_a_reply_starts_without_drafts_and_gains_them(drafter):
    model = tiny() if drafter == "draft model" else head("eagle3", "speculators", tiny()).folder
    llm = timed_as_a_large_model(
        cold_llm({"method": "auto", "model": model} if drafter == "head" else {"model": model})
    )
    chunks = llm.stream({"prompt_token_ids": repetitive(30)}, greedy(150))
    with held_up(SPARE):
        tokens = [token for _ in range(5) for token in next(chunks).outputs[0].token_ids]
        assert llm.spec_stats().num_drafts == 0
        assert not [name for name in programs_of(llm) if name[0] == "draft"]
    llm.llm_engine.finish_compiling()
    with held_up(SPARE):
        with_drafter = programs_of(llm)
        tokens += [token for chunk in chunks for token in chunk.outputs[0].token_ids]
        assert programs_of(llm) == with_drafter
        llm.shutdown()
    assert tokens == reference_greedy(tiny(), repetitive(30), 150)
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.quick
def test_a_new_request_waits_for_its_programs_while_other_replies_go_on():
    llm = cold_llm(async_scheduling=False)
    engine, last = llm.llm_engine, {}

    def step():
        last.update((result.request_id, result.outputs[0]) for result in engine.step())

    with held_up(SPARE):
        engine.add_request("early", {"prompt_token_ids": ids(8)}, greedy(9))
        step()
        with held_up(URGENT):
            engine.add_request("late", {"prompt_token_ids": ids(5)}, greedy(4, logprobs=1, presence_penalty=1e-6))
            for _ in range(5):
                step()
            assert {name: len(output.token_ids) for name, output in last.items()} == {"early": 6}
        while engine.has_unfinished_requests():
            step()
        llm.shutdown()
    assert last["early"].token_ids == reference_greedy(tiny(), ids(8), 9)
    assert last["late"].token_ids == reference_greedy(tiny(), ids(5), 4)
    assert len(last["late"].logprobs) == 4


@pytest.mark.matrix
def test_a_large_budget_of_tokens_is_not_padded_up_to():
    llm = cold_llm(max_num_batched_tokens=8192)
    with held_up(SPARE):
        for length, size in ((8, 256), (300, 512)):
            generate(llm, [ids(length)], greedy(2))
            assert max(name[1] for name in programs_of(llm) if name[0] == "score") == size
        llm.shutdown()


@pytest.mark.matrix
def test_a_longer_prompt_than_the_drafters_fallback_can_prefill_pauses_drafting_and_stalls_nothing():
    llm = timed_as_a_large_model(cold_llm({"model": tiny()}, max_num_batched_tokens=8192))
    generate(llm, [ids(8)], greedy(3))
    llm.llm_engine.finish_compiling()
    with held_up(SPARE):
        assert core_of(llm).precompiler.can_draft()
        before = programs_of(llm)
        chunks = llm.stream({"prompt_token_ids": ids(290)}, greedy(9))
        llm.llm_engine.add_request("beside it", {"prompt_token_ids": ids(291)}, greedy(1))
        tokens = [token for chunk in chunks for token in chunk.outputs[0].token_ids]
        assert programs_of(llm) - before == {("score", 1024)}
        llm.shutdown()
    assert tokens == reference_greedy(tiny(), ids(290), 9)


@dataclasses.dataclass(frozen=True)
class FailsAlone(Ngram):
    def propose(self, weights, state, requests):
        assert requests.num_rows > 1, "a fault of the proposer's"
        return super().propose(weights, state, requests)


def test_an_error_in_the_background_reaches_the_caller():
    llm = cold_llm({"proposer": FailsAlone(3)}, max_num_seqs=2, max_num_batched_tokens=2)
    chunks = llm.stream({"prompt_token_ids": ids(2)}, greedy(9))
    with held_up(SPARE):
        next(chunks)
    SPARE.submit(int).result()
    with pytest.raises(AssertionError, match="a fault of the proposer's"):
        next(chunks)


def test_steps_are_not_timed_for_the_planner_while_anything_compiles():
    llm = small_llm(tiny(), {"model": tiny()})
    planner = core_of(llm).scheduler.policy.planner
    with held_up(SPARE):
        generate(llm, [ids(8)], greedy(9))
        assert planner.costs.steps == 0
    llm.warmup(use_tqdm=False)
    generate(llm, [ids(8)], greedy(9))
    assert planner.costs.steps > 0


@pytest.mark.quick
@pytest.mark.parametrize("like_gpu", [False, True])
@pytest.mark.parametrize("method", ["none", "ngram", "auto", "auto with a draft model", "auto with a head"])
def test_a_warmup_names_as_many_programs_as_the_buckets_count_at_a_gpus_sizes(method, like_gpu):
    """`test_lifecycle.py` shows that the named programs are those that run."""
    models = {"auto with a draft model": tiny(), "auto with a head": head("eagle3", "speculators", tiny()).folder}
    config = {"none": None, "ngram": ngram()}.get(method, {"method": "auto", "model": models.get(method)})
    with mock.patch("sdjax.core.runner.model_runner.ModelRunner.wait"):
        llm = small_llm(tiny(), config, like_gpu, all_buckets=True, max_num_seqs=256, max_num_batched_tokens=2048)
    buckets = core_of(llm).runner.buckets
    names = {name for dummy_run in buckets.dummy_runs() for name in dummy_run.programs(buckets.limits)}
    assert len(names | {("allocate",)}) == buckets.num_programs <= 60


@pytest.mark.quick
@pytest.mark.parametrize("shows_progress", [False, True])
def test_compiling_shows_one_line_or_is_logged_once_and_loading_is_silent(
    shows_progress, empty_caches, caplog, capsys, monkeypatch
):
    monkeypatch.setattr(compiler, "_PATIENCE", 0)
    monkeypatch.setattr(compiler, "_POLL", 0.001)
    looked = threading.Event()

    def slow(x, *, power):
        looked.clear()
        looked.wait()  # for the caller to begin another look
        looked.clear()
        looked.wait()  # and to end it
        return jnp.power(x, power)

    wait = compiler.concurrent.futures.wait
    monkeypatch.setattr(compiler.concurrent.futures, "wait", lambda *args: (looked.set(), wait(*args)))
    for is_cold in (True, False):
        programs = compiler.Compiler("", jax.sharding.SingleDeviceSharding(jax.devices()[0]), False, open_store())
        programs.show_progress = shows_progress
        tasks = [URGENT.submit(lambda n=n, one=programs: one.prepare(slow, np.float32(1), power=n)) for n in (2, 3)]
        programs.wait(tasks, [("slow", 2), ("slow", 3)])
        shown = capsys.readouterr().err
        assert ("Compiling: 0 of 2 programs" in shown) == (is_cold and shows_progress)
        assert "\n" not in shown
        assert [message.split()[0] for message in caplog.messages] == ["Compiling"] * (is_cold and not shows_progress)
        caplog.clear()
