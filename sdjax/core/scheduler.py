"""Decides what each step does: continuous batching, with prompt chunks in the room that decodes leave. No JAX."""

import collections
import itertools
import logging
import time
from collections.abc import Collection, Iterable

from sdjax.core.adapter_slots import AdapterSlots
from sdjax.core.kv_cache.manager import KVCacheManager
from sdjax.core.limits import Limits
from sdjax.core.logprobs import logprobs_by_row
from sdjax.core.messages import Finish, SequenceUpdate, Start, TokenLogprobs
from sdjax.core.scheduler_output import Drafting, ImageStretch, NewRow, ScheduledSequence, SchedulerOutput, StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.policy import DraftPolicy
from sdjax.core.speculation.scopes import Scopes

logger = logging.getLogger(__name__)


class Scheduler:
    """Owns the sequences and their rows. `schedule` plans a step, and `take_tokens` takes its result.

    Sequences are served in order of arrival. When pages run out, drafts shrink. Then the latest sequence is preempted,
    and later recomputed.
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
        self.kv_cache = KVCacheManager(self.limits)
        self._adapters = AdapterSlots(self.limits.adapter_slots, patience=self.limits.rows)
        self._scopes = Scopes(self.limits.scopes, self.limits.drafter.serves_one_scope)
        self._free_rows = list(reversed(range(self.limits.rows)))
        self._short_of_pages = False  # The last sequence that was to be admitted found too few.
        # These are the steps that have not been read, each with its sequences. The oldest is first.
        self._in_flight: collections.deque[tuple[SchedulerOutput, list[Sequence]]] = collections.deque()
        self._taken: tuple[SchedulerOutput, list[Sequence]] | None = None  # The policy has yet to learn of this one.

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.waiting[sequence] = None

    def abort(self, ids: Iterable[int]) -> None:
        """Ends these sequences and frees their pages at once. A step in flight runs before any that reuses them."""
        aborted = [self.sequences[one] for one in ids if one in self.sequences]
        for sequence in aborted:
            sequence.finish = Finish("abort")
        self._retire(aborted)

    def stop_drafting(self, ids: Iterable[int]) -> None:
        for one in ids:
            self.sequences[one].speculates = False

    def unconstrain(self, ids: Iterable[int]) -> None:
        """Notes that these sequences need no more masks."""
        for one in ids:
            sequence = self.sequences[one]
            sequence.needs = sequence.needs._replace(constrained=False)

    def preempt_all(self) -> None:
        """Sends every sequence back to the queue, so the device may lose its state. Steps in flight are dropped."""
        self._in_flight.clear()
        while self.running:
            self._preempt_latest()
        self._adapters.forget_all()

    def schedule(self, held: Collection[int] = ()) -> SchedulerOutput | None:
        """Plans a step: a token and a draft for each decoding sequence, and chunks of prompts in the room that is left.

        The sequences with the ids in `held` sit it out. Returns None if there is nothing to do, or nothing until the
        step in flight has been read.
        """
        preemptions = self.num_preemptions
        sequences = self._make_room(held)
        if sequences is None or not self.sequences:
            return None
        prefilling = [sequence for sequence in self.running if sequence.prefill_left and sequence.id not in held]

        sizes = self._draft_sizes(sequences, prefilling)
        scheduled = [
            ScheduledSequence(sequence.id, sequence.row, 1 + nodes, 1 + nodes, True, False, sequence.needs)
            for sequence, nodes in zip(sequences, sizes, strict=True)
        ]
        budget = self.limits.tokens - len(sequences) - sum(sizes)
        admitted = []
        images = []
        while budget:
            if prefilling:
                sequence = prefilling.pop(0)
                if self._shortest_chunk(sequence, sequence.prefilled) > budget:
                    break
            elif self.num_preemptions == preemptions and (new := self._admit(budget, held)):
                admitted.append(new)
                sequence = self.running[-1]
            else:
                break
            start = sequence.prefilled
            chunk = self._next_chunk(sequence, budget)
            if start < sequence.images_end:
                images.append(sequence.stretch(start, sequence.prefilled))
            budget -= chunk.tokens
            scheduled.append(chunk)
            sequences.append(sequence)
        if not scheduled:
            return None

        for sequence, part in zip(sequences, scheduled, strict=True):
            sequence.in_flight += part.logits
        cache_updates = self.kv_cache.take_updates([part.row for part in scheduled])
        drafting = self.policy.assign(sequences, scheduled, len(self.running))
        draft_images = _draft_stretches(sequences, drafting) if self.limits.drafter.sees_images else ()
        draft_limits = self.policy.draft_limits
        plan = SchedulerOutput(admitted, scheduled, cache_updates, drafting, draft_limits, images, draft_images)
        self._in_flight.append((plan, sequences))
        return plan

    def take_tokens(self, output: StepOutput) -> list[SequenceUpdate]:
        """Takes the oldest step's tokens, and returns what each sequence gained.

        It needs no forecast. `learn` has to follow before the next step is planned.
        """
        self._taken = plan, sequences = self._in_flight.popleft()
        logprobs = logprobs_by_row(sequences, plan, output) if output.scored else None
        page_size = self.limits.page_size
        has_draft_model = self.limits.drafter.absorbs
        updates = []
        finished: list[Sequence] = []
        for place, sequence in enumerate(sequences):
            part = plan.scheduled[place]
            sequence.in_flight -= part.logits
            if sequence.finish:  # Under async scheduling, one more step was launched before its end was known.
                continue
            if logprobs and part.scores_prompt:
                _store_prompt_logprobs(sequence, logprobs[part.row])
            if not output.tokens[place]:
                continue
            update = _append_output(sequence, part, place, output, logprobs)
            updates.append(update)
            if sequence.finish:
                finished.append(sequence)

            computed = len(sequence.tokens) - 1
            known_pages = sequence.drafted_pages if has_draft_model else sequence.cached_pages
            if update.tokens and computed // page_size > known_pages:
                length_on_device = len(sequence.tokens) - len(update.tokens) + update.emitted
                draft_computed = self.policy.draft_computed(plan, place, length_on_device)
                self.kv_cache.cache_full_pages(sequence, computed, draft_computed)
        self._retire(finished)
        return updates

    def learn(self, output: StepOutput, seconds: float | None) -> None:
        """Tells the policy of the step whose tokens were taken last, and of its time if that is known."""
        assert self._taken
        (plan, sequences), self._taken = self._taken, None
        next_plan = self._in_flight[0][0] if self._in_flight else None
        self.policy.learn(sequences, plan, output, seconds, next_plan)

    def _make_room(self, held: Collection[int]) -> list[Sequence] | None:
        """Gives each running sequence room for its next token, and returns those that decode in this step.

        Returns None if a sequence has to be preempted while a step is in flight: only what has been read back can be
        recomputed.
        """
        self.kv_cache.free_skipped(self.running)
        decoding: list[Sequence] = []
        for sequence in self.running:
            length = len(sequence.tokens)
            ends_in_flight = sequence.in_flight and length + 1 >= sequence.limit
            if ends_in_flight or sequence.id in held:
                continue
            if length + sequence.in_flight > sequence.room:
                needed = sequence.longest
                if sequence.prefill_left:
                    needed = sequence.prefilled + self._shortest_chunk(sequence, sequence.prefilled)
                while self.kv_cache.allocate(sequence, needed) < needed:
                    if self._in_flight:
                        return None
                    if self._preempt_latest() is sequence:
                        return decoding
            if not sequence.prefill_left:
                decoding.append(sequence)
        return decoding

    def _draft_sizes(self, decoding: list[Sequence], prefilling: list[Sequence]) -> list[int]:
        """Returns how many nodes each sequence verifies. Drafts get the tokens and the pages that decoding leaves."""
        if not self.limits.drafter.nodes:
            return [0] * len(decoding)
        free_rows = 0 if self._short_of_pages and self.running else len(self._free_rows)
        joining = list(itertools.islice(self._admissible(), free_rows))
        self.policy.begin(self.running, joining)

        prompt_tokens = sum(len(one.tokens) for one in joining[:1]) + sum(one.prefill_left for one in prefilling)
        prompt_tokens = min(prompt_tokens, self.limits.tokens - len(decoding))
        wanted = self.policy.nodes_to_verify(decoding, prompt_tokens)
        room = self.limits.max_decode_tokens
        if self.limits.whole_images and (prompts := prefilling or joining):  # Drafts must not keep an image waiting.
            image_tokens = max((len(placed.positions) for placed in prompts[0].given.images), default=0)
            room = max(len(decoding), min(room, self.limits.tokens - image_tokens))
        wanted = _shrink(wanted, room - len(decoding))
        return list(map(self._fit_draft, decoding, wanted))

    def _fit_draft(self, sequence: Sequence, nodes: int) -> int:
        """Makes room for a draft's nodes and for drafting after them. Returns how many nodes have room."""
        drafter = self.limits.drafter
        length = len(sequence.tokens)
        if not sequence.speculates or length > drafter.drafting_limit:
            return 0
        if length + sequence.in_flight + nodes + 1 + drafter.scratch <= sequence.room:
            return nodes
        longest = sequence.longest
        lookahead = min(longest + nodes + 1, sequence.limit - 1) + drafter.scratch
        return self.kv_cache.allocate(sequence, longest + nodes, lookahead) - longest

    def _admissible(self) -> Iterable[Sequence]:
        return self._adapters.admissible(self.waiting) if self.limits.adapter_slots else self.waiting

    def _admit(self, budget: int, held: Collection[int]) -> NewRow | None:
        """Gives the first waiting sequence a row and pages, if there are enough, and adds it to `running`."""
        if not self._free_rows:
            return None
        sequence = next((one for one in self._admissible() if one.id not in held), None)
        if sequence is None or self.kv_cache.should_wait(sequence):
            return None
        hit = self.kv_cache.longest_hit(sequence)
        computed = len(hit.pages) * self.limits.page_size
        prefill = len(sequence.tokens) - computed
        shortest = self._shortest_chunk(sequence, computed) if self.limits.chunked else prefill
        if shortest > budget:
            return None

        sequence.row = self._free_rows[-1]
        self._short_of_pages = not self.kv_cache.admit(sequence, hit, self._shortest_chunk(sequence, computed))
        if self._short_of_pages:
            sequence.row = -1
            return None
        self._free_rows.pop()
        self._reserve_scratch(sequence)
        sequence.prefill_left = prefill
        sequence.draft_prefilled = hit.drafted * self.limits.page_size
        if sequence.scheduled_time is None:
            sequence.scheduled_time = time.time()
            sequence.cached_tokens = computed
        loads_adapter = self._adapters.acquire(sequence, next(iter(self.waiting)))
        begins_scope = self._scopes.acquire(sequence)
        del self.waiting[sequence]
        self.running.append(sequence)
        new = NewRow(
            sequence.given,
            list(sequence.tokens),
            sequence.row,
            self.kv_cache.take_page_table(sequence),
            computed,
            draft_computed=sequence.draft_prefilled,
            scope_index=sequence.scope_index,
            begins_scope=begins_scope,
            adapter_slot=sequence.adapter_slot,
            loads_adapter=loads_adapter,
        )
        self.policy.admit(new)
        return new

    def _reserve_scratch(self, sequence: Sequence) -> None:
        """Makes room, if there is any, for the drafter to write a new sequence's first draft."""
        drafter = self.limits.drafter
        length = len(sequence.tokens)
        if sequence.speculates and length <= drafter.drafting_limit:
            self.kv_cache.allocate(sequence, 0, lookahead=min(length + 1, sequence.limit - 1) + drafter.scratch)

    def _shortest_chunk(self, sequence: Sequence, start: int) -> int:
        """Returns the fewest tokens that a chunk from `start` can have: one, or an image that must stay whole."""
        placed = sequence.image_across(start + 1) if self.limits.whole_images else None
        return placed.end - start if placed else 1

    def _next_chunk(self, sequence: Sequence, budget: int) -> ScheduledSequence:
        """Schedules as much of a sequence's prompt as the budget and the cache allow."""
        length = len(sequence.tokens)
        start = sequence.prefilled
        end = self.kv_cache.allocate_chunk(sequence, min(length, start + budget))
        if self.limits.whole_images and (placed := sequence.image_across(end)):
            end = placed.start
        sequence.prefill_left = length - end

        # Each layer writes before it attends, so a later sequence of this very step can share these pages.
        is_drafted = self.policy.prefills_chunk(sequence, len(self.running) + len(self.waiting))
        self.kv_cache.cache_full_pages(sequence, end, end if is_drafted else 0)
        logits = 0 if sequence.prefill_left else 1
        return ScheduledSequence(
            sequence.id, sequence.row, end - start, logits, False, sequence.scores_prompt, sequence.needs
        )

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
        self.kv_cache.free(sequence)
        self._adapters.release(sequence)
        self._scopes.release(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = -1
        sequence.in_flight = 0


def _draft_stretches(sequences: list[Sequence], drafting: list[Drafting]) -> list[ImageStretch]:
    """Returns the stretches with images that the draft model reads in a step, and notes how far it has come."""
    stretches = []
    for sequence, work in zip(sequences, drafting, strict=True):
        start = sequence.draft_prefilled
        if work.token_budget and start < sequence.images_end:
            sequence.draft_prefilled = min(start + work.token_budget, sequence.prefilled)
            stretches.append(sequence.stretch(start, sequence.draft_prefilled))
    return stretches


def _append_output(
    sequence: Sequence,
    part: ScheduledSequence,
    place: int,
    output: StepOutput,
    logprobs: dict[int, dict[int, TokenLogprobs]] | None,
) -> SequenceUpdate:
    """Appends a step's tokens to a sequence, up to the first stop, and describes them for the front end."""
    tokens = output.tokens[place]
    is_broken = output.broken[place]
    if is_broken:  # Only the last token is. Plain decoding would have written the accepted ones before it too.
        tokens = tokens[:-1]
    start = len(sequence.tokens)
    kept = sequence.append(tokens)
    update = SequenceUpdate(sequence.id, kept, part.decodes, output.nodes[place], output.accepted[place], len(tokens))
    update.corrected = bool(output.corrected and output.corrected[place])

    if is_broken and not sequence.finish:
        sequence.finish = Finish("abort", error=_why_no_token(sequence))
        logger.error("A request was aborted: %s", sequence.finish.error)
    if not sequence.has_reported:
        sequence.has_reported = True
        update.start = Start(sequence.scheduled_time or 0.0, sequence.cached_tokens, sequence.prompt_logprobs)
    if logprobs and part.needs.logprobs is not None:
        update.logprobs = [logprobs[part.row][position] for position in range(start, len(sequence.tokens))]
    if part.needs.traced:
        update.draft = output.records[part.row]
    update.finish = sequence.finish
    return update


def _store_prompt_logprobs(sequence: Sequence, entries: dict[int, TokenLogprobs]) -> None:
    """Stores a chunk's logprobs by position, so that a recomputed one replaces its forerunner."""
    assert sequence.prompt_logprobs is not None
    for position, entry in entries.items():
        if position < sequence.prompt_length:
            sequence.prompt_logprobs[position : position + 1] = [entry]


def _why_no_token(sequence: Sequence) -> str:
    """Words the error of a sequence for which no token could be sampled."""
    given, params = sequence.given, sequence.given.params
    if not (given.grammar or given.thinking_budget or params.allowed_token_ids):
        return "the target's logits are not finite (float16 overflows easily; try bfloat16)"
    names = ("structured_outputs", "thinking_token_budget", "allowed_token_ids", "bad_words")
    causes = [name for name in names if getattr(params, name)]
    if params.min_tokens and not given.grammar:
        causes.append("min_tokens")
    if given.grammar and not params.structured_outputs:
        causes.insert(0, "tools")
    return f"no token is allowed here by its {' and '.join(causes)}"


def _shrink(sizes: list[int], budget: int) -> list[int]:
    """Cuts drafts to a budget, the largest first, since a draft's last nodes are the least likely to be accepted."""
    if sum(sizes) <= budget:
        return sizes
    shrunk = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shrunk[index] = min(sizes[index], budget // (len(sizes) - served))
        budget -= shrunk[index]
    return shrunk
