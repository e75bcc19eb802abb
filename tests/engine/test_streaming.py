import pytest

from sdjax import SamplingParams
from tests.support.helpers import (
    assert_idle,
    assert_same_logprobs,
    assert_same_output,
    draft,
    greedy,
    joined,
    metric,
    plain_llm,
    shared_llm,
    tiny,
    with_tokenizer,
)

pytestmark = pytest.mark.quick


@pytest.fixture
def llm():
    return shared_llm(with_tokenizer(tiny()), draft(tiny(), 5))


@pytest.mark.parametrize("n", [1, 6])
def test_the_chunks_add_up_to_the_plain_output(llm, n):
    params = SamplingParams(n=n, seed=0, max_tokens=60, logprobs=1, prompt_logprobs=1, stop=["e", "ab"])
    chunks = list(llm.stream("héllo " * 8, params))
    (expected,) = plain_llm(with_tokenizer(tiny())).generate("héllo " * 8, params, use_tqdm=False)
    for output in expected.outputs:
        assert_same_output(joined(chunks, output.index), output)
    assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert max(len(output.token_ids) for chunk in chunks for output in chunk.outputs) == 6
    assert_same_logprobs(chunks[0].prompt_logprobs, expected.prompt_logprobs)
    assert all(chunk.prompt_logprobs is None for chunk in chunks[1:])


def test_closing_or_dropping_a_stream_frees_its_pages(llm):
    aborted = metric(llm, "request_success")
    closed, dropped, unstarted = (llm.stream("a", greedy(400, n=2, ignore_eos=True)) for _ in range(3))
    next(closed), next(dropped)
    assert metric(llm, "num_requests_running") == 4
    closed.close()
    assert metric(llm, "num_requests_running") == 2
    del dropped, unstarted
    assert metric(llm, "request_success") == aborted + 4
    assert_idle(llm)


def test_the_stop_tokens_text_is_shown_only_on_request(llm):
    (x,) = llm.get_tokenizer().encode("x", add_special_tokens=False)
    for include in (False, True):
        params = greedy(logit_bias={x: 100}, stop_token_ids=[x], include_stop_str_in_output=include)
        output = joined(list(llm.stream("a", params)))
        assert (output.text, output.token_ids, output.stop_reason) == ("x" * include, [x], x)


def test_without_detokenizing_there_are_only_ids(llm):
    output = joined(list(llm.stream("a", greedy(5, detokenize=False, logprobs=0))))
    assert (output.text, len(output.token_ids)) == ("", 5)
    assert {one.decoded_token for entry in output.logprobs for one in entry.values()} == {None}
