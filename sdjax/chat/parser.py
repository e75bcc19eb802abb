"""Splits a reply into reasoning, content and tool calls, as its tokens arrive.

It takes one token at a time, so the parts do not depend on how many a step yields. It reads ids and not text, so a
marker that the model spells in ordinary tokens stays text.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from sdjax.chat.calls import BORDERS, CallReader
from sdjax.chat.dialect import CALLS_FIELD, REASONING_FIELDS, Dialect
from sdjax.outputs import CompletionOutput, ToolCall
from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary


class Text(NamedTuple):
    """A piece of a reply's reasoning or content."""

    kind: Literal["reasoning", "content"]
    text: str


Part = Text | ToolCall


class Message(NamedTuple):
    """A whole reply, or a chunk of one, by kind."""

    reasoning: str | None
    content: str | None  # It is None if there are only calls, or only reasoning.
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Message":
        texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        calls = []
        for part in parts:
            if isinstance(part, Text):
                texts[part.kind].append(part.text)
            else:
                calls.append(part)
        reasoning, content = ("".join(pieces) for pieces in texts.values())
        return cls(reasoning or None, content or (None if calls or reasoning else ""), calls)


class ReplyParser:
    """Parses the reply of one choice.

    With no `calls`, whatever looks like a call is content. `prefix` is what the prompt has written of the reply.
    """

    def __init__(
        self,
        dialect: Dialect,
        calls: CallReader | None,
        prefix: str,
        vocabulary: Vocabulary,
        prompt: list[int],
        params: SamplingParams,
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.reasoning_tokens = 0
        self._dialect = dialect
        self._calls = calls
        self._vocabulary = vocabulary
        self._params = params
        self._uncut = _Uncut(vocabulary, prompt, params) if params.stop else None
        self._trimmers = {"reasoning": _Trimmer(True), "content": _Trimmer(dialect.is_own)}

        template = _outer_template(dialect, calls)
        self._parser = ResponseParser(template, prefix, tokenizer=dialect.parsing_tokenizer)
        last = self._parser.initial_events[-1:]
        self._field: str | None = next((event["field"] for event in last if event["type"] != "region_close"), None)
        if self._field == CALLS_FIELD:  # Only the model can begin a call.
            self._parser = ResponseParser(template, "", tokenizer=dialect.parsing_tokenizer)
            self._field = None

    def add(self, output: CompletionOutput) -> list[Part]:
        """Returns the parts that an output completes. The output must hold only what is new."""
        tokens = output.token_ids
        ended_itself = output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
        hides_last = ended_itself and not self._params.include_stop_str_in_output
        shown = tokens[:-1] if hides_last else tokens
        parts: list[Part] = []
        for token in self._uncut.add(shown, output) if self._uncut else shown:
            if self._is_shown(token):
                parts += self._parts(self._parser.feed([token]), is_cut=False)
            self.reasoning_tokens += self._field in REASONING_FIELDS
        if hides_last and self._closes_call(tokens[-1]):
            parts += self._parts(self._parser.feed(tokens[-1:]), is_cut=False)
        if output.finished():
            parts += self._parts(self._parser.finalize()[1], is_cut=not ended_itself)
            parts += self._text("content", self._trimmers["content"].rest())
        return parts

    def _closes_call(self, stop_token: int) -> bool:
        """Whether the token that stopped the reply also ends the call that is open."""
        return self._field == CALLS_FIELD and bool(
            self._calls and self._calls.is_closing(self._vocabulary.spell(stop_token))
        )

    def _is_shown(self, token: int) -> bool:
        """Whether the parser gets this token. It gets a skipped special token only if that is a marker."""
        is_skipped = self._params.skip_special_tokens and token in self._vocabulary.special_ids
        return not is_skipped or self._is_marker(token)

    def _is_marker(self, token: int) -> bool:
        return self._vocabulary.spell(token).strip() in self._dialect.spelling

    def _parts(self, events: list[dict[str, Any]], is_cut: bool) -> Iterator[Part]:
        """Yields the parts in the events of `ResponseParser`, and notes which field is open."""
        for event in events:
            field = event["field"]
            self._field = None if event["type"] == "region_close" else field
            kind: Any = "reasoning" if field in REASONING_FIELDS else "content"
            if field == CALLS_FIELD:
                if event["type"] == "region_close":
                    yield from self._call(event["value"], is_cut)
            elif event["type"] == "region_chunk":
                yield from self._text(kind, self._trimmers[kind].add(event["text"]))
            elif kind == "reasoning":
                self._trimmers["reasoning"].mark()
                self._trimmers["content"].mark()

    def _call(self, found: dict[str, str], is_cut: bool) -> Iterator[Part]:
        """Yields the calls in what was marked out as one, or else its text as content."""
        assert self._calls
        content = self._trimmers["content"]
        if calls := self._calls.read(**found, is_cut=is_cut):
            content.mark()
            yield from calls
        else:
            yield from self._text("content", content.add(found["opening"] + found["body"] + found["closing"]))

    def _text(self, kind: Any, text: str) -> list[Part]:
        return [Text(kind, text)] if text else []


def _outer_template(dialect: Dialect, calls: CallReader | None) -> dict[str, Any]:
    """Returns the response template with every field as plain text, so that parsing cannot fail."""
    fields = {}
    for name, field in dialect.template["fields"].items():
        if name != CALLS_FIELD:
            fields[name] = {key: field[key] for key in BORDERS if key in field} | {"transform": "{content}"}
        elif calls:
            fields[name] = calls.outer_field()
    return dialect.template | {"fields": fields, "defaults": {}}


class _Trimmer:
    """Drops the blank lines around markers. The indentation of a text's first line stays."""

    def __init__(self, follows_marker: bool) -> None:
        self._follows_marker = follows_marker
        self._has_text = False
        self._held = ""

    def mark(self) -> None:
        """Notes a marker, which drops the white space that was held before it."""
        self._follows_marker = True
        self._held = ""

    def add(self, text: str) -> str:
        """Returns what can be shown now. White space at the end is held, since a marker may follow it."""
        text = self._held + text
        ready = text.rstrip()
        self._held = text[len(ready) :]
        if ready and self._follows_marker:
            blank_lines = ready[: len(ready) - len(ready.lstrip())].rfind("\n") + 1
            ready = ("\n" if self._has_text else "") + ready[blank_lines:]
            self._follows_marker = False
        self._has_text |= bool(ready)
        return ready

    def rest(self) -> str:
        """Returns the white space that is still held at the reply's end, unless it follows a marker."""
        return "" if self._follows_marker else self._held


class _Uncut:
    """Holds tokens back until their text is known not to belong to a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, prompt, params)
        self._runs: collections.deque[tuple[list[int], int]] = collections.deque()  # Each has the end of its text.
        self._unfinished: list[int] = []  # These tokens hold the start of a character.
        self._settled = 0  # The output's text is this long.
        self._released = 0

    def add(self, tokens: list[int], output: CompletionOutput) -> list[int]:
        """Takes an output's new tokens, and returns those whose text the outputs have now shown."""
        for token in tokens:
            before = len(self._detokenizer.text)
            self._detokenizer.add([token], last=False)
            self._unfinished.append(token)
            if len(self._detokenizer.text) > before or token in self._vocabulary.special_ids:
                self._runs.append((self._unfinished, len(self._detokenizer.text)))
                self._unfinished = []
        self._settled += len(output.text)
        if output.finished() and not isinstance(output.stop_reason, str):
            return [token for run, _ in self._runs for token in run] + self._unfinished

        released = []
        while self._runs and self._runs[0][1] <= self._settled:
            run, self._released = self._runs.popleft()
            released += run
        if output.finished():  # The stop string began within a token.
            rest = self._detokenizer.text[self._released : self._settled]
            released += self._vocabulary.encode_within_text(rest) if rest else []
        return released
