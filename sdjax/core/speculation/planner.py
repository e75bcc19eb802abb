"""Decides how much to draft and to verify. It uses no JAX, and knows only measured costs.

The objective is tokens a second: the tokens that a step is expected to yield, over the time that it takes. A node's
gain is its chance of being accepted, so a step yields one token for each request plus the gains of the nodes that it
verifies. `CostModel` gives the time. A node is worth verifying if its gain exceeds what the engine writes, at its
present rate, in the time that the node adds. In a closed batch, `stragglers` weighs each request's gains.

There are two kinds of drafter. Lookups cost next to nothing. The network is the drafter that absorbs: a draft model
or a head. Every few steps a review replays recent drafts at today's costs, and settles each in one of these states:

    working   It drafts for every request, since that beats going without.
    resting   It does not draft. It earns credit, which is a small share of the time that passes.
    on trial  Its credit pays for some steps, after which a review sends it to work or back to rest.

The network starts on trial, and the lookups start working. A draft model has to read a prompt before it can be tried,
so in a batch its trial waits until decode steps have been timed and show that good drafts could pay. Apart from all
that, a `Probe` departs from the best plan now and then, or the costs of the other plans would stay a guess.

What it knows of the machine lasts. What it has learned from text lasts only while that text's scope has requests.
"""

import collections
import enum
import math
import time
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdjax.core.speculation.cost_model import CostModel, StepLoad

_SAMPLES = 96  # A drafter is judged by this many recent drafts, or by a whole step's if those are more.
_JUDGED = 3  # The network is not judged by fewer drafts than this.
_TRIAL = 12  # A trial lasts this many steps.
_TRIAL_SHARE = 0.005  # This share of the time goes into trying again what did not pay.
_REVIEW = 8  # This many steps pass between reviews, unless the load changes.
_SPARSE = 4  # Updating the costs takes 1% of a small step, so in a long run of plain steps, one in this many does.
_HOPELESS = 0.7  # A network that falls this far short loses the second half of its trial.
_OUTDATED = 1.5  # A resting network is tried at once if it was this much faster than the lookups are now.
_COLD = 256  # The lookups learn as they go, so they are not judged before this many drafts.
_MARGIN = 1.03  # A resting network has to win by this much, and so do the lookups in a batch.
_FEW = 2  # With at most this many requests, the network is tried before anything is known.
_TIMED = 3  # A cost is known once this many steps with no prompt in them have shown it.
_NEVER_IDLE = 100  # If every step has a prompt in it, this many steps have to do.
_GOOD = 0.8  # A good network's token is accepted this often.
_PROMISING = 1.15  # Its drafts must give this speed-up if they are free, or there is no trial.
_USUAL_REPLY = 256  # A new scope's prompt is expected to be followed by this many tokens.
_MOST_SHARED = 0.95  # At most this much of a step is common to its requests, so every request's tokens count.
_CLAIM_BINS = (0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8)


class DraftDecision(NamedTuple):
    """What a step drafts."""

    lookups: bool  # They draft for every request.
    depth: int = 0  # The network drafts at most this many levels.
    scouting: bool = False  # The network is on trial, and drafts for one request only.
    p_min: float = 0.0  # The network stops at a path that is less likely than this.
    reach: float = math.inf  # It pays to absorb this many of a request's tokens for each that is still to be written.

    def drafts_like(self, other: "DraftDecision") -> bool:
        return (self.lookups, self.depth, self.scouting) == (other.lookups, other.depth, other.scouting)


class Forecast(NamedTuple):
    """What one draft is expected to yield. Its likeliest nodes come first."""

    gains: np.ndarray
    needs: np.ndarray  # Each node would be missing if the network had drafted fewer levels than this.
    levels: int  # The network drafted this many.
    claims: np.ndarray  # The lookups alone give each node this chance.
    request: int = -1  # This is the id of the sequence that it is for.
    scope: Hashable = None

    @classmethod
    def unpack(cls, row: np.ndarray, request: int, scope: Hashable) -> "Forecast":
        gains, needs, claims = row[:-1].reshape(3, -1)
        return cls(gains, needs, int(row[-1]), claims, request, scope)


