"""A drafter that is almost never right gets one log line, and no other does."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax import SamplingParams
from sdjax.core.speculation.watch import AcceptanceWatch
from tests.support.helpers import core_of, draft, generate, greedy, ids, ngram, small_llm, timed_as_a_large_model, tiny

REPORT = "drafts with the target's token"


def reports(caplog):
    return [record.getMessage() for record in caplog.records if REPORT in record.getMessage()]


@pytest.mark.parametrize(("is_auto", "like_gpu"), [(True, False), (False, False), (False, True)])
@pytest.mark.matrix_except("True-False")
def test_only_a_wrong_drafter_is_reported_and_only_once(is_auto, like_gpu, caplog):
    """Under "auto", some of the lookups' drafts are accepted all the while, and the planner pauses the drafter."""
    config = {"method": "auto", "model": tiny(noise=0.1)} if is_auto else draft(tiny(noise=0.1), 2, num_tree_nodes=3)
    llm = small_llm(tiny(), config | {"quantization": "none"}, like_gpu)
    llm = timed_as_a_large_model(llm) if is_auto else llm

    def write():
        llm.reset_draft_history()
        generate(llm, [ids(9)], greedy(110))

    write()
    assert not reports(caplog) and not core_of(llm).scheduler.policy.watch.is_open
    other = load_file(f"{tiny(seed=1)}/model.safetensors")
    # The second has logits that are not finite, and so drafts nothing at all.
    overflowing = other | {"model.norm.weight": np.full(64, 3e38, np.float32)}
    for count, tensors in enumerate([other, overflowing], 1):
        llm.update_weights(tensors, draft=True)
        accepted = llm.spec_stats().num_accepted_tokens
        write()
        assert len(reports(caplog)) == count
        assert tiny(noise=0.1) in reports(caplog)[-1] and "of another family" in reports(caplog)[-1]
        assert not is_auto or llm.spec_stats().num_accepted_tokens > accepted + 8


def test_a_lookup_that_always_fails_is_not_reported(caplog):
    llm = small_llm(tiny(), ngram())
    generate(llm, [list(range(256))], SamplingParams(temperature=50, seed=0, max_tokens=120))
    stats = llm.spec_stats()
    assert stats.num_drafts > 100 > 20 * stats.num_accepted_tokens
    assert not reports(caplog)


@pytest.mark.quick
@pytest.mark.parametrize(("rate", "reported"), [(0, 200), (0.01, 200), (0.2, 0), (0.7, 0)])
def test_the_verdict_comes_within_a_few_hundred_drafts(rate, reported, caplog):
    for hits in np.random.default_rng(0).random((200, 304)) < rate:
        watch = AcceptanceWatch("some/drafter")
        for is_hit in hits.tolist():
            watch.record(is_hit)
        assert not watch.is_open and not watch.claim_step()
    assert len(reports(caplog)) == reported
