"""How much to draft and to verify, for the most tokens a second. It uses no JAX, and knows only measured costs.

A node's gain is its chance of being accepted, so a draft's gains add up to the tokens that it is expected to yield.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdjax.core.scheduling.cost_model import CostModel, Load

_SAMPLES = 96  # recent drafts by which a drafter is judged
_TRIAL = 12  # steps for which a drafter is tried
_TRIAL_SHARE = 0.005  # of the time, for trying again what did not pay
_REVIEW = 8  # steps between judgements
_HOPELESS = 0.7  # a drafter that falls this far short loses the second half of its trial
_OUTDATED = 1.5  # if it was this much faster than the lookups are now, it lost only to a text that suited them
_COLD = 256  # drafts before which the lookups are not judged, since they learn as they go
_MARGIN = 1.03  # by which a drafter that rests has to win


class Choice(NamedTuple):
    """What a step drafts."""

    lookups: bool  # the drafters that cost next to nothing draft for every request
    depth: int = 0  # the most levels of the one that absorbs
    scouting: bool = False  # which drafts for one request only, to see whether it would pay
    floor: float = 0.0  # and stops where a path is less likely than this
    reach: float = math.inf  # it pays to absorb this many of a request's tokens for each that is still to be written

    def drafts_like(self, other: "Choice") -> bool:
        return (self.lookups, self.depth, self.scouting) == (other.lookups, other.depth, other.scouting)


class Forecast(NamedTuple):
    """Of one draft, whose likeliest nodes come first."""

    gains: np.ndarray
    needs: np.ndarray  # the levels of the absorbing drafter without which each node would be missing
    levels: int  # how many it drafted


class Planner:
    """`depths` are those at which the absorbing drafter can run, if there is one; `lazy`, whether it absorbs only then.

    `charged(requests, tokens)` gives the tokens that a decode step pays for.
    """

    def __init__(
        self,
        depths: Sequence[int],
        lookups: bool,
        lazy: bool,
        most_tokens: int,
        charged: Callable[[int, Any], Any] = lambda requests, tokens: tokens,
    ) -> None:
        self.costs = CostModel()
        self._depths, self._lookups, self._lazy, self._most, self._charged = depths, lookups, lazy, most_tokens, charged
        self._deep: collections.deque[Forecast] = collections.deque(maxlen=_SAMPLES)  # of full depth
        self._any: collections.deque[Forecast] = collections.deque(maxlen=_SAMPLES)
        self._settled, self._speedup, self._floor = Choice(lookups), 1.0, 0.2
        self._reviewed = (0, 0)  # at which step, and for how many requests
        self._steps, self._next_probe, self._probes, self._probe = 0, 3, 0, ""
        self._trial_left, self._credit = _TRIAL if depths else 0, 0.0
        self._lookups_left, self._lookup_credit, self._noted = 0, 0.0, 0
        self.probe_steps, self._probe_end = 1, 0  # under run-ahead, a step's time also depends on its neighbours
        self._prompt_tokens, self._new_tokens = 0.0, 100.0

    def choose(self, requests: int, context: int, lag: int) -> Choice:
        """Begins a step. `lag` is how many tokens the absorbing drafter is behind on the request where it is least."""
        self._steps, (then, size) = self._steps + 1, self._reviewed
        if self.costs.steps and (self._steps >= then + _REVIEW or not size / 1.5 < requests < size * 1.5):
            self._review(requests, context)
        settled, deepest = self._settled._replace(floor=self._floor), max(self._depths, default=0)
        if not self._trial_left and settled.depth != deepest:
            self._try_again_if_due(requests, lag)
        if self._lookups and not settled.lookups and self._lookups_due(requests):
            settled = settled._replace(lookups=True)
        self._probe = self._due_probe()
        if self._probe == "other":  # without the dearest thing that runs; if nothing does, with the lookups
            return Choice(self._lookups and (settled.depth > 0 or self._trial_left > 0 or not settled.lookups))
        if self._trial_left:
            return settled._replace(depth=deepest, scouting=not settled.depth)
        return settled

    def share(self, gains: np.ndarray, context: int, prompt_tokens: int) -> np.ndarray:
        """How many nodes of each decoding request's draft to verify, beside this many tokens of prompts."""
        requests, flat = len(gains), gains.reshape(-1)
        order = np.flatnonzero(flat > 1e-3)
        order = order[np.argsort(-flat[order], kind="stable")][: self._most - requests]
        if not self.costs.steps:
            count = min(2 * requests, int((flat > 0.3).sum()))
        else:
            rate = self._speedup * requests / self._plain_seconds(requests, context)
            seconds = self._target_seconds(requests, np.arange(len(order) + 1), context, prompt_tokens)
            count = int(np.argmax(np.concatenate([[0], flat[order].cumsum()]) - rate * seconds))
        count = {"more": count + max(2, (requests + count) // 4), "fewer": count // 2}.get(self._probe, count)
        sizes, (request, node) = np.zeros(requests, int), np.divmod(order[:count], gains.shape[1])
        np.maximum.at(sizes, request, node + 1)  # the first nodes are verified, and a grammar may rule some of them out
        return sizes

    def record(self, load: Load, seconds: float | None, prompt_tokens: int, new_tokens: int) -> None:
        """A step has been read. Its time is None if that says nothing of other steps'."""
        if seconds is not None:
            self.costs.record(load, seconds)
            self._credit += _TRIAL_SHARE * seconds * (not self._trial_left)
            self._lookup_credit += _TRIAL_SHARE * seconds * (not self._settled.lookups)
        fade = 0.9995**new_tokens
        self._prompt_tokens = fade * self._prompt_tokens + prompt_tokens
        self._new_tokens = fade * self._new_tokens + new_tokens

    def note(self, drafts: Sequence[Forecast], choice: Choice) -> None:
        """The drafts that a step made."""
        full = [one for one in drafts if one.levels and choice.depth == self._depths[-1]]
        self._deep.extend(full)
        self._any.extend(drafts)
        self._noted += len(drafts)
        if self._trial_left and full:
            self._trial_left -= 1
            self._reviewed = (0, 0) if self._trial_left % 3 == 0 else self._reviewed

    def _review(self, requests: int, context: int) -> None:
        """Replays recent drafts at today's costs and load, with each setting in turn."""
        self._reviewed = self._steps, requests
        plain, best = requests / self._plain_seconds(requests, context), Choice(self._lookups)
        rate = self._rate(self._any, 0, requests, context) if self._lookups and self._any else plain
        # Resting also ends their learning, so a draw keeps them.
        if self._lookups and self._noted >= _COLD and rate < 0.99 * plain:
            best, rate = Choice(False), plain
        if len(self._deep) >= 3:
            without = max(plain, self._rate(self._deep, 0, requests, context))
            with_it, depth = max((self._rate(self._deep, depth, requests, context), depth) for depth in self._depths)
            # For each token that it helps with, a lazy drafter also has to absorb its share of the prompts.
            absorbing = self._absorbing_seconds() * self._lazy
            reach = (1 / without - 1 / with_it) / absorbing if absorbing > 0 else math.inf
            with_it = 1 / (1 / with_it + absorbing * self._prompt_tokens / self._new_tokens)
            if with_it > without * (1 if self._settled.depth else _MARGIN):
                best, rate = Choice(self._lookups, depth, reach=reach), with_it
            elif with_it < _HOPELESS * without and self._trial_left <= _TRIAL // 2 <= self.costs.steps:
                self._trial_left = 0  # but not on the costs of a cold engine, most of whose steps compile
            elif not self._trial_left and with_it > _OUTDATED * max(plain, self._latest_rate(requests, context)):
                self._trial_left = _TRIAL
                self._deep.clear()
        self._settled, self._speedup = best, max(1.0, rate / plain)
        level = self._drafting_seconds(0, 1, requests)
        nodes = self._target_seconds(requests, np.array([2, 3]) * requests, context)
        self._floor = float(np.clip(max(rate, plain) * (level + nodes[1] - nodes[0]) / requests, 0.02, 0.9))

    def _rate(self, samples: Sequence[Forecast], depth: int, requests: int, context: int) -> float:
        """Tokens a second if steps of this many requests had these drafts, and each verified its best nodes."""
        chosen = [samples[-1 - i % len(samples)] for i in range(max(1, len(samples) // requests) * requests)]
        gains = np.where(np.stack([one.needs for one in chosen]) <= depth, np.stack([one.gains for one in chosen]), 0)
        gains = -np.sort(-gains.reshape(len(chosen) // requests, -1))[:, : max(0, self._most - requests)]
        tokens = requests + np.pad(gains.cumsum(1), ((0, 0), (1, 0)))
        levels = float(np.mean([min(one.levels, depth) for one in chosen]))
        seconds = self._target_seconds(requests, np.arange(tokens.shape[1]), context)
        seconds = seconds + self._drafting_seconds(requests, levels, requests * levels)
        rate = 0.0
        for _ in range(4):  # Dinkelbach's iteration for the best ratio
            counts = (tokens - rate * seconds[None, :]).argmax(1)
            rate = tokens[np.arange(len(tokens)), counts].sum() / seconds[counts].sum()
        return rate

    def _latest_rate(self, requests: int, context: int) -> float:
        """With the lookups alone, on the text of the last few steps."""
        return self._rate(list(self._any)[-2 * _TRIAL * requests :], 0, requests, context)

    def _try_again_if_due(self, requests: int, lag: int) -> None:
        levels = float(np.mean([one.levels for one in self._deep])) if self._deep else 0
        price = _TRIAL * self._drafting_seconds(requests, levels, levels) + lag * self._absorbing_seconds()
        if self._credit > max(price, 4 * _TRIAL * _TRIAL_SHARE * self._plain_seconds(requests, 0)):
            self._trial_left, self._credit = _TRIAL, 0.0
            while len(self._deep) > _TRIAL // 2:  # or the old drafts would outvote the trial's
                self._deep.popleft()

    def _lookups_due(self, requests: int) -> bool:
        """Lookups that rest run for some steps in a row now and then: they learn only from such runs."""
        if self._lookup_credit > _TRIAL * max(self._drafting_seconds(requests, 0, 0), 0.02 * self._plain_seconds(1, 0)):
            self._lookups_left, self._lookup_credit = _TRIAL, 0.0
        due, self._lookups_left = self._lookups_left > 0, max(0, self._lookups_left - 1)
        return due

    def _due_probe(self) -> str:
        """Now and then a step departs from the best plan, or the cost of the others would stay a guess."""
        if self._steps < max(self._next_probe, self._probe_end):
            return self._probe if self._steps < self._probe_end else ""
        self._probe_end = self._steps + self.probe_steps
        self._next_probe, self._probes = (
            self._steps + self.probe_steps * min(3 + self._steps // 6, 48),
            self._probes + 1,
        )
        return ("more", "other", "fewer")[self._probes % 3]

    def _absorbing_seconds(self) -> float:
        """For one token. A drafter that reads every prompt beside the target hides its cost in the target's, so this
        is at least the target's cost for a token of a prompt, times the ratio of their passes."""
        ratio = self._drafting_seconds(0, 1, 1) / self._plain_seconds(1, 0)
        return max(self._drafting_seconds(0, 0, 1), ratio * self.costs.seconds(Load(self._most, 1)) / self._most)

    def _plain_seconds(self, requests: int, context: int) -> float:
        return self.costs.seconds(Load(requests, requests, context))

    def _target_seconds(self, requests: int, nodes: Any, context: int, prompt_tokens: int = 0) -> Any:
        tokens = requests + nodes + prompt_tokens
        return self.costs.seconds(
            Load(tokens if prompt_tokens else self._charged(requests, tokens), requests + nodes, context)
        )

    def _drafting_seconds(self, drafts: int, passes: float, tokens: float) -> float:
        return self.costs.seconds(Load(1, 1, 0, drafts, passes, tokens)) - self.costs.seconds(Load(1, 1))
