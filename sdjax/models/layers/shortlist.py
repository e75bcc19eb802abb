"""The copy that a target keeps of its output projection's likeliest rows, for a drafter to read."""

import dataclasses
from typing import NamedTuple

import numpy as np
from flax import nnx
from jax import Array

from sdjax.models.layers.weights import WeightSource, as_held
from sdjax.ops.shortlist import LikelyTokens, Shortlist


class ShortlistSpec(NamedTuple):
    tokens: LikelyTokens
    rounding: str | None  # This is the drafter's.


class ShortlistCopy(nnx.Module):
    """Holds some rows of the tensor `name`, rounded as the target or as the drafter is, whichever is narrower.

    It is no `TensorOwner`, since a checkpoint does not have it.
    """

    def __init__(self, source: WeightSource, name: str, inputs: int, spec: ShortlistSpec) -> None:
        roundings = (spec.rounding, source.rounding)
        narrower = next((rounding for rounding in ("int4", "int8") if rounding in roundings), None)
        source = dataclasses.replace(source, rounding=narrower).for_logits()
        self.name = name
        self.tokens = spec.tokens
        self.encoding = source.block_encoding

        whole = source.weight(name, spec.tokens.vocab_size, inputs)
        rows = whole[: spec.tokens.size] if source.abstract else whole[spec.tokens.ids]  # A slice takes no memory.
        self.weight = nnx.Param(source.matrix({name: rows}, by_inputs=False))

    def __call__(self) -> Shortlist:
        return Shortlist(self.weight.get_value(), self.tokens)

    def assign(self, name: str, whole: np.ndarray | Array, dtype: np.dtype) -> None:
        """Takes its rows from a new value of the whole tensor."""
        rows = as_held(whole[self.tokens.ids], self.encoding)
        self.weight.set_value(self.weight.get_value().with_rows(0, rows))
