"""`sdjax estimate`, and through it the engine's sizing on cards that are not here."""

import dataclasses
import json
import logging
import shutil
from unittest import mock

import jax
import pytest

from sdjax.bench.estimate import Estimate
from sdjax.bench.projection import Projection
from sdjax.bench.shapes import folder_for
from sdjax.cli import main
from sdjax.core import build
from sdjax.core.runner.stages import Shape
from sdjax.models import Checkpoint
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.models.traffic import weights_read
from sdjax.ops.backend import Backend, make_mesh
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform import memory
from sdjax.platform.gpu_specs import GPU_SPECS
from tests.support.helpers import core_of, draft, small_llm, tiny

quick = pytest.mark.quick
QWEN = "Qwen3.5-27B"
LLAMA, WEIGHTS, TOKEN = "Llama-3.1-8B", 2 * 8_030_261_248, 2 * 32 * 8 * 128 * 2  # Meta's count, and a token's KV bytes


def estimate(capsys, model, card, *flags):
    assert main(["estimate", str(model), "--card", card, "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@quick
def test_llama_8b_with_auto_gets_30000_tokens_on_a_24_gb_card(capsys):
    report = estimate(capsys, LLAMA, "rtx4090", "--speculative-config", "auto")
    assert (report["fits"], report["weight_bytes"]) == (True, WEIGHTS)
    assert report["kv_cache_tokens"] >= report["max_model_len"] >= 30_000
    assert report["request_bytes"] == report["max_model_len"] * TOKEN
    assert WEIGHTS + report["reserved_bytes"] + report["kv_cache_tokens"] * TOKEN <= 0.9 * 24 * 2**30
    assert report["max_num_seqs"] >= 64
    assert report["programs"] <= 60


@quick
def test_rows_follow_the_card_and_the_pool_follows_gpu_memory_utilization():
    small, large, halved = (
        Estimate.of(LLAMA, GPU_SPECS[card], speculative_config="auto", gpu_memory_utilization=share).summary()
        for card, share in [("l4", 0.9), ("h100", 0.9), ("h100", 0.45)]
    )
    assert small["fits"]
    assert small["max_num_seqs"] < large["max_num_seqs"] == 256
    assert large["kv_cache_bytes"] - halved["kv_cache_bytes"] == pytest.approx(0.45 * 85e9, rel=0.1)


@quick
def test_without_chunked_prefill_the_context_is_lowered_before_the_step_is_sized(capsys):
    report = estimate(capsys, LLAMA, "rtx4090", "--no-enable-chunked-prefill")
    assert report["fits"]
    assert 4096 < report["max_model_len"] == report["max_num_batched_tokens"] <= report["kv_cache_tokens"]


@pytest.mark.parametrize(
    ("flags", "named", "remedy"),
    [
        (["--dtype=float32"], ["30 GB", "22.7 GB", 'dtype="bfloat16"'], ["--dtype=float32", "--quantization=int8"]),
        (["--dtype=float32"], ["tensor_parallel_size"], ["--dtype=float32", "-tp=2"]),
        (["--max-model-len=131072"], ["15 GB", "17.2 GB", "max_model_len=5"], ["--max-model-len=30000"]),
        (["--gpu-memory-utilization=0.6"], ["gpu_memory_utilization=0.6", "int8"], ["--gpu-memory-utilization=0.8"]),
        (["--kv-cache-memory-bytes=9000000000"], ["a lower kv_cache_memory"], ["--kv-cache-memory-bytes=5000000000"]),
        (["--num-gpu-blocks-override=3500"], ["a lower num_gpu_blocks"], ["--num-gpu-blocks-override=2500"]),
    ],
)
def test_what_does_not_fit_is_told_with_its_sizes_and_options_that_do_help(capsys, flags, named, remedy):
    report = estimate(capsys, LLAMA, "rtx4090", *flags)
    assert not report["fits"]
    assert [text for text in named if text not in report["problem"]] == []
    assert estimate(capsys, LLAMA, "rtx4090", *remedy)["fits"]


@pytest.mark.parametrize("flag", ["--max-model-len=36000", "--num-gpu-blocks-override=2400"])
def test_steps_shrink_to_make_room_for_a_stated_context_or_pool(capsys, flag):
    usual, stated = estimate(capsys, LLAMA, "rtx4090"), estimate(capsys, LLAMA.lower(), "rtx4090", flag)
    assert stated["fits"]
    assert stated["kv_cache_tokens"] >= 36000 > usual["kv_cache_tokens"]
    assert stated["max_num_seqs"] < usual["max_num_seqs"]


def test_a_drafter_takes_its_weights_and_its_own_cache(capsys):
    report = estimate(capsys, LLAMA, "a100", "--speculative-config", '{"model": "Llama-3.2-1B"}')
    assert report["weight_bytes"] == WEIGHTS + 2 * 1_235_814_400
    assert report["request_bytes"] == 131072 * (TOKEN + 2 * 16 * 8 * 64 * 2)


def projecting(model, card, kernels, **options):
    """Returns an estimate whose steps are taken to have so many kernels, so that nothing is compiled."""
    engine = mock.Mock()
    engine.compile.return_value = mock.Mock(programs=[None], kernels=kernels, temp_bytes=0)
    return dataclasses.replace(Estimate.of(model, GPU_SPECS[card], **options), engine=engine)


@quick
def test_a_projection_joins_reading_and_arithmetic_and_then_adds_the_kernels():
    """Worked out by hand for Llama-3.1-8B on an H100, which reads 3,352 GB and does 989 TFLOP in a second.

    A step reads 15.01 GB of weights and 0.067 GB for each request: 4.50, 4.64, 5.76 and 9.60 ms for 1, 8, 64 and 256.
    The arithmetic of 64 tokens takes 0.97 ms, and that of 2,048 takes 31.08. 500 kernels add 1 ms.
    """
    estimate = projecting(LLAMA, "h100", 500)
    steps = [*estimate.decode_steps(), estimate.largest_step()]
    assert [step.tokens for step in steps] == [1, 8, 64, 2048]
    assert [step.projected_ms for step in steps] == pytest.approx([5.50, 5.64, 6.84, 33.53], abs=0.011)


def test_a_projection_counts_the_drafters_share_of_the_head_and_the_recurrent_states():
    """An RTX 4090 reads 1,008 GB in a second, and is far from bound by arithmetic at two tokens.

    A level reads 0.464 GB. The 48 states have 0.154 GB, which drafts go through three more times.
    """
    options = {"quantization": "int4", "max_num_seqs": 1}
    chain = {"method": "mtp", "num_speculative_tokens": 1}
    (plain,), (drafted,) = (
        projecting(QWEN, "rtx4090", 0, speculative_config=one, **options).decode_steps() for one in (None, chain)
    )
    assert drafted.projected_ms - plain.projected_ms == pytest.approx((0.464 + 3 * 0.154) / 1.008, rel=0.1)


def test_a_projection_unpacks_every_expert_that_some_token_chooses():
    """16 tokens choose 64% of 29 billion weights, and one token 6%. An H100 takes 0.15 ms to unpack a billion."""
    sizing = Estimate.of("Qwen3-30B-A3B", GPU_SPECS["h100"], quantization="int4").sizing
    projection = Projection(dataclasses.replace(GPU_SPECS["h100"], bytes_per_second=1e30), sizing)
    one, many = (1e3 * projection.seconds(1, Shape(tokens, tokens, 0, 0, False, None), 0) for tokens in (1, 16))
    assert many - one == pytest.approx((0.644 - 0.0625) * 29 * 0.1495, rel=0.1)


def test_a_width_that_is_no_whole_group_can_be_sized_in_four_bits():
    assert Estimate.of(tiny(intermediate_size=40), GPU_SPECS["h100"], quantization="int4").summary()["fits"]


def test_a_t4_is_projected_to_pay_for_its_copies_of_each_matrix():
    """It copies bfloat16 to float32 and reads that, and it writes out what is quantised."""
    kinds = [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}]
    half, bfloat, rounded = (projecting("Llama-3.2-1B", "t4", 0, **one).decode_steps()[0].projected_ms for one in kinds)
    assert bfloat / half == pytest.approx(5, rel=0.02)
    assert rounded / half > 2


@pytest.mark.parametrize(
    ("card", "quantization", "tokens", "most_plain_steps"),
    [
        ("rtx3090", "int4", 16, 1.6),
        ("rtx4090", "int4", 16, 1.4),
        ("rtx5090", "int4", 16, 1.4),
        ("h100", "int4", 32, 1.4),
        ("h100", None, 64, 1.4),
    ],
)
def test_the_smallest_step_with_drafts_follows_the_card_and_the_format(card, quantization, tokens, most_plain_steps):
    """The counts of kernels are those of the whole model's steps, rounded against the drafts."""
    estimate = projecting(QWEN, card, 1400, quantization=quantization, speculative_config="auto")
    with mock.patch("sdjax.bench.estimate.AotEngine", lambda *_: projecting(QWEN, "h100", 650).engine):
        smallest, *larger = estimate.draft_steps()
    assert smallest.tokens == tokens
    assert 1 < smallest.plain_steps <= most_plain_steps
    assert all(step.plain_steps > smallest.plain_steps for step in larger)
    assert max(step.tokens for step in (smallest, *larger)) >= 64

    spec, weights = GPU_SPECS[card], 25.6e9  # A token multiplies so many.
    assert (
        2 * weights * tokens / spec.flops
        <= weights_read(estimate.sizing.programs.target, 1, bytes_per_device) / spec.bytes_per_second
    )


@quick
def test_the_text_says_whether_it_fits_and_bad_input_is_named(capsys, tmp_path):
    assert main(["estimate", LLAMA, "--card", "RTX3090"]) == 0
    assert "fits an NVIDIA GeForce RTX 3090" in capsys.readouterr().out
    assert main(["estimate", LLAMA, "--card", "l4", "--dtype", "float32"]) == 0
    assert "does not fit" in capsys.readouterr().out
    cases = {"config.json": [str(tmp_path)], "avx2": [LLAMA, "--kernels=avx2"], "gguf": [LLAMA, "--load-format=gguf"]}
    for named, arguments in cases.items():
        assert main(["estimate", *arguments, "--card", "h100"]) == 2
        assert named in capsys.readouterr().err


@pytest.mark.parametrize(("rounding", "devices"), [(None, 1), ("int8", 1), (None, 4), ("int8", 2), ("int4", 2)])
def test_an_outline_has_the_shapes_of_the_loaded_model(rounding, devices):
    if jax.local_device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    checkpoint, backend = Checkpoint(tiny("qwen2", vocab_size=255)), Backend("gpu", "reference", make_mesh(devices))
    given = checkpoint, checkpoint.config(), jax.numpy.dtype("bfloat16"), backend
    model, abstract = (load_decoder(*given, form, rounding) for form in ("auto", SHAPES_ONLY))
    shapes = [jax.tree.map(lambda x: (x.shape, x.dtype), jax.tree.leaves(one)) for one in (model, abstract)]
    assert shapes[0] == shapes[1]
    assert bytes_per_device(abstract) == sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))


