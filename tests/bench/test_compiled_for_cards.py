"""Whole steps go through XLA's GPU compiler for cards that are not here. It refuses what a real card would."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import pytest

from sdjax.bench.aot import CompiledStep, kernels_of
from sdjax.bench.estimate import Estimate
from sdjax.bench.shapes import SHAPES
from sdjax.cli import main
from sdjax.core.runner.sizing import temporary_bytes
from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend
from sdjax.ops.layout import Layout
from sdjax.ops.quant.block_forms import COMMON_FORMS
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.quant.block_weights import repeated_row
from sdjax.ops.sharded import abstract_matrix, bytes_per_device, placed
from sdjax.platform.gpu_specs import GPU_SPECS, aot_devices
from tests.support.cards import needs_cuda_extra
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import draft, tiny
from tests.support.vision import tiny_vision

pytestmark = [
    pytest.mark.apart,
    needs_cuda_extra,
]

PAGES = 2**15
SMALL = {"head_dim": 64, "tie_word_embeddings": False}
OPTIONS = {"dtype": "bfloat16", "max_num_seqs": 64, "max_num_batched_tokens": 256, "num_gpu_blocks_override": PAGES}
POOL_BYTES = PAGES * 16 * 2 * 2 * 64 * 2  # of one layer


def waits_for_device(kernel):
    """Returns whether this is a loop or a branch that depends on data. The host stops at one until the GPU is there."""
    return re.search(r" = .*? (while|conditional)\(", kernel) is not None


def speculation(name):
    target = tiny("qwen2", **SMALL)
    heads = {method: functools.partial(head, method, layouts[1], target) for method, layouts in LAYOUTS.items()}
    if name in heads:
        return draft(heads[name]().folder, num_tree_nodes=7)
    if name == "auto with eagle3":
        return {"method": "auto", "model": heads["eagle3"]().folder}
    return {"plain": None, "auto": "auto", "draft": draft(target)}[name]


def assert_sound(step):
    for program in step.programs:
        text = program.as_text()
        assert [kernel for kernel in kernels_of(text) if waits_for_device(kernel)] == []
        assert "callback" not in text
    assert step.temp_bytes < POOL_BYTES / 2


# A budget is the most kernels that jax 0.10, 0.11 or 0.12 made, and about 3% more.
@pytest.mark.parametrize(
    ("card", "name", "requests", "options", "budget"),
    [
        pytest.param("h100", "plain", 1, {}, 45, marks=pytest.mark.quick),
        ("h100", "auto", 1, {}, 213),
        ("h100", "eagle3", 1, {}, 154),
        ("h100", "draft", 1, {}, 161),
        ("h100", "medusa", 8, {"tensor_parallel_size": 2}, 132),
        ("rtx4090", "auto with eagle3", 64, {}, 366),
        ("rtx4090", "draft", 8, {"dtype": "float32"}, 178),
        ("rtx4090", "mlp_speculator", 1, {"quantization": "int8"}, 100),
        ("rtx3090", "dflash", 1, {"dtype": "float16"}, 119),
        ("rtx3090", "eagle", 64, {}, 194),
    ],
    ids=str,
)
@pytest.mark.matrix_except("h100-plain-*")
def test_a_decode_step_is_one_program_within_its_budget_of_kernels(card, name, requests, options, budget):
    keywords = OPTIONS | options | {"speculative_config": speculation(name)}
    estimate = Estimate.of(tiny("qwen2", **SMALL), GPU_SPECS[card], compiles=True, **keywords)
    step = estimate.engine.compile(estimate.decode_shape(requests))
    (program,) = step.programs
    assert "__gpu$xla.gpu.triton" in program.as_text()
    assert_sound(step)
    assert 20 < step.kernels <= budget


def two_layers(name, **fields):
    return SHAPES[name] | {"num_hidden_layers": 2, "max_position_embeddings": 8192, "vocab_size": 4096} | fields


BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 512}
REAL_WIDTHS = {
    "smollm3": two_layers(
        "Qwen2.5-3B", model_type="smollm3", num_key_value_heads=4, no_rope_layer_interval=2, pad_token_id=None
    ),
    "granite": two_layers("Llama-3.1-8B", model_type="granite", attention_multiplier=1 / 128, residual_multiplier=0.22),
    "granitemoe": two_layers(
        "Llama-3.2-1B", model_type="granitemoe", num_local_experts=32, num_experts_per_tok=8, **GRANITE
    ),
    "qwen3_moe": two_layers("Qwen3-30B-A3B"),
    "qwen3_5": two_layers("Qwen3.5-27B", layer_types=["linear_attention", "full_attention"]),
    "gemma4": two_layers("Gemma-4-31B", **BOTH_KINDS),
    "gemma4_moe": two_layers("Gemma-4-26B-A4B", **BOTH_KINDS),
    "gemma4_e": two_layers("Gemma-4-E4B", vocab_size_per_layer_input=4096, num_kv_shared_layers=2)
    | {"num_hidden_layers": 4, "layer_types": 2 * BOTH_KINDS["layer_types"]},
    "muse_glimmer": two_layers("Muse-Glimmer-30B"),
    "gpt_oss": two_layers("gpt-oss-20b"),
}


@pytest.mark.parametrize("card", ["h100", "rtx4090", "rtx3090"])
@pytest.mark.parametrize("family", REAL_WIDTHS)
@pytest.mark.matrix_except("qwen3_moe-rtx4090")
def test_a_step_of_each_family_compiles_at_its_real_widths(family, card, tmp_path):
    """One card verifies a tree where states have to follow it, one has int8 weights, and one takes the largest step."""
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS[family]))
    tree = {"method": "suffix", "num_speculative_tokens": 2, "num_tree_nodes": 7}
    options = {
        "h100": {"speculative_config": tree if family in ("qwen3_5", "gemma4_moe", "gpt_oss") else None},
        "rtx4090": {"quantization": "int8"},
        "rtx3090": {},
    }[card]
    estimate = Estimate.of(str(tmp_path), GPU_SPECS[card], compiles=True, max_num_seqs=8, **options)
    sizing = estimate.sizing
    step = estimate.engine.compile(sizing.buckets.largest_shape if card == "rtx3090" else estimate.decode_shape(1))
    text = "".join(program.as_text() for program in step.programs)
    assert not any(waits_for_device(kernel) for one in step.programs for kernel in kernels_of(one.as_text()))
    assert "paged_attention" in text and ("multiply_members" in text) == family.endswith("moe")
    assert ("multiply_blocks" in text) == (family == "gpt_oss")
    assert step.temp_bytes <= temporary_bytes(sizing.limits, sizing.programs.target.config, sizing.programs.proposer)


@pytest.mark.matrix
@pytest.mark.parametrize(("family", "card"), [("idefics3", "rtx3090"), ("qwen3_5", "rtx4090"), ("gemma4", "h100")])
def test_a_step_with_images_compiles_for_the_target_and_a_draft_model_that_sees(family, card):
    folder = tiny_vision(family, bidirectional=family == "gemma4")
    estimate = Estimate.of(folder, GPU_SPECS[card], compiles=True, speculative_config=draft(folder, 1), **OPTIONS)
    shape = estimate.sizing.buckets.largest_shape._replace(drafts=0, filtered=False, images=True, draft_images=True)
    score, _, draft_prefill = estimate.engine.compile(shape).programs
    for program in (score, draft_prefill):
        assert "paged_attention" in program.as_text() and "embeddings" in program.as_text()
        assert not any(map(waits_for_device, kernels_of(program.as_text())))


@pytest.mark.parametrize("card", ["h100", "rtx4090", "rtx3090"])
@pytest.mark.parametrize("form", COMMON_FORMS)
@pytest.mark.matrix_except("Q4_K-rtx4090")
def test_a_quantised_product_fits_each_card_and_makes_no_copy_of_its_weight(form, card):
    backend, dtype = Backend("gpu", "triton", arch=GPU_SPECS[card].arch), jnp.dtype("bfloat16")
    whole = jax.sharding.SingleDeviceSharding(aot_devices(GPU_SPECS[card])[0])
    weight = repeated_row(COMMON_FORMS[form].random(1, 5120), 17408)
    matrix = placed(abstract_matrix([weight], dtype, backend, quantized=False, by_inputs=False), whole)
    inputs = [jax.ShapeDtypeStruct((rows, 5120), dtype, sharding=whole) for rows in (1, 64, 256)]
    program = jax.jit(lambda matrix, inputs: [matrix.apply(x) for x in inputs]).lower(matrix, inputs).compile()
    assert program.as_text().count("multiply_blocks") >= 3
    two_terms = 2 * 4 * 256 * 17408
    assert program.memory_analysis().temp_size_in_bytes < two_terms + bytes_per_device(matrix) / 4


@pytest.mark.matrix
def test_laying_out_a_large_head_needs_no_room_beside_its_result():
    whole = jax.sharding.SingleDeviceSharding(aot_devices(GPU_SPECS["rtx4090"])[0])
    head = placed(repeated_row(COMMON_FORMS["Q6_K"].random(1, 5120), 248320), whole)
    usage = Tiles.of.lower(head).compile().memory_analysis()
    assert usage.temp_size_in_bytes < usage.output_size_in_bytes / 4


@pytest.mark.matrix
def test_the_27bs_step_with_its_head_has_at_most_1400_kernels():
    options = {"quantization": "int4", "speculative_config": "auto"}
    estimate = Estimate.of("Qwen3.5-27B", GPU_SPECS["rtx4090"], compiles=True, **options)
    (program,) = estimate.engine.compile(estimate.decode_shape(1)).programs
    kernels = kernels_of(program.as_text())
    assert len(kernels) <= 1400
    assert " while(" not in program.as_text()  # Any loop would cut the step's CUDA graph.
    assert sum("share_out" in kernel for kernel in kernels) == 6  # One serves the target, and one each of five levels.


@pytest.mark.matrix
def test_filters_add_few_kernels_to_each_level_of_a_draft(tmp_path):
    """The vocabulary has its real size, by which XLA chooses how to reduce. Most of these are the target's filters."""
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS["qwen3_5"] | {"vocab_size": 248_320}))
    tree = {"method": "mtp", "num_speculative_tokens": 5, "num_tree_nodes": 15}
    estimate = Estimate.of(str(tmp_path), GPU_SPECS["rtx4090"], compiles=True, speculative_config=tree, max_num_seqs=1)
    assert estimate.engine.compile(estimate.decode_shape(1)._replace(filtered=True)).kernels <= 565


