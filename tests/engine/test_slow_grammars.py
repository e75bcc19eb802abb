"""A grammar whose masks are slow delays only its own request."""

import threading
import time
from unittest import mock

import pytest

from sdjax.text.grammar import GrammarMatcher
from tests.support.helpers import assert_idle, draft, greedy, plain_llm, shared_llm, tiny, with_tokenizer

pytestmark = pytest.mark.quick

CONSTRAINED = greedy(20, structured_outputs={"regex": "[a-f]{30}"})


@pytest.fixture
def slow_masks():
    """The first mask costs 0.1 s of its thread's time. Later ones wait for the event."""
    go_on, fill, calls = threading.Event(), GrammarMatcher.fill, []

    def slowly(self, masks, output):
        calls.append(len(masks))
        began = time.thread_time()
        while len(calls) == 1 and time.thread_time() < began + 0.1:
            pass
        assert len(calls) == 1 or go_on.wait(60)
        fill(self, masks, output)

    with mock.patch.object(GrammarMatcher, "fill", slowly):
        yield go_on
        go_on.set()


@pytest.fixture(scope="module")
def expected():
    results = plain_llm(with_tokenizer(tiny())).generate(["a", "b"], [CONSTRAINED, greedy(40)], use_tqdm=False)
    return [result.outputs[0].text for result in results]


@pytest.mark.parametrize("aborts", [False, True])
def test_others_finish_under_speculation_while_its_mask_is_being_made(expected, slow_masks, aborts):
    llm = shared_llm(with_tokenizer(tiny()), draft(tiny()))
    slow = llm.stream("a", CONSTRAINED)
    text = next(slow).outputs[0].text
    assert llm.generate("b", greedy(40), use_tqdm=False)[0].outputs[0].text == expected[1]
    assert llm.spec_stats().num_accepted_tokens > 20
    assert llm.llm_engine.get_num_unfinished_requests() == 1
    if aborts:
        slow.close()
    else:
        slow_masks.set()
        assert text + "".join(chunk.outputs[0].text for chunk in slow) == expected[0]
    assert_idle(llm)
