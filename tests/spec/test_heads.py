"""A wrongly loaded drafter still gives the right text, so every draft is compared with its reference's."""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from sdjax import SamplingParams, spec
from sdjax.models import load_model
from tests.support.drafts import expected_draft, paths_of, run_checking_drafts
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import (
    assert_idle,
    assert_same_logprobs,
    copy_of,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    metric,
    plain_llm,
    reference_greedy,
    reference_logits,
    run,
    small_llm,
    tiny,
)


def target(**overrides):
    """With so few tokens, a random drafter is sometimes right."""
    return tiny(vocab_size=8, num_hidden_layers=5, **overrides)


def prompt(length, seed=0):
    return ids(length, seed, vocab=8)


def reference_for(method, layout):
    if method != "draft_model":
        made = head(method, layout, target())
        return made.folder, made.reference
    return target(noise=0.3), lambda text, path: reference_logits(target(noise=0.3), text + path)[-1]


# Each method's first layout drafts a chain; its second a tree, with a GPU's control flow; its third a small tree.
CASES = [(method, layout, (None, 12, 5)[i], i == 1) for method in LAYOUTS for i, layout in enumerate(LAYOUTS[method])]
CASES.append(("draft_model", None, 10, False))


@pytest.mark.parametrize(("method", "layout", "nodes", "like_gpu"), CASES)
@pytest.mark.matrix_except("*-authors-*", "mlp_speculator-untied-*")
def test_drafts_equal_the_references_through_chunks_hits_rest_and_preemption(method, layout, nodes, like_gpu):
    folder, reference = reference_for(method, layout)
    config = draft(folder, 3, num_tree_nodes=nodes, disable_by_batch_size=4)
    llm = small_llm(target(), config, like_gpu, block_size=4, num_gpu_blocks_override=26, max_model_len=80)
    assert type(core_of(llm).runner.programs.proposer).__module__.rpartition(".")[2] == method.removesuffix("3")
    stem, hits = prompt(37), 0
    for prompts, lengths in [
        ([prompt(2), stem, stem[:21] + prompt(3)], [14] * 3),
        ([stem, stem[:9]], [9, 9]),
        ([prompt(17, seed) for seed in range(4)], [30, 22, 22, 30]),
    ]:
        params = [SamplingParams(temperature=min(i, 1), seed=i, max_tokens=length) for i, length in enumerate(lengths)]
        results = run_checking_drafts(llm, reference, prompts, params)
        assert [result.outputs[0].token_ids for result in results] == generate(plain_llm(target()), prompts, params)
        hits += sum(result.num_cached_tokens > 0 for result in results)
    assert hits == 3
    for length in range(72, 80):  # up to the context's end, beside a short request
        prompts, params = [prompt(length), prompt(5)], [greedy(100), greedy(6)]
        assert generate(llm, prompts, params) == generate(
            plain_llm(target()), prompts, [greedy(80 - length), greedy(6)]
        )
    assert metric(llm, "num_preemptions")
    assert 0 < llm.spec_stats().num_accepted_tokens < llm.spec_stats().num_draft_tokens
    assert_idle(llm)


@pytest.mark.parametrize("kernels", ["triton", "reference"])
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.matrix
def test_the_other_attention_kernels_draft_the_same(method, kernels):
    made = head(method, "speculators", target())
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 8, "block_size": 4}
    llm = small_llm(target(), draft(made.folder, 2, num_tree_nodes=3), kernels=kernels, **sizes)
    run_checking_drafts(llm, made.reference, [prompt(10), prompt(3)], greedy(3 if kernels == "triton" else 8))


@pytest.mark.parametrize("method", LAYOUTS)
@pytest.mark.matrix_except("eagle3")
def test_sleep_and_weight_updates_reach_the_drafter_and_what_it_borrows(method):
    layout, other = LAYOUTS[method][0], target(seed=1)
    old, new = head(method, layout, target()), head(method, layout, other)
    llm = small_llm(target(), draft(old.folder), max_model_len=64)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        run_checking_drafts(llm, old.reference, [prompt(9)], greedy(6))
    llm.update_weights({name: 0 * value for name, value in old.tensors.items()}, draft=True)
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(load_file(f"{other}/model.safetensors"))
    llm.update_weights(new.tensors, draft=True)
    run_checking_drafts(llm, new.reference, [prompt(9)], greedy(6))


@pytest.mark.matrix
def test_a_tree_follows_the_shared_noise_and_holds_the_chain():
    params = [SamplingParams(seed=seed, max_tokens=40, top_k=40) for seed in range(8)]
    texts, lengths = [], []
    for nodes in (None, 63):
        llm = small_llm(tiny(), draft(tiny(noise=0.2), 4, num_tree_nodes=nodes), max_num_batched_tokens=256)
        texts.append(generate(llm, [ids(9)] * 8, params))
        lengths.append(llm.spec_stats().mean_acceptance_length)
    assert texts[0] == texts[1]
    assert lengths[1] > lengths[0] + 0.5 > 1.8


@pytest.mark.matrix
def test_a_head_with_no_context_length_drafts_on_long_prompts():
    folder = target(max_position_embeddings=4096)
    config = {"model": head("mlp_speculator", "tied", folder).folder, "adaptive": False}
    llm, prompts = (
        small_llm(folder, config, num_gpu_blocks_override=256, max_num_batched_tokens=256),
        [prompt(2100), prompt(8)],
    )
    for tokens, result in zip(prompts, run(llm, prompts, greedy(8)), strict=True):
        assert result.outputs[0].token_ids == reference_greedy(folder, tokens, 8)
        assert len(result.metrics.spec_token_acceptance_counts) == 5  # the checkpoint's own depth
        assert result.metrics.spec_token_acceptance_counts[0]


