"""Options that name text mean that text, for each kind of tokenizer. Random walks stand in for a model."""

import json
import random
import re

import numpy as np
import pytest

from sdjax import SamplingParams, StructuredOutputsParams
from sdjax.config import Options
from sdjax.frontend.inputs import Intake
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.prompts import Prompt, PromptReader
from tests.tokenizer_kinds import KINDS, tokenizer_of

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
def intake(request):
    tokenizer = tokenizer_of(request.param)
    reader = PromptReader(tokenizer, len(tokenizer), 512)
    return Intake(Options(model="any"), reader, Vocabulary(tokenizer), frozenset([EOS]), ())


def walk(intake, prompt, constraint, rng):
    """The finished request of a model that picks any token that the mask allows."""
    checked = intake.check(SamplingParams(max_tokens=100, structured_outputs=StructuredOutputsParams(**constraint)))
    assert checked.params.speculate
    (request,) = intake.job(Prompt(None, prompt), checked).requests
    mask = np.zeros((1, -(-intake.reader.vocab_size // 32)), np.uint32)
    while not request.finished:
        request.grammar.fill(mask, request.output_ids)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        request.append([rng.choice(allowed)], 1.0)
    return request


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_a_constraint_that_allows_one_text_gives_that_text(intake, kind):
    for text in TEXTS:
        constraint, expected = CONSTRAINTS[kind](text)
        for prompt in ([0], intake.reader.tokenizer.encode("t")):
            request = walk(intake, prompt, constraint, random.Random(0))
            assert (request.text(), request.finish_reason) == (expected, "stop")


def test_a_regex_matches_the_text_that_is_returned(intake):
    rng, pattern = random.Random(0), " (the|b)<(think|/s)>[ab]{3}"
    texts = {walk(intake, [0], {"regex": pattern}, rng).text() for _ in range(40)}
    assert len(texts) > 10
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_a_grammar_can_still_name_a_special_token(intake):
    request = walk(intake, [0], {"grammar": 'start: "a" <s> "b"'}, random.Random(0))
    assert request.output_ids.count(0) == 1
    assert (request.text(), request.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize("word", ["the", " the", "<think>", "猫", "the bee"])
@pytest.mark.parametrize("before", ["t ", "t\n", 't"'])
def test_a_bad_word_is_banned_as_it_is_tokenized_within_a_text(intake, word, before):
    tokens = tuple(intake.reader.tokenizer.encode(before + word.strip()))
    banned = intake.check(SamplingParams(bad_words=[word])).bad_words
    assert any(tokens[-len(sequence) :] == sequence for sequence in banned)
    assert {intake.vocabulary.decode([*tokens[:1], *one], False).endswith(word.strip()) for one in banned} == {True}
