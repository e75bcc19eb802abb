"""What published drafters' configs say, beyond the layouts of `heads.py`."""

import json
import warnings
from pathlib import Path

import jax
import pytest
from safetensors.numpy import save_file

from sdjax import spec
from sdjax.models import load_model
from sdjax.platform.control import gpu_branches
from tests.support.drafts import run_checking_drafts
from tests.support.heads import head
from tests.support.helpers import (
    copy_of,
    core_of,
    draft,
    generate,
    greedy,
    ids,
    reference_greedy,
    run,
    small_llm,
    timed_as_a_large_model,
    tiny,
)

IDS = "eagle_aux_hidden_state_layer_ids"


def target():
    return tiny(vocab_size=8, num_hidden_layers=5)


def changed(method, layout, folder, layer_fields=None, **fields):
    made = head(method, layout, target())
    config = json.loads(Path(made.folder, "config.json").read_text())
    if layer_fields:
        fields["transformer_layer_config"] = config["transformer_layer_config"] | layer_fields
    if "dflash_config" in fields:
        fields["dflash_config"] = config["dflash_config"] | fields["dflash_config"]
    return copy_of(made.folder, folder, **fields)


def loaded(folder, **keys):
    return spec.load_drafter(load_model(target()), model=folder, **keys)


def test_dflash_whose_layers_say_llama_has_the_norms_and_the_window_of_its_tensors_and_config(tmp_path):
    folder = changed("dflash", "speculators", tmp_path, {"model_type": "llama"})
    llm = small_llm(target(), draft(folder), max_model_len=64)
    run_checking_drafts(llm, head("dflash", "speculators", target()).reference, [ids(20, vocab=8)], greedy(8))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("stated", "windows", "causal"),
    [
        ({}, (None, None), (False, False)),
        ({"causal": True}, (None, None), (True, True)),
        ({"use_swa": True, "swa_window_size": 6}, (6, 6), (False, False)),
        ({"use_swa": True, "swa_window_size": 6, "causal": True}, (6, 6), (True, True)),
    ],
    ids=str,
)
def test_dflashs_own_settings_of_attention(stated, windows, causal, tmp_path):
    proposer, weights = loaded(changed("dflash", "authors", tmp_path, dflash_config=stated))
    assert (weights.own.config.windows, proposer.causal) == (windows, causal)


@pytest.mark.quick
def test_dflash_borrows_gemmas_embedding_with_its_scale_unless_it_states_one(tmp_path):
    gemma = load_model(tiny("gemma4", vocab_size=8))
    for stated, scale in (({}, 8), ({"input_embedding_scale": 3}, 3)):
        folder = changed("dflash", "authors", tmp_path, dflash_config=stated)
        assert spec.load_drafter(gemma, model=folder)[0].embedding_scale == scale


@pytest.mark.quick
def test_a_window_of_no_stated_size_is_refused(tmp_path):
    with pytest.raises(ValueError, match="swa_window_size"):
        loaded(changed("dflash", "authors", tmp_path, dflash_config={"use_swa": True}))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({"eagle_config": {IDS: [1, 2, 3]}}, (2, 3, 4)),
        ({"eagle_config": {IDS: [0, 2, 3]}}, (1, 3, 4)),
        (
            {"eagle_config": {IDS: [2, 2, 2]}},
            (3, 3, 3),
        ),  # Without a base model's name, they are not those of `sdjax train`.
        ({IDS: [1, 2, 3]}, (1, 2, 3)),
        ({IDS: [1, 2, 5]}, (1, 2, -1)),  # The last layer's output is taken before the final norm.
        ({"target_layer_ids": [0, 2, 4]}, (1, 3, -1)),
        ({"eagle_config": {"layer_ids": [0, 2, 4]}}, (0, 2, 4)),
    ],
    ids=str,
)
def test_each_key_of_layer_ids_counts_as_its_trainers_do(fields, layers, tmp_path):
    assert loaded(changed("eagle3", "authors", tmp_path, **fields))[0].feature_layers == layers


@pytest.mark.quick
def test_the_nested_ids_of_a_drafter_trained_for_two_layers_keep_their_meaning(tmp_path):
    folder = changed("eagle3", "authors", tmp_path, eagle_config={IDS: [1, 1, 0]}, base_model_name_or_path="m")
    assert spec.load_drafter(load_model(tiny(vocab_size=8)), model=folder)[0].feature_layers == (1, 1, 0)


def test_a_head_drafts_past_the_context_in_its_config(tmp_path):
    folder = changed("eagle3", "authors", tmp_path, max_position_embeddings=16)
    llm = small_llm(target(), draft(folder), max_model_len=64)
    run_checking_drafts(llm, head("eagle3", "authors", target()).reference, [ids(20, vocab=8)], greedy(8))
    assert llm.spec_stats().num_draft_tokens


