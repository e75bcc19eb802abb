"""What holds in the engine under every acceptance rule. `tests/spec` has the rules' own tests."""

import dataclasses
import re

import numpy as np
import pytest
import scipy.special

from sdjax import SamplingParams, StructuredOutputsParams
from tests.support.helpers import (
    assert_idle,
    draft,
    generate,
    greedy,
    ids,
    reference_greedy,
    reference_logits,
    run,
    small_llm,
    tiny,
    with_tokenizer,
)

PATTERN = r"[a-p]{12}-\d{6}"


def keeps_all(guess):
    return True


RULES = {
    "block": {"rejection_sample_method": "block"},
    "own": {"rejection_sample_method": keeps_all, "num_tree_nodes": 6},
    "typical": {"rejection_sample_method": "typical", "num_tree_nodes": 6},
    "synthetic": {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3},
    "block_like_gpu": {"rejection_sample_method": "block"},
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.matrix_except("block", "own")
def test_masks_hold_and_logprobs_are_the_targets(name):
    target, keys = with_tokenizer(tiny()), RULES[name]
    llm = small_llm(target, draft(tiny(noise=0.1), **keys), like_gpu=name in ("typical", "block_like_gpu"))
    tokenizer = llm.get_tokenizer()
    letters = tokenizer.convert_tokens_to_ids(list("abc"))
    sampled = SamplingParams(seed=1, max_tokens=40, logprobs=0, ignore_eos=True)
    params = [
        sampled,
        dataclasses.replace(sampled, structured_outputs=StructuredOutputsParams(regex=PATTERN), ignore_eos=False),
        dataclasses.replace(sampled, allowed_token_ids=letters, bad_words=["ab", "cc"]),
        greedy(40, logprobs=0, ignore_eos=True),
    ]
    prompts = [ids(9, seed) for seed in range(4)]
    free, matching, banning, likeliest = outputs = [result.outputs[0] for result in run(llm, prompts, params)]

    assert re.fullmatch(PATTERN, matching.text)
    assert re.fullmatch("[abc]{40}", banning.text)
    assert not re.search("ab|cc", banning.text)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = output.token_ids
        logprobs = scipy.special.log_softmax(reference_logits(target, prompt + tokens), axis=1)[len(prompt) - 1 :]
        got = [entry[token].logprob for token, entry in zip(tokens, output.logprobs, strict=True)]
        assert got == pytest.approx(logprobs[np.arange(len(tokens)), tokens], abs=2e-4)
    is_greedy_text = likeliest.token_ids == reference_greedy(target, prompts[3], 40)
    assert is_greedy_text == (name not in ("own", "synthetic"))

    stats = llm.spec_stats(reset=True)
    assert stats.num_accepted_tokens > 30
    assert stats.changes_distribution == ("changes_distribution=True" in repr(stats)) == ("block" not in name)
    assert generate(llm, prompts[:1], sampled) == [free.token_ids]
    assert llm.spec_stats().changes_distribution == stats.changes_distribution
    if name in ("own", "synthetic"):
        assert llm.spec_stats().mean_acceptance_length > 2.8
    assert_idle(llm)
