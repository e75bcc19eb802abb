"""Run a file of requests in OpenAI's batch format."""

import argparse
import dataclasses
import os
import sys
from typing import Any

from tqdm.auto import tqdm

from sdjax._utils.prompt_files import read_json_lines
from sdjax.cli import flags, results
from sdjax.cli.results import Verdict
from sdjax.cli.runs import Run, describe_run
from sdjax.llm import LLM
from sdjax.serve import ServeOptions

# These options of the server's apply to a batch too. The first two are stored with a run, which a resume must match.
_CHAT_OPTIONS = ("enable_auto_tool_choice", "exclude_tools_when_tool_choice_none")
_OPTIONS = [*_CHAT_OPTIONS, "served_model_name", "lora_modules", "trust_request_mm_kwargs"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, "a hub id or a folder; by default the one that the requests name")
    parser.add_argument("-i", "--input-file", "--input", required=True, metavar="FILE", help="requests, in JSON Lines")
    parser.add_argument("-o", "--output-file", "--output", required=True, metavar="FILE", help="a new file for results")
    parser.add_argument("--resume", action="store_true", help=results.RESUME_HELP)
    flags.add_group(parser, "routes", [field for field in dataclasses.fields(ServeOptions) if field.name in _OPTIONS])
    flags.add_flags(parser, sampling=False)


def run(args: argparse.Namespace) -> int:
    try:
        from sdjax.serve import batch
    except ImportError as error:
        raise ValueError(f"batches need {error.name}; install sdjax's `serve` extra") from error
    given_model = flags.take_model(args)
    options = ServeOptions(**flags.given(args, _OPTIONS))
    jobs = batch.read_jobs(read_json_lines(args.input_file))
    if not any(job.problem is None for job in jobs):
        first = next((f"; line {job.line}: {job.problem}" for job in jobs), "")
        raise ValueError(f"{args.input_file} holds no request that could run{first}")
    if os.path.exists(args.output_file) and os.path.samefile(args.input_file, args.output_file):
        raise ValueError("the output file must not be the input file")
    adapters = {request.lora_name: request.lora_path for request in options.lora_requests()}
    named = (job.model for job in jobs if job.model and job.model not in adapters)
    model = given_model or next(named, None)
    if model is None:
        raise ValueError("name the model, as an argument or in the requests' bodies")
    engine_options = flags.engine_options(args)
    engine_options.setdefault("enable_lora", bool(adapters))
    by_id = {job.id: job for job in jobs}  # `judge` removes those that need not run again.

    def judge(result: Any) -> Verdict:
        """Returns what a record of an earlier run counts as."""
        result_id = result.get("id") if isinstance(result, dict) else None
        if not isinstance(result_id, str) or not result_id.startswith(batch.ID_PREFIX):
            return Verdict.FOREIGN
        if result.get("error") is None and batch.has_aborted_choice(result):
            return Verdict.ABORTED
        if result.get("error") is None:
            return Verdict.DONE if by_id.pop(result_id, None) else Verdict.FOREIGN
        # A request that failed runs again, since a flag may have mended it. A line that is no request would fail alike.
        if result_id in by_id and by_id[result_id].problem:
            del by_id[result_id]
        return Verdict.FAILED

    def described() -> Run:
        own = {name: getattr(options, name) for name in _CHAT_OPTIONS}
        return describe_run(model, engine_options, own, adapters)

    failed = 0
    with results.opened(args.output_file, described, judge if args.resume else None) as write:
        if by_id:
            with LLM(model, **engine_options) as llm:
                records = batch.run(llm.llm_engine, options, by_id.values())
                for record in tqdm(records, total=len(by_id), disable=not sys.stderr.isatty()):
                    write(record)
                    failed += record["error"] is not None
    succeeded = len(by_id) - failed
    print(f"{succeeded} succeeded, {failed} failed, {len(jobs) - len(by_id)} were done", file=sys.stderr)
    has_result = succeeded or any(job.id not in by_id and not job.problem for job in jobs)
    return 0 if has_result else 1
