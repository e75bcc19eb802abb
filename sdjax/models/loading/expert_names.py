"""Stacks the experts of a checkpoint that holds each one's matrices apart, as transformers' modules have them."""

import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from sdjax.ops.quant.block_weights import Blocks, InputOrder, concatenate, decoded, form_of, reshaped

logger = logging.getLogger(__name__)

_PIECE = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def stack_name(piece: str) -> str | None:
    """Returns the name of the stacked tensor that holds this one, if it is one expert's."""
    found = _PIECE.fullmatch(piece)
    return found and f"{found[1]}.{'down_proj' if found[2] == 'down' else 'gate_up_proj'}"


def pieces_of(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of a stacked tensor's pieces, in order. Any other tensor has none."""
    module, _, last = name.rpartition(".")
    if len(shape) != 3 or last not in _PROJECTIONS:
        return {}
    projections = _PROJECTIONS[last]
    names = (f"{module}.{expert}.{projection}.weight" for expert in range(shape[0]) for projection in projections)
    return dict.fromkeys(names, (shape[1] // len(projections), shape[2]))


def stacked(name: str, shape: tuple[int, ...], read: Callable[[str, tuple[int, ...]], Any]) -> Any:
    """Reads the pieces of a stacked tensor, and joins them."""
    pieces = [read(*piece) for piece in pieces_of(name, shape).items()]
    return reshaped(concatenate(in_one_form(name, _with_shared_orders(pieces, shape[0]))), *shape[:-1])


def _with_shared_orders(pieces: list[Any], experts: int) -> list[Any]:
    """Gives each piece the orders of inputs of all the experts, so that pieces with act-order have one form.

    They stay as they are if an expert's gate and up differ in their order, or if their forms differ in more.
    """
    if not all(isinstance(piece, Blocks) for piece in pieces) or not any(piece.order for piece in pieces):
        return pieces
    orders = np.stack([piece.order.array[0] if piece.order else np.arange(piece.inputs) for piece in pieces])
    by_expert = orders.reshape(experts, -1, orders.shape[1])
    order = InputOrder.of(by_expert[:, 0])
    shared = [piece.replace(order=order) for piece in pieces]
    is_one_form = all(piece.form == shared[0].form for piece in shared)
    return shared if is_one_form and (by_expert == by_expert[:, :1]).all() else pieces


def in_one_form(name: str, pieces: list[Any]) -> list[Any]:
    """Returns the pieces, decoded if their forms differ, since a kernel reads all of a stack in one way."""
    if len({form_of(piece) for piece in pieces}) == 1:
        return pieces
    logger.warning("The parts of %s are quantised in different ways, so it is held unquantised", name)
    return [decoded(piece) for piece in pieces]
