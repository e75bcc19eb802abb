"""Budgets for what ptxas makes of each Triton kernel, at the shapes of Qwen3.5-27B and Llama-3.1-8B."""

import dataclasses
import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from sdjax.bench.shapes import SHAPES
from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import Paging
from sdjax.models import Checkpoint
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops.attention import FLOAT8, KVPool, paged_attention, tile_tokens
from sdjax.ops.experts import expert_product
from sdjax.ops.layout import Layout
from sdjax.ops.linear import DenseMatrix
from sdjax.ops.quant.block_forms import COMMON_FORMS, BlockForm
from sdjax.ops.quant.block_matrix import BlockMatrix
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.quant.rounding import abstract_rounded
from sdjax.ops.recurrence import DeltaInputs, States, advance, score_nodes
from sdjax.ops.triton import tilings
from tests.support.cards import backend_like, compile_launch, launches_of, needs_cuda_extra
from tests.support.machine_code import machine_code

pytestmark = [pytest.mark.apart, needs_cuda_extra]

Shape = jax.ShapeDtypeStruct
BF16, F16 = jnp.dtype("bfloat16"), jnp.dtype("float16")
CARDS = ["rtx3090", "rtx4090", "rtx5090", "h100"]
FORMS = COMMON_FORMS | {name: BlockForm.of(abstract_rounded((1, 256), name)) for name in ("int4", "int6")}
FOUR_BITS = ["int4", "W4A16", "NVFP4", "MXFP4", "Q4_K", "IQ4_XS"]
HEADS = {"27B": (24, 4, 256), "8B": (32, 8, 128), "gpt-oss": (64, 8, 64)}


class Counted(NamedTuple):
    instructions: float  # The threads of a program take this many between them, for each weight, key or token.
    blocking_loads: int  # The main loop waits for this many loads from global memory.
    spills_in_loop: int
    spilled_bytes: int
    programs_per_core: int
    warps_per_core: int


def count(launch, operands, card, per_trip):
    kernel = compile_launch(launch, operands, card)
    code = machine_code(kernel, card)
    loop = [opcode.split(".")[0] for opcode in code.loops[0]] if per_trip else []
    return Counted(
        instructions=len(loop) * kernel.threads / (per_trip or 1),
        blocking_loads=loop.count("LDG"),
        spills_in_loop=loop.count("LDL") + loop.count("STL"),
        spilled_bytes=code.spilled_bytes,
        programs_per_core=code.programs_per_core,
        warps_per_core=code.programs_per_core * kernel.threads // 32,
    )


def with_tiling(card, choice, tiling):
    return dataclasses.replace(backend_like(card), tilings=((choice.name, tiling),))


def product(card, form, rows, dtype=BF16, backend=None):
    """Counts the 27B's product for its gate and up."""
    matrix = BlockMatrix(Tiles.abstract(FORMS[form], 34816, 5120), dtype, backend or backend_like(card))
    ((launch, operands),) = launches_of(BlockMatrix.apply, matrix, Shape((rows, 5120), dtype))
    return count(launch, operands, card, launch.constants["COLUMNS"] * tilings.PRODUCT_STEP)


def experts(card, form, tokens):
    """Counts the first product of Qwen3-30B-A3B."""
    backend, shape = backend_like(card), (128 * 1536, 2048)
    matrix = (
        BlockMatrix(Tiles.abstract(FORMS[form], *shape), BF16, backend)
        if form
        else DenseMatrix(Shape(shape, BF16), True)
    )

    def multiply(matrix, x, chosen):
        return expert_product(chosen, 128, backend)(matrix, x)

    _, (launch, operands) = launches_of(multiply, matrix, Shape((tokens, 1, 2048), BF16), Shape((tokens, 8), jnp.int32))
    return count(
        launch, operands, card, launch.constants["COLUMNS"] * launch.constants.get("STEP", tilings.PRODUCT_STEP)
    )


