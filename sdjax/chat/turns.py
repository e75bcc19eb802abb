"""One turn of a chat: its prompt, the grammar of its reply, and the parser for that."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sdjax.chat import as_text, history, image_parts
from sdjax.chat.abilities import EFFORTS, Abilities, effort_variables, nearest_effort
from sdjax.chat.calls import CallRules
from sdjax.chat.dialect import Dialect, check_parser_names
from sdjax.chat.formats import NAME
from sdjax.chat.lark import Lark
from sdjax.chat.parser import ReplyParser
from sdjax.chat.reply_grammar import Thinking, reply_grammar
from sdjax.chat.tools import ToolUse
from sdjax.sampling_params import SamplingParams
from sdjax.text import conversations
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.grammar_compiler import GrammarSource
from sdjax.text.image_reader import Attachments, GivenImage
from sdjax.text.prompts import Prompt, PromptReader
from sdjax.text.templates import Placeholder
from sdjax.text.thinking import ThinkingBudget

logger = logging.getLogger(__name__)

_PROMPT_END = 16  # This many tokens show whether a prompt has opened reasoning.


class Wishes(NamedTuple):
    """What a request says of tools and reasoning."""

    use: ToolUse = ToolUse()
    effort: str | None = None
    default_variables: Mapping[str, Any] = {}  # The template gets these unless the effort or the request sets them.


class _Facts(NamedTuple):
    """What is known of a chat template."""

    dialect: Dialect
    abilities: Abilities
    efforts: dict[str, str]  # For each that has been asked for, this has the nearest that the template takes.


@dataclasses.dataclass(frozen=True, eq=False)
class Chats:
    """Reads conversations for one model. Several threads may call it at once."""

    reader: PromptReader
    vocabulary: Vocabulary | None
    eos_ids: Collection[int]
    model_type: str
    call_parser: str | None = None
    reasoning_parser: str | None = None
    # It caches what is known of the latest template, by that template's text.
    _known: dict[str, _Facts] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_parser_names(self.call_parser, self.reasoning_parser)

    def with_parsers(self, call_parser: str | None, reasoning_parser: str | None) -> "Chats":
        """Returns a copy in which the parsers that are named replace its own."""
        return dataclasses.replace(
            self,
            call_parser=call_parser or self.call_parser,
            reasoning_parser=reasoning_parser or self.reasoning_parser,
        )

    def turn(self, messages: Any, template_options: Mapping[str, Any], wishes: Wishes) -> "Turn":
        """Renders a conversation. The options are those of the tokenizer's `apply_chat_template`."""
        conversations.check_conversation(messages)
        options = dict(template_options)
        template = self.reader.chat_template(options)
        facts = self._facts_of(template)
        dialect = facts.dialect
        if wishes.effort is not None:
            options = self._effort_variables(wishes.effort, template, facts) | options
        options = dict(wishes.default_variables) | options
        messages, by_mark = image_parts.without_images(messages, self.reader.images)
        placeholder = self.reader.placeholder if by_mark else None
        messages = history.normalized(messages, dialect, facts.abilities)
        marked, render = self._rendered(messages, options, facts, wishes.use, placeholder)
        text, images = image_parts.with_placeholders(marked, by_mark, placeholder)
        if not dialect.marks_text:
            return Turn(self, text, dialect, wishes.use, Thinking.OVER, images=images)

        # Users' text must not count as part of the reply, so what the template wrote of it is found by difference.
        if options.get("continue_final_message"):
            begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
            thinking = _thinking_after(begun, dialect)
            if begun.strip() and thinking is Thinking.POSSIBLE:
                thinking = Thinking.OVER
        else:
            before = render(add_generation_prompt=False)
            begun = marked[len(os.path.commonprefix([before, marked])) :]  # noqa: RUF071 (these are no paths)
            thinking = _thinking_after(begun, dialect)
        return Turn(self, text, dialect, wishes.use, thinking, begun, images=images)

    def prompt(self, messages: Any) -> Prompt:
        """Returns the prompt that asks for the next reply in a conversation with no tools."""
        turn = self.turn(messages, {"add_generation_prompt": True}, Wishes())
        # The template writes any BOS.
        return self.reader.read_text(turn.text, add_special_tokens=False, attached=Attachments(turn.images))

    def budget_after(self, prompt: list[int], tokens: int) -> ThinkingBudget | None:
        """Returns the budget for a prompt that did not come as a conversation."""
        assert self.vocabulary
        dialect = self._facts_of(self.reader.chat_template({})).dialect
        end = self.vocabulary.decode(prompt[-_PROMPT_END:]).rstrip()
        is_open = dialect.reasoning is not None and end.endswith(dialect.reasoning.opening.strip())
        return _budget(tokens, dialect, Thinking.OPEN if is_open else Thinking.POSSIBLE, self.vocabulary)

    def _facts_of(self, template: str) -> _Facts:
        if (facts := self._known.get(template)) is None:
            tokenizer = self.reader.tokenizer
            dialect = Dialect.of(tokenizer, template, self.model_type, self.call_parser, self.reasoning_parser)
            facts = _Facts(dialect, Abilities.of(tokenizer, template), {})
            self._known.clear()
            self._known[template] = facts
        return facts

    def _rendered(
        self,
        messages: list[history.Message],
        options: dict[str, Any],
        facts: _Facts,
        use: ToolUse,
        placeholder: Placeholder | None,
    ) -> tuple[str, Callable[..., str]]:
        """Returns the conversation's text, and a function that writes it in the same way with other options.

        A refusal would fail all of an agent's later turns. So a template that refuses a history with tools gets it as
        plain turns, and one that refuses the tools gets them as text. Its refusal stands only if none of that helps.
        """
        complete = functools.partial(as_text.completed, dialect=facts.dialect, abilities=facts.abilities, use=use)
        # An agent that asks for a summary sends its past calls, and no tools.
        uses_tools = use.tools or any(message.get("tool_calls") for message in messages)

        def render(plain_turns: bool, tools_as_text: bool, **changes: Any) -> str:
            written = as_text.in_turns(messages, facts.dialect) if plain_turns else messages
            if tools_as_text:
                written = complete(written, [conversations.TOOLS] if use.tools else [])
                changes["tools"] = []
            text = self.reader.render(written, options | changes, complete if uses_tools else None, placeholder)
            # A call's JSON, or a result that an agent has cut short, may hold half of a surrogate pair.
            return text.encode(errors="backslashreplace").decode() if uses_tools else text

        refusals = []
        for way in itertools.product([False, True] if uses_tools else [False], repeat=2):
            try:
                return render(*way), functools.partial(render, *way)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                refusals.append(error)
        raise refusals[0]

    def _effort_variables(self, effort: str, template: str, facts: _Facts) -> dict[str, Any]:
        """Returns the variables that give the template this reasoning effort, or the nearest one that it takes."""
        if effort not in EFFORTS:
            raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {str(effort)[:80]!r}")
        reasoning = facts.dialect.reasoning
        name = reasoning.effort_variable if reasoning else "reasoning_effort"
        if effort not in facts.efforts:
            known = reasoning.efforts if reasoning and reasoning.efforts else EFFORTS
            nearest = facts.efforts[effort] = nearest_effort(self.reader.tokenizer, template, effort, name, known)
            if nearest != effort:
                logger.warning(
                    "The model does not take the reasoning effort %r, and gets %r instead",
                    effort,
                    nearest,
                )
        return effort_variables(effort, facts.efforts[effort], name)


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """A conversation that has been rendered, and what is known of the reply that it asks for."""

    chats: Chats
    text: str  # This is the prompt.
    dialect: Dialect
    use: ToolUse
    thinking: Thinking
    begun: str = ""  # The prompt has written this much of the reply.
    has_answer: bool = False  # The request has a constraint for the reply's text.
    images: Sequence[GivenImage | None] = ()  # These are as `Attachments` has them.

    def grammar(self, answer: GrammarSource | None) -> GrammarSource | None:
        """Returns the reply's grammar, if it needs one. `answer`, the request's own, holds for the content alone."""
        dialect = self.dialect
        if not (answer or self.use.needs_grammar):
            return answer
        has_frame = (dialect.reasoning and self.thinking is not Thinking.OVER) or dialect.calls.text_opening
        if not self.use.needs_grammar and not self.use.allowed and not has_frame:
            return answer
        if self.use.mode == "required":
            answer = None
        lark = Lark(self._vocabulary.markers, self.chats.eos_ids)
        frame = reply_grammar(dialect, self.thinking, self.use, answer is not None, self._call_ends_reasoning, lark)
        return GrammarSource.framed(frame, answer)

    def budget(self, tokens: int) -> ThinkingBudget | None:
        """Returns what ends the reply's reasoning after so many tokens, or None if it will have none."""
        vocabulary = self._vocabulary
        budget = _budget(tokens, self.dialect, self.thinking, vocabulary)
        if budget and self._call_ends_reasoning:
            form = self.dialect.calls
            head = form.before + form.head.partition(NAME)[0]
            return budget._replace(call=(form.marker.encode(), head.encode()))
        return budget

    def parser(self, prompt: list[int], params: SamplingParams, streams: bool = False) -> ReplyParser | None:
        """Returns a new parser for one choice's reply, or None if all of the reply's text is content."""
        if not params.detokenize or not (self.dialect.marks_text or self.use.allowed):
            return None
        reasoning = self.dialect.reasoning
        prefix = reasoning.opening + "\n" if reasoning and self.thinking is Thinking.OPEN else ""
        prefix = self.begun if self.dialect.is_own else prefix
        return ReplyParser(self.dialect, self._rules, prefix, self._vocabulary, prompt, params, streams)

    @functools.cached_property
    def _rules(self) -> CallRules | None:
        return CallRules(self.dialect, self.use, self.has_answer) if self.use.allowed else None

    @property
    def _call_ends_reasoning(self) -> bool:
        return bool(self.use.allowed) and self.dialect.call_ends_reasoning(self._vocabulary.markers)

    @property
    def _vocabulary(self) -> Vocabulary:
        assert self.chats.vocabulary
        return self.chats.vocabulary


def _thinking_after(begun: str, dialect: Dialect) -> Thinking:
    """Returns whether reasoning is open, over or still possible, after this start of a reply."""
    if dialect.reasoning is None:
        return Thinking.OVER
    opened, closed = begun.rfind(dialect.reasoning.opening.strip()), begun.rfind(dialect.reasoning.closing)
    if opened > closed:
        return Thinking.OPEN
    return Thinking.POSSIBLE if closed < 0 else Thinking.OVER


def _budget(tokens: int, dialect: Dialect, thinking: Thinking, vocabulary: Vocabulary) -> ThinkingBudget | None:
    reasoning = dialect.reasoning
    if reasoning is None:
        _warn_of_no_reasoning()
    if reasoning is None or thinking is Thinking.OVER:
        return None
    opening = b"" if thinking is Thinking.OPEN else reasoning.opening.strip().encode()
    return ThinkingBudget(tokens, opening, tuple(vocabulary.encode_within_text(reasoning.closing)))


@functools.cache
def _warn_of_no_reasoning() -> None:
    logger.warning("thinking_token_budget has no effect, since this model is not known to reason; see reasoning_parser")
