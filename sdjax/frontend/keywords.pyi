"""The keywords of `LLM`, for editors and type checkers. This module does not exist at run time.

`python -m tests.support.reference` writes it from `config.py` and `compat/keywords.py`, so change those.
"""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Literal, TypedDict

class SpeculativeKeys(TypedDict, total=False):
    method: str | None
    """One of "auto", "ngram", "suffix", "recycle", "draft_model", "medusa", "mlp_speculator", "eagle", "eagle3",
    "dflash", "dflash2", "dspark" and "mtp". By default it is detected from `model`."""
    model: str | PathLike[str] | None
    """The drafter's checkpoint: a hub id, a folder or a GGUF file. With "auto" it is the one that was published for the
    target."""
    revision: str | None
    """That checkpoint's branch, tag or commit on the hub."""
    num_speculative_tokens: int | None
    """The draft's depth, up to 63."""
    adaptive: bool | None
    """Whether the planner sizes the drafts. By default it does under "auto", and otherwise unless you give
    `num_speculative_tokens`, a `proposer` or another acceptance rule."""
    quantization: str | None
    """What the drafter's weights are rounded to at load: "int8", "int4" or "none". The default depends on the method
    and the target."""
    shortlist_size: int | None
    """A head that borrows the target's output projection drafts from this many likely tokens, and from the request's
    own. With 0 it drafts from all. By default it is 49,152, if the vocabulary is twice that."""
    draft_tensor_parallel_size: int | None
    """The drafter's devices: 1, or as many as the target's. The default is 1."""
    share_between_requests: bool | None
    """Whether drafts for one request learn from the text of others, for "auto", "suffix", "recycle" and a
    `proposer`."""
    num_tree_nodes: int | None
    """Drafts a tree of this many tokens, up to 63, instead of a chain."""
    max_model_len: int | None
    """No draft reaches past this length. By default it is the drafter's context, and only for a trained drafter may you
    state more. A longer request decodes plainly."""
    prompt_lookup_min: int | None
    """The shortest n-gram that "ngram" looks for. By default it is `prompt_lookup_max`, or else 5."""
    prompt_lookup_max: int | None
    """The longest n-gram that it looks for. By default it is `prompt_lookup_min`, or else 5."""
    disable_by_batch_size: int | None
    """Pauses speculation while at least this many requests run. A draft model catches up when the load falls."""
    disable_bonus_tokens: bool | None
    """Drops the extra token after a fully accepted draft. The default is False."""
    rejection_sample_method: str | Callable[..., Any] | None
    """The acceptance rule. With "coupled", a seed keeps its text under any drafter. "standard" and "block" keep only
    the distribution. "typical", "synthetic" and a function of your own change that too. The default is "coupled"."""
    posterior_threshold: float | None
    """Under "typical", a token that the target finds likelier than this is always accepted. By default it is 0.09."""
    posterior_alpha: float | None
    """Under "typical", so is one that is likelier than this times exp(-entropy). By default it is 0.3."""
    synthetic_acceptance_rates: list[float] | None
    """Under "synthetic", the chance for each depth that a draft is accepted at least that far."""
    synthetic_acceptance_length: float | None
    """In place of those rates, how many tokens a step with a full draft yields on average."""
    proposer: Any
    """A proposer of your own, in plain Python or in JAX."""
    weights: Any
    """That proposer's arrays."""

