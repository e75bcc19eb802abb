"""What `SamplingParams(trace=True)` records: each step's draft, what became of it, and where each token came from."""

import collections
import dataclasses
from typing import Literal

from sdjax._utils import html

Origin = Literal["draft", "correction", "bonus", "plain"]


@dataclasses.dataclass(frozen=True, slots=True)
class DraftNode:
    """One drafted token of a step, and what became of it."""

    token_id: int
    text: str  # the token's spelling, or "[id]" where nothing is detokenized
    parent: int  # its place in the step's draft; -1 is the root
    depth: int  # from 1
    prob: float  # its estimated acceptance probability, given that its parent is accepted
    proposers: tuple[str, ...]  # those that drafted it, the surest first
    verified: bool  # False if the planner, a grammar or want of room kept it from the target
    accepted: bool  # before a stop trims the step


@dataclasses.dataclass(frozen=True, slots=True)
class TracedToken:
    """One token of the output, and where it came from."""

    token_id: int
    text: str  # what it adds to the text; a character that takes several tokens comes with the last
    origin: Origin  # "plain" is the token of a step that verified no draft
    proposers: tuple[str, ...] = ()  # those that drafted it, if any did

    @property
    def source(self) -> str:
        """The surest of its proposers, or else its origin."""
        return self.proposers[0] if self.proposers else self.origin


@dataclasses.dataclass(frozen=True, slots=True)
class TracedStep:
    """One step of a choice: its draft, and the tokens that it added to the output."""

    start: int  # the place of its first token in the output
    root: str  # the spelling of the token before that, under which the draft hangs
    draft: tuple[DraftNode, ...]  # parents come before their children
    tokens: tuple[TracedToken, ...]  # those that it added to the output


@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    """The steps of one choice. A notebook shows it as text that is coloured by each token's source.

    Example:
        (output,) = llm.generate(prompt, SamplingParams(trace=True))[0].outputs
        print(output.trace.counts())
    """

    proposers: tuple[str, ...]  # the class names of all that the engine drafts with
    steps: tuple[TracedStep, ...]

    @property
    def tokens(self) -> list[TracedToken]:
        """The tokens of all steps, in order."""
        return [token for step in self.steps for token in step.tokens]

    def counts(self) -> dict[str, int]:
        """Returns how many tokens have each `source`."""
        counts = collections.Counter(token.source for token in self.tokens)
        return {source: counts[source] for source in (*self.proposers, *html.ORIGINS) if counts[source]}

    def html(self) -> str:
        """Returns the text, coloured by source, under a legend. The HTML has no scripts, and all text is escaped."""
        pieces = [
            html.Piece(token.text, token.source, _describe(index, step, token))
            for index, step in enumerate(self.steps)
            for token in step.tokens
        ]
        return html.coloured(pieces, self.proposers, self.counts(), f"({len(self.steps)} steps)")

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        return f"<Trace of {len(self.steps)} steps: {self.counts()}>"


def _describe(index: int, step: TracedStep, token: TracedToken) -> str:
    """Returns a token's tooltip."""
    source = f"drafted by {' and '.join(token.proposers)}" if token.proposers else token.origin
    verified, accepted = sum(node.verified for node in step.draft), sum(node.accepted for node in step.draft)
    draft = f"; {len(step.draft)} drafted, {verified} verified, {accepted} accepted" if step.draft else ""
    return f"step {index}, token {token.token_id}: {source}{draft}"
