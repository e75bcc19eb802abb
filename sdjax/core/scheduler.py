"""Decides what each step does: continuous batching, with prompt chunks in the room that decodes leave. No JAX."""

import collections
import itertools
import logging
import time
from collections.abc import Collection, Iterable

from sdjax.cache.pages import pages_for
from sdjax.core.adapter_slots import AdapterSlots
from sdjax.core.kv_cache.block_pool import PageAllocator
from sdjax.core.kv_cache.full import PrefixCache
from sdjax.core.kv_cache.recurrent import SavedStates
from sdjax.core.kv_cache.sliding import WindowPages
from sdjax.core.limits import Limits
from sdjax.core.logprobs import logprobs_by_row
from sdjax.core.messages import Finish, SequenceUpdate, Start, TokenLogprobs
from sdjax.core.scheduler_output import Admission, ScheduledSequence, SchedulerOutput, StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.policy import DraftPolicy
from sdjax.core.speculation.scopes import Scopes

logger = logging.getLogger(__name__)


class Scheduler:
    """Owns the sequences, their rows and their pages.

    They are served in order of arrival. When pages run out, the latest is preempted and later recomputed.
    """

    def __init__(self, limits: Limits, policy: DraftPolicy) -> None:
        self.limits = limits
        self.policy = policy
        self.num_preemptions = 0
        self.clear()

    def clear(self) -> None:
        """Forgets every sequence and every page."""
        self.sequences: dict[int, Sequence] = {}
        self.waiting: collections.OrderedDict[Sequence, None] = collections.OrderedDict()
        self.running: list[Sequence] = []
        self.allocator = PageAllocator(self.limits.num_pages)
        self.windows = WindowPages(self.limits, self.allocator) if self.limits.window else None
        self._prefixes = PrefixCache(self.allocator, self.limits.page_size, self.windows)
        self._states = SavedStates(self.limits, self._prefixes) if self.limits.saved_states else None
        self._adapters = AdapterSlots(self.limits.adapter_slots, patience=self.limits.rows)
        self._scopes = Scopes(self.limits.scopes, self.limits.drafter.serves_one_scope)
        self._free_rows = list(reversed(range(self.limits.rows)))
        self._new_pages: dict[int, list[int]] = {}  # The device's tables lack these, by row.
        self._short_of_pages = False  # The last sequence that was to be admitted found too few.

    @property
    def cache_usage(self) -> float:
        """The share of the fuller pool that sequences hold."""
        return max(1 - pool.num_free / pool.num_pages for pool in (self.allocator, self.windows) if pool)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.waiting[sequence] = None

    def abort(self, ids: Iterable[int]) -> None:
        """Their pages are free at once: the device runs steps in order, so a step in flight ends before any reuse."""
        aborted = [self.sequences[one] for one in ids if one in self.sequences]
        for sequence in aborted:
            sequence.finish = Finish("abort")
        self._retire(aborted)

    def stop_drafting(self, ids: Iterable[int]) -> None:
        for one in ids:
            self.sequences[one].speculates = False

    def unconstrain(self, ids: Iterable[int]) -> None:
        for one in ids:
            self.sequences[one].constrained = False

    def preempt_all(self) -> None:
        """The step in flight, if there is one, must never be read. The device may then lose its state."""
        while self.running:
            self._preempt_latest()
        self._adapters.forget_all()

    def forget_prefixes(self) -> None:
        self.allocator.forget_all()
        if self._states:
            self._states.forget_all()

    def schedule(self, step_in_flight: bool, held: Collection[int] = ()) -> SchedulerOutput | None:
        """Returns None if there is nothing to do, or nothing until the step in flight has been read.

        The sequences with the ids in `held` sit this step out.
        """
        preemptions = self.num_preemptions
        decoding = self._make_room(step_in_flight, held)
        if decoding is None or not self.sequences:
            return None
        prefilling = [sequence for sequence in self.running if sequence.prefill_left and sequence.id not in held]

        sizes = self._draft_sizes(decoding, prefilling)
        work = [
            ScheduledSequence(sequence, sequence.row, 1 + nodes, 1 + nodes, True, False)
            for sequence, nodes in zip(decoding, sizes, strict=True)
        ]
        budget = self.limits.tokens - len(decoding) - sum(sizes)
        admitted = []
        while budget:
            if prefilling:
                sequence = prefilling.pop(0)
            elif self.num_preemptions == preemptions and (admission := self._admit(budget, held)):
                admitted.append(admission)
                sequence = admission.sequence
            else:
                break
            work.append(self._next_chunk(sequence, budget))
            budget -= work[-1].tokens
        if not work:
            return None

        for one in work:
            one.sequence.in_flight += one.logits
        new_pages = [(one.row, self._new_pages.pop(one.row)) for one in work if one.row in self._new_pages]
        drafting = self.policy.assign(work, len(self.running))
        window_table = self.windows.take_unsent() if self.windows else ()
        copies = self._states.take_copies() if self._states else ((), ())
        return SchedulerOutput(admitted, work, new_pages, drafting, self.policy.decision, window_table, *copies)

    def update(self, plan: SchedulerOutput, output: StepOutput) -> list[SequenceUpdate]:
        """Gives each sequence the tokens that the step sampled for it."""
        logprobs = logprobs_by_row(plan, output) if output.scored else None
        page_size = self.limits.page_size
        absorbs = self.limits.drafter.absorbs
        updates = []
        finished = []
        results = zip(itertools.count(), plan.work, output.tokens, output.nodes, output.accepted, output.broken)
        for place, work, tokens, nodes, accepted, broken in results:
            sequence = work.sequence
            sequence.in_flight -= work.logits
            if sequence.finish:  # Under run-ahead, one more step was launched before its end was known.
                continue
            if logprobs and work.scores_prompt:
                _store_prompt_logprobs(sequence, logprobs[work.row])
            if not tokens:
                continue
            if broken:  # Only the last token is. Plain decoding would have written the accepted ones before it too.
                tokens = tokens[:-1]

            before = len(sequence.tokens)
            update = SequenceUpdate(sequence.id, sequence.append(tokens), work.decodes, nodes, accepted, len(tokens))
            if broken and not sequence.finish:
                sequence.finish = Finish("abort", error=_why_no_token(sequence))
                logger.error("A request was aborted: %s", sequence.finish.error)
            if not sequence.has_reported:
                sequence.has_reported = True
                update.start = Start(sequence.scheduled_time or 0.0, sequence.cached_tokens, sequence.prompt_logprobs)
            if sequence.has_logprobs and logprobs:
                update.logprobs = [logprobs[work.row][position] for position in range(before, len(sequence.tokens))]
            if sequence.traced:
                update.draft = output.records[work.row]
            if sequence.finish:
                update.finish = sequence.finish
                finished.append(sequence)
            updates.append(update)

            computed = len(sequence.tokens) - 1
            if tokens and computed // page_size > (sequence.drafted_pages if absorbs else sequence.offered_pages):
                absorbed = self.policy.absorbed(plan, place, before + len(tokens))
                self._prefixes.offer(sequence, computed, absorbed)
        self._retire(finished)
        return updates

    def _make_room(self, step_in_flight: bool, held: Collection[int]) -> list[Sequence] | None:
        """Returns the sequences that decode in this step, each with a slot for its last token."""
        if self.windows and not self._make_room_in_windows(self.windows, step_in_flight):
            return None
        decoding: list[Sequence] = []
        for sequence in self.running:
            length = len(sequence.tokens)
            ends_in_flight = sequence.in_flight and length + 1 >= sequence.limit
            if sequence.prefill_left or ends_in_flight or sequence.id in held:
                continue
            while length + sequence.in_flight > sequence.slots and not self._reserve(sequence, sequence.longest):
                if step_in_flight:  # Only what has been read back can be recomputed.
                    return None
                if self._preempt_latest() is sequence:
                    return decoding
            decoding.append(sequence)
        return decoding

    def _make_room_in_windows(self, windows: WindowPages, step_in_flight: bool) -> bool:
        """Gives each sequence a window page for its next token. Returns False if that has to wait for a read."""
        for sequence in self.running:
            windows.slide(sequence, len(sequence.tokens) - max(1, sequence.prefill_left))
        for sequence in self.running:
            needed = len(sequence.tokens) - sequence.prefill_left + 1 if sequence.prefill_left else sequence.longest
            while not self._reserve(sequence, needed) or windows.cover(sequence, needed) < needed:
                if step_in_flight:
                    return False
                if self._preempt_latest() is sequence:
                    return True
        return True

    def _draft_sizes(self, decoding: list[Sequence], prefilling: list[Sequence]) -> list[int]:
        """Returns how many nodes each verifies. Drafts get the tokens and the pages that decoding leaves."""
        if not self.limits.drafter.nodes:
            return [0] * len(decoding)
        room = 0 if self._short_of_pages and self.running else len(self._free_rows)
        joining = list(itertools.islice(self._admissible(), room))
        prompt_tokens = sum(len(one.tokens) for one in joining[:1]) + sum(one.prefill_left for one in prefilling)
        self.policy.begin(self.running, joining, others_wait=len(self.waiting) > len(joining))
        wanted = self.policy.nodes_to_verify(decoding, min(prompt_tokens, self.limits.tokens - len(decoding)))
        wanted = _shrink(wanted, self.limits.max_decode_tokens - len(decoding))
        sizes = list(map(self._fit_draft, decoding, wanted))
        if not self.windows:
            return sizes
        pairs = zip(decoding, sizes, strict=True)
        return [self.windows.cover(one, one.longest + nodes) - one.longest for one, nodes in pairs]

    def _fit_draft(self, sequence: Sequence, nodes: int) -> int:
        """Reserves slots for the nodes and for drafting after them. If the pool is short, the draft shrinks."""
        drafter = self.limits.drafter
        length = len(sequence.tokens)
        if not sequence.speculates or length > drafter.drafting_limit:
            return 0
        if length + sequence.in_flight + nodes + 1 + drafter.scratch <= sequence.slots:
            return nodes
        longest = sequence.longest
        longest_after = min(longest + nodes + 1, sequence.limit - 1)
        if self._reserve(sequence, max(longest + nodes, longest_after + drafter.scratch)):
            return nodes
        return min(nodes, sequence.slots - longest)

    def _admissible(self) -> Iterable[Sequence]:
        return self._adapters.admissible(self.waiting) if self.limits.adapter_slots else self.waiting

    def _admit(self, budget: int, held: Collection[int]) -> Admission | None:
        """Gives the first waiting sequence a row and pages, if there are enough."""
        sequence = next((one for one in self._admissible() if one.id not in held), None) if self._free_rows else None
        if sequence is None:
            return None
        if self._states and self._states.is_worth_a_wait(sequence):
            return None
        length = len(sequence.tokens)
        shared, drafted = self._prefixes.find(sequence)
        if self.limits.drafter.reads_features and self.limits.drafter.may_absorb(length):
            del shared[drafted:]  # Its features exist only while the target computes a token.
        matched = len(shared)
        if self.windows:
            del shared[self.windows.usable_prefix(shared) :]
        if self._states:
            del shared[self._states.usable_prefix(sequence, len(shared)) :]
        drafted = min(drafted, len(shared)) if self.limits.drafter.shares_prefixes else 0
        cached = len(shared) * self.limits.page_size
        if length - cached > budget and not self.limits.chunked:
            return None

        self.allocator.share(shared)
        sequence.pages = list(shared)
        sequence.slots = cached
        has_room = self._reserve(sequence, length) and (not self.windows or self.windows.admit(sequence, cached))
        self._short_of_pages = not has_room
        if self._short_of_pages:
            self.allocator.release(sequence.pages)
            sequence.pages = []
            sequence.slots = 0
            return None
        self._fit_draft(sequence, 0)

        sequence.row = self._free_rows.pop()
        if self._states:
            self._states.admit(sequence, len(shared), matched)
        sequence.prefill_left = length - cached
        sequence.offered_pages = len(shared)
        sequence.drafted_pages = drafted
        if sequence.scheduled_time is None:
            sequence.scheduled_time = time.time()
            sequence.cached_tokens = cached
        loads_adapter = self._adapters.acquire(sequence, next(iter(self.waiting)))
        begins_scope = self._scopes.acquire(sequence)
        del self.waiting[sequence]
        self.running.append(sequence)
        admission = Admission(sequence, cached, drafted * self.limits.page_size, loads_adapter, begins_scope)
        self.policy.admit(admission)
        return admission

    def _next_chunk(self, sequence: Sequence, budget: int) -> ScheduledSequence:
        count = min(sequence.prefill_left, budget)
        start = len(sequence.tokens) - sequence.prefill_left
        if self.windows:
            count = self.windows.cover(sequence, start + count) - start
        if self._states:
            count = self._states.chunk_end(sequence, start + count) - start
        sequence.prefill_left -= count
        # Each layer writes before it attends, so a later sequence of this very step can share these pages.
        computed = len(sequence.tokens) - sequence.prefill_left
        is_absorbed = self.policy.absorbs_chunk(sequence, len(self.running) + len(self.waiting))
        self._prefixes.offer(sequence, computed, computed if is_absorbed else 0)
        logits = 0 if sequence.prefill_left else 1
        return ScheduledSequence(sequence, sequence.row, count, logits, False, sequence.scores_prompt)

    def _reserve(self, sequence: Sequence, slots: int) -> bool:
        missing = pages_for(slots, self.limits.page_size) - len(sequence.pages)
        if missing <= 0:
            return True
        pages = self.allocator.allocate(missing)
        if pages is None:
            return False
        sequence.pages += pages
        sequence.slots += missing * self.limits.page_size
        if sequence.row >= 0:  # An admission carries its pages itself.
            self._new_pages.setdefault(sequence.row, []).extend(pages)
        return True

    def _preempt_latest(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.num_preemptions += 1
        return sequence

    def _retire(self, finished: list[Sequence]) -> None:
        for sequence in finished:
            del self.sequences[sequence.id]
            if sequence.row >= 0:
                self._release(sequence)
            else:
                del self.waiting[sequence]
        if finished:
            self.running = [sequence for sequence in self.running if not sequence.finish]

    def _release(self, sequence: Sequence) -> None:
        if self.windows:
            self.windows.release(sequence)
        if self._states:
            self._states.release(sequence)
        self._adapters.release(sequence)
        self._scopes.release(sequence)
        self.allocator.release(sequence.pages)
        self._free_rows.append(sequence.row)
        self._new_pages.pop(sequence.row, None)
        sequence.row = -1
        sequence.pages = []
        sequence.slots = 0
        sequence.in_flight = 0


def _store_prompt_logprobs(sequence: Sequence, entries: dict[int, TokenLogprobs]) -> None:
    """Entries are placed by position, so a recomputed one replaces its forerunner."""
    assert sequence.prompt_logprobs is not None
    for position, entry in entries.items():
        if position < sequence.prompt_length:
            sequence.prompt_logprobs[position : position + 1] = [entry]


def _why_no_token(sequence: Sequence) -> str:
    """Only a grammar or a list of allowed tokens can leave none."""
    given, params = sequence.given, sequence.given.params
    if not (given.grammar or given.thinking_budget or params.allowed_token_ids):
        return "the target's logits are not finite (float16 overflows easily; try bfloat16)"
    names = ("structured_outputs", "thinking_token_budget", "allowed_token_ids", "bad_words", "min_tokens")
    causes = [name for name in names if getattr(params, name)]
    if given.grammar and not params.structured_outputs:
        causes.insert(0, "tools")
    return f"no token is allowed here by its {' and '.join(causes)}"


def _shrink(sizes: list[int], budget: int) -> list[int]:
    """Cuts the largest drafts first, since a draft's last nodes are the least likely to be accepted."""
    if sum(sizes) <= budget:
        return sizes
    shrunk = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shrunk[index] = min(sizes[index], budget // (len(sizes) - served))
        budget -= shrunk[index]
    return shrunk
