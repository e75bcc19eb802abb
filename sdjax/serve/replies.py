"""The JSON of replies, whole or in chunks. A field that was never set is left out.

What there is one of for each token stays plain data: a reply can hold millions.
"""

from typing import Any, NotRequired, TypedDict

from pydantic import BaseModel, SkipValidation

PromptLogprobs = list[dict[str, dict[str, Any]] | None]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["TokenLogprob"]]


class ChatLogprobs(BaseModel):
    content: SkipValidation[list[Any]]  # Each is a `TokenLogprob`.


class CompletionLogprobs(BaseModel):
    tokens: SkipValidation[list[str]]
    token_logprobs: SkipValidation[list[float | None]]
    top_logprobs: SkipValidation[list[dict[str, float] | None]]
    text_offset: SkipValidation[list[int]]


class Message(BaseModel):
    role: str | None = None
    content: SkipValidation[str | None] = None
    reasoning: SkipValidation[str | None] = None
    tool_calls: SkipValidation[list[Any] | None] = None


class Choice(BaseModel):
    index: int
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class CompletionChoice(Choice):
    text: SkipValidation[str]  # An echo may hold any string that JSON can.
    logprobs: CompletionLogprobs | None


class ChatChoice(Choice):
    message: Message | None = None
    delta: Message | None = None
    logprobs: ChatLogprobs | None


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class Reply(BaseModel):
    id: str
    object: str
    created: int
    model: SkipValidation[str]
    choices: list[Choice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None  # A chat has these two here, and not in its choices.
    prompt_logprobs: PromptLogprobs | None = None


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: SkipValidation[list[int]]
    token_strs: SkipValidation[list[str] | None]


class Detokenized(BaseModel):
    prompt: str
