"""vLLM's keywords that sdjax takes without having their features. docs/from-vllm.md lists them.

Each table of the kind OFF has, for a feature that sdjax lacks, the value that switches it off. None does so too.
"""

from typing import Any

# vLLM's options that only tune its internals: switches, and those that take a value.
_IDLE_SWITCHES = (
    "disable_chunked_mm_input",
    "disable_custom_all_reduce",
    "disable_logprobs",
    "enforce_eager",
    "speculative_disable_mqa_scorer",
    "trust_remote_code",
    "use_v2_block_manager",
)
NO_EFFECT = (
    *_IDLE_SWITCHES,
    "compilation_config",
    "distributed_executor_backend",
    "limit_mm_per_prompt",
    "model_impl",
    "swap_space",
    "tokenizer_mode",
)
OFF_IN_OPTIONS: dict[str, Any] = {
    "allowed_local_media_path": "",
    "calculate_kv_scales": False,
    "convert": "auto",
    "cpu_offload_gb": 0,
    "device": "auto",
    "enable_expert_parallel": False,
    "enable_prompt_adapter": False,
    "enable_prompt_embeds": False,
    "logits_processors": None,
    "pipeline_parallel_size": 1,
    "runner": "auto",
    "scheduling_policy": "fcfs",
    "task": "generate",
}
# These values mean the same as those above.
ALSO_OFF = {"convert": "none", "runner": "generate", "task": "auto"}
OFF_IN_SPECULATION = {"disable_padded_drafter_batch": False, "parallel_drafting": False}
# vLLM's older keywords, and the keys of speculative_config that they stand for.
OLDER = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "speculative_max_model_len": "max_model_len",
    "speculative_model_quantization": "quantization",
}
# The keywords that `Options.parse` takes beside its fields, and whether each is a switch.
VLLM_KEYWORDS = {
    name: name in _IDLE_SWITCHES or OFF_IN_OPTIONS.get(name) is False for name in (*NO_EFFECT, *OFF_IN_OPTIONS, *OLDER)
}

OFF_IN_GENERATE = {"chat_template_content_format": "auto"} | dict.fromkeys(
    ("guided_options_request", "mm_processor_kwargs", "priority", "tokenization_kwargs")
)
OFF_IN_ADD_REQUEST = {"priority": 0, "data_parallel_rank": 0} | dict.fromkeys(("tokenization_kwargs", "trace_headers"))
OFF_IN_RESET = {"reset_connector": False}
OFF_IN_SAMPLING = {"flat_logprobs": False, "use_beam_search": False} | dict.fromkeys(
    ("extra_args", "guided_decoding", "logits_processors")
)
OFF_IN_STRUCTURED_OUTPUTS = {"disable_additional_properties": False, "disable_fallback": False, "structural_tag": None}
