"""Which states of recurrent layers the prefix cache keeps, while agents work."""

import itertools
import random

import pytest

from sdjax import SamplingParams
from sdjax.core.kv_cache.manager import KVCacheManager
from sdjax.core.limits import Limits
from sdjax.core.messages import NewSequence
from sdjax.core.sequence import Sequence

pytestmark = pytest.mark.quick

PAGE = 16
ASSISTANT, THINK, LINE = [1, 2, 3], 4, 3


def cached_tokens(cache, prompt, reply):
    """Takes one request through its life, and returns how much of its prompt it did not have to read."""
    sequence = Sequence(NewSequence(0, prompt, len(prompt) + len(reply), SamplingParams(), 0, salt=b""))
    sequence.row = 0
    hit = cache.longest_hit(sequence)
    assert cache.admit(sequence, hit)
    computed = len(hit.pages) * PAGE
    while computed < len(prompt):
        computed = cache.allocate_chunk(sequence, len(prompt))
        cache.take_updates([0])
    sequence.tokens += reply
    cache.cache_full_pages(sequence, cache.allocate(sequence, len(sequence.tokens)), 0)
    cache.free(sequence)
    return len(hit.pages) * PAGE


def agent(seed, calls_per_question):
    """Yields prompts and replies. As in Qwen3.5's template, only the running task keeps its reasoning."""
    rng = random.Random(seed)

    def text():
        return rng.choices(range(9, 999), k=rng.randrange(20, 90))

    settled = text()
    for calls in calls_per_question:
        settled += text()
        running = list(settled)
        for _ in range(calls + 1):
            prompt, reasoning, said, result = [*running, *ASSISTANT, THINK, LINE], text(), text(), text()
            yield prompt, reasoning + said
            running = prompt + reasoning + said + result
            settled += ASSISTANT + said + result


def shortfalls(requests, states=4):
    """For each request, how many more tokens a model without recurrent layers finds in the cache."""
    sizes = {"rows": 8, "tokens": 10**4, "num_pages": 10**4, "page_size": PAGE, "max_model_len": 10**5}
    plain, recurrent = (KVCacheManager(Limits(**sizes, saved_states=count)) for count in (0, states))
    return [cached_tokens(plain, *request) - cached_tokens(recurrent, *request) for request in requests]


LONGEST_REPLY = 2 * 90 + 2 * PAGE  # No state is saved within a reply.


@pytest.mark.parametrize("calls", [[8, 8, 8], [0, 0, 0, 8, 0, 8, 1]])
@pytest.mark.parametrize("seed", range(5))
def test_a_new_question_goes_on_from_the_start_of_the_last_task(seed, calls):
    assert max(shortfalls(agent(seed, calls))) < LONGEST_REPLY


def test_a_tasks_start_outlives_the_short_requests_that_an_agent_sends_on_the_side():
    asides = (next(agent(seed, [0])) for seed in itertools.count(100))
    requests = itertools.chain.from_iterable(zip(agent(0, [8, 8, 8]), asides, strict=False))
    assert max(shortfalls(requests)) < LONGEST_REPLY


def test_as_many_agents_as_states_each_keep_their_latest():
    in_turns = itertools.chain.from_iterable(zip(*(agent(seed, [8]) for seed in range(4)), strict=True))
    assert max(shortfalls(in_turns)) < LONGEST_REPLY


@pytest.mark.parametrize(("agents", "states"), [(3, 4), (12, 16)])
def test_the_starts_of_tasks_give_way_to_agents_that_take_no_turns(agents, states):
    steps = [agent(seed, [20]) for seed in range(agents)]
    order = random.Random(0).sample(steps * 21, 21 * agents)
    misses = sum(tokens >= LONGEST_REPLY for tokens in shortfalls(map(next, order), states))
    assert misses <= agents // 3  # An agent that has sent only one request looks like a request on the side.
