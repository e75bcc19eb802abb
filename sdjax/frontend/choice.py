"""One choice of a request, as the front end knows it: what the core's updates add up to, and its text."""

import collections
import itertools
from collections.abc import Iterable

from sdjax.core.messages import Finish, NewSequence, SequenceUpdate, Start, TokenLogprobs
from sdjax.frontend.tracer import Tracer
from sdjax.outputs import CompletionOutput
from sdjax.text.detokenizer import Detokenizer, Vocabulary


class Choice:
    """It decodes only when asked, so a request that is not streamed is decoded once, at its end."""

    def __init__(self, sequence: NewSequence, vocabulary: Vocabulary | None, proposers: tuple[str, ...]) -> None:
        self.sequence = sequence
        self.tokens: list[int] = []
        self.start: Start | None = None
        self.finish: Finish | None = None
        self.first_token_time: float | None = None
        self.last_token_time: float | None = None
        self.finished_time: float | None = None
        self.accepted_depths: dict[int, int] = collections.defaultdict(int)  # So many drafts were accepted so deep.

        self._params = sequence.params
        self._vocabulary = vocabulary if self._params.detokenize else None
        self._logprobs: list[TokenLogprobs] = []
        self._cumulative_logprob = 0.0
        self._tracer = None
        if self._params.trace:
            self._tracer = Tracer(proposers, self._vocabulary, sequence.prompt, self._params)
        self._detokenizer: Detokenizer | None = None
        self._decoded_tokens = 0

        # This much has been handed out.
        self._given_tokens = 0
        self._given_characters = 0
        self._given_steps = 0
        self._given_finish = False

    def apply(self, update: SequenceUpdate, now: float) -> None:
        if self.start is None:
            assert update.start
            self._spell(update.start.prompt_logprobs or [])
            self.start = update.start
            self.first_token_time = now
        if update.logprobs:
            self._spell(update.logprobs)
            self._logprobs[len(self.tokens) :] = update.logprobs
        if self._tracer and update.draft and update.tokens:
            self._tracer.record(update.draft, update.tokens, len(self.tokens), update.finish is not None)
        self.last_token_time = now
        # No call stands between these two, so an interrupt cannot part a stopping token from its finish.
        self.tokens += update.tokens
        self.finish = update.finish

    def resumed(self) -> NewSequence:
        """Returns the sequence with which a core goes on from here."""
        scores_prompt = self.sequence.scores_prompt and self.start is None
        return self.sequence._replace(output=tuple(self.tokens), scores_prompt=scores_prompt)

    @property
    def has_news(self) -> bool:
        return len(self.tokens) > self._given_tokens or (self.finish is not None and not self._given_finish)

    def take_output(self, only_new: bool) -> CompletionOutput:
        text = self._text()
        first = self._given_tokens if only_new else 0
        output = CompletionOutput(
            self.sequence.choice, text[self._given_characters :] if only_new else text, self.tokens[first:]
        )
        if self._params.logprobs is not None:
            for place in range(self._given_tokens, len(self.tokens)):
                self._cumulative_logprob += self._logprobs[place][self.tokens[place]].logprob
            output.logprobs = self._logprobs[first : len(self.tokens)]
            output.cumulative_logprob = self._cumulative_logprob
        if self._tracer:
            output.trace = self._tracer.since(self._given_steps if only_new else 0)
            self._given_steps = len(self._tracer.steps)
        if self.finish:
            output.finish_reason = self.finish.reason
            output.stop_reason = self.finish.stop_reason
            self._given_finish = True
        self._given_tokens = len(self.tokens)
        self._given_characters = len(text)
        return output

    def _text(self) -> str:
        """Returns all of it once the choice has finished. Until then, it returns the part that cannot change."""
        if self._vocabulary is None:
            return ""
        if self.finish and self.finish.text is not None:
            return self.finish.text
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(self._vocabulary, self.sequence.prompt, self._params)
        shows_stops = self._params.include_stop_str_in_output
        if not self._given_finish:
            end = len(self.tokens)
            if self.finish and self.finish.reason == "stop" and not shows_stops:
                end -= 1
            self._detokenizer.add(self.tokens[self._decoded_tokens : end], last=self.finish is not None)
            self._decoded_tokens = end

        text = self._detokenizer.text
        if self.finish or not self._params.stop or shows_stops:
            return text
        could_begin_a_stop = max(map(len, self._params.stop)) - 1
        return text[: max(0, len(text) - could_begin_a_stop)]

    def _spell(self, entries: list[TokenLogprobs] | list[TokenLogprobs | None]) -> None:
        if self._vocabulary:
            for entry in filter(None, entries):
                for token, logprob in entry.items():
                    logprob.decoded_token = self._vocabulary.spell(token)


def acceptance_counts(tallies: Iterable[dict[int, int]], depth: int) -> list[int]:
    """Returns, for each depth from 0 on, how many of the drafts were accepted at least that deep."""
    exactly = [0] * (depth + 1)
    for tally in tallies:
        for accepted, count in tally.items():
            exactly[min(accepted, depth)] += count
    return list(itertools.accumulate(reversed(exactly)))[::-1]
