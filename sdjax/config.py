"""The options of `LLM`, checked as far as they can be without the checkpoint."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from sdjax._utils.checks import check_bool, check_fields, check_float, check_int, check_switched_off, note_no_effect
from sdjax.compat import keywords as vllm

_LOOKUPS = ("ngram", "suffix", "recycle")
# Named here, so that a mistyped one is refused before anything is fetched.
_METHODS = ("auto", *_LOOKUPS, "draft_model", "medusa", "mlp_speculator", "eagle", "eagle3", "dflash", "dflash2", "mtp")
_MTP_NAMES = ("qwen3_next_mtp", "qwen3_5_mtp")  # vLLM also takes these for "mtp".
# vLLM takes these as `quantization`, for a checkpoint that is quantised so.
PREQUANTIZED = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors"),
    *("fp8", "fbgemm_fp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "gguf"),
)
_MAX_DEPTH = 63
_MAX_NGRAM = 64
_MAX_DEVICES = 1024
_LORA_LIMITS = {"max_loras": 256, "max_lora_rank": 512, "max_cpu_loras": 2**16}

Name = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None = None  # None is detected from the checkpoint
    model: Name | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    draft_tensor_parallel_size: int = 1
    num_speculative_tokens: int | None = None
    adaptive: bool | None = None
    num_tree_nodes: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    share_between_requests: bool | None = None
    disable_by_batch_size: int | None = None
    disable_bonus_tokens: bool = False
    rejection_sample_method: str = "coupled"
    proposer: Any = None
    weights: Any = None  # These are the proposer's.

    @classmethod
    def parse(cls, keys: Any) -> "SpeculativeConfig":
        keys = {"method": "auto"} if isinstance(keys, str) and keys == "auto" else keys
        if not isinstance(keys, Mapping):
            raise ValueError(
                f"speculative_config={keys!r} is not supported; give 'auto', or a dict such as "
                "{'method': 'ngram', 'num_speculative_tokens': 4}"
            )
        keys = _effective(keys)
        if keys.get("model") in ("ngram", "[ngram]") and keys.setdefault("method", "ngram") == "ngram":
            del keys["model"]
        if keys.get("method") in _MTP_NAMES:
            keys["method"] = "mtp"
        return _build(cls, keys, vllm.OFF_IN_SPECULATION, "speculative_config key")

    def __post_init__(self) -> None:
        _check_flags(self)
        rounding_of(self.quantization)
        _check_choice(self, "rejection_sample_method", "coupled", "standard")
        _check_names(self, "model", "revision")
        _check_sizes(self, max_model_len=2**24, disable_by_batch_size=2**24, num_speculative_tokens=_MAX_DEPTH)
        _check_sizes(self, prompt_lookup_min=self.prompt_lookup_max or _MAX_NGRAM, prompt_lookup_max=_MAX_NGRAM)
        _check_sizes(self, draft_tensor_parallel_size=_MAX_DEVICES)
        if self.num_tree_nodes is not None:
            check_int("num_tree_nodes", self.num_tree_nodes, self.num_speculative_tokens or 1, _MAX_DEPTH)
        if self.proposer is not None:
            self._refuse("beside a proposer of your own", "model")
            if not self.is_auto:
                self._refuse("beside a proposer of your own", "method", "num_speculative_tokens")
        elif self.method not in _METHODS and (self.method is not None or self.model is None):
            raise ValueError(f"speculative method {self.method!r} is not supported; use one of {', '.join(_METHODS)}")
        if self.proposer is None:
            self._refuse("without a 'proposer'", "weights")
        if self.method in _LOOKUPS:
            self._refuse(f"for the method {self.method!r}", "model")
        elif self.method not in (None, "auto", "mtp") and self.model is None:
            raise ValueError(f"speculative method {self.method!r} needs the key 'model'")
        if self.method != "ngram":
            self._refuse("unless the method is 'ngram'", "prompt_lookup_min", "prompt_lookup_max")
        remembers = self.method in ("auto", "suffix", "recycle")
        if not remembers and self.proposer is None:
            self._refuse("except for 'auto', 'suffix', 'recycle' or a 'proposer'", "share_between_requests")
        if self.model is None:
            self._refuse("without a 'model'", "revision")
        if self.model is None and self.method != "mtp":
            self._refuse("without a 'model'", "quantization")
            if not remembers:
                self._refuse("without a 'model'", "num_tree_nodes")
        if self.rejection_sample_method == "standard" and (self.adaptive or self.is_auto):
            raise ValueError(
                "rejection_sample_method='standard' needs a chain of fixed length, so no 'auto' or 'adaptive'"
            )

    @property
    def is_auto(self) -> bool:
        return self.method == "auto"

    @property
    def planned(self) -> bool:
        """Whether the planner sizes the drafts."""
        if self.adaptive is not None:
            return self.adaptive
        fixed = self.num_speculative_tokens or self.proposer or self.rejection_sample_method == "standard"
        return self.is_auto or not fixed

    @property
    def quantized(self) -> bool:
        return self.rounding is not None

    @property
    def rounding(self) -> str | None:
        return rounding_of(self.quantization)

    def _refuse(self, where: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"speculative_config key {name!r} has no meaning {where}; remove it")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a value to the platform or the checkpoint. docs/api.md describes each."""

    model: Name
    tokenizer: Name | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: Name | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    hf_token: str | bool | None = dataclasses.field(default=None, repr=False)
    download_dir: Name | None = None
    hf_overrides: Mapping[str, Any] | None = None
    dtype: Any = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    load_format: str = "auto"
    kernels: str = "auto"
    seed: int | None = None
    generation_config: Name = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    block_size: int = 16
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_backend: str = "mp"
    data_parallel_timeout: float = 30.0
    enable_lora: bool = False
    max_loras: int | None = None
    max_lora_rank: int | None = None
    max_cpu_loras: int | None = None
    async_scheduling: bool | None = None
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    disable_log_stats: bool = True
    enable_sleep_mode: bool = False
    speculative_config: SpeculativeConfig | None = None

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "Options":
        given = _effective(keywords)
        if "model" not in given:
            raise ValueError("model must be a hub id or a folder, not None")
        length = given.get("max_model_len")
        if isinstance(length, int | str) and length in (-1, "auto"):  # Both mean "as long as fits", the default.
            del given["max_model_len"]
        if older := [name for name in vllm.OLDER if name in given]:
            if "speculative_config" in given:
                raise ValueError(
                    f"{older[0]} cannot stand beside speculative_config; make it the key {vllm.OLDER[older[0]]!r}"
                )
            given["speculative_config"] = {vllm.OLDER[name]: given.pop(name) for name in older}
        if "speculative_config" in given:
            given["speculative_config"] = SpeculativeConfig.parse(given["speculative_config"])
        for name, value in vllm.ALSO_OFF.items():
            if given.get(name) == value:
                del given[name]
        return _build(cls, given, vllm.OFF_IN_OPTIONS, "option")

    def __post_init__(self) -> None:
        _check_names(self, "model", "tokenizer", "revision", "tokenizer_revision", "generation_config")
        _check_names(self, "chat_template", "download_dir")
        if not isinstance(self.hf_token, str | bool | None):
            raise ValueError(f"hf_token must be a string, True or False, not a {type(self.hf_token).__name__}")
        for name in ("hf_overrides", "override_generation_config"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ValueError(f"{name} must be a dict, not {getattr(self, name)!r}")
        _check_sizes(self, max_model_len=2**24, max_num_seqs=2**14, max_num_batched_tokens=2**24, block_size=1024)
        _check_sizes(self, num_gpu_blocks_override=2**30 // self.block_size, kv_cache_memory_bytes=2**50)
        _check_flags(self)
        if self.quantization not in PREQUANTIZED:
            rounding_of(self.quantization)
        _check_choice(self, "kv_cache_dtype", "auto", "fp8", "fp8_e4m3")
        _check_sizes(self, tensor_parallel_size=_MAX_DEVICES, data_parallel_size=_MAX_DEVICES)
        _check_choice(self, "data_parallel_backend", "mp", "ray")
        check_float("data_parallel_timeout", self.data_parallel_timeout, 1, 10**6)
        if self.enable_lora:
            _check_sizes(self, **_LORA_LIMITS)
        else:
            note_no_effect({name: getattr(self, name) for name in _LORA_LIMITS}, "without enable_lora=True")
        drafter = self.speculative_config.draft_tensor_parallel_size if self.speculative_config else 1
        if drafter not in (1, self.tensor_parallel_size):
            raise ValueError(
                f"draft_tensor_parallel_size={drafter} must be 1 or tensor_parallel_size={self.tensor_parallel_size}"
            )
        check_int("max_logprobs", self.max_logprobs, -1)
        _check_choice(self, "logprobs_mode", "raw_logprobs", "processed_logprobs")
        check_float("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, open_below=True)
        if self.seed is not None:
            check_int("seed", self.seed)
        if self.max_num_seqs and self.max_num_batched_tokens and self.max_num_seqs > self.max_num_batched_tokens:
            raise ValueError(
                f"max_num_seqs={self.max_num_seqs} is more than max_num_batched_tokens={self.max_num_batched_tokens}, "
                "and each running request needs a token of every step; raise the latter"
            )
        if self.num_gpu_blocks_override:
            note_no_effect({"kv_cache_memory_bytes": self.kv_cache_memory_bytes}, "beside num_gpu_blocks_override")
        if os.path.isdir(self.model):
            note_no_effect({"revision": self.revision}, "on a folder")

    @property
    def caches_in_fp8(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def lora_slots(self) -> int:
        return (self.max_loras or 1) if self.enable_lora else 0

    @property
    def lora_rank(self) -> int:
        return (self.max_lora_rank or 16) if self.enable_lora else 0

    @property
    def has_replicas(self) -> bool:
        """Ray may place even a single one on another machine."""
        return self.data_parallel_size > 1 or self.data_parallel_backend == "ray"


_Config = TypeVar("_Config", Options, SpeculativeConfig)


def rounding_of(quantization: Any) -> str | None:
    """Returns what weights are rounded to at load. The value "none" turns off what "auto" does by default."""
    if quantization not in (None, "none", "int8", "int4"):
        raise ValueError(
            f"quantization={quantization!r} is not supported; use 'int8', 'int4' or 'none'. "
            "A pre-quantised checkpoint is found from its files"
        )
    return None if quantization == "none" else quantization


def _effective(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None, and those that only tune vLLM."""
    given = {name: value for name, value in keywords.items() if value is not None}
    note_no_effect({name: given.pop(name, None) for name in vllm.NO_EFFECT}, "in sdjax")
    return given


def _build(kind: type[_Config], given: dict[str, Any], off: Mapping[str, Any], noun: str) -> _Config:
    own = {name: value for name, value in given.items() if name not in off}
    check_switched_off({name: value for name, value in given.items() if name in off}, off, noun)
    check_fields(own, kind, noun)
    return kind(**own)


def _check_sizes(config: Any, **limits: Any) -> None:
    for name, limit in reversed(limits.items()):  # a limit may be the value of a later name
        if getattr(config, name) is not None:
            object.__setattr__(config, name, check_int(name, getattr(config, name), 1, limit))


def _check_flags(config: Any) -> None:
    for field in dataclasses.fields(config):
        if field.type in (bool, bool | None) and getattr(config, field.name) is not None:
            check_bool(field.name, getattr(config, field.name))


def _check_choice(config: Any, name: str, *choices: str) -> None:
    if getattr(config, name) not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(config, name)!r}")


def _check_names(config: Any, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and (not isinstance(value, str | os.PathLike) or not value):
            raise ValueError(f"{name} must be a name or a path, not {value!r}")