def _gains_at(depth: int, drafts: Sequence[Forecast]) -> np.ndarray:
    """Returns what each node of these drafts would have been worth if the network had stopped at this depth."""
    exists = np.stack([draft.needs for draft in drafts]) <= depth
    gains = np.where(exists, np.stack([draft.gains for draft in drafts]), 0)
    if depth == 0:
        # The lookups often hold the right token among many, but only the network has told which. Without it, nodes
        # of which they claim about as much look alike, and are worth their mean.
        informed = exists & np.array([[draft.levels > 0] for draft in drafts]) & (gains > 0)
        alike = np.digitize(np.stack([draft.claims for draft in drafts])[informed], _CLAIM_BINS)
        gains[informed] = np.bincount(alike, gains[informed])[alike] / np.bincount(alike)[alike]
    return gains


class Probe(enum.Enum):
    MORE_NODES = enum.auto()
    OTHER_DRAFTERS = enum.auto()
    FEWER_NODES = enum.auto()
    NO_NODES = enum.auto()


_PROBE_ORDER = (
    *(Probe.OTHER_DRAFTERS, Probe.NO_NODES, Probe.MORE_NODES),
    *(Probe.OTHER_DRAFTERS, Probe.FEWER_NODES, Probe.MORE_NODES),
)


class _Trial:
    """The steps that a drafter has left on trial, and the seconds of credit that it has earned towards the next."""

    def __init__(self, steps_left: int = 0) -> None:
        self.steps_left = steps_left
        self.credit = 0.0

    def begin(self) -> None:
        self.steps_left = _TRIAL
        self.credit = 0.0


