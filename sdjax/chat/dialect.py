"""Which formats a model speaks, and the response template that parses them."""

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from sdjax._utils.checks import did_you_mean
from sdjax.chat.arguments import written
from sdjax.chat.formats import (
    CALL_FORMATS,
    HARMONY_ENDS,
    HERMES,
    NAME,
    OWN_TEMPLATE_NAMES,
    REASONING_FORMATS,
    CallFormat,
    Format,
    ReasoningFormat,
    Spelling,
)

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Checkpoints use each of these names.
CALLS_FIELD = "tool_calls"
NO_ANCHOR: dict[str, Any] = {"start_anchor_pattern": "(?!)"}  # It never matches, so a parser reads all its prefix.

_Format = TypeVar("_Format", bound=Format)


@dataclasses.dataclass(frozen=True, eq=False)
class Dialect:
    """How one model writes its calls and its reasoning."""

    tokenizer: Any
    calls: CallFormat
    reasoning: ReasoningFormat | None
    template: dict[str, Any]  # This is a response template. It has a field for calls only if the checkpoint has.
    is_own: bool = False  # The template is the checkpoint's.
    knows_calls: bool = True  # Otherwise the template parses calls of some format other than `calls`.

    @classmethod
    def of(
        cls, tokenizer: Any, chat_template: str, model_type: str, call_parser: str | None, reasoning_parser: str | None
    ) -> "Dialect":
        """Returns a model's dialect.

        A stated parser comes first, then the checkpoint's response template, its chat template and its family.
        """
        stated_calls = named(CALL_FORMATS, call_parser, "tool_call_parser")
        stated_reasoning = named(REASONING_FORMATS, reasoning_parser, "reasoning_parser")
        calls = _choose(stated_calls or CALL_FORMATS, chat_template, model_type) or (stated_calls or [HERMES])[0]
        reasoning = stated_reasoning[0] if stated_reasoning else _choose(REASONING_FORMATS, chat_template, model_type)
        ours = {REASONING_FIELDS[0]: reasoning.field} if reasoning else {}
        own = getattr(tokenizer, "response_template", None)
        if own is None:
            return cls(tokenizer, calls, reasoning, NO_ANCHOR | {"fields": ours | {"content": calls.text_field}})

        _check_template(own)
        replaced = (*(REASONING_FIELDS if stated_reasoning else ()), *((CALLS_FIELD,) if stated_calls else ()))
        fields = {name: field for name, field in own["fields"].items() if name not in replaced}
        own_reasoning = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
        if own_reasoning is not None:
            ours.pop(REASONING_FIELDS[0], None)
            reasoning = _reasoning_of(own_reasoning, reasoning)
        own_calls = _calls_of(fields[CALLS_FIELD], calls) if CALLS_FIELD in fields else calls
        template = own | {"fields": ours | fields}
        return cls(tokenizer, own_calls or calls, reasoning, template, is_own=True, knows_calls=own_calls is not None)

    @property
    def marks_text(self) -> bool:
        """Whether a reply may hold markers even without calls. If not, it needs no parsing."""
        return bool(self.reasoning or self.is_own or self.calls.text_opening)

    @functools.cached_property
    def markers(self) -> dict[int, str]:
        """The added tokens that its formats use, by their ids."""
        form = self.calls
        written = [self.template, form.start, form.spellings, form.tags, form.quote, form.verbatim, form.tail]
        text = json.dumps(written, ensure_ascii=False).replace("\\", "")
        added = {token: one.content.strip() for token, one in self.tokenizer.added_tokens_decoder.items()}
        return {token: marker for token, marker in added.items() if len(marker) > 2 and marker in text}

    def call_ends_reasoning(self, tokens: Collection[str]) -> bool:
        """Whether a call may begin in open reasoning. For a grammar's sake, both markers have `tokens`, or neither."""
        if not (self.reasoning and self.knows_calls and self.calls.follows_text):
            return False
        return (self.calls.marker in tokens) == (self.reasoning.closing in tokens)

    def is_written_in(self, text: str) -> bool:
        """Whether the text has a call that is properly spelled in this dialect."""
        return re.search(self.calls.spellings[0].opening, text) is not None

    def write_calls(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Returns calls, each a name and its arguments, as the model would write them."""
        return _write(self.calls, calls)


def border_pattern(field: dict[str, Any], border: str) -> str | None:
    """Returns the regex of a field's "open" or "close" marker, if it has that."""
    if border not in field:
        return field.get(f"{border}_pattern")
    literals = [field[border]] if isinstance(field[border], str) else field[border]
    return "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))


def named(formats: Sequence[_Format], name: Any, option: str) -> list[_Format]:
    """Returns the formats that a parser's name may mean. None leaves the choice open."""
    if name is None or name in OWN_TEMPLATE_NAMES:
        return []
    if found := [one for one in formats if name in one.names]:
        return found
    known = sorted({OWN_TEMPLATE_NAMES[0], *(name for one in formats for name in one.names)})
    raise ValueError(
        f"{option}={name!r} is not supported; use one of {', '.join(known)}{did_you_mean(str(name), known)}"
    )


def check_parser_names(call_parser: Any, reasoning_parser: Any) -> None:
    """Raises if either names no parser. None is no name."""
    named(CALL_FORMATS, call_parser, "tool_call_parser")
    named(REASONING_FORMATS, reasoning_parser, "reasoning_parser")


def reply_end_ids(tokenizer: Any) -> set[int]:
    """Returns the tokens that end a reply by the tokenizer alone: its EOS, and Harmony's if it has all of those."""
    added = tokenizer.get_added_vocab()
    harmony = [added[end] for end in HARMONY_ENDS] if added.keys() >= set(HARMONY_ENDS) else []
    return {tokenizer.eos_token_id, *harmony} - {None}


def _choose(formats: Sequence[_Format], chat_template: str, model_type: str) -> _Format | None:
    """Returns the first format whose signs the chat template has, or else the first of the model's family."""
    by_signs = (one for one in formats if all(sign in chat_template for sign in one.signs))
    by_family = (one for one in formats if model_type.startswith(one.families))
    return next(by_signs, None) or next(by_family, None)


def _write(form: CallFormat, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    each = [form.head.replace(NAME, name) + written(arguments, form) + form.tail for name, arguments in calls]
    between = "\n" + form.marker if form.between is None else form.between
    return form.marker + form.before + between.join(each) + form.after


def _check_template(template: Any) -> None:
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(template, prefix="")
    except (ValueError, TypeError) as error:
        raise ValueError(f"the tokenizer's response_template cannot be used: {error}") from error


def _reasoning_of(field: dict[str, Any], usual: ReasoningFormat | None) -> ReasoningFormat | None:
    """Returns the format of a checkpoint's own field."""
    opening, closing = field.get("open"), field.get("close")
    known = (one for one in (usual, *REASONING_FORMATS) if one and one.closing == closing)
    if not isinstance(opening, str) or not isinstance(closing, str):
        return usual
    return next(known, None) or ReasoningFormat(names=(), signs=(), field=field, opening=opening, closing=closing)


def _calls_of(field: dict[str, Any], usual: CallFormat) -> CallFormat | None:
    """Returns a format whose calls a checkpoint's own field can parse."""
    from transformers.utils.chat_parsing import parse_response

    candidates = [usual, *CALL_FORMATS]
    opening, closing = field.get("open"), field.get("close")
    if isinstance(opening, str) and isinstance(closing, str):
        like_hermes = {"marker": opening, "head": HERMES.head.lstrip(), "tail": "}" + closing, "between": opening}
        spelling = Spelling(re.escape(opening), re.escape(closing))
        read = {"start": spelling.opening, "spellings": (spelling,)}
        candidates.append(dataclasses.replace(HERMES, **like_hermes, **read))  # type: ignore[arg-type]
    template = NO_ANCHOR | {"fields": {CALLS_FIELD: field}}
    for form in candidates:
        try:
            message = parse_response(_write(form, [("sample", {"key": "value"})]), template, prefix="")
        except (ValueError, LookupError):
            continue
        if re.search(r'"name": "sample".*\{"key": "value"\}', json.dumps(message)):
            return form
    return None
