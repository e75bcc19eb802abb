"""How much of a model's weights a step reads."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from sdjax.models.decoder import Decoder
from sdjax.models.layers.feed_forward import ExpertMLPs


def weights_read(model: Decoder, tokens: int, size_of: Callable[[Any], int]) -> int:
    """Returns how much of the weights a step of so many tokens reads, as `size_of` measures them.

    Embeddings are only looked up. The tokens are taken to choose their experts independently of each other.
    """
    total = float(size_of((model.layers, model.head)))
    for _, module in nnx.iter_modules(model):
        if isinstance(module, ExpertMLPs):
            unchosen = (1 - module.spec.chosen / module.spec.count) ** tokens
            total -= unchosen * size_of(module)
    return round(total)
