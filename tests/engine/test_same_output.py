"""The first promise: no drafter, batch or setting changes the text."""

import collections
import copy
import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from sdjax import SamplingParams
from tests.support.helpers import (
    SMOL,
    assert_idle,
    assert_same_up_to_a_near_tie,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    ngram,
    plain_llm,
    promises_same_bits,
    reference_greedy,
    reference_logits,
    reference_model,
    repetitive,
    run,
    shared_llm,
    small_llm,
    speculation,
    tiny,
)

PROMPTS = [ids(1), repetitive(70), ids(32), ids(33), repetitive(17, 1), ids(8)]
LENGTHS = [60, 40, 1, 30, 60, 2]


def assert_partly_accepted(llm):
    assert 0 < llm.spec_stats().num_accepted_tokens < llm.spec_stats(reset=True).num_draft_tokens


# Every method runs on one family. `test_families.py` has each family.
CASES = [pytest.param("llama", method, True, marks=pytest.mark.quick) for method in ("none", "ngram", "draft")]
CASES += [("llama", method, False) for method in ("none", "ngram", "draft")]
CASES += [("mistral", "draft", chunked) for chunked in (True, False)]


@pytest.mark.parametrize(("family", "method", "chunked"), CASES)
@pytest.mark.matrix_except("llama-*-True", "llama-draft-False")
def test_greedy_text_equals_transformers(family, method, chunked):
    expected = [reference_greedy(tiny(family), prompt, count) for prompt, count in zip(PROMPTS, LENGTHS, strict=True)]
    options = {"enable_chunked_prefill": chunked, "max_num_batched_tokens": 32 if chunked else 128}
    llm = small_llm(tiny(family), speculation(method, family), max_model_len=128, **options)
    for core_of(llm).async_scheduling in (False, True):
        llm.reset_prefix_cache()
        assert generate(llm, PROMPTS, [greedy(count) for count in LENGTHS]) == expected
        assert_idle(llm)
        if method != "none":
            assert_partly_accepted(llm)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("none", {"like_gpu": True}),
        ("ngram", {"like_gpu": True}),
        ("draft", {"like_gpu": True, "kernels": "triton", "max_num_seqs": 2, "max_num_batched_tokens": 8}),
        ("draft", {"kernels": "reference", "block_size": 5}),
        ("draft", {"max_num_batched_tokens": 4}),
    ],
    ids=str,
)
@pytest.mark.matrix_except("none-*")
def test_other_kernels_and_control_flows_give_the_same_tokens(method, options):
    llm = small_llm(tiny("qwen2"), speculation(method, "qwen2"), max_model_len=128, **options)
    prompts, lengths = PROMPTS, LENGTHS
    if options.get("kernels") == "triton":  # Interpreting is slow. The second prompt crosses the sliding window.
        prompts, lengths = [ids(1), repetitive(22), ids(8)], [10, 10, 2]
    expected = [reference_greedy(tiny("qwen2"), prompt, count) for prompt, count in zip(prompts, lengths, strict=True)]
    assert generate(llm, prompts, [greedy(count) for count in lengths]) == expected
    if method != "none":
        assert_partly_accepted(llm)
    if options.get("like_gpu"):
        assert "fused" in {key[0] for key in core_of(llm).runner.compiler._executables}


@pytest.mark.parametrize("options", [{"kernels": "reference"}, {"like_gpu": True}], ids=["reference", "like_gpu"])
@pytest.mark.matrix_except("like_gpu")
def test_off_the_cpu_kernels_bfloat16_parts_from_plain_only_where_transformers_nearly_ties(options):
    llm = small_llm(tiny(), draft(tiny(noise=0.1), num_tree_nodes=7), dtype="bfloat16", **options)
    plain = plain_llm(tiny(), dtype="bfloat16", **options)
    assert not promises_same_bits(llm)
    for prompt, got in zip(PROMPTS, generate(llm, PROMPTS, greedy(40)), strict=True):
        (alone,) = generate(plain, [prompt], greedy(40))
        assert_same_up_to_a_near_tie(tiny(), prompt, got, alone, gap=0.15)
    assert_partly_accepted(llm)


