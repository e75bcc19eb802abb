"""How many bytes of weights a drafter reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sdjax.models import Decoder
from sdjax.models.traffic import parts_read
from sdjax.ops.sharded import bytes_per_device
from sdjax.spec.proposer import Proposer
from sdjax.spec.proposers.expansion import AutoregressiveProposer


class DrafterBytes(NamedTuple):
    """What drafting reads on each device."""

    level: int  # One more level of a draft reads this much.
    step: int  # A step reads this much if it drafts to the full depth.


def drafter_bytes(
    proposer: Proposer | None,
    weights: Any,
    target: Decoder,
    requests: int = 1,
    size_of: Callable[[Any], int] = bytes_per_device,
) -> DrafterBytes:
    """Returns the bytes of weights that drafting for so many requests reads, with those borrowed from the target.

    `weights` are the drafter's, as they are loaded. They and the target may be abstract. A proposer that is not built
    in is taken to read its own weights once a step. `size_of` may measure the weights in another way than bytes.
    """
    if proposer is None or weights is None:
        return DrafterBytes(0, 0)
    source = proposer.draft_model or proposer
    if not isinstance(source, AutoregressiveProposer):
        return DrafterBytes(0, size_of(weights))
    reads = source.reads(source.bind(weights, *target.shared), requests)
    level = parts_read(reads.each_level, requests * source.width_for(requests), size_of)
    return DrafterBytes(level, source.depth * level + size_of(reads.once))
