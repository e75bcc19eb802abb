"""Decides which drafters run, and how many of their nodes the target verifies.

**The objective** is tokens a second. A step is expected to yield one token for each request, plus the acceptance
probabilities of the nodes that it verifies. `CostModel` gives its time. Both decisions follow from that:

- Each step verifies the likeliest nodes of the whole batch, for as long as a node yields more than the engine writes,
  at its present rate, in the time that the node adds.
- Every few steps, or when the load or a running draft model's backlog has doubled, a review replays recent drafts at
  today's costs and load under each `Setting`, and keeps the fastest. A setting says whether the model-free drafters
  run, and how deep the draft model goes. A head counts as a draft model.

**The state machine.** A paused drafter leaves no drafts to be judged by, and a kind of step that never runs has no
known cost. So each review also chooses the state until the next one:

    exploiting   The best setting runs.
    exploring    Another one runs: the deepest, the model-free drafters alone, or plain decoding.

**The budget.** An exploration has a price: the time that it may lose against the best setting, for each second that
the best would take. A review starts it with such a probability that all of them cost about `_EXPLORATION_BUDGET` of
the time at most. So a setting that is nearly as fast is tried often, and a hopeless one seldom. Two explorations do
not wait for the budget. Plain decoding is explored once, at the first review of a batch. A draft model is explored if
it promises to beat the best, and is untried or was last tried while the model-free drafters did far better than now.
Reviews begin when a few steps have been timed; `_while_untimed` covers the time before.

What it knows of the machine lasts. A draft is kept only while its scope has requests, and the choice of setting only
while some scope carries over from step to step. `benchmarks/planner.py` measures what each rule is worth.
"""

import collections
import random
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdjax.core.speculation.cost_model import CostModel, StepLoad
from sdjax.core.speculation.forecast import Forecast, accept_probs_at

_REVIEW_STEPS = 6  # This many steps pass between reviews.
_RECENT_DRAFTS = 96  # A review replays this many drafts, or a whole step's if those are more.
_MIN_SAMPLES = 3  # Costs are known after this many timed steps, and a draft model after this many drafts.
_PROMPT_STEP_WEIGHT = 0.03  # A step with a prompt counts this little, since it hardly shows what a small one costs.
_EXPLORATION_BUDGET = 0.02  # It is shared equally among the settings that can be explored.
_MIN_SPEEDUP_TO_TRY = 1.15  # A setting has to look this much faster than the best to be explored at no price.
_ASSUMED_ACCEPTANCE = 0.8  # A good draft model's token is accepted this often.
_MAX_SMALL_BATCH = 2  # More requests than this make a batch.


class Setting(NamedTuple):
    """Which drafters run."""

    model_free: bool = False
    depth: int = 0  # The draft model drafts at most this many levels. At 0 it is paused.


class Traffic(NamedTuple):
    """The requests that a step is planned for."""

    requests: int
    context: int = 0  # They have this many tokens in the cache, in all.
    can_use_draft_model: bool = True  # It can serve at least one of them.
    backlog: float = 0  # To draft, it has to read this many tokens for each that they are counted on to write.
    least_backlog: int = 0  # It has to read this many tokens in all to draft for one of them.


