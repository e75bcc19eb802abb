"""The cases that `make test` leaves to `make test-exhaustive`, to stay within CI's time.

Each is one more combination of features that other cases test. A `*` in a pattern stands for any text.
"""

import re

_CASES = {
    "bench/test_compiled_for_cards.py::test_a_step_of_each_family_compiles_at_its_real_widths": [
        # Each family stays with one card, and each card with three families.
        *("smollm3-rtx*", "qwen3_5-rtx*", "gemma4_moe-rtx*"),
        *(f"{family}-{card}" for family in ("granite", "qwen3_moe", "gemma4_e") for card in ("h100", "rtx3090")),
        *(f"{family}-{card}" for family in ("granitemoe", "gemma4", "muse_glimmer") for card in ("h100", "rtx4090")),
    ],
    "bench/test_compiled_for_cards.py::test_a_step_in_four_bits_with_an_fp8_cache_unpacks_no_weight": ["*moe-h100"],
    "bench/test_compiled_for_cards.py::test_attentions_tiles_fit_in_shared_memory": ["h100-float32-*"],
    "engine/test_families.py::test_the_gpus_kernels_and_flow": ["gemma4_e", "muse_glimmer"],
    "engine/test_families.py::test_tensor_parallelism": ["granitemoe-*", "muse_glimmer-*", "gemma4_e-*"],
    "engine/test_quantized.py::test_an_export_writes_what_transformers_does_*": ["awq-*", "W4A16_ASYM-*"],
    "engine/test_random_workloads.py::test_every_request_equals_its_solo_plain_run": [
        *("tree", "self", "adaptive self", "auto head", "shared windows", "hybrid self", "hybrid head"),
        *("medusa *", "mlp_speculator *", "eagle *", "dflash *"),
    ],
    "engine/test_same_output.py::test_other_kernels_and_control_flows_give_the_same_tokens": ["draft-*triton*"],
    "engine/test_same_output.py::test_sampled_tokens_fit_the_exact_distribution": ["ngram"],
    "engine/test_tensor_parallel.py::test_a_head_drafts_what_it_drafts_on_one_device": ["eagle-*", "mlp_speculator-*"],
    "ops/test_block_kernels.py::*": ["*portable*"],
    "spec/test_assistants.py::test_drafts_equal_those_of_transformers_*": ["gemma4_unified-*"],
    "spec/test_conformance.py::test_the_proposers_that_ship_conform": ["private", "dflash", "medusa"],
    "spec/test_heads.py::test_the_other_attention_kernels_draft_the_same": ["eagle3-triton", "dflash-reference"],
    "test_real_models.py::test_in_16_bits_a_request_in_a_batch_*": ["float16"],
    "test_real_models.py::test_on_any_kernels_a_16_bit_model_*": ["float16"],
    "train/test_refresh.py::test_an_mtp_head_learns_the_texts_that_it_is_shown": ["qwen3_5_moe-*"],
    "train/test_train.py::test_a_drafter_learns_from_other_families_*": ["granitemoe-*", "gemma4_e-*"],
}
_PATTERNS = [
    re.compile(re.escape(f"tests/{test}[{case}]").replace(r"\*", ".*"))
    for test, cases in _CASES.items()
    for case in cases
]


def is_exhaustive(item):
    return not item.get_closest_marker("quick") and any(pattern.fullmatch(item.nodeid) for pattern in _PATTERNS)