@pytest.mark.matrix
def test_the_largest_step_in_four_bits_compiles_for_a_b200(tmp_path):
    """Its tensor cores have a memory of their own, which large tiles overflow."""
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS["qwen3_5"]))
    estimate = Estimate.of(str(tmp_path), GPU_SPECS["b200"], compiles=True, quantization="int4", max_num_seqs=8)
    step = estimate.engine.compile(estimate.sizing.buckets.largest_shape)
    assert any("multiply_blocks" in program.as_text() for program in step.programs)


@pytest.mark.parametrize(("family", "card"), [("qwen3_5", "rtx4090"), ("qwen3_moe", "h100"), ("gemma4_moe", "rtx3090")])
@pytest.mark.matrix
def test_a_step_in_four_bits_with_an_fp8_cache_unpacks_no_weight(family, card, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTHS[family]))
    tree = {"method": "suffix", "num_speculative_tokens": 2, "num_tree_nodes": 7}
    options = {"quantization": "int4", "kv_cache_dtype": "fp8", "speculative_config": tree, "max_num_seqs": 8}
    estimate = Estimate.of(str(tmp_path), GPU_SPECS[card], compiles=True, **options)
    step = estimate.engine.compile(estimate.decode_shape(1))
    text = "".join(program.as_text() for program in step.programs)
    assert "multiply_blocks" in text and ("list_members" in text) == family.endswith("moe")
    assert not any(map(waits_for_device, kernels_of(text)))
    splits = 2 * GPU_SPECS[card].arch.cores * 8192 * 4  # Attention has room for a result from each of its programs.
    assert step.temp_bytes < splits + REAL_WIDTHS[family]["hidden_size"] ** 2  # That is half a small matrix in 16 bits.


