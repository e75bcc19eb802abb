"""Masks, bias and penalties against transformers' processors, or NumPy where it has none."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers as hf

from sdjax import SamplingParams
from tests.support.helpers import (
    draft,
    generate,
    greedy,
    ids,
    plain_llm,
    reference_greedy,
    reference_logits,
    repetitive,
    run,
    shared_llm,
    small_llm,
    speculation,
    tiny,
    with_tokenizer,
)
from tests.support.proposers import Bushy

pytestmark = pytest.mark.quick

PROMPT = repetitive(12)


def reference(params, bad_words=()):
    processors, output = hf.LogitsProcessorList(), []
    if params.logit_bias:
        processors.append(hf.SequenceBiasLogitsProcessor({(token,): bias for token, bias in params.logit_bias.items()}))
    if params.allowed_token_ids:
        processors.append(hf.PrefixConstrainedLogitsProcessor(lambda *_: params.allowed_token_ids, 1))
    if bad_words:
        processors.append(hf.NoBadWordsLogitsProcessor(list(bad_words)))
    stops = [1, *(params.stop_token_ids or ())]
    processors.append(hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, stops))
    processors.append(hf.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty)))
    while len(output) < params.max_tokens and not set(output[-1:]) & set(stops):
        logits = torch.tensor(reference_logits(tiny(), PROMPT + output)[-1:])
        logits, counts = (
            processors(torch.tensor([PROMPT + output]), logits)[0].numpy(),
            np.bincount(output, minlength=256),
        )
        output.append(
            int(np.argmax(logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)))
        )
    return output


@pytest.fixture(scope="module")
def cases():
    """Sampling parameters, each with the tokens that it must give."""
    text, tokenizer = reference_greedy(tiny(), PROMPT, 40), plain_llm(with_tokenizer(tiny())).get_tokenizer()
    letters = tokenizer.encode("abcdef ", add_special_tokens=False)
    spelled = tokenizer.decode(reference(greedy(40, allowed_token_ids=letters))).split()[0]
    words = [spelled[1:3], spelled[3:7], "f"]
    settings = [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.6},
        {"frequency_penalty": 0.2},
        {"frequency_penalty": -0.3},
        {"presence_penalty": 2},
        {"presence_penalty": -1, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {7: 3.0}},
        {"logit_bias": {text[0]: -100.0, 9: 1.5}},
        {"allowed_token_ids": letters},
        {"allowed_token_ids": letters, "bad_words": words},
        *({"min_tokens": least, "stop_token_ids": [7], "logit_bias": {7: 50.0}} for least in (1, 2, 6, 7)),
    ]
    banned = [tokenizer.encode(space + word, add_special_tokens=False) for word in words for space in ("", " ")]
    found = [(params := greedy(40, **values), reference(params, params.bad_words and banned)) for values in settings]
    assert len({tuple(tokens) for _, tokens in found} | {tuple(text)}) == len(settings) + 1
    return found


@pytest.mark.parametrize(
    ("method", "like_gpu"), [("none", False), ("ngram", False), ("draft", False), ("self", False), ("draft", True)]
)
@pytest.mark.matrix_except("*-False")
def test_each_request_of_a_batch_follows_its_own_rules(cases, method, like_gpu):
    llm = shared_llm(with_tokenizer(tiny()), speculation(method), like_gpu=like_gpu)
    cases = [*cases, (greedy(40), reference(greedy(40)))] * 2  # so that rows are reused, with rules and without
    assert generate(llm, [PROMPT] * len(cases), [params for params, _ in cases]) == [tokens for _, tokens in cases]
    assert method == "none" or llm.spec_stats().num_accepted_tokens > 40
    assert method != "self" or llm.spec_stats().draft_acceptance_rate == 1  # the drafter follows them too


def test_a_tree_node_sees_its_own_path_and_not_its_siblings(cases):
    llm = small_llm(with_tokenizer(tiny()), {"proposer": Bushy(3)})
    assert generate(llm, [PROMPT] * len(cases), [params for params, _ in cases]) == [tokens for _, tokens in cases]
    assert llm.spec_stats().num_accepted_tokens > 40


def test_rules_and_filters_under_sampling_give_the_plain_text(cases):
    folder = with_tokenizer(tiny())
    params = [dataclasses.replace(own, temperature=0.9, min_p=0.05, seed=i) for i, (own, _) in enumerate(cases)]
    llm, prompts = shared_llm(folder, speculation("self"), like_gpu=False), [ids(9)] * len(params)
    assert generate(llm, prompts, params) == generate(plain_llm(folder), prompts, params)
    assert llm.spec_stats().draft_acceptance_rate == 1


def test_a_request_whose_rules_leave_no_token_is_aborted_alone(caplog):
    llm = shared_llm(with_tokenizer(tiny()), speculation("self"), like_gpu=False)
    only_a = SamplingParams(
        allowed_token_ids=llm.get_tokenizer().encode("a", add_special_tokens=False), bad_words=["aa"]
    )
    stuck, fine = (result.outputs[0] for result in llm.generate(["x", "x"], [only_a, greedy(9)], use_tqdm=False))
    assert (stuck.text, stuck.finish_reason, len(fine.token_ids)) == ("a", "abort", 9)
    assert "no token is allowed here by its allowed_token_ids and bad_words" in caplog.text
    assert "float16" not in caplog.text


def test_a_dead_end_keeps_the_draft_tokens_that_were_accepted_before_it(caplog):
    folder = with_tokenizer(tiny())
    plain, drafting = plain_llm(folder), shared_llm(folder, draft(tiny()))
    letter = plain.get_tokenizer().convert_tokens_to_ids("a")
    for length in range(4, 9):
        params = greedy(12, allowed_token_ids=[letter], bad_words=["a" * (length + 1)], logprobs=0)
        for llm in (plain, drafting):
            (output,) = run(llm, [PROMPT], params)[0].outputs
            assert (output.text, len(output.logprobs), output.finish_reason) == ("a" * length, length, "abort")
    assert drafting.spec_stats().num_accepted_tokens
    assert caplog.text.count("was aborted") == 10
    stopped = greedy(12, allowed_token_ids=[letter], bad_words=["aaaa"], stop="aaa")
    assert run(drafting, [PROMPT], stopped)[0].outputs[0].finish_reason == "stop"
