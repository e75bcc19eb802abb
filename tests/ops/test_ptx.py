"""The start-up check of each Triton kernel, run from the very PTX that XLA makes for a card. See `support/ptx`."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from sdjax.models.loading.kernel_cases import KERNEL_CASES, QUANTIZED, BlockShape, LayerShape
from sdjax.models.loading.kernel_check import OPERATIONS_OF, check_kernel
from sdjax.models.specs import DeltaNetSpec
from sdjax.ops.quant.block_forms import COMMON_FORMS, BlockForm
from sdjax.ops.quant.block_matrix import make_concatenated
from sdjax.ops.triton.launch import launch
from sdjax.ops.triton.table import TRITON
from tests.support.cards import backend_like, needs_cuda_extra, running_ptx

pytestmark = [pytest.mark.apart, needs_cuda_extra]

BF16, F16 = jnp.dtype("bfloat16"), jnp.dtype("float16")
CARDS = ["rtx4090", "h100", "rtx3090", "rtx5090"]
# These have the heads of Qwen3.5-27B and of Llama-3.1-8B, for one KV head.
RULE = DeltaNetSpec(key_heads=1, value_heads=1, key_size=128, value_size=128, taps=4)
QWEN = LayerShape(5120, 6, 1, 256, qkv_bias=False, qk_norm=True, dtype=BF16, recurrence=RULE)
LLAMA = LayerShape(256, 4, 1, 128, qkv_bias=True, qk_norm=False, dtype=BF16, expert_size=64)
CASES = {name: (name, LLAMA if name in ("attention", "experts") else QWEN) for name in KERNEL_CASES} | {
    "fp8 cache write": ("rope and cache write", dataclasses.replace(QWEN, caches_in_fp8=True)),
    "fp8 attention": ("attention", dataclasses.replace(QWEN, caches_in_fp8=True)),
    "quantised": (QUANTIZED, BlockShape(COMMON_FORMS["Q4_K"], 384, BF16, has_experts=True)),
    "attention with sinks": ("attention", LayerShape(2880, 8, 1, 64, True, False, BF16, sinks=True)),
    "MXFP4": (QUANTIZED, BlockShape(COMMON_FORMS["MXFP4"], 320, BF16, has_experts=True)),
}
FORMS = COMMON_FORMS | {
    "GPTQ in 8 bits": BlockForm("int8", 128, "float16", zero=128, zero_points="int8"),
    "groups of 48": BlockForm("int4", 48, "bfloat16", zero=8),
}


def test_every_kernel_has_a_case():
    checked = {operation for name, _ in CASES.values() for operation in OPERATIONS_OF[name]}
    assert checked >= TRITON.operations.keys()


@pytest.mark.parametrize(
    ("card", "case"),
    [(card, case) for card in CARDS[:2] for case in CASES]
    + [(card, case) for card in CARDS[2:] for case in ("fp8 attention", "quantised")],
)
@pytest.mark.matrix_except(
    "rtx4090-add and norm", "rtx4090-attention", "rtx4090-attention with sinks", "rtx4090-convolution"
)
def test_a_kernel_passes_its_check(card, case):
    with running_ptx(card) as kernels:
        check_kernel(*CASES[case], backend_like(card, cores=8))
    assert kernels


def multiply(card, blocks, x, **options):
    with running_ptx(card, **options):
        matrix = make_concatenated([blocks], x.dtype, backend_like(card, cores=2))
        return np.asarray(jax.jit(lambda matrix, x: matrix.apply(x))(matrix, x))


@pytest.mark.parametrize(("card", "dtype"), [("rtx3090", BF16), ("h100", F16)], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.matrix_except("W4A16-float16", "Q4_K-bfloat16", "MXFP4-bfloat16")
def test_a_product_matches_float64_where_no_size_is_a_whole_tile(form, card, dtype):
    blocks = FORMS[form].random(150, 600)
    x = np.random.default_rng(0).normal(size=(11, 600)).astype(dtype)
    expected = x.astype(np.float64) @ blocks.decoded().astype(np.float64).T
    error = np.abs(multiply(card, blocks, x) - expected).max() / np.abs(expected).max()
    assert error < 2 * float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("encoding", "dtype", "scale"),
    [(encoding, dtype, 2.0**-4) for encoding in ("int4", "int5", "int6", "int8", "iq4") for dtype in (BF16, F16)]
    + [(encoding, BF16, scale) for encoding in ("fp4", "fp8") for scale in (2.0**-40, 2.0**30)]
    + [("fp4", F16, 2.0**10), ("fp8", F16, 2.0**-14)],
    ids=str,
)
@pytest.mark.matrix
def test_every_code_has_exactly_its_value(encoding, dtype, scale):
    """The identity reads the weights out."""
    blocks = BlockForm(encoding, 128, "float32", zero=128 * (encoding == "int8")).random(64, 128)
    blocks = blocks.replace(scales=np.full_like(blocks.scales, scale))
    got = multiply("rtx3090", blocks, np.eye(128, dtype=dtype))
    np.testing.assert_array_equal(got.T, blocks.decoded())


def without_barriers(name, text):
    return re.sub(r"bar\.sync\s+0;", "", text)


def with_wider_loads(name, text):
    """Each thread's first word of the norm's weight lies where its second did."""
    return re.sub(r"(ld\.global\.v4\.b32 \{[^}]*\}, \[ %rd\d+ \+ )0", r"\g<1>16", text)


def without_waits(name, text):
    return re.sub(r"cp\.async\.wait_group\s+\d+;", "", text)


def as_one_program(name, text):
    return text.replace("%ctaid.x", "0")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (without_barriers, "a race in shared memory"),
        (with_wider_loads, "an access outside array"),
        (as_one_program, "a race between programs"),
    ],
)
def test_a_damaged_kernel_fails(change, fault):
    with running_ptx("rtx4090", change), pytest.raises(Exception, match=fault):
        check_kernel("add and norm", dataclasses.replace(QWEN, hidden_size=4096), backend_like("rtx4090"))


@triton.jit
def reverse(x_ptr, scratch_ptr, out_ptr):
    place = tl.arange(0, 128)
    tl.store(scratch_ptr + place, tl.load(x_ptr + place))
    tl.debug_barrier()
    tl.store(out_ptr + place, tl.load(scratch_ptr + 127 - place))


def test_warps_that_meet_in_global_memory_need_their_barrier():
    def run(**options):
        with running_ptx("rtx4090", **options):
            x = jnp.arange(128)
            return np.asarray(launch(reverse, backend_like("rtx4090"), (1, 1, 1), [x], [x, x])[1])

    np.testing.assert_array_equal(run(), np.arange(128)[::-1])
    with pytest.raises(Exception, match="a race on array 1"):
        run(change=without_barriers)


def test_a_product_that_does_not_wait_for_its_copies_fails():
    x = np.ones((8, 256), BF16)
    assert np.isnan(multiply("rtx4090", COMMON_FORMS["W4A16"].random(64, 256), x, change=without_waits)).all()