@pytest.mark.matrix
def test_the_largest_step_of_a_wide_model_stays_within_what_is_kept_free(tmp_path):
    """It has the widths of Llama-3.1-8B, and the sizes that this model gets on the card. Depth adds nothing."""
    card = GPU_SPECS["rtx4090"]
    limits = Estimate.of("Llama-3.1-8B", card, speculative_config="auto").sizing.limits
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3.1-8B"] | {"num_hidden_layers": 2}))
    estimate = Estimate.of(str(tmp_path), card, compiles=True, speculative_config="auto", max_num_seqs=limits.rows)
    programs, step = estimate.sizing.programs, estimate.engine.compile(estimate.sizing.buckets.largest_shape)
    assert programs.limits.max_logits == limits.max_logits
    assert not any(waits_for_device(kernel) for one in step.programs for kernel in kernels_of(one.as_text()))
    assert 0.4 < step.temp_bytes / temporary_bytes(programs.limits, programs.target.config, programs.proposer) <= 1


@pytest.mark.matrix
def test_the_command_reports_the_launches_of_1_8_and_64_requests(capsys):
    flags = ["--card=a100", "--compile", "--json", "--max-num-seqs=64", "--max-num-batched-tokens=128"]
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
    assert main(["estimate", tiny("qwen2", **SMALL), *flags, "--speculative-config", config]) == 0
    report = json.loads(capsys.readouterr().out)
    steps = [(step["requests"], step["tokens"], step["launches"]) for step in report["steps"]]
    assert steps == [(1, 4, 1), (8, 32, 1), (64, 128, 1)]
    assert report["largest_step"]["launches"] == 3
    (drafted,) = report["draft_steps"]
    assert (drafted["tokens"], drafted["projected_ms"]) == (4, report["steps"][0]["projected_ms"])
    assert 1 < drafted["plain_steps"] < 4
    for step in report["steps"]:
        assert step["kernels"] > 0 and step["projected_ms"] > 0
        assert 0 < step["temp_bytes"] < report["reserved_bytes"]


