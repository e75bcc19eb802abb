"""What a card before Ampere gets, such as a T4. `tests/engine/test_stand_in_driver.py` starts an engine on one."""

import pytest

from sdjax.bench.estimate import Estimate
from sdjax.platform.gpu_specs import GPU_SPECS
from tests.support.helpers import tiny

T4 = GPU_SPECS["t4"]


@pytest.mark.parametrize(
    ("model", "options", "dtype", "ending"),
    [
        ("Qwen2.5-0.5B", {}, "float16", "kernels."),
        ("Qwen2.5-0.5B", {"kernels": "triton"}, "float16", "kernels."),
        ("Qwen2.5-0.5B", {"kernels": "reference"}, "float16", "kernels."),
        ("Qwen2.5-0.5B", {"dtype": "bfloat16"}, "bfloat16", 'dtype="float16" is several times faster.'),
        ("Gemma-4-E4B", {"quantization": "int4"}, "bfloat16", "may overflow in it."),
        (None, {}, "float32", "kernels."),
    ],
    ids=str,
)
def test_a_t4_runs_the_reference_in_the_type_that_one_line_names(model, options, dtype, ending, caplog):
    target = Estimate.of(model or tiny(), T4, **options).sizing.programs.target
    assert (target.dtype, target.backend.kernels, target.backend.arch) == (dtype, "reference", None)
    (line,) = caplog.messages
    assert f"runs in {dtype} on the reference" in line and line.endswith(ending)


def test_bfloat16_on_a_t4_keeps_room_for_a_float32_copy_of_the_largest_matrix():
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    narrow, widened = (Estimate.of("Qwen2.5-3B", T4, dtype=dtype, **sizes).sizing for dtype in ("float16", "bfloat16"))
    head_in_float32 = 151_936 * 2048 * 4
    assert narrow.step_bytes < head_in_float32 < widened.step_bytes


def test_a_t4_that_is_too_small_for_float32_is_advised_float16():
    assert 'dtype="float16"' in Estimate.of("Llama-3.1-8B", T4, dtype="float32").sizing.problem
