"""Asks a `HostProposer` for each sequence's draft, and joins that with what the device has drafted. No JAX."""

import dataclasses
import weakref

from sdjax.core.scheduler_output import FROM_HOST, HostDraft
from sdjax.core.sequence import Sequence
from sdjax.host_proposer import HostProposer, TokenPath, ask

_Kind = tuple[bool, bool]  # Whether a node is a child of the root, and whether it is its parent's first.


class _TrackRecord:
    """How often each kind of node was right for one sequence. A host proposer states no chances of its own."""

    def __init__(self) -> None:
        self._counts: dict[_Kind, tuple[int, int]] = {}  # So many were right, of so many whose parent was.
        self._last: dict[TokenPath, _Kind] = {}
        self._start = 0  # The last draft followed this many tokens.

    def rate(self, paths: list[TokenPath], tokens: list[int]) -> dict[TokenPath, float]:
        """Judges the last draft by the text since then. Returns each new node's chance if its parent is accepted."""
        written = tuple(tokens[self._start :]) if self._last else ()
        for path, kind in self._last.items():
            if len(path) <= len(written) and path[:-1] == written[: len(path) - 1]:
                right, judged = self._counts.get(kind, (0, 0))
                self._counts[kind] = right + (path[-1] == written[len(path) - 1]), judged + 1

        self._start = len(tokens)
        self._last = {}
        parents: set[TokenPath] = set()
        for path in paths:
            self._last[path] = len(path) == 1, path[:-1] not in parents
            parents.add(path[:-1])
        return {path: self._chance(kind) for path, kind in self._last.items()}

    def _chance(self, kind: _Kind) -> float:
        right, judged = self._counts.get(kind, (0, 0))
        _, is_first = kind
        return (right + (1 if is_first else 0.25)) / (judged + 2)


@dataclasses.dataclass
class HostDrafter:
    """A user's proposer, with the sizes that the device has room for."""

    proposer: HostProposer
    vocab_size: int
    depth: int
    tree_nodes: int | None

    def __post_init__(self) -> None:
        # Each sequence has its own, so that the speed of one says nothing of another's text.
        self._records: weakref.WeakKeyDictionary[Sequence, _TrackRecord] = weakref.WeakKeyDictionary()

    def add_to(self, draft: HostDraft, sequence: Sequence) -> HostDraft:
        """Returns the likeliest nodes of the device's draft and the proposer's. Raises `ProposerError` if it fails."""
        paths = ask(self.proposer, list(sequence.tokens), self.vocab_size, self.depth, self.tree_nodes)
        own = self._records.setdefault(sequence, _TrackRecord()).rate(paths, sequence.tokens)
        if not own or (draft.tokens and not self.tree_nodes):  # Two chains would make a tree.
            return draft

        probs = dict(zip(draft.paths()[1:], draft.probs, strict=True))
        origins = dict(zip(draft.paths()[1:], draft.origins, strict=True))
        for path, prob in own.items():
            probs[path] = max(prob, probs.get(path, 0))
            origins[path] = origins.get(path, 0) | FROM_HOST

        chances: dict[TokenPath, float] = {(): 1.0}
        for path, prob in probs.items():  # Parents come before their children.
            chances[path] = chances[path[:-1]] * prob
        kept = sorted(probs, key=lambda path: -chances[path])[: self.tree_nodes]
        places = {path: place for place, path in enumerate([(), *kept], -1)}
        return HostDraft(
            tokens=[path[-1] for path in kept],
            parents=[places[path[:-1]] for path in kept],
            probs=[probs[path] for path in kept],
            origins=[origins[path] for path in kept],
        )
