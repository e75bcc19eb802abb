import dataclasses
import json
from unittest import mock

import jax
import pytest

from sdjax import bench
from sdjax.bench import BenchPrompt, Timing, steps, sweeps
from sdjax.bench.machine import Machine
from sdjax.bench.steps import Case
from sdjax.core.compilation.compiler import Compiler
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.spec import Ngram
from tests.support.heads import head
from tests.support.helpers import (
    core_of,
    draft,
    generate,
    greedy,
    ids,
    reference_greedy,
    small_llm,
    tiny,
    with_tokenizer,
)

RECORDS = [
    {"task": "qa", "prompt": "Wie spät\u2028ist es?"},
    {"category": "math", "turns": ["1 + 1?", "Sure?"]},
    {"prompt": "x"},
]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")]
)
def test_both_prompt_formats_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "p").write_bytes(newline.join(json.dumps(one, ensure_ascii=False) for one in RECORDS).encode(encoding))
    expected = [("qa", "Wie spät\u2028ist es?"), ("math", "1 + 1?"), ("other", "x")]
    assert bench.read_prompts(tmp_path / "p") == expected
    assert bench.read_prompts(tmp_path / "p", limit=2) == expected[:2]


@pytest.mark.parametrize("line", [b"{", b"[1]", b'{"turns": []}', b'{"prompt": 3}', b'{"prompt": "\xe4"}'])
def test_a_bad_record_is_named_by_its_line(tmp_path, line):
    (tmp_path / "p").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(ValueError, match="line 3"):
        bench.read_prompts(tmp_path / "p")


def test_contenders_take_turns_and_their_timings_add_up():
    order = []

    def contender(name, seconds, steps, token):
        return lambda prompts: order.append(name) or Timing(len(prompts[0]), 2.0, seconds, [[token] * 11], steps)

    report = bench.compare(
        {"a": contender("a", 5.0, 10, 0), "b": contender("b", 2.0, 4, 1)},
        [("x", [1] * 10), ("y", [1] * 30)],
        use_tqdm=False,
    )
    assert order == ["a", "b", "b", "a"]
    assert report.summary("b") == bench.timing.Summary(5.0, 22 / 8, 10.0, 2.0, 2.5)
    assert report.summary("a", "y").prefill_tokens_per_second == 15
    assert report.same_outputs("b") == (0, 2)
    assert "| all | b | 5.00 | 2.50 | 2.50 | 2.00 | 10.0 | 2.75 |" in " ".join(str(report).split())


def test_measure_times_the_engine_with_and_without_its_drafter():
    llm = small_llm(with_tokenizer(tiny()), draft(tiny()))
    report = bench.measure(
        llm, [BenchPrompt("a", "hi"), BenchPrompt("b", "hello")], greedy(13, ignore_eos=True), use_tqdm=False
    )
    assert [report.summary(name).tokens_per_step for name in ("plain", "speculative")] == [1, 4]
    assert report.same_outputs("speculative") == (2, 2)
    assert report.peak_bytes > report.weight_bytes > report.step_bytes > 0
    assert "Bandwidth floor" in str(report)


def test_the_baseline_has_the_only_kv_cache_and_the_drafter_forgets_nothing():
    llm = small_llm(tiny(), {"method": "suffix", "num_speculative_tokens": 3})
    expected = [reference_greedy(tiny(), ids(8), 24)]
    assert generate(llm, [ids(8)], greedy()) == expected
    assert llm.spec_stats().tokens_per_step < 2
    for _ in range(2):
        caches = jax.tree.leaves(core_of(llm).runner.state.cache)
        with llm.llm_engine.without_drafter():
            assert all(array.is_deleted() for array in caches)
            llm.spec_stats(reset=True)
            assert generate(llm, [ids(8)], greedy()) == expected
            assert llm.spec_stats(reset=True).num_drafts == 0
            caches = jax.tree.leaves(core_of(llm).runner.state.cache)
        assert all(array.is_deleted() for array in caches)
        assert generate(llm, [ids(8)], greedy()) == expected
        assert llm.spec_stats().tokens_per_step > 3  # Only the earlier answer can have given so many drafts.


