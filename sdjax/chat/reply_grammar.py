"""The grammar of a whole reply: free reasoning, and then calls or text.

The switch from one part to the next is a rule like any other, so it can fall anywhere, even inside a draft tree.
"""

import enum
import functools

from sdjax.chat.arguments import arguments_rule
from sdjax.chat.dialect import Dialect
from sdjax.chat.formats import NAME, CallFormat, ReasoningFormat
from sdjax.chat.lark import ANY_TEXT, Lark, literal
from sdjax.chat.tools import ToolUse
from sdjax.text.grammar_compiler import ANSWER

_BREAK = r"/\n{1,2}/?"  # Templates put this after reasoning.


class Thinking(enum.Enum):
    """Whether reasoning may still begin, is open, or is over, where the prompt ends."""

    POSSIBLE = enum.auto()
    OPEN = enum.auto()
    OVER = enum.auto()


def reply_grammar(
    dialect: Dialect, thinking: Thinking, use: ToolUse, has_answer: bool, may_call_early: bool, lark: Lark
) -> str:
    """Returns the grammar of a reply.

    With `has_answer`, its text is that of the request's own constraint. With `may_call_early`, a call ends reasoning.
    """
    form, reasoning = dialect.calls, dialect.reasoning
    if use.tools and not dialect.knows_calls:
        raise ValueError(
            "the calls of this checkpoint's response_template cannot be enforced; use tool_choice='auto' "
            "with no strict tools and parallel_tool_calls=true, or name a tool_call_parser"
        )
    calls = _Calls(form, use, lark)
    reasoned = functools.partial(_after_reasoning, reasoning, lark, calls if may_call_early else None)
    if use.mode == "required":
        body = calls.after(form.marker)
    elif has_answer:
        answer = f"{lark.markup(form.text_opening)} {ANSWER}"
        body = lark.any_of([answer, calls.after(form.marker)]) if use.allowed else answer
    else:
        return lark.text(reasoned(*_free_reply(dialect, thinking, calls, lark)))
    return lark.text(reasoned(thinking, body, _BREAK))


class _Calls:
    """Writes the grammar of the calls that a request allows."""

    def __init__(self, form: CallFormat, use: ToolUse, lark: Lark) -> None:
        self.marker = form.marker
        self._form = form
        self._lark = lark
        self._is_single = not use.parallel or form.between is None
        self.rules: dict[str, str] = {}  # These are each tool's arguments.
        for tool in use.allowed:
            is_enforced = tool.strict or use.mode == "required"
            try:
                self.rules[tool.name] = arguments_rule(tool.parameters if is_enforced else {}, form, lark)
            except ValueError as error:
                raise ValueError(f"in tools, {tool.name}: {error}") from error

    def after(self, marker: str) -> str:
        """Returns the expression for all the calls. The marker is empty if it has been written already."""
        form = self._form
        more = "" if self._is_single else f"{self._one(form.between or '')}*"
        return f"{self._one(marker + form.before)} {more} {self._lark.markup(form.after)}"

    def _one(self, lead: str) -> str:
        """Returns the rule for a call of any allowed tool, with `lead` before it."""
        lark, form = self._lark, self._form
        heads = {name: lark.markup(lead + form.head.replace(NAME, name)) for name in self.rules}
        return lark.any_of([f"{heads[name]} {rule} {lark.markup(form.tail)}" for name, rule in self.rules.items()])


def _after_reasoning(
    form: ReasoningFormat | None, lark: Lark, early: _Calls | None, thinking: Thinking, body: str, gap: str = ""
) -> str:
    """Returns the expression for what is left of the reasoning, and then the body.

    `gap` stands between them, unless the format has an `after`. The `early` calls may follow open reasoning.
    """
    if form is None or thinking is Thinking.OVER:
        return body
    body = lark.rule(body)
    closed = f"{lark.markup(form.after) if form.after else gap} {body}"
    if early is None:
        rest = f"{lark.through(form.closing)} {closed}"
    elif lark.is_token(form.closing):
        text = lark.any_token_but(lark.tokens_in(form.closing + early.marker))
        rest = f"{text}* ({lark.markup(form.closing)} {closed} | {early.after(early.marker)})"
    else:  # Whichever marker comes first ends the text.
        rest = f"({lark.through(form.closing)} {closed} | {lark.through(early.marker)} {early.after('')})"
    return rest if thinking is Thinking.OPEN else f"({lark.markup(form.opening)} {rest} | {body})"


def _text_without(markup: str, lark: Lark) -> str:
    """Returns the expression for any text that lacks this markup, and each of its tokens."""
    if tokens := lark.tokens_in(markup):
        return f"{lark.any_token_but(tokens)}*"
    return lark.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {literal(markup)} {ANY_TEXT})")


def _free_reply(dialect: Dialect, thinking: Thinking, calls: _Calls, lark: Lark) -> tuple[Thinking, str]:
    """Returns the reasoning that needs a rule, and the expression for free text up to a call, if one is allowed."""
    form, reasoning = dialect.calls, dialect.reasoning
    if reasoning and thinking is Thinking.POSSIBLE and not (form.text_opening or lark.tokens_in(reasoning.opening)):
        thinking = Thinking.OVER  # Its markers are ordinary text, so the free text covers it.
    if lark.is_token(form.marker):
        openings = lark.tokens_in(reasoning.opening) if reasoning and thinking is Thinking.POSSIBLE else []
        markers = lark.tokens_in(form.marker)
        text = f"({lark.any_token_but(markers + openings)} {lark.any_token_but(markers)}*)?"
        return thinking, f"{text} ({calls.after(form.marker)})?" if calls.rules else text

    if form.text_opening:
        text = f"{lark.markup(form.text_opening)} {_text_without(form.between or '', lark)}"
    else:
        before_call = ANY_TEXT if form.follows_text else r"/\s*/"
        text = lark.terminal(f"{ANY_TEXT} & ~({before_call} {literal(form.marker)} {ANY_TEXT})")
    if not calls.rules:
        return thinking, text
    if form.text_opening:
        called = calls.after(form.marker)
    else:
        lead = lark.through(form.marker) if form.follows_text else lark.terminal(f"{_BREAK} {literal(form.marker)}")
        called = f"{lead} {calls.after('')}"
    return thinking, f"{_preamble(form, lark)} {lark.any_of([text, called])}".lstrip()


def _preamble(form: CallFormat, lark: Lark) -> str:
    """Returns the expression for what a format lets the model say before its calls, which it may also leave out."""
    if form.preamble is None:
        return ""
    opening, closing = form.preamble
    text = (
        f"{_text_without(closing, lark)} {lark.markup(closing)}" if lark.tokens_in(closing) else lark.through(closing)
    )
    return f"({lark.markup(opening)} {text})?"