@pytest.mark.quick
@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "projector_type='domino'"),
        ("dflash", {"is_neox_style": False}, "is_neox_style=False"),
        ("dflash", {"dflash_config": {"attention_value_scale": 0.5}}, "attention_value_scale"),
        ("dflash", {"use_gemma_norm": True}, "use_gemma_norm"),
        ("dflash", {"rope_is_neox_style": False}, "rope_is_neox_style=False"),
        ("dflash", {"architectures": ["DSpineDraftModel"]}, "DSpine"),
        ("dflash", {"target_hidden_size": 32}, "target_hidden_size"),
        ("eagle3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("eagle3", {"use_aux_hidden_state": False}, "use_aux_hidden_state"),
        ("eagle3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor=0.2 must leave an even part"),
        ("eagle3", {"architectures": ["PEagleDraftModel"], "draft_vocab_size": 8}, "P-EAGLE"),
    ],
)
def test_a_key_that_would_change_the_maths_is_refused_before_any_weights_are_read(method, fields, message, tmp_path):
    folder = changed(method, "authors", tmp_path, **fields)
    for file in [*tmp_path.glob("*.safetensors"), *tmp_path.glob("*.bin")]:
        file.unlink()
    with pytest.raises(ValueError, match=message):
        loaded(folder)


@pytest.mark.quick
def test_dflash_takes_windows_from_its_layer_types_and_a_scale_for_its_logits(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "use_sliding_window": False}
    proposer, weights = loaded(changed("dflash", "authors", tmp_path, logit_scale=0.5, **layers))
    assert (weights.own.config.windows, proposer.causal, proposer.logit_scale) == ((6, None), (True, False), 0.5)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match="mask_embedding"):
        loaded(tmp_path)


@pytest.mark.quick
def test_a_norms_flag_may_stand_under_eagle_config(tmp_path):
    with pytest.raises(ValueError, match="lacks the tensor input_norm"):
        loaded(changed("eagle3", "authors", tmp_path, eagle_config={"norm_before_fc": True}))


def test_a_bfloat16_head_drafts_beside_a_float16_target_where_float16_would_overflow(tmp_path):
    """Its context is normed after `fc`, so a larger `fc` changes nothing but the range that it needs."""
    made = head("dflash", "authors", target())
    folder = changed("dflash", "authors", tmp_path, dtype="bfloat16")
    save_file(made.tensors | {"fc.weight": made.tensors["fc.weight"] * 2**16}, f"{folder}/model.safetensors")
    llm = small_llm(target(), draft(folder, 1), like_gpu=True, dtype="float16", max_model_len=64)
    prompt = ids(9, vocab=8)
    (result,) = run(llm, [prompt], greedy(50))
    text = prompt + list(result.outputs[0].token_ids)
    right, length = 0, len(prompt) + 1
    while length < len(text):
        is_right = made.reference(text[:length], []).argmax() == text[length]
        right, length = right + is_right, length + 1 + is_right
    assert right >= 3 and abs(llm.spec_stats().num_accepted_tokens - right) <= 1
    assert core_of(llm).runner.drafter.abstract.dtype.name == "bfloat16"


@pytest.mark.quick
@pytest.mark.parametrize("method", ["eagle", "eagle3", "medusa", "mlp_speculator", "dspark"])
def test_every_head_takes_a_float16_targets_features_in_its_own_type(method, tmp_path):
    folder = changed(method, "tied" if method == "mlp_speculator" else "authors", tmp_path, dtype="bfloat16")
    with gpu_branches(True):
        model = load_model(target(), dtype="float16")
    proposer, weights = spec.load_drafter(model, model=folder, num_speculative_tokens=2)
    assert weights.own.activation_dtype.name == "bfloat16"

    def step(cache, requests, state):
        batch = spec.make_batch(requests, 8)
        logits, features, cache = spec.score(model, cache, batch, proposer.feature_layers)
        accepted = spec.accept(logits, batch.step, requests)
        return spec.propose(proposer, weights, state, spec.commit(cache, requests, accepted)[1], accepted, features)[1]

    cache, requests, state = spec.start(model, [ids(7, vocab=8)], greedy(), proposer, weights)
    with warnings.catch_warnings(action="error"):  # JAX warns of a scatter that would narrow a type.
        after = jax.eval_shape(step, cache, requests, state)
    assert [leaf.dtype for leaf in jax.tree.leaves(after)] == [leaf.dtype for leaf in jax.tree.leaves(state)]


@pytest.mark.matrix
def test_a_speculators_checkpoint_as_the_model_brings_its_target(tmp_path):
    stated = {"verifier": {"name_or_path": target()}, "proposal_methods": [{"speculative_tokens": 2}]}
    folder, prompt = changed("eagle3", "speculators", tmp_path, speculators_config=stated), ids(9, vocab=8)
    llm = timed_as_a_large_model(small_llm(folder, max_model_len=64))
    assert generate(llm, [prompt], greedy(40)) == [reference_greedy(target(), prompt, 40)]
    assert llm.spec_stats().num_accepted_tokens
    assert llm.llm_engine.model_config.model == folder
    with pytest.raises(ValueError, match="is a drafter, so speculative_config can only be 'auto'"):
        small_llm(folder, draft(target()))
    with pytest.raises(ValueError, match="names no target"):
        small_llm(head("eagle3", "speculators", target()).folder)
