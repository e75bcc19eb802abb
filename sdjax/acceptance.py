"""How drafts fared at each depth, counting only what the target verified."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Self


@dataclasses.dataclass(frozen=True)
class DepthCounts:
    """For each depth from 1 on, how many drafts were accepted there, and how many went wrong there.

    A draft that ended sooner, or was not verified so far, is in neither count.
    """

    accepted: tuple[int, ...] = ()
    rejected: tuple[int, ...] = ()

    @classmethod
    def of(cls, acceptances: Sequence[int] | None, rejections: Sequence[int] | None) -> Self:
        """Takes the two counts of `RequestMetrics`. Without the second, every draft had the full depth."""
        acceptances = acceptances or [0]
        if rejections is None:
            rejections = [0, *(before - after for before, after in itertools.pairwise(acceptances))]
        return cls(tuple(acceptances[1:]), tuple(rejections[1:]))

    @property
    def verified(self) -> list[int]:
        """How many drafts were tested at each depth, as far as any was."""
        return list(itertools.takewhile(bool, map(operator.add, self.accepted, self.rejected)))

    @property
    def rates(self) -> list[float]:
        """The share of those that was accepted."""
        return [accepted / verified for accepted, verified in zip(self.accepted, self.verified, strict=False)]

    @property
    def survival(self) -> list[float]:
        """The chance that a draft is right as far as each depth, if it is verified that far."""
        return list(itertools.accumulate(self.rates, operator.mul))

    def __add__(self, other: "DepthCounts") -> "DepthCounts":
        return DepthCounts(_added(self.accepted, other.accepted), _added(self.rejected, other.rejected))


def _added(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(sum, itertools.zip_longest(first, second, fillvalue=0)))
