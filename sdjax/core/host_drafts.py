"""Revises the device's drafts with what only the host knows: a sequence's grammar, and its caller's prediction.

A revised draft lacks the nodes that the grammar rules out. It gains the tokens that the grammar forces, which are
sure to be accepted, and the prediction's guesses. Like any draft, it decides nothing but the speed. No JAX.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from sdjax.core.limits import DrafterLimits
from sdjax.core.messages import SequenceUpdate
from sdjax.core.prediction import Guess, Prediction
from sdjax.core.scheduler_output import HostDraft
from sdjax.core.sequence import Sequence

_Path = tuple[int, ...]


class Guide(Protocol):
    """A constraint, after the output so far."""

    def forced_after(self, path: _Path) -> int | None: ...

    def allows(self, path: _Path) -> bool: ...


@dataclasses.dataclass
class _Node:
    prob: float = 0.0  # This is its chance, given its parent.
    is_predicted: bool = False
    is_proposed: bool = False  # The device drafted it.
    children: dict[int, "_Node"] = dataclasses.field(default_factory=dict)


class _Candidate(NamedTuple):
    loss: float  # It is minus the gain, so that a heap has the best first.
    arrival: int
    parent: int
    path: _Path
    node: _Node


class HostDrafts:
    def __init__(self, drafter: DrafterLimits) -> None:
        self._drafter = drafter
        self._predictions: dict[int, Prediction] = {}
        self._revised: dict[int, list[_Candidate]] = {}  # These are the nodes that each one's next step verifies.

    def add(self, sequence: Sequence) -> None:
        if sequence.given.prediction and sequence.speculates and self._drafter.takes_host_drafts:
            self._predictions[sequence.id] = Prediction(sequence.given.prediction)
            self._predictions[sequence.id].add(sequence.output)

    def remove(self, ids: Iterable[int]) -> None:
        for one in ids:
            self._predictions.pop(one, None)
            self._revised.pop(one, None)

    def clear(self) -> None:
        self._predictions.clear()
        self._revised.clear()

    def __bool__(self) -> bool:
        return bool(self._predictions or self._revised)

    def predicts(self, sequence: Sequence) -> bool:
        return sequence.id in self._predictions

    def note(self, update: SequenceUpdate) -> None:
        """Follows the new tokens, and says in the update what became of the host's own nodes."""
        revised = self._revised.pop(update.id, [])
        if update.draft and revised and update.decoded:
            pairs = zip(update.draft.odds, revised, strict=False)
            odds = [own if one.node.is_proposed else [0.0] * len(own) for own, one in pairs]
            update.draft = update.draft._replace(odds=odds)
        if update.id not in self._predictions:
            return
        self._predictions[update.id].add(update.tokens)
        verified = {one.path for one in revised[: update.nodes] if one.node.is_predicted}
        accepted = update.tokens[: update.accepted]
        update.accepted_predicted = sum(tuple(accepted[: depth + 1]) in verified for depth in range(len(accepted)))
        update.rejected_predicted = len(verified) - update.accepted_predicted

    def revised(self, sequence: Sequence, draft: HostDraft, guide: Guide | None) -> HostDraft:
        root = _as_tree(draft)
        if self.predicts(sequence):
            for guess in self._predictions[sequence.id].guesses(self._drafter.depth):
                _graft(root, guess)
        best = self._best(root, guide, sequence.limit - len(sequence.tokens) - 1)
        self._revised[sequence.id] = best
        return HostDraft([one.path[-1] for one in best], [one.parent for one in best], [one.node.prob for one in best])

    def _best(self, root: _Node, guide: Guide | None, tokens_left: int) -> list[_Candidate]:
        """Returns the likeliest nodes, the best first."""
        arrivals = itertools.count()
        best: list[_Candidate] = []
        candidates: list[_Candidate] = []
        last = _Candidate(-1.0, 0, -1, (), root)
        while len(best) < self._drafter.nodes:
            if not self._drafter.branches:
                candidates.clear()
            if len(last.path) < min(self._drafter.depth, tokens_left):
                for token, child in _children(last.node, last.path, guide).items():
                    gain = -last.loss * child.prob
                    candidate = _Candidate(-gain, next(arrivals), len(best) - 1, (*last.path, token), child)
                    heapq.heappush(candidates, candidate)
            while candidates and guide and not guide.allows(candidates[0].path):
                heapq.heappop(candidates)
            if not candidates:
                break
            last = heapq.heappop(candidates)
            best.append(last)
        return best


def _as_tree(draft: HostDraft) -> _Node:
    nodes = [_Node()]
    for token, parent, prob in zip(*draft, strict=True):
        nodes.append(nodes[parent + 1].children.setdefault(token, _Node(prob, is_proposed=True)))
    return nodes[0]


def _graft(node: _Node, guess: Guess) -> None:
    """At most one child is accepted, so what a token gains in chance, its siblings lose."""
    for token, prob in zip(*guess, strict=True):
        child = node.children.setdefault(token, _Node())
        if prob > child.prob:
            kept_share = (1 - prob) / (1 - child.prob)
            for sibling in node.children.values():
                sibling.prob *= kept_share
            child.prob = prob
        child.is_predicted = True
        node = child


def _children(node: _Node, path: _Path, guide: Guide | None) -> dict[int, _Node]:
    forced = guide.forced_after(path) if guide else None
    if forced is None:
        return node.children
    return {forced: dataclasses.replace(node.children.get(forced, _Node()), prob=1.0)}
