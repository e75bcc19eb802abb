"""The drafts that the host knows: those that a grammar has revised, or a prediction or host proposer added to. No JAX.

A revised draft lacks the nodes that the grammar rules out. It has the tokens that the grammar forces, which are sure
to be accepted. Like any draft, it decides nothing but the speed.
"""

import collections
import heapq
from typing import NamedTuple

from sdjax.core.grammars import Constraint
from sdjax.core.messages import SequenceUpdate
from sdjax.core.scheduler_output import FROM_DRAFTER, FROM_HOST, FROM_PREDICTION, HostDraft

_Path = tuple[int, ...]


class _Candidate(NamedTuple):
    cost: float  # It is minus the acceptance probability, so that a heap has the likeliest first.
    parent: int
    path: _Path
    prob: float
    origin: int


def revise(draft: HostDraft, constraint: Constraint, nodes: int, depth: int) -> HostDraft:
    """Returns the likeliest `nodes` of the draft that the constraint allows, and of the tokens that it forces."""
    children: dict[_Path, dict[int, tuple[float, int]]] = collections.defaultdict(dict)
    for path, prob, origin in zip(draft.paths()[1:], draft.probs, draft.origins, strict=True):
        children[path[:-1]].setdefault(path[-1], (prob, origin))

    kept: list[_Candidate] = []
    candidates: list[_Candidate] = []
    last = _Candidate(-1.0, -1, (), 1.0, 0)
    while len(kept) < nodes:
        if len(last.path) < depth:
            offered = children[last.path]
            if (forced := constraint.forced_after(last.path)) is not None:
                offered = {forced: (1.0, offered[forced][1] if forced in offered else 0)}
            parent = len(kept) - 1
            for token, (prob, origin) in offered.items():
                heapq.heappush(candidates, _Candidate(last.cost * prob, parent, (*last.path, token), prob, origin))
        while candidates and not constraint.allows(candidates[0].path):
            heapq.heappop(candidates)
        if not candidates:
            break
        last = heapq.heappop(candidates)
        kept.append(last)
    tokens = [node.path[-1] for node in kept]
    return HostDraft(
        tokens, [node.parent for node in kept], [node.prob for node in kept], [node.origin for node in kept]
    )


def attribute_nodes(update: SequenceUpdate, draft: HostDraft) -> None:
    """Says in the update of the step that verified this draft what became of the nodes that are not the drafter's."""
    if update.draft:
        odds = []
        for stated, origin, prob in zip(update.draft.odds, draft.origins, draft.probs, strict=False):
            own = list(stated) if origin & FROM_DRAFTER else [0.0] * len(stated)
            if origin & FROM_HOST:
                own[-1] = prob  # A host proposer is the last of the sources.
            odds.append(own)
        update.draft = update.draft._replace(odds=odds)
    verified = zip(draft.paths()[1:], draft.origins[: update.nodes], strict=False)
    predicted = [path for path, origin in verified if origin & FROM_PREDICTION]
    accepted = tuple(update.tokens[: update.accepted])
    update.accepted_predicted = sum(path == accepted[: len(path)] for path in predicted)
    update.rejected_predicted = len(predicted) - update.accepted_predicted
