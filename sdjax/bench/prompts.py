"""The benchmark's prompts: a prompt file with an optional `task`, or Spec-Bench's with `turns` and `category`."""

import os
from pathlib import Path
from typing import NamedTuple

from sdjax._utils.checks import check_int
from sdjax._utils.prompt_files import Record, read_records


class BenchPrompt(NamedTuple):
    """A prompt, and the task that it is reported under."""

    task: str
    text: str


def read_prompts(path: str | os.PathLike[str] | None = None, limit: int | None = None) -> list[BenchPrompt]:
    """Returns the prompts of a file, each with its task. Of a prompt with several turns, only the first is used.

    Args:
        path: A prompt file. By default it is the six prompts that ship with sdjax.
        limit: Keeps only the first so many.

    Example:
        texts = [prompt.text for prompt in bench.read_prompts("question.jsonl", limit=8)]
    """
    path = Path(__file__).with_name("prompts.jsonl") if path is None else path
    prompts = [_prompt(record) for record in read_records(path)]
    return prompts if limit is None else prompts[: check_int("limit", limit, 1)]


def _prompt(record: Record) -> BenchPrompt:
    if not isinstance(record.prompt, str):
        raise ValueError(f"{record.place}: the benchmark takes a 'prompt' or 'turns', not 'messages'")
    return BenchPrompt(str(record.fields.get("task") or record.fields.get("category") or "other"), record.prompt)