@pytest.mark.download
@pytest.mark.parametrize(("method", "chunked"), [("none", True), ("ngram", False), ("draft", True)])
@pytest.mark.full
def test_real_model_text_equals_transformers(method, chunked):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    texts = ["one two three four five six seven eight. " * 4 + "one two", "The capital of France is"]
    expected = [reference_greedy(SMOL, tokenizer.encode(text), 20) for text in texts]
    config = {"none": None, "ngram": ngram(), "draft": draft(SMOL)}[method]
    sizes = {"max_num_batched_tokens": 8 if chunked else 64, "max_num_seqs": 2, "max_model_len": 64}
    with small_llm(SMOL, config, enable_chunked_prefill=chunked, **sizes) as llm:
        for core_of(llm).async_scheduling in (False, True):
            llm.reset_prefix_cache()
            outputs = [result.outputs[0] for result in llm.generate(texts, greedy(20), use_tqdm=False)]
            assert [output.token_ids for output in outputs] == expected
            assert [output.text for output in outputs] == tokenizer.batch_decode(expected)
        assert method == "none" or llm.spec_stats().num_accepted_tokens > 30


@pytest.mark.quick
def test_a_seed_gives_the_same_text_with_any_proposer_in_any_batch():
    settings = [
        {},
        {"temperature": 0.3, "top_k": 3},
        {"temperature": 0},
        {"top_p": 0.6},
        {"temperature": 0.2},
        {"temperature": 2},
    ]
    params = [SamplingParams(seed=seed, max_tokens=50, **values) for seed, values in enumerate(settings)]
    plain = shared_llm(tiny())
    expected = [generate(plain, [prompt], own)[0] for prompt, own in zip(PROMPTS, params, strict=True)]
    assert generate(plain, PROMPTS[:1], params[5]) != expected[:1]
    for method, like_gpu in [("ngram", False), ("draft", False), ("draft", True)]:
        llm = shared_llm(tiny(), speculation(method), like_gpu=like_gpu)
        assert generate(llm, [*PROMPTS, ids(5)], [*params, SamplingParams()])[:-1] == expected
        assert_partly_accepted(llm)


def test_unseeded_requests_differ_but_follow_the_engine_seed():
    runs = [
        [generate(llm, [ids(8)] * 2, SamplingParams()) for _ in range(2)]
        for llm in (small_llm(tiny(), seed=1) for _ in range(2))
    ]
    assert runs[0] == runs[1]
    assert len({tuple(tokens) for call in runs[0] for tokens in call}) == 4


@pytest.mark.parametrize("method", ["ngram", "draft", "standard"])
@pytest.mark.matrix_except("standard")
def test_sampled_tokens_fit_the_exact_distribution(method):
    folder, prompt, seeds = tiny(vocab_size=8), [1, 2, 3, 4, 5, 6, 7, 0] * 2, 5000

    def following(tokens):
        logits = torch.tensor(reference_logits(folder, prompt + tokens)[-1:]).double() / 0.7
        return TopPLogitsWarper(0.9)(None, TopKLogitsWarper(4)(None, logits)).softmax(1)[0].numpy()

    exact = np.zeros((8, 8))  # of tokens 2 and 3: the first comes from the prompt's step, with no draft
    for a, b in itertools.product(range(8), repeat=2):
        exact[b] += following([])[a] * following([a])[b] * following([a, b])
    rule = "standard" if method == "standard" else "coupled"
    config = ngram() if method == "ngram" else draft(tiny(vocab_size=8, seed=1), rejection_sample_method=rule)
    llm = small_llm(folder, config, max_num_seqs=16, max_num_batched_tokens=256, max_model_len=32)
    params = [SamplingParams(temperature=0.7, top_k=4, top_p=0.9, max_tokens=3, seed=seed) for seed in range(seeds)]
    counts = collections.Counter(tuple(tokens[1:]) for tokens in generate(llm, [prompt] * seeds, params))
    observed = np.array([[counts[b, c] for c in range(8)] for b in range(8)])
    assert not observed[exact == 0].any()
    assert stats.chisquare(observed[exact > 0], seeds * exact[exact > 0]).pvalue > 1e-3
    assert_partly_accepted(llm)


