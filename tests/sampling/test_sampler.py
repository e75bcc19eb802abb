import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from sdjax.platform.control import gpu_branches
from sdjax.sampling import Context, Sampling, filters, noise, process, sample
from sdjax.sampling.processors import MAX_BAD_WORD_TOKENS, History
from sdjax.spec.row_format import RowFormat

pytestmark = pytest.mark.quick


def sampling(rows, vocab, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """A context, and rules that it does not use."""
    keys = np.stack([np.arange(rows), np.zeros(rows)], 1).astype(np.uint32)  # as alike as keys can be
    values = Sampling(keys, *(np.full(rows, value) for value in (float(temperature), top_k, top_p, min_p, False)))
    zeros = np.zeros((rows, MAX_BAD_WORD_TOKENS - 1), int)
    context = Context(values, zeros[:, 0], zeros[:, 0], History(zeros, zeros, zeros))
    return context, RowFormat(16, 16, vocab, None).no_processors(1)


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(0, 1.0), (1, 1.0), (7, 1.0), (5000, 1.0), (0, 0.9), (0, 1e-6), (20, 0.5)]
)
@pytest.mark.parametrize("min_p", [0.0, 0.05, 1.0])
def test_filters_keep_what_transformers_keeps(top_k, top_p, min_p):
    logits = 3 * np.random.default_rng(0).normal(size=(16, 1000)).astype(np.float32)
    expected = MinPLogitsWarper(min_p)(None, torch.tensor(logits) / 0.7)
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k else expected
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected
    got = np.asarray(jax.jit(process)(logits, *sampling(16, 1000, 0.7, top_k, top_p, min_p)))
    np.testing.assert_array_equal(np.isfinite(got), expected.isfinite())
    np.testing.assert_allclose(jax.nn.softmax(got), expected.softmax(1), atol=1e-6)


def test_a_gpus_search_by_digits_keeps_what_a_cpus_search_by_bits_keeps():
    logits = 3 * np.random.default_rng(0).normal(size=(8, 1000)).astype(np.float32)
    logits[:4] = logits[:4].round(1)  # These rows have ties.
    logits[::2, 500:] = -np.inf
    logits -= logits.max(1, keepdims=True)
    k = np.array([0, 1, 7, 5000, 600, 20, 2, 999])
    p = np.array([0.9, 1e-6, 1, 0.5, 0.99, 0.3, 0.7, 0.95], np.float32)
    both = jax.jit(lambda: (filters.top_k(logits, k), filters.top_p(logits, p)))
    expected = both()
    with gpu_branches(True):
        np.testing.assert_array_equal(both(), expected)


def test_ties_at_the_kth_value_survive():
    got = jax.jit(process)(np.array([[3, 1, 2, 2, 2, 0]], np.float32), *sampling(1, 6, top_k=2))
    assert np.isfinite(got).tolist() == [[True, False, True, True, True, False]]


@pytest.mark.parametrize("vary", ["key", "position"])
def test_samples_follow_the_softmax(vary):
    rows, logits = 30_000, np.linspace(0, -5, 12, dtype=np.float32)
    context, processors = sampling(rows, 12)
    if vary == "position":
        context = context.replace(sampling=context.sampling.take(context.row), position=np.arange(rows))
    tokens, probs = jax.device_get(jax.jit(sample)(np.tile(logits, (rows, 1)), context, processors, rows))
    exact = np.exp(logits.astype(np.float64)) / np.exp(logits.astype(np.float64)).sum()
    assert stats.chisquare(np.bincount(tokens, minlength=12), rows * exact).pvalue > 1e-3
    np.testing.assert_allclose(probs, exact[tokens], rtol=1e-5)


def test_noise_is_gumbel_and_uncorrelated_along_ids_and_positions():
    values = np.asarray(jax.jit(noise.gumbel)(np.zeros((300, 2), np.uint32), jnp.arange(300), jnp.arange(2000)))
    assert stats.kstest(values.ravel(), "gumbel_r").pvalue > 1e-3
    for a, b in [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1]), (values[1:, 1:], values[:-1, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.005


def test_greedy_takes_the_first_largest_and_nan_is_reported():
    logits = np.zeros((3, 1000), np.float32)
    logits[0, [700, 999]], logits[1, 999], logits[2, 400] = 1e30, 1, np.nan
    tokens, probs = jax.jit(sample)(logits, *sampling(3, 1000, temperature=0), 3)
    assert tokens[:2].tolist() == [700, 999]
    assert 0 <= tokens[2] < 1000
    assert np.isnan(probs).tolist() == [False, False, True]


def test_a_gpus_rough_filters_keep_all_that_the_exact_ones_do_and_little_more():
    logits = 3 * np.random.default_rng(0).normal(size=(6, 5000)).astype(np.float32)
    logits -= logits.max(1, keepdims=True)
    logits[0, 3000:] = -np.inf
    k, p = np.array([1, 20, 0, 300, 4999, 5000]), np.array([0.01, 0.8, 0.95, 1, 0.5, 0.999999], np.float32)
    for cut, limit in ((filters.top_k, k), (filters.top_p, p)):
        with gpu_branches(True):
            exact, rough = (np.isfinite(cut(jnp.asarray(logits), limit, rough)) for rough in (False, True))
        last = np.where(exact, logits, np.inf).min(1, keepdims=True)
        assert (rough >= exact).all()
        assert ((logits >= last - 2**-12) | (last < -15.9))[rough].all()
