"""The options of `LLM`, checked as far as they can be without the checkpoint.

The docstring under a field is its only description. `--help` and `help(LLM)` read it at run time. After a change, run
`python -m tests.support.reference`, which writes it into the manual and into `frontend/keywords.pyi`, for editors.
"""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf

from sdjax._utils.checks import (
    check_bool,
    check_int,
    check_switched_off,
    did_you_mean,
    note_no_effect,
    taking_switched_off,
)
from sdjax._utils.fields import Dictionary, documented, items, must_be, validate
from sdjax.compat import keywords as vllm
from sdjax.host_proposer import HostProposer

_MODEL_FREE = ("ngram", "suffix", "recycle")
_WITH_WEIGHTS = ("draft_model", "medusa", "mlp_speculator", "eagle", "eagle3", "dflash", "dflash2", "dspark", "mtp")
_METHODS = ("auto", *_MODEL_FREE, *_WITH_WEIGHTS)  # They are named here, so that a typo is refused before any download.
# vLLM takes these as `quantization`, for a checkpoint that is quantised so.
PREQUANTIZED = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors"),
    *("fp8", "fbgemm_fp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4", "gguf"),
)
_RULES = ("coupled", "standard", "block", "typical", "synthetic")
_KEYS_OF_RULES = {
    "typical": ("posterior_threshold", "posterior_alpha"),
    "synthetic": ("synthetic_acceptance_rates", "synthetic_acceptance_length"),
}
_MAX_IMAGES = 100

Name = str | os.PathLike[str]

