"""A batch whose caller waits for its last request, on a make-believe machine."""

import itertools
from unittest import mock

import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.messages import NewSequence
from sdjax.core.runner.buckets import Buckets
from sdjax.core.scheduler import Scheduler
from sdjax.core.scheduler_output import StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation import policy
from sdjax.core.speculation.closed_batches import chances_of_ending_last
from sdjax.core.speculation.policy import AdaptiveDrafts
from tests.support.helpers import core_of, generate, greedy, ids, shared_llm, tiny

pytestmark = pytest.mark.quick

NODES = 7
ROWS = 8


def sequence(number, new_tokens, can_stop=False, call=0, **values):
    given = NewSequence(number, [0] * 128, 128 + new_tokens, SamplingParams(**values), 0, salt=None, call=call)
    return Sequence(given._replace(stop_ids=frozenset([1])) if can_stop else given)


@pytest.mark.parametrize("left", [[100, 60, 20, 5], [90, 90, 90, 40], [2000, 1000, 900], [30, 300]])
def test_the_chances_of_ending_last_are_those_of_random_stops(left):
    rng = np.random.default_rng(0)
    ends = np.minimum(rng.exponential(128, (20_000, len(left))), left)
    last = (ends + 1e-6 * rng.random(ends.shape)).argmax(1)
    chances = chances_of_ending_last([sequence(0, count, can_stop=True) for count in left], 1)
    assert chances == pytest.approx(np.bincount(last, minlength=len(left)) / len(last), abs=0.01)


def test_without_stops_the_longest_end_last_and_those_that_are_level_share():
    chances = chances_of_ending_last([sequence(0, count) for count in (50, 100, 99, 80)], 1)
    assert chances == pytest.approx([0, 0.5, 0.5, 0])


class Engine:
    """The real scheduler and planner. A step takes 35 ms, 1.8 more for each token, and `drafting` more for each draft.

    The nodes of request i are each accepted with the chance `qualities[i % len(qualities)]`.
    """

    def __init__(self, qualities, drafting=0.3, seed=0):
        drafter = DrafterLimits(nodes=NODES, drafting_limit=1000, planned_depth=0)
        limits = Limits(rows=ROWS, tokens=256, num_pages=999, page_size=16, max_model_len=1024, drafter=drafter)
        self.scheduler = Scheduler(limits, AdaptiveDrafts(Buckets.choose(limits, 20, False), True))
        self.qualities, self.drafting, self.rng = qualities, drafting, np.random.default_rng(seed)
        self.milliseconds = self.accepted = 0
        self.ids = itertools.count()

    def chances(self, work):
        return self.qualities[work.id % len(self.qualities)] ** np.arange(1, NODES + 1)

    def step(self):
        plan, forecast = self.scheduler.schedule(), np.zeros((ROWS, 3 * NODES + 1))
        nodes = [work.tokens - 1 if work.decodes else 0 for work in plan.scheduled]
        accepted = [
            int((self.chances(w)[:n] > self.rng.random()).sum()) for w, n in zip(plan.scheduled, nodes, strict=True)
        ]
        tokens = [[0] * (1 + count) * bool(work.logits) for work, count in zip(plan.scheduled, accepted, strict=True)]
        for work in plan.scheduled:
            forecast[work.row, :NODES] = self.chances(work)
        output = StepOutput(tokens, nodes, accepted, [0] * len(nodes), forecast=forecast)

        drafts = sum(one.drafts for one in plan.drafting)
        milliseconds = 35 + 1.8 * sum(work.tokens for work in plan.scheduled) + self.drafting * drafts
        self.scheduler.update(output, 1e-3 * milliseconds * self.rng.lognormal(0, 0.05))
        self.milliseconds += milliseconds
        self.accepted += sum(accepted)

    def speedups(self, batches):
        """Of each batch of 8 requests for 100 tokens, over plain decoding's 4 steps of prompts and 100 more."""
        plain = 35 * 104 + 1.8 * ROWS * (128 + 99)
        for _ in range(batches):
            before = self.milliseconds
            for _ in range(ROWS):
                self.scheduler.add(sequence(next(self.ids), 100))
            while self.scheduler.sequences:
                self.step()
            yield plain / (self.milliseconds - before)


