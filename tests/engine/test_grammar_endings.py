"""A grammar that is complete ends its request, whatever asks for a longer text."""

import re

import pytest

from sdjax import SamplingParams
from tests.support.helpers import assert_same_output, draft, plain_llm, shared_llm, tiny, with_tokenizer


def test_a_request_goes_on_while_its_grammar_can_and_then_stops():
    folder = with_tokenizer(tiny())
    plain = plain_llm(folder)
    a, b, mark = plain.get_tokenizer().convert_tokens_to_ids(list("ab!"))
    eager = {"logit_bias": {plain.get_tokenizer().eos_token_id: 100}}  # It ends as soon as it may.
    cases = [
        ({"json": {"type": "boolean"}}, {"min_tokens": 20}, "true|false"),
        ({"regex": "[ab]{1,9}"}, eager, "[ab]"),
        ({"regex": "[ab]{1,9}"}, eager | {"min_tokens": 6}, "[ab]{6}"),
        ({"regex": "[ab]{1,9}"}, eager | {"min_tokens": 20}, "[ab]{9}"),
        ({"regex": "[ab]{1,9}"}, eager | {"ignore_eos": True}, "[ab]{9}"),
        ({"regex": "[a-c]{1,9}z?"}, eager | {"allowed_token_ids": [a, b]}, "[ab]{9}"),
        ({"regex": "[ab]{3}(no)?"}, {"min_tokens": 20, "bad_words": ["no"]}, "[ab]{3}"),
        ({"regex": "[ab]{3}!c"}, {"min_tokens": 20, "stop_token_ids": [mark]}, "[ab]{3}!?"),
    ]
    params = [SamplingParams(structured_outputs=keys, max_tokens=30, seed=0, **more) for keys, more, _ in cases]
    expected = plain.generate(["Say:"] * len(cases), params, use_tqdm=False)
    drafted = shared_llm(folder, draft(tiny()), logprobs_mode="processed_logprobs").generate(
        ["Say:"] * len(cases), params, use_tqdm=False
    )
    for (_, more, pattern), result, other in zip(cases, expected, drafted, strict=True):
        (output,) = result.outputs
        assert (output.finish_reason, output.stop_reason) == ("stop", mark if "stop_token_ids" in more else None)
        assert re.fullmatch(pattern, output.text), more
        assert_same_output(other.outputs[0], output)
    assert sum(sum(result.metrics.spec_token_acceptance_counts[1:]) for result in drafted) > 3


@pytest.mark.quick
def test_a_grammar_that_is_not_complete_and_has_no_token_left_aborts():
    llm = plain_llm(with_tokenizer(tiny()))
    allowed = llm.get_tokenizer().convert_tokens_to_ids(["a"])
    params = SamplingParams(structured_outputs={"regex": "aab"}, allowed_token_ids=allowed, min_tokens=9)
    (output,) = llm.generate("Say:", params, use_tqdm=False)[0].outputs
    assert (output.text, output.finish_reason) == ("aa", "abort")
    assert output.error.endswith("structured_outputs and allowed_token_ids")
