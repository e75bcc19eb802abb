"""The rule of Leviathan et al. (2023) and Chen et al. (2023). It keeps the distribution, but not a seed's text."""

import dataclasses

from sdjax.sampling import rejection
from sdjax.spec.rules.verdict import Rule, Scored, Verdict


@dataclasses.dataclass(frozen=True)
class Standard(Rule):
    """Keeps each token of a chain with probability min(1, p / q), and replaces the first other one from p - q."""

    def verify(self, scored: Scored) -> Verdict:
        draft, runs = scored.requests.draft, scored.runs
        assert draft.distributions is not None
        # In a chain, the child of node i is draft token i.
        has_child = runs.index < scored.step.nodes[runs.row]
        child, q = scored.flat(draft.tokens), scored.flat(draft.distributions)
        processors = scored.requests.processors
        token, prob = rejection.verify(scored.logits, scored.context, processors, runs.total, has_child, child, q)
        return Verdict.matching(scored, scored.drawn(token, prob))
