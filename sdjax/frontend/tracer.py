"""Records the steps of a request that asked for a trace."""

from collections.abc import Sequence

import numpy as np

from sdjax.core.messages import DraftRecord
from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary
from sdjax.tracing import DraftNode, Origin, Trace, TracedStep, TracedToken


class Tracer:
    """Builds one choice's `Trace` from the drafts that the core reports."""

    def __init__(
        self, proposers: tuple[str, ...], vocabulary: Vocabulary | None, prompt: Sequence[int], params: SamplingParams
    ) -> None:
        self.steps: list[TracedStep] = []
        self._proposers = proposers
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, prompt, params) if vocabulary else None
        self._root = prompt[-1]

    def since(self, step: int) -> Trace:
        """Returns the trace from this step on."""
        return Trace(self._proposers, tuple(self.steps[step:]))

    def record(self, record: DraftRecord, tokens: Sequence[int], start: int, finished: bool) -> None:
        """Appends a step. Its tokens begin at the place `start` in the output."""
        draft = self._nodes(record)
        added = []
        for depth, token in enumerate(tokens):
            text = self._added_text(token, last=finished and depth == len(tokens) - 1)
            if depth < len(record.path):
                added.append(TracedToken(token, text, "draft", draft[record.path[depth]].proposers))
            else:
                added.append(TracedToken(token, text, _own_origin(record)))
        self.steps.append(TracedStep(start, self._spell(self._root), draft, tuple(added)))
        self._root = tokens[-1]

    def _nodes(self, record: DraftRecord) -> tuple[DraftNode, ...]:
        nodes: list[DraftNode] = []
        fields = zip(record.tokens, record.parents, record.probs, record.odds, strict=True)
        for index, (token, parent, prob, odds) in enumerate(fields):
            surest_first = np.argsort(np.negative(odds), kind="stable")
            proposers = tuple(self._proposers[place] for place in surest_first if odds[place] > 0)
            depth = 1 if parent < 0 else nodes[parent].depth + 1
            verified = index < record.verified
            accepted = index in record.path
            nodes.append(DraftNode(token, self._spell(token), parent, depth, prob, proposers, verified, accepted))
        return tuple(nodes)

    def _spell(self, token: int) -> str:
        """Returns a token's text, or its id in brackets. A faulty proposer may draft any integer."""
        return self._vocabulary.spell(token) if self._vocabulary and token >= 0 else f"[{token}]"

    def _added_text(self, token: int, last: bool) -> str:
        if self._detokenizer is None:
            return self._spell(token)
        before = len(self._detokenizer.text)
        self._detokenizer.add([token], last)
        return self._detokenizer.text[before:]


def _own_origin(record: DraftRecord) -> Origin:
    """Returns the origin of the token that the target adds after the accepted ones."""
    if not record.verified:
        return "plain"
    end = record.path[-1] if record.path else -1
    return "correction" if end in record.parents[: record.verified] else "bonus"
