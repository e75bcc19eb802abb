"""The gated delta rule's kernels, against one state for each node in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.ops.recurrence import DeltaInputs, States, advance, score_nodes
from tests.support.helpers import CPU_BUILDS, backend_or_skip

pytestmark = pytest.mark.quick

KERNELS = ["reference", "triton", *CPU_BUILDS]
HEADS, KEY, VALUE = 2, 24, 72

advanced = jax.jit(advance)
scored = jax.jit(score_nodes, static_argnames="width")


def random_inputs(rng, tokens, repeated=False):
    """Repeated tokens have nearly equal keys, a beta near 1 and a slow decay. They ruin a solve that is not stable."""
    q, k = rng.normal(size=(2, tokens, 1, KEY))
    g, beta = -rng.exponential(0.2, (tokens, HEADS)), rng.random((tokens, HEADS))
    if repeated:
        k, g, beta = k[:1] + 1e-3 * k, 1e-3 * g, 1 - 0.01 * beta
    q, k = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k))
    return DeltaInputs(*(np.float32(x) for x in (q, k, rng.normal(size=(tokens, HEADS, VALUE)), g, beta)))


def node_by_node(state, inputs, parents):
    """Returns each node's output and state. A parent of -1 is the given state."""
    states, outputs = {-1: state.astype(np.float64)}, []
    for node, parent in enumerate(parents):
        q, k, v, g, beta = (x[node].astype(np.float64) for x in inputs)
        decayed = np.exp(g)[:, None, None] * states[parent]
        u = beta[:, None] * (v - np.einsum("hkv,k->hv", decayed, k[0]))
        states[node] = decayed + np.einsum("k,hv->hkv", k[0], u)
        outputs.append(np.einsum("hkv,k->hv", states[node], q[0]))
    return np.array(outputs), states


def part(inputs, start, end):
    return DeltaInputs(*(x[start:end] for x in inputs))


def bits_of(parents):
    paths = {-1: 0}
    for node, parent in enumerate(parents):
        paths[node] = paths[parent] | 1 << node
    return np.array(list(paths.values())[1:], np.uint64).view(np.int32).reshape(-1, 2)


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("kernels", KERNELS)
def test_trees_match_float64_beside_padding_that_is_not_finite(kernels, repeated):
    rng = np.random.default_rng(0)
    data, inputs = rng.normal(size=(3, HEADS, KEY, VALUE)).astype(np.float32), random_inputs(rng, 72, repeated)
    data[1] = inputs.v[64:67] = inputs.k[64:67] = np.nan
    large = [node - 1 if repeated else int(rng.integers(max(-1, node - 9), node)) for node in range(64)]
    small = [-1, -1, 0, 1, 3]
    bits = np.concatenate([bits_of(large), np.full((3, 2), -1, np.int32), bits_of(small)])
    spans = np.array([[2, 0, 64, 0], [1, 64, 0, 0], [0, 67, 5, 0]], np.int32)
    out = np.asarray(scored(States(jnp.asarray(data), backend_or_skip(kernels)), inputs, bits, spans, width=64))
    np.testing.assert_allclose(out[:64], node_by_node(data[2], inputs, large)[0], atol=3e-5)
    np.testing.assert_allclose(out[67:], node_by_node(data[0], part(inputs, 67, 72), small)[0], atol=3e-5)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_state_is_still_right_after_4000_tokens_and_other_rows_are_left_alone(kernels):
    rng, count = np.random.default_rng(1), 40 if kernels == "triton" else 4000  # Interpreting is slow.
    inputs = random_inputs(rng, count)
    inputs = inputs._replace(g=inputs.g / 100)
    states = States(jnp.full((2, HEADS, KEY, VALUE), np.nan), backend_or_skip(kernels))
    for start in range(0, count, count // 2):
        spans = np.array([[0, 0, 0, 1], [1, 0, count // 2, start == 0]], np.int32)
        out, states = advanced(states, part(inputs, start, start + count // 2), spans)
    outputs, expected = node_by_node(np.zeros((HEADS, KEY, VALUE)), inputs, range(-1, count - 1))
    np.testing.assert_allclose(out, outputs[count // 2 :], atol=3e-5)
    np.testing.assert_allclose(states.data[1], expected[count - 1], atol=3e-5)
    assert np.isnan(states.data[0]).all()


@pytest.mark.parametrize("repeated", [False, True])
def test_prompts_in_chunks_match_float64_up_to_their_rounding(repeated):
    """More spans have work than the grid takes at once. One is too short for chunks, and none ends with a chunk."""
    rng, backend = np.random.default_rng(2), backend_or_skip("triton")
    data, inputs = rng.normal(size=(6, HEADS, KEY, VALUE)).astype(np.float32), random_inputs(rng, 230, repeated)
    data[[1, 4]] = inputs.v[225:] = inputs.k[225:] = np.nan
    spans = np.array(
        [[0, 0, 150, 0], [1, 150, 0, 0], [2, 150, 3, 0], [3, 153, 17, 0], [4, 170, 35, 1], [5, 205, 20, 0]], np.int32
    )
    out, states = jax.jit(advance, static_argnums=3)(States(jnp.asarray(data), backend), inputs, spans, jnp.float16)
    for row, first, count, is_new in spans[spans[:, 2] > 0]:
        start = np.zeros_like(data[row]) if is_new else data[row]
        outputs, expected = node_by_node(start, part(inputs, first, first + count), range(-1, count - 1))
        tolerance = 3e-5 if count == 3 else 1e-2
        np.testing.assert_allclose(out[first : first + count], outputs, atol=tolerance)
        np.testing.assert_allclose(states.data[row], expected[count - 1], atol=tolerance)
    assert np.isnan(states.data[1]).all()
