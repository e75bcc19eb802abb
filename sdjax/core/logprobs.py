"""Sorts a step's logprobs by sequence."""

import collections

from sdjax.core.messages import TokenLogprobs
from sdjax.core.scheduler_output import SchedulerOutput, ScoredToken, StepOutput
from sdjax.core.sequence import Sequence
from sdjax.outputs import Logprob


def logprobs_by_row(
    sequences: list[Sequence], plan: SchedulerOutput, output: StepOutput
) -> dict[int, dict[int, TokenLogprobs]]:
    """Returns each row's entries by position, with as many of the likeliest tokens as its sequence asked for."""
    by_row = {part.row: sequence for part, sequence in zip(plan.scheduled, sequences, strict=True)}
    found: dict[int, dict[int, TokenLogprobs]] = collections.defaultdict(dict)
    for scored in output.scored:
        sequence = by_row[scored.row]
        params = sequence.given.params
        count = params.prompt_logprobs if scored.position < sequence.prompt_length else params.logprobs
        found[scored.row][scored.position] = _entry(scored, count or 0)
    return found


def _entry(scored: ScoredToken, count: int) -> TokenLogprobs:
    entry = {scored.token: Logprob(scored.logprob, scored.rank)}
    for token, logprob, rank in zip(scored.top_ids[:count], scored.top_logprobs, scored.top_ranks, strict=False):
        entry[token] = Logprob(logprob, rank)
    return entry
