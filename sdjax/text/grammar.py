"""Follows a request's output and draft through a grammar that llguidance has compiled."""

import logging
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

_Path = tuple[int, ...]  # The tokens that lead from a draft's root to one of its nodes.


def allow_only(mask: np.ndarray, token: int) -> None:
    """Rewrites a bit mask so that it allows this one token."""
    mask[...] = 0
    mask[token // 32] = 1 << token % 32


class Grammar:
    """A compiled constraint, before any token. Requests share it, so each follows a copy of `start`."""

    def __init__(self, start: Any, tokenizer: Any, eos_ids: Collection[int]) -> None:
        self.start = start
        self.eos_ids = eos_ids
        self.vocab_size = tokenizer.vocab_size
        self._tokenizer = tokenizer
        began = time.thread_time()
        self.allows_drafts = self._can_roll_back()
        self.first_mask_seconds = time.thread_time() - began

    def fill(self, mask: np.ndarray, matcher: Any) -> None:
        """Writes the bit mask of the tokens that the matcher allows next.

        Where only one text can follow, llguidance allows only the first token of the tokenizer's encoding of it.
        That may be an added token such as <think>, which it then refuses as text. Ordinary tokens spell it instead.
        """
        mask[...] = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(mask)]
        if matcher.is_error():  # This ends the request only if its text really comes here.
            mask[...] = 0
        if np.count_nonzero(mask) != 1 or not (forced := matcher.compute_ff_bytes()):
            return
        word = int(mask.argmax())
        token = 32 * word + int(mask[word]).bit_length() - 1
        allow_only(mask, self._as_text(token, forced, matcher))

    def forced_token(self, matcher: Any) -> int | None:
        """Returns the only token that can follow, if there is just one. That is far quicker than a mask."""
        tokens = matcher.compute_ff_tokens()
        return self._as_text(tokens[0], matcher.compute_ff_bytes(), matcher) if tokens else None

    def _as_text(self, token: int, forced: bytes, matcher: Any) -> int:
        """Returns the token, or if the matcher refuses it, the first ordinary token of the forced text."""
        if token not in self.eos_ids and matcher.validate_tokens([token]):
            return token
        return next(iter(self._tokenizer.greedy_tokenize(forced.decode(errors="ignore"))), token)

    def _can_roll_back(self) -> bool:
        """Returns whether llguidance can take tokens back. It cannot if a Lark lexeme has `stop` or `max_tokens`."""
        matcher = self.start.deep_copy()
        mask = np.zeros(-(-self._tokenizer.vocab_size // 32), np.uint32)
        self.fill(mask, matcher)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        return bool(len(allowed) and matcher.consume_token(int(allowed[0])) and matcher.rollback(1))


class GrammarMatcher:
    """One request's place in its grammar. It can always be rebuilt from the request's output."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: Any = None
        self._settled = 0  # The matcher has taken this many tokens of the output.
        self._ahead: _Path = ()  # After those it has taken these, which it may have to take back.
        self._paths: Sequence[_Path] = [()]  # The paths to the root and to each node of the draft on the device.
        self._reached: Collection[_Path] = ()  # Those of them that the grammar allows.

    def note_draft(self, paths: Sequence[_Path]) -> None:
        """Sets the draft for which `fill` makes masks."""
        self._paths = paths

    def allows(self, output: list[int], path: _Path) -> bool:
        """Returns whether the path's last token may be drafted. EOS never is, since no token follows it."""
        is_token = 0 <= path[-1] < self._grammar.vocab_size and path[-1] not in self._grammar.eos_ids
        return is_token and self._seek(output, path[:-1]).validate_tokens([path[-1]]) == 1

    def forced_after(self, output: list[int], path: _Path) -> int | None:
        """Returns the only token that can follow the path, if there is just one."""
        return self._grammar.forced_token(self._seek(output, path))

    def forced_bytes(self, output: list[int], path: _Path) -> bytes:
        """Returns the only text that can follow a path which the grammar allows. It may be empty."""
        if path[-1] in self._grammar.eos_ids or not self._grammar.allows_drafts:
            return b""
        return bytes(self._seek(output, path).compute_ff_bytes())

    def reaches(self, path: _Path) -> bool:
        """Returns whether the last `fill` found that the grammar allows this path."""
        return path in self._reached

    def fill(self, masks: np.ndarray, output: list[int]) -> None:
        """Writes the masks of the root and the first nodes. One that cannot be reached allows everything."""
        masks[...] = 2**32 - 1
        reached: dict[_Path, np.ndarray] = {}
        for node, path in sorted(enumerate(self._paths[: len(masks)]), key=lambda pair: pair[1]):  # Depth first.
            if path and not self._goes_on(reached.get(path[:-1]), path[-1]):
                continue
            matcher = self._seek(output, path)
            self._grammar.fill(masks[node], matcher)
            if not path and matcher.is_error():  # The lines after the first quote the text.
                logger.error("A constraint cannot be followed any further: %s", matcher.get_error().partition("\n")[0])
            reached[path] = masks[node]
        self._reached = set(reached)

    def _goes_on(self, mask: np.ndarray | None, token: int) -> bool:
        """Returns whether a parent's mask allows the token, and the text can go on after it."""
        if mask is None or not 0 <= token < 32 * len(mask) or token in self._grammar.eos_ids:
            return False
        return bool(int(mask[token // 32]) >> token % 32 & 1)

    def _seek(self, output: list[int], path: _Path) -> Any:
        """Returns the matcher, moved to the end of the output and the path. It rolls back only what differs."""
        matcher = self._matcher
        self._matcher = None  # An interrupt must not leave a matcher that is part of the way there.
        if matcher is None or matcher.is_error():
            matcher = self._grammar.start.deep_copy()
            self._settled = 0
            self._ahead = ()
        goal = (*output[self._settled :], *path)
        same = min(len(self._ahead), len(goal))
        while self._ahead[:same] != goal[:same]:
            same -= 1
        if len(self._ahead) > same:
            matcher.rollback(len(self._ahead) - same)
        if goal[same:]:
            matcher.consume_tokens(list(goal[same:]))
        self._settled = len(output)
        self._ahead = path
        self._matcher = matcher
        return matcher
