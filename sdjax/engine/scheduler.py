"""Decides what each step does: continuous batching, with prompt chunks in the room that decodes leave. No JAX."""

import collections
import dataclasses
import time

from sdjax.cache.allocator import PageAllocator, pages_for
from sdjax.engine.request import Request


@dataclasses.dataclass(frozen=True)
class Limits:
    rows: int
    tokens: int  # in one step
    num_pages: int
    page_size: int
    max_model_len: int
    chunked: bool = True
    nodes: int = 0  # in one draft; 0 with no speculation
    scratch: int = 0  # slots past a request's length that its drafter writes
    drafting_limit: int = 0  # the longest request that gets a draft

    @property
    def max_new_pages(self) -> int:
        """What a request can gain in one step: room for the unread step's tokens, this one's, and the next draft."""
        return pages_for(2 * (1 + self.nodes) + self.scratch, self.page_size)


@dataclasses.dataclass(slots=True)
class Work:
    request: Request
    count: int  # the most tokens it has in the batch
    logits: int  # how many of them are sampled from, which also bounds the tokens it gains
    decodes: bool
    new_pages: list[int]


@dataclasses.dataclass
class Plan:
    admitted: list[Request]
    work: list[Work]


class Scheduler:
    """Requests are served in order of arrival. When pages run out, the latest is preempted and later recomputed."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.allocator = PageAllocator(limits.num_pages)
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.num_preemptions = 0
        self._free_rows = list(reversed(range(limits.rows)))

    def add(self, request: Request) -> None:
        request.row, request.pages, request.unread = -1, [], 0
        self.waiting.append(request)

    def retire_finished(self) -> None:
        for request in self.running:
            if request.finished:
                self._release(request)
        self.running = [request for request in self.running if not request.finished]

    def schedule(self, step_in_flight: bool) -> Plan | None:
        """None if there is nothing to do, or nothing until the step in flight has been read."""
        preemptions = self.num_preemptions
        decoding = self._make_room(step_in_flight)
        if decoding is None:
            return None
        plan, budget = Plan([], []), self.limits.tokens - len(decoding)
        for request in decoding:
            nodes = self._fit_draft(request, min(request.draft_size, budget))
            budget -= nodes
            self._assign(plan, request, 1 + nodes, 1 + nodes, decodes=True)
        prefilling = [request for request in self.running if request.prefill_left]
        while budget:
            if prefilling:
                request = prefilling.pop(0)
            elif self.num_preemptions == preemptions and (joined := self._admit(budget)):
                plan.admitted.append(request := joined)
            else:
                break
            count = min(request.prefill_left, budget)
            request.prefill_left -= count
            budget -= count
            self._assign(plan, request, count, int(not request.prefill_left), decodes=False)
        return plan if plan.work else None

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

    def _fit_draft(self, request: Request, nodes: int) -> int:
        """Reserves slots for the nodes and for drafting after them. If the pool is short, the draft shrinks."""
        if not self._drafts(request):
            return 0
        longest = self._longest(request)
        after = min(longest + nodes + 1, request.limit - 1)
        if self._reserve(request, max(longest + nodes, after + self.limits.scratch)):
            return nodes
        return min(nodes, len(request.pages) * self.limits.page_size - longest)

    def _admit(self, budget: int) -> Request | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self._free_rows:
            return None
        request, length = self.waiting[0], len(self.waiting[0].tokens)
        if (length > budget and not self.limits.chunked) or not self._reserve(request, length):
            return None
        self._fit_draft(request, 0)
        request.row, request.prefill_left, request.pages_sent = self._free_rows.pop(), length, len(request.pages)
        metrics = request.metrics
        if metrics.first_scheduled_time is None:
            metrics.first_scheduled_time = time.time()
            metrics.time_in_queue = metrics.first_scheduled_time - metrics.arrival_time
        self.running.append(self.waiting.popleft())
        return request

    def _assign(self, plan: Plan, request: Request, count: int, logits: int, decodes: bool) -> None:
        plan.work.append(Work(request, count, logits, decodes, request.pages[request.pages_sent :]))
        request.pages_sent = len(request.pages)
        request.unread += logits
        request.draft_size = self.limits.nodes

    def _drafts(self, request: Request) -> bool:
        return request.params.speculate and len(request.tokens) <= self.limits.drafting_limit

    def _longest(self, request: Request) -> int:
        """The greatest length that it can have on the device and still be running."""
        return min(len(request.tokens) + request.unread, request.limit - 1)

    def _reserve(self, request: Request, slots: int) -> bool:
        missing = pages_for(slots, self.limits.page_size) - len(request.pages)
        pages = self.allocator.allocate(missing) if missing > 0 else []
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