class Planner:
    """Each step calls `choose_setting` and `nodes_to_verify`, and when it has been read, `record`.

    Args:
        depths: The depths above 0 at which the draft model can run. There are none without a draft model.
        has_model_free: Whether there are model-free drafters.
        catches_up: Whether the draft model can skip prompts and read them later. A head reads every prompt anyway.
        max_tokens: The most tokens in a decode step.
        charged: Gives the tokens that a decode step pays for, with its padding, from its requests and its tokens.
        rows: The most requests in a step.
        nodes: The most nodes in a draft, if forecasts describe more.
    """

    def __init__(
        self,
        depths: Sequence[int],
        has_model_free: bool,
        catches_up: bool,
        max_tokens: int,
        charged: Callable[[int, Any], Any] = lambda requests, tokens: tokens,
        rows: int = 1,
        nodes: int | None = None,
    ) -> None:
        self.costs = CostModel()
        self.random: Callable[[], float] = random.Random().random
        self._depths = depths
        self._has_model_free = has_model_free
        self._catches_up = catches_up
        self._max_tokens = max_tokens
        self._charged = charged
        self._nodes = nodes
        self._window = max(_RECENT_DRAFTS, rows)
        self._timed_steps = 0.0
        self._untimed_steps = 0
        self._has_explored_plain = False
        self._has_timed_drafts = False
        self.forget_text()

    def forget_text(self) -> None:
        """Drops all that it has learned from text, so that nothing shows of it in the steps of other scopes."""
        self._recent: collections.deque[Forecast] = collections.deque(maxlen=self._window)
        # For each depth, these are the recent drafts in which the draft model could go at least so deep.
        self._by_depth = {depth: self._recent.copy() for depth in self._depths}
        self._prompt_tokens = 0.0  # These two fade, so their ratio is that of recent traffic.
        self._new_tokens = 100.0

        self.best = Setting(self._has_model_free)
        self.exploring: Setting | None = None
        self.p_min = 0.2  # The draft model extends no path that is less likely than this.
        self.p_cut = 0.0  # A node has to be this likely to pay for its verification.
        self._usual_nodes = 0.0  # Recent steps have verified this many for each request.
        self._speedup = 1.0  # This is the best setting's, over plain decoding.
        self._speedup_when_tried = 1.0  # It was this when the draft model last ran.
        self._steps_to_review = 0
        self._reviewed_requests = 0
        self._reviewed_backlog = 0.0

    def keep_drafts_of(self, scopes: Container[Hashable]) -> None:
        """Drops the drafts of all other scopes."""
        for forecasts in (self._recent, *self._by_depth.values()):
            kept = [forecast for forecast in forecasts if forecast.scope in scopes]
            forecasts.clear()
            forecasts.extend(kept)

    def choose_setting(self, traffic: Traffic) -> Setting:
        """Begins a step, and returns the drafters that run in it."""
        self._steps_to_review -= 1
        has_doubled = traffic.requests > 2 * self._reviewed_requests
        if (self.exploring or self.best).depth:  # Reading a long prompt may not pay.
            has_doubled |= traffic.backlog > 2 * self._reviewed_backlog + 1
        if self._timed_steps < _MIN_SAMPLES:
            self.exploring = self._while_untimed(traffic)
        elif self._steps_to_review <= 0 or has_doubled:
            self._review(traffic)
        return self.best if self.exploring is None else self.exploring

    def nodes_to_verify(self, accept_probs: np.ndarray, context: int, prompt_tokens: int) -> np.ndarray:
        """Returns how many nodes of each decoding request's draft to verify, beside this many tokens of prompts."""
        requests, width = accept_probs.shape
        probs = accept_probs.reshape(-1)
        candidates = np.flatnonzero(probs > 1e-3)
        best_first = candidates[np.argsort(-probs[candidates], kind="stable")][: self._max_tokens - requests]
        if self._timed_steps < _MIN_SAMPLES:  # No costs are known, so it verifies a few likely nodes.
            count = min(2 * requests, int((probs > 0.3).sum()))
        else:
            # These two are indexed by the number of nodes that the step verifies.
            accepted = np.concatenate([[0], probs[best_first].cumsum()])
            seconds = self._target_seconds(requests, np.arange(len(accepted)), context, prompt_tokens)
            rate = self._speedup * self._plain_rate(Traffic(requests, context))
            count = int(np.argmax(accepted - rate * seconds))
        self._usual_nodes += (count / requests - self._usual_nodes) / _REVIEW_STEPS

        # A draft's first nodes are the ones verified.
        sizes = np.zeros(requests, int)
        request, node = np.divmod(best_first[:count], width)
        np.maximum.at(sizes, request, node + 1)
        return sizes

    def record_drafts(self, forecasts: Sequence[Forecast], depth: int) -> None:
        """Takes the drafts of a step in which the draft model could go this deep."""
        self._recent.extend(forecasts)
        for own_depth, recent in self._by_depth.items():
            if own_depth <= depth:
                recent.extend(forecast for forecast in forecasts if forecast.depth)

    def record(self, load: StepLoad, seconds: float | None, prompt_tokens: int, new_tokens: int) -> None:
        """Takes a step's work, and its time, which is None if that says nothing of other steps'."""
        if seconds is not None:
            self.costs.record(load, seconds)
            self._timed_steps += _PROMPT_STEP_WEIGHT if prompt_tokens else 1
            self._has_timed_drafts |= load.drafts > 0
        elif not prompt_tokens:
            self._untimed_steps += 1
        fade = 0.9995**new_tokens
        self._prompt_tokens = fade * self._prompt_tokens + prompt_tokens
        self._new_tokens = fade * self._new_tokens + new_tokens

    def _while_untimed(self, traffic: Traffic) -> Setting | None:
        """Returns what to explore before any costs are known.

        No step is timed while programs compile, which can take minutes. A small batch then trusts its draft model.
        """
        is_trusted = traffic.requests <= _MAX_SMALL_BATCH and self._untimed_steps >= _MIN_SAMPLES
        if is_trusted and self._depths and traffic.can_use_draft_model:
            return Setting(self._has_model_free, self._depths[-1])
        return None

    def _review(self, traffic: Traffic) -> None:
        """Settles on the fastest setting, and chooses whether to explore another until the next review."""
        has_tried = (self.exploring or self.best).depth > 0
        rates = self._rates(traffic)
        self.best = max(rates, key=rates.__getitem__)
        self._speedup = rates[self.best] / rates[Setting()]
        if has_tried:
            self._speedup_when_tried = self._speedup
        self.p_min, self.p_cut = self._break_even_probabilities(rates[self.best], traffic)
        self.exploring = self._choose_exploration(rates, traffic)
        self._steps_to_review = _REVIEW_STEPS
        self._reviewed_requests = traffic.requests
        self._reviewed_backlog = traffic.backlog

        if self.exploring:
            self._drop_drafts_between(self.best.depth, self.exploring.depth)

    def _drop_drafts_between(self, running: int, explored: int) -> None:
        """Drops the drafts of the depths that are about to be explored, since they would outvote the new ones."""
        for depth, forecasts in self._by_depth.items():
            if running < depth <= explored:
                forecasts.clear()

    def _rates(self, traffic: Traffic) -> dict[Setting, float]:
        """Returns the tokens a second under each setting that is known. Of equal ones, the first is preferred."""
        rates = {}
        if self._has_model_free:
            rates[Setting(model_free=True)] = self._rate(self._recent, 0, traffic)
        plain_rate = rates[Setting()] = self._plain_rate(traffic)
        best_without = max(rates.values())
        for depth, forecasts in self._by_depth.items():
            if len(forecasts) >= _MIN_SAMPLES:
                # One text can be far easier to draft than another, so its speed-up is taken on the very same drafts.
                without = max(plain_rate, self._rate(forecasts, 0, traffic))
                speedup = self._rate(forecasts, depth, traffic) / without
                rates[Setting(self._has_model_free, depth)] = speedup * best_without
        return rates

    def _choose_exploration(self, rates: dict[Setting, float], traffic: Traffic) -> Setting | None:
        """Returns the setting to explore, or None to exploit the best."""
        # Every setting is compared with plain decoding. A batch has so little to gain that a guess would mislead it.
        if traffic.requests > _MAX_SMALL_BATCH and not self._has_explored_plain:
            self._has_explored_plain = True
            return Setting()

        best_rate = rates[self.best]
        known_prices = {setting: _MIN_SPEEDUP_TO_TRY * best_rate / rate - 1 for setting, rate in rates.items()}
        prices = {setting: price for setting, price in known_prices.items() if not setting.depth}
        if self._depths and traffic.can_use_draft_model:
            deepest = Setting(self._has_model_free, self._depths[-1])
            if deepest != self.best and self._is_promising(best_rate, traffic):
                return deepest
            # At worst, its passes are wasted. A paused one is explored on a single request, which it first reads whole.
            passes = self._drafting_seconds(0, deepest.depth, deepest.depth) / self._plain_seconds(traffic)
            reading = self._drafting_seconds(0, 0, traffic.least_backlog / _REVIEW_STEPS) / self._plain_seconds(traffic)
            highest_price = _MIN_SPEEDUP_TO_TRY + passes - 1
            prices[deepest] = min(highest_price, known_prices.get(deepest, highest_price)) + reading
        prices.pop(self.best, None)

        for setting, price in prices.items():
            if self.random() * price <= _EXPLORATION_BUDGET / len(prices):
                return setting
        return None

    def _is_promising(self, best_rate: float, traffic: Traffic) -> bool:
        """Whether the draft model would beat the best setting if it drafted as it last did, or well if untried."""
        if not self._has_timed_drafts:  # Plain steps say too little of what a step with drafts costs.
            return True
        deepest = self._depths[-1]
        forecasts: Sequence[Forecast] = self._by_depth[deepest]
        if len(forecasts) < _MIN_SAMPLES:
            levels = np.arange(1, deepest + 1)
            forecasts = [Forecast(_ASSUMED_ACCEPTANCE**levels, levels, np.zeros(deepest), deepest)]
            # A reply that began by copying should not wait until its first drafts have left the window.
            newest = list(self._recent)[-2 * _REVIEW_STEPS * traffic.requests :]
            best_rate = min(best_rate, max(self._rate(newest, 0, traffic), self._plain_rate(traffic)))
        elif self._speedup_when_tried < _MIN_SPEEDUP_TO_TRY * self._speedup:  # The text has not become harder since.
            return False
        hoped_for = max(self._rate(forecasts, depth, traffic) for depth in self._depths)
        return hoped_for > _MIN_SPEEDUP_TO_TRY * best_rate

    def _break_even_probabilities(self, rate: float, traffic: Traffic) -> tuple[float, float]:
        """Returns how likely a path has to be to pay for a further level, and a node to pay for itself.

        A level costs a pass, and a node for each request. A node costs what it adds to the steps that are usual now.
        """
        requests = traffic.requests
        around_usual = max(2, self._usual_nodes) + np.array([-1, 1])
        fewer, more = self._target_seconds(requests, around_usual * requests, traffic.context)
        node = rate * (more - fewer) / (2 * requests)
        level = node + rate * self._drafting_seconds(0, 1, requests) / requests
        return float(np.clip(level, 0.02, 0.9)), float(min(node, 0.9))

    def _rate(self, forecasts: Sequence[Forecast], depth: int, traffic: Traffic) -> float:
        """Returns the tokens a second if steps had these drafts, cut to this depth, and verified their best nodes."""
        if not forecasts:
            return self._plain_rate(traffic)
        requests = traffic.requests
        steps = max(1, len(forecasts) // requests)
        newest = [forecasts[-1 - index % len(forecasts)] for index in range(steps * requests)]
        probs = -np.sort(-accept_probs_at(depth, newest))[:, : self._nodes].reshape(steps, -1)
        best_first = -np.sort(-probs)[:, : max(0, self._max_tokens - requests)]

        # These two are indexed by the number of nodes that a step verifies.
        tokens = requests + np.pad(best_first.cumsum(1), ((0, 0), (1, 0)))
        seconds = self._target_seconds(requests, np.arange(tokens.shape[1]), traffic.context)
        # The draft model goes on for the whole batch until it has finished with every request.
        passes = np.reshape([min(forecast.depth, depth) for forecast in newest], (steps, -1)).max(1).mean()
        seconds = seconds + self._drafting_seconds(requests, passes, requests * passes)

        rate = 0.0
        for _ in range(4):  # This is Dinkelbach's iteration for the best ratio.
            counts = (tokens - rate * seconds[None, :]).argmax(1)
            rate = tokens[np.arange(steps), counts].sum() / seconds[counts].sum()
        if not depth or not self._catches_up:
            return rate
        # For each token that it helps with, the draft model also has to read its share of the prompts or backlogs.
        # A batch has new prompts read as they come. For a lone request, the next prompt is a decision of its own.
        coming = self._prompt_tokens / self._new_tokens if requests > 1 else 0
        to_read = max(coming, traffic.backlog)
        prefill_seconds = self._drafting_seconds(0, 0, 1) * to_read
        return 1 / (1 / rate + prefill_seconds)

    def _plain_rate(self, traffic: Traffic) -> float:
        return traffic.requests / self._plain_seconds(traffic)

    def _plain_seconds(self, traffic: Traffic) -> float:
        return self.costs.seconds(StepLoad(traffic.requests, traffic.requests, traffic.context))

    def _target_seconds(self, requests: int, nodes: Any, context: int, prompt_tokens: int = 0) -> Any:
        """Returns the time of a step that drafts nothing, for a count of nodes or an array of counts."""
        tokens = requests + nodes + prompt_tokens
        charged = tokens if prompt_tokens else self._charged(requests, tokens)
        return self.costs.seconds(StepLoad(charged, requests + nodes, context))

    def _drafting_seconds(self, drafts: int, passes: float, tokens: float) -> float:
        """Returns the time that it adds to draft for so many requests, with so many passes of the draft model."""
        return self.costs.seconds(StepLoad(1, 1, 0, drafts, passes, tokens)) - self.costs.seconds(StepLoad(1, 1))