def attention(card, model, tokens, cache, has_sinks=False):
    (heads, kv_heads, size), backend = HEADS[model], backend_like(card)
    tile = tile_tokens(backend, heads // kv_heads, size, tokens)
    data = Shape((2**15, kv_heads, 2, size), backend.storage_dtype(cache))
    pool = KVPool(data, cache, 16, backend, exponents=Shape(data.shape[:-1], jnp.uint8) if cache == FLOAT8 else None)
    shapes = [(1, 2048), (tokens,), (tokens,), (tokens, 2), (-(-tokens // tile), 4)]
    layout = Layout(*(Shape(shape, jnp.int32) for shape in shapes))
    sinks = jnp.zeros(heads) if has_sinks else None
    attend = functools.partial(paged_attention, tile=tile, sinks=sinks)
    _, (launch, operands), _ = launches_of(attend, Shape((tokens, heads, size), BF16), pool, layout)
    return count(launch, operands, card, launch.constants["BLOCK"])


def assert_unhindered(counted, programs_per_core=2):
    assert (counted.blocking_loads, counted.spilled_bytes) == (0, 0)
    assert counted.programs_per_core >= programs_per_core


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(("form", "rows"), [*((form, 16) for form in FOUR_BITS), ("int4", 1), ("NVFP4", 1)])
@pytest.mark.matrix_except("int4-16-rtx4090")
def test_a_weight_of_four_bits_takes_five_instructions(form, rows, card):
    counted = product(card, form, rows)
    assert counted.instructions <= 5
    assert_unhindered(counted)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.matrix
def test_a_weight_in_fp8_takes_four_instructions(card):
    counted = product(card, "FP8", 16)
    assert counted.instructions <= 4
    assert_unhindered(counted)


@pytest.mark.parametrize(
    ("form", "dtype", "budget"),
    [("W4A16", F16, 3.5), ("NVFP4", F16, 5), ("int6", BF16, 5.2), ("Q5_1", BF16, 5.2), ("Q8_0", BF16, 4)],
    ids=str,
)
@pytest.mark.matrix
def test_other_weights_keep_their_budgets(form, dtype, budget):
    counted = product("rtx4090", form, 16, dtype)
    assert counted.instructions <= budget
    assert_unhindered(counted)


@pytest.mark.parametrize("rows", tilings.PRODUCT_ROWS[1:])
@pytest.mark.parametrize(("card", "form"), [("rtx3090", "int4"), ("h100", "FP8")])
@pytest.mark.matrix
def test_a_core_holds_the_programs_that_each_tiling_gives_it(card, form, rows):
    choice = tilings.product_tilings(FORMS[form], rows, BF16, backend_like(card).arch)
    assert len(choice.tilings) >= 2
    for tiling in choice.tilings:
        counted = product(card, form, rows, backend=with_tiling(card, choice, tiling))
        assert counted.programs_per_core >= tiling.per_core, tiling
        assert counted.blocking_loads == 0, tiling
        assert counted.spills_in_loop <= 4, tiling


@pytest.mark.parametrize("card", ["rtx4090", "h100"])
@pytest.mark.parametrize(("form", "budget"), [("int4", 5), ("MXFP4", 5), ("FP8", 4), (None, 2.5)])
@pytest.mark.matrix
def test_experts_keep_the_budgets_of_other_products(form, budget, card):
    counted = experts(card, form, tokens=16)
    assert counted.instructions <= budget
    assert_unhindered(counted)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("model", "tokens", "budget"), [("27B", 1, 1800), ("27B", 16, 2700), ("8B", 1, 990), ("8B", 16, 4100)]
)
@pytest.mark.matrix_except("27B-1-*-rtx4090")
def test_attention_keeps_its_budget_and_an_fp8_cache_at_most_doubles_it(model, tokens, budget, card):
    wide, narrow = (attention(card, model, tokens, cache) for cache in (BF16, FLOAT8))
    assert wide.instructions <= budget
    assert narrow.instructions <= 2 * wide.instructions
    assert_unhindered(wide, programs_per_core=2 if tokens == 1 else 1)
    assert narrow.blocking_loads == 0
    assert narrow.spills_in_loop <= (0 if tokens == 1 else 24)


@pytest.mark.matrix
def test_a_tree_over_an_fp8_cache_compiles_for_a_b200():
    """Only its largest tiles use tensor memory, which Triton pipelines in a way of its own."""
    assert attention("b200", "8B", 16, FLOAT8).programs_per_core >= 1


@pytest.mark.parametrize("card", ["rtx4090", "h100"])
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.matrix
def test_sinks_add_nothing_to_attentions_loop(tokens, card):
    plain, with_sinks = (attention(card, "gpt-oss", tokens, BF16, has_sinks) for has_sinks in (False, True))
    assert with_sinks.instructions <= 1.03 * plain.instructions
    assert_unhindered(with_sinks)


@pytest.mark.parametrize("card", ["rtx4090", "h100"])
@pytest.mark.matrix
def test_a_prompts_token_costs_the_recurrence_far_less_in_chunks(card):
    states, spans = States(Shape((12, 48, 128, 128), jnp.float32), backend_like(card)), Shape((128, 4), jnp.int32)
    inputs = DeltaInputs(*(Shape((256, *one), jnp.float32) for one in [(16, 128)] * 2 + [(48, 128), (48,), (48,)]))
    launches = launches_of(functools.partial(advance, operand_dtype=BF16), states, inputs, spans)
    launches += launches_of(functools.partial(score_nodes, width=15), states, inputs, Shape((256, 2), jnp.int32), spans)
    by_token, by_chunk, tree = (
        count(launch, operands, card, launch.constants["COLUMNS"] * launch.constants.get("CHUNK", 1))
        for launch, operands in launches
    )
    assert by_chunk.instructions < by_token.instructions / 5
    assert by_chunk.spilled_bytes <= 64
    assert_unhindered(by_token, programs_per_core=8)
    assert (tree.spilled_bytes, tree.warps_per_core >= 16) == (0, True)
    assert all(launch.grid[2] <= 6 for launch, _ in launches)  # That is not one for each of the 128 rows.


# For each small kernel, this is the most instructions that it may have in all, and the fewest warps for a core.
SMALL = {
    "add_norm": (520, 32),
    "convolve_heads": (2600, 16),
    "rope_write": (920, 20),
    "share_out": (340, 32),
    "merge_splits": (520, 24),
    "move_paths": (110, 32),
}


@pytest.mark.parametrize("tokens", [16, 256])
@pytest.mark.matrix
def test_the_small_kernels_of_a_step_keep_their_budgets(tokens, tmp_path):
    config = SHAPES["Qwen3.5-27B"] | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    backend, files = backend_like("rtx4090"), Checkpoint(str(tmp_path))
    model = load_decoder(files, files.config(), BF16, backend, SHAPES_ONLY, "int4")

    def read_prompt(model):
        runs, start = Runs.of(jnp.array([tokens]), tokens), jnp.zeros(1, jnp.int32)
        batch = TokenBatch.causal(runs, jnp.arange(16)[None], start, jnp.zeros(tokens, jnp.int32))
        *results, cache = model.extend(model.make_cache(Paging(rows=1, num_pages=16)), batch)
        return results, cache.keep_paths(batch.table, start, jnp.arange(16)[None], start + 3, most=16)

    jax.clear_caches()  # A layer is traced only once.
    launches = launches_of(read_prompt, model)
    jax.clear_caches()
    small = {launch.kernel.__name__: (launch, operands) for launch, operands in launches}
    for name, (instructions, warps) in SMALL.items():
        kernel = compile_launch(*small[name], "rtx4090")
        code = machine_code(kernel, "rtx4090")
        assert code.length <= instructions, name
        assert code.programs_per_core * kernel.threads // 32 >= warps, name
        assert code.spilled_bytes == 0, name
