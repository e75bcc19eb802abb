"""The planner against make-believe machines and drafters, with no model."""

import dataclasses
import itertools
import random
from unittest import mock

import numpy as np
import pytest

from sdjax.core.speculation.cost_model import StepLoad
from sdjax.core.speculation.forecast import Forecast, accept_probs_at
from sdjax.core.speculation.planner import Planner, Setting, Traffic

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
    """A bush from the model-free drafters, which now and then find a long match, beside a draft model's chain."""
    chain = np.cumprod(rng.beta(2 * quality, 2 * (1 - quality), depth))
    if machine.stops_early:
        chain = chain[: 1 + int((chain > p_min).sum())]
    bush = 0.95 ** np.arange(1, 13) if rng.random() < 0.05 else 0.3 * rng.random() / np.arange(1, 64) ** 0.9
    probs = np.concatenate([chain, bush * (1 - chain[:1].sum()), np.zeros(63)])
    order = np.argsort(-probs, kind="stable")[: machine.nodes]
    claims = np.concatenate([0 * chain, bush, np.zeros(63)])
    return Forecast(probs[order], np.where(order < len(chain), order + 1, 0), claims[order], len(chain))


def planner_for(depths=(), has_model_free=True, catches_up=True, max_tokens=256, *more, seed=0):
    planner = Planner(depths, has_model_free, catches_up, max_tokens, *more)
    planner.random = random.Random(seed).random
    return planner


def simulate(machine, requests, quality=None, steps=300, planner=None, fixed=None, seed=0):
    """The speed-up, the mean nodes verified for a request, and the share of steps with the draft model."""
    rng, most = np.random.default_rng(seed), 256 if machine is CPU else 2048
    planner = planner or planner_for(machine.depths if quality else (), max_tokens=most)
    planner.record(StepLoad(200, 1), machine.seconds(StepLoad(200, 1)), 200, 1)
    probs, tokens, seconds, verified, model_steps = np.zeros((requests, machine.nodes)), 0, 0, 0, 0
    for step in range(steps):
        setting = planner.choose_setting(Traffic(requests))
        counts = planner.nodes_to_verify(probs, 0, 0)
        p_min, served = planner.p_min, requests if planner.best.depth else 1
        if fixed:
            setting, counts, p_min, served = Setting(True, fixed[0]), [fixed[1]] * requests, 0, requests
        served *= setting.depth > 0
        gained = requests + sum(row[:count].sum() for row, count in zip(probs, counts, strict=True))
        count = requests if setting.model_free else served
        drafts = [forecast(rng, machine, quality or 0.5, setting.depth * (i < served), p_min) for i in range(count)]
        probs = np.array([one.accept_probs for one in drafts] + [np.zeros(machine.nodes)] * (requests - count))
        levels, size = max((one.depth for one in drafts), default=0), requests + sum(counts)
        load = StepLoad(size, size, 0, count, levels, levels * served)
        noise = rng.lognormal(0, 0.08) * (1 + 0.2 * np.sin(step / 40)) * (5 if rng.random() < 0.01 else 1)
        planner.record_drafts(drafts, setting.depth)
        planner.record(load, machine.seconds(load) * noise, 0, round(gained))
        tokens, seconds, verified = tokens + gained, seconds + machine.seconds(load), verified + sum(counts)
        model_steps += served == requests
    speedup = tokens / seconds * machine.seconds(StepLoad(requests, requests)) / requests
    return speedup, verified / steps / requests, model_steps / steps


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
def test_a_draft_model_that_does_not_pay_is_paused_and_costs_little(machine, requests):
    speedup, _, with_model = simulate(dataclasses.replace(machine, level=3 * machine.level), requests, 0.1, steps=300)
    assert speedup > 0.98
    assert with_model < 0.15


@pytest.mark.parametrize(("machine", "requests", "is_tried"), [(CPU, 1, True), (CPU, 16, False), (H100, 16, True)])
def test_a_draft_model_is_tried_at_once_only_where_verifying_more_tokens_is_cheap(machine, requests, is_tried):
    planner = planner_for(machine.depths)
    for _ in range(10):
        assert not planner.choose_setting(Traffic(requests)).depth
        planner.record(StepLoad(256, requests), machine.seconds(StepLoad(256, requests)), 250, 0)
    simulate(machine, requests, 0.7, steps=24, planner=planner)
    assert bool(planner._by_depth[5]) == is_tried