@pytest.mark.matrix
def test_heads_keep_prompt_logprobs_at_chunk_edges_and_leak_no_pages():
    config = draft(head("eagle", "vllm", target()).folder, 5)
    llm, params = small_llm(target(), config, num_gpu_blocks_override=12), greedy(1, prompt_logprobs=1)
    prompts = [prompt(length) for length in (17, 32, 33, 64, 65, 100)]
    for got, expected in zip(run(llm, prompts, params), run(plain_llm(target()), prompts, params), strict=True):
        assert_same_logprobs(got.prompt_logprobs, expected.prompt_logprobs)
    for seed in range(31):
        assert len(generate(llm, [prompt(10 + seed, seed)], greedy(6))[0]) == 6
    assert llm.spec_stats().num_accepted_tokens
    assert_idle(llm)


def test_a_head_can_be_stepped_by_hand():
    made, model = head("eagle3", "speculators", target()), load_model(target())
    proposer, weights = spec.load_drafter(model, model=made.folder)
    cache, requests, state = spec.start(model, [prompt(7)], greedy(), proposer, weights)

    @jax.jit
    def step(model, weights, cache, requests, state):
        batch = spec.make_batch(requests, 8)
        logits, features, cache = spec.score(model, cache, batch, proposer.feature_layers)
        accepted = spec.accept(logits, batch.step, requests)
        return spec.propose(proposer, weights, state, spec.commit(cache, requests, accepted)[1], accepted, features)[0]

    requests = jax.device_get(step(model, weights, cache, requests, state))
    expected = expected_draft(made.reference, requests.tokens[0, :8].tolist(), 2, 1, 2)
    assert paths_of(requests.draft, 0) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("method", LAYOUTS)
def test_dummy_weights_need_only_the_config(method, tmp_path):
    (tmp_path / "config.json").write_text(
        Path(head(method, LAYOUTS[method][1], target()).folder, "config.json").read_text()
    )
    llm = small_llm(target(), {"model": tmp_path}, load_format="dummy")
    assert core_of(llm).runner.drafter.nbytes


@pytest.mark.parametrize("wrong", [{"hidden_size": 32}, {"vocab_size": 16}], ids=str)
@pytest.mark.parametrize("method", LAYOUTS)
def test_a_drafter_for_another_target_is_refused_naming_both(method, wrong):
    folder, other = (
        head(method, LAYOUTS[method][0], target()).folder,
        tiny(**{"vocab_size": 8, "num_hidden_layers": 5} | wrong),
    )
    with pytest.raises(ValueError, match=f"{folder} cannot draft for the target {other}"):
        small_llm(other, draft(folder))


@pytest.mark.parametrize(
    ("method", "keys", "fields", "tensors", "message"),
    [
        ("mlp_speculator", {"num_speculative_tokens": 5}, {}, {}, "at most 4"),
        ("medusa", {"num_speculative_tokens": 4}, {}, {}, "at most 3"),
        ("medusa", {"method": "eagle"}, {}, {}, "'medusa', not 'eagle'"),
        ("medusa", {}, {}, {"medusa_heads.token_map": np.arange(6) + 5}, "ids below 8"),
        ("eagle", {}, {}, {"extra.weight": np.zeros(1)}, "no use for.*extra"),
        ("eagle", {}, {}, {"fc.weight": None}, "lacks the tensor fc.weight"),
        ("eagle", {"num_tree_nodes": 8, "rejection_sample_method": "standard"}, {}, {}, "chains"),
        ("eagle", {"num_tree_nodes": 2, "num_speculative_tokens": 3}, {}, {}, "num_tree_nodes"),
        ("eagle3", {}, {"eagle_aux_hidden_state_layer_ids": [0, 6]}, {}, "layer_ids.*6"),
        ("eagle3", {}, {"speculators_model_type": "peagle"}, {}, "peagle"),
        ("eagle3", {}, {}, {"t2d": np.ones(8, bool)}, "different tokens"),
        ("eagle3", {}, {}, {"d2t": None}, "lacks the tensor d2t"),
        ("dflash", {}, {"mask_token_id": None}, {}, "mask_token_id"),
        ("dflash", {}, {"use_aux_hidden_state": False}, {}, "use_aux_hidden_state"),
    ],
)
def test_a_bad_drafter_is_refused(method, keys, fields, tensors, message, tmp_path):
    folder = copy_of(head(method, LAYOUTS[method][1], target()).folder, tmp_path, **fields)
    changed = load_file(f"{folder}/model.safetensors") | tensors
    save_file({name: value for name, value in changed.items() if value is not None}, f"{folder}/model.safetensors")
    with pytest.raises(ValueError, match=message):
        small_llm(target(), {"model": folder, **keys})


@dataclasses.dataclass
class Payload:
    path: Path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_runs_no_code_and_needs_torch(tmp_path):
    folder = copy_of(head("medusa", "authors", target()).folder, tmp_path / "head")
    with mock.patch.dict(sys.modules, {"torch": None}), pytest.raises(ValueError, match="needs torch"):
        spec.load_drafter(mock.Mock(), model=folder)
    torch.save({"0.0.linear.weight": Payload(tmp_path / "ran")}, f"{folder}/medusa_lm_head.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        small_llm(target(), {"model": folder})
    assert not (tmp_path / "ran").exists()