@pytest.mark.parametrize("drafting", [0.3, 0.9])
def test_drafts_that_cannot_help_the_slowest_request_cost_little(drafting):
    """The others' drafts are right often enough to raise each step's rate, but they would save no step."""
    assert np.median(list(Engine([0.45] * 7 + [0], drafting).speedups(5))) > 0.97


def test_drafts_that_help_every_request_still_speed_up_a_closed_batch():
    engine, as_if_open = Engine([0.8]), Engine([0.8])
    with mock.patch.object(policy, "worth_by_id", return_value={}):
        unweighted = np.median(list(as_if_open.speedups(5)))
    assert np.median(list(engine.speedups(5))) > 0.97 * unweighted > 1.2
    assert engine.accepted > 5 * ROWS * 50


@pytest.mark.parametrize("batch", ["one call", "two calls", "clients", "one waits"])
def test_only_in_a_closed_batch_do_the_quick_requests_go_without_drafts(batch):
    engine = Engine([0.6, 0.6, 0.6, 0], drafting=0)
    for number in range(ROWS + 1 if batch == "one waits" else 4):
        call = {"clients": None, "two calls": number % 2}.get(batch, 0)
        engine.scheduler.add(sequence(number, 400 if number % 4 == 3 else 300, call=call))
    for _ in range(40):
        engine.step()
    assert (engine.accepted > 40) == (batch != "one call")


def test_generate_makes_one_call_of_its_requests_and_as_completed_does_not():
    llm, prompts = shared_llm(tiny()), [ids(3), ids(4)]
    with mock.patch.object(core_of(llm), "add", wraps=core_of(llm).add) as add:
        generate(llm, prompts, greedy(2))
        generate(llm, prompts, greedy(2))
        list(llm.as_completed([{"prompt_token_ids": prompt} for prompt in prompts], greedy(2)))
    calls = [call.args[0].call for call in add.call_args_list]
    assert calls[0] == calls[1] != calls[2] == calls[3] != calls[4]
    assert calls[4:] == [None, None]


def test_a_straggler_that_takes_no_drafts_does_not_slow_the_next_batch():
    fresh, used = Engine([0.8]), Engine([0.8])
    for number in range(ROWS):
        used.scheduler.add(sequence(next(used.ids), 100 if number else 150, speculate=number > 0))
    while used.scheduler.sequences:
        used.step()
    assert next(used.speedups(1)) > 0.97 * next(fresh.speedups(1)) > 1.15


def test_one_straggler_that_takes_drafts_is_not_taken_for_eight():
    engine = Engine([0.8])
    for number in range(ROWS):
        engine.scheduler.add(sequence(number, 300 if number else 800, speculate=not number))
    for _ in range(20):
        engine.step()
    straggler, planner = engine.scheduler.sequences[0], engine.scheduler.policy.planner
    length, start, expected = len(straggler.tokens), engine.milliseconds, []
    for _ in range(100):
        engine.step()
        expected.append(planner.speedup)
    measured = (len(straggler.tokens) - length) * (35 + 1.8 * ROWS) / (engine.milliseconds - start)
    assert measured > 2
    assert np.median(expected) == pytest.approx(measured, rel=0.25)


def test_what_the_lookups_cost_is_learned_within_the_first_batch():
    learned = []
    for seed in range(5):
        engine = Engine([0.3], drafting=0.9, seed=seed)
        next(engine.speedups(1))
        learned.append(engine.scheduler.policy.planner._drafting_seconds(ROWS, 0, 0))
    assert np.median(learned) == pytest.approx(ROWS * 0.9e-3, rel=0.3)
