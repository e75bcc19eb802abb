"""The planner against make-believe machines and drafters, with no model."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.messages import NewSequence
from sdjax.core.runner.buckets import Buckets
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.cost_model import StepLoad
from sdjax.core.speculation.planner import Forecast, Planner
from sdjax.core.speculation.policy import AdaptiveDrafts

pytestmark = pytest.mark.quick


@dataclasses.dataclass
class Machine:
    tokens: list  # and the milliseconds that a step of so many takes
    times: list
    level: float  # of the draft model, and more for each request
    level_each: float
    nodes: int
    depths: tuple
    stops_early: bool

    def seconds(self, load):
        drafting = 0.01 * self.times[0] * (load.drafts > 0) + load.passes * self.level
        return 1e-3 * (
            np.interp(load.tokens, self.tokens, self.times) + drafting + load.drafter_tokens * self.level_each
        )


# A 1.7B model on two cores: four rows come nearly free, and then each costs its arithmetic.
CPU = Machine([1, 2, 4, 8, 256, 4096], [125, 130, 150, 245, 7000, 112000], 8, 1.5, 15, (5,), True)
# Llama-3.1-8B on an H100, with a 1B draft.
H100 = Machine([1, 32, 64, 128, 256, 2048], [5.82, 6.38, 6.99, 8.0, 10.5, 53.7], 1.2, 0.004, 63, (3, 5), False)


def forecast(rng, machine, quality, depth, p_min):
    """A bush from the lookups, which now and then find a long match, beside a draft model's chain."""
    chain = np.cumprod(rng.beta(2 * quality, 2 * (1 - quality), depth))
    if machine.stops_early:
        chain = chain[: 1 + int((chain > p_min).sum())]
    bush = 0.95 ** np.arange(1, 13) if rng.random() < 0.05 else 0.3 * rng.random() / np.arange(1, 64) ** 0.9
    gains = np.concatenate([chain, bush * (1 - chain[:1].sum()), np.zeros(63)])
    order = np.argsort(-gains, kind="stable")[: machine.nodes]
    claims = np.concatenate([0 * chain, bush, np.zeros(63)])
    return Forecast(gains[order], np.where(order < len(chain), order + 1, 0), len(chain), claims[order])


def simulate(machine, requests, quality=None, steps=300, planner=None, fixed=None, seed=0):
    """The speed-up, the mean nodes verified for a request, and the share of steps with the draft model."""
    rng, most = np.random.default_rng(seed), 256 if machine is CPU else 2048
    planner = planner or Planner(machine.depths if quality else (), True, True, most)
    planner.record(StepLoad(200, 1), machine.seconds(StepLoad(200, 1)), 200, 1)
    gains, tokens, seconds, verified, deep_steps = np.zeros((requests, machine.nodes)), 0, 0, 0, 0
    for step in range(steps):
        choice = planner.decide(requests, 0, 100)
        counts = planner.share(gains, 0, 0)
        if fixed:
            choice, counts = (
                choice._replace(lookups=True, depth=fixed[0], scouting=False, p_min=0),
                [fixed[1]] * requests,
            )
        gained = requests + sum(row[:count].sum() for row, count in zip(gains, counts, strict=True))
        use_draft_model = bool(choice.depth) * (1 if choice.scouting else requests)
        count = requests if choice.lookups else use_draft_model
        drafts = [
            forecast(rng, machine, quality or 0.5, choice.depth * (i < use_draft_model), choice.p_min)
            for i in range(count)
        ]
        gains = np.array([one.gains for one in drafts] + [np.zeros(machine.nodes)] * (requests - count))
        levels, size = max((one.levels for one in drafts), default=0), requests + sum(counts)
        load = StepLoad(size, size, 0, count, levels, levels * use_draft_model)
        noise = rng.lognormal(0, 0.08) * (1 + 0.2 * np.sin(step / 40)) * (5 if rng.random() < 0.01 else 1)
        planner.note(drafts, choice)
        planner.record(load, machine.seconds(load) * noise, 0, round(gained))
        tokens, seconds, verified = tokens + gained, seconds + machine.seconds(load), verified + sum(counts)
        deep_steps += use_draft_model == requests
    speedup = tokens / seconds * machine.seconds(StepLoad(requests, requests)) / requests
    return speedup, verified / steps / requests, deep_steps / steps