@pytest.mark.matrix
def test_the_standard_sampler_accepts_at_the_best_possible_rate_and_keeps_greedy_text():
    target, drafter, prompt = tiny(), tiny(noise=0.1), ids(8)
    llm = small_llm(target, draft(drafter, 1, rejection_sample_method="standard"), max_num_seqs=16, max_model_len=64)
    assert generate(llm, [prompt], greedy(40)) == [reference_greedy(target, prompt, 40)]
    assert_partly_accepted(llm)
    params = [SamplingParams(max_tokens=2, seed=seed) for seed in range(2000)]
    firsts = collections.Counter(tokens[0] for tokens in generate(llm, [prompt] * 2000, params))

    def overlap(token):
        p, q = (torch.tensor(reference_logits(folder, [*prompt, token])[-1]).softmax(0) for folder in (target, drafter))
        return torch.minimum(p, q).sum().item()

    best = sum(count * overlap(token) for token, count in firsts.items()) / 2000
    assert llm.spec_stats().draft_acceptance_rate == pytest.approx(best, abs=0.03)


def test_choices_differ_repeat_with_their_seed_and_do_not_depend_on_n():
    llm, params = shared_llm(tiny(), speculation("draft")), SamplingParams(n=6, seed=7)
    (first,), (again,), (fewer,) = (run(llm, [ids(40)], own) for own in (params, params, SamplingParams(n=2, seed=7)))
    assert [output.index for output in first.outputs] == list(range(6))
    assert len({tuple(output.token_ids) for output in first.outputs}) == 6
    assert first.outputs == again.outputs == run(shared_llm(tiny()), [ids(40)], params)[0].outputs
    assert fewer.outputs == first.outputs[:2]
    assert_partly_accepted(llm)


@pytest.mark.parametrize(("target_vocab", "draft_vocab"), [(320, 256), (256, 320)])
@pytest.mark.matrix
def test_padded_vocabularies(target_vocab, draft_vocab, tmp_path):
    big = tiny(vocab_size=320)
    model = copy.deepcopy(reference_model(big))
    model.resize_token_embeddings(256)
    model.save_pretrained(tmp_path)
    folders = {320: big, 256: str(tmp_path)}
    prompts, params = [ids(9), ids(20, vocab=target_vocab)], [greedy(40), SamplingParams(seed=1, max_tokens=40)]
    llm = small_llm(folders[target_vocab], draft(folders[draft_vocab]))
    got = generate(llm, prompts, params)
    assert got == generate(small_llm(folders[target_vocab]), prompts, params)
    assert (max(map(max, got)) >= 256) == (target_vocab == 320)
    assert llm.spec_stats().num_accepted_tokens > 0


@pytest.mark.parametrize("like_gpu", [False, True])
@pytest.mark.parametrize("method", ["ngram", "draft"])
@pytest.mark.matrix_except("draft-False")
def test_requests_that_reach_the_end_of_the_context(method, like_gpu):
    llm = small_llm(tiny(), speculation(method), like_gpu, max_model_len=64)
    prompts = [repetitive(length) for length in (8, *range(56, 65))]
    results = run(llm, prompts, greedy(100))
    for prompt, result in zip(prompts, results, strict=True):
        assert result.outputs[0].token_ids == reference_greedy(tiny(), prompt, max(1, 64 - len(prompt)))
        assert result.outputs[0].finish_reason == "length"
    assert llm.spec_stats().num_drafts


@pytest.mark.parametrize("method", ["none", "ngram"])
@pytest.mark.matrix
def test_a_tight_pool_preempts_and_changes_nothing_on_the_gpus_path(method):
    """`test_random_workloads.py` preempts on the CPU's path, and with a draft model on both."""
    llm = small_llm(tiny(), speculation(method), like_gpu=True, max_model_len=96, num_gpu_blocks_override=8)
    prompts = [repetitive(20, seed) for seed in range(6)]
    assert generate(llm, prompts, greedy(60)) == [reference_greedy(tiny(), prompt, 60) for prompt in prompts]
    assert core_of(llm).scheduler.num_preemptions
    assert method == "none" or llm.spec_stats().num_accepted_tokens
    assert_idle(llm)
