"""Adapters that are trained in JAX, against PEFT and the engine."""

import copy
import json

import jax
import numpy as np
import optax
import peft
import pytest
import torch

import sdjax
from sdjax import SamplingParams
from sdjax.lora.request import LoRARequest
from sdjax.models import load_model
from tests.support.adapters import adapter as pefts_adapter
from tests.support.adapters import peft_logits
from tests.support.helpers import draft, ids, reference_logits, reference_model, small_llm, tiny
from tests.support.vision import tiny_vision

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.array([ids(20)])
EVERYTHING = ["all-linear", "lm_head"]


def trainer(base, **options):
    return load_model(base, dtype="float32", kernels="reference", **options)


def in_peft(base, adapter, folder):
    sdjax.lora.save(adapter, folder)
    return peft.PeftModel.from_pretrained(copy.deepcopy(reference_model(base)), folder, is_trainable=True).eval()


def loss(adapter, model):
    return -model.logprobs(TOKENS, adapter=adapter).sum()


def trained(model, adapter, steps):
    """Returns the adapter after each of so many steps of Adam, with the loss before that step."""
    optimizer = optax.adam(0.003)

    @jax.jit
    def update(adapter, state, model):
        value, gradient = jax.value_and_grad(loss)(adapter, model)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, updates), state, value

    state, history = optimizer.init(adapter), []
    for _ in range(steps):
        adapter, state, value = update(adapter, state, model)
        history.append((adapter, float(value)))
    return history


@pytest.mark.parametrize(
    "family", ["qwen2", "gemma4_e", "gemma4_moe", "granitemoe", "muse_glimmer", "qwen3_5_moe", "gpt_oss", "idefics3"]
)
@pytest.mark.matrix_except("qwen2", "gemma4_e")
def test_a_saved_adapter_has_the_same_logits_and_gradients_in_peft(family, tmp_path):
    """Qwen2's head is tied. That Gemma's is capped, and its layers lie within a multimodal model."""
    base = tiny_vision(family) if family == "idefics3" else tiny(family)
    model, random = trainer(base), np.random.default_rng(0)
    fresh = sdjax.lora.init(model, 4, EVERYTHING, alpha=6)
    adapter = jax.tree.map(lambda factor: factor + random.normal(0, 0.05, factor.shape).astype("f4"), fresh)
    theirs = in_peft(base, adapter, tmp_path)
    logits = theirs(input_ids=torch.tensor(TOKENS)).logits[0]
    torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(TOKENS[0, 1:]), reduction="sum").backward()

    both = jax.jit(lambda adapter, model: (model(TOKENS, adapter=adapter)[0], jax.grad(loss)(adapter, model)))
    ours, gradient = both(adapter, model)
    np.testing.assert_allclose(ours, logits.detach(), atol=3e-4)
    expected = {name.replace(".default", ""): one.grad for name, one in theirs.named_parameters() if one.requires_grad}
    assert gradient.tensors().keys() == expected.keys()
    for name, values in gradient.tensors().items():
        np.testing.assert_allclose(values, expected[name], atol=1e-3 * expected[name].abs().max(), err_msg=name)

    unchanged = reference_logits(base, TOKENS[0])
    np.testing.assert_allclose(both(fresh, model)[0], unchanged, atol=3e-4)
    assert np.abs(ours - unchanged).max() > 0.1


