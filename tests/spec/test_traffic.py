"""What a drafter reads on a card, and the default rounding that this follows from. Only shapes are needed."""

import json

import pytest

from sdjax.bench.estimate import Estimate
from sdjax.bench.shapes import SHAPES
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform.gpu_specs import GPU_SPECS
from sdjax.spec.traffic import drafter_bytes
from tests.support.assistants import gemma_assistant
from tests.support.heads import LAYOUTS, head
from tests.support.helpers import draft, tiny

MTP = {"method": "mtp"}
LAYER = 424_673_280  # The 27B's head has this many weights in its matrices.
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "modules_to_not_convert": ["mtp"]}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["mtp"]}


def programs_of(model, config, **options):
    return Estimate.of(model, GPU_SPECS["h100"], speculative_config=config, **options).sizing.programs


def read_by(programs, requests=1):
    return drafter_bytes(programs.proposer, programs.drafter, programs.target, requests)


def short_27b(folder, **fields):
    (folder / "config.json").write_text(json.dumps(SHAPES["Qwen3.5-27B"] | {"num_hidden_layers": 4} | fields))
    return str(folder)


def test_the_27bs_head_reads_at_most_half_a_gigabyte_for_a_level_in_four_bits():
    programs = programs_of("Qwen3.5-27B", "auto", quantization="int4")
    read = read_by(programs)
    own_rows = 1024 * 5120 * 2
    assert read.level == pytest.approx(LAYER * 4.625 / 8 + 49152 * 5120 * 6.625 / 8 + own_rows, rel=0.01)
    assert read.level <= 0.5e9
    assert read.step == 5 * read.level + own_rows
    assert read_by(programs, 8).level == read.level + 7 * own_rows
    assert read_by(programs, 64).level == read.level + 15 * own_rows
    assert read_by(programs, 128).level == bytes_per_device((programs.drafter, programs.target.head))


@pytest.mark.parametrize(
    "keys", [{"quantization": "none", "shortlist_size": 0}, {"rejection_sample_method": "standard"}]
)
def test_stated_values_and_the_standard_sampler_keep_the_whole_head_and_the_whole_projection(keys, tmp_path):
    programs = programs_of(short_27b(tmp_path), MTP | keys, quantization="int4")
    assert read_by(programs).level == pytest.approx(1.9e9, rel=0.01)
    assert programs.target.shortlist is None


@pytest.mark.parametrize(
    ("config", "quantization", "stored", "bits"),
    [
        (MTP, None, None, 16),
        ("auto", None, None, 8),
        (MTP, "int8", None, 8),
        (MTP, None, AWQ, 4.625),
        (MTP, None, FP8, 8),
    ],
    ids=["floats", "auto", "int8", "awq", "fp8"],
)
def test_a_head_and_its_shortlist_are_by_default_no_wider_than_the_target(config, quantization, stored, bits, tmp_path):
    programs = programs_of(short_27b(tmp_path, quantization_config=stored), config, quantization=quantization)
    assert 8 * bytes_per_device(programs.drafter) / LAYER == pytest.approx(bits, rel=0.01)
    copy_bits = 8 * bytes_per_device(programs.target.shortlist) / (49152 * 5120)
    assert copy_bits == pytest.approx(max(bits, 6.625), rel=0.01)


def test_eagle3_is_rounded_too_but_has_a_projection_of_its_own_and_fuses_once_a_step():
    programs = programs_of("Llama-3.1-8B", draft("EAGLE-3-8B", 4), quantization="int4")
    read, fuse = read_by(programs), bytes_per_device(programs.drafter.fc)
    assert fuse == pytest.approx(3 * 4096**2 * 4.625 / 8, rel=0.01)
    assert programs.target.shortlist is None
    assert (read.level, read.step) == (bytes_per_device(programs.drafter) - fuse, 4 * read.level + fuse)


@pytest.mark.parametrize("method", [*LAYOUTS, "assistant", "draft_model", "model-free"])
def test_each_kind_of_drafter_reads_no_more_for_a_level_than_it_has_and_borrows(method):
    target = tiny("gemma4") if method == "assistant" else tiny(num_hidden_layers=4)
    if method in LAYOUTS:
        config = draft(head(method, LAYOUTS[method][1], target).folder, 2, method=method)
    elif method == "model-free":
        config = "auto"
    else:
        config = draft(gemma_assistant("gemma4") if method == "assistant" else target, 2)
    programs = programs_of(target, config)
    read = read_by(programs)
    assert (read.level > 0) == (method not in ("dflash", "model-free"))
    assert read.level <= bytes_per_device((programs.drafter, programs.target.head))
    assert read.step >= max(2 * read.level, bytes_per_device(programs.drafter) // 4)
