"""A target's answers, kept so that drafters can be scored without it. docs/research.md describes the file."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from sdjax._utils.checks import check_int
from sdjax._utils.files import replacing
from sdjax.config import Name
from sdjax.models import DecoderConfig
from sdjax.models.families import read_config
from sdjax.sampling_params import SamplingParams
from sdjax.spec.draft import MAX_NODES

FORMAT = 1
OVERRUN = MAX_NODES  # A last step's draft can reach this far past the end of an answer.
# These fields of `SamplingParams` decide an answer's tokens and its end.
SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "allowed_token_ids", "min_tokens", "max_tokens", "stop", "stop_token_ids", "ignore_eos"),
)
_KEY = "sdjax.recording"
_FEATURE_TYPES = ("float32", "bfloat16", "float16")
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Length = Annotated[int, Field(ge=1, le=2**24 + 1)]


class _Notes(pydantic.BaseModel, frozen=True, strict=True):
    """A part of the file's JSON. Unknown keys are passed over, so a format can gain some."""


class RecordedTarget(_Notes, frozen=True):
    """The model that wrote a recording, and the options of its engine that matter to a drafter."""

    model: str
    revision: str | None
    config: dict[str, Any]  # These are the fields of its config.json.
    dtype: Literal["float32", "bfloat16", "float16"]
    quantization: str | None
    load_format: str
    kv_cache_dtype: str
    max_model_len: _Length
    eos_ids: list[_Count]
    suppressed_tokens: list[_Count]
    is_updated: bool  # Its weights were no longer those of the checkpoint.


class _AnswerNotes(_Notes, frozen=True):
    prompt: _Length  # These three are numbers of tokens.
    output: _Length
    overrun: _Count
    seed: int
    choice: _Count
    has_images: bool
    params: dict[str, Any]


class _FileNotes(_Notes, frozen=True):
    format: int
    target: RecordedTarget
    feature_layers: list[int]
    answers: list[_AnswerNotes]


@dataclasses.dataclass(frozen=True, eq=False)
class Answer:
    """One choice for one prompt.

    Attributes:
        prompt: The prompt's token ids.
        output: Those that the target wrote, up to its stop.
        overrun: Those that it would have written next. The last step's draft is judged by them too.
        params: How it was sampled. The seed is the one that was used, even if none was given.
        choice: Its index among the prompt's choices.
        has_images: Whether the prompt had images. They are not recorded.
        features: For each token of the prompt and the output, the inputs of the recording's `feature_layers`, joined.
    """

    prompt: np.ndarray
    output: np.ndarray
    overrun: np.ndarray
    params: SamplingParams
    choice: int = 0
    has_images: bool = False
    features: np.ndarray | None = None

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the output."""
        return len(self.prompt) + len(self.output)

    @property
    def tokens(self) -> np.ndarray:
        """The prompt, the output and the overrun."""
        return np.concatenate([self.prompt, self.output, self.overrun])


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """What a target wrote for some prompts. `record` makes one, and `replay` scores a drafter on it.

    Attributes:
        target: The model and its settings.
        answers: An `Answer` for each choice of each prompt, in order.
        feature_layers: The layers whose hidden states the answers have.

    Example:
        recording = bench.Recording.load("answers.safetensors")
        print(recording.answers[0].output)
    """

    target: RecordedTarget
    answers: Sequence[Answer]
    feature_layers: tuple[int, ...] = ()

    def __repr__(self) -> str:
        tokens = sum(len(answer.output) for answer in self.answers)
        layers = f", feature_layers={self.feature_layers}" if self.feature_layers else ""
        return f"Recording({self.target.model!r}, {len(self.answers)} answers, {tokens} tokens{layers})"

    @functools.cached_property
    def config(self) -> DecoderConfig:
        """The target's architecture."""
        suppressed = tuple(self.target.suppressed_tokens)
        return dataclasses.replace(read_config(self.target.config), suppressed_tokens=suppressed)

    def select(self, indices: Iterable[int]) -> "Recording":
        """Returns a recording of these answers alone, such as those of one task."""
        count = len(self.answers)
        chosen = [self.answers[check_int("each index", index, -count, count - 1)] for index in indices]
        return dataclasses.replace(self, answers=chosen)

    def save(self, path: Name) -> None:
        """Writes it as one safetensors file."""
        tensors = {"tokens": np.concatenate([answer.tokens for answer in self.answers]).astype(np.int32)}
        for index, answer in enumerate(self.answers):
            if answer.features is not None:
                tensors[f"features.{index}"] = np.ascontiguousarray(answer.features)
        answers = [_notes_of(answer) for answer in self.answers]
        notes = _FileNotes(format=FORMAT, target=self.target, feature_layers=[*self.feature_layers], answers=answers)
        try:
            with replacing(Path(path)) as partial:
                save_file(tensors, partial, {_KEY: json.dumps(notes.model_dump())})
        except (SafetensorError, OSError) as error:
            raise ValueError(f"cannot write the recording {os.fspath(path)}: {error}") from error

    @classmethod
    def load(cls, path: Name) -> "Recording":
        """Reads a recording. The file holds only numbers and JSON, so loading runs no code from it.

        Raises:
            ValueError: The file is no recording, is damaged, or is of a later format.
        """
        try:
            with safe_open(path, "np") as file:
                notes = _read_notes(file.metadata() or {})
                answers = _read_answers(file, notes)
            recording = cls(notes.target, answers, tuple(notes.feature_layers))
            for index, answer in enumerate(answers):
                _check_answer(answer, recording, f"answer {index}")
        except (SafetensorError, OSError, ValueError, TypeError) as error:
            raise ValueError(f"cannot read the recording {path}: {error}") from error
        return recording


