"""Faults that users have met in other engines, on real text. Each result is compared with plain decoding's."""

import dataclasses
import os

import numpy as np
import pytest
import torch
import transformers

from sdjax import LLM, SamplingParams
from sdjax.bench import read_prompts
from tests.support.helpers import (
    SMOL,
    SMOL_360M,
    assert_same_output,
    assert_same_up_to_a_near_tie,
    draft,
    greedy,
    ngram,
    promises_same_bits,
    small_llm,
)
from tests.support.vision import SMOLVLM_256M, SMOLVLM_500M, drawn, reference_greedy_with_images

pytestmark = [pytest.mark.full, pytest.mark.download]

COUNT = "one two three four five six seven eight. " * 4 + "one two"
SIZES = {"max_num_batched_tokens": 16, "max_model_len": 256}


@pytest.fixture(scope="module")
def larger():
    with small_llm(SMOL_360M, draft(SMOL, 3), **SIZES) as engine:
        yield engine


def outputs(llm, prompts, params):
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


def as_plain(llm, prompts, params):
    """The outputs, once they are known to equal those with drafting off, and to have come from accepted drafts."""
    llm.spec_stats(reset=True)
    found = outputs(llm, prompts, params)
    assert llm.spec_stats().num_accepted_tokens
    plain = outputs(llm, prompts, [dataclasses.replace(own, speculate=False) for own in params])
    for got, expected in zip(found, plain, strict=True):
        assert_same_output(got, expected)
    return found


def test_a_smaller_draft_keeps_logprobs_seeds_and_greedy_text(larger):
    chat = larger.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": "List the numbers 1 to 20."}], tokenize=False, add_generation_prompt=True
    )
    story = SamplingParams(seed=42, max_tokens=32)
    found = as_plain(larger, [COUNT, chat, "Once upon a time"], [greedy(24, logprobs=3), greedy(24), story])
    assert larger.spec_stats().draft_acceptance_rate < 1
    others = [SamplingParams(seed=seed, max_tokens=8) for seed in range(3)]
    amid = outputs(larger, ["Once upon a time"] * 4, [story, *others])
    assert amid[0] == found[2]
    assert len({output.text for output in amid}) == 4


def test_level_2_sleep_keeps_text_and_acceptance(larger):
    seen = []
    for _ in range(2):
        larger.spec_stats(reset=True)
        seen.append((outputs(larger, "Once upon a time", greedy(16)), larger.spec_stats()))
        larger.sleep(level=2)
        larger.wake_up()
    assert seen[0] == seen[1]
    assert seen[0][1].num_accepted_tokens


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_a_request_in_a_batch_with_drafts_has_the_bits_that_it_has_alone_and_plain(dtype):
    config = {"method": "auto", "model": SMOL, "num_tree_nodes": 7, "adaptive": False}
    llm, prompts = small_llm(SMOL, config, dtype=dtype, **SIZES), [one.text[:60] for one in read_prompts()]
    if not promises_same_bits(llm):
        pytest.skip("only the CPU kernels promise the same bits")
    settings = [{"temperature": value} for value in (0, 1e-7, 1e-3, 0.8, 1)] + [{"top_p": 0.5}]
    params = [SamplingParams(seed=0, max_tokens=20, logprobs=2, **values) for values in settings]
    together = outputs(llm, prompts, params)
    assert llm.spec_stats().tokens_per_step > 2
    llm.reset_prefix_cache()
    for prompt, own, got in zip(prompts, params, together, strict=True):
        assert np.isfinite([one.logprob for entry in got.logprobs for one in entry.values()]).all()
        assert [got] == outputs(llm, prompt, dataclasses.replace(own, speculate=False))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_on_any_kernels_a_16_bit_model_accepts_its_own_drafts_and_parts_from_plain_only_at_a_near_tie(dtype):
    llm, prompts = small_llm(SMOL, draft(SMOL, 3), dtype=dtype, **SIZES), [one.text[:60] for one in read_prompts()]
    cold = [SamplingParams(temperature=10.0**-power, max_tokens=20, logprobs=2) for power in (3, 4, 5, 7)]
    params = [*cold, SamplingParams(top_p=1e-4, max_tokens=20, logprobs=2), greedy(20, logprobs=2)]
    plain = outputs(llm, prompts, greedy(20, logprobs=2, speculate=False))
    for got, expected in zip(outputs(llm, prompts, params), plain, strict=True):
        assert np.isfinite([one.logprob for entry in got.logprobs for one in entry.values()]).all()
        for ours, theirs, entry in zip(got.token_ids, expected.token_ids, expected.logprobs, strict=False):
            if ours != theirs:
                assert entry[theirs].logprob - entry[ours].logprob < 0.15
                break
    assert llm.spec_stats().draft_acceptance_rate > 0.9


