"""Between the planner, which sees only numbers, and the scheduler's requests and plans. No JAX."""

from collections.abc import Sequence

import numpy as np

from sdjax.core.scheduling.buckets import Buckets
from sdjax.core.scheduling.cost_model import Load
from sdjax.core.scheduling.plan import Plan
from sdjax.core.scheduling.planner import Choice, Forecast, Planner
from sdjax.core.scheduling.sequence import Request

_USUAL_OUTPUT = 128  # tokens that a request is expected to write, or as many again as it has written
_STALE_WEIGHT = 0.25  # of a request's last draft, when gains are an estimate for a draft that has not been read


class Steering:
    def __init__(self, buckets: Buckets, lookups: bool) -> None:
        limits, self._buckets = buckets.limits, buckets
        lazy = limits.absorbs and not limits.reads_features
        self.planner = Planner(buckets.depths[1:], lookups, lazy, limits.max_decode_tokens, buckets.charged)
        self.choice = Choice(lookups)
        self._scout: Request | None = None
        self._behind: dict[Request, int] = {}  # what the drafter had still to absorb when the step began
        self._usual = np.zeros(limits.nodes)  # the gains of any request's draft

    def begin(self, running: Sequence[Request], joining: Sequence[Request]) -> None:
        """Chooses what the next step drafts."""
        able = (request for request in running if self._buckets.limits.may_absorb(request) and request.params.speculate)
        self._behind = {request: request.lag + request.prefill_left for request in able}
        self._scout = min(self._behind, key=self._behind.__getitem__, default=None)
        lag = self._behind[self._scout] if self._scout else len(joining[0].tokens) if joining else 0
        self.choice = self.planner.choose(len(running) + len(joining), _context(running), lag)

    def is_deep(self, request: Request) -> bool:
        """Whether the drafter that absorbs is to work for this request."""
        self._scout = self._scout or request
        if not self.choice.depth or self.choice.scouting:
            return self.choice.depth > 0 and request is self._scout
        length = len(request.tokens)
        left = min(request.limit - length, max(_USUAL_OUTPUT, length - request.prompt_length))
        return self._behind.get(request, length) <= self.choice.reach * max(1, left)

    def nodes(self, decoding: Sequence[Request], prompt_tokens: int) -> list[int]:
        if not any(request.draft_size for request in decoding):
            return [0] * len(decoding)
        gains = np.stack([self._usual if request.gains is None else request.gains for request in decoding])
        gains *= np.arange(gains.shape[1])[None, :] < np.array([[request.draft_size] for request in decoding])
        return self.planner.share(gains, _context(decoding), prompt_tokens).tolist()

    def read(
        self, plan: Plan, rows: list[int], forecast: np.ndarray | None, seconds: float | None, stale: bool
    ) -> None:
        """Takes a step's time and its drafts. With `stale`, the step that verifies those has been launched already."""
        width, drafts = self._buckets.limits.nodes, []
        self.planner.probe_steps = 3 if stale else 1
        for row, work in zip(rows, plan.work, strict=True):
            if forecast is not None and work.drafts and not (request := work.request).finished:
                one = Forecast(forecast[row, :width], forecast[row, width:-1], int(forecast[row, -1]))
                drafts.append(one)
                before = self._usual if request.gains is None else request.gains
                request.gains = before + _STALE_WEIGHT * (one.gains - before) if stale else one.gains
        if drafts:
            self._usual += _STALE_WEIGHT * (np.mean([one.gains for one in drafts], axis=0) - self._usual)
            self.planner.note(drafts, plan.choice)
        prompt_tokens = sum(work.count for work in plan.work if not work.decodes)
        levels = max((one.levels for one in drafts), default=0)
        self.planner.record(self._load(plan, levels), seconds, prompt_tokens, sum(work.gained for work in plan.work))

    def _load(self, plan: Plan, levels: int) -> Load:
        work, buckets = plan.work, self._buckets
        tokens = buckets.shape_for(plan).tokens if buckets.pays_for_padding else sum(one.count for one in work)
        # A drafter that absorbs the last token has its first level with that.
        later = max(0, levels - 1)
        absorbed = sum(
            min(one.allowance, 1) if one.decodes and one.allowance == one.count else one.allowance for one in work
        )
        return Load(
            tokens,
            sum(one.logits for one in work),
            _context([one.request for one in work if one.decodes]),
            sum(one.drafts for one in work),
            later + (absorbed > 0),
            absorbed + later * sum(one.deep for one in work),
        )


def _context(requests: Sequence[Request]) -> int:
    return sum(len(request.tokens) - request.prefill_left for request in requests)
