"""The benchmark's prompts: a prompt file with an optional `task`, or Spec-Bench's with `turns` and `category`."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sdjax._utils.checks import check_int
from sdjax._utils.prompt_files import Record, read_records

# Spec-Bench reports these categories as one task.
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


class BenchPrompt(NamedTuple):
    """A prompt, and the task that it is reported under."""

    task: str
    text: str


class Question(NamedTuple):
    """What a user says in each turn of a conversation, and the task that it is reported under."""

    task: str
    turns: Sequence[str | Iterable[int]]  # A lone turn may be token ids, which get no template.


def read_questions(path: str | os.PathLike[str] | None = None, limit: int | None = None) -> list[Question]:
    """Returns the questions of a prompt file, each with all its turns.

    Args:
        path: A prompt file. By default it is the six prompts that ship with sdjax.
        limit: Keeps only the first so many.

    Example:
        bench.compare(model, {"auto": "auto"}, bench.read_questions("question.jsonl", limit=8))
    """
    return [_question(record) for record in _records(path, limit)]


def as_questions(prompts: Any) -> list[Question]:
    """Returns the questions of a file, or of a list of texts, `Question`s, or pairs of a task and a text or ids."""
    if isinstance(prompts, str | os.PathLike | None):
        return read_questions(prompts)
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
        raise ValueError(f"prompts must be a list or a prompt file, not {reprlib.repr(prompts)}")
    if not (questions := list(map(_as_question, prompts))):
        raise ValueError("there are no prompts to time")
    return questions


def read_prompts(path: str | os.PathLike[str] | None = None, limit: int | None = None) -> list[BenchPrompt]:
    """Returns the prompts of a file, each with its task. Of a prompt with several turns, only the first is used.

    Args:
        path: A prompt file. By default it is the six prompts that ship with sdjax.
        limit: Keeps only the first so many.

    Example:
        texts = [prompt.text for prompt in bench.read_prompts("question.jsonl", limit=8)]
    """
    return [_prompt(record) for record in _records(path, limit)]


def _records(path: str | os.PathLike[str] | None, limit: int | None) -> list[Record]:
    records = list(read_records(Path(__file__).with_name("prompts.jsonl") if path is None else path))
    return records if limit is None else records[: check_int("limit", limit, 1)]


def _as_question(prompt: Any) -> Question:
    match prompt:
        case str():
            return Question("other", [prompt])
        case Question(str(), [str(), *later]) if all(isinstance(turn, str) for turn in later):
            return prompt
        case Question(str(), [ids]) if isinstance(ids, Iterable):
            return prompt
        case [str(task), str(text)]:
            return Question(task, [text])
        case [str(task), ids] if isinstance(ids, Iterable) and not isinstance(prompt, Question):
            return Question(task, [ids])
    raise ValueError(
        f"a prompt must be a text, a Question, or a pair of a task and a text or token ids, not {reprlib.repr(prompt)}"
    )


def _question(record: Record) -> Question:
    task, text = _prompt(record)
    turns = record.fields.get("turns") or [text]
    if not isinstance(turns, list) or not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise ValueError(f"{record.place}: 'turns' must be a list of texts")
    is_of_mt_bench = "question_id" in record.fields and "task" not in record.fields and task in _MT_BENCH
    return Question("mt_bench" if is_of_mt_bench else task, turns)


def _prompt(record: Record) -> BenchPrompt:
    if not isinstance(record.prompt, str):
        raise ValueError(f"{record.place}: the benchmark takes a 'prompt' or 'turns', not 'messages'")
    return BenchPrompt(str(record.fields.get("task") or record.fields.get("category") or "other"), record.prompt)
