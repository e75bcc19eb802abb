"""Complete prompts, or with --chat reply to them."""

import argparse
import contextlib
import dataclasses
import json
import sys
from typing import Any, TextIO

from tqdm.auto import tqdm

from sdjax._prompt_files import Record, read_records
from sdjax.cli import flags, results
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
    parser.add_argument("--resume", action="store_true", help=results.RESUME_HELP)
    flags.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.resume and not args.output:
        raise ValueError("--resume needs the --output file to go on with")
    values = flags.sampling_values(args, max_tokens=_MAX_TOKENS)
    records = dict(enumerate(_records(args)))

    def take_result(result: Any) -> bool:
        index = result.get("index") if isinstance(result, dict) else None
        record = records.pop(index, None) if type(index) is int else None
        return record is not None and json.dumps(result.get("input")) == json.dumps(_input(record))

    with results.opened(args.output, take_result if args.resume else None) as file:
        if not records:
            return
        with LLM(args.model, **flags.engine_options(args)) as llm:
            params = dataclasses.replace(llm.get_default_sampling_params(), **values)
            prompts = [_read(llm, record, args.chat) for record in records.values()]  # All are checked before any runs.
            if args.input or args.output:
                _write_as_finished(llm, list(records.items()), prompts, params, file)
            else:
                outputs = llm.generate(prompts, params, sys.stderr.isatty())
                flags.show("\n\n".join(output.text for result in outputs for output in result.outputs))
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


def _write_as_finished(
    llm: LLM, records: list[tuple[int, Record]], prompts: list[Prompt], params: SamplingParams, file: TextIO
) -> None:
    with contextlib.closing(llm.as_completed(prompts, params)) as finished:
        for place, result in tqdm(finished, total=len(prompts), disable=not sys.stderr.isatty() or file.isatty()):
            index, record = records[place]
            results.write(file, _described(index, record, result))


def _input(record: Record) -> dict[str, Any]:
    return record.fields or {"prompt": record.prompt}


def _described(index: int, record: Record, result: RequestOutput) -> dict[str, Any]:
    (output,) = result.outputs
    return {
        "index": index,
        "input": _input(record),
        "text": output.text,
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": len(output.token_ids),
    }
