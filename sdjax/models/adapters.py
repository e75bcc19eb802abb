"""Slots for LoRA adapters beside a model's weights. Filling one changes no shape, so it compiles nothing."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from sdjax.models.decoder import Decoder
from sdjax.models.layers.weights import Linear
from sdjax.ops.low_rank import LowRank

_NOT_ADAPTED = ("embed_tokens", "embed_tokens_per_layer", "lm_head")


class Stack(NamedTuple):
    """The factors of all the projections that have one shape, since each array would cost host time at every step."""

    down: Any  # [projections, parts, slots, rank, inputs]
    up: Any  # [projections, slots, rank, outputs]


Bank = tuple[Stack, ...]


def adaptable_modules(model: Decoder) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each, by its Hugging Face name."""
    linears = [pair for group in _groups(model) for pair in group]
    return {prefix + name: (size, linear.inputs) for prefix, linear in linears for name, size in linear.parts}


def empty_bank(model: Decoder, slots: int, rank: int, xp: Any = jnp) -> Bank:
    """Returns a bank of zeros, as arrays of the library `xp`."""
    stacks = []
    for group in _groups(model):
        _, linear = group[0]
        down = xp.zeros((len(group), len(linear.parts), slots, rank, linear.inputs), model.activation_dtype)
        stacks.append(Stack(down, xp.zeros((len(group), slots, rank, sum(linear.widths)), model.activation_dtype)))
    return tuple(stacks)


def bank_of(model: Decoder, factors: Mapping[str, tuple[np.ndarray, np.ndarray]], rank: int) -> Bank:
    """Returns a bank of one slot, on the host. What the adapter leaves out is zero."""
    bank = empty_bank(model, 1, rank, np)
    for stack, group in zip(bank, _groups(model), strict=True):
        for place, (prefix, linear) in enumerate(group):
            ups = np.split(stack.up[place, 0], np.cumsum(linear.widths)[:-1], axis=1)
            for part, (name, _) in enumerate(linear.parts):
                if prefix + name in factors:
                    down, up = factors[prefix + name]
                    stack.down[place, part, 0, : len(down)] = down
                    ups[part][: len(down)] = linear.with_head_copies(part, up).T
    return bank


def fill_slot(bank: Bank, slot: Int[Array, ""], single: Bank) -> Bank:
    """Returns the bank with the adapter of `bank_of` in this slot. A slot past the end is dropped."""

    def filled(stack: Stack, new: Stack) -> Stack:
        down = stack.down.at[:, :, slot].set(new.down[:, :, 0], mode="drop")
        return Stack(down, stack.up.at[:, slot].set(new.up[:, 0], mode="drop"))

    return tuple(map(filled, bank, single))


def attach(model: Decoder, bank: Bank, slot: Int[Array, " tokens"]) -> None:
    """Has the model run each token under the adapter in its slot. It must be a traced function's copy of the model."""
    for stack, group in zip(bank, _groups(model), strict=True):
        for place, (_, linear) in enumerate(group):
            linear.adapters = nnx.data(LowRank(stack.down[place], stack.up[place], slot, model.backend))


def _groups(model: Decoder) -> list[list[tuple[str, Linear]]]:
    """Returns the adaptable projections with their prefixes, grouped by shape."""
    groups = collections.defaultdict(list)
    for prefix, linear in model.owners():
        if isinstance(linear, Linear) and linear.parts[0][0] not in _NOT_ADAPTED:
            groups[linear.inputs, *linear.widths].append((prefix, linear))
    return list(groups.values())
