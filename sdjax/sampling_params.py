"""How a request is sampled."""

import dataclasses
import enum
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SkipValidation

from sdjax._utils.checks import check_float, check_int, taking_switched_off
from sdjax._utils.fields import documented, from_numpy, items, validate
from sdjax.compat.keywords import OFF_IN_SAMPLING
from sdjax.structured import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

_MAX_TOKEN_IDS = 2**19  # This is twice the largest vocabulary in use.
MAX_LOGPROB_TOKEN_IDS = 256
_MAX_BIAS = 100.0
_GREEDY_BELOW = 1e-5

_TokenId = Annotated[int, Field(ge=0), BeforeValidator(from_numpy)]
_Texts = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], items(1024)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_CountOrAll = Annotated[int, Field(ge=-1)]


class RequestOutputKind(enum.Enum):
    """What each output of `LLMEngine.step` and `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # It holds all that has been generated so far.
    DELTA = 1  # It holds only what is new.
    FINAL_ONLY = 2  # There is one output, at the end.


@documented
@taking_switched_off(OFF_IN_SAMPLING, "sampling parameter")
@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    r"""How a request is sampled and when it stops, under vLLM's names.

    Fields can be assigned later, and are checked again at submission. None means the default, but for `max_tokens`.

    Example:
        params = SamplingParams(temperature=0.8, top_p=0.95, seed=0, max_tokens=64, stop=["\n"])
        llm.generate("The future of AI is", params)
    """

    n: Annotated[int, Field(ge=1, le=4096)] = 1
    """The number of choices. They share the prompt's full pages, with prefix caching on or off."""
    temperature: Annotated[float, Field(ge=0, le=1e38)] = 1.0  # It has to be finite in float32.
    """Divides the logits. Below 1e-5 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keeps the fewest likeliest tokens that have this much probability, of what `top_k` left, renormalised."""
    top_k: _CountOrAll = 0
    """Keeps the k likeliest tokens, and those that tie with the last. 0 or -1 keeps all."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Keeps the tokens that have at least this share of the likeliest one's probability."""
    presence_penalty: _Penalty = 0.0
    """From -2 to 2. It is taken from the logit of each token that has been generated."""
    frequency_penalty: _Penalty = 0.0
    """From -2 to 2. It is taken from a token's logit once for each time that the token has been generated."""
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Above 1, it makes the tokens of the prompt and of the output less likely."""
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    """The text then depends on nothing but the seed, the choice's index and the logits, under the default
    [acceptance rule](acceptance.md)."""
    max_tokens: Annotated[int, Field(ge=1)] | None = 16
    """The most tokens in a choice. None runs to the end of the context."""
    min_tokens: Annotated[int, Field(ge=0, le=2**30)] = 0
    """Until there are so many tokens, EOS and `stop_token_ids` are masked, and stop strings do not count."""
    stop: str | _Texts | None = None
    """Strings that end the text. The earliest stop wins, and outranks `max_tokens`. A stop string may name a special
    token that the text hides."""
    stop_token_ids: Annotated[list[_TokenId], items(_MAX_TOKEN_IDS)] | None = None
    """Tokens that end the text, beside EOS."""
    ignore_eos: bool = False
    """Generates on past EOS."""
    include_stop_str_in_output: bool = False
    """Keeps the stop string in the text, and also shows the text of a stopping token."""
    logprobs: _CountOrAll | None = None
    """How many of the likeliest tokens to report beside each generated one; -1 is all."""
    prompt_logprobs: _CountOrAll | None = None
    """How many of the likeliest tokens to report beside each of the prompt's; -1 is all."""
    logprob_token_ids: Annotated[list[_TokenId], items(MAX_LOGPROB_TOKEN_IDS)] | None = None
    """Tokens to report beside each generated one, in place of the likeliest. There may be up to `max_logprobs`, and at
    most 256. `logprobs` must be None or their number."""
    detokenize: bool = True
    """Whether tokens are turned into text."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text."""
    spaces_between_special_tokens: bool = True
    """Puts spaces between the special tokens that the text shows."""
    logit_bias: SkipValidation[dict[int, float]] | None = None
    """From a token id to a value that is added to its logit, clamped to ±100."""
    allowed_token_ids: Annotated[list[_TokenId], items(_MAX_TOKEN_IDS, least=1)] | None = None
    """The only tokens that may be generated."""
    bad_words: _Texts | None = None
    """None of these stands in the output's text, in any tokenisation and also within a longer word. Case counts, and
    leading spaces do not. A grammar takes another way if it has one before the word is forced."""
    structured_outputs: SkipValidation[StructuredOutputsParams] | None = None
    """[A schema, regex, grammar or list of choices](structured-outputs.md) that the text has to fit."""
    speculate: bool = True
    """With False, nothing is drafted for this request."""
    trace: bool = False
    """Records [each step's draft, and what became of it](tracing.md)."""
    truncate_prompt_tokens: _CountOrAll | None = None
    """Keeps only the prompt's last so many tokens; -1 is `max_model_len`. The output's `prompt` is None if any were
    cut."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    """What each output of [`LLMEngine` and `AsyncLLM`](engine.md#stepping-by-hand) holds. `LLM` ignores it."""
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None
    """[Reasoning](agents.md#reasoning) is ended after this many tokens."""
    prediction: Annotated[str, Field(max_length=2**20)] | None = None
    """[Text that you expect](agents.md#predicted-outputs), which is drafted from. OpenAI's
    `{"type": "content", "content": ...}` is taken too."""

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        if self.prediction is not None:
            self.prediction = _predicted_text(self.prediction)
        validate(self)
        if self.logit_bias is not None:
            self.logit_bias = _checked_biases(self.logit_bias)
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.parse(self.structured_outputs)
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens={self.max_tokens}, not {self.min_tokens}")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be at least 1, or -1 for max_model_len, not 0")
        if self.logprob_token_ids and self.logprobs not in (None, len(self.logprob_token_ids)):
            raise ValueError(
                f"logprobs={self.logprobs} cannot stand beside {len(self.logprob_token_ids)} logprob_token_ids, "
                "which take the place of the likeliest tokens; leave it out"
            )
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")

    @classmethod
    def from_optional(cls, **values: Any) -> "SamplingParams":
        """Does what the constructor does, under vLLM's name for it: None means the default."""
        return cls(**values)

    def clone(self) -> "SamplingParams":
        """Returns a checked copy, which later changes to this object or its lists do not reach."""
        return dataclasses.replace(self)  # Checking a list or a dict copies it.

    def checked(self, vocab_size: int) -> "SamplingParams":
        """Returns a clone whose token ids are known to be in the vocabulary, and whose logprobs are plain counts."""
        params = self.clone()
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(params, name) == -1:
                setattr(params, name, vocab_size)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias", "logprob_token_ids"):
            ids = getattr(params, name) or ()
            if outside := [token for token in ids if token >= vocab_size]:
                raise ValueError(f"{name} has the ids {outside[:5]}, outside the vocabulary of {vocab_size}")
            if isinstance(ids, list):
                setattr(params, name, list(dict.fromkeys(ids)))
        if params.logprob_token_ids:
            params.logprobs = len(params.logprob_token_ids)
        return params

    def length_limit(self, prompt_length: int, max_model_len: int) -> int:
        """Returns the length at which a request ends. A prompt that fills the context still yields one token."""
        new_tokens = min(max_model_len - prompt_length, self.max_tokens or max_model_len)
        return prompt_length + max(1, new_tokens)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def is_filtered(self) -> bool:
        """Whether `top_k`, `top_p` or `min_p` can rule a token out."""
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def has_logits_processors(self) -> bool:
        """Whether a penalty, a bias or a mask changes the logits. A grammar does not count."""
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or self.min_tokens or self.logit_bias or self.allowed_token_ids or self.bad_words)