@pytest.fixture
def on_a_card(monkeypatch):
    """`LLM` takes itself to be on a GPU, with the room that the test gives it."""
    monkeypatch.setattr(build, "choose_backend", lambda kernels: Backend("gpu", "reference"))

    def set_room(total, limit="gpu_memory_utilization=0.9"):
        monkeypatch.setattr(memory, "room", lambda devices, share, used: memory.Room(total, limit, total).less(used))

    return set_room


DEFAULTS = dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "num_gpu_blocks_override", "dtype"])


def test_the_engine_takes_the_sizes_that_were_estimated(on_a_card, caplog):
    card, share = GPU_SPECS["l4"], 0.014
    on_a_card(int(share * card.memory_bytes))
    with caplog.at_level(logging.WARNING):
        limits = core_of(small_llm(tiny(), "auto", **DEFAULTS)).scheduler.limits
    assert 'dtype="bfloat16"' in caplog.text
    assert Estimate.of(tiny(), card, speculative_config="auto", gpu_memory_utilization=share).sizing.limits == limits


def test_the_engine_names_jaxs_limit_when_that_binds(on_a_card, caplog):
    on_a_card(330_000_000, memory.allocator.limit_name())
    small_llm(tiny(), dtype="bfloat16")  # This pool is stated, so the limit takes nothing from it.
    small_llm(tiny(), **DEFAULTS | {"dtype": "bfloat16", "max_num_seqs": 256})
    (record,) = caplog.records
    assert "XLA_CLIENT_MEM_FRACTION" in record.getMessage()


