"""Splits a reply into reasoning, content and tool calls, as its tokens arrive.

It takes one token at a time, so the parts do not depend on how many a step yields. It reads ids and not text, so a
marker that the model spells in ordinary tokens stays text.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from sdjax.chat.calls import Call, CallRules, CallScan
from sdjax.chat.cursor import BREAK, END, bounded, plain
from sdjax.chat.dialect import CALLS_FIELD, NO_ANCHOR, REASONING_FIELDS, Dialect
from sdjax.chat.reply_text import OpenReasoning, ReplyText, Trimmer, Uncut
from sdjax.outputs import CompletionOutput, ToolCall
from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Vocabulary

# A stream gets a call's start once its arguments have this many characters. A shorter one waits until it is whole,
# since what has been sent cannot be taken back if it proves malformed.
_LONG_CALL = 256
# This ends a streamed call that proves malformed. Some clients take any start of JSON, and none begins like this.
_SPOILER = "\n,,"
_BORDERS = ("open", "open_pattern", "close", "close_pattern")


class Text(NamedTuple):
    """A piece of a reply's reasoning or content."""

    kind: Literal["reasoning", "content"]
    text: str


class CallPiece(NamedTuple):
    """A whole call, or in a stream a piece of a long one. A call that gets no last piece is broken off."""

    call: ToolCall  # Its arguments are only this piece of their JSON.
    is_first: bool = True
    is_last: bool = True


Part = Text | CallPiece


class Message(NamedTuple):
    """A whole reply, or a chunk of one, by kind. A chunk has the pieces of calls."""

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
                calls.append(part.call)
        reasoning, content = ("".join(pieces) for pieces in texts.values())
        return cls(reasoning or None, content or (None if calls or reasoning else ""), calls)