@pytest.mark.matrix
def test_the_plain_baseline_runs_no_part_of_a_drafter_that_reads_features():
    llm = small_llm(tiny(), draft(head("eagle3", "speculators", tiny()).folder))
    expected = reference_greedy(tiny(), ids(20), 12)

    def programs(speculate):
        with mock.patch.object(Compiler, "call", autospec=True, side_effect=Compiler.call) as call:
            timing = bench.time_llm(llm, greedy(12, speculate=speculate))([ids(20)])
        assert timing.outputs == [expected]
        return {arguments[1].__name__ for arguments, _ in call.call_args_list}

    for _ in range(2):
        assert not programs(speculate=False) & {"draft_prefill", "draft"}
        assert programs(speculate=True) >= {"draft_prefill", "draft"}


@pytest.mark.matrix
def test_step_costs_of_each_kind_of_case():
    cases = [Case(tiny(), 2, 4, 20), Case(tiny(), 1, 3, 20, tiny()), Case(tiny(), 1, 32, 0)]
    cases.append(Case(tiny(), 1, 8, 20, head("eagle3", "speculators", tiny()).folder, depth=3))
    clock, launch = mock.Mock(now=0.0), ModelRunner.execute_model
    clock.perf_counter = lambda: clock.now

    def a_millisecond_a_token(runner, plan, *more):
        clock.now += 1e-3 * sum(work.tokens for work in plan.scheduled)
        return launch(runner, plan, *more)

    with (
        mock.patch.object(steps, "time", clock),
        mock.patch.object(ModelRunner, "execute_model", a_millisecond_a_token),
    ):
        costs = list(bench.step_costs(cases, Machine("any", 1e9, 1e9), max_num_batched_tokens=32))
    assert [cost.case for cost in costs] == cases
    assert [cost.seconds for cost in costs] == pytest.approx([1e-3 * case.requests * case.tokens for case in cases])
    assert costs[0].floor_seconds - costs[2].floor_seconds == pytest.approx(2 * 20 * 512 / 1e9)


@pytest.fixture
def steps_as_seconds(monkeypatch):
    """A step of any size takes a second, so a speed-up is the tokens that a step yields."""
    batches = []

    def time_llm(llm, params):
        def run(prompts):
            batches.append(len(prompts))
            timing = bench.time_llm(llm, params)(prompts)
            return dataclasses.replace(timing, decode_seconds=timing.steps / len(prompts))

        return run

    monkeypatch.setattr(sweeps, "time_llm", time_llm)
    monkeypatch.setattr(sweeps, "LLM", small_llm)
    return batches


@pytest.mark.matrix
def test_speedup_by_draft_length(steps_as_seconds):
    args = with_tokenizer(tiny()), {"model": tiny()}, [1, 3], ["hi"], greedy(13, ignore_eos=True)
    assert bench.speedup_by_draft_length(*args, use_tqdm=False) == {1: 2, 3: 4}


@pytest.mark.matrix
def test_speedup_by_batch_size_runs_whole_batches(steps_as_seconds):
    args = with_tokenizer(tiny()), draft(tiny(), 2), [1, 2], ["a", "b", "c"], greedy(13, ignore_eos=True)
    assert bench.speedup_by_batch_size(*args, use_tqdm=False) == {1: 3, 2: 3}
    assert steps_as_seconds == [1] * 6 + [2] * 2


def test_a_bad_sweep_is_refused_before_a_model_is_loaded():
    with pytest.raises(ValueError, match="batch of 7 needs that many prompts"):
        bench.speedup_by_batch_size("missing", "auto", [1, 7])
    with pytest.raises(ValueError, match="num_speculative_tokens"):
        bench.speedup_by_draft_length("missing", {"method": "ngram"}, [1, 64])
    with pytest.raises(ValueError, match="at least one integer"):
        bench.speedup_by_draft_length("missing", "auto", 4)
    with pytest.raises(ValueError, match="SamplingParams"):
        bench.speedup_by_batch_size("missing", "ngram", params={"max_tokens": 4})
    with pytest.raises(ValueError, match="name or a dict"):
        bench.speedup_by_draft_length("missing", None)


def test_a_proposer_of_your_own_is_swept_by_its_depth(steps_as_seconds):
    params = greedy(13, allowed_token_ids=[70])
    args = with_tokenizer(tiny()), {"proposer": Ngram(9, 1, 1)}, [1, 3], ["aa"], params
    speedups = bench.speedup_by_draft_length(*args, use_tqdm=False)
    assert speedups == pytest.approx({1: 12 / 7, 3: 3})  # the first step has nothing to look up
