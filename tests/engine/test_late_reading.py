"""Under the planner, a first token does not wait for the draft model to read the prompt."""

import contextlib
from unittest import mock

import pytest

from sdjax.core.runner.step_io import Launched
from sdjax.core.speculation.planner import Setting
from tests.support.helpers import core_of, generate, greedy, ids, plain_llm, shared_llm, tiny


@contextlib.contextmanager
def always_drafting():
    """Yields an engine whose draft model runs in every step, and the list of its plans. A step has 32 tokens."""
    llm = shared_llm(tiny(), {"method": "auto", "model": tiny(noise=0.02)})
    scheduler, plans = core_of(llm).scheduler, []

    def schedule(*arguments):
        plans.append(type(scheduler).schedule(scheduler, *arguments))
        return plans[-1]

    setting = Setting(True, core_of(llm).runner.buckets.depths[-1])
    choices = {"choose_setting": lambda _: setting, "nodes_to_verify": lambda probs, *_: (probs > 0).sum(1)}
    with (
        mock.patch.multiple(scheduler.policy.planner, **choices, best=setting, p_min=0.0, forget_text=lambda: None),
        mock.patch.object(scheduler, "schedule", schedule),
    ):
        yield llm, plans


def test_a_lone_prompt_is_read_from_its_last_chunk_on_and_then_drafted_for():
    with always_drafting() as (llm, plans):
        assert generate(llm, [ids(90)], greedy(40)) == generate(plain_llm(tiny()), [ids(90)], greedy(40))
    drafting = [plan.drafting[0] for plan in plans if plan]
    assert [bool(one.token_budget) for one in drafting[:3]] == [False, False, True]
    assert drafting[2].drafts and not drafting[2].use_draft_model
    assert drafting[6].use_draft_model
    assert llm.spec_stats().tokens_per_step > 2


def test_the_prompts_of_a_batch_are_read_with_the_target():
    with always_drafting() as (llm, plans):
        generate(llm, [ids(90), ids(5, seed=1)], greedy(4))
    assert all(plan.drafting[0].token_budget for plan in plans[:3])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_paused_draft_models_backlog_is_what_the_device_has_yet_to_read(is_async):
    with always_drafting() as (llm, plans), mock.patch.object(core_of(llm), "async_scheduling", is_async):
        core, engine = core_of(llm), llm.llm_engine
        engine.add_request("0", {"prompt_token_ids": ids(6, seed=3) * 4}, greedy(200))
        for _ in range(3):
            engine.step()
        with mock.patch.object(core.scheduler.policy.planner, "choose_setting", lambda _: Setting(True, 0)):
            for _ in range(10):
                engine.step()
            core.async_scheduling = False
            engine.step()
        (sequence,) = core.scheduler.running
        unread = len(sequence.tokens) - core.runner.state.proposer.sources[-1].absorbed[sequence.row]
        verified = sum(plan.scheduled[0].tokens for plan in plans[3:])
        assert core.scheduler.policy.backlogs[sequence.row] == unread < verified / 2
        for _ in range(4):
            engine.step()
        engine.abort_request("0")
    assert plans[-1].drafting[0].use_draft_model


@pytest.mark.parametrize("reader", ["read_forecast", "read_predicted"])
def test_the_first_token_is_returned_before_the_first_draft_is_awaited(reader):
    awaiting = mock.patch.object(Launched, reader, autospec=True, side_effect=getattr(Launched, reader))
    with always_drafting() as (llm, plans), awaiting as awaited:
        engine = llm.llm_engine
        generate(llm, [ids(5)], greedy(3))
        awaited.reset_mock()
        engine.add_request("0", {"prompt_token_ids": ids(9, seed=2)}, greedy(12))
        (first,) = engine.step()
        assert len(first.outputs[0].token_ids) == 1
        assert not awaited.called
        (second,) = engine.step()
        engine.abort_request("0")
    assert awaited.call_count == 2
    assert plans[-1].scheduled[0].tokens > 1
    assert len(second.outputs[0].token_ids) > 2
