"""A drafter in plain Python, in the engine."""

import dataclasses
import functools
import pickle
import threading
import traceback

import jax
import numpy as np
import pytest
from jax.sharding import SingleDeviceSharding

from sdjax import LLM, SamplingParams, StructuredOutputsParams, spec
from sdjax.core.compilation.program_keys import engine_key
from sdjax.core.host_drafter import HostDrafter
from sdjax.core.messages import NewSequence
from sdjax.core.scheduler_output import FROM_DRAFTER, FROM_HOST, HostDraft
from sdjax.core.sequence import Sequence
from sdjax.host_proposer import ask
from tests.support.helpers import (
    assert_idle,
    core_of,
    generate,
    greedy,
    ids,
    plain_llm,
    run,
    small_llm,
    timed_as_a_large_model,
    tiny,
    with_tokenizer,
)
from tests.support.proposers import Lookup

PROMPTS = [ids(9), ids(20, seed=1), ids(3, seed=2)]
PARAMS = [greedy(), SamplingParams(seed=1, max_tokens=24), SamplingParams(seed=2, max_tokens=24, top_k=5)]


@functools.cache
def folder():
    return with_tokenizer(tiny())


class Function(spec.HostProposer):
    def __init__(self, function=None):
        self.function = function

    def propose(self, tokens):
        return self.function(tokens)


def knowing(params):
    """Returns the plain texts, and a function that drafts a wrong token beside three right ones."""
    texts = generate(plain_llm(folder()), PROMPTS, params)

    def draft(tokens):
        whole = next(prompt + text for prompt, text in zip(PROMPTS, texts, strict=True) if prompt[:3] == tokens[:3])
        right = whole[len(tokens) : len(tokens) + 3]
        tokens.clear()  # The list is the proposer's own.
        return [[(right[0] + 1) % 256], right]

    return texts, draft


@functools.cache
def shared():
    """An engine with async scheduling and fused steps. Each test gives its proposer a function."""
    proposer = Function()
    return small_llm(folder(), {"proposer": proposer, "num_tree_nodes": 4}, like_gpu=True), proposer


def test_the_text_is_the_same_and_every_right_draft_is_accepted():
    llm, proposer = shared()
    texts, proposer.function = knowing(PARAMS)
    llm.spec_stats(reset=True)
    results = run(llm, PROMPTS, [dataclasses.replace(one, trace=True) for one in PARAMS])
    assert [result.outputs[0].token_ids for result in results] == texts
    assert llm.spec_stats().num_steps == llm.spec_stats().num_drafts == 3 * 6
    assert "drafted by Function" in results[0].outputs[0].trace.html()


@pytest.mark.matrix
def test_it_works_beside_grammars_and_predictions():
    llm, proposer = shared()
    grammar = StructuredOutputsParams(regex="[a-f]{8}-[0-9]{8}")
    params = [greedy(structured_outputs=grammar), greedy(prediction="Something else"), greedy(speculate=False)]
    texts, proposer.function = knowing(params)
    llm.spec_stats(reset=True)
    assert generate(llm, PROMPTS, params) == texts
    assert llm.spec_stats().mean_acceptance_length > 2


def test_an_exception_fails_only_its_own_call_with_the_users_traceback():
    llm, proposer = shared()
    texts, draft = knowing(PARAMS)

    def faulty(tokens):
        return 1 / 0 if tokens[:3] == PROMPTS[1][:3] else draft(tokens)

    proposer.function = faulty
    stream = llm.stream({"prompt_token_ids": PROMPTS[0]}, PARAMS[0])
    streamed = next(stream).outputs[0].token_ids
    with pytest.raises(spec.ProposerError, match=r"Function\.propose raised ZeroDivisionError") as caught:
        generate(llm, PROMPTS[1:], PARAMS[1:])
    assert streamed + [token for chunk in stream for token in chunk.outputs[0].token_ids] == texts[0]
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert "return 1 / 0 if" in "".join(traceback.format_exception(error))
    assert_idle(llm)


def test_another_class_needs_no_other_programs():
    first, second = (small_llm(folder(), {"proposer": one}) for one in (Lookup(), Function(threading.Lock())))
    keys = [
        engine_key(core_of(llm).runner.programs.description, SingleDeviceSharding(jax.devices()[0]))
        for llm in (first, second)
    ]
    assert keys[0] is not None
    assert keys[0] == keys[1]


@pytest.mark.matrix
def test_under_auto_its_drafts_join_the_others():
    texts, draft = knowing(PARAMS)
    llm = timed_as_a_large_model(small_llm(folder(), {"method": "auto", "proposer": Function(draft)}))
    assert llm.llm_engine.info.proposers == ("Suffix", "Recycle", "Function")
    assert generate(llm, PROMPTS, PARAMS) == texts
    assert llm.spec_stats().tokens_per_step > 2


@pytest.mark.matrix
def test_replicas_get_a_copy_of_it_and_send_back_its_traceback():
    texts, draft = knowing(PARAMS)
    config = {"proposer": Function(lambda tokens: draft(tokens) if len(tokens) > 2 else {}["too short"])}
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 16}
    with LLM(folder(), speculative_config=config, dtype="float32", data_parallel_size=2, **sizes) as llm:
        with pytest.raises(spec.ProposerError, match="raised KeyError") as caught:
            generate(llm, [[1]], greedy())
        assert "in <lambda>" in caught.value.__notes__[0]
        assert generate(llm, PROMPTS, PARAMS) == texts
        assert llm.spec_stats().tokens_per_step > 3


def test_its_nodes_yield_to_the_devices_once_they_have_been_wrong():
    drafter = HostDrafter(Function(lambda tokens: [9]), vocab_size=16, depth=1, tree_nodes=1)
    sequence = Sequence(NewSequence(0, [1], 99, SamplingParams(), seed=0))
    origins = []
    for _ in range(4):
        origins += drafter.add_to(HostDraft([5], [-1], [0.3], [FROM_DRAFTER]), sequence).origins
        sequence.tokens.append(5)
    assert origins == [FROM_HOST, FROM_HOST, FROM_DRAFTER, FROM_DRAFTER]


@pytest.mark.parametrize(
    ("returned", "paths"),
    [
        ([], []),
        ([[]], []),
        (np.array([1, 2, 3]), [(1,), (1, 2)]),
        ([[1, 2], (1, 3), [], [4]], [(1,), (1, 2), (1, 3)]),
    ],
)
def test_a_draft_is_cut_to_its_depth_and_size(returned, paths):
    assert ask(Function(lambda tokens: returned), [0], 16, depth=2, nodes=3) == paths


@pytest.mark.parametrize("returned", [None, 3, "ab", [1.0], [True], [1, [2]], [[1], 2], [[[1]]], {1}, [16], [[-1]]])
def test_what_is_no_draft_is_named(returned):
    with pytest.raises(spec.ProposerError, match=r"Function\.propose (must return a list|returned the id)"):
        ask(Function(lambda tokens: returned), [0], 16, depth=2, nodes=3)


@dataclasses.dataclass(frozen=True)
class Looping(spec.Proposer):
    def propose(self, weights, state, requests):
        return [requests.tokens[0, place] for place in range(requests.length[0])]


def test_a_python_loop_in_a_traced_proposer_points_to_the_host_proposer():
    with pytest.raises(spec.ConformanceError, match=r"subclass sdjax\.spec\.HostProposer"):
        spec.check_proposer(Looping(2), tiny())
