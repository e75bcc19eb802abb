"""Bad words in any tokenisation, and the tokens that a generation config suppresses."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from sdjax import SamplingParams, spec
from sdjax.models import load_model
from sdjax.text.bad_words import BadWords, WordFilter
from sdjax.text.detokenizer import Vocabulary
from tests.support.helpers import (
    SMOL,
    copy_of,
    draft,
    generate,
    greedy,
    ids,
    reference_greedy,
    reference_model,
    small_llm,
    tiny,
)
from tests.support.tokenizer_kinds import KINDS, tokenizer_of


@pytest.mark.quick
@pytest.mark.parametrize("kind", [*KINDS, pytest.param("smol", marks=pytest.mark.download)])
def test_exactly_the_tokens_that_would_complete_a_word_are_banned(kind):
    """The reference decodes the text with each token in turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL) if kind == "smol" else tokenizer_of(kind)
    vocabulary, rng = Vocabulary(tokenizer), random.Random(0)
    words = ["the", " ab", "aab", "h é", "Paris", "s>"]
    words_filter = WordFilter(BadWords.of(words, vocabulary, vocabulary.special_ids), vocabulary)
    for text in ["x", "xt", 'x"th', "x\nPa", "x a", "xaa", "xh ", "xPari</s>"]:
        output = [token for letter in text.partition("<")[0] for token in vocabulary.encode_within_text(letter)]
        output += [tokenizer.eos_token_id] * ("<" in text)
        allowed = words_filter.allowed_after(words_filter.tail(output[:-1], output[-1:]), len(tokenizer))
        tried = [*np.flatnonzero(~allowed)[:300], *rng.sample(range(len(tokenizer)), min(1000, len(tokenizer)))]
        texts = tokenizer.batch_decode([[*output, token] for token in tried], skip_special_tokens=True)
        assert [not any(word.strip() in one for word in words) for one in texts] == allowed[tried].tolist(), text


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Their tokenizer can spell "the" in several ways."""
    folder = copy_of(tiny(vocab_size=267), tmp_path_factory.mktemp("pieces"))
    tokenizer_of("sentencepiece").save_pretrained(folder)
    return small_llm(folder), small_llm(folder, draft(tiny(vocab_size=267), num_tree_nodes=7))


def texts_of(engines, params, count=24):
    """They are the same with a tree of drafts as with none."""
    seeded = [dataclasses.replace(params, seed=seed) for seed in range(count)]
    plain, drafted = (
        [one.outputs[0] for one in llm.generate(["a"] * count, seeded, use_tqdm=False)] for llm in engines
    )
    assert [one.token_ids for one in plain] == [one.token_ids for one in drafted]
    assert engines[1].spec_stats(reset=True).num_accepted_tokens
    assert "abort" not in [one.finish_reason for one in plain]
    return [one.text for one in plain]


def test_a_word_never_stands_in_the_text_however_it_is_spelled(engines):
    pieces = ["t", "h", "e", "▁t", "▁th", "▁the", "<0x74>", "<0x68>", "<0x65>", "<0x0A>", "</s>"]
    allowed = engines[0].get_tokenizer().convert_tokens_to_ids(pieces)
    params = SamplingParams(temperature=3, max_tokens=30, allowed_token_ids=allowed, ignore_eos=True)
    assert "the" in " ".join(texts_of(engines, params)).replace(" the", "")
    banned = "|".join(texts_of(engines, dataclasses.replace(params, bad_words=["the"])))
    assert "the" not in banned
    assert "th" in banned and "he" in banned


@pytest.mark.parametrize(
    "constraint",
    [
        {"choice": [" the bat", " a the", " abba", " a bee"]},
        {"json": {"enum": ["the bat", "a the", "abba", "a bee"]}},
        {"regex": "( the| a| bee| th[ae]){4}"},
    ],
    ids=["choice", "json", "regex"],
)
def test_a_grammar_goes_round_a_bad_word(engines, constraint):
    params = SamplingParams(temperature=3, max_tokens=40, structured_outputs=constraint, bad_words=["the"])
    texts = texts_of(engines, params, 12)
    assert not any("the" in text for text in texts)
    assert len(set(texts)) > 1


@pytest.fixture(scope="module")
def suppressing(tmp_path_factory):
    """Returns a model that suppresses the very tokens that it would write, and transformers' text with it."""
    folder = copy_of(tiny(), tmp_path_factory.mktemp("suppressing"))
    suppressed = sorted(set(reference_greedy(tiny(), ids(9), 12)))
    Path(folder, "generation_config.json").write_text(json.dumps({"suppress_tokens": [*suppressed, 9999]}))
    tokens = reference_model(folder).generate(torch.tensor([ids(9)]), max_new_tokens=24, do_sample=False)
    return folder, suppressed, tokens[0, 9:].tolist()


def test_suppressed_tokens_are_never_written_nor_drafted(suppressing):
    folder, suppressed, expected = suppressing
    llm = small_llm(folder, draft(tiny()), generation_config="vllm")
    assert generate(llm, [ids(9)], greedy(24)) == [expected]
    sampled = generate(llm, [ids(9)] * 4, [SamplingParams(seed=seed, max_tokens=60) for seed in range(4)])
    assert set(suppressed).isdisjoint(np.concatenate([expected, *sampled]))
    assert llm.spec_stats().draft_acceptance_rate == 1


def test_they_are_suppressed_by_hand_too(suppressing):
    folder, suppressed, _ = suppressing
    _, requests, _ = spec.start(load_model(folder), [ids(9)], greedy())
    assert list(requests.sampling.suppressed) == suppressed


@pytest.mark.quick
def test_a_list_that_is_no_token_ids_is_refused(tmp_path):
    Path(copy_of(tiny(), tmp_path), "generation_config.json").write_text('{"suppress_tokens": [-1]}')
    with pytest.raises(ValueError, match=r"suppress_tokens=\[-1\]"):
        small_llm(str(tmp_path))
