"""`SamplingParams.logprob_token_ids`, against transformers."""

import numpy as np
import pytest
from scipy.special import log_softmax

from sdjax import SamplingParams
from tests.support.helpers import draft, greedy, ids, reference_logits, run, shared_llm, small_llm, tiny

PROMPT = ids(37)


def assert_reports(entries, tokens, logits, beside):
    """Each entry has its token and those that `beside` gives for its logprobs, with their true values and ranks."""
    assert len(entries) == len(tokens)
    for entry, token, logprobs in zip(entries, tokens, log_softmax(logits, axis=1), strict=True):
        assert list(entry) == list(dict.fromkeys([token, *beside(logprobs)]))
        for one, got in entry.items():
            assert got.logprob == pytest.approx(logprobs[one], abs=1e-4)
            assert (logprobs > logprobs[one] + 1e-4).sum() < got.rank <= (logprobs > logprobs[one] - 1e-4).sum()


def two_likeliest(logprobs):
    return np.argsort(-logprobs)[:2].tolist()


@pytest.mark.parametrize("like_gpu", [False, True])
def test_named_tokens_are_reported_under_speculation_beside_requests_for_the_likeliest(like_gpu):
    llm = shared_llm(tiny(), draft(tiny()), like_gpu=like_gpu)
    many = list(range(255, 235, -1))
    params = [
        greedy(12, logprob_token_ids=[200, 0, 7, 200], prompt_logprobs=2),
        greedy(12, logprobs=2),
        SamplingParams(seed=1, max_tokens=12, logprobs=20, logprob_token_ids=many),
    ]
    results = run(llm, [PROMPT] * 3, params)
    assert llm.spec_stats().num_accepted_tokens

    for result, beside in zip(results, [lambda _: [200, 0, 7], two_likeliest, lambda _: many], strict=True):
        (output,) = result.outputs
        logits = reference_logits(tiny(), PROMPT + output.token_ids[:-1])
        assert_reports(output.logprobs, output.token_ids, logits[len(PROMPT) - 1 :], beside)
    assert_reports(results[0].prompt_logprobs[1:], PROMPT[1:], logits[: len(PROMPT) - 1], two_likeliest)


def test_processed_logprobs_show_that_a_named_token_was_ruled_out():
    llm = small_llm(tiny(), logprobs_mode="processed_logprobs")
    (result,) = run(llm, [PROMPT], SamplingParams(max_tokens=1, allowed_token_ids=[3, 4], logprob_token_ids=[3, 4, 5]))
    (entry,) = result.outputs[0].logprobs
    expected = log_softmax(reference_logits(tiny(), PROMPT)[-1, [3, 4]])
    assert [entry[token].logprob for token in (3, 4, 5)] == pytest.approx([*expected, -np.inf], abs=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"logprob_token_ids": [256]}, r"logprob_token_ids has the ids \[256\], outside the vocabulary"),
        ({"logprob_token_ids": [-1]}, "logprob_token_ids"),
        ({"logprob_token_ids": list(range(21))}, "21 ids, more than max_logprobs=20"),
        ({"logprob_token_ids": [1, 2], "logprobs": 5}, "logprobs=5 cannot stand beside 2"),
    ],
)
def test_bad_ids_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        run(shared_llm(tiny(), draft(tiny()), like_gpu=False), [PROMPT], greedy(1, **values))
