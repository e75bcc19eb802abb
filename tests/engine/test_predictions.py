"""Predictions in an engine. The text is random letters, so whatever is accepted has come from a prediction."""

import dataclasses
import logging
from unittest import mock

import pytest

from sdjax import SamplingParams
from sdjax.core.runner import auxiliary
from tests.support.chats import DRAFTING, chat_model
from tests.support.helpers import assert_idle, core_of, draft, greedy, ngram, shared_llm, timed_as_a_large_model

ENGINES = {
    **DRAFTING,
    "async auto": lambda: timed_as_a_large_model(
        shared_llm(chat_model(), {"method": "auto", "num_speculative_tokens": 4, "num_tree_nodes": 7}, True)
    ),
}


def letters(seed=1, **values):
    allowed = shared_llm(chat_model()).get_tokenizer().convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    return SamplingParams(seed=seed, max_tokens=120, allowed_token_ids=allowed, temperature=4, **values)


def outputs_of(llm, *params):
    return [result.outputs[0] for result in llm.generate(["Go"] * len(params), list(params), False)]


def predicting(params, **values):
    """Returns the parameters with the text of plain decoding as their prediction."""
    (plain,) = outputs_of(shared_llm(chat_model()), params)
    return dataclasses.replace(params, prediction=plain.text, **values)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.matrix_except("chain", "auto")
def test_a_prediction_is_drafted_from_and_changes_nothing(engine):
    text = predicting(letters()).prediction
    edited = text[3:30] + "INSERTED" + text[30:60] + "X" + text[61:80] + text[95:]
    params = [letters(prediction=prediction) for prediction in (text, edited, "0123456789")]
    same, near, useless = outputs_of(ENGINES[engine](), *params)
    assert same.text == near.text == useless.text == text
    assert same.rejected_prediction_tokens <= 3 < 60 < same.accepted_prediction_tokens
    assert near.accepted_prediction_tokens > 40 and near.rejected_prediction_tokens > 0
    assert useless.accepted_prediction_tokens == 0


def test_a_wrong_prediction_of_the_same_letters_soon_yields_to_a_good_drafter():
    llm = shared_llm(chat_model(), draft(chat_model(), 4))
    wrong = predicting(letters(seed=9)).prediction
    (output,) = outputs_of(llm, letters(prediction=wrong))
    assert output.text == predicting(letters()).prediction
    assert llm.spec_stats().num_accepted_tokens > 60  # The drafter alone has 95.


def test_without_a_drafter_a_prediction_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING):
        shared_llm(chat_model()).generate(["a", "b"], [greedy(3, prediction="a"), greedy(3, prediction="b")], False)
    assert caplog.text.count("prediction has no effect") == 1


def decode_steps(llm, *params):
    """Returns the outputs, and for each decode step the programs that it launched and whether it was left in flight."""
    core, steps = core_of(llm), []
    step = core.step

    def noting(*arguments):
        decodes = bool(core.scheduler.running) and not core.scheduler.waiting  # The list itself would fill.
        call.reset_mock()
        updates = step(*arguments)
        if decodes and call.called:
            steps.append((tuple(one.args[0].__name__ for one in call.call_args_list), core._in_flight is not None))
        return updates

    compiler = core.runner.compiler
    with mock.patch.object(core, "step", noting), mock.patch.object(compiler, "call", wraps=compiler.call) as call:
        return outputs_of(llm, *params), steps


@pytest.mark.parametrize("engine", ["async tree", "async auto"])
@pytest.mark.matrix_except("async auto")
def test_a_batch_with_a_prediction_stays_async_and_fused(engine):
    llm, predicted, other = ENGINES[engine](), predicting(letters()), letters(seed=2)
    outputs, steps = decode_steps(llm, predicted, other)
    assert [output.text for output in outputs] == [predicted.prediction, predicting(other).prediction]
    assert outputs[0].accepted_prediction_tokens > 60
    assert set(steps) <= {(("fused", "predict"), True), (("fused",), True)}
    assert steps[0] == (("fused", "predict"), True)
    assert set(decode_steps(llm, other)[1]) == {(("fused",), True)}