@quick
def test_the_engine_refuses_a_model_that_cannot_fit_before_it_looks_for_weights(on_a_card, tmp_path):
    on_a_card(10 * 10**9)
    with pytest.raises(ValueError, match=r'weights take 15 GB.*allows 10 GB.*quantization="int8"'):
        small_llm(folder_for(LLAMA, tmp_path), **DEFAULTS)


def test_a_target_that_fits_only_without_its_drafter_is_refused_before_its_weights_too(on_a_card, tmp_path):
    shutil.copy(f"{tiny()}/config.json", tmp_path)
    alone = Estimate.of(tiny(), GPU_SPECS["l4"], max_num_seqs=4, max_num_batched_tokens=32, num_gpu_blocks_override=64)
    on_a_card(sum(alone.summary()[name] for name in ("weight_bytes", "reserved_bytes", "kv_cache_bytes")))
    with pytest.raises(ValueError, match="safetensors"):
        small_llm(tmp_path)
    live = len(jax.live_arrays())
    with pytest.raises(ValueError, match="a smaller drafter") as refusal:
        small_llm(tmp_path, draft(tiny()))
    assert refusal.traceback
    assert len(jax.live_arrays()) <= live


@pytest.mark.quick
def test_a_long_request_on_gemma_holds_only_its_windows():
    report = Estimate.of("Gemma-4-31B", GPU_SPECS["h100"], max_model_len=32_000).summary()
    global_bytes, sliding_bytes = 10 * 2 * 4 * 512 * 2, 50 * 2 * 16 * 256 * 2
    assert report["fits"] and report["kv_cache_tokens"] >= 32_000
    assert 32_000 * global_bytes + 1024 * sliding_bytes < report["request_bytes"] <= 4 * 2**30
    assert (
        report["weight_bytes"] + report["reserved_bytes"] + report["kv_cache_bytes"]
        <= 0.9 * GPU_SPECS["h100"].memory_bytes
    )


@pytest.mark.quick
def test_a_step_reads_only_the_chosen_experts():
    target = Estimate.of("Qwen3-30B-A3B", GPU_SPECS["h100"]).sizing.programs.target
    assert weights_read(target, 1, bytes_per_device) == pytest.approx(2 * 3.04e9, rel=0.01)
    assert weights_read(target, 2048, bytes_per_device) == pytest.approx(2 * 30.2e9, rel=0.01)


@pytest.mark.quick
def test_recurrent_states_leave_a_small_card_room_for_a_context():
    nine_billion = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288}
    nine_billion |= {"num_attention_heads": 16, "linear_num_value_heads": 32}
    report = Estimate.of(
        "Qwen3.5-27B", GPU_SPECS["rtx4090"], hf_overrides=nine_billion, speculative_config="auto"
    ).summary()
    assert report["fits"] and report["max_num_seqs"] < 16 and report["max_model_len"] > 16_000
