import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from sdjax import spec
from sdjax.models import load_model
from tests.support.helpers import FAMILIES, SMOL, greedy, ids, reference_logits, reference_model, tiny

pytestmark = pytest.mark.quick

forward = jax.jit(lambda model, tokens: model(tokens))


@jax.jit
def _chunk(model, cache, requests):
    batch = spec.make_batch(requests, 48)
    hidden, _, cache = model.extend(cache, batch.tokens)
    return model.logits(hidden), cache, requests.replace(computed=requests.computed + batch.step.known)


def paged_logits(model, tokens):
    cache, requests, _ = spec.start(model, [tokens], greedy())
    chunks = []
    for _ in range(0, len(tokens), 48):
        logits, cache, requests = _chunk(model, cache, requests)
        chunks.append(logits)
    return np.concatenate(chunks)[: len(tokens)]


def assert_logits_match(folder, tokens, atol=2e-4):
    model, expected = load_model(folder, dtype="float32"), reference_logits(folder, tokens)
    np.testing.assert_allclose(forward(model, jnp.array([tokens, tokens[::-1]]))[0], expected, atol=atol)
    np.testing.assert_allclose(paged_logits(model, tokens), expected, atol=atol)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_transformers(family):
    assert_logits_match(tiny(family), ids(100))


def test_biases_and_odd_sizes():
    folder = tiny(
        attention_bias=True,
        mlp_bias=True,
        hidden_size=54,
        num_attention_heads=3,
        num_key_value_heads=1,
        intermediate_size=37,
        vocab_size=301,
    )
    assert_logits_match(folder, ids(60))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
        {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 4.0,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scalings(scaling):
    assert_logits_match(tiny(rope_parameters={"rope_theta": 500000.0, **scaling}), ids(300), atol=5e-4)


@pytest.mark.parametrize("family", ["qwen2", "gemma4_moe", "qwen3_5", "gpt_oss"])
@pytest.mark.matrix_except("qwen2")
def test_gradients_equal_torch(family):
    folder, tokens = tiny(family), ids(40)

    def loss(model):
        logprobs = jax.nn.log_softmax(model(jnp.array([tokens]))[0, :-1])
        return -logprobs[jnp.arange(39), jnp.array(tokens[1:])].mean()

    gradients = jax.jit(lambda model: jax.grad(loss)(model).tensors())(load_model(folder, kernels="reference"))
    theirs = dict(reference_model(folder).named_parameters())
    their_loss = reference_model(folder)(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss
    assert {name for name in gradients if not name.endswith("layer_scalar")} == theirs.keys()
    for name, expected in zip(theirs, torch.autograd.grad(their_loss, list(theirs.values())), strict=True):
        np.testing.assert_allclose(gradients[name], expected.numpy(), atol=2e-5, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_logits_are_as_close_as_transformers_own(dtype, kernels):
    exact = reference_logits(tiny(), ids(100))
    theirs = np.abs(reference_logits(tiny(), ids(100), getattr(torch, dtype)) - exact).mean()
    assert (
        0 < np.abs(paged_logits(load_model(tiny(), dtype=dtype, kernels=kernels), ids(100)) - exact).mean() < 2 * theirs
    )


@pytest.mark.download
@pytest.mark.full
def test_real_model_logits_in_float32_and_bfloat16():
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOL).encode(
        "The capital of France is Paris, and that of Italy is Rome. " * 4
    )
    exact = reference_logits(SMOL, tokens)
    np.testing.assert_allclose(paged_logits(load_model(SMOL, dtype="float32"), tokens), exact, atol=1e-3)
    theirs = np.abs(reference_logits(SMOL, tokens, torch.bfloat16) - exact)
    ours = np.abs(paged_logits(load_model(SMOL, dtype="bfloat16"), tokens) - exact)
    assert 0 < ours.mean() < 2 * theirs.mean()
    assert ours.max() < 2 * theirs.max()