class Keywords(TypedDict, total=False):
    speculative_config: SpeculativeKeys | Mapping[str, Any] | str | None
    """Turns on speculative decoding: "auto" or another method's name, a drafter's hub id or folder, which then runs
    under "auto", or a dict of keys such as `{"method": "ngram", "num_speculative_tokens": 4}`."""
    revision: str | None
    """The model's branch, tag or commit on the hub."""
    tokenizer_revision: str | None
    """The tokenizer's branch, tag or commit. The model's own tokenizer follows `revision` by default."""
    skip_tokenizer_init: bool | None
    """Loads no tokenizer, so prompts and outputs are token ids. The default is False."""
    chat_template: str | PathLike[str] | None
    """A Jinja template, or its file, in place of the tokenizer's."""
    tool_call_parser: str | None
    """The format of tool calls, in place of the one that is detected."""
    reasoning_parser: str | None
    """The format of reasoning, in place of the one that is detected."""
    structured_outputs_config: Mapping[str, Any] | None
    """vLLM's dict. `{"disable_any_whitespace": True}` sets that for the JSON of every request's `structured_outputs`.
    "reasoning_parser" stands for the option of that name, and "backend" has no effect."""
    hf_token: str | bool | None
    """The hub's token, for the target, the tokenizer and the drafter; by default the one that its library finds."""
    download_dir: str | PathLike[str] | None
    """The folder that those are downloaded to; by default the hub library's cache."""
    hf_overrides: Mapping[str, Any] | None
    """A dict of values that replace those of the target's `config.json`."""
    dtype: Any
    """The type of the weights and the KV cache: "bfloat16", "float16" or "float32". A CPU computes in float32 whatever
    it stores, but its kernels round the inputs of quantised matrices, and "avx512_bf16" and "neon_bf16" those of
    bfloat16 ones. "auto" is the checkpoint's own type, but float16 on a GPU that has no bfloat16. The default is
    "auto"."""
    quantization: str | None
    """With "int8" or "int4", every matrix is rounded at load. A pre-quantised checkpoint needs none, though vLLM's name
    for its method is accepted."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] | None
    """With "fp8", the KV cache takes half the bytes, but for its scales. The default is "auto"."""
    load_format: str | None
    """Which weights are read: "safetensors" refuses pickles, "gguf" refuses all else, and "dummy" makes random weights
    from the config alone. The default is "auto"."""
    kernels: str | None
    """The back end: "reference" (plain XLA), "triton" (the GPU's), or a CPU build: "avx512_bf16" (chosen on AMD only),
    "avx512", "avx2", "neon_bf16", "neon_dot" or "portable". The default is "auto"."""
    seed: int | None
    """Seeds the requests that have no seed of their own. By default it is random."""
    generation_config: str | PathLike[str] | None
    """Where `sampling_params=None` gets its values: "auto" for the checkpoint, a folder, or "vllm" for the class
    defaults. The checkpoint's EOS ids apply either way, and its `suppress_tokens` are never sampled or drafted. The
    default is "auto"."""
    override_generation_config: Mapping[str, Any] | None
    """A dict that replaces some of the generation config's values."""
    max_model_len: int | Literal["auto"] | None
    """The most tokens in a prompt and its output. If unstated, "auto" or -1, it is the model's context, lowered to what
    the KV cache holds, with a log line."""
    max_num_seqs: int | None
    """The most requests in one step. By default it is up to 256 on a GPU, by its memory, and 32 on a CPU, or fewer if
    recurrent states need the room."""
    max_num_batched_tokens: int | None
    """The most tokens in one step. By default it is up to 2048 on a GPU, and 256 on a CPU."""
    enable_chunked_prefill: bool | None
    """Splits prompts, so that they share steps with decoding. The default is True."""
    enable_prefix_caching: bool | None
    """Reuses the full pages of a known prefix, for target and drafter. The default is True."""
    block_size: int | None
    """The tokens in a page of the KV cache. The default is 16."""
    num_gpu_blocks_override: int | None
    """The size of the KV pool in pages, on any platform."""
    kv_cache_memory_bytes: int | None
    """The most bytes that the KV pool may take, on any platform."""
    gpu_memory_utilization: float | None
    """The largest share of a GPU's memory that the engine takes. The default is 0.9."""
    tensor_parallel_size: int | None
    """The devices that the model is split over. The default is 1."""
    data_parallel_size: int | None
    """The number of replicas. Each is a whole engine in a process of its own. The default is 1."""
    data_parallel_backend: Literal["mp", "ray"] | None
    """Where replicas run: "mp" in child processes, and "ray" in Ray actors. The default is "mp"."""
    data_parallel_timeout: float | None
    """The seconds after which a replica that gives no sign of life counts as dead. The default is 30.0."""
    enable_lora: bool | None
    """Lets requests run under LoRA adapters. The server's `--lora-modules` implies it. The default is False."""
    max_loras: int | None
    """The adapters that run at once, up to 256; by default 1."""
    max_lora_rank: int | None
    """The largest rank of an adapter, up to 512; by default 16."""
    max_cpu_loras: int | None
    """The adapters that stay in host memory between requests; by default 8, or `max_loras` if that is more. The server
    keeps all of its own."""
    language_model_only: bool | None
    """Takes no images, so the vision tower is never loaded and no memory is kept for it. The default is False."""
    limit_mm_per_prompt: Mapping[str, Any] | None
    """The most images in a prompt, as in `{"image": 4}`; by default 100. With 0 it is the same as
    `language_model_only`."""
    mm_processor_kwargs: Mapping[str, Any] | None
    """Settings of the model's image processor, such as `{"do_image_splitting": False}`. A prompt may have its own."""
    allowed_media_domains: list[str] | None
    """The hosts from which a chat's images are fetched. Without it the server fetches from none, and `LLM.chat` from
    any."""
    allowed_local_media_path: str | PathLike[str] | None
    """The folder within which a chat may name an image's file. Without it, no file is read."""
    async_scheduling: bool | None
    """Launches the next step before the last is read. By default it is on for a GPU and off for a CPU."""
    max_logprobs: int | None
    """The most logprobs that a request may ask for; -1 is the whole vocabulary. The default is 20."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None
    """With "processed_logprobs", they are those of the distribution that was sampled from. Prompt logprobs are always
    raw. The default is "raw_logprobs"."""
    disable_log_stats: bool | None
    """With False, throughput, acceptance rate and system efficiency go to the logger `sdjax.stats` every 5 seconds. The
    default is True."""
    enable_sleep_mode: bool | None
    """Lets sleep return GPU memory to the driver. The default is False."""
    spec_method: str | None
    """Stands for the key `method` of `speculative_config`."""
    spec_model: str | PathLike[str] | None
    """Stands for the key `model` of `speculative_config`."""
    spec_tokens: int | None
    """Stands for the key `num_speculative_tokens` of `speculative_config`."""
    speculative_model: str | PathLike[str] | None
    """Stands for the key `model` of `speculative_config`."""
    num_speculative_tokens: int | None
    """Stands for the key `num_speculative_tokens` of `speculative_config`."""
    speculative_draft_tensor_parallel_size: int | None
    """Stands for the key `draft_tensor_parallel_size` of `speculative_config`."""
    attention_backend: str | None
    """Only tunes vLLM, and has no effect."""
    compilation_config: Any
    """Only tunes vLLM, and has no effect."""
    disable_chunked_mm_input: bool | None
    """Only tunes vLLM, and has no effect."""
    disable_custom_all_reduce: bool | None
    """Only tunes vLLM, and has no effect."""
    distributed_executor_backend: Any
    """Only tunes vLLM, and has no effect."""
    enforce_eager: bool | None
    """Only tunes vLLM, and has no effect."""
    mm_encoder_tp_mode: str | None
    """Only tunes vLLM, and has no effect."""
    model_impl: str | None
    """Only tunes vLLM, and has no effect."""
    moe_backend: str | None
    """Only tunes vLLM, and has no effect."""
    tokenizer_mode: str | None
    """Only tunes vLLM, and has no effect."""
    trust_remote_code: bool | None
    """Only tunes vLLM, and has no effect."""
    config_format: str | None
    """An option of vLLM's that sdjax takes only as "auto"."""
    convert: str | None
    """An option of vLLM's that sdjax takes only as "auto"."""
    cpu_offload_gb: int | None
    """An option of vLLM's that sdjax takes only as 0."""
    enable_expert_parallel: bool | None
    """An option of vLLM's that sdjax takes only as False."""
    enable_prompt_embeds: bool | None
    """An option of vLLM's that sdjax takes only as False."""
    logits_processors: Any
    """An option of vLLM's that sdjax takes only as None."""
    pipeline_parallel_size: int | None
    """An option of vLLM's that sdjax takes only as 1."""
    runner: str | None
    """An option of vLLM's that sdjax takes only as "auto"."""
    scheduling_policy: str | None
    """An option of vLLM's that sdjax takes only as "fcfs"."""
