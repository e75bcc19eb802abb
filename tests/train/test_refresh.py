import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sdjax.lora.request import LoRARequest
from sdjax.train import refresh, train
from tests.support.adapters import adapter
from tests.support.assistants import with_mtp_head
from tests.support.helpers import copy_of, greedy, ids, ngram, reference_greedy, run, shared_llm, small_llm, tiny
from tests.train.test_train import LENGTH, SMALL, target

PARAMS = greedy(40, ignore_eos=True)
ROLLOUTS, HELD_OUT = [ids(8, seed) for seed in range(100, 200)], [ids(8, seed) for seed in range(16)]


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle3")
    return {"model": train(target(), folder, steps=120, temperature=0, **SMALL).folder, "num_speculative_tokens": 3}


def measure(llm, lora=None):
    """Returns the acceptance on prompts that no refresh sees, and their texts."""
    llm.spec_stats(reset=True)
    results = llm.generate([{"prompt_token_ids": one} for one in HELD_OUT], PARAMS, False, lora_request=lora)
    return llm.spec_stats().draft_acceptance_rate, [result.outputs[0].token_ids for result in results]


def test_a_refresh_wins_back_what_a_moved_policy_has_cost_and_survives_sleep(drafter, tmp_path, compilations):
    llm = small_llm(target(), drafter, max_model_len=LENGTH)
    fresh, _ = measure(llm)
    moved, rng = copy_of(target(), tmp_path), np.random.default_rng(0)
    tensors = load_file(f"{moved}/model.safetensors")
    tensors |= {
        name: value + rng.normal(0, 0.007, value.shape).astype("f") for name, value in tensors.items() if "mlp" in name
    }
    save_file(tensors, f"{moved}/model.safetensors", {"format": "pt"})
    llm.update_weights(tensors)
    stale, texts = measure(llm)
    assert stale < 0.85 * fresh
    assert texts[:2] == [reference_greedy(moved, prompt, 40) for prompt in HELD_OUT[:2]]

    outputs = run(llm, ROLLOUTS, PARAMS)
    before, after = refresh(llm, outputs, steps=60, batch_size=1)
    refreshed, same_texts = measure(llm)
    assert after > before
    assert refreshed - stale > (fresh - stale) / 2
    assert same_texts == texts

    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(tensors)
    assert measure(llm) == (refreshed, texts)
    compilations.clear()
    unchanged = refresh(llm, outputs[:70], steps=3, batch_size=1, learning_rate=10)
    assert unchanged.before == unchanged.after
    assert measure(llm) == (refreshed, texts)
    assert compilations == []


@pytest.mark.matrix
def test_it_follows_a_policy_that_is_an_adapter_on_every_replica(drafter, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    lora = LoRARequest("policy", 1, adapter(target(), target_modules=["up_proj", "down_proj"], lora_alpha=2))
    with small_llm(target(), drafter, max_model_len=LENGTH, enable_lora=True, data_parallel_size=2) as llm:
        fresh, _ = measure(llm)
        stale, texts = measure(llm, lora)
        assert stale < 0.85 * fresh
        outputs = llm.generate([{"prompt_token_ids": one} for one in ROLLOUTS], PARAMS, False, lora_request=lora)
        refresh(llm, outputs, steps=60, batch_size=1)
        refreshed, same_texts = measure(llm, lora)
    assert refreshed - stale > (fresh - stale) / 2
    assert same_texts == texts


@pytest.mark.parametrize(
    ("family", "shards", "keys"),
    [("qwen3_5", 2, {}), ("qwen3_5_moe", 1, {}), ("qwen3_5", 1, {"quantization": "int4", "shortlist_size": 224})],
    ids=str,
)
@pytest.mark.matrix
def test_an_mtp_head_learns_the_texts_that_it_is_shown(family, shards, keys):
    folder, _ = with_mtp_head(family, 256)
    config = {"method": "mtp", "num_speculative_tokens": 1} | keys
    llm = small_llm(folder, config, max_model_len=LENGTH, tensor_parallel_size=shards)
    prompts = [ids(4, seed) for seed in range(10)]
    outputs = run(llm, prompts, PARAMS)
    untrained = llm.spec_stats(reset=True).draft_acceptance_rate
    # A random target's texts have little in common, so the one that is held out is also among the others.
    window_table = run(
        llm, [prompt + result.outputs[0].token_ids[:1] for prompt, result in zip(prompts, outputs, strict=True)], PARAMS
    )
    before, after = refresh(llm, outputs + window_table, steps=40, batch_size=1, learning_rate=0.05)
    llm.spec_stats(reset=True)
    assert [result.outputs for result in run(llm, prompts, PARAMS)] == [result.outputs for result in outputs]
    assert before < 0.03 < 0.1 < after
    assert untrained < 0.1 < 0.3 < llm.spec_stats().draft_acceptance_rate


def test_what_cannot_be_refreshed_is_refused(drafter):
    llm = small_llm(target(), drafter, max_model_len=LENGTH)
    outputs = run(llm, HELD_OUT[:2], greedy(4))
    with pytest.raises(ValueError, match="EAGLE-3 or an MTP head"):
        refresh(shared_llm(tiny(), ngram()), outputs)
    with pytest.raises(ValueError, match="at least two prompts"):
        refresh(llm, outputs[:1])
    with pytest.raises(ValueError, match="those of generate or chat, not str"):
        refresh(llm, ["text"])
    with pytest.raises(ValueError, match="steps must be"):
        refresh(llm, outputs, steps=0)
    assert run(llm, HELD_OUT[:2], greedy(4))[0].outputs == outputs[0].outputs