@pytest.mark.parametrize("catches_up", [True, False], ids=["draft model", "head"])
def test_a_draft_model_is_tried_if_only_plain_steps_have_been_timed(catches_up):
    planner, depths = planner_for(H100.depths, False, catches_up, 512, lambda _, tokens: np.maximum(tokens, 128)), []
    for _ in range(12):
        depths.append(planner.choose_setting(Traffic(8)).depth)
        planner.record(StepLoad(16, 8), H100.seconds(StepLoad(16, 8)), 0, 8)
    assert any(depths)


@pytest.mark.parametrize(("requests", "depth"), [(1, 5), (8, 0)])
def test_while_compiling_keeps_steps_from_being_timed_only_a_small_batch_uses_the_draft_model(requests, depth):
    planner = planner_for(CPU.depths)
    for _ in range(3):
        planner.record(StepLoad(requests, requests), None, 0, requests)
    assert planner.choose_setting(Traffic(requests)).depth == depth


def test_one_slow_step_does_not_leave_a_cold_batch_verifying_too_much():
    for seed in range(8):
        planner = planner_for()
        planner.record(StepLoad(256, 8), CPU.seconds(StepLoad(256, 8)), 248, 8)
        planner.record(StepLoad(16, 16), 4 * CPU.seconds(StepLoad(16, 16)), 0, 8)
        assert simulate(CPU, 8, planner=planner, steps=60, seed=seed)[0] > 0.9


def test_while_only_prompts_have_been_timed_unlikely_nodes_do_not_displace_them():
    probs = np.tile([0.25, 0.1, 0.05], (8, 1))
    probs[0, 0] = 0.9
    for seed in range(20):
        planner, rng = planner_for(), np.random.default_rng(seed)
        for requests in range(1, 9):
            planner.record(StepLoad(256, requests), rng.lognormal(0, 0.1), 256 - requests, requests)
        assert planner.nodes_to_verify(probs, 0, 248).tolist() == [1, 0, 0, 0, 0, 0, 0, 0]


def test_under_load_the_budget_goes_to_the_likeliest_nodes():
    planner = planner_for()
    simulate(CPU, 6, planner=planner)  # From eight on, even a sure node barely pays.
    probs = np.tile(0.2 ** np.arange(1, 16), (6, 1))
    probs[3] = 0.99 ** np.arange(1, 16)
    counts = planner.nodes_to_verify(probs, 0, 0)
    assert counts[3] >= 3
    assert counts.sum() == counts[3]


@pytest.mark.parametrize("machine", [CPU, H100], ids=["cpu", "h100"])
def test_a_paused_drafter_is_tried_again_and_comes_back_when_it_pays(machine):
    planner = planner_for(machine.depths)
    phases = [(0.05, 300), (0.95, 3000), (0.95, 100), (0.05, 200), (0.05, 200)]
    shares = [simulate(machine, 1, quality, steps, planner)[2] for quality, steps in phases]
    assert 0 < shares[0] < 0.15
    assert shares[2] > 0.9
    assert shares[4] < 0.15


def test_a_drafter_that_was_judged_on_text_which_the_model_free_drafters_copied_is_soon_tried_again():
    def copied(rng, machine, quality, depth, p_min):
        return Forecast(0.95 ** np.arange(1, 16), np.zeros(15), 0.95 ** np.arange(1, 16), depth)

    planner = planner_for(CPU.depths)
    with mock.patch.dict(globals(), forecast=copied):
        simulate(CPU, 1, 0.8, 24, planner)
    assert planner.best.depth == 0
    assert simulate(CPU, 1, 0.8, 100, planner)[2] > 0.4


def test_a_draft_model_works_if_it_only_tells_which_of_the_model_free_drafters_guesses_are_right():
    def picked(rng, machine, quality, depth, p_min):
        """The model-free drafters have 15 guesses with equal claims. The draft model knows which three are likely."""
        probs = np.array([0.8, 0.6, 0.4, *[0.01] * 12]) if depth else np.full(15, 0.128)
        return Forecast(probs, np.zeros(15), np.full(15, 0.128), min(depth, 3))

    with mock.patch.dict(globals(), forecast=picked):
        speedup, _, with_model = simulate(CPU, 1, 0.8, 200)
    assert speedup > 1.6
    assert with_model > 0.85


