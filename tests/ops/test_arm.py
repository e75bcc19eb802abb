"""Whole engines on the kernels for Arm, and those kernels' instructions. The other files here check their values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdjax import SamplingParams
from sdjax.ops.linear import make_matrix
from sdjax.ops.quant.block_forms import COMMON_FORMS
from sdjax.ops.quant.block_matrix import make_concatenated
from tests.support import arm
from tests.support.helpers import draft, generate, greedy, ids, reference_greedy, run, small_llm, tiny

OUTPUTS, INPUTS, ROWS = 64, 512, 8
# The manual's instructions for each 100 products of a weight and an input.
INSTRUCTIONS = {
    "neon_portable": {"bfloat16": 53, "Q4_K": 108, "Q8_0": 96},
    "neon_dot": {"bfloat16": 53, "Q4_K": 27, "Q8_0": 30},
    "neon_bf16": {"bfloat16": 28, "Q4_K": 27, "Q8_0": 26},
}


@pytest.mark.parametrize(
    ("build", "options"),
    [
        ("neon_portable", {"dtype": "float32"}),
        ("neon_dot", {"dtype": "bfloat16", "quantization": "int8"}),
        ("neon_bf16", {"dtype": "bfloat16"}),
        ("neon_bf16", {"dtype": "bfloat16", "quantization": "int4"}),
    ],
)
def test_a_request_in_a_batch_with_drafts_has_the_bits_that_it_has_alone_and_plain(build, options):
    with arm.as_if_native(build):
        llm = small_llm(tiny(), draft(tiny(noise=0.02), 3, num_tree_nodes=6), kernels=build, **options)
    prompts = [ids(9), ids(40, seed=1), ids(17, seed=2)]
    params = SamplingParams(temperature=0.5, seed=0, max_tokens=12, logprobs=2, ignore_eos=True)
    together = run(llm, prompts, params)
    assert llm.spec_stats().tokens_per_step > 1.5
    llm.reset_prefix_cache()
    for prompt, got in zip(prompts, together, strict=True):
        (alone,) = run(llm, [prompt], dataclasses.replace(params, speculate=False))
        assert got.outputs == alone.outputs
    if options["dtype"] == "float32":
        assert generate(llm, prompts[:1], greedy(12)) == [reference_greedy(tiny(), prompts[0], 12)]


@pytest.mark.parametrize("build", arm.PROCESSORS)
def test_a_product_takes_about_as_many_instructions_as_the_manual_says(build, tmp_path):
    log = tmp_path / "instructions"
    backend, dtype = arm.backend(build, log), jnp.dtype("bfloat16")
    apply = jax.jit(lambda matrix, live: matrix.apply(jnp.ones((ROWS, INPUTS)), live))

    def matrix_of(form, outputs):
        if form == "bfloat16":
            return make_matrix([np.ones((outputs, INPUTS))], dtype, backend)
        return make_concatenated([COMMON_FORMS[form].random(outputs, INPUTS)], dtype, backend)

    def instructions(matrix, live):
        with log.open("rb") as lines:
            lines.seek(0, 2)
            apply(matrix, live).block_until_ready()
            return sum(1 for _ in lines)

    def for_rows(matrix):
        apply(matrix, ROWS).block_until_ready()  # A first call also finds symbols and allocates.
        return instructions(matrix, ROWS) - instructions(matrix, 0)  # With no row, it only moves its arrays.

    counted = {}
    for form in INSTRUCTIONS[build]:
        # The difference leaves out the rounding of the inputs, which a real matrix shares among thousands of outputs.
        added = for_rows(matrix_of(form, 2 * OUTPUTS)) - for_rows(matrix_of(form, OUTPUTS))
        counted[form] = 100 * added / (ROWS * OUTPUTS * INPUTS)
    log.unlink()
    assert counted == pytest.approx(INSTRUCTIONS[build], rel=0.25)
