"""The scheduler against a make-believe device, with no model."""

import itertools
import pickle
import random

import pytest

from sdjax import SamplingParams
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.messages import NewSequence
from sdjax.core.scheduler import Scheduler
from sdjax.core.scheduler_output import StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.policy import DraftPolicy, FixedDrafts

pytestmark = pytest.mark.quick

IDS = itertools.count()


def scheduler_with(sequences, drafter, **limits):
    """Each sequence is given as the lengths of its prompt and its output."""
    limits = Limits(**{"rows": 4, "page_size": 16, "max_model_len": 512} | limits, drafter=DrafterLimits(**drafter))
    scheduler = Scheduler(limits, FixedDrafts(limits) if limits.drafter.nodes else DraftPolicy())
    for prompt, new in sequences:
        scheduler.add(Sequence(NewSequence(next(IDS), [0] * prompt, prompt + new, SamplingParams(), 0, salt=None)))
    return scheduler


def read(scheduler, plan, gains=None):
    """By default, every draft is accepted."""
    gains = [work.logits for work in plan.scheduled] if gains is None else gains
    zeros = [0] * len(gains)
    output = StepOutput([[0] * gain for gain in gains], zeros, zeros, zeros)
    updates = scheduler.take_tokens(output)
    scheduler.learn(output, None)
    return updates


def step(scheduler, held=()):
    plan = scheduler.schedule(held)
    read(scheduler, plan)
    return [work.tokens for work in plan.scheduled]


def test_prompt_chunks_fill_the_room_that_decodes_leave():
    scheduler = scheduler_with([(5, 99), (30, 99)], {"nodes": 3, "drafting_limit": 500}, tokens=16, num_pages=100)
    assert [step(scheduler) for _ in range(4)] == [[5, 11], [4, 12], [4, 7], [4, 4]]


def test_drafts_shrink_before_anything_is_preempted():
    scheduler = scheduler_with([(9, 20)] * 2, {"nodes": 5, "drafting_limit": 27}, tokens=64, num_pages=2)
    counts = []
    while not scheduler.num_preemptions:
        counts.append(step(scheduler))
    assert counts == [[9, 9], [6, 6], [1, 1], [6]]


def test_drafts_share_the_token_budget_and_the_largest_shrink_first():
    drafter = {"nodes": 7, "drafting_limit": 500}
    scheduler = scheduler_with([(5, 99)] * 4, drafter, tokens=64, num_pages=100, decode_tokens=16)
    step(scheduler)
    scheduler.policy.sizes[:] = 7, 1, 7, 3
    assert [count - 1 for count in step(scheduler)] == [4, 1, 4, 3]


def test_a_sequence_that_is_held_delays_no_other():
    scheduler = scheduler_with([(5, 99), (6, 99), (7, 99)], {}, tokens=64, num_pages=100)
    first, second, _ = scheduler.sequences
    assert [step(scheduler, held) for held in ([first], [second], [])] == [[6, 7], [1, 5], [1, 1, 1]]


def test_messages_are_plain_data():
    scheduler = scheduler_with([(5, 1)], {}, tokens=64, num_pages=100)
    plan = scheduler.schedule()
    sent = pickle.dumps(plan)
    updates = read(scheduler, plan)
    assert updates[0].finish.reason == "length"
    assert pickle.loads(pickle.dumps(updates)) == updates
    assert plan.admitted[0].pages
    assert pickle.loads(sent) == plan  # It shares nothing with the sequence, which has since grown and ended.


@pytest.mark.parametrize("seed", range(200))
def test_every_slot_written_is_owned_and_every_request_ends(seed):
    rng = random.Random(seed)
    nodes, page = rng.choice([0, 3, 20]), rng.choice([1, 4, 16])
    chunked, async_scheduling = rng.random() < 0.7, rng.random() < 0.5
    tokens = rng.choice([4, 16, 64]) if chunked else 64
    scheduler = scheduler_with(
        [(rng.randint(1, 40), rng.randint(1, 24)) for _ in range(12)],
        {"nodes": nodes, "scratch": nodes - 1, "drafting_limit": 60} if nodes else {},
        tokens=tokens,
        num_pages=rng.randint(64 // page, 200 // page),
        page_size=page,
        chunked=chunked,
    )
    limits, sequences = scheduler.limits, list(scheduler.sequences.values())
    device, in_flight = {}, None  # For each sequence, the device has its computed tokens, its length and its pages.
    for _ in range(2000):
        plan, gains = scheduler.schedule(), []
        for new in plan.admitted if plan else ():
            device[new.given.id] = [0, len(new.tokens), list(new.pages)]
        for work in plan.scheduled if plan else ():
            computed, length, pages = state = device[work.id]
            sequence = scheduler.sequences[work.id]
            new_pages = dict(plan.cache.new_pages).get(work.row, [])
            pages += new_pages
            assert pages == sequence.pages
            assert len(new_pages) <= limits.max_new_pages
            assert chunked or work.decodes or work.tokens == length
            gains.append(0)
            if length < sequence.limit:
                assert computed + work.tokens <= len(pages) * page
                assert bool(work.logits) == (computed + work.tokens >= length)
                gains[-1] = work.logits and rng.randint(1, work.logits)
                state[1] += gains[-1]
                state[0] = state[1] - 1 if work.logits else computed + work.tokens
        assert not plan or sum(work.tokens for work in plan.scheduled) <= tokens
        owned = [page for running in scheduler.running for page in running.pages]
        assert len(set(owned)) == len(owned) == limits.num_pages - scheduler.kv_cache.pools[0].num_free
        launched = plan and (plan, gains)
        if async_scheduling:
            launched, in_flight = in_flight, launched
        if launched:
            read(scheduler, *launched)
        if not scheduler.sequences:
            break
    assert [len(one.tokens) for one in sequences] == [one.limit for one in sequences]
    assert scheduler.kv_cache.pools[0].num_free == limits.num_pages