def _notes_of(answer: Answer) -> _AnswerNotes:
    assert answer.params.seed is not None
    return _AnswerNotes(
        prompt=len(answer.prompt),
        output=len(answer.output),
        overrun=len(answer.overrun),
        seed=answer.params.seed,
        choice=answer.choice,
        has_images=answer.has_images,
        params={name: getattr(answer.params, name) for name in SAMPLING_FIELDS},
    )


def _read_notes(metadata: dict[str, str]) -> _FileNotes:
    if _KEY not in metadata:
        raise ValueError("it was not written by bench.record")
    fields = json.loads(metadata[_KEY])
    if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
        raise ValueError(f"it has format {fields['format']!r}, and this sdjax reads format {FORMAT}; upgrade sdjax")
    try:
        return _FileNotes.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))} in its notes is wrong: {first['msg']}") from None


def _read_answers(file: Any, notes: _FileNotes) -> list[Answer]:
    if not notes.answers:
        raise ValueError("it has no answers")
    tokens = file.get_tensor("tokens")
    lengths = [length for one in notes.answers for length in (one.prompt, one.output, one.overrun)]
    if tokens.dtype != np.int32 or tokens.shape != (sum(lengths),):
        raise ValueError(f"its tokens should be {sum(lengths)} of int32, but are {tokens.shape} of {tokens.dtype}")
    parts = iter(np.split(tokens, np.cumsum(lengths)))
    answers = []
    for index, one in enumerate(notes.answers):
        stated = {name: one.params[name] for name in SAMPLING_FIELDS if name in one.params}
        params = SamplingParams(**stated, seed=one.seed)
        features = file.get_tensor(f"features.{index}") if notes.feature_layers else None
        answers.append(Answer(next(parts), next(parts), next(parts), params, one.choice, one.has_images, features))
    return answers


def _check_answer(answer: Answer, recording: Recording, name: str) -> None:
    """Raises ValueError unless the recording's target can have written the answer. JAX would clamp a bad index."""
    config, max_model_len = recording.config, recording.target.max_model_len
    tokens = answer.tokens
    if tokens.min() < 0 or tokens.max() >= config.vocab_size:
        raise ValueError(f"{name} has token ids outside the vocabulary of {config.vocab_size}")
    answer.params.checked(config.vocab_size)
    limit = answer.params.length_limit(len(answer.prompt), max_model_len)
    if answer.length > min(limit, max_model_len + 1):
        raise ValueError(f"{name} has {answer.length} tokens, more than its max_tokens or max_model_len allow")
    if len(answer.overrun) != (needed := overrun_after(answer.length, max_model_len)):
        raise ValueError(f"{name} should have an overrun of {needed} tokens, not {len(answer.overrun)}")
    shape = answer.length, len(recording.feature_layers) * config.hidden_size
    features = answer.features
    if features is not None and (features.shape != shape or features.dtype.name not in _FEATURE_TYPES):
        raise ValueError(f"{name} should have floats of shape {shape}, not {features.dtype} of {features.shape}")


def overrun_after(length: int, max_model_len: int) -> int:
    """Returns how many more tokens a recording needs after an answer that ends at this length."""
    return max(0, min(OVERRUN, max_model_len - length))
