"""The logprobs of a response's text, which leave out its reasoning, its calls and their markers."""

from sdjax.serve.api.choices import with_likeliest
from sdjax.serve.encoding import Json
from sdjax.serve.events import Delta, Event, Grew, Segment
from sdjax.serve.generation import Generation


class TextLogprobs:
    """Gives each piece of content the logprobs of the tokens that wrote it.

    It needs every event, and from a reply that is parsed, one token in each `Delta`.
    """

    def __init__(self, generation: Generation) -> None:
        self.latest: list[Json] = []  # These belong to the text of the last `Grew`.
        self._generation = generation
        self._waiting: list[Json] = []  # The parser has shown nothing since these tokens came.
        self._by_segment: dict[int, list[Json]] = {}

    def note(self, event: Event) -> None:
        """Takes the next event."""
        match event:
            case Delta(output=output) if output.logprobs:
                pairs = list(zip(output.token_ids, output.logprobs, strict=True))
                hides_last = output.finish_reason == "stop" and not self._generation.params.include_stop_str_in_output
                shown = [pair for pair in (pairs[:-1] if hides_last else pairs) if not self._is_skipped(pair[0])]
                assert self._generation.vocabulary
                spell = self._generation.vocabulary.spell
                self._waiting += [with_likeliest(self._generation, spell, *pair) for pair in shown]
            case Grew(segment, text):
                is_first = segment.index not in self._by_segment
                self.latest = _last_that_spell(self._waiting, text) if is_first else self._waiting
                self._waiting = []
                self._by_segment.setdefault(segment.index, []).extend(self.latest)

    def of(self, segment: Segment) -> list[Json]:
        """Returns the logprobs of a segment's text so far."""
        return list(self._by_segment.get(segment.index, ()))

    def _is_skipped(self, token: int) -> bool:
        """Returns whether it is a special token that no text shows. A parser may show one of its markers."""
        generation, turn = self._generation, self._generation.resolved.turn
        assert generation.vocabulary and turn
        is_marker = generation.choices[0].parser is not None and token in turn.dialect.markers
        return generation.params.skip_special_tokens and token in generation.vocabulary.special_ids and not is_marker


def _last_that_spell(tokens: list[Json], text: str) -> list[Json]:
    """Returns the last tokens that are as long as the text. Those before them are markers and blank lines."""
    missing = len(text.encode())
    start = len(tokens)
    while start and missing > 0:
        start -= 1
        missing -= len(tokens[start]["bytes"])
    return tokens[start:]
