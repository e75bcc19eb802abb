"""The scheduler against a make-believe device, with no model."""

import random

import pytest

from sdjax import SamplingParams
from sdjax.core.scheduling.plan import Limits
from sdjax.core.scheduling.scheduler import Scheduler
from sdjax.core.scheduling.sequence import Request

pytestmark = pytest.mark.quick


def request(prompt, new):
    return Request([0] * prompt, prompt, prompt + new, SamplingParams(), 0, salt=None)


def read(scheduler, plan):
    for work in plan.work:
        work.request.unread -= work.logits
        work.request.append([0] * work.logits, 1.0)
    scheduler.retire_finished()


def test_prompt_chunks_fill_the_room_that_decodes_leave():
    scheduler = Scheduler(Limits(4, 16, 100, 16, 512, nodes=3, drafting_limit=500))
    for new in (request(5, 99), request(30, 99)):
        scheduler.add(new)
    counts = []
    for _ in range(4):
        plan = scheduler.schedule(False)
        counts.append([work.count for work in plan.work])
        read(scheduler, plan)
    assert counts == [[5, 11], [4, 12], [4, 7], [4, 4]]


def test_drafts_shrink_before_anything_is_preempted():
    scheduler = Scheduler(Limits(4, 64, 2, 16, 32, nodes=5, drafting_limit=27))
    for _ in range(2):
        scheduler.add(request(9, 20))
    counts = []
    while not scheduler.num_preemptions:
        plan = scheduler.schedule(False)
        counts.append([work.count for work in plan.work])
        read(scheduler, plan)
    assert counts == [[9, 9], [6, 6], [1, 1], [6]]


def test_drafts_share_the_token_budget_and_the_largest_shrink_first():
    scheduler = Scheduler(Limits(4, 64, 100, 16, 512, nodes=7, drafting_limit=500, decode_tokens=16))
    for _ in range(4):
        scheduler.add(request(5, 99))
    read(scheduler, scheduler.schedule(False))
    for running, size in zip(scheduler.running, (7, 1, 7, 3), strict=True):
        running.draft_size = size
    assert [work.count - 1 for work in scheduler.schedule(False).work] == [4, 1, 4, 3]


@pytest.mark.parametrize("seed", range(200))
def test_every_slot_written_is_owned_and_every_request_ends(seed):
    rng = random.Random(seed)
    nodes, page, chunked, run_ahead = (
        rng.choice([0, 3, 20]),
        rng.choice([1, 4, 16]),
        rng.random() < 0.7,
        rng.random() < 0.5,
    )
    tokens = rng.choice([4, 16, 64]) if chunked else 64
    limits = Limits(
        4, tokens, rng.randint(64 // page, 200 // page), page, 64, chunked, nodes, nodes and nodes - 1, nodes and 60
    )
    scheduler, requests = Scheduler(limits), [request(rng.randint(1, 40), rng.randint(1, 24)) for _ in range(12)]
    for new in requests:
        scheduler.add(new)
    device, in_flight = {}, None  # for each request: its computed tokens, length and pages
    for _ in range(2000):
        plan, gained = scheduler.schedule(in_flight is not None), {}
        for new, _, _ in plan.admitted if plan else ():
            device[new] = [0, len(new.tokens), list(new.pages)]
        for work in plan.work if plan else ():
            computed, length, pages = state = device[work.request]
            pages += work.new_pages
            assert pages == work.request.pages
            assert len(work.new_pages) <= limits.max_new_pages
            assert chunked or work.decodes or work.count == length
            if length < work.request.limit:
                assert computed + work.count <= len(pages) * page
                assert bool(work.logits) == (computed + work.count >= length)
                gained[work.request] = work.logits and rng.randint(1, work.logits)
                state[1] += gained[work.request]
                state[0] = state[1] - 1 if work.logits else computed + work.count
        assert not plan or sum(work.count for work in plan.work) <= tokens
        owned = [page for running in scheduler.running for page in running.pages]
        assert len(set(owned)) == len(owned) == limits.num_pages - scheduler.allocator.num_free
        launched = plan and (plan, gained)
        if run_ahead:
            launched, in_flight = in_flight, launched
        for work in launched[0].work if launched else ():
            work.request.unread -= work.logits
            if not work.request.finished:
                work.request.append([0] * launched[1][work.request], 1.0)
        scheduler.retire_finished()
        if all(one.finished for one in requests):
            break
    assert [len(one.tokens) for one in requests] == [one.limit for one in requests]
    assert scheduler.allocator.num_free == limits.num_pages
