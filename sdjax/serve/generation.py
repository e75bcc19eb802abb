"""The one form of a request, and the one stream of events that answers it, whichever API it came by.

    body --parser--> ParsedRequest --prepare--> Generation --engine's outputs--> events --writer--> JSON

A streamed reply sends the chunks of each event as it happens. A whole reply is written from the same events at the end.
"""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from sdjax.chat.parser import CallPiece, Part, ReplyParser, Text
from sdjax.frontend.engine_thread import Placed
from sdjax.frontend.inputs import ResolvedParams
from sdjax.outputs import CompletionOutput, RequestOutput, ToolCall
from sdjax.serve.errors import Refusal
from sdjax.serve.events import Closed, Delta, Event, Grew, Logprobs, Opened, Segment
from sdjax.serve.options import ServeOptions
from sdjax.serve.protocol import Conversation, GenerationBody, ResponseFormat
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.prompts import Prompt

# Work beyond these amounts takes long enough to delay other clients.
_MANY_ENTRIES = 2**12  # This counts tokens and logprobs to format.
_MANY_TOKENS = 2**9  # This counts tokens to parse.
_PARSER_COST = 2**7  # Setting a parser up takes as long as parsing this many tokens.


class ParsedRequest(NamedTuple):
    """What a client asks for. Nothing in it has been rendered, tokenized or checked against the model."""

    body: GenerationBody
    source: Conversation | list[Any]  # It is a conversation, or a list of prompts, each text or token ids.
    sampling: dict[str, Any]  # The API has its own fields for these keywords of `SamplingParams`. None is not given.
    response_format: ResponseFormat
    add_special_tokens: bool = False  # A chat template writes its own.
    returns_prompt: bool = False  # The reply repeats the prompt, as text or as token ids.
    scores_only: bool = False  # The client wants no output. The engine always samples one token, which is dropped.
    conversation_settings: Conversation | None = None  # If there are any, each prompt is a list of messages.
    parses_singly: bool = False  # The writer has to know which token has written which text.


@dataclasses.dataclass
class ChoiceState:
    """What has been seen of one choice."""

    parser: ReplyParser | None
    latest: CompletionOutput
    segments: list[Segment] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Generation:
    """A request that is ready for the engine. It turns the engine's outputs into events, and counts their tokens."""

    id: str
    model_name: str
    request: ParsedRequest
    prompts: list[Prompt]
    resolved: ResolvedParams  # Its grammar still has to be compiled.
    vocabulary: Vocabulary | None
    options: ServeOptions

    def __post_init__(self) -> None:
        self.params = self.resolved.params
        self.created = int(time.time())
        self.prompt_tokens = sum(len(prompt.token_ids) for prompt in self.prompts)
        self.output_tokens = 0
        self.choices: dict[int, ChoiceState] = {}
        self._cached_tokens: dict[int, int] = {}  # These two are by the prompt's place.
        self._prompt_logprobs: dict[int, list[Logprobs | None]] = {}

    @property
    def cached_tokens(self) -> int:
        """How many of the prompts' tokens came from the prefix cache."""
        return sum(self._cached_tokens.values())

    @property
    def reasoning_tokens(self) -> int:
        """How many of the output tokens so far are reasoning."""
        return sum(choice.parser.reasoning_tokens for choice in self.choices.values() if choice.parser)

    def events(self, outputs: Placed) -> Iterator[Event]:
        """Yields the events for outputs that hold only what is new. The counts advance as each one is taken."""
        for place, result in outputs:
            self._cached_tokens[place] = result.num_cached_tokens
            if result.prompt_logprobs:  # Only the first result has them, and a choice may begin later.
                self._prompt_logprobs[place] = result.prompt_logprobs
            singly = self.request.parses_singly and self._is_parsed()
            for output in _single_tokens(result.outputs) if singly else result.outputs:
                delta = self._delta(place, result, _without_tokens(output) if self.request.scores_only else output)
                yield delta
                yield from _segment_events(self.choices[delta.choice].segments, delta)

    def is_heavy(self, outputs: Placed) -> bool:
        """Returns whether parsing and formatting these outputs would take too long for the event loop."""
        params = self.params
        shows_prompt = self.request.returns_prompt or params.prompt_logprobs is not None
        tokens = entries = 0
        for place, result in outputs:
            for output in result.outputs:
                tokens += len(output.token_ids)
                entries += 1 + len(output.token_ids) * (1 + (params.logprobs or 0))
                if shows_prompt and self._choice_number(place, output) not in self.choices:
                    entries += len(result.prompt_token_ids) * (1 + (params.prompt_logprobs or 0))
        if self.request.parses_singly and self._has_ended(outputs):
            entries += self.output_tokens * (1 + (params.logprobs or 0))  # The last events repeat all logprobs.
        setup = _PARSER_COST * (params.n - len(self.choices))
        return entries > _MANY_ENTRIES or (self._is_parsed() and max(tokens, setup) > _MANY_TOKENS)

    def _has_ended(self, outputs: Placed) -> bool:
        """Returns whether any choice has ended, with these outputs or before."""
        earlier = [choice.latest for choice in self.choices.values()]
        return any(result.finished for _, result in outputs) or any(output.finished() for output in earlier)

    def _is_parsed(self) -> bool:
        turn = self.resolved.turn
        return turn is not None and bool(turn.dialect.marks_text or turn.use.allowed)

    def _delta(self, place: int, result: RequestOutput, output: CompletionOutput) -> Delta:
        turn = self.resolved.turn
        number = self._choice_number(place, output)
        is_first = number not in self.choices
        if is_first:
            parser = turn.parser(result.prompt_token_ids, self.params, self.request.body.stream) if turn else None
            self.choices[number] = ChoiceState(parser, output)
        choice = self.choices[number]
        choice.latest = output
        self.output_tokens += len(output.token_ids)
        parts: list[Part] = []
        if choice.parser:
            parts = choice.parser.add(output)
        elif turn and output.text:  # This model marks neither reasoning nor calls.
            parts = [Text("content", output.text)]
        return Delta(number, is_first, result, self._prompt_logprobs.get(place, []), output, parts)

    def _choice_number(self, place: int, output: CompletionOutput) -> int:
        return place * self.params.n + output.index


