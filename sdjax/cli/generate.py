"""Complete prompts, or with --chat reply to them."""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm.auto import tqdm

from sdjax._prompt_files import Record, read_records
from sdjax.cli import flags
from sdjax.llm import LLM
from sdjax.outputs import RequestOutput
from sdjax.sampling_params import SamplingParams
from sdjax.text.prompts import Prompt

_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("prompts", nargs="*", metavar="prompt", help="by default, standard input is the one prompt")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's turn")
    parser.add_argument("--input", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or text; results are JSON Lines")
    parser.add_argument("--output", metavar="FILE", help="a new file for JSON Lines, in place of standard output")
    flags.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    values, records = flags.sampling_values(args, max_tokens=_MAX_TOKENS), _records(args)
    with _opened(args.output) as file, LLM(args.model, **flags.engine_options(args)) as llm:
        params = dataclasses.replace(llm.get_default_sampling_params(), **values)
        prompts = [_read(llm, record, args.chat) for record in records]  # all are checked before any runs
        if args.input or args.output:
            _write_as_finished(llm, records, prompts, params, file)
        else:
            results = llm.generate(prompts, params, sys.stderr.isatty())
            flags.show("\n\n".join(output.text for result in results for output in result.outputs))
        if llm.llm_engine.info.proposers:
            print(llm.spec_stats(), file=sys.stderr)


def _records(args: argparse.Namespace) -> list[Record]:
    if args.input and args.prompts:
        raise ValueError("give prompts as arguments or with --input, not both")
    if args.input:
        return list(read_records(args.input))
    if not args.prompts and sys.stdin.isatty():
        raise ValueError("give a prompt as an argument or on standard input, or a file with --input")
    return [Record(f"prompt {index}", text, {}) for index, text in enumerate(args.prompts or [sys.stdin.read()])]


def _read(llm: LLM, record: Record, chat: bool) -> Prompt:
    try:
        if isinstance(record.prompt, str) and not chat:
            return llm.llm_engine.inputs.reader.read(record.prompt)
        messages = [{"role": "user", "content": record.prompt}] if isinstance(record.prompt, str) else record.prompt
        return llm.llm_engine.inputs.reader.read_chat(messages, {"add_generation_prompt": True})
    except ValueError as error:
        raise ValueError(f"{record.place}: {error}") from error


@contextlib.contextmanager
def _opened(path: str | None) -> Iterator[TextIO]:
    """An empty file is taken over, so that a run which failed early can be repeated."""
    if path is None:
        yield sys.stdout
        return
    try:
        file = open(path, "a", encoding="utf-8", newline="\n")  # noqa: SIM115 (only opening is reported this way)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error
    with file:
        if file.seekable() and file.tell():
            raise ValueError(f"{path} is not empty; name another --output, or delete it")
        yield file


def _write_as_finished(
    llm: LLM, records: list[Record], prompts: list[Prompt], params: SamplingParams, file: TextIO
) -> None:
    with contextlib.closing(llm.as_completed(prompts, params)) as results:
        for index, result in tqdm(results, total=len(prompts), disable=not sys.stderr.isatty() or file.isatty()):
            line = json.dumps(_described(index, records[index], result), ensure_ascii=False)
            # These would drive a terminal, end a line for some readers, or fail to encode.
            line = re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line)
            print(line, file=file, flush=True)


def _described(index: int, record: Record, result: RequestOutput) -> dict[str, Any]:
    (output,) = result.outputs
    return {
        "index": index,
        "input": record.fields or {"prompt": record.prompt},
        "text": output.text,
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": len(output.token_ids),
    }
