"""Complete prompts, or with --chat reply to them. It speculates unless given --speculative-config none."""

import argparse
import contextlib
import dataclasses
import json
import sys
from typing import Any

from tqdm.auto import tqdm

from sdjax._utils.prompt_files import Record, read_records
from sdjax.cli import flags, results
from sdjax.cli.results import Verdict
from sdjax.cli.runs import Run, describe_run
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
    flags.add_flags(parser, **flags.MODELS_OWN, max_tokens=_MAX_TOKENS, speculative_config="auto")


def run(args: argparse.Namespace) -> int:
    if args.resume and not args.output:
        raise ValueError("--resume needs the --output file to go on with")
    values = flags.sampling_values(args, max_tokens=_MAX_TOKENS)
    records = dict(enumerate(_records(args)))

    engine_options = flags.speculating_options(args)

    def judge(result: Any) -> Verdict:
        """Says what a line of an earlier run is. A prompt that it answers is taken off the list."""
        index = result.get("index") if isinstance(result, dict) else None
        record = records.get(index) if type(index) is int else None
        if record is None or json.dumps(result.get("input")) != json.dumps(_input(record)):
            return Verdict.FOREIGN
        if result.get("finish_reason") == "abort":
            return Verdict.ABORTED
        del records[result["index"]]
        return Verdict.DONE

    def described() -> Run:
        return describe_run(args.model, engine_options, values | {"chat": args.chat})

    with results.opened(args.output, described, judge if args.resume else None) as write:
        if not records:
            return 0
        with LLM(args.model, **engine_options) as llm:
            params = dataclasses.replace(llm.get_default_sampling_params(), **values)
            prompts = [_read(llm, record, args.chat) for record in records.values()]  # All are checked before any runs.
            if args.input or args.output:
                shows_progress = results.shows_progress(args.output)
                failures = _write_as_finished(llm, list(records.items()), prompts, params, write, shows_progress)
            else:
                outputs = [result.outputs[0] for result in llm.generate(prompts, params, sys.stderr.isatty())]
                flags.show("\n\n".join(output.text for output in outputs))
                failures = sum(output.finish_reason == "abort" for output in outputs)
            if llm.llm_engine.info.proposers:
                print(llm.spec_stats(), file=sys.stderr)
    if failures:
        advice = "; --resume runs them again" if args.output else ""
        print(f"{failures} of {len(prompts)} prompts failed, for the reasons above{advice}", file=sys.stderr)
    return 1 if failures else 0


def _records(args: argparse.Namespace) -> list[Record]:
    """Returns the prompts of the input file, of the arguments, or of standard input."""
    if args.input and args.prompts:
        raise ValueError("give prompts as arguments or with --input, not both")
    if args.input:
        return list(read_records(args.input))
    if not args.prompts and sys.stdin.isatty():
        raise ValueError("give a prompt as an argument or on standard input, or a file with --input")
    return [Record(f"prompt {index}", text, {}) for index, text in enumerate(args.prompts or [sys.stdin.read()])]


def _read(llm: LLM, record: Record, chat: bool) -> Prompt:
    """Tokenizes a record's prompt. An error names the record's place."""
    try:
        if isinstance(record.prompt, str) and not chat:
            return llm.llm_engine.inputs.reader.read(record.prompt)
        messages = [{"role": "user", "content": record.prompt}] if isinstance(record.prompt, str) else record.prompt
        return llm.llm_engine.inputs.chats.prompt(messages)
    except ValueError as error:
        raise ValueError(f"{record.place}: {error}") from error


def _write_as_finished(
    llm: LLM,
    records: list[tuple[int, Record]],
    prompts: list[Prompt],
    params: SamplingParams,
    write: results.Write,
    shows_progress: bool,
) -> int:
    """Runs the prompts, and writes each result as it finishes. Returns how many were aborted."""
    failures = 0
    with contextlib.closing(llm.as_completed(prompts, params)) as finished:
        for place, result in tqdm(finished, total=len(prompts), disable=not shows_progress):
            index, record = records[place]
            write(_described(index, record, result))
            failures += result.outputs[0].finish_reason == "abort"
    return failures


def _input(record: Record) -> dict[str, Any]:
    """Returns the record as a result holds it."""
    return record.fields or {"prompt": record.prompt}


def _described(index: int, record: Record, result: RequestOutput) -> dict[str, Any]:
    """Returns a result as a line of the output file holds it."""
    (output,) = result.outputs
    return {
        "index": index,
        "input": _input(record),
        "text": output.text,
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": len(output.token_ids),
        **({"error": output.error} if output.error else {}),
    }
