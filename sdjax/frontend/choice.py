"""Adds the core's updates up to one of a request's `n` outputs, and decodes its text."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sdjax.core.messages import Finish, NewSequence, SequenceUpdate, Start, TokenLogprobs
from sdjax.frontend.tracer import Tracer
from sdjax.outputs import CompletionOutput
from sdjax.text.detokenizer import SPELLING_CONTEXT, Detokenizer, Vocabulary


class _Extent(NamedTuple):
    """How far an output reaches."""

    tokens: int = 0
    characters: int = 0
    traced_steps: int = 0
    cumulative_logprob: float = 0.0
    finished: bool = False


class Choice:
    """The record of one sequence's tokens, logprobs and trace.

    It decodes only when asked, so a request that is not streamed is decoded once, at its end.
    """

    def __init__(self, sequence: NewSequence, vocabulary: Vocabulary | None, proposers: tuple[str, ...]) -> None:
        self.sequence = sequence
        self.tokens: list[int] = []
        self.start: Start | None = None
        self.finish: Finish | None = None
        self.replica = 0  # The replica that wrote its latest tokens.
        self.first_token_time: float | None = None
        self.last_token_time: float | None = None
        self.finished_time: float | None = None
        self.accepted_depths: dict[int, int] = collections.defaultdict(int)  # Drafts, counted by accepted nodes.
        self.rejected_depths: collections.Counter[int] = collections.Counter()  # And by where they went wrong.

        self._weight_versions: list[int] = []
        self._accepted_predicted = self._rejected_predicted = 0
        self._params = sequence.params
        self._vocabulary = vocabulary if self._params.detokenize else None
        self._logprobs: list[TokenLogprobs] = []
        self._tracer = None
        if self._params.trace:
            self._tracer = Tracer(proposers, self._vocabulary, sequence.prompt, self._params)
        self._detokenizer: Detokenizer | None = None
        self._decoded_tokens = 0
        self._final_text: str | None = None  # It is decoded only once.
        self._given = _Extent()  # What the caller has received.
        self._made = self._given  # What the last output that was made holds.

    def apply(self, update: SequenceUpdate, now: float, weight_version: int) -> None:
        """Appends what a step has added. If that is interrupted, the same tokens may be applied again."""
        if self.start is None:
            assert update.start
            self._spell(update.start.prompt_logprobs or [], (), self.sequence.prompt)
            self.start = update.start
            self.first_token_time = now
        if update.logprobs:
            before = [*self.sequence.prompt[-SPELLING_CONTEXT:], *self.tokens[-SPELLING_CONTEXT:]]
            self._spell(update.logprobs, before, update.tokens)
            self._logprobs[len(self.tokens) :] = update.logprobs
        if self._tracer and update.draft and update.tokens:
            self._tracer.record(update.draft, update.tokens, len(self.tokens), update.finish is not None)
        if update.nodes:
            self.accepted_depths[update.accepted] += 1
        if update.corrected:
            self.rejected_depths[update.accepted + 1] += 1
        self._weight_versions[len(self.tokens) :] = [weight_version] * len(update.tokens)
        self._accepted_predicted += update.accepted_predicted
        self._rejected_predicted += update.rejected_predicted
        self.last_token_time = now
        self.replica = update.replica
        # No call stands between these two, so an interrupt cannot part a stopping token from its finish.
        self.tokens += update.tokens
        self.finish = update.finish

    def retire(self, now: float) -> None:
        """Notes when the choice has ended. One that has not finished by itself counts as aborted."""
        self.finish = self.finish or Finish("abort")
        self.finished_time = now

    def resumed(self) -> NewSequence:
        """Returns the sequence with which a core goes on from here."""
        scores_prompt = self.sequence.scores_prompt and self.start is None
        return self.sequence._replace(output=tuple(self.tokens), scores_prompt=scores_prompt)

    @property
    def has_news(self) -> bool:
        return len(self.tokens) > self._given.tokens or (self.finish is not None and not self._given.finished)

    def make_output(self, only_new: bool) -> CompletionOutput:
        """Returns the output so far, or only its new part. That part still counts as new until `note_given`."""
        given = self._given
        text = self._text()
        first = given.tokens if only_new else 0
        shown = text[given.characters :] if only_new else text
        output = CompletionOutput(self.sequence.choice, shown, self.tokens[first:])
        output.weight_versions = self._weight_versions[first : len(self.tokens)]
        output.accepted_prediction_tokens = self._accepted_predicted
        output.rejected_prediction_tokens = self._rejected_predicted
        cumulative_logprob = given.cumulative_logprob
        if self._params.logprobs is not None:
            for place in range(given.tokens, len(self.tokens)):
                cumulative_logprob += self._logprobs[place][self.tokens[place]].logprob
            output.logprobs = self._logprobs[first : len(self.tokens)]
            output.cumulative_logprob = cumulative_logprob
        traced_steps = 0
        if self._tracer:
            output.trace = self._tracer.since(given.traced_steps if only_new else 0)
            traced_steps = len(self._tracer.steps)
        if self.finish:
            output.finish_reason = self.finish.reason
            output.stop_reason = self.finish.stop_reason
            output.error = self.finish.error
        self._made = _Extent(len(self.tokens), len(text), traced_steps, cumulative_logprob, self.finish is not None)
        return output

    def note_given(self) -> None:
        """Notes that the caller has received the last output that was made."""
        self._given = self._made

    def _text(self) -> str:
        """Returns the whole text once the choice has finished, and until then the part that cannot change."""
        if self._vocabulary is None:
            return ""
        shows_stops = self._params.include_stop_str_in_output
        if self.finish:
            if self.finish.text is not None:
                return self.finish.text
            if self._final_text is None:
                hides_last = self.finish.reason == "stop" and not shows_stops
                end = len(self.tokens) - 1 if hides_last else len(self.tokens)
                self._final_text = self._decode(self._vocabulary, end)
            return self._final_text

        text = self._decode(self._vocabulary, len(self.tokens))
        if not self._params.stop or shows_stops:
            return text
        could_begin_a_stop = max(map(len, self._params.stop)) - 1
        return text[: max(0, len(text) - could_begin_a_stop)]

    def _decode(self, vocabulary: Vocabulary, end: int) -> str:
        """Returns the text of the first `end` tokens.

        The detokenizer is taken out while it works, so after an interrupt a new one starts from the beginning.
        """
        detokenizer = self._detokenizer
        self._detokenizer = None
        if detokenizer is None:
            detokenizer = Detokenizer(vocabulary, self.sequence.prompt, self._params)
            self._decoded_tokens = 0
        detokenizer.add(self.tokens[self._decoded_tokens : end], last=self.finish is not None)
        self._decoded_tokens = end
        if not self.finish:
            self._detokenizer = detokenizer
        return detokenizer.text

    def _spell(self, entries: Iterable[TokenLogprobs | None], before: Sequence[int], tokens: Sequence[int]) -> None:
        """Fills in the `decoded_token` of each logprob. The entries are those of `tokens`, which follow `before`."""
        if self._vocabulary is None:
            return
        recent = collections.deque(before, maxlen=SPELLING_CONTEXT)
        for entry, chosen in zip(entries, tokens, strict=False):
            context = list(recent)
            for token, logprob in (entry or {}).items():
                logprob.decoded_token = self._vocabulary.spell_after(token, context)
            recent.append(chosen)


def acceptance_counts(tallies: Iterable[dict[int, int]], depth: int) -> list[int]:
    """Returns, for each depth from 0 on, how many of the drafts were accepted at least that deep."""
    exactly = [0] * (depth + 1)
    for tally in tallies:
        for accepted, count in tally.items():
            exactly[min(accepted, depth)] += count
    return list(itertools.accumulate(reversed(exactly)))[::-1]
