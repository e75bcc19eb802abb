"""vLLM's keywords that sdjax takes beside its own. docs/from-vllm.md lists them.

Each table of the kind OFF has, for a feature that sdjax lacks, the value that switches it off. None does so too.
"""

from collections.abc import Mapping
from typing import Any

# Options that only tune vLLM's internals, with their types.
NO_EFFECT: dict[str, Any] = {
    "attention_backend": str,
    "compilation_config": Any,
    "disable_chunked_mm_input": bool,
    "disable_custom_all_reduce": bool,
    "distributed_executor_backend": Any,
    "enforce_eager": bool,
    "mm_encoder_tp_mode": str,
    "model_impl": str,
    "moe_backend": str,
    "tokenizer_mode": str,
    "trust_remote_code": bool,
}
OFF_IN_OPTIONS: dict[str, Any] = {
    "config_format": "auto",
    "convert": "auto",
    "cpu_offload_gb": 0,
    "enable_expert_parallel": False,
    "enable_prompt_embeds": False,
    "logits_processors": None,
    "pipeline_parallel_size": 1,
    "runner": "auto",
    "scheduling_policy": "fcfs",
}
# These values mean the same as the defaults.
ALSO_OFF = {
    "allowed_local_media_path": "",
    "config_format": "hf",
    "convert": "none",
    "load_format": "hf",
    "runner": "generate",
}
# Keywords of `LLM`, and the keys of speculative_config that they stand for.
SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
}
MTP_NAMES = ("qwen3_next_mtp", "qwen3_5_mtp")  # vLLM takes these for the method "mtp".
NGRAM_NAMES = ("ngram", "[ngram]")  # It takes these as a drafter's model, for the method "ngram".

OFF_IN_SPECULATION = {"disable_padded_drafter_batch": False, "parallel_drafting": False}
OFF_IN_GENERATE = {"chat_template_content_format": "auto"}
OFF_IN_ADD_REQUEST = {"data_parallel_rank": 0, "trace_headers": None}
OFF_IN_RESET = {"reset_connector": False}
OFF_IN_SAMPLING = {"flat_logprobs": False, "extra_args": None, "logits_processors": None}
OFF_IN_STRUCTURED_OUTPUTS = {"disable_additional_properties": False, "disable_fallback": False, "structural_tag": None}
OFF_IN_STRUCTURED_OUTPUTS_CONFIG = {"disable_additional_properties": False, "enable_in_reasoning": False}


def with_shorthands(given: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the given keys of `speculative_config`, and those that keywords of `LLM` state as shorthands, if any."""
    keys = dict(given or {})
    for name, key in SHORTHANDS.items():
        if keywords.get(name) is None:
            continue
        if keys.get(key) is not None:
            raise ValueError(f"{name} stands for the speculative_config key {key!r}, which is given too; remove one")
        keys[key] = keywords[name]
    return None if given is None and not keys else keys
