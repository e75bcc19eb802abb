"""A batch whose caller waits for its last request, on a make-believe machine."""

from unittest import mock

import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.core.messages import NewSequence
from sdjax.core.scheduling import draft_policy
from sdjax.core.scheduling.buckets import Buckets
from sdjax.core.scheduling.draft_policy import AdaptiveDrafts
from sdjax.core.scheduling.limits import DrafterLimits, Limits
from sdjax.core.scheduling.plan import StepOutput
from sdjax.core.scheduling.scheduler import Scheduler
from sdjax.core.scheduling.sequence import Sequence
from sdjax.core.scheduling.stragglers import chances_of_ending_last

pytestmark = pytest.mark.quick

NODES = 7
ROWS = 8


def sequence(number, new_tokens, can_stop=False):
    given = NewSequence(number, [0] * 128, 128 + new_tokens, SamplingParams(), 0, salt=None)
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

    def __init__(self, qualities, drafting=0.3):
        drafter = DrafterLimits(nodes=NODES, drafting_limit=1000, planned_depth=NODES)
        limits = Limits(rows=ROWS, tokens=256, num_pages=999, page_size=16, max_model_len=1024, drafter=drafter)
        self.scheduler = Scheduler(limits, AdaptiveDrafts(Buckets.choose(limits, 20, False), True))
        self.qualities, self.drafting, self.rng = qualities, drafting, np.random.default_rng(0)
        self.milliseconds = self.accepted = 0

    def chances(self, work):
        return self.qualities[work.sequence.id % len(self.qualities)] ** np.arange(1, NODES + 1)

    def step(self):
        plan, forecast = self.scheduler.schedule(False), np.zeros((ROWS, 3 * NODES + 1))
        nodes = [work.tokens - 1 if work.decodes else 0 for work in plan.work]
        accepted = [int((self.chances(w)[:n] > self.rng.random()).sum()) for w, n in zip(plan.work, nodes, strict=True)]
        tokens = [[0] * (1 + count) * bool(work.logits) for work, count in zip(plan.work, accepted, strict=True)]
        for work in plan.work:
            forecast[work.row, :NODES] = self.chances(work)
        output = StepOutput(tokens, nodes, accepted, [0] * len(nodes), forecast=forecast)
        self.scheduler.update(plan, output)

        drafts = sum(one.drafts for one in plan.drafting)
        milliseconds = 35 + 1.8 * sum(work.tokens for work in plan.work) + self.drafting * drafts
        self.scheduler.policy.learn(plan, output, 1e-3 * milliseconds * self.rng.lognormal(0, 0.05), stale=False)
        self.milliseconds += milliseconds
        self.accepted += sum(accepted)

    def speedups(self, batches):
        """Of each batch of 8 requests for 100 tokens, over plain decoding's 4 steps of prompts and 100 more."""
        plain = 35 * 104 + 1.8 * ROWS * (128 + 99)
        for _ in range(batches):
            before = self.milliseconds
            for number in range(ROWS):
                self.scheduler.add(sequence(number, 100))
            while self.scheduler.sequences:
                self.step()
            yield plain / (self.milliseconds - before)


@pytest.mark.parametrize("drafting", [0.3, 0.9])
def test_drafts_that_cannot_help_the_slowest_request_cost_little(drafting):
    """The others' drafts are right often enough to raise each step's rate, but they would save no step."""
    assert np.median(list(Engine([0.45] * 7 + [0], drafting).speedups(5))) > 0.97


def test_drafts_that_help_every_request_still_speed_up_a_closed_batch():
    engine, as_if_open = Engine([0.8]), Engine([0.8])
    with mock.patch.object(draft_policy, "worth_by_id", return_value={}):
        unweighted = np.median(list(as_if_open.speedups(5)))
    assert np.median(list(engine.speedups(5))) > 0.97 * unweighted > 1.2
    assert engine.accepted > 5 * ROWS * 50


@pytest.mark.parametrize("arrival", ["together", "later", "waits"])
def test_where_requests_come_and_go_each_ones_drafts_count(arrival):
    engine = Engine([0.6, 0.6, 0.6, 0], drafting=0)
    for number in range(ROWS + 1 if arrival == "waits" else 4):
        engine.scheduler.add(sequence(number, 400 if number % 4 == 3 else 300))
        if arrival == "later":
            engine.step()
    for _ in range(40):
        engine.step()
    assert (engine.accepted > 40) == (arrival != "together")


def test_what_the_lookups_cost_is_learned_within_the_first_batch():
    engine = Engine([0.3], drafting=0.9)
    list(engine.speedups(1))
    assert engine.scheduler.policy.planner._drafting_seconds(ROWS, 0, 0) == pytest.approx(ROWS * 0.9e-3, rel=0.25)