class _Probes:
    """They take turns, and grow rarer as the engine ages."""

    def __init__(self) -> None:
        self.current: Probe | None = None
        self._turn = 0
        self._next_step = 3
        self._end_step = 0

    def advance(self, step: int, length: int) -> None:
        if step < self._end_step:
            return
        self.current = None
        if step >= self._next_step:
            self.current = _PROBE_ORDER[self._turn % len(_PROBE_ORDER)]
            self._turn += 1
            self._end_step = step + length
            self._next_step = step + length * self._period(step)

    def shuffle(self, step: int, length: int, chance: int) -> None:
        """Goes on from a random place of the cycle, which says nothing of the steps before."""
        self._turn, wait = divmod(chance, length * self._period(step))
        self._next_step = step + 1 + wait
        self._end_step = 0

    @staticmethod
    def _period(step: int) -> int:
        return min(3 + step // 6, 48)


class Planner:
    """Each step calls `decide` and `share`, and when it has been read, `note` and `record`.

    The network can run at each of `depths`. It `catches_up` if it can skip steps, as a draft model can.
    `charged(requests, tokens)` gives the tokens that a decode step pays for, with its padding.
    """

    def __init__(
        self,
        depths: Sequence[int],
        has_model_free: bool,
        catches_up: bool,
        most_tokens: int,
        charged: Callable[[int, Any], Any] = lambda requests, tokens: tokens,
        rows: int = 1,
    ) -> None:
        self.costs = CostModel()
        self.clock: Callable[[], int] = time.perf_counter_ns  # Its last digits serve as chance.
        self.probe_steps = 1  # Under run-ahead a step's time depends on its neighbours, so a probe needs several.
        self.worth: dict[int, float] = {}  # In a closed batch, the tokens of each that takes drafts count this much.
        self._depths = depths
        self._has_lookups = has_model_free
        self._catches_up = catches_up
        self._most_tokens = most_tokens
        self._charged = charged

        # What it knows of the machine, beside the costs.
        self._step = 0
        self._decode_steps = 0  # This many steps with no prompt in them have been timed,
        self._network_steps = 0  # and the network ran in this many of those.
        self._plain_steps = 0  # This many in a row have neither drafted nor read a prompt.
        self._largest_step = 0  # No step that has been timed had more tokens.
        self._probes = _Probes()

        self._samples = max(_SAMPLES, rows)
        self._forget_text()

    def _forget_text(self) -> None:
        # The evidence.
        self._drafts: collections.deque[Forecast] = collections.deque(maxlen=self._samples)
        self._deep_drafts: collections.deque[Forecast] = collections.deque(maxlen=self._samples)  # of full depth
        self._num_drafts = 0
        self._prompt_tokens = 0.0  # These two fade, so their ratio is that of recent traffic.
        self._new_tokens = 100.0

        # What the last review settled, and when.
        self._settled = DraftDecision(self._has_lookups, p_min=0.2)
        self.speedup = 1.0
        self._is_promising = not self._catches_up  # A head reads every prompt anyway.
        self._review_step = 0
        self._reviewed_requests = 0

        self._network_trial = _Trial(_TRIAL if self._depths else 0)
        self._lookup_trial = _Trial()

    def start_afresh(self, backlog: int) -> None:
        """No scope of the last step is left. The network would have to absorb `backlog` tokens to be tried again."""
        self._forget_text()
        self._probes.shuffle(self._step, self.probe_steps, self.clock())
        if self._network_steps >= _TIMED and not self._good_network_would_pay(backlog):
            self._network_trial.steps_left = 0

    def keep_drafts_of(self, scopes: Container[Hashable]) -> None:
        """The other scopes have left."""
        for drafts in (self._drafts, self._deep_drafts):
            kept = [draft for draft in drafts if draft.scope in scopes]
            drafts.clear()
            drafts.extend(kept)
        if self._settled.depth and len(self._deep_drafts) < _JUDGED:
            self._network_trial.begin()

    def review_is_due(self, requests: int) -> bool:
        """Whether the next call of `decide` reviews the drafters."""
        load_is_alike = self._reviewed_requests / 1.5 < requests < self._reviewed_requests * 1.5
        return self.costs.steps > 0 and (self._step + 1 >= self._review_step or not load_is_alike)

    def decide(self, requests: int, context: int, backlog: int) -> DraftDecision:
        """Begins a step. `backlog` is how many tokens the network is behind on the request where that is least."""
        reviews = self.review_is_due(requests)
        self._step += 1
        if reviews:
            self._review(requests, context)

        decision = self._settled
        deepest = max(self._depths, default=0)
        if not self._network_trial.steps_left and decision.depth != deepest:
            self._try_network_if_due(requests, backlog)
        if self._has_lookups and not decision.lookups and self._lookups_are_on_trial(requests):
            decision = decision._replace(lookups=True)

        on_trial = self._network_trial.steps_left > 0 and (requests <= _FEW or self._is_promising)
        self._probes.advance(self._step, self.probe_steps)
        if self._probes.current is Probe.OTHER_DRAFTERS:
            # The step goes without the dearest drafter that runs. If none does, it goes with the lookups.
            network_runs = decision.depth > 0 or on_trial
            return DraftDecision(self._has_lookups and (network_runs or not decision.lookups))
        if on_trial:
            return decision._replace(depth=deepest, scouting=not decision.depth)
        return decision

    def shared_part(self, requests: int, context: int) -> float:
        """Returns the share of a plain step's time that does not grow with its requests, of which it has several."""
        alone = self._plain_seconds(1, context // requests) / self._plain_seconds(requests, context)
        return min(max(0.0, (requests * alone - 1) / (requests - 1)), _MOST_SHARED)

    def share(self, gains: np.ndarray, context: int, prompt_tokens: int) -> np.ndarray:
        """Returns how many nodes of each decoding request's draft to verify, beside this many tokens of prompts."""
        requests = len(gains)
        flat = gains.reshape(-1)
        candidates = np.flatnonzero(flat > 1e-3)
        best_first = candidates[np.argsort(-flat[candidates], kind="stable")][: self._most_tokens - requests]
        if self._knows_decode_costs or (self.costs.steps and not prompt_tokens):
            rate = self.speedup * requests / self._plain_seconds(requests, context)
            gained = np.concatenate([[0], flat[best_first].cumsum()])
            seconds = self._target_seconds(requests, np.arange(len(gained)), context, prompt_tokens)
            count = int(np.argmax(gained - rate * seconds))
        else:
            count = min(2 * requests, int((flat > 0.3).sum()))

        # Every plan is compared with a plain step. If one slow step made that look dear, a batch would go on verifying
        # too much, and never find out. So a batch times some plain steps first, and another now and then.
        is_untimed = not prompt_tokens and not self._knows_decode_costs
        if requests > _FEW and (is_untimed or self._probes.current is Probe.NO_NODES):
            count = 0
        elif self._probes.current is Probe.MORE_NODES:
            count += max(2, (requests + count) // 4)
        elif self._probes.current in (Probe.FEWER_NODES, Probe.NO_NODES):
            count //= 2
        # A draft's first nodes are the ones verified.
        sizes = np.zeros(requests, int)
        request, node = np.divmod(best_first[:count], gains.shape[1])
        np.maximum.at(sizes, request, node + 1)
        return sizes

    def note(self, drafts: Sequence[Forecast], decision: Any) -> None:
        """Takes the drafts that a step made."""
        use_draft_model = [draft for draft in drafts if draft.levels and decision.depth == self._depths[-1]]
        self._deep_drafts.extend(use_draft_model)
        self._drafts.extend(drafts)
        self._num_drafts += len(drafts)
        if self._network_trial.steps_left and use_draft_model:
            self._network_trial.steps_left -= 1
            if self._network_trial.steps_left % 3 == 0:
                self._review_step = self._step

    def record(self, load: StepLoad, seconds: float | None, prompt_tokens: int, new_tokens: int) -> None:
        """Takes a step's time, which is None if it says nothing of other steps'."""
        if seconds is not None:
            is_plain = not (prompt_tokens or load.drafts or load.passes)
            self._plain_steps = self._plain_steps + 1 if is_plain else 0
            if self._plain_steps <= _REVIEW or self._plain_steps % _SPARSE == 0:
                self.costs.record(load, seconds)
            self._largest_step = max(self._largest_step, load.tokens)
            if not prompt_tokens:
                self._decode_steps += 1
                self._network_steps += load.passes > 0
                if self._decode_steps == _TIMED:
                    self._review_step = self._step
            if not self._network_trial.steps_left:
                self._network_trial.credit += _TRIAL_SHARE * seconds
            if not self._settled.lookups:
                self._lookup_trial.credit += _TRIAL_SHARE * seconds
        fade = 0.9995**new_tokens
        self._prompt_tokens = fade * self._prompt_tokens + prompt_tokens
        self._new_tokens = fade * self._new_tokens + new_tokens

    @property
    def _knows_decode_costs(self) -> bool:
        """Steps that are full of prompts do not show how much of their time is due to their size."""
        return self._decode_steps >= _TIMED or self.costs.steps >= _NEVER_IDLE

    def _review(self, requests: int, context: int) -> None:
        """Replays recent drafts at today's costs and load, with each setting in turn."""
        self._review_step = self._step + _REVIEW
        self._reviewed_requests = requests
        plain_rate = requests / self._plain_seconds(requests, context)

        best = DraftDecision(self._has_lookups)
        rate = self._rate(self._drafts, 0, requests, context) if self._has_lookups and self._drafts else plain_rate
        # Resting also ends the lookups' learning, so a draw keeps them working. In a batch, a step chooses among many
        # nodes and so picks those that are overrated, and a draw is really a loss.
        needed = 0.99 if requests <= _FEW else _MARGIN
        if self._has_lookups and self._num_drafts >= _COLD and rate < needed * plain_rate:
            best = DraftDecision(lookups=False)
            rate = plain_rate
        if self._depths and self._catches_up:
            self._is_promising = self._good_drafts_would_pay(requests, context, plain_rate)
        if self._can_judge_network(requests) and (working := self._review_network(requests, context, plain_rate)):
            best, rate = working

        # A further level costs a pass of the network and one more node for each request.
        two_nodes, three_nodes = self._target_seconds(requests, np.array([2, 3]) * requests, context)
        level_seconds = self._drafting_seconds(0, 1, requests) + three_nodes - two_nodes
        p_min = float(np.clip(max(rate, plain_rate) * level_seconds / requests, 0.02, 0.9))
        self._settled = best._replace(p_min=p_min)
        self.speedup = max(1.0, rate / plain_rate)

    def _good_drafts_would_pay(self, requests: int, context: int, plain_rate: float) -> bool:
        if not self._knows_decode_costs:
            return False
        if self._largest_step < self._charged(requests, min(2 * requests, self._most_tokens)):
            return True  # Only a trial can show what verifying costs.
        depth = self._depths[-1]
        gains = _GOOD ** np.arange(1, depth + 1)
        good = Forecast(gains, needs=np.zeros(depth), levels=0, claims=gains)
        return bool(self._rate([good], 0, requests, context) > _PROMISING * plain_rate)

    def _good_network_would_pay(self, backlog: int) -> bool:
        """Whether it would for one request at what it is known to cost, if it first had to absorb this many tokens."""
        levels = np.arange(1, max(self._depths, default=0) + 1)
        good = Forecast(_GOOD**levels, needs=levels, levels=len(levels), claims=np.zeros(len(levels)))
        seconds = min((1 / self._rate([good], depth, 1, 0) for depth in self._depths), default=math.inf)
        if self._catches_up:
            seconds += self._absorbing_seconds() * backlog / _USUAL_REPLY
        return bool(_PROMISING * seconds < self._plain_seconds(1, 0))

    def _can_judge_network(self, requests: int) -> bool:
        """To put it to work in a batch makes it read every prompt, so a trial first has to show what it costs."""
        is_untimed = self._network_steps < _TIMED and self._network_trial.steps_left > 0
        return len(self._deep_drafts) >= _JUDGED and (requests <= _FEW or not is_untimed)

    def _review_network(self, requests: int, context: int, plain_rate: float) -> tuple[DraftDecision, float] | None:
        """Returns its best setting with that setting's rate, or None if it is to rest."""
        without = max(plain_rate, self._rate(self._deep_drafts, 0, requests, context))
        with_it, depth = max((self._rate(self._deep_drafts, depth, requests, context), depth) for depth in self._depths)
        # For each token that it helps with, a draft model also has to absorb its share of the prompts.
        absorbing = self._absorbing_seconds() if self._catches_up else 0
        reach = (1 / without - 1 / with_it) / absorbing if absorbing > 0 else math.inf
        with_it = 1 / (1 / with_it + absorbing * self._prompt_tokens / self._new_tokens)
        if with_it > without * (1 if self._settled.depth else _MARGIN):
            return DraftDecision(self._has_lookups, depth, reach=reach), with_it

        trial = self._network_trial
        costs_are_known = self.costs.steps >= _TRIAL // 2  # Most of a cold engine's steps compile, and are not timed.
        if with_it < _HOPELESS * without and trial.steps_left <= _TRIAL // 2 and costs_are_known:
            trial.steps_left = 0
        elif not trial.steps_left and with_it > _OUTDATED * max(plain_rate, self._latest_rate(requests, context)):
            # While the text repeated its prompt, the lookups beat the network. That repetition has ended.
            trial.steps_left = _TRIAL
            self._deep_drafts.clear()
        return None

    def _rate(self, samples: Sequence[Forecast], depth: int, requests: int, context: int) -> float:
        """Returns the tokens a second if steps of this many requests had these drafts, and verified the best nodes."""
        drafts = len(self.worth) or requests
        steps = max(1, len(samples) // drafts)
        chosen = [samples[-1 - i % len(samples)] for i in range(steps * drafts)]
        gains = (self._worth_of(chosen)[:, None] * _gains_at(depth, chosen)).reshape(steps, -1)
        best_first = -np.sort(-gains)[:, : max(0, self._most_tokens - requests)]

        # These two are indexed by the number of nodes that a step verifies.
        tokens = requests + np.pad(best_first.cumsum(1), ((0, 0), (1, 0)))
        levels = float(np.mean([min(draft.levels, depth) for draft in chosen]))
        seconds = self._target_seconds(requests, np.arange(tokens.shape[1]), context)
        seconds = seconds + self._drafting_seconds(drafts, levels, drafts * levels)

        rate = 0.0
        for _ in range(4):  # This is Dinkelbach's iteration for the best ratio.
            counts = (tokens - rate * seconds[None, :]).argmax(1)
            rate = tokens[np.arange(steps), counts].sum() / seconds[counts].sum()
        return rate

    def _worth_of(self, drafts: Sequence[Forecast]) -> np.ndarray:
        """These drafts stand for the whole batch, so their mean worth is the batch's, whoever they were made for."""
        if not self.worth:
            return np.ones(len(drafts))
        mean = sum(self.worth.values()) / len(self.worth)
        worth = np.array([self.worth.get(draft.request, mean) for draft in drafts])
        return worth * mean / worth.mean()

    def _latest_rate(self, requests: int, context: int) -> float:
        """Returns the rate with the lookups alone, on the text of the last few steps."""
        return self._rate(list(self._drafts)[-2 * _TRIAL * requests :], 0, requests, context)

    def _try_network_if_due(self, requests: int, backlog: int) -> None:
        levels = float(np.mean([draft.levels for draft in self._deep_drafts])) if self._deep_drafts else 0
        price = _TRIAL * self._drafting_seconds(requests, levels, levels) + backlog * self._absorbing_seconds()
        shortest_rest = 4 * _TRIAL * _TRIAL_SHARE * self._plain_seconds(requests, 0)
        if self._network_trial.credit > max(price, shortest_rest):
            self._network_trial.begin()
            while len(self._deep_drafts) > _TRIAL // 2:  # The old drafts would outvote the trial's.
                self._deep_drafts.popleft()

    def _lookups_are_on_trial(self, requests: int) -> bool:
        """Counts a step of their trial. They learn only from several steps in a row."""
        trial = self._lookup_trial
        if trial.credit > _TRIAL * max(self._drafting_seconds(requests, 0, 0), 0.02 * self._plain_seconds(1, 0)):
            trial.begin()
        if not trial.steps_left:
            return False
        trial.steps_left -= 1
        return True

    def _absorbing_seconds(self) -> float:
        """Returns the network's time for one token.

        If it reads every prompt beside the target, its cost hides in the target's. So this is at least the target's
        cost for a token of a prompt, times the ratio of their passes.
        """
        ratio = self._drafting_seconds(0, 1, 1) / self._plain_seconds(1, 0)
        prompt_token = self.costs.seconds(StepLoad(self._most_tokens, 1)) / self._most_tokens
        return max(self._drafting_seconds(0, 0, 1), ratio * prompt_token)

    def _plain_seconds(self, requests: int, context: int) -> float:
        return self.costs.seconds(StepLoad(requests, requests, context))

    def _target_seconds(self, requests: int, nodes: Any, context: int, prompt_tokens: int = 0) -> Any:
        tokens = requests + nodes + prompt_tokens
        charged = tokens if prompt_tokens else self._charged(requests, tokens)
        return self.costs.seconds(StepLoad(charged, requests + nodes, context))

    def _drafting_seconds(self, drafts: int, passes: float, tokens: float) -> float:
        return self.costs.seconds(StepLoad(1, 1, 0, drafts, passes, tokens)) - self.costs.seconds(StepLoad(1, 1))
