"""The events of a reply, in no API's words. A `Generation` makes them, and each API's writer words them.

A chat's reply that reasons and then calls a tool may come as:

    Started;  Idle;  Delta, Opened(reasoning), Grew;  Delta;  Delta, Closed, Opened(call), Grew, Closed;  Finished
"""

import dataclasses
import json
import sys
from typing import Any, Literal, NamedTuple

from sdjax.chat.parser import Part
from sdjax.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from sdjax.serve.errors import Refusal

Logprobs = dict[int, Logprob]  # These are one position's, by token.


@dataclasses.dataclass
class Segment:
    """A stretch of a chat's reply that is all reasoning, all content, or one tool call.

    Responses calls it an item, and Messages a content block. It changes as later events are made, so a writer has to
    read it before it takes the next event.
    """

    index: int
    kind: Literal["reasoning", "content", "call"]
    call: ToolCall  # It is empty unless this is a call.
    text: str = ""  # A call's text is its arguments.
    is_cut: bool = False  # The limit on tokens has ended it, or it is a call that has not come to a sound end.

    def arguments(self) -> dict[str, Any]:
        """Returns a call's arguments, or none unless they are whole."""
        return {} if self.is_cut else json.loads(self.text or "{}", parse_float=_finite)


def _finite(digits: str) -> float:
    """Returns a JSON number as the nearest float. JSON cannot write the infinity that Python makes of a large one."""
    return max(-sys.float_info.max, min(float(digits), sys.float_info.max))


class Started:
    """The first event of a stream, which comes before the model has read the prompt."""


class Delta(NamedTuple):
    """The event for new output of one choice. In a chat, `Opened`, `Grew` and `Closed` follow, for its parts."""

    choice: int  # Choices are numbered through all prompts.
    is_first: bool
    result: RequestOutput  # This has the prompt.
    prompt_logprobs: list[Logprobs | None]  # It is empty unless the prompt is scored.
    output: CompletionOutput
    parts: list[Part]  # In a chat, these are the new reasoning, content and calls.


class Opened(NamedTuple):
    """The event for the start of a segment, which is still empty."""

    segment: Segment


class Grew(NamedTuple):
    """The event for text that has been added to a segment."""

    segment: Segment
    text: str


class Closed(NamedTuple):
    """The event for the end of a segment."""

    segment: Segment


class Idle:
    """The event for a stream that has long sent nothing: its request waits, or the parser holds a call back."""


class Finished:
    """The last event of a stream that has succeeded."""


class Failed(NamedTuple):
    """The last event of a stream that has failed."""

    refusal: Refusal


Event = Started | Delta | Opened | Grew | Closed | Idle | Finished | Failed
