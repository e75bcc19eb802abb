"""Options that name text mean that text, for each kind of tokenizer. Random walks stand in for a model."""

import json
import random
import re

import numpy as np
import pytest

from sdjax import SamplingParams, StructuredOutputsParams
from sdjax.text.grammar import GrammarMatcher
from tests.support.fake_core import fake_llm
from tests.support.helpers import core_of, run
from tests.support.tokenizer_kinds import KINDS

pytestmark = pytest.mark.quick

EOS = 1
TEXTS = ["<think>ab", "a</s>b", "a<|im_end|>", " the", "猫 the", "a▁b"]
CONSTRAINTS = {
    "choice": lambda text: ({"choice": [text]}, text),
    "regex": lambda text: ({"regex": "".join(map("[{}]".format, text))}, text),
    "grammar": lambda text: ({"grammar": f"start: {json.dumps(text, ensure_ascii=False)}"}, text),
    "json": lambda text: ({"json": {"const": text}}, json.dumps(text, ensure_ascii=False)),
}


@pytest.fixture(scope="module", params=KINDS)
def llm(request):
    return fake_llm(request.param)


def walk(llm, prompt, constraint, rng):
    """The output of a model that picks any token that the mask allows."""
    params = SamplingParams(max_tokens=100, structured_outputs=StructuredOutputsParams(**constraint))
    grammar = llm.llm_engine.inputs.resolve(params).grammar
    assert grammar.allows_drafts
    matcher, output, mask = GrammarMatcher(grammar), [], np.zeros((1, -(-len(llm.get_tokenizer()) // 32)), np.uint32)
    while EOS not in output:
        matcher.fill(mask, output)
        output.append(rng.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()))
    core_of(llm).script = lambda _: output
    return run(llm, [prompt], params)[0].outputs[0]


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_a_constraint_that_allows_one_text_gives_that_text(llm, kind):
    for text in TEXTS:
        constraint, expected = CONSTRAINTS[kind](text)
        for prompt in ([0], llm.get_tokenizer().encode("t")):
            request = walk(llm, prompt, constraint, random.Random(0))
            assert (request.text, request.finish_reason) == (expected, "stop")


def test_a_regex_matches_the_text_that_is_returned(llm):
    rng, pattern = random.Random(0), " (the|b)<(think|/s)>[ab]{3}"
    texts = {walk(llm, [0], {"regex": pattern}, rng).text for _ in range(40)}
    assert len(texts) > 10
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_a_grammar_can_still_name_a_special_token(llm):
    request = walk(llm, [0], {"grammar": 'start: "a" <s> "b"'}, random.Random(0))
    assert request.token_ids.count(0) == 1
    assert (request.text, request.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize("word", ["the", " the", "<think>", "猫", "the bee"])
@pytest.mark.parametrize("before", ["t ", "t\n", 't"'])
def test_a_bad_word_is_banned_as_it_is_tokenized_within_a_text(llm, word, before):
    tokens = tuple(llm.get_tokenizer().encode(before + word.strip()))
    banned = llm.llm_engine.inputs.resolve(SamplingParams(bad_words=[word])).bad_tokens
    assert any(tokens[-len(sequence) :] == sequence for sequence in banned)
    assert {
        llm.llm_engine.inputs.vocabulary.decode([*tokens[:1], *one], False).endswith(word.strip()) for one in banned
    } == {True}
