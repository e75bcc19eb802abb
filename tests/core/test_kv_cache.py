"""The pages of sliding layers, against a make-believe device that checks every key that a step would read."""

import itertools
import random

import pytest

from sdjax import SamplingParams
from sdjax.cache.pages import pages_for
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.messages import NewSequence
from sdjax.core.scheduler import Scheduler
from sdjax.core.scheduler_output import StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.policy import DraftPolicy, FixedDrafts

pytestmark = pytest.mark.quick

PAGE = 4
IDS = itertools.count()


class Device:
    """A slot holds the text up to its token. Every sampled token is 7, and a rejected node leaves None."""

    def __init__(self, window, nodes=0, seed=0, **limits):
        drafter = DrafterLimits(nodes=nodes, drafting_limit=10**6)
        defaults = {"rows": 4, "tokens": 16, "num_pages": 1000, "max_model_len": 4000}
        limits = Limits(**defaults | limits, page_size=PAGE, window=window, drafter=drafter)
        self.scheduler = Scheduler(limits, FixedDrafts(limits) if nodes else DraftPolicy())
        self.window, self.rng = window, random.Random(seed)
        self.window_table, self.slots, self.rows, self.in_flight = {}, {}, {}, None

    def add(self, prompt, new):
        sequence = Sequence(NewSequence(next(IDS), prompt, len(prompt) + new, SamplingParams(), 0, salt=b""))
        self.scheduler.add(sequence)
        return sequence

    def step(self, async_scheduling=False):
        plan = self.scheduler.schedule()
        due, self.in_flight = self.in_flight, plan and self._run(plan)
        if not async_scheduling:
            due, self.in_flight = self.in_flight, None
        if due:
            self.scheduler.take_tokens(due)
            self.scheduler.learn(due, None)

    def finish(self):
        while self.scheduler.sequences:
            self.step()

    def held(self):
        _, pool = self.scheduler.kv_cache.pools
        return pool.num_pages - pool.num_free

    def _run(self, plan):
        self.window_table.update(plan.cache.window_pages)
        for new in plan.admitted:
            self.rows[new.row] = list(new.tokens), new.computed
        steps = [(work, *self.rows[work.row]) for work in plan.scheduled]
        steps = [
            (work, text, start, len(text) < self.scheduler.sequences[work.id].limit) for work, text, start in steps
        ]
        gains = [self.rng.randint(1, work.logits) if work.logits and runs else 0 for work, _, _, runs in steps]
        for (work, text, start, runs), gain in zip(steps, gains, strict=True):
            text += [7] * gain
            for position in range(start, start + work.tokens * runs):
                is_kept = position < len(text) - (gain > 0)
                self.slots[self._slot(work, position)] = tuple(text[: position + 1]) if is_kept else None
        for (work, text, start, runs), gain in zip(steps, gains, strict=True):
            end = len(text) - 1 if gain else start + work.tokens * runs
            for position in range(max(0, start - self.window), end) if runs else ():
                assert self.slots[self._slot(work, position)] == tuple(text[: position + 1])
            self.rows[work.row] = text, end
        zeros = [0] * len(gains)
        return StepOutput([[7] * gain for gain in gains], zeros, zeros, zeros)

    def _slot(self, work, position):
        return self.window_table[self.scheduler.sequences[work.id].pages[position // PAGE]], position % PAGE


def test_a_request_holds_no_more_at_ten_times_the_window_than_at_two_times():
    device = Device(window=32, nodes=3, window_pages=1000)
    sequence, held = device.add([1] * 5, 400), {}
    while not sequence.finish:
        device.step()
        windows = len(sequence.tokens) // 32
        held[windows] = max(held.get(windows, 0), device.held())
    assert 8 < held[10] <= held[2] <= device.scheduler.limits.window_pages_for(400, 4)
    assert device.held() == 0


def test_a_prefix_is_shared_while_its_last_window_is_left_and_is_renewed_when_not():
    device, text = Device(window=8, window_pages=12), list(range(101))

    def cached(prompt):
        sequence = device.add(prompt, 1)
        device.finish()
        return sequence.cached_tokens

    assert [cached(text), cached(text), cached(text[:81])] == [0, 100, 80]
    assert [cached(text[:21]), cached(text[:21])] == [0, 20]


@pytest.mark.parametrize("seed", range(30))
def test_every_step_finds_its_window_and_every_page_comes_back(seed):
    rng = random.Random(seed)
    window, async_scheduling = rng.choice([1, 3, 8, 21, 30]), seed % 2
    window_pages = 1 + pages_for(window + 1, PAGE) + rng.choice([0, 2, 30])  # One sequence needs the least of these.
    device = Device(window, rng.choice([0, 2, 9]), seed, window_pages=window_pages, num_pages=rng.choice([30, 200]))
    stems = [rng.choices(range(3), k=70) for _ in range(2)]
    sequences = []
    for turn in range(20_000):
        if len(sequences) < 40 and rng.random() < 0.2:
            sequences.append(device.add(rng.choice(stems)[: rng.randint(1, 70)], rng.randint(1, 40)))
        if turn % 50 == 49:
            device.scheduler.abort([rng.choice(sequences).id])
        device.step(async_scheduling)
        if len(sequences) == 40 and not device.scheduler.sequences:
            break
    assert all(sequence.finish for sequence in sequences)
    assert any(sequence.cached_tokens for sequence in sequences) or window_pages < 30
    assert device.held() == 0
    assert device.scheduler.kv_cache.usage == 0
