"""The planner learns what steps cost, and not what their caller does between them."""

import time
from unittest import mock

import pytest

from sdjax.core.speculation import timer
from tests.support.helpers import core_of, greedy, ids, shared_llm, tiny


def timed(step_seconds, caller_seconds):
    """The times that the timer reports under async scheduling, with a simulated device and clock."""
    clock, steps, reported = mock.Mock(now=0.0), timer.StepTimer(), []
    clock.perf_counter = lambda: clock.now
    finishes = []  # These are the times at which the steps in flight end.
    with mock.patch.object(timer, "time", clock):
        for away in caller_seconds:
            in_flight, ahead = bool(finishes), not steps.wants_lone_step
            steps.enter(in_flight, programs=1)
            if ahead or not in_flight:
                finishes.append(max([clock.now, *finishes]) + step_seconds)
            if in_flight or not ahead:
                end = finishes.pop(0)
                waited, clock.now = end > clock.now, max(end, clock.now)
                reported.append(steps.read(waited, programs=1))
            steps.leave()
            clock.now += away
    return reported


@pytest.mark.quick
@pytest.mark.parametrize(
    ("callers", "least"),
    [([0] * 100, 99), ([0.004] * 100, 99), ([0.05] * 100, 8), ([0.007] * 100, 8), ([0, 0, 0, 0.05] * 25, 40)],
    ids=["no work", "hidden by the device", "slow", "a little slow", "slow now and then"],
)
def test_a_reported_time_is_the_steps_own_and_some_are_reported(callers, least):
    times = [seconds for seconds in timed(0.006, callers) if seconds is not None]
    assert len(times) >= least
    assert times == pytest.approx([0.006] * len(times), rel=0.12)


@pytest.mark.matrix
def test_a_slow_reader_of_a_stream_does_not_reach_the_planner():
    """The reader's hour passes on the timer's clock alone, so the machine's speed decides nothing."""
    llm, clock = shared_llm(tiny(), "auto", like_gpu=True), mock.Mock(skipped=0)
    clock.perf_counter = lambda: time.perf_counter() + clock.skipped
    costs = core_of(llm).scheduler.policy.planner.costs
    with mock.patch.object(timer, "time", clock), mock.patch.object(costs, "record", wraps=costs.record) as record:
        for _ in llm.stream({"prompt_token_ids": ids(9)}, greedy(120)):
            if core_of(llm)._in_flight:
                core_of(llm)._in_flight.report.block_until_ready()
            clock.skipped += 3600
    assert record.call_count >= 2
    assert max(call.args[1] for call in record.call_args_list) < 3600