def check_not_aborted(outputs: Placed) -> None:
    """Raises a `Refusal` if any output was aborted, since a text that was cut off is no result."""
    for _, result in outputs:
        for output in result.outputs:
            if output.finish_reason == "abort":
                cause = output.error or "the server has paused or gone to sleep, or is shutting down"
                raise Refusal(500 if output.error else 503, f"the request was aborted: {cause}")


def _segment_events(segments: list[Segment], delta: Delta) -> Iterator[Event]:
    """Adds the delta's parts to its choice's segments, and yields each change. Only the last segment is ever open."""
    for part in delta.parts:
        if isinstance(part, Text):
            continues = bool(segments) and segments[-1].kind == part.kind
            opened, text = Segment(len(segments), part.kind, ToolCall()), part.text
        else:
            continues = not part.is_first
            opened, text = Segment(len(segments), "call", part.call), part.call.function.arguments
        if not continues:
            if segments:
                yield Closed(segments[-1])
            segments.append(opened)
            yield Opened(opened)
        segments[-1].text += text
        segments[-1].is_cut = isinstance(part, CallPiece) and not part.is_last
        yield Grew(segments[-1], text)

    reason = delta.output.finish_reason
    if segments and reason in ("stop", "length"):
        segments[-1].is_cut |= reason == "length" and segments[-1].kind != "call"
        yield Closed(segments[-1])


def _single_tokens(outputs: list[CompletionOutput]) -> Iterator[CompletionOutput]:
    """Yields outputs of one token each, for a parser. The last of an output's has all of its text, and its end."""
    for output in outputs:
        tokens, logprobs = output.token_ids, output.logprobs or []
        for place in range(len(tokens) - 1):
            yield CompletionOutput(output.index, "", tokens[place : place + 1], logprobs=logprobs[place : place + 1])
        yield dataclasses.replace(output, token_ids=tokens[-1:], logprobs=logprobs[-1:])


def _without_tokens(output: CompletionOutput) -> CompletionOutput:
    reason = "abort" if output.finish_reason == "abort" else "length"
    return CompletionOutput(output.index, "", [], logprobs=[], finish_reason=reason, error=output.error)
