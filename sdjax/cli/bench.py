"""Measure tokens/s with each drafter and with none or, with --load-format dummy, what a step costs."""

import argparse
import itertools
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sdjax import bench
from sdjax._utils.checks import check_int
from sdjax.bench import steps
from sdjax.bench.machine import measure_machine
from sdjax.bench.shapes import SHAPES
from sdjax.bench.speed import DEFAULT_SAMPLING
from sdjax.cli import flags
from sdjax.compat.keywords import SHORTHANDS
from sdjax.frontend.flags import flag_of, name_or_json
from sdjax.llm import LLM
from sdjax.sampling_params import SamplingParams

_WRITERS = {".json": bench.Report.to_json, ".csv": bench.Report.to_csv}


class _Drafter(NamedTuple):
    """A value of --speculative-config."""

    name: str | None
    config: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help=f"a hub id or a folder; with dummy weights also {', '.join(SHAPES)}, or none"
    )
    parser.add_argument(
        "--prompts", metavar="FILE", help="a prompt file with an optional task, or Spec-Bench's question.jsonl"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--batch-size", type=int, metavar="N", help="prompts that run together (default: 1)")
    parser.add_argument("--turns", type=int, metavar="N", help="run all prompts N times, for the spread (default: 1)")
    parser.add_argument("--show-text", action="store_true", help="print what was generated")
    parser.add_argument(
        "--output", action="append", metavar="FILE", help="a new .json or .csv file for the report; may be repeated"
    )
    parser.add_argument(
        "--speculative-config",
        "-sc",
        action="append",
        type=_drafter,
        metavar="[NAME=]CONFIG",
        help="a method, a drafter's hub id or folder, or JSON; repeat it to compare several over one copy of the model",
    )
    flags.add_flags(parser, without=["speculative_config"], **DEFAULT_SAMPLING)


def run(args: argparse.Namespace) -> None:
    if args.load_format == "dummy":
        return _report_steps(args)
    if args.model is None:
        raise ValueError("name a model, or pass --load-format dummy to time steps with no download")
    outputs = [_checked_output(path) for path in args.output or ()]
    questions = bench.read_questions(args.prompts, args.limit)
    report = _measure(args, questions)
    if args.show_text:
        _show_texts(report, questions, args.batch_size or 1)
    flags.show(str(report))
    for path in outputs:
        _WRITERS[path.suffix.lower()](report, path)


def _measure(args: argparse.Namespace, questions: Sequence[bench.Question]) -> bench.Report:
    """Compares the drafters. A single one with no name runs in an engine of the usual sizes, and shows its memory."""
    params = SamplingParams(**flags.sampling_values(args, **DEFAULT_SAMPLING))
    timing = flags.given(args, ["batch_size", "turns"])
    for name, count in timing.items():
        check_int(flag_of(name), count, 1)
    timing["use_tqdm"] = sys.stderr.isatty()
    options = flags.engine_options(args)
    drafters = options.pop("speculative_config", [_Drafter(None, None)])
    if len(drafters) > 1 or drafters[0].name:
        return bench.compare(args.model, _by_name(drafters), questions, params, **timing, **options)
    with LLM(args.model, speculative_config=drafters[0].config, **options) as llm:
        return bench.measure(llm, questions, params, **timing)


def _drafter(text: str) -> _Drafter:
    if named := re.fullmatch(r'([^{"/=]+)=(.+)', text, re.DOTALL):
        return _Drafter(named[1], name_or_json(named[2]))
    return _Drafter(None, name_or_json(text))


def _by_name(drafters: Sequence[_Drafter]) -> dict[str, Any]:
    """Returns the configs by name. One that has none is named by its values."""
    configs = {}
    for name, config in drafters:
        name = name or (" ".join(map(str, config.values())) if isinstance(config, Mapping) else str(config))
        if name in configs:
            raise ValueError(f"two drafters are named {name!r}; name each, as in --speculative-config NAME=CONFIG")
        configs[name] = config
    return configs


def _checked_output(given: str) -> Path:
    """Returns a report's path. A bad one is refused now, and not after the run."""
    path = Path(given)
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"--output {given} must end in .json or .csv")
    if path.exists():
        raise ValueError(f"{given} exists; name another --output, or delete it")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ValueError(f"cannot write {given}: its folder is missing or read-only")
    return path


def _show_texts(report: bench.Report, questions: Sequence[bench.Question], batch_size: int) -> None:
    """Prints each turn of each question with every contender's first answer, in the order in which they ran."""
    texts = {name: [text for one in timings for text in one.texts] for name, timings in report.timings.items()}
    asked: list[Any] = []
    for start in range(0, len(questions), batch_size):
        for turn in itertools.zip_longest(*(question.turns for question in questions[start : start + batch_size])):
            asked += filter(None, turn)
    for index, prompt in enumerate(asked):
        replies = [f"[{name}] {own[index]}" for name, own in texts.items()]
        flags.show("\n\n".join([f"> {prompt}", *replies, ""]))


def _report_steps(args: argparse.Namespace) -> None:
    """Times fixed cases of steps on random weights, and prints what each costs."""
    names = ["prompts", "limit", "batch_size", "turns", "output", "show_text", "speculative_config", *SHORTHANDS]
    names += flags.sampling_values(args)
    if unused := [flag_of(name) for name in names if getattr(args, name) not in (None, False)]:
        raise ValueError(f"with dummy weights the cases are fixed, so remove {', '.join(unused)}")
    logging.getLogger("sdjax").setLevel(logging.WARNING)
    steps.start_jax_for(flags.engine_options(args))
    machine = measure_machine()
    flags.show(str(machine))
    for cost in bench.step_costs(steps.cases_for(args.model), machine, **flags.engine_options(args)):
        flags.show(str(cost))
