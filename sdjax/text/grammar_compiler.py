"""Compiles constraints in the background, and keeps the latest.

llguidance's time can grow with the square of a constraint's size, and it cannot be interrupted. So large constraints
have a thread of their own, where they delay only each other. The end of the process does not wait for it.
"""

import collections
import functools
import importlib
import json
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from sdjax._checks import note_no_effect
from sdjax.structured import StructuredOutputsParams
from sdjax.text.grammar import Grammar

_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"  # Unbounded, a small model may write nothing else.
_LARGE_CHARACTERS = 2**13
_KEPT_GRAMMARS = 32
# llguidance follows references by recursion, so a long chain of them would overflow an ordinary stack.
# Only the part that is used takes memory.
_STACK_BYTES = 2**30 - 2**20
_STARTING = threading.Lock()  # The stack size is a setting of the whole process.


class Source(NamedTuple):
    """All that decides a grammar."""

    kind: str  # "json", "regex", "lark", or "grammar" for either Lark or GBNF
    text: str
    whitespace: str | None = None  # A regex for what may stand between the parts of JSON.

    @classmethod
    def of(cls, wanted: StructuredOutputsParams) -> "Source":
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
        return len(self.text) + len(self.whitespace or "") > _LARGE_CHARACTERS


class GrammarCompiler:
    """Compiles constraints for one model. It may be called from several threads."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._eos_ids = sorted(token for token in eos_ids if token < vocab_size)
        if not self._eos_ids:
            raise ValueError("structured_outputs needs a model that has an EOS token")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("structured_outputs needs a tokenizer of the `tokenizers` library")
        try:
            self._library: Any = importlib.import_module("llguidance")
        except ImportError as error:
            raise ValueError("structured_outputs needs llguidance; install sdjax's `structured` extra") from error
        size = max(vocab_size, len(tokenizer))
        self._tokenizer = self._library.LLTokenizer(tokenizer.backend_tokenizer.to_str(), size, self._eos_ids)
        self._small = _Queue()
        self._large = _Queue()
        self._lock = threading.Lock()
        self._kept: dict[Source, Grammar] = {}  # The one used last comes last.

    def submit(self, source: Source) -> Future[Grammar]:
        """Cancelling the future saves the work if it has not begun."""
        future: Future[Grammar] = Future()
        if grammar := self._find(source):
            future.set_result(grammar)
        else:
            queue = self._large if source.is_large else self._small
            queue.put(functools.partial(self._fulfil, future, source))
        return future

    def _fulfil(self, future: Future[Grammar], source: Source) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            grammar = self._find(source) or self._compile(source)  # An equal one may have stood before it.
        except BaseException as error:  # A panic in llguidance is no Exception.
            future.set_exception(error)
            return
        with self._lock:
            self._kept[source] = grammar
            if len(self._kept) > _KEPT_GRAMMARS:
                del self._kept[next(iter(self._kept))]
        future.set_result(grammar)

    def _find(self, source: Source) -> Grammar | None:
        with self._lock:
            if source in self._kept:
                self._kept[source] = self._kept.pop(source)
            return self._kept.get(source)

    def _compile(self, source: Source) -> Grammar:
        try:
            matcher = self._library.LLMatcher(self._tokenizer, self._translate(source), log_level=0)
            matcher.compute_bitmask()
        except ValueError as error:
            raise ValueError(f"structured_outputs cannot be used: {str(error)[:500]}") from error
        if matcher.is_error():
            raise ValueError(f"structured_outputs cannot be used: {matcher.get_error()[:500].strip()}")
        return Grammar(matcher, self._tokenizer, self._eos_ids)

    def _translate(self, source: Source) -> str:
        if source.kind == "lark":
            return source.text
        if source.kind != "json":
            return self._library.grammar_from(source.kind, source.text)
        spacing = {"whitespace_pattern": source.whitespace} if source.whitespace else {"whitespace_flexible": False}
        return self._library.LLMatcher.grammar_from_json_schema(source.text, defaults=spacing)


class _Queue:
    """Runs tasks in order, on a thread that lives while there are any. A ThreadPoolExecutor's is joined at exit."""

    def __init__(self) -> None:
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()  # The first is the one that runs.
        self._lock = threading.Lock()

    def put(self, task: Callable[[], None]) -> None:
        with self._lock:
            if not self._tasks:
                self._start_thread()
            self._tasks.append(task)

    def _start_thread(self) -> None:
        with _STARTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                threading.Thread(target=self._run, name="sdjax-grammars", daemon=True).start()
            finally:
                threading.stack_size(usual)

    def _run(self) -> None:
        with self._lock:
            task = self._tasks[0] if self._tasks else None
        while task:
            task()
            with self._lock:
                self._tasks.popleft()
                task = self._tasks[0] if self._tasks else None
