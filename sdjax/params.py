"""How a request is sampled."""

import copy
import dataclasses
from typing import Any

from sdjax._checks import check_bool, check_float, check_int

# vLLM's fields that sdjax takes only at the value that turns them off.
_UNSUPPORTED = (
    "n",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "stop",
    "include_stop_str_in_output",
    "logprobs",
    "prompt_logprobs",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
)
_GREEDY_BELOW = 1e-5


@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's sampling parameters. Fields can be assigned later, and are checked again at submission."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: Any = None
    speculate: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.name != "max_tokens":
                setattr(self, field.name, field.default)
            elif field.name in _UNSUPPORTED and value not in (field.default, [], {}):
                raise ValueError(f"{field.name}={value!r} is not supported; leave it at {field.default!r}")
            elif field.type is bool:
                check_bool(field.name, value)
        check_float("temperature", self.temperature, 0)
        check_float("top_p", self.top_p, 0, 1, open_below=True)
        check_int("top_k", self.top_k, -1)
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            check_int("max_tokens", self.max_tokens, 1)
        if not isinstance(self.stop_token_ids, list | tuple | set | None):
            raise ValueError(f"stop_token_ids must be a list of token ids, not {self.stop_token_ids!r}")
        for token in self.stop_token_ids or ():
            check_int("each of stop_token_ids", token, 0)

    def clone(self) -> "SamplingParams":
        """A checked copy, which later changes to this object do not reach."""
        return dataclasses.replace(copy.deepcopy(self))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def is_filtered(self) -> bool:
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1)