def test_a_prediction_is_drafted_from_while_the_planner_has_paused_the_drafters():
    llm, params = ENGINES["async auto"](), predicting(letters(seed=3))
    with mock.patch.object(core_of(llm).scheduler.policy, "_who_drafts", return_value=(False, False)):
        (output,) = outputs_of(llm, params)
    assert output.text == params.prediction
    assert output.accepted_prediction_tokens == llm.spec_stats().num_accepted_tokens > 60


def test_the_planner_forgets_its_drafts_with_the_drafters_history():
    llm = ENGINES["auto"]()
    outputs_of(llm, predicting(letters(seed=5)))
    planner = core_of(llm).scheduler.policy.planner
    assert max(forecast.accept_probs.sum() for forecast in planner._recent) > 3
    llm.reset_draft_history()
    assert not planner._recent


def test_each_request_has_only_its_own_prediction_and_an_engine_with_none_holds_none():
    llm, first, second = ENGINES["chain"](), predicting(letters()), predicting(letters(seed=2))
    core_of(llm).restart()
    outputs_of(llm, letters())
    assert core_of(llm).runner.state.predictions is None
    assert all(output.accepted_prediction_tokens > 80 for output in outputs_of(llm, first, second))
    llm.spec_stats(reset=True)
    for output in outputs_of(llm, letters(), letters(seed=2, prediction="0")):
        assert output.accepted_prediction_tokens == 0
    assert llm.spec_stats().num_accepted_tokens < 20


def test_more_predictions_than_one_launch_takes_are_all_drafted_from():
    count = auxiliary.PREDICTIONS_PER_LAUNCH + 2
    llm = shared_llm(chat_model(), ngram(4), max_num_seqs=count, max_num_batched_tokens=96, num_gpu_blocks_override=200)
    params = [predicting(letters(seed % 3)) for seed in range(count)]
    for output, own in zip(outputs_of(llm, *params), params, strict=True):
        assert output.text == own.prediction
        assert output.accepted_prediction_tokens > 80


@pytest.mark.parametrize("engine", ["chain", "async auto"])
@pytest.mark.parametrize("others", [0, 2], ids=["revised", "only masked"])
def test_a_prediction_works_beside_a_grammar_and_a_trace_tells_their_nodes_from_the_drafters(engine, others):
    constraint = {"regex": "[a-z]{40}FORCED[a-z]{40}"}
    params = predicting(SamplingParams(seed=1, max_tokens=120, temperature=4, structured_outputs=constraint))
    text = params.prediction
    params = dataclasses.replace(params, prediction=text[:20] + "123" + text[20:].replace("FORCED", ""), trace=True)
    llm = ENGINES[engine]()
    llm.reset_draft_history()  # Otherwise the drafter would know the text too.
    output = outputs_of(llm, params, *[letters()] * others)[0]
    assert output.text == text
    assert 45 < output.accepted_prediction_tokens <= 80
    unclaimed = [node for step in output.trace.steps for node in step.draft if not node.proposers]
    assert sum(node.accepted for node in unclaimed) > 20
    assert others or not any(node.text.isdigit() for node in unclaimed)


@pytest.mark.parametrize("engine", ["chain", "async auto"])
@pytest.mark.parametrize("frees_the_state", [False, True], ids=["preemption", "as in sleep"])
def test_a_prediction_goes_on_after_its_request_has_lost_its_row(engine, frees_the_state):
    llm, params = ENGINES[engine](), predicting(letters(seed=4))
    engine, core = llm.llm_engine, core_of(llm)
    engine.add_request("one", "Go", params)
    for _ in range(6):
        engine.step()
    core.reset_prefix_cache(recompute_running=True)
    if frees_the_state:
        core.runner.free()
    while engine.has_unfinished_requests():
        results = engine.step()
    (output,) = results[0].outputs
    assert output.text == params.prediction
    assert output.accepted_prediction_tokens > 70
    assert_idle(llm)