def _predicted_text(given: Any) -> str:
    """Returns the text of a prediction, which may be in OpenAI's form."""
    text = given.get("content") if isinstance(given, Mapping) and given.get("type") == "content" else given
    if isinstance(text, list) and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in text):
        text = "".join(part["text"] for part in text)
    if not isinstance(text, str):
        raise ValueError(f"prediction must be text, or of the type 'content' with text, not {reprlib.repr(given)}")
    return text


def _checked_biases(given: Any) -> dict[int, float]:
    """Returns a copy of `logit_bias` with integer keys, and with values that are clamped as in vLLM.

    It stops at the first bad entry. pydantic would describe every one, and a request may hold a million.
    """
    if not isinstance(given, Mapping):
        raise ValueError(f"logit_bias must be a dict, not {reprlib.repr(given)}")
    if len(given) > _MAX_TOKEN_IDS:
        raise ValueError(f"logit_bias has {len(given)} token ids; the limit is {_MAX_TOKEN_IDS}")
    biases = {}
    for key, bias in given.items():
        is_json_key = isinstance(key, str) and key.isdecimal()
        token = check_int("each token id in logit_bias", int(key) if is_json_key else key, 0)
        if isinstance(bias, int | float) and abs(bias) > _MAX_BIAS:
            bias = _MAX_BIAS if bias > 0 else -_MAX_BIAS
        biases[token] = check_float("each value in logit_bias", bias, -_MAX_BIAS, _MAX_BIAS)
    return biases
