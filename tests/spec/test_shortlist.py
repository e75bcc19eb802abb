"""A head that borrows the target's projection drafts from the likely tokens and from its request's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax import SamplingParams
from sdjax.cache.batch import NO_ROW
from sdjax.ops.shortlist import LikelyTokens
from sdjax.spec.proposers.shortlist import likely_tokens, own_tokens
from tests.support.assistants import with_mtp_head
from tests.support.drafts import run_checking_drafts
from tests.support.exports import exported
from tests.support.heads import head
from tests.support.helpers import core_of, draft, generate, greedy, ids, reference_greedy, shared_llm, small_llm, tiny

SIZE, OWN = 32, 8
LIKELY = [*range(30), 254, 255]
MTP = {"method": "mtp", "num_speculative_tokens": 3, "shortlist_size": SIZE}
two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


def latest_rare(text):
    return [token for token in dict.fromkeys(reversed(text)) if token not in LIKELY][:OWN]


def narrowed(reference):
    def logits(text, path):
        return np.where(np.isin(np.arange(256), LIKELY + latest_rare(text)), reference(text, path), -np.inf)

    return logits


def shortlist_of(llm):
    return core_of(llm).runner.target.model().shared.head.shortlist


@pytest.mark.quick
def test_a_requests_own_tokens_are_its_latest_rare_ones_and_each_comes_once():
    texts = [ids(40), [100, 3, 100, 255, 200, 100, 30, 29, 253, 254], [5]]
    tokens = jnp.array([text + [77] * (48 - len(text)) for text in texts])  # 77 is left from an earlier request.
    got = own_tokens(tokens, jnp.array(list(map(len, texts))), LikelyTokens(SIZE, 256), OWN).tolist()
    assert got == [latest_rare(texts[0]), [253, 30, 100, 200] + [NO_ROW] * 4, [NO_ROW] * 8]


@pytest.mark.quick
def test_only_a_large_vocabulary_gets_a_shortlist_unasked_and_that_has_its_special_tokens():
    assert likely_tokens(49152, None) is likely_tokens(248320, 0) is likely_tokens(256, 256) is None
    first_special = {128256: 128000, 151936: 151643, 202048: 200000, 248320: 248044}
    for vocab_size, first in first_special.items():
        assert np.isin(np.arange(first, vocab_size), likely_tokens(vocab_size, None).ids).all()


def test_a_size_for_a_drafter_that_gets_no_shortlist_is_not_dropped_silently(caplog):
    small_llm(tiny(), draft(tiny(), shortlist_size=SIZE))
    assert caplog.text.count("no effect on a drafter with its own projection: shortlist_size") == 1


@pytest.mark.parametrize(
    ("method", "nodes", "options"),
    [
        ("mtp", 7, {"like_gpu": True}),
        ("mtp", None, {}),
        pytest.param("eagle", None, {"tensor_parallel_size": 2}, marks=two_devices),
        ("dflash", 7, {}),
    ],
    ids=str,
)
@pytest.mark.matrix_except("mtp-*")
def test_drafts_are_those_of_the_whole_projection_with_all_other_tokens_masked(method, nodes, options):
    """The requests run together, so a draft would differ if it had another's tokens, or a token twice."""
    if method == "mtp":
        (target, reference), config = with_mtp_head("qwen3_5", 256), MTP
    else:
        target = tiny(num_hidden_layers=4)
        made = head(method, "authors", target)
        reference, config = made.reference, draft(made.folder, shortlist_size=SIZE)
    llm = shared_llm(target, config | {"num_tree_nodes": nodes}, max_model_len=64, **options)
    prompts = [ids(20), [100, 3, 100, 200, 100]]
    results = run_checking_drafts(llm, narrowed(reference), prompts, [SamplingParams(seed=1, max_tokens=6), greedy(6)])
    assert results[1].outputs[0].token_ids == reference_greedy(target, prompts[1], 6)


def test_a_rare_token_of_the_requests_text_is_accepted_and_one_of_anothers_is_never_drafted():
    """So hot, the shared noise decides, and a random head is right whenever it may draft what the target samples."""
    llm = shared_llm(with_mtp_head("qwen3_5", 256)[0], MTP | {"num_tree_nodes": None}, max_model_len=64)
    rare = list(range(100, 100 + OWN))
    hot = {"seed": 0, "temperature": 50, "allowed_token_ids": rare, "max_tokens": 5}
    (plain,) = generate(llm, [rare], SamplingParams(speculate=False, **hot))
    assert len(set(plain)) > 2

    def accepted(prompt):
        texts = generate(llm, [prompt, rare], [SamplingParams(**hot), SamplingParams(speculate=False, **hot)])
        assert texts == [plain, plain]
        return llm.spec_stats(reset=True).num_accepted_tokens

    assert accepted(rare) == 3
    assert accepted([1] * OWN) < 3


@pytest.mark.parametrize(
    ("tied", "options", "error"),
    [
        (False, {}, 1e-9),
        (True, {"quantization": "int4"}, 0.005),
        pytest.param(False, {"quantization": "int8", "tensor_parallel_size": 2}, 0.005, marks=two_devices),
    ],
    ids=["floats", "tied-int4", "split-int8"],
)
def test_the_copy_follows_the_targets_projection_through_updates_and_sleep(tied, options, error):
    eagle = head("eagle", "authors", tiny(num_hidden_layers=4)).folder
    folders = [tiny(seed=seed, tie_word_embeddings=tied) for seed in (0, 1)]
    old, new = (load_file(f"{folder}/model.safetensors") for folder in folders)
    llm = small_llm(folders[0], draft(eagle, shortlist_size=SIZE), **options)

    def assert_has(tensors):
        expected = tensors["model.embed_tokens.weight" if tied else "lm_head.weight"][LIKELY]
        assert np.abs(shortlist_of(llm).matrix.dense() - expected).mean() < error

    assert_has(old)
    assert llm.llm_engine.info.tensors == old.keys()
    llm.update_weights(new)
    llm.sleep(level=1)
    llm.wake_up()
    assert_has(new)
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights({name: jnp.asarray(value) for name, value in new.items()})
    assert_has(new)
    llm.collective_rpc("reload_weights")
    assert_has(old)


@pytest.mark.matrix
def test_a_rounded_head_drafts_from_a_rounded_copy_beside_a_packed_target():
    plain_target = tiny(num_hidden_layers=4)
    config = draft(head("eagle", "authors", plain_target).folder, quantization="int4", shortlist_size=128)
    llm = small_llm(exported(plain_target, "awq")[0], config, max_model_len=64)
    params = [SamplingParams(seed=0, temperature=8, max_tokens=40, speculate=on) for on in (True, False)]
    drafted, plain = generate(llm, [ids(20)] * 2, params)
    assert drafted == plain
    assert llm.spec_stats().num_accepted_tokens
    assert shortlist_of(llm).tokens.size == 128