def test_a_trained_adapter_lowers_its_loss_is_served_with_the_trainers_logprobs_and_opens_in_peft(tmp_path):
    base = tiny()
    model = trainer(base)
    history = trained(model, sdjax.lora.init(model, 4, EVERYTHING, alpha=8), steps=30)
    assert history[-1][1] < history[0][1] / 2

    llm = small_llm(base, draft(base, num_tree_nodes=6), enable_lora=True, max_loras=2, max_lora_rank=8)
    prompt, params = TOKENS[0, :18].tolist(), SamplingParams(seed=0, max_tokens=16, logprobs=0)
    score = jax.jit(lambda model, adapter, tokens: model.logprobs(tokens, adapter=adapter))
    early, last = history[3][0], history[-1][0]
    for adapter, is_cached in [(early, False), (last, False), (last, True)]:
        lora = LoRARequest("policy", 1, adapter)
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False, lora_request=lora)
        (output,) = result.outputs
        served = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        np.testing.assert_allclose(
            served, score(model, adapter, np.array([prompt + output.token_ids]))[0, 18:], atol=2e-4
        )
        assert bool(result.num_cached_tokens) == is_cached
    assert llm.spec_stats().num_accepted_tokens > 5

    with torch.no_grad():
        logits = in_peft(base, last, tmp_path)(input_ids=torch.tensor(TOKENS)).logits
    np.testing.assert_allclose(jax.jit(lambda model: model(TOKENS, adapter=last))(model), logits, atol=3e-4)
    loaded = sdjax.lora.load(tmp_path)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, last))


def test_the_base_gets_no_gradient_and_keeps_no_adapter():
    model = trainer(tiny())
    adapter = jax.tree.map(lambda factor: factor + 0.05, sdjax.lora.init(model, 2, ["k_proj", "lm_head"]))
    assert len(adapter.factors) == 3
    of_adapter, of_model = jax.jit(jax.grad(loss, (0, 1)))(adapter, model)
    assert all(one.any() for one in jax.tree.leaves(of_adapter))
    assert not any(one.any() for one in jax.tree.leaves(of_model))

    structure = jax.tree.structure(model)
    jax.eval_shape(lambda adapter: model(TOKENS, adapter=adapter), adapter)
    assert jax.tree.structure(model) == structure


@pytest.mark.matrix
@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"quantization": "int4"}, {"dtype": "bfloat16"}], ids=str
)
def test_an_adapter_learns_on_a_base_in_fewer_bits(options):
    model = load_model(tiny(), kernels="reference", **options)
    history = trained(model, sdjax.lora.init(model, 4), steps=30)
    assert history[-1][1] < 0.7 * history[0][1]


def test_pefts_own_adapter_loads_with_its_ranks_and_scales():
    patterns = {"rank_pattern": {"v_proj": 8}, "alpha_pattern": {r"layers\.1\..*q_proj": 3}, "use_rslora": True}
    folder = pefts_adapter(tiny(), 1, target_modules=["q_proj", "v_proj", "lm_head"], **patterns)
    logits = jax.jit(lambda model, adapter: model(TOKENS, adapter=adapter))(trainer(tiny()), sdjax.lora.load(folder))
    np.testing.assert_allclose(logits[0, :-1], peft_logits(tiny(), folder, TOKENS[0].tolist()), atol=3e-4)


@pytest.mark.quick
def test_bad_input_is_refused_by_name(tmp_path):
    model = trainer(tiny())
    for arguments, message in [
        ((model, 0), "rank"),
        ((tiny(), 4), "load_model"),
        ((model, 4, ["q_proj", "embed_tokens"]), "'embed_tokens' names no layer .* down_proj"),
        ((model, 4, "q_proj"), "put these in a list"),
        ((model, 4, "("), "no regular expression"),
        ((model, 4, []), "targets must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            sdjax.lora.init(*arguments)

    adapter = sdjax.lora.init(model, 4, r".*\.1\..*_proj")
    for other, message in [(tiny(num_hidden_layers=1), "is no layer of this"), (tiny("qwen3"), "inputs and")]:
        with pytest.raises(ValueError, match=message):
            trainer(other)(TOKENS, adapter=adapter)
    with pytest.raises(ValueError, match="not be a dict"):
        model(TOKENS, adapter=adapter.tensors())
    with pytest.raises(ValueError, match="has its own"):
        LoRARequest("policy", 1, adapter, peft_config={"lora_alpha": 2})

    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        sdjax.lora.load(tmp_path)
    sdjax.lora.save(adapter, tmp_path)
    for change, message in [({"use_dora": True}, "use_dora"), ({"r": 8}, "says r=8")]:
        (tmp_path / "adapter_config.json").write_text(json.dumps(adapter.peft_config | change))
        with pytest.raises(ValueError, match=message):
            sdjax.lora.load(tmp_path)