def compile_attention(card, kernels, group, size, dtype, tokens):
    dtype, backend = jnp.dtype(dtype), Backend("gpu", kernels, arch=GPU_SPECS[card].arch)
    array = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(aot_devices(GPU_SPECS[card])[0])
    )
    tile = tile_tokens(backend, group, size, tokens)
    pool = KVPool(array((PAGES * 16, 2, 2, size), dtype), dtype, 16, backend)
    shapes = [(1, 64), (tokens,), (tokens,), (tokens, 2), (-(-tokens // tile), 4)]
    layout = Layout(*(array(shape, jnp.int32) for shape in shapes))
    attend = jax.jit(lambda q, pool, layout: (paged_attention(q, pool, layout, tile), pool.data.at[0].set(0)))
    return attend.lower(array((tokens, 2 * group, size), dtype), pool, layout).compile()


@pytest.mark.parametrize("size", [64, 80, 128, 256, 512])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("card", ["rtx4090", "h100"])
@pytest.mark.matrix_except("rtx4090-bfloat16-128")
def test_attentions_tiles_fit_in_shared_memory(card, dtype, size):
    assert "paged_attention" in compile_attention(card, "triton", 4, size, dtype, 64).as_text()


def test_the_checks_do_find_an_open_ended_loop_and_a_copied_pool():
    """The reference's loop follows the longest sequence, and this program changes a pool that it is not given."""
    step = CompiledStep([compile_attention("h100", "reference", 2, 64, "bfloat16", 4)])
    assert any(map(waits_for_device, kernels_of(step.programs[0].as_text())))
    assert step.temp_bytes >= POOL_BYTES


@pytest.mark.quick
def test_kernels_are_counted_with_a_loops_body_once_for_each_trip():
    text = """HloModule example

%fused (a: f32[2]) -> f32[2] {
  %a = f32[2]{0} parameter(0)
  ROOT %n = f32[2]{0} negate(%a)
}

%body.1 (p: (s32[], f32[2])) -> (s32[], f32[2]) {
  %p = (s32[], f32[2]{0}) parameter(0)
  %x = f32[2]{0} get-tuple-element(%p), index=1
  %f = f32[2]{0} fusion(%x), kind=kLoop, calls=%fused
  %c = s32[] copy(%i)
  ROOT %t = (s32[], /*index=1*/f32[2]{0}) tuple(%c, %f)
}

ENTRY %main (q: f32[2]) -> f32[2] {
  %k = s32[] constant(0)
  %b = f32[1,2]{1,0} bitcast(%q)
  %w = (s32[], f32[2]{0}) while(%t), condition=%c, body=%body.1, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %r = (f32[2]{0}, f32[2]{0}) custom-call(%w), metadata={op_name="jit(f)/tuple(x)"}
}
"""
    assert [kernel.split(" = ")[0] for kernel in kernels_of(text)] == ["%f", "%c"] * 3 + ["ROOT %r"]


def test_a_tree_on_recurrent_layers_keeps_no_state_for_each_node():
    """The engine's whole state is counted. What a step needs beside it does not grow with the layers."""
    tree = {"method": "recycle", "num_speculative_tokens": 6, "num_tree_nodes": 63}
    options = {"max_num_seqs": 1, "max_model_len": 1024, "num_gpu_blocks_override": 64}

    def state_bytes(config):
        programs = Estimate.of("Qwen3.5-27B", GPU_SPECS["h100"], speculative_config=config, **options).sizing.programs
        return bytes_per_device(jax.eval_shape(programs.allocate).cache)

    assert 50 * 2**20 < state_bytes(tree) - state_bytes(None) < 70 * 2**20
