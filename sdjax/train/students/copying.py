"""Starts some of EAGLE-3's attention heads off as ones that copy from the text.

Summaries, translations and answers repeat their prompt. Slot t has token t beside the features of token t - 1. So a
head can ask "where did my token come before?" of the features, and read what followed from the token. Gradient descent
finds that circuit only slowly, since no part of it helps without the others.
"""

import numpy as np

from sdjax.train.students.base import Params, Sample

_ATTENTION = "layers.0.self_attn"
_SHARPNESS = 12.0  # A key of the same token scores this much more than an unrelated one.
_COMMON_DIRECTIONS = 2  # All embeddings share their largest few directions, which thus tell no tokens apart.
_OUTLIER = 50.0  # A token with a feature of this many times the usual size is left out of the fit.


def with_copying_heads(params: Params, sample: Sample, heads: int, head_size: int, rng: np.random.Generator) -> Params:
    """Changes the first `heads` heads, and the few values of the state that their keys read."""
    params = {name: value.copy() for name, value in params.items()}
    hidden = sample.embedding.shape[1]
    width = heads * head_size
    pairs = max(1, 3 * head_size // 16)  # Only the pairs that rope turns slowest can match over a distance.
    slow = np.r_[head_size // 2 - pairs : head_size // 2, head_size - pairs : head_size]
    embedding = _normed(sample.embedding)
    codes = _codes(embedding, width, rng)
    match_code = codes[: len(slow)]

    # The lowest layer's features still say which token they are of.
    is_usual = np.abs(sample.features).max(1) < _OUTLIER
    wanted = _normed(_normed(sample.embedded[is_usual]) @ match_code.T)
    params["fc.weight"][: len(slow)] = 0
    params["fc.weight"][: len(slow), :hidden] = _fit(sample.features[is_usual, :hidden], wanted, 0.02)

    queries, keys, values, output = (params[f"{_ATTENTION}.{part}_proj.weight"] for part in "qkvo")
    for matrix in (queries, keys, values):
        matrix[:width] *= 0.1
    scale = (_SHARPNESS * head_size**0.5 / len(slow)) ** 0.5
    for start in range(0, width, head_size):
        queries[start + slow, :hidden] = scale * match_code
        keys[start + slow, hidden + np.arange(len(slow))] = scale
    values[:width, :hidden] = codes

    # A token's code becomes the state that raises the logits of tokens with like codes.
    read = embedding @ codes.T
    to_state = _fit(sample.head, read, 1e-3).T / params["norm.weight"][:, None]
    output[:, :width] = to_state / _size(read @ to_state.T)
    return params


def _codes(embedding: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` projections of an embedding, which are uncorrelated and of size one."""
    variances, directions = np.linalg.eigh(embedding.T @ embedding / len(embedding))
    kept = np.argsort(-variances)[_COMMON_DIRECTIONS:][: 2 * len(variances) // 3]
    whitening = (directions[:, kept] / np.maximum(variances[kept], 1e-3) ** 0.5).T
    rotation, _ = np.linalg.qr(rng.normal(size=(max(count, len(kept)),) * 2))
    codes = rotation[:count, : len(kept)] @ whitening
    return codes / _size(embedding @ codes.T)


def _fit(inputs: np.ndarray, outputs: np.ndarray, ridge: float) -> np.ndarray:
    """Returns the [outputs, inputs] matrix of a ridge regression."""
    gram = inputs.T @ inputs
    penalty = ridge * gram.diagonal().mean() + 1e-12
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), inputs.T @ outputs).T


def _normed(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + 1e-12)


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean() + 1e-30))