@pytest.mark.parametrize("options", [{"kernels": "reference"}, {"like_gpu": True}], ids=["reference", "like_gpu"])
def test_off_the_cpu_kernels_bfloat16_parts_from_plain_only_where_transformers_nearly_ties(options):
    llm = small_llm(SMOL, ngram(7), dtype="bfloat16", **SIZES, **options)
    assert not promises_same_bits(llm)
    prompts = [COUNT, *(one.text[:60] for one in read_prompts()[:3])]
    together = llm.generate(prompts, greedy(20, ignore_eos=True), use_tqdm=False)
    assert llm.spec_stats().num_accepted_tokens > 10
    for prompt, result in zip(prompts, together, strict=True):
        llm.reset_prefix_cache()
        (plain,) = outputs(llm, prompt, greedy(20, ignore_eos=True, speculate=False))
        got = result.outputs[0].token_ids
        assert_same_up_to_a_near_tie(SMOL, result.prompt_token_ids, got, plain.token_ids, gap=0.15)


LARGE = pytest.mark.skipif(not os.environ.get("SDJAX_TEST_LARGE"), reason="needs 15 GB; set SDJAX_TEST_LARGE=1")


@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.1-1b-a400m-instruct", pytest.param("HuggingFaceTB/SmolLM3-3B", marks=LARGE)]
)
def test_published_weights_in_16_bits_give_transformers_greedy_text_with_auto(name):
    """transformers reads each text once, in float32. Every token must be its first choice, or nearly tie with that."""
    system = {"role": "system", "content": "You are a helpful assistant."}  # Granite's own would hold today's date.
    chats = [[system, {"role": "user", "content": text}] for text in ("Why is the sky blue?",) * 2 + (COUNT,)]
    auto = {"method": "auto", "num_tree_nodes": 7, "adaptive": False}  # The planner's drafts would follow the clock.
    with LLM(name, speculative_config=auto, max_model_len=512, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        results = llm.chat(chats, greedy(32), use_tqdm=False, chat_template_kwargs={"enable_thinking": False})
        assert llm.spec_stats().num_accepted_tokens
    model, shortfalls = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    for result in results:
        tokens = result.outputs[0].token_ids
        with torch.no_grad():
            logits = model(torch.tensor([result.prompt_token_ids + tokens[:-1]])).logits[0, -len(tokens) :].numpy()
        shortfalls += (logits.max(1) - logits[np.arange(len(tokens)), tokens]).tolist()
    # Granite's keys are large, and to round them to 16 bits moves a logit by a tenth or more.
    assert len(shortfalls) > 40 and max(shortfalls) < 0.3 and np.count_nonzero(shortfalls) <= 2


def test_smolvlm_gives_transformers_text_for_drawn_images_with_its_smaller_sibling_drafting():
    text = "<|im_start|>User:<image>Describe this image.<end_of_utterance>\nAssistant:"
    whole, in_crops = {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}
    cases = [(drawn(320, 240, seed=0), whole), (drawn(320, 240, seed=1), whole), (drawn(640, 240), in_crops)]
    sizes = {"max_num_batched_tokens": 48, "max_model_len": 320}
    texts = set()
    with small_llm(SMOLVLM_500M, draft(SMOLVLM_256M, 3), skip_tokenizer_init=False, **sizes) as llm:
        for image, settings in cases:
            prompt = {"prompt": text, "multi_modal_data": {"image": image}, "mm_processor_kwargs": settings}
            (result,) = llm.generate(prompt, greedy(20, ignore_eos=True), use_tqdm=False)
            expected = reference_greedy_with_images(SMOLVLM_500M, text, [image], 20, **settings)
            assert result.outputs[0].token_ids == expected
            assert result.num_cached_tokens == 0  # The first page already has a part of the image.
            texts.add(result.outputs[0].text)
        assert llm.spec_stats().draft_acceptance_rate > 0.3
    assert len(texts) > 1
