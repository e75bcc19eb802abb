"""A batch whose caller waits for its last request, on a make-believe machine."""

import itertools
import random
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
from sdjax.core.speculation.policy import AdaptiveDrafts

pytestmark = pytest.mark.quick

NODES = 7
ROWS = 8


def sequence(number, new_tokens, **values):
    return Sequence(NewSequence(number, [0] * 128, 128 + new_tokens, SamplingParams(**values), 0, salt=None))


class Engine:
    """The real scheduler and planner. A step takes 35 ms, 1.8 more for each token, and `drafting` more for each draft.

    The nodes of request i are each accepted with the chance `qualities[i % len(qualities)]`.
    """

    def __init__(self, qualities, drafting=0.3, seed=0):
        drafter = DrafterLimits(nodes=NODES, drafting_limit=1000, planned_depth=0)
        limits = Limits(rows=ROWS, tokens=256, num_pages=999, page_size=16, max_model_len=1024, drafter=drafter)
        self.scheduler = Scheduler(limits, AdaptiveDrafts(Buckets.choose(limits, 20, False), True))
        self.scheduler.policy.planner.random = random.Random(seed).random
        self.qualities, self.drafting, self.rng = qualities, drafting, np.random.default_rng(seed)
        self.milliseconds = self.accepted = 0
        self.ids = itertools.count()

    def chances(self, work):
        return self.qualities[work.id % len(self.qualities)] ** np.arange(1, NODES + 1)

    def step(self):
        plan, forecast = self.scheduler.schedule(), np.zeros((ROWS, 3 * NODES + 2))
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
        self.scheduler.take_tokens(output)
        self.scheduler.learn(output, 1e-3 * milliseconds * self.rng.lognormal(0, 0.05))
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


def test_drafts_that_cost_more_than_they_yield_are_soon_paused():
    assert np.median(list(Engine([0.45] * 7 + [0], drafting=0.9).speedups(5))) > 0.97


def test_drafts_that_help_every_request_still_speed_up_a_batch():
    engine = Engine([0.8])
    assert np.median(list(engine.speedups(5))) > 1.2
    assert engine.accepted > 5 * ROWS * 50


def test_a_long_request_that_takes_no_drafts_does_not_slow_the_next_batch():
    fresh, used = Engine([0.8]), Engine([0.8])
    for number in range(ROWS):
        used.scheduler.add(sequence(next(used.ids), 100 if number else 150, speculate=number > 0))
    while used.scheduler.sequences:
        used.step()
    assert next(used.speedups(1)) > 0.97 * next(fresh.speedups(1)) > 1.15


def test_what_the_model_free_drafters_cost_is_learned_within_the_first_batch():
    learned = []
    for seed in range(5):
        engine = Engine([0.3], drafting=0.9, seed=seed)
        next(engine.speedups(1))
        learned.append(engine.scheduler.policy.planner._drafting_seconds(ROWS, 0, 0))
    assert np.median(learned) == pytest.approx(ROWS * 0.9e-3, rel=0.3)


def test_a_prompts_reading_has_to_pay_off_within_a_short_reply_until_the_reply_has_grown():
    policy = Engine([0.8]).scheduler.policy
    roomy, nearly_over = sequence(0, 800), sequence(1, 4)
    at_first = policy._backlog_share([roomy])
    assert policy._backlog_share([nearly_over]) > at_first == policy._backlog_share([sequence(2, 100)]) > 128 / 24
    roomy.tokens += [0] * 200
    assert policy._backlog_share([roomy]) < at_first / 3


@pytest.mark.parametrize(("is_head", "unread"), [(False, 128), (True, 0)])
def test_exploring_is_charged_for_an_unread_prompt_unless_the_drafter_is_a_head_that_reads_it_anyway(is_head, unread):
    drafter = DrafterLimits(nodes=NODES, drafting_limit=1000, planned_depth=4, absorbs=True, reads_features=is_head)
    limits = Limits(rows=ROWS, tokens=256, num_pages=999, page_size=16, max_model_len=1024, drafter=drafter)
    policy = AdaptiveDrafts(Buckets.choose(limits, 20, False), True)
    with mock.patch.object(policy.planner, "choose_setting", wraps=policy.planner.choose_setting) as choose_setting:
        policy.begin([], [sequence(0, 100)])
    (traffic,) = choose_setting.call_args.args
    assert traffic.can_use_draft_model
    assert (traffic.least_backlog, traffic.backlog) == (unread, unread / 12)
