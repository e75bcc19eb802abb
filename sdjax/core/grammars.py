"""Follows the constrained sequences in their grammars, thinking budgets and bad words, and makes their masks.

A mask usually takes well under a millisecond, and is made while the target runs. An ambiguous grammar can take a
thousand times as long. Such a sequence gets no more drafts, its masks are made on another thread, and it sits steps
out until each is ready. So its cost is its own.
"""

import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Iterable, Iterator

import numpy as np

from sdjax.core.scheduler_output import NewDrafts, SchedulerOutput
from sdjax.core.sequence import Sequence
from sdjax.text.background import Background
from sdjax.text.bad_words import WordFilter
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.ending import Ending
from sdjax.text.grammar import Grammar, GrammarMatcher, allow_only

_Path = tuple[int, ...]

_SLOW_MASK = 0.005  # Masks may take this many seconds each, on average.
_GRACE = 0.03  # A sequence may overrun that by this many seconds. A grammar's first masks fill its caches.
_FEW_CHOICES = 256  # Where a grammar allows at most this many tokens, it is asked what each commits the text to.


class Constraint:
    """A sequence's grammar, thinking budget and bad words. Paths go on from `output`."""

    def __init__(self, sequence: Sequence, grammar: Grammar | None, vocabulary: Vocabulary) -> None:
        self.sequence = sequence
        self.output = sequence.output
        self.overrun = max(0.0, grammar.first_mask_seconds - _GRACE) if grammar else 0.0
        self.mask: concurrent.futures.Future[np.ndarray] | None = None  # A slow one's next mask is made here.
        self._matcher = GrammarMatcher(grammar) if grammar else None
        given = sequence.given
        self._budget = given.thinking_budget
        self._words = WordFilter(given.bad_words, vocabulary) if given.bad_words else None
        self._vocabulary = vocabulary
        self._ending = Ending(given.params, given.eos_ids, given.stop_ids) if grammar else None

    @property
    def is_slow(self) -> bool:
        """Whether its masks take too long to be made within a step."""
        return self.overrun > _GRACE

    @property
    def has_ended(self) -> bool:
        """Whether all further tokens are free."""
        if self._matcher or self._words:
            return False
        return not self._budget or self._budget.is_settled(self.output, self._vocabulary)

    @contextlib.contextmanager
    def charged(self, masks: int) -> Iterator[None]:
        """Brings the constraint up to date, and charges it for time beyond what this many masks may take.

        Only the thread's own time counts, so a busy machine makes no grammar slow.
        """
        began = time.thread_time()
        self.output = self.sequence.output
        yield
        self.overrun = max(0.0, self.overrun + time.thread_time() - began - masks * _SLOW_MASK)

    def allows(self, path: _Path) -> bool:
        """Returns whether the path's last token may follow those before it."""
        words = self._words
        if words and words.is_spoiled(words.tail(self.output, path[:-1]) + words.spelling(path[-1])):
            return False
        return self._matcher.allows(self.output, path) if self._matcher else True

    def forced_after(self, path: _Path) -> int | None:
        """Returns the only token that may follow the path, or None if there are several."""
        closing = self._closing_after(path)
        return self._matcher.forced_after(self.output, path) if closing is None and self._matcher else closing

    def masks(self, paths: list[_Path], words: int) -> np.ndarray:
        """Returns a mask of `words` words for each path, with a bit for each token that may follow it."""
        masks = np.full((len(paths), words), 2**32 - 1, np.uint32)
        if self._matcher:
            self._matcher.note_draft(paths)
            self._matcher.fill(masks, self.output)
        for mask, path in zip(masks, paths, strict=True):
            if (closing := self._closing_after(path)) is not None:
                allow_only(mask, closing)
            elif self._words:
                self._ban_words(self._words, mask, path)
            if self._ending:
                self._ending.put_off(mask, len(self.output) + len(path))
        return masks

    def _ban_words(self, words: WordFilter, mask: np.ndarray, path: _Path) -> None:
        """Clears the tokens that would complete a bad word.

        Where the grammar leaves few choices, it also clears those after which the grammar would force one.
        """
        tail = words.tail(self.output, path)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)
        allowed &= words.allowed_after(tail, len(allowed))
        if self._matcher and self._matcher.reaches(path) and np.count_nonzero(allowed) <= _FEW_CHOICES:
            for token in np.flatnonzero(allowed).tolist():
                forced = self._matcher.forced_bytes(self.output, (*path, token))
                allowed[token] = not words.is_spoiled(tail + words.spelling(token) + forced)
        mask[...] = np.packbits(allowed, bitorder="little").view(np.uint32)

    def _closing_after(self, path: _Path) -> int | None:
        """Returns the token that the thinking budget forces after the path, if it has run out."""
        if not self._budget or len(self.output) + len(path) < self._budget.tokens or min(path, default=0) < 0:
            return None
        return self._budget.forced_token([*self.output, *path], self._vocabulary)


class Grammars:
    """The constraints of a core's sequences. It is false while there are none."""

    def __init__(self, mask_words: int) -> None:
        self._mask_words = mask_words
        self._constraints: dict[int, Constraint] = {}
        self._background = Background()

    def __bool__(self) -> bool:
        return bool(self._constraints)

    def add(self, constraint: Constraint) -> None:
        self._constraints[constraint.sequence.id] = constraint

    def of(self, sequence_id: int) -> Constraint | None:
        return self._constraints.get(sequence_id)

    def remove(self, ids: Iterable[int]) -> None:
        for one in ids:
            constraint = self._constraints.pop(one, None)
            if constraint and constraint.mask:
                constraint.mask.cancel()

    def clear(self) -> None:
        self.remove(list(self._constraints))

    def slow_ids(self) -> list[int]:
        return [one for one, constraint in self._constraints.items() if constraint.is_slow]

    def ended_ids(self) -> list[int]:
        return [one for one, constraint in self._constraints.items() if constraint.has_ended]

    def start_slow_masks(self) -> set[int]:
        """Starts each slow sequence's next mask in the background. Returns the ids of those that are not ready."""
        unready = set()
        for one in self.slow_ids():
            constraint = self._constraints[one]
            if constraint.mask is None and not constraint.sequence.in_flight:
                constraint.output = constraint.sequence.output
                constraint.mask = self._background.submit(functools.partial(constraint.masks, [()], self._mask_words))
            if constraint.mask is None or not constraint.mask.done():
                unready.add(one)
        return unready

    def wait_for_any(self, ids: Iterable[int], seconds: float) -> None:
        """Waits at most this long for a mask of one of these sequences."""
        masks = [mask for one in ids if (mask := self._constraints[one].mask)]
        concurrent.futures.wait(masks, seconds, concurrent.futures.FIRST_COMPLETED)

    def are_needed_for(self, plan: SchedulerOutput) -> bool:
        """Returns whether the step samples for a constrained sequence."""
        return bool(self._constraints) and any(work.logits and work.id in self._constraints for work in plan.scheduled)

    def masks(self, plan: SchedulerOutput, drafts: NewDrafts | None) -> dict[int, np.ndarray]:
        """Returns, by row, the masks of the root and of the nodes that the step verifies."""
        masks = {}
        for work in plan.scheduled:
            constraint = self._constraints.get(work.id)
            if constraint is None or not work.logits:
                continue
            if constraint.mask:
                masks[work.row] = constraint.mask.result()
                constraint.mask = None
                continue
            paths: list[_Path] = drafts.of(work.row).paths()[: work.logits] if drafts else [()]
            with constraint.charged(len(paths)):
                masks[work.row] = constraint.masks(paths, self._mask_words)
        return masks
