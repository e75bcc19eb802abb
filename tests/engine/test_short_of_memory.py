"""An engine on a card that is short of memory: its embedding is on the host, and its head is in pieces."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from sdjax.bench.estimate import Estimate
from sdjax.core import build
from sdjax.core.runner.sizing import Sizing
from sdjax.doctor import checks
from sdjax.models import Checkpoint
from sdjax.models.layers import weights
from sdjax.models.loading.loader import load_decoder
from sdjax.models.loading.tensors import SHAPES_ONLY
from sdjax.ops import host_table
from sdjax.ops.backend import Backend, make_mesh
from sdjax.ops.host_table import host_bytes
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform import memory
from sdjax.platform.gpu_specs import GPU_SPECS
from tests.support.helpers import core_of, draft, generate, greedy, ids, reference_greedy, small_llm, tiny

CARD = GPU_SPECS["rtx4090"]
TOWER_BYTES = 920_000_000
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["in_proj_a", "in_proj_b", "mtp"]}
NVFP4_WITH_FP8_MIXERS = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"lm_head": {"quant_algo": "NVFP4"}}
    | {
        f"model.layers.{layer}.{module}.{name}": {"quant_algo": algorithm}
        for layer in range(64)
        for module, algorithm, names in (
            ("mlp", "NVFP4", ("gate_proj", "up_proj", "down_proj")),
            ("self_attn", "FP8", ("q_proj", "k_proj", "v_proj", "o_proj")),
            ("linear_attn", "FP8", ("in_proj_qkv", "in_proj_z", "out_proj")),
        )
        for name in names
    },
}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1)


@pytest.mark.parametrize("stated", [AWQ, NVFP4_WITH_FP8_MIXERS], ids=["awq", "nvfp4"])
def test_a_published_27b_gets_32000_tokens_on_a_24_gb_card_even_beside_a_tower(stated):
    share = 0.9 - TOWER_BYTES / CARD.memory_bytes
    options = {"speculative_config": "auto", "gpu_memory_utilization": share}
    estimate = Estimate.of("Qwen3.5-27B", CARD, hf_overrides={"quantization_config": stated}, **options)
    report = estimate.summary()
    assert report["fits"] and report["max_model_len"] >= 32_000
    assert report["host_bytes"] == 248_320 * 5120 * 2
    assert sum(report[f"{part}_bytes"] for part in ("weight", "reserved", "kv_cache")) <= share * CARD.memory_bytes
    assert estimate.sizing.limits.drafter.reads_features


def test_only_a_card_that_is_short_of_memory_saves_any():
    cases = [("h100", None), ("l4", None), ("l4", 8192), ("l4", 36_000)]
    reports = [Estimate.of("Llama-3.1-8B", GPU_SPECS[card], max_model_len=length).summary() for card, length in cases]
    assert [(one["fits"], one["host_bytes"] > 0) for one in reports] == [(True, False), (True, True)] * 2


@pytest.mark.parametrize(
    ("family", "rounding", "devices"),
    [("llama", "int8", 1), ("llama", "int4", 2), ("gemma4_e", None, 1), ("qwen2", None, 2)],
)
@pytest.mark.matrix_except("llama-int4-2")
def test_the_weights_are_the_same_and_the_outline_counts_them(family, rounding, devices, small_pieces):
    checkpoint, backend = Checkpoint(tiny(family)), Backend("gpu", "reference", make_mesh(devices))
    given = checkpoint, checkpoint.config(), jax.numpy.dtype("bfloat16"), backend
    usual = load_decoder(*given, "auto", rounding)
    model, outline = (load_decoder(*given, form, rounding, saves_memory=True) for form in ("auto", SHAPES_ONLY))
    assert jax.tree.structure(model) == jax.tree.structure(outline)
    assert (bytes_per_device(model), host_bytes(model)) == (bytes_per_device(outline), host_bytes(outline))
    assert (host_bytes(model) == 0) == model.config.tied
    assert len((model.lm_head or model.embed_tokens).matrix.pieces) == 2

    def vocabulary_tensors(model):
        layers = [
            layer for _, layer in model.owners() if 256 in getattr(layer, "widths", ()) or layer is model.embed_tokens
        ]
        return [jax.device_get(jax.jit(type(layer).tensors)(layer)) for layer in layers]

    assert jax.tree.all(jax.tree.map(np.array_equal, vocabulary_tensors(model), vocabulary_tensors(usual)))


def test_the_doctor_notices_rows_that_a_device_reads_wrongly(monkeypatch):
    assert checks.host_embedding()
    monkeypatch.setattr(host_table, "to_mapped", lambda values, sharding: jax.device_put(values[::-1], sharding))
    with pytest.raises(ArithmeticError, match="rows differ"):
        checks.host_embedding()


def test_it_speculates_sleeps_and_takes_new_weights(monkeypatch, small_pieces):
    monkeypatch.setattr(build, "choose_backend", lambda kernels: Backend("gpu", "reference"))
    monkeypatch.setattr(memory, "room", lambda *_: memory.Room(10**10, "the test", 10**10))
    monkeypatch.setattr(Sizing, "is_short", lambda *_: True)
    llm, prompt, other = small_llm(tiny(), draft(tiny(noise=0.1)), like_gpu=True), ids(20), tiny(seed=1)

    def says(folder):
        return generate(llm, [prompt], greedy(12))[0] == reference_greedy(folder, prompt, 12)

    target = core_of(llm).runner.target
    assert target.mapped_bytes == 256 * 64 * 4 and says(tiny())
    assert llm.spec_stats().num_accepted_tokens > 0
    address = target.model().embed_tokens.matrix.rows.unsafe_buffer_pointer()
    llm.sleep()
    llm.wake_up()
    assert target.model().embed_tokens.matrix.rows.unsafe_buffer_pointer() == address and says(tiny())
    for _ in range(2):  # The second time, the weights that are dropped have been updated, and come back empty.
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(load_file(f"{other}/model.safetensors"))
        assert says(other)
