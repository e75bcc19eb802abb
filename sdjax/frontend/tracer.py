"""Records the steps of a request that asked for a trace."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from sdjax.params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary
from sdjax.tracing import DraftNode, Origin, Trace, TracedStep, TracedToken


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A request's draft as a step found it, and what the step made of it. The default is no draft."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    probs: Sequence[float] = ()
    odds: Sequence[Sequence[float]] = ()  # that each proposer gave each node; 0 if it did not draft it
    verified: int = 0  # the first so many
    path: Sequence[int] = ()  # the accepted nodes


class Tracer:
    def __init__(
        self, proposers: tuple[str, ...], vocabulary: Vocabulary | None, prompt: Sequence[int], params: SamplingParams
    ) -> None:
        self.steps: list[TracedStep] = []
        self._proposers, self._vocabulary, self._prompt_length = proposers, vocabulary, len(prompt)
        # One of its own, which neither holds text back for a stop string nor cuts it there.
        unstopped = dataclasses.replace(params, stop=None)
        self._detokenizer = Detokenizer(vocabulary, prompt, unstopped) if vocabulary else None
        self._characters = 0

    def since(self, step: int) -> Trace:
        return Trace(self._proposers, tuple(self.steps[step:]))

    def record(self, verdict: Verdict, tokens: Sequence[int], start: int, finished: bool) -> None:
        """`tokens` are all of the request's, and those from `start` on are this step's."""
        draft, gained = self._nodes(verdict), []
        for depth, position in enumerate(range(start, len(tokens))):
            text = self._added_text(tokens, position, finished and position == len(tokens) - 1)
            if depth < len(verdict.path):
                gained.append(TracedToken(tokens[position], text, "draft", draft[verdict.path[depth]].proposers))
            else:
                gained.append(TracedToken(tokens[position], text, _own_origin(verdict)))
        self.steps.append(TracedStep(start - self._prompt_length, self._spell(tokens[start - 1]), draft, tuple(gained)))

    def _nodes(self, verdict: Verdict) -> tuple[DraftNode, ...]:
        nodes: list[DraftNode] = []
        fields = zip(verdict.tokens, verdict.parents, verdict.probs, verdict.odds, strict=True)
        for index, (token, parent, prob, odds) in enumerate(fields):
            proposers = tuple(self._proposers[i] for i in np.argsort(np.negative(odds), kind="stable") if odds[i] > 0)
            depth = 1 if parent < 0 else nodes[parent].depth + 1
            fate = index < verdict.verified, index in verdict.path
            nodes.append(DraftNode(token, self._spell(token), parent, depth, prob, proposers, *fate))
        return tuple(nodes)

    def _spell(self, token: int) -> str:
        """A faulty proposer may draft any integer."""
        return self._vocabulary.spell(token) if self._vocabulary and token >= 0 else f"[{token}]"

    def _added_text(self, tokens: Sequence[int], position: int, last: bool) -> str:
        if self._detokenizer is None:
            return self._spell(tokens[position])
        text, before = self._detokenizer.text(tokens, position + 1, last), self._characters
        self._characters = len(text)
        return text[before:]


def _own_origin(verdict: Verdict) -> Origin:
    """Of the token that the target adds after the accepted ones."""
    if not verdict.verified:
        return "plain"
    end = verdict.path[-1] if verdict.path else -1
    return "correction" if end in verdict.parents[: verdict.verified] else "bonus"
