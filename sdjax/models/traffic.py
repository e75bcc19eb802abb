"""How much of a model's weights a step reads."""

from collections.abc import Callable
from typing import Any

import jax

from sdjax.models.decoder import Decoder
from sdjax.models.layers.feed_forward import ExpertMLPs


def weights_read(model: Decoder, tokens: int, size_of: Callable[[Any], int]) -> int:
    """Returns how much of the weights a step of so many tokens reads, as `size_of` measures them.

    Embeddings are only looked up.
    """
    return parts_read((model.layers, model.head), tokens, size_of)


def parts_read(parts: Any, tokens: int, size_of: Callable[[Any], int]) -> int:
    """Returns how much of these modules so many tokens read, if they choose their experts independently."""
    total = float(size_of(parts))
    for module in jax.tree.leaves(parts, is_leaf=lambda value: isinstance(value, ExpertMLPs)):
        if isinstance(module, ExpertMLPs):
            unchosen = (1 - module.spec.chosen / module.spec.count) ** tokens
            total -= unchosen * size_of(module)
    return round(total)
