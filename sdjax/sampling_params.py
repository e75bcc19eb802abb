"""How a request is sampled."""

import copy
import dataclasses
import enum
import reprlib
from collections.abc import Mapping
from typing import Any

from sdjax._utils.checks import check_bool, check_float, check_int, taking_switched_off
from sdjax.compat.keywords import OFF_IN_SAMPLING
from sdjax.structured import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

_MAX_CHOICES = 4096
_MAX_STRINGS = 1024  # stop strings, and bad words
_MAX_STRING_LENGTH = 1024
_MAX_TOKEN_IDS = 2**19  # This is twice the largest vocabulary in use.
_MAX_PREDICTION = 2**20  # characters
_GREEDY_BELOW = 1e-5


class RequestOutputKind(enum.Enum):
    """What each output of `LLMEngine.step` and `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # It holds all that has been generated so far.
    DELTA = 1  # It holds only what is new.
    FINAL_ONLY = 2  # There is one output, at the end.


@taking_switched_off(lambda values: OFF_IN_SAMPLING | {"best_of": values.get("n") or 1}, "sampling parameter")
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
    structured_outputs: StructuredOutputsParams | None = None
    speculate: bool = True
    trace: bool = False
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    thinking_token_budget: int | None = None
    prediction: str | None = None  # OpenAI's {"type": "content", "content": ...} is taken too.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.name != "max_tokens":
                setattr(self, field.name, field.default)
            elif field.type is bool:
                check_bool(field.name, value)
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.parse(self.structured_outputs)
            if self.ignore_eos:
                raise ValueError("ignore_eos cannot stand beside structured_outputs, which end with EOS")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise ValueError(f"output_kind must be a RequestOutputKind, not {reprlib.repr(self.output_kind)}")
        if self.prediction is not None:
            self.prediction = _predicted_text(self.prediction)
        self._check_numbers()
        self._check_collections()

    @classmethod
    def from_optional(cls, **values: Any) -> "SamplingParams":
        """vLLM's name for what the constructor does here: None means the default."""
        return cls(**values)

    def clone(self) -> "SamplingParams":
        """A checked copy, which later changes to this object do not reach."""
        return dataclasses.replace(self, **{name: copy.copy(getattr(self, name)) for name in _COLLECTIONS})

    def checked(self, vocab_size: int) -> "SamplingParams":
        """A clone whose token ids are known to be in the vocabulary, and in which -1 logprobs are all of it."""
        params = self.clone()
        params.logprobs, params.prompt_logprobs = (
            vocab_size if count == -1 else count for count in (params.logprobs, params.prompt_logprobs)
        )
        for name in _TOKEN_ID_FIELDS:
            if outside := [token for token in getattr(params, name) or () if token >= vocab_size]:
                raise ValueError(f"{name} has the ids {outside[:5]}, outside the vocabulary of {vocab_size}")
        params.stop_token_ids, params.allowed_token_ids = (
            ids and list(dict.fromkeys(ids)) for ids in (params.stop_token_ids, params.allowed_token_ids)
        )
        return params

    def length_limit(self, prompt_length: int, max_model_len: int) -> int:
        """The length at which a request ends. A prompt that fills the context still yields one token."""
        return prompt_length + max(1, min(max_model_len - prompt_length, self.max_tokens or max_model_len))

    def _check_numbers(self) -> None:
        check_int("n", self.n, 1, _MAX_CHOICES)
        check_float("temperature", self.temperature, 0)
        check_float("top_p", self.top_p, 0, 1, open_below=True)
        check_int("top_k", self.top_k, -1)
        check_float("min_p", self.min_p, 0, 1)
        check_float("presence_penalty", self.presence_penalty, -2, 2)
        check_float("frequency_penalty", self.frequency_penalty, -2, 2)
        check_float("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            check_int("max_tokens", self.max_tokens, 1)
        if self.thinking_token_budget is not None:
            check_int("thinking_token_budget", self.thinking_token_budget, 0)
        check_int("min_tokens", self.min_tokens, 0, min(self.max_tokens or 2**30, 2**30))
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), -1)
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be at least 1, or -1 for max_model_len, not 0")

    def _check_collections(self) -> None:
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        for name in _COLLECTIONS:
            value, kind = getattr(self, name), Mapping if name == "logit_bias" else list | tuple | set
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be a {'dict' if kind is Mapping else 'list'}, not {reprlib.repr(value)}")
        for name in _TOKEN_ID_FIELDS:
            if (count := len(getattr(self, name) or ())) > _MAX_TOKEN_IDS:
                raise ValueError(f"{name} has {count} token ids; the limit is {_MAX_TOKEN_IDS}")
        for name in ("stop", "bad_words"):
            texts = getattr(self, name) or ()
            if len(texts) > _MAX_STRINGS:
                raise ValueError(f"{name} has {len(texts)} strings; the limit is {_MAX_STRINGS}")
            for text in texts:
                if not isinstance(text, str) or not 0 < len(text) <= _MAX_STRING_LENGTH:
                    raise ValueError(
                        f"{name} takes strings of 1 to {_MAX_STRING_LENGTH} characters, not {reprlib.repr(text)}"
                    )
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise ValueError("allowed_token_ids is empty; give at least one id, or None")
        if self.logit_bias:  # JSON's keys are strings. The bias is clamped as in vLLM.
            self.logit_bias = {
                int(token) if isinstance(token, str) and token.isdecimal() else token: _clamped(bias)
                for token, bias in self.logit_bias.items()
            }
        for name in _TOKEN_ID_FIELDS:
            for token in getattr(self, name) or ():
                check_int(f"each token id in {name}", token, 0)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def is_filtered(self) -> bool:
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def has_logits_processors(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.min_tokens or self.logit_bias or self.allowed_token_ids or self.bad_words)


_TOKEN_ID_FIELDS = ("stop_token_ids", "allowed_token_ids", "logit_bias")
_COLLECTIONS = ("stop", "bad_words", *_TOKEN_ID_FIELDS)


def _predicted_text(given: Any) -> str:
    text = given.get("content") if isinstance(given, Mapping) and given.get("type") == "content" else given
    if isinstance(text, list) and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in text):
        text = "".join(part["text"] for part in text)
    if not isinstance(text, str):
        raise ValueError(f"prediction must be text, or of the type 'content' with text, not {reprlib.repr(given)}")
    if len(text) > _MAX_PREDICTION:
        raise ValueError(f"prediction has {len(text)} characters; the limit is {_MAX_PREDICTION}")
    return text


def _clamped(bias: Any) -> float:
    limit = 100.0
    if isinstance(bias, int | float) and abs(bias) > limit:
        return limit if bias > 0 else -limit
    return check_float("each value in logit_bias", bias, -limit, limit)