_Name = Annotated[Name, must_be("a name or a path", lambda value: isinstance(value, str | os.PathLike) and value)]
_Revision = Annotated[str, Field(min_length=1)]
_Host = Annotated[str, must_be("a host's name, with no scheme or path", lambda value: _is_host(value))]
_Token = Annotated[str | bool, must_be("a string, True or False", lambda value: isinstance(value, str | bool))]
_Length = Annotated[int, Field(ge=1, le=2**24)]
_Count = Annotated[int, Field(ge=0, le=2**24)]
_Devices = Annotated[int, Field(ge=1, le=1024)]
_DraftSize = Annotated[int, Field(ge=1, le=63)]
_NgramSize = Annotated[int, Field(ge=1, le=64)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Rule = Annotated[
    str | Callable[..., Any],
    must_be(f"one of {', '.join(map(repr, _RULES))}, or a function", lambda value: callable(value) or value in _RULES),
]


@documented
@taking_switched_off(vllm.OFF_IN_SPECULATION, "speculative_config key")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """The keys of `speculative_config`, which say how tokens are drafted."""

    method: str | None = None
    """One of "auto", "ngram", "suffix", "recycle", "draft_model", "medusa", "mlp_speculator", "eagle", "eagle3",
    "dflash", "dflash2", "dspark" and "mtp". By default it is detected from `model`."""
    model: _Name | None = None
    """The drafter's checkpoint: a hub id, a folder or [a GGUF file](drafters.md#gguf). With "auto" it is
    [the one that was published for the target](speculation.md#published-drafters)."""
    revision: _Revision | None = None
    """That checkpoint's branch, tag or commit on the hub."""
    num_speculative_tokens: _DraftSize | None = None
    """The draft's depth, up to 63."""
    adaptive: bool | None = None
    """Whether the planner sizes the drafts. By default it does under "auto", and otherwise unless you give
    `num_speculative_tokens`, a `proposer` or another acceptance rule."""
    quantization: str | None = None
    """What the drafter's weights are rounded to at load: "int8", "int4" or "none". The [default](drafters.md#rounding)
    depends on the method and the target."""
    shortlist_size: _Count | None = None
    """A head that borrows the target's output projection [drafts from this many likely tokens](drafters.md#shortlists),
    and from the request's own. With 0 it drafts from all. By default it is 49,152, if the vocabulary is twice that."""
    draft_tensor_parallel_size: _Devices = 1
    """The drafter's devices: 1, or [as many as the target's](parallelism.md)."""
    share_between_requests: bool | None = None
    """Whether [drafts for one request learn from the text of others](speculation.md#keeping-users-apart), for "auto",
    "suffix", "recycle" and a `proposer`."""
    num_tree_nodes: _DraftSize | None = None
    """Drafts a [tree](drafters.md#trees) of this many tokens, up to 63, instead of a chain."""
    max_model_len: _Length | None = None
    """No draft reaches past this length. By default it is the drafter's context, and only for a
    [trained drafter](drafters.md) may you state more. A longer request decodes plainly."""
    prompt_lookup_min: _NgramSize | None = None
    """The shortest n-gram that "ngram" looks for. By default it is `prompt_lookup_max`, or else 5."""
    prompt_lookup_max: _NgramSize | None = None
    """The longest n-gram that it looks for. By default it is `prompt_lookup_min`, or else 5."""
    disable_by_batch_size: _Length | None = None
    """Pauses speculation while at least this many requests run. A draft model catches up when the load falls."""
    disable_bonus_tokens: bool = False
    """Drops the extra token after a fully accepted draft."""
    rejection_sample_method: _Rule = "coupled"
    """The [acceptance rule](acceptance.md). With "coupled", a seed keeps its text under any drafter. "standard" and
    "block" keep only the distribution. "typical", "synthetic" and a function of your own change that too."""
    posterior_threshold: _Probability | None = None
    """Under "typical", a token that the target finds likelier than this is always accepted. By default it is 0.09."""
    posterior_alpha: Annotated[float, Field(ge=0)] | None = None
    """Under "typical", so is one that is likelier than this times exp(-entropy). By default it is 0.3."""
    synthetic_acceptance_rates: Annotated[list[_Probability], items(63, 1)] | None = None
    """Under "synthetic", the chance for each depth that a draft is accepted at least that far."""
    synthetic_acceptance_length: Annotated[float, Field(ge=1)] | None = None
    """In place of those rates, how many tokens a step with a full draft yields on average."""
    proposer: Any = None
    """A proposer of your own, [in plain Python](research.md#a-drafter-in-plain-python) or [in JAX](proposers.md)."""
    weights: Any = None
    """That proposer's arrays."""

    @classmethod
    def parse(cls, keys: Any) -> "SpeculativeConfig":
        """Returns the config that a user's dict, method or drafter stands for."""
        keys = _effective(speculative_keys({"speculative_config": keys}) or {})
        if keys.get("model") in vllm.NGRAM_NAMES and keys.setdefault("method", "ngram") == "ngram":
            del keys["model"]
        if keys.get("method") in vllm.MTP_NAMES:
            keys["method"] = "mtp"
        if keys.get("model") == "auto" and (keys.setdefault("method", "auto") != "auto" or "revision" in keys):
            raise ValueError("the model 'auto' goes with the method 'auto' and no 'revision'; name the drafter instead")
        return cls(**keys)

    def __post_init__(self) -> None:
        validate(self)
        rounding_of(self.quantization)
        if self.prompt_lookup_min and self.prompt_lookup_max:
            check_int("prompt_lookup_min", self.prompt_lookup_min, high=self.prompt_lookup_max)
        if self.num_tree_nodes and self.num_speculative_tokens:
            check_int("num_tree_nodes", self.num_tree_nodes, low=self.num_speculative_tokens)
        is_detected = self.method is None and self.model is not None
        if self.proposer is None and self.method not in _METHODS and not is_detected:
            raise ValueError(f"speculative method {self.method!r} is not supported; use one of {', '.join(_METHODS)}")
        self._refuse_idle_keys()
        if self.method in _WITH_WEIGHTS and self.method != "mtp" and self.model is None:
            raise ValueError(f"speculative method {self.method!r} needs the key 'model'")
        self._check_rule()

    @property
    def is_auto(self) -> bool:
        return self.method == "auto"

    @property
    def host_proposer(self) -> HostProposer | None:
        """The `proposer`, if it is in plain Python."""
        return self.proposer if isinstance(self.proposer, HostProposer) else None

    @property
    def planned(self) -> bool:
        """Whether the planner sizes the drafts."""
        if self.adaptive is not None:
            return self.adaptive
        fixed = self.num_speculative_tokens or self.proposer is not None or self.drafts_shape_text
        return self.is_auto or not fixed

    @property
    def drafts_shape_text(self) -> bool:
        """Whether a seed's text depends on the drafts. No default may then trade them for speed."""
        return self.rejection_sample_method != "coupled"

    @property
    def needs_distributions(self) -> bool:
        """Whether the acceptance rule compares the target's distribution with the drafter's."""
        return self.rejection_sample_method in ("standard", "block")

    @property
    def changes_distribution(self) -> bool:
        """Whether the acceptance rule may give text that is no sample of the target's."""
        return self.drafts_shape_text and not self.needs_distributions

    @property
    def rounding(self) -> str | None:
        """What the drafter's weights are rounded to at load, if anything."""
        return rounding_of(self.quantization)

    def _check_rule(self) -> None:
        rule, rates = self.rejection_sample_method, self.synthetic_acceptance_rates
        if self.drafts_shape_text and (self.adaptive or self.is_auto):  # The text would depend on the clock.
            raise ValueError(
                f"rejection_sample_method={rule!r} needs drafts of fixed length, so no 'auto' or 'adaptive'"
            )
        if rule == "synthetic" and (rates is None) == (self.synthetic_acceptance_length is None):
            raise ValueError(
                "rejection_sample_method='synthetic' needs exactly one of synthetic_acceptance_rates "
                "and synthetic_acceptance_length"
            )
        if rates and rates != sorted(rates, reverse=True):
            raise ValueError(f"synthetic_acceptance_rates must not rise with the depth, but they are {rates}")

    def _refuse_idle_keys(self) -> None:
        """Raises if a key was given that has no meaning beside the others."""
        is_own = self.proposer is not None
        on_host = self.host_proposer is not None
        has_weights = self.model is not None or self.method == "mtp"
        finds_head = self.is_auto and not is_own
        has_history = self.method in ("auto", "suffix", "recycle")
        # For each key, this says whether it has a meaning, and in words when it has none.
        meanings = {
            "model": (not is_own and self.method not in _MODEL_FREE, "beside a 'proposer' or a model-free method"),
            "method": (not is_own or self.is_auto, "beside a proposer of your own"),
            "num_speculative_tokens": (not is_own or self.is_auto or on_host, "beside a proposer of your own"),
            "weights": (is_own and not on_host, "without a 'proposer' in JAX"),
            "prompt_lookup_min": (self.method == "ngram", "unless the method is 'ngram'"),
            "prompt_lookup_max": (self.method == "ngram", "unless the method is 'ngram'"),
            "share_between_requests": (has_history or is_own, "except for 'auto', 'suffix', 'recycle' or a 'proposer'"),
            "revision": (self.model is not None, "without a 'model'"),
            "quantization": (has_weights or finds_head, "without a 'model'"),
            "shortlist_size": (has_weights or finds_head or is_own, "without a 'model'"),
            "num_tree_nodes": (has_weights or has_history or on_host, "without a 'model'"),
        }
        for rule, names in _KEYS_OF_RULES.items():
            where = f"unless rejection_sample_method is {rule!r}"
            meanings |= dict.fromkeys(names, (self.rejection_sample_method == rule, where))
        for name, (has_meaning, where) in meanings.items():
            if getattr(self, name) is not None and not has_meaning:
                raise ValueError(f"speculative_config key {name!r} has no meaning {where}; remove it")


@documented
@taking_switched_off(vllm.OFF_IN_OPTIONS, "option")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """An engine's options, which `parse` makes from the keywords of `LLM`."""

    model: _Name
    """A hub id or a folder of [a supported model](models.md), or [a GGUF file](quantization.md#gguf)."""
    tokenizer: _Name | None = None
    """A hub id or a folder with the tokenizer; by default the model's."""
    speculative_config: InstanceOf[SpeculativeConfig] | None = None
    """Turns on speculative decoding: "auto" or another method's name, a drafter's hub id or folder, which then runs
    under "auto", or a dict of [keys](speculation.md#speculative_config) such as
    `{"method": "ngram", "num_speculative_tokens": 4}`."""
    revision: _Revision | None = None
    """The model's branch, tag or commit on the hub."""
    tokenizer_revision: _Revision | None = None
    """The tokenizer's branch, tag or commit. The model's own tokenizer follows `revision` by default."""
    skip_tokenizer_init: bool = False
    """Loads no tokenizer, so prompts and outputs are token ids."""
    chat_template: _Name | None = None
    """A Jinja template, or its file, in place of the tokenizer's."""
    tool_call_parser: str | None = None
    """The [format of tool calls](agents.md#formats), in place of the one that is detected."""
    reasoning_parser: str | None = None
    """The [format of reasoning](agents.md#formats), in place of the one that is detected."""
    structured_outputs_config: Dictionary | None = None
    """vLLM's dict. `{"disable_any_whitespace": True}` sets that for the JSON of every request's `structured_outputs`.
    "reasoning_parser" stands for the option of that name, and "backend" has no effect."""
    hf_token: _Token | None = dataclasses.field(default=None, repr=False)
    """The hub's token, for the target, the tokenizer and the drafter; by default the one that its library finds."""
    download_dir: _Name | None = None
    """The folder that those are downloaded to; by default the hub library's cache."""
    hf_overrides: Dictionary | None = None
    """A dict of values that replace those of the target's `config.json`."""
    dtype: Any = "auto"
    """The type of the weights and the KV cache: "bfloat16", "float16" or "float32". A CPU computes in float32 whatever
    it stores, but its kernels round the inputs of quantised matrices, and "avx512_bf16" and "neon_bf16" those of
    bfloat16 ones. "auto" is the checkpoint's own type, but float16 on
    [a GPU that has no bfloat16](gpu.md#older-cards)."""
    quantization: str | None = None
    """With "int8" or "int4", [every matrix is rounded at load](quantization.md#at-load). A pre-quantised checkpoint
    needs none, though vLLM's name for its method is accepted."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """With "fp8", [the KV cache takes half the bytes](quantization.md#at-load), but for its scales."""
    load_format: str = "auto"
    """Which weights are read: "safetensors" refuses pickles, "gguf" refuses all else, and "dummy" makes random weights
    from the config alone."""
    kernels: str = "auto"
    """The back end: "reference" (plain XLA), "triton" ([the GPU's](gpu.md#kernels)), or a CPU build: "avx512_bf16"
    (chosen on AMD only), "avx512", "avx2", "neon_bf16", "neon_dot" or "portable"."""
    seed: int | None = None
    """Seeds the requests that have no seed of their own. By default it is random."""
    generation_config: _Name = "auto"
    """Where `sampling_params=None` gets its values: "auto" for the checkpoint, a folder, or "vllm" for the class
    defaults. The checkpoint's EOS ids apply either way, and its `suppress_tokens` are never sampled or drafted."""
    override_generation_config: Dictionary | None = None
    """A dict that replaces some of the generation config's values."""
    max_model_len: _Length | None = None
    """The most tokens in a prompt and its output. If unstated, "auto" or -1, it is the model's context, lowered to what
    the KV cache holds, with a log line."""
    max_num_seqs: Annotated[int, Field(ge=1, le=2**14)] | None = None
    """The most requests in one step. By default it is up to 256 on a GPU, [by its memory](gpu.md#memory), and 32 on a
    CPU, or fewer if recurrent states need the room."""
    max_num_batched_tokens: _Length | None = None
    """The most tokens in one step. By default it is up to 2048 on a GPU, and 256 on a CPU."""
    enable_chunked_prefill: bool = True
    """Splits prompts, so that they share steps with decoding."""
    enable_prefix_caching: bool = True
    """Reuses the full pages of a known prefix, for target and drafter."""
    block_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """The tokens in a page of the KV cache."""
    num_gpu_blocks_override: Annotated[int, Field(ge=1)] | None = None
    """The size of [the KV pool](api.md#the-kv-pool) in pages, on any platform."""
    kv_cache_memory_bytes: Annotated[int, Field(ge=1, le=2**50)] | None = None
    """The most bytes that the KV pool may take, on any platform."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The largest [share of a GPU's memory](gpu.md#memory) that the engine takes."""
    tensor_parallel_size: _Devices = 1
    """The devices that [the model is split over](parallelism.md)."""
    data_parallel_size: _Devices = 1
    """The number of [replicas](replicas.md). Each is a whole engine in a process of its own."""
    data_parallel_backend: Literal["mp", "ray"] = "mp"
    """Where replicas run: "mp" in child processes, and "ray" in Ray actors."""
    data_parallel_timeout: Annotated[float, Field(ge=1, le=10**6)] = 30.0
    """The seconds after which [a replica that gives no sign of life](replicas.md#failures) counts as dead."""
    enable_lora: bool = False
    """Lets requests run under [LoRA adapters](lora.md). The server's `--lora-modules` implies it."""
    max_loras: Annotated[int, Field(ge=1, le=256)] | None = None
    """The adapters that run at once, up to 256; by default 1."""
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """The largest rank of an adapter, up to 512; by default 16."""
    max_cpu_loras: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """The adapters that stay in host memory between requests; by default 8, or `max_loras` if that is more. The server
    keeps all of its own."""
    language_model_only: bool = False
    """Takes no [images](images.md), so the vision tower is never loaded and no memory is kept for it."""
    limit_mm_per_prompt: Dictionary | None = None
    """The most [images in a prompt](images.md#limits), as in `{"image": 4}`; by default 100. With 0 it is the same as
    `language_model_only`."""
    mm_processor_kwargs: Dictionary | None = None
    """Settings of the model's image processor, such as `{"do_image_splitting": False}`. A prompt may have its own."""
    allowed_media_domains: Annotated[list[_Host], items(2**16)] | None = None
    """The hosts from which [a chat's images are fetched](images.md#urls-and-files). Without it the server fetches from
    none, and `LLM.chat` from any."""
    allowed_local_media_path: _Name | None = None
    """The folder within which a chat may name an image's file. Without it, no file is read."""
    async_scheduling: bool | None = None
    """Launches the next step before the last is read. By default it is on for a GPU and off for a CPU."""
    max_logprobs: Annotated[int, Field(ge=-1)] = 20
    """The most logprobs that a request may ask for; -1 is the whole vocabulary."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """With "processed_logprobs", they are those of the distribution that was sampled from. Prompt logprobs are always
    raw."""
    disable_log_stats: bool = True
    """With False, throughput, acceptance rate and system efficiency go to the logger `sdjax.stats` every 5 seconds."""
    enable_sleep_mode: bool = False
    """Lets [sleep](sleep.md) return GPU memory to the driver."""

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "Options":
        """Returns the options that keywords of `LLM` stand for. They may be vLLM's, and None means the default."""
        given = {name: value for name, value in _effective(keywords).items() if name not in vllm.SHORTHANDS}
        length = given.get("max_model_len")
        if isinstance(length, int | str) and length in (-1, "auto"):  # Both mean "as long as fits", the default.
            del given["max_model_len"]
        keys = speculative_keys(keywords)
        given["speculative_config"] = None if keys is None else SpeculativeConfig.parse(keys)
        structured = given.get("structured_outputs_config")
        parser = structured.get("reasoning_parser") if isinstance(structured, Mapping) else None
        if parser and given.setdefault("reasoning_parser", parser) != parser:
            raise ValueError("reasoning_parser differs from that of structured_outputs_config; remove one")
        for name, value in vllm.ALSO_OFF.items():
            if given.get(name) == value:
                del given[name]
        return cls(model=given.pop("model", None), **given)

    def __post_init__(self) -> None:
        validate(self)
        if self.quantization not in PREQUANTIZED:
            rounding_of(self.quantization)
        drafter = self.speculative_config.draft_tensor_parallel_size if self.speculative_config else 1
        if drafter not in (1, self.tensor_parallel_size):
            raise ValueError(
                f"draft_tensor_parallel_size={drafter} must be 1 or tensor_parallel_size={self.tensor_parallel_size}"
            )
        if self.max_num_seqs and self.max_num_batched_tokens and self.max_num_seqs > self.max_num_batched_tokens:
            raise ValueError(
                f"max_num_seqs={self.max_num_seqs} is more than max_num_batched_tokens={self.max_num_batched_tokens}, "
                "and each running request needs a token of every step; raise the latter"
            )
        _check_structured_outputs_config(self.structured_outputs_config or {})
        _image_limit(self.limit_mm_per_prompt or {})
        if self.allowed_local_media_path and not os.path.isdir(os.path.expanduser(self.allowed_local_media_path)):
            raise ValueError(f"allowed_local_media_path={os.fspath(self.allowed_local_media_path)!r} is no folder")
        if not self.enable_lora:
            unused = {name: getattr(self, name) for name in ("max_loras", "max_lora_rank", "max_cpu_loras")}
            note_no_effect(unused, "without enable_lora=True")
        if self.num_gpu_blocks_override:
            check_int("num_gpu_blocks_override", self.num_gpu_blocks_override, high=2**30 // self.block_size)
            note_no_effect({"kv_cache_memory_bytes": self.kv_cache_memory_bytes}, "beside num_gpu_blocks_override")
        if os.path.isdir(self.model):
            note_no_effect({"revision": self.revision}, "on a folder")

    def without_drafter(self) -> "Options":
        """Returns a copy with no speculation. It is not checked again, so no warning is repeated."""
        options = copy.copy(self)
        object.__setattr__(options, "speculative_config", None)
        return options

    @property
    def caches_in_fp8(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def writes_compact_json(self) -> bool:
        return bool((self.structured_outputs_config or {}).get("disable_any_whitespace"))

    @property
    def max_images(self) -> int:
        """The most images in a prompt. With 0, the vision tower is not needed."""
        return 0 if self.language_model_only else _image_limit(self.limit_mm_per_prompt or {})

    @property
    def lora_slots(self) -> int:
        """How many adapters the device holds; 0 without LoRA."""
        return (self.max_loras or 1) if self.enable_lora else 0

    @property
    def lora_rank(self) -> int:
        """The rank that each of those slots has room for; 0 without LoRA."""
        return (self.max_lora_rank or 16) if self.enable_lora else 0

    @property
    def has_replicas(self) -> bool:
        """Whether the cores run in other processes. Ray may place even a single one on another machine."""
        return self.data_parallel_size > 1 or self.data_parallel_backend == "ray"


def speculative_keys(keywords: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the keys of `speculative_config` that keywords of `LLM` state in any form, or None for no drafter."""
    return vllm.with_shorthands(_spelled_out(keywords.get("speculative_config")), keywords)


def _spelled_out(given: Any) -> Mapping[str, Any] | None:
    """Returns a `speculative_config` as a dict. A word is a method before it is a folder."""
    if isinstance(given, Mapping | None):
        return given
    if isinstance(given, str) and given == "none":
        return None
    if isinstance(given, str) and given in (*_METHODS, *vllm.MTP_NAMES):
        return {"method": given}
    if isinstance(given, os.PathLike) or (isinstance(given, str) and ("/" in given or os.path.exists(given))):
        return {"method": "auto", "model": given}
    raise ValueError(
        f"speculative_config={given!r} is not supported; give a method such as 'auto', a drafter's hub id or folder, "
        f"or a dict such as {{'method': 'ngram', 'num_speculative_tokens': 4}}{did_you_mean(str(given), _METHODS)}"
    )


def rounding_of(quantization: Any) -> str | None:
    """Returns what weights are rounded to at load. The value "none" turns off what "auto" does by default."""
    if quantization not in (None, "none", "int8", "int4"):
        raise ValueError(
            f"quantization={quantization!r} is not supported; use 'int8', 'int4' or 'none'. "
            "A pre-quantised checkpoint is found from its files"
        )
    return None if quantization == "none" else quantization


def _is_host(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and set(value).isdisjoint("/@* ,")


def _image_limit(limits: Mapping[str, Any]) -> int:
    """Checks `limit_mm_per_prompt`, and returns its count of images. As in vLLM, a count may stand in a dict."""
    counts = {}
    for kind, limit in limits.items():
        if kind not in ("image", "video", "audio"):
            raise ValueError(f"limit_mm_per_prompt key {kind!r} is not supported; use 'image'")
        count = limit.get("count", _MAX_IMAGES) if isinstance(limit, Mapping) else limit
        counts[kind] = check_int(f"limit_mm_per_prompt[{kind!r}]", count, 0)
    return counts.get("image", _MAX_IMAGES)


def _check_structured_outputs_config(keys: Mapping[str, Any]) -> None:
    known = "backend", "disable_any_whitespace", "reasoning_parser"
    others = {str(name): value for name, value in keys.items() if name not in known}
    check_switched_off(others, vllm.OFF_IN_STRUCTURED_OUTPUTS_CONFIG, "structured_outputs_config key", known)
    check_bool("disable_any_whitespace", keys.get("disable_any_whitespace") or False)
    if keys.get("backend") not in (None, "auto", "guidance"):
        note_no_effect({"backend": keys["backend"]}, "in structured_outputs_config, since llguidance is the only one")


def _effective(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords without those that are None, and without those that only tune vLLM, which are logged."""
    given = {str(name): value for name, value in keywords.items() if value is not None}
    note_no_effect({name: given.pop(name, None) for name in vllm.NO_EFFECT}, "in sdjax")
    return given
