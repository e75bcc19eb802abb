"""Decides what each step does: continuous batching, with prompt chunks in the room that decodes leave. No JAX."""

import collections
import itertools
import time

from sdjax.cache.allocator import PageAllocator, pages_for
from sdjax.core.scheduling.draft_policy import Steering
from sdjax.core.scheduling.plan import Admission, Limits, Plan, Work
from sdjax.core.scheduling.prefix_cache import PrefixCache
from sdjax.core.scheduling.sequence import Request


class Scheduler:
    """Requests are served in order of arrival. When pages run out, the latest is preempted and later recomputed."""

    def __init__(self, limits: Limits, steering: Steering | None = None) -> None:
        self.limits, self._steering = limits, steering
        self.allocator = PageAllocator(limits.num_pages)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.num_preemptions = 0
        self._prefixes = PrefixCache(self.allocator, limits.page_size)
        self._free_rows = list(reversed(range(limits.rows)))
        self._short_of_pages = False  # for the last request that was to be admitted

    def add(self, request: Request) -> None:
        request.row, request.pages, request.unread = -1, [], 0
        self.waiting.append(request)

    def schedule(self, step_in_flight: bool) -> Plan | None:
        """None if there is nothing to do, or nothing until the step in flight has been read."""
        preemptions = self.num_preemptions
        decoding = self._make_room(step_in_flight)
        if decoding is None:
            return None
        plan, budget = Plan([], []), self.limits.tokens - len(decoding)
        prefilling = [request for request in self.running if request.prefill_left]
        sizes = _shrink(self._draft_sizes(plan, decoding, prefilling), self.limits.max_decode_tokens - len(decoding))
        for request, wanted in zip(decoding, sizes, strict=True):
            nodes = self._fit_draft(request, wanted)
            budget -= nodes
            self._assign(plan, request, 1 + nodes, 1 + nodes, decodes=True)
        while budget:
            if prefilling:
                request = prefilling.pop(0)
            elif self.num_preemptions == preemptions and (admission := self._admit(budget)):
                plan.admitted.append(admission)
                request = admission.request
            else:
                break
            count = min(request.prefill_left, budget)
            request.prefill_left -= count
            budget -= count
            self._assign(plan, request, count, int(not request.prefill_left), decodes=False)
        if self.limits.nodes:
            self._plan_drafter(plan)
        return plan if plan.work else None

    def committed(self, work: Work, length: int) -> None:
        """What `work` sampled has been read back. It made the request this long, before a stop trimmed it."""
        within = length <= min(self.limits.drafting_limit, self.limits.absorbing_limit)
        absorbed = length - work.lag if work.allowance and within else 0
        self._prefixes.offer(work.request, len(work.request.tokens) - 1, absorbed)

    def retire_finished(self) -> None:
        for request in self.running:
            if request.finished:
                self._release(request)
        self.running = [request for request in self.running if request.row >= 0]

    def preempt_all(self) -> None:
        """No step may be in flight."""
        while self.running:
            self._preempt(self.running.pop())

    def _make_room(self, step_in_flight: bool) -> list[Request] | None:
        """The requests that decode in this step, each with a slot for its last token. Drafts get what is left."""
        decoding = []
        for request in self.running:
            if request.prefill_left or len(request.tokens) + (request.unread > 0) >= request.limit:
                continue
            while request.row >= 0 and not self._reserve(request, self._longest(request)):
                if step_in_flight:  # only what has been read back can be recomputed
                    return None
                self._preempt(self.running.pop())
            if request.row >= 0:
                decoding.append(request)
        return decoding

    def _draft_sizes(self, plan: Plan, decoding: list[Request], prefilling: list[Request]) -> list[int]:
        """How many nodes each would verify. Under the planner, this also settles what the step drafts."""
        if self._steering is None or not (self.running or self.waiting):
            return [request.draft_size for request in decoding]
        room = 0 if self._short_of_pages and self.running else len(self._free_rows)
        joining = list(itertools.islice(self.waiting, room))
        self._steering.begin(self.running, joining)
        plan.choice = self._steering.choice
        prompt_tokens = sum(len(one.tokens) for one in joining[:1]) + sum(one.prefill_left for one in prefilling)
        return self._steering.nodes(decoding, min(prompt_tokens, self.limits.tokens - len(decoding)))

    def _fit_draft(self, request: Request, nodes: int) -> int:
        """Reserves slots for the nodes and for drafting after them. If the pool is short, the draft shrinks."""
        if not self._speculates(request):
            return 0
        longest = self._longest(request)
        after = min(longest + nodes + 1, request.limit - 1)
        if self._reserve(request, max(longest + nodes, after + self.limits.scratch)):
            return nodes
        return min(nodes, len(request.pages) * self.limits.page_size - longest)

    def _admit(self, budget: int) -> Admission | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self._free_rows:
            return None
        request, limits = self.waiting[0], self.limits
        shared, drafted = self._prefixes.find(request)
        if limits.reads_features and self._absorbs(request, resting=False):
            del shared[drafted:]
        length, cached = len(request.tokens), len(shared) * limits.page_size
        if length - cached > budget and not limits.chunked:
            return None
        self.allocator.share(shared)
        request.pages, request.registered = shared, (len(shared), drafted)
        self._short_of_pages = not self._reserve(request, length)
        if self._short_of_pages:
            self.allocator.release(shared)
            request.pages = []
            return None
        self._fit_draft(request, 0)
        request.row, request.prefill_left, request.pages_sent = (
            self._free_rows.pop(),
            length - cached,
            len(request.pages),
        )
        request.lag, request.draft_size = (cached - drafted * limits.page_size) * limits.absorbs, 0
        metrics = request.metrics
        if metrics.first_scheduled_time is None:
            metrics.first_scheduled_time, request.num_cached_tokens = time.time(), cached
            metrics.time_in_queue = metrics.first_scheduled_time - metrics.arrival_time
        self.running.append(self.waiting.popleft())
        return Admission(request, cached, drafted * limits.page_size)

    def _assign(self, plan: Plan, request: Request, count: int, logits: int, decodes: bool) -> None:
        scores_prompt = not decodes and request.scores_prompt
        plan.work.append(Work(request, count, logits, decodes, request.pages[request.pages_sent :], scores_prompt))
        request.pages_sent = len(request.pages)
        request.unread += logits
        if not decodes:
            # Each layer writes before it attends, so a later request of this very step can share these pages.
            computed = len(request.tokens) - request.prefill_left
            level = self._absorbs(request, self._resting(len(self.waiting))) and not request.lag
            self._prefixes.offer(request, computed, computed if level else 0)

    def _plan_drafter(self, plan: Plan) -> None:
        """Each request's drafter absorbs what the step commits, and one that rested catches up with what is left."""
        limits, resting = self.limits, self._resting()
        spare = limits.absorb_tokens - sum(work.count + (work.logits and not work.decodes) for work in plan.work)
        for work in plan.work:
            request, new = work.request, work.count + (work.logits and not work.decodes)
            if self._absorbs(request, resting):
                extra = min(request.lag, spare)
                work.allowance, request.lag, spare = new + extra, request.lag - extra, spare - extra
            elif limits.absorbs:
                request.lag = min(request.lag + new, len(request.tokens) + request.unread)
            work.lag = request.lag
            wanted = bool(work.logits) and not resting and self._speculates(request)
            if self._steering:
                work.deep = wanted and work.allowance > 0 and not work.lag and self._steering.is_deep(request)
                work.drafts = work.deep or (wanted and plan.choice.lookups)
            else:
                work.drafts = wanted and (not work.lag or not limits.may_absorb(request))
            request.draft_size = limits.nodes if work.drafts else 0
            if work.allowance and self._longest(request) > len(request.pages) * limits.page_size:
                request.lag += 1  # the newest token may have no slot yet

    def _resting(self, joining: int = 0) -> bool:
        rest_at = self.limits.rest_at
        return rest_at is not None and min(len(self.running) + joining, self.limits.rows) >= rest_at

    def _absorbs(self, request: Request, resting: bool) -> bool:
        if not self.limits.may_absorb(request) or self.limits.reads_features:
            return self.limits.may_absorb(request)
        return not resting and self._speculates(request) and (not self._steering or self._steering.is_deep(request))

    def _speculates(self, request: Request) -> bool:
        within = len(request.tokens) <= self.limits.drafting_limit
        return within and request.params.speculate and request.limit > request.prompt_length + 1

    def _longest(self, request: Request) -> int:
        """The greatest length that it can have on the device and still be running."""
        return min(len(request.tokens) + request.unread, request.limit - 1)

    def _reserve(self, request: Request, slots: int) -> bool:
        missing = pages_for(slots, self.limits.page_size) - len(request.pages)
        if missing <= 0:
            return True
        pages = self.allocator.allocate(missing)
        request.pages += pages or []
        return pages is not None

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)
        self.num_preemptions += 1

    def _release(self, request: Request) -> None:
        self.allocator.release(request.pages)
        self._free_rows.append(request.row)
        request.row, request.pages = -1, []


def _shrink(sizes: list[int], budget: int) -> list[int]:
    """Cuts the largest drafts first, since a draft's last nodes are the least likely to be accepted."""
    if sum(sizes) <= budget:
        return sizes
    shrunk = [0] * len(sizes)
    for served, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shrunk[index] = min(sizes[index], budget // (len(sizes) - served))
        budget -= shrunk[index]
    return shrunk