def test_a_draft_model_is_not_explored_for_ever_on_a_request_that_copies():
    copies = itertools.cycle([True, False, False, False])

    def copied_by_one(rng, machine, quality, depth, p_min):
        """The draft model is explored on the first request, which copies, and adds nothing."""
        probs = 0.95 ** np.arange(1, 16) * next(copies)
        return Forecast(probs, np.zeros(15), probs, depth)

    planner = planner_for(H100.depths)
    with (
        mock.patch.dict(globals(), forecast=copied_by_one),
        mock.patch.object(planner, "_drop_drafts_between") as tried,
    ):
        simulate(dataclasses.replace(H100, nodes=15), 4, 0.8, 300, planner)
    assert 0 < sum(call.args[1] > 0 for call in tried.call_args_list) < 8


def test_a_draft_model_gets_no_credit_for_what_a_prediction_supplies():
    drafted = Forecast(0.9 ** np.arange(1, 6), np.arange(1, 6), np.zeros(5), 5).beside(0.98 ** np.arange(1, 5))
    assert accept_probs_at(5, [drafted]).sum() == pytest.approx(accept_probs_at(0, [drafted]).sum(), abs=0.02)


def test_a_paused_draft_model_is_explored_less_often_the_more_it_would_have_to_read():
    def explorations(tokens):
        planner = planner_for(CPU.depths)
        simulate(CPU, 1, 0.1, 100, planner)
        prompt = StepLoad(200, 1, drafts=1, passes=1, drafter_tokens=200)
        planner.record(prompt, CPU.seconds(prompt), 0, 1)
        traffic = Traffic(1, backlog=100, least_backlog=tokens)
        return sum(planner.choose_setting(traffic).depth > 0 for _ in range(6000))

    assert explorations(10) > 3 * explorations(4000)


def test_a_draft_model_is_paused_as_soon_as_a_batch_arrives_and_resumes_only_if_its_backlog_is_worth_reading():
    planner = planner_for(CPU.depths)
    simulate(CPU, 1, 0.8, 100, planner)
    assert planner.best.depth
    prompt = StepLoad(200, 1, drafts=1, passes=1, drafter_tokens=200)
    planner.record(prompt, CPU.seconds(prompt), 0, 1)
    planner._steps_to_review = 6
    planner.random = lambda: 1.0
    assert not planner.choose_setting(Traffic(32)).depth
    for backlog, resumes in ((1000, False), (0.1, True)):
        assert any(planner.choose_setting(Traffic(1, backlog=backlog)).depth for _ in range(6)) == resumes


def test_the_newest_drafts_decide_at_any_batch_size():
    planner = planner_for()
    simulate(CPU, 20, planner=planner, steps=30)
    dull, sure = (Forecast(np.full(15, gain), np.zeros(15), np.zeros(15), 0) for gain in (0.0, 0.99))
    # Four steps of 20 requests use 80 of the 96 forecasts, so the 16 oldest must not count.
    usual = planner._rate([dull] * 96, 0, Traffic(20))
    assert planner._rate([dull] * 80 + [sure] * 16, 0, Traffic(20)) > usual
    assert planner._rate([sure] * 16 + [dull] * 80, 0, Traffic(20)) == usual


def test_a_node_behind_ones_that_a_grammar_rules_out_is_verified():
    assert planner_for().nodes_to_verify(np.array([[0, 0, 0.6, 0]]), 0, 0).tolist() == [3]


@pytest.mark.parametrize("machine", [CPU, H100], ids=["cpu", "h100"])
def test_exploring_keeps_to_its_budget(machine):
    """With drafters that never yield anything, all that is lost goes into trying them again."""

    def useless(rng, machine, quality, depth, p_min):
        return Forecast(np.zeros(machine.nodes), np.ones(machine.nodes), np.zeros(machine.nodes), depth)

    with mock.patch.dict(globals(), forecast=useless):
        speedup, _, with_model = simulate(machine, 1, 0.5, steps=5000)
    assert with_model > 12 / 5000
    assert speedup > 0.975


def test_paused_model_free_drafters_are_explored_and_come_back():
    def nothing(rng, machine, quality, depth, p_min):
        return Forecast(np.zeros(15), np.zeros(15), np.zeros(15), 0)

    planner = planner_for()
    with mock.patch.dict(globals(), forecast=nothing):
        simulate(CPU, 8, planner=planner, steps=200)
    assert planner.best == Setting()
    simulate(CPU, 1, planner=planner, steps=300)
    assert planner.best == Setting(model_free=True)


def test_the_cost_model_follows_a_machine_that_slows_down():
    planner = planner_for()
    for step in range(400):
        planner.record(StepLoad(8, 8), 1.0 if step < 200 else 1.3, 0, 8)
    assert planner.costs.seconds(StepLoad(8, 8)) == pytest.approx(1.3, rel=0.02)