class ReplyParser:
    """Parses the reply of one choice.

    With no `rules`, whatever looks like a call is content. `prefix` is what the prompt has written of the reply.
    If it `streams`, it gives a long call in pieces.
    """

    def __init__(
        self,
        dialect: Dialect,
        rules: CallRules | None,
        prefix: str,
        vocabulary: Vocabulary,
        prompt: list[int],
        params: SamplingParams,
        streams: bool,
    ) -> None:
        self.reasoning_tokens = 0
        self._dialect = dialect
        self._rules = rules
        self._vocabulary = vocabulary
        self._params = params
        self._streams = streams
        self._uncut = Uncut(vocabulary, prompt, params) if params.stop else None
        self._text = ReplyText(vocabulary, dialect.markers)
        self._trimmers = {"reasoning": Trimmer(True), "content": Trimmer(dialect.is_own)}
        self._field: str | None = None  # The outer parser has this one open.
        self._scan: CallScan | None = None
        self._has_called = False
        may_call_early = rules and dialect.call_ends_reasoning(vocabulary.markers)
        self._reasoning = OpenReasoning(dialect.calls.spellings[0].opening if may_call_early else "(?!)")
        self._tokens_before_call = 0  # This many tokens of reasoning came before what it holds.
        self._awaits_call = False  # What it held is being read. Up to a call, that is still reasoning.
        self._found: collections.deque[Part | Call] = collections.deque()  # These have not been given out yet.

        self._template = _outer_template(dialect, rules)
        self._start_outer(self._template, prefix)
        if self._field == CALLS_FIELD:  # Only the model can begin a call.
            self._start_outer(self._template, "")

    def add(self, output: CompletionOutput) -> list[Part]:
        """Returns the parts that an output completes. The output must hold only what is new."""
        tokens = output.token_ids
        ended_itself = output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
        hides_last = ended_itself and not self._params.include_stop_str_in_output
        shown = tokens[:-1] if hides_last else tokens
        for token in self._uncut.add(shown, output) if self._uncut else shown:
            if self._is_shown(token):
                self._read(self._text.add(token))
            self.reasoning_tokens += self._field in REASONING_FIELDS
            self._tokens_before_call = self._tokens_before_call if self._reasoning.held else self.reasoning_tokens
        if hides_last and self._scan and self._is_closing(self._vocabulary.spell(tokens[-1])):
            self._read(self._text.add(tokens[-1]))
        if output.finished():
            stop_string = output.stop_reason if isinstance(output.stop_reason, str) else ""
            self._finish(
                is_cut=not (ended_itself or self._is_closing(stop_string, whole=True)), keeps_markup=bool(stop_string)
            )
        return list(self._parts(output.finished()))

    def _parts(self, is_finished: bool) -> Iterator[Part]:
        """Yields what has been found. A slip, and all after it, waits to see whether the reply ends by itself."""
        while self._found and (is_finished or not _is_slip(self._found[0])):
            found = self._found.popleft()
            yield _piece(found, is_last=True) if isinstance(found, Call) else found
        call = self._scan.being_written if self._scan and self._streams and not self._found else None
        if call and self._may_call and sum(map(len, call.members)) >= (1 if call.is_begun else _LONG_CALL):
            yield _piece(call, is_last=False)

    def _read(self, text: str) -> None:
        """Gives the text to the scan of a call, or else to the outer parser, until all of it has been taken."""
        while text:
            text = self._read_call(self._scan, text) if self._scan else self._read_events(self._outer.feed(text))

    def _read_events(self, events: list[dict[str, Any]]) -> str:
        """Takes the events of `ResponseParser`, and returns the text of a call that has begun."""
        for event in events:
            field = event["field"]
            self._field = None if event["type"] == "region_close" else field
            if event["type"] != "region_chunk":
                if field in REASONING_FIELDS and event["type"] == "region_open":
                    self._end_reasoning()
                    self._trimmers["reasoning"].mark()
                if field in REASONING_FIELDS or self._follows_preamble(event):
                    self._trimmers["content"].mark()
            elif field in REASONING_FIELDS:
                self._add_text("reasoning", self._reasoning.add(event["text"]))
            elif field == CALLS_FIELD:
                self._end_reasoning()
                self._scan = self._new_scan()
                return str(event["text"])
            else:
                if event["text"].strip():
                    self._end_reasoning()
                self._add_text("content", event["text"])
        return ""

    def _follows_preamble(self, event: dict[str, Any]) -> bool:
        """Whether the event opens a second message of text, which then starts on a line of its own."""
        has_preamble = self._dialect.calls.preamble and self._trimmers["content"].has_text
        return bool(has_preamble) and (event["field"], event["type"]) == ("content", "region_open")

    def _end_reasoning(self) -> None:
        """Gives out the reasoning that was held. An answer follows, so any call in it was only a draft."""
        self._add_text("reasoning", self._reasoning.take())

    def _new_scan(self) -> CallScan:
        rules = self._rules
        assert rules
        if self._awaits_call:
            return CallScan(rules, rules.types)
        is_misplaced = not self._dialect.calls.is_marked and self._trimmers["content"].has_text
        return CallScan(rules, rules.loose_tools if is_misplaced else None)

    def _read_call(self, scan: CallScan, text: str) -> str:
        """Gives the text to the scan. If that is then over, returns the text that follows it."""
        for found in scan.add(text):
            if isinstance(found, str):
                if (broken := scan.being_written) and broken.is_begun:
                    broken.members.append(_SPOILER)
                    self._found.append(_piece(broken, is_last=False))
                self._add_text("content", found)
                continue
            if self._awaits_call:
                self._awaits_call = False
                self.reasoning_tokens = self._tokens_before_call
            self._trimmers["content"].mark()
            self._found += [found] if self._may_call else []
            self._has_called = True
        if scan.rest is None:
            return ""
        self._scan = None
        self._restart_outer()
        return scan.rest.removesuffix(END)

    def _finish(self, is_cut: bool, keeps_markup: bool) -> None:
        """Reads what was held back for more text. If the reply is cut, an open call is none, and nor is any slip."""
        self._read(self._text.rest())
        self._read_to_end(is_cut, keeps_markup)
        if self._reasoning.has_call and not is_cut:
            self._awaits_call = True
            self._restart_outer()
            self._read(self._reasoning.take())
            self._read_to_end(is_cut, keeps_markup)
        self._end_reasoning()
        if rest := self._trimmers["content"].rest():
            self._found.append(Text("content", rest))
        self._found = collections.deque(found for found in self._found if not (is_cut and _is_slip(found)))

    def _read_to_end(self, is_cut: bool, keeps_markup: bool) -> None:
        drops_markup = is_cut and not keeps_markup
        while not (self._scan and is_cut):
            if self._scan:
                self._read(END)
                continue
            _, events = self._outer.finalize()
            begun = self._read_events([event for event in events if not (drops_markup and self._is_markup(event))])
            if not begun:
                return
            self._read(begun)
        if drops_markup and self._scan.is_plainly_a_call:
            self._trimmers["content"].mark()
        else:
            self._add_text("content", self._scan.unsettled_text)
        self._scan = None

    def _add_text(self, kind: Literal["reasoning", "content"], text: str) -> None:
        kind = "reasoning" if self._awaits_call else kind
        if shown := self._trimmers[kind].add(plain(text)):
            self._found.append(Text(kind, shown))

    def _restart_outer(self) -> None:
        """Starts the outer parser anew in mid-reply. After a prefix, it takes nothing for the reply's start."""
        self._start_outer(NO_ANCHOR | {"fields": self._template["fields"]}, prefix=BREAK)

    def _start_outer(self, template: dict[str, Any], prefix: str) -> None:
        """Starts a parser for all but the calls, and notes which field the prefix leaves open."""
        from transformers.utils.chat_parsing import ResponseParser

        self._outer = ResponseParser(template, prefix)
        last = self._outer.initial_events[-1:]
        self._field = next((event["field"] for event in last if event["type"] != "region_close"), None)

    @property
    def _may_call(self) -> bool:
        return bool(self._rules and (self._rules.is_parallel or not self._has_called))

    def _is_markup(self, event: dict[str, Any]) -> bool:
        """Whether text that the outer parser has held back for what might follow has a marker."""
        return any(marker in event.get("text", "") for marker in self._text.markers.values())

    def _is_closing(self, text: str, whole: bool = False) -> bool:
        """Whether the text that stopped the reply is the marker that closes a call, or if not `whole`, part of that."""
        closing = self._rules.closing.replace("\\", "") if self._rules else ""
        return bool(text.strip()) and (text.strip() == closing if whole else text in closing)

    def _is_shown(self, token: int) -> bool:
        """Whether the token is parsed. A special one that is to be skipped is, if it is a marker or part of a call."""
        is_skipped = self._params.skip_special_tokens and token in self._vocabulary.special_ids
        return not is_skipped or token in self._dialect.markers or bool(self._scan and self._scan.has_name)


def _is_slip(found: Part | Call) -> bool:
    return isinstance(found, Call) and found.is_slip


def _piece(call: Call, is_last: bool) -> CallPiece:
    """Takes what is new of a call's arguments. They are valid JSON only with the last piece."""
    is_first, call.is_begun = not call.is_begun, True
    arguments = "".join(["{" if is_first else "", *call.members, "}" if is_last else ""])
    call.members.clear()
    return CallPiece(ToolCall.of(call.id, call.name, arguments), is_first, is_last)


def _outer_template(dialect: Dialect, rules: CallRules | None) -> dict[str, Any]:
    """Returns the response template with every field as plain text, so that parsing cannot fail.

    Its field for calls never closes, and so passes on all the text from a call's start.
    """
    fields = {}
    for name, field in dialect.template["fields"].items():
        if name != CALLS_FIELD:
            fields[name] = {key: field[key] for key in _BORDERS if key in field} | {"transform": "{content}"}
    if rules:
        fields[CALLS_FIELD] = {"open_pattern": f"(?={bounded(rules.start)})", "transform": "{content}"}
    return dialect.template | {"fields": fields, "defaults": {}}
