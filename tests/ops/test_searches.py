"""Searches of a vocabulary's scores and of earlier text, against NumPy and plain loops."""

import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.ops.cut_off import cut_off
from sdjax.ops.matches import best_matches
from sdjax.ops.scores import argmax, largest, sum_of_exponentials, top_k
from tests.support.helpers import CPU_BUILDS, backend_or_skip

pytestmark = pytest.mark.quick


@pytest.fixture(params=["reference", *CPU_BUILDS])
def backend(request):
    return backend_or_skip(request.param)


@pytest.mark.parametrize("size", [10, 3001])
def test_the_best_scores_are_those_of_a_sort(backend, size):
    scores = np.random.default_rng(0).permuted(np.tile(-1 - np.arange(size, dtype=np.float32), (3, 1)), axis=1)
    scores[1].sort()
    scores[2, ::2] = -np.inf
    best, tokens = top_k(scores, 4, backend)
    np.testing.assert_array_equal(tokens, np.argsort(-scores)[:, :4])
    np.testing.assert_array_equal(best, -np.sort(-scores)[:, :4])
    np.testing.assert_array_equal(largest(scores, backend), scores.max(1, keepdims=True))
    np.testing.assert_allclose(sum_of_exponentials(scores / 50, backend), np.exp(np.float64(scores) / 50).sum(1), 1e-5)


def test_of_equal_scores_the_first_wins(backend):
    scores = np.full((2, 700), -np.inf, np.float32)
    scores[0, [300, 301, 699]] = -2
    assert argmax(scores, backend).tolist() == [300, 0]


def test_nan_is_not_lost_and_leaves_the_tokens_in_range(backend):
    scores = np.zeros((4, 301), np.float32)
    scores[0, 0] = scores[1, 300] = scores[2] = np.nan
    assert np.isnan(largest(scores, backend))[:, 0].tolist() == [True, True, True, False]
    assert np.isnan(sum_of_exponentials(scores, backend)).tolist() == [True, True, True, False]
    assert set(argmax(scores, backend).tolist()) <= set(range(301))


@pytest.mark.parametrize("size", [5, 3001])
def test_a_cut_off_is_where_the_sorted_logits_first_weigh_enough(backend, size):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(48, size)) * rng.choice([0.01, 3, 40], (48, 1)))
    logits[::3] = logits[::3].round()  # These have ties, also at the edges of the kernel's bands.
    logits[::4, 3::2] = -np.inf
    logits -= logits.max(1, keepdims=True)
    weights = np.float32(rng.integers(1, 9, logits.shape))  # Their sums are exact in any order.
    enough = np.float32(np.ceil(weights.sum(1) * rng.choice([1e-4, 0.01, 0.3, 0.9, 1, 1.1], 48)))

    order = np.argsort(-logits, axis=1)
    too_light = (np.take_along_axis(weights, order, 1).cumsum(1) < enough[:, None]).sum(1, keepdims=True)
    falling = np.column_stack([np.take_along_axis(logits, order, 1), np.full(48, -np.inf)])
    got = cut_off(jnp.asarray(logits), jnp.asarray(weights), jnp.asarray(enough), False, backend)
    np.testing.assert_array_equal(got, np.take_along_axis(falling, too_light, 1))


@pytest.mark.parametrize("segments", [0, 5])
def test_the_best_matches_are_the_longest_and_then_the_latest(backend, segments):
    rng = np.random.default_rng(segments)
    store = rng.integers(0, 4, (segments, 37), np.int32)
    store[np.arange(37) >= rng.integers(20, 37, (segments, 1))] = -1
    tokens, length = rng.integers(0, 4, (6, 50), np.int32), np.array([1, 2, 17, 33, 50, 20], np.int32)
    tokens[5, 19] = 9  # It occurs nowhere else.
    shown = rng.random((6, segments)) < 0.6
    recent = np.array([[*own[:size][::-1], -2, -2, -2, -2][:4] for own, size in zip(tokens, length, strict=True)])
    found = best_matches(store, shown, tokens, length, np.int32(recent), 3, backend)

    for row in range(6):
        text = [*np.where(shown[row, :, None], store, -1).flat, *tokens[row, : length[row]]]
        matches = [
            (size, end)
            for end in range(len(text) - 1)
            for size in range(1, min(4, end + 1) + 1)
            if text[end + 1] >= 0 and text[end - size + 1 : end + 1] == list(recent[row, :size][::-1])
        ]
        ends = dict.fromkeys(end for _, end in sorted(matches, reverse=True))
        assert found[row].tolist() == [*ends, -1, -1, -1][:3]
    assert found.max() > store.size
