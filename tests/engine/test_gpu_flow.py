"""What only a GPU would do, run on any device: fused steps, its side of each branch, and 16-bit activations."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax.platform import control
from sdjax.spec import Ngram
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import (
    core_of,
    draft,
    generate,
    greedy,
    ids,
    quick_among,
    reference_greedy,
    reference_logits,
    repetitive,
    small_llm,
    timed_as_a_large_model,
    tiny,
)

ROWS = np.random.default_rng(0).normal(size=(3, 3000)).astype(np.float32)
HELPERS = {
    "only_if": lambda x: control.only_if((x > 0).any(), lambda y: jnp.minimum(y, 0), x),
    "map_rows": lambda x: control.map_rows(lambda row: row.sum(1), jnp.int32(3), x),
    "short_loop": lambda x: control.short_loop(1, 4, lambda i, y: y * i, x),
    "loop_while": lambda x: control.loop_while(1, 4, lambda i, y: i < 9, lambda i, y: y + i, x),
    "once": lambda x: control.once(lambda i: x[i], jnp.arange(2)),
    "argmax": control.argmax,
    "top_k": lambda x: control.top_k(x, 5),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", HELPERS)
def test_the_gpus_branch_of_each_helper_gives_the_cpus_result(name):
    helper = jax.jit(HELPERS[name])
    usual, usual_text = helper(ROWS), str(helper.trace(ROWS).jaxpr)
    with control.gpu_branches(True):
        mimicked, text = helper(ROWS), str(helper.trace(ROWS).jaxpr)
    assert ("platform_index" in usual_text, "platform_index" in text) == (True, False)
    jax.tree.map(lambda got, expected: np.testing.assert_allclose(got, expected, rtol=1e-4), mimicked, usual)


def launches_of_decode_steps(llm, prompts, tokens):
    """For each step that only decodes: its requests, its tokens, the programs that it launched, and their shape."""
    runner, started = core_of(llm).runner, []
    execute_model = runner.execute_model

    def noting(plan, shape, *more):
        started.append((plan, shape, call.call_count))
        return execute_model(plan, shape, *more)

    with (
        mock.patch.object(runner, "execute_model", noting),
        mock.patch.object(runner.compiler, "call", wraps=runner.compiler.call) as call,
    ):
        outputs = generate(llm, prompts, greedy(tokens))
    names = [one.args[0].__name__ for one in call.call_args_list]
    ends = [*(first for _, _, first in started[1:]), len(names)]
    steps = [
        (len(plan.scheduled), sum(work.tokens for work in plan.scheduled), names[first:end], shape)
        for (plan, shape, first), end in zip(started, ends, strict=True)
        if all(work.decodes for work in plan.scheduled)
    ]
    assert outputs[-1] == reference_greedy(tiny(), prompts[-1], tokens)
    return steps


@pytest.mark.parametrize("method", quick_among(["none", "draft model", "head with a tree", "auto"], "draft model"))
@pytest.mark.matrix_except("draft model")
def test_a_decode_step_is_one_launch_for_1_8_and_64_requests(method):
    eagle3 = head("eagle3", LAYOUTS["eagle3"][1], tiny()).folder
    config = {"none": None, "draft model": draft(tiny(noise=0.1)), "head with a tree": draft(eagle3, num_tree_nodes=7)}
    config["auto"] = {"method": "auto", "num_speculative_tokens": 3, "num_tree_nodes": 7}
    sizes = {"max_num_seqs": 64, "max_num_batched_tokens": 192, "num_gpu_blocks_override": 400, "max_model_len": 64}
    llm = small_llm(tiny(), config[method], like_gpu=True, fused_rows=(1, 8), **sizes)
    if method == "auto":
        timed_as_a_large_model(llm)
    for requests in (1, 8, 64):
        steps = launches_of_decode_steps(llm, [ids(2, seed) for seed in range(requests)], 40)
        assert {tuple(names) for _, _, names, _ in steps} == {("fused",)}
        whole = [(tokens, shape) for count, tokens, _, shape in steps if count == requests]
        assert any(tokens > requests or method in ("none", "auto") for tokens, _ in whole)
        assert all(shape.fused_rows == requests or (method != "none" and not shape.drafts) for _, shape in whole)
        assert all(tokens <= shape.tokens <= 192 for _, tokens, _, shape in steps)
    assert bool(llm.spec_stats().num_accepted_tokens) == (method != "none")


@dataclasses.dataclass(frozen=True)
class ReadsProcessors(Ngram):
    def propose(self, weights, state, requests):
        chain, state = super().propose(weights, state, requests)
        return chain.replace(count=jnp.where(requests.processors.min_length[requests.row] == 0, chain.count, 0)), state


def test_a_proposer_may_read_the_logits_processors_in_a_step_that_is_not_given_them():
    llm = small_llm(tiny(), {"proposer": ReadsProcessors(3, shortest=1)}, like_gpu=True)
    assert generate(llm, [repetitive(70)], greedy(40)) == [reference_greedy(tiny(), repetitive(70), 40)]
    assert llm.spec_stats().num_accepted_tokens


@pytest.mark.parametrize(("dtype", "kernels"), [("bfloat16", "reference"), ("float16", "triton")])
@pytest.mark.matrix
def test_16_bit_activations_choose_the_tokens_of_transformers_up_to_rounding(dtype, kernels):
    config, prompts = draft(tiny(noise=0.1), num_tree_nodes=4), [ids(11), ids(3)]
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 10, "block_size": 4}
    length = 8 if kernels == "triton" else 16  # Interpreting is slow.
    llm = small_llm(tiny(), config, like_gpu=True, dtype=dtype, kernels=kernels, **sizes)
    runner = core_of(llm).runner
    assert (runner.state.hidden.dtype, runner.target.abstract.backend.kernels) == (dtype, kernels)
    assert not runner.target.abstract.backend.disabled
    for prompt, output in zip(prompts, generate(llm, prompts, greedy(length)), strict=True):
        logits = reference_logits(tiny(), prompt + output)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(length), output]).max() < 20 * float(jnp.finfo(dtype).eps)
    assert llm.spec_stats().num_accepted_tokens
    fused = [program for (name, *_), program in runner.compiler._executables.items() if name == "fused"]
    assert fused
    assert not any(" conditional(" in program.as_text() for program in fused)
