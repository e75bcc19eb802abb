"""Slots for LoRA adapters beside a model's weights. Filling one changes no shape, so it compiles nothing."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from sdjax.models.decoder import Decoder
from sdjax.models.projections import Projection, shapes_of
from sdjax.ops.linear import Matrix
from sdjax.ops.low_rank import LowRank
from sdjax.ops.unembedding import with_adapters


class Stack(NamedTuple):
    """The factors of all the projections that have one shape, since each array would cost host time at every step."""

    down: Any  # [projections, parts, slots, rank, inputs]
    up: Any  # [projections, slots, rank, outputs]


Bank = tuple[Stack, ...]  # The last stack is the head's.


def adaptable_modules(model: Decoder) -> dict[str, tuple[int, int]]:
    """Returns the outputs and inputs of each, by its Hugging Face name."""
    return shapes_of([projection for group in _groups(model) for projection in group])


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
        for place, (names, linear) in enumerate(group):
            ups = np.split(stack.up[place, 0], np.cumsum(linear.widths)[:-1], axis=1)
            for part, name in enumerate(names):
                if name in factors:
                    down, up = factors[name]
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
    for stack, group in zip(bank[:-1], _groups(model)[:-1], strict=True):
        for place, (_, linear) in enumerate(group):
            linear.adapters = nnx.data(LowRank(stack.down[place], stack.up[place], slot, model.backend))


def adapted_head(model: Decoder, head: Matrix, bank: Bank, slot: Int[Array, " requests"] | None) -> Matrix:
    """Returns the model's head under each request's adapter, if the engine has slots. The model may be abstract."""
    if slot is None:
        return head
    return with_adapters(head, LowRank(bank[-1].down[0], bank[-1].up[0], slot, model.backend))


def _groups(model: Decoder) -> list[list[Projection]]:
    """Returns the layers' projections, grouped by shape, and then the head."""
    *in_layers, head = model.projections()
    groups = collections.defaultdict(list)
    for projection in in_layers:
        groups[projection.linear.inputs, *projection.linear.widths].append(projection)
    return [*groups.values(), [head]]