def test_a_cpu_verifies_a_few_nodes_and_an_h100_dozens():
    (_, few, _), (_, many, _) = simulate(CPU, 1), simulate(H100, 1)
    assert 1 < few < 4 < 15 < many


@pytest.mark.parametrize("machine", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("requests", [1, 8])
@pytest.mark.parametrize("quality", [None, 0.7])
def test_it_comes_close_to_the_best_fixed_setting_or_beats_it(machine, requests, quality):
    settings = [(depth, nodes) for depth in (0, 3, 5)[: 3 if quality else 1] for nodes in (0, 1, 3, 6, 15, 31)]
    fixed = [simulate(machine, requests, quality, 60, fixed=one)[0] for one in settings if one[1] <= machine.nodes]
    assert simulate(machine, requests, quality)[0] > 0.93 * max(fixed)


@pytest.mark.parametrize(("machine", "requests"), [(CPU, 1), (CPU, 8), (CPU, 32), (H100, 1), (H100, 64)])
def test_a_draft_model_that_does_not_pay_rests_and_costs_little(machine, requests):
    speedup, _, with_model = simulate(dataclasses.replace(machine, level=3 * machine.level), requests, 0.1, steps=300)
    assert speedup > 0.98
    assert with_model < 0.15


@pytest.mark.parametrize(("machine", "requests", "is_tried"), [(CPU, 1, True), (CPU, 16, False), (H100, 16, True)])
def test_a_draft_model_is_tried_only_where_verifying_more_tokens_is_cheap(machine, requests, is_tried):
    planner = Planner(machine.depths, True, True, 256)
    for _ in range(10):
        assert (planner.decide(requests, 0, 100).depth > 0) <= (requests == 1)
        planner.record(StepLoad(256, requests), machine.seconds(StepLoad(256, requests)), 250, 0)
    simulate(machine, requests, 0.7, steps=100, planner=planner)
    assert bool(planner._deep_drafts) == is_tried


@pytest.mark.parametrize("catches_up", [True, False], ids=["draft model", "head"])
def test_a_network_is_tried_if_only_plain_steps_have_been_timed(catches_up):
    planner, depths = Planner(H100.depths, False, catches_up, 512, lambda _, tokens: np.maximum(tokens, 128)), []
    for _ in range(6):
        depths.append(planner.decide(8, 0, 100).depth)
        planner.record(StepLoad(16, 8), H100.seconds(StepLoad(16, 8)), 0, 8)
    assert any(depths)
    assert bool(depths[0]) != catches_up


@pytest.mark.parametrize(("written", "left", "is_scouted"), [(0, 16, True), (90, 200, True), (90, 4, False)])
def test_a_trial_reads_a_long_prompt_unless_its_answer_is_about_to_end(written, left, is_scouted):
    drafter = DrafterLimits(nodes=15, drafting_limit=8000, absorbs=True, planned_depth=5)
    limits = Limits(rows=4, tokens=256, num_pages=999, page_size=16, max_model_len=8192, drafter=drafter)
    policy = AdaptiveDrafts(Buckets.choose(limits, 20, False), True)
    sequence = Sequence(NewSequence(0, [0] * 4000, 4000 + written + left, SamplingParams(), 0))
    sequence.tokens += [0] * written
    sequence.row, policy.backlogs[0] = 0, 4000 + written
    policy.begin([sequence], [])
    assert policy.is_deep(sequence) == is_scouted


def test_one_slow_step_does_not_leave_a_cold_batch_verifying_too_much():
    for seed in range(8):
        planner = Planner((), True, True, 256)
        planner.record(StepLoad(256, 8), CPU.seconds(StepLoad(256, 8)), 248, 8)
        planner.record(StepLoad(16, 16), 4 * CPU.seconds(StepLoad(16, 16)), 0, 8)
        assert simulate(CPU, 8, planner=planner, steps=60, seed=seed)[0] > 0.9


def test_while_only_prompts_have_been_timed_unlikely_nodes_do_not_displace_them():
    gains = np.tile([0.25, 0.1, 0.05], (8, 1))
    gains[0, 0] = 0.9
    for seed in range(20):
        planner, rng = Planner((), True, True, 256), np.random.default_rng(seed)
        for requests in range(1, 9):
            planner.record(StepLoad(256, requests), rng.lognormal(0, 0.1), 256 - requests, requests)
        assert planner.share(gains, 0, 248).tolist() == [1, 0, 0, 0, 0, 0, 0, 0]


def test_under_load_the_budget_goes_to_the_likeliest_nodes():
    planner = Planner((), True, True, 256)
    simulate(CPU, 6, planner=planner)  # From eight on, even a sure node barely pays.
    gains = np.tile(0.2 ** np.arange(1, 16), (6, 1))
    gains[3] = 0.99 ** np.arange(1, 16)
    planner._probes.current = None
    counts = planner.share(gains, 0, 0)
    assert counts[3] >= 3
    assert counts.sum() == counts[3]


@pytest.mark.parametrize("machine", [CPU, H100], ids=["cpu", "h100"])
def test_a_resting_drafter_is_tried_again_and_comes_back_when_it_pays(machine):
    planner = Planner(machine.depths, True, True, 256)
    phases = [(0.05, 300), (0.95, 3000), (0.95, 100), (0.05, 200), (0.05, 200)]
    shares = [simulate(machine, 1, quality, steps, planner)[2] for quality, steps in phases]
    assert 0 < shares[0] < 0.15
    assert shares[2] > 0.9
    assert shares[4] < 0.15


def test_a_drafter_that_was_judged_on_text_which_the_lookups_copied_is_soon_tried_again():
    def copied(rng, machine, quality, depth, p_min):
        return Forecast(0.95 ** np.arange(1, 16), np.zeros(15), depth, 0.95 ** np.arange(1, 16))

    planner = Planner(CPU.depths, True, True, 256)
    with mock.patch.dict(globals(), forecast=copied):
        simulate(CPU, 1, 0.8, 24, planner)
    assert (planner._settled.depth, planner._network_trial.steps_left) == (0, 0)
    assert simulate(CPU, 1, 0.8, 100, planner)[2] > 0.4


def test_a_network_works_if_it_only_tells_which_of_the_lookups_guesses_are_right():
    def picked(rng, machine, quality, depth, p_min):
        """The lookups have 15 guesses with equal claims. The network knows which three are likely."""
        gains = np.array([0.8, 0.6, 0.4, *[0.01] * 12]) if depth else np.full(15, 0.128)
        return Forecast(gains, np.zeros(15), min(depth, 3), np.full(15, 0.128))

    with mock.patch.dict(globals(), forecast=picked):
        speedup, _, with_model = simulate(CPU, 1, 0.8, 200)
    assert speedup > 1.6
    assert with_model > 0.85


def test_a_trial_is_not_cut_short_before_steps_have_been_timed():
    planner, depths = Planner(CPU.depths, True, True, 256), []
    planner.record(StepLoad(1, 1, 0, 1, 5, 5), 1.0, 0, 1)
    for _ in range(20):
        choice = planner.decide(1, 0, 0)
        depths.append(choice.depth)
        planner.note([Forecast(np.zeros(15), np.ones(15), choice.depth, np.zeros(15))], choice)
        planner.record(StepLoad(1, 1), None, 0, 1)
    assert depths.count(5) == 12


def test_the_newest_drafts_decide_at_any_batch_size():
    planner = Planner((), True, True, 256)
    simulate(CPU, 20, planner=planner, steps=30)
    dull, sure = (Forecast(np.full(15, gain), np.zeros(15), 0, np.zeros(15)) for gain in (0.0, 0.99))
    # Four steps of 20 requests use 80 of the 96 forecasts, so the 16 oldest must not count.
    usual = planner._rate([dull] * 96, 0, 20, 0)
    assert planner._rate([dull] * 80 + [sure] * 16, 0, 20, 0) > usual
    assert planner._rate([sure] * 16 + [dull] * 80, 0, 20, 0) == usual


def test_lookups_are_not_judged_cold_and_get_runs_of_steps_while_they_rest():
    planner, runs = Planner((), True, True, 256), []
    for _ in range(3000):
        choice = planner.decide(1, 0, 0)
        runs.append("x" if choice.lookups else " ")
        planner.note([Forecast(np.zeros(15), np.zeros(15), 0, np.zeros(15))] * choice.lookups, choice)
        planner.record(StepLoad(1, 1, 0, choice.lookups), 1 + 0.05 * choice.lookups, 0, 1)
    assert runs[:200].count("x") > 180
    assert runs[500:].count("x") < 0.2 * 2500
    assert "x" * 10 in "".join(runs[500:])


def test_a_node_behind_ones_that_a_grammar_rules_out_is_verified():
    assert Planner((), True, True, 256).share(np.array([[0, 0, 0.6, 0]]), 0, 0).tolist() == [3]


def test_a_draft_model_catches_up_only_on_requests_that_have_enough_left_to_write():
    drafter = DrafterLimits(nodes=15, drafting_limit=2000, absorbs=True, planned_depth=5)
    limits = Limits(rows=4, tokens=256, num_pages=999, page_size=16, max_model_len=2048, drafter=drafter)
    policy, planner = AdaptiveDrafts(Buckets.choose(limits, 20, False), True), Planner(CPU.depths, True, True, 256)
    simulate(CPU, 1, 0.7, planner=planner)
    choice = max((planner.decide(1, 0, 0) for _ in range(3)), key=lambda choice: choice.depth)
    assert 3 < choice.reach < 100  # it saves tens of milliseconds a token, and absorbs one in 1.5
    running = []
    for row, (length, left) in enumerate([(900, 2), (900, 1000), (3, 2)]):
        running.append(Sequence(NewSequence(row, [0] * length, length + left, SamplingParams(), 0)))
        running[-1].row, policy.backlogs[row] = row, length
    with mock.patch.object(policy.planner, "decide", return_value=choice._replace(reach=10, scouting=False)):
        policy.begin(running, [])
    assert list(map(policy.is_deep, running)) == [False, True, True]


@pytest.mark.parametrize(("requests", "works"), [(1, True), (8, False)])
def test_lookups_that_barely_pay_keep_working_for_one_request_and_rest_in_a_batch(requests, works):
    planner, draft = Planner((), True, True, 256), Forecast(np.array([0.015]), np.zeros(1), 0, np.zeros(1))
    planner.note([draft] * 300, planner.decide(requests, 0, 0))
    planner.record(StepLoad(1, 1), 1.0, 0, 1)
    with mock.patch.object(planner.costs, "seconds", lambda load: 1.0 + 0 * load.tokens):
        assert planner.decide(requests, 0, 0).lookups == works


def test_a_long_run_of_plain_steps_is_only_sampled_yet_followed():
    planner = Planner((), True, True, 256)
    for step in range(400):
        planner.record(StepLoad(8, 8), 1.0 if step < 200 else 1.3, 0, 8)
    assert planner.costs.steps < 120
    assert planner.costs.seconds(StepLoad(8, 8)) == pytest.approx(1.3, rel=0.02)
