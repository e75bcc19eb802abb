"""Compiles constraints in the background, and keeps the latest.

llguidance's time can grow with the square of a constraint's size, and it cannot be interrupted. So large constraints
have a thread of their own, where they delay only each other.
"""

import contextlib
import functools
import importlib
import json
import re
import threading
import weakref
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

import cachetools

from sdjax._utils.checks import note_no_effect
from sdjax.structured import StructuredOutputsParams
from sdjax.text.background import Background
from sdjax.text.grammar import Grammar
from sdjax.text.schema.scalars import check_step
from sdjax.text.schema.writer import answer_grammar

ANSWER = "@answer"
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"  # Unbounded, a small model may write nothing else.
_LARGE_CHARACTERS = 2**13
_KEPT_GRAMMARS = 32
_ADVICE = re.compile(r"either increase limits\..*|fuel exhausted.*")  # sdjax does not offer those settings.


class GrammarSource(NamedTuple):
    """A grammar before it is compiled, as plain data. Equal sources share one compiled grammar."""

    kind: str  # "json", "regex", "lark", "grammar" for either Lark or GBNF, or "none" if there is only a frame
    text: str
    whitespace: str | None = None  # A regex for what may stand between the parts of JSON.
    frame: str = ""  # A Lark grammar for a whole reply, in which ANSWER stands for the constraint.

    @classmethod
    def framed(cls, frame: str, answer: "GrammarSource | None") -> "GrammarSource":
        """Returns the source of a whole reply, whose answer follows the given constraint, if there is one."""
        return (answer or cls("none", ""))._replace(frame=frame)

    @classmethod
    def of(cls, wanted: StructuredOutputsParams) -> "GrammarSource":
        """Returns the source that a request's `structured_outputs` describes."""
        if wanted.json is not None or wanted.json_object:
            whitespace = None if wanted.disable_any_whitespace else wanted.whitespace_pattern or _WHITESPACE
            return cls("json", wanted.schema(), whitespace)
        unused = {name: getattr(wanted, name) or None for name in ("disable_any_whitespace", "whitespace_pattern")}
        note_no_effect(unused, "unless the output is JSON")
        if wanted.regex is not None:
            return cls("regex", wanted.regex)
        if wanted.choice is not None:
            return cls("lark", "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in wanted.choice))
        assert wanted.grammar is not None
        return cls("grammar", wanted.grammar)

    @property
    def is_large(self) -> bool:
        return len(self.text) + len(self.whitespace or "") + len(self.frame) > _LARGE_CHARACTERS


class GrammarCompiler:
    """Compiles constraints for one model. It may be called from several threads."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._given_tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(token for token in eos_ids if token < vocab_size)
        self._small = Background()
        self._large = Background()
        self._lock = threading.Lock()
        self._recent = cachetools.LRUCache[GrammarSource, Grammar](_KEPT_GRAMMARS)  # It keeps these in use.
        # The front end holds a request's grammar, so the core finds it here however many have come since.
        self._in_use: weakref.WeakValueDictionary[GrammarSource, Grammar] = weakref.WeakValueDictionary()

    def submit(self, source: GrammarSource) -> Future[Grammar]:
        """Returns a future of the compiled grammar. Cancelling it saves the work if that has not begun."""
        if grammar := self._find(source):
            future: Future[Grammar] = Future()
            future.set_result(grammar)
            return future
        thread = self._large if source.is_large else self._small
        # An equal one may stand before it in the queue.
        return thread.submit(lambda: self._find(source) or self._compile(source))

    def _find(self, source: GrammarSource) -> Grammar | None:
        with self._lock:
            if grammar := self._in_use.get(source):
                self._recent[source] = grammar
            return grammar

    @functools.cached_property
    def _library(self) -> Any:
        try:
            return importlib.import_module("llguidance")
        except ImportError as error:
            raise ValueError(
                "structured_outputs and tool_choice need llguidance; install sdjax's `structured` extra"
            ) from error

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """llguidance's tokenizer. Making it reads the whole vocabulary, so that waits for the first constraint."""
        given = self._given_tokenizer
        if not self._eos_ids:
            raise ValueError("structured_outputs needs a model that has an EOS token")
        if not hasattr(given, "backend_tokenizer"):
            raise ValueError("structured_outputs needs a tokenizer of the `tokenizers` library")
        size = max(self._vocab_size, len(given))
        return self._library.LLTokenizer(given.backend_tokenizer.to_str(), size, self._eos_ids)

    def _compile(self, source: GrammarSource) -> Grammar:
        tokenizer = self._tokenizer
        noun = "structured_outputs"
        if source.frame:
            noun = "tools" if source.kind == "none" else "structured_outputs or tools"
        try:
            matcher = self._start(source)
        except ValueError as error:
            raise ValueError(f"{noun} cannot be used: {_cause(str(error), source)}") from error
        grammar = Grammar(matcher, tokenizer, self._eos_ids)
        with self._lock:
            self._recent[source] = self._in_use[source] = grammar
        return grammar

    def _start(self, source: GrammarSource) -> Any:
        """Returns a matcher at the start of the grammar.

        llguidance compiles most schemas itself, and does so without holding the GIL. It refuses those that it cannot
        enforce, and their grammars are written here.
        """
        if source.kind != "json":
            return self._matcher(source)
        has_dead_end = False

        def checked(part: dict[str, Any]) -> Any:
            # If its patterns match only listed keys, llguidance allows a comma that no key can follow.
            nonlocal has_dead_end
            has_dead_end |= (
                part.get("additionalProperties") is False and {"properties", "patternProperties"} <= part.keys()
            )
            return check_step(part)

        schema = json.loads(source.text, object_hook=checked)
        if not has_dead_end:
            with contextlib.suppress(ValueError):
                return self._matcher(source)
        return self._matcher(source._replace(kind="lark", text=answer_grammar(schema, source.whitespace)))

    def _matcher(self, source: GrammarSource) -> Any:
        matcher = self._library.LLMatcher(self._tokenizer, self._translate(source), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _translate(self, source: GrammarSource) -> str:
        """Returns the source in llguidance's own format, with its constraint inside its frame."""
        if source.kind == "none":
            return source.frame
        answer = self._translate_constraint(source)
        if not source.frame:
            return answer
        is_json = answer.lstrip().startswith("{")
        first, *others = json.loads(answer)["grammars"] if is_json else [{"lark_grammar": answer}]
        grammars = [{"lark_grammar": source.frame}, first | {"name": ANSWER.removeprefix("@")}, *others]
        return json.dumps({"grammars": grammars})

    def _translate_constraint(self, source: GrammarSource) -> str:
        if source.kind == "lark":
            return source.text
        if source.kind != "json":
            return self._library.grammar_from(source.kind, source.text)
        spacing = {"whitespace_pattern": source.whitespace} if source.whitespace else {"whitespace_flexible": False}
        return self._library.LLMatcher.grammar_from_json_schema(source.text, defaults=spacing)


def _cause(error: str, source: GrammarSource) -> str:
    """Returns llguidance's error, cut short, and without the quoted lines of a grammar that the user did not write."""
    error = error.partition("\n<state>")[0]
    error = _ADVICE.sub("it is too complex for llguidance's lexer", error)
    if source.kind in ("none", "json"):
        error = "\n".join(line for line in error.splitlines() if not re.match(r"\s*\d* *\|", line))
    return error[:500].strip()
