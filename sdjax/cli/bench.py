"""Measure tokens/s with and without speculation or, with --load-format dummy, what a step costs."""

import argparse
import logging
import sys

from sdjax import bench
from sdjax.bench import steps
from sdjax.bench.machine import measure_machine
from sdjax.bench.shapes import SHAPES
from sdjax.bench.speed import DEFAULT_SAMPLING
from sdjax.cli import flags
from sdjax.compat.keywords import SHORTHANDS
from sdjax.frontend.flags import flag_of
from sdjax.llm import LLM
from sdjax.sampling_params import SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help=f"a hub id or a folder; with dummy weights also {', '.join(SHAPES)}, or none"
    )
    parser.add_argument(
        "--prompts", metavar="FILE", help="a prompt file with an optional task, or Spec-Bench's question.jsonl"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
    parser.add_argument("--batch-size", type=int, metavar="N", help="prompts that run together (default: 1)")
    parser.add_argument("--show-text", action="store_true", help="print what was generated")
    flags.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.load_format == "dummy":
        return _report_steps(args)
    if args.model is None:
        raise ValueError("name a model, or pass --load-format dummy to time steps with no download")
    prompts = bench.read_prompts(args.prompts, args.limit)
    params = SamplingParams(**flags.sampling_values(args, **DEFAULT_SAMPLING))
    with LLM(args.model, **flags.engine_options(args)) as llm:
        batch_size = 1 if args.batch_size is None else args.batch_size
        report = bench.measure(llm, prompts, params, batch_size, sys.stderr.isatty())
    if args.show_text:
        texts = {name: [text for one in timings for text in one.texts] for name, timings in report.timings.items()}
        for index, prompt in enumerate(prompts):
            replies = [f"[{name}] {own[index]}" for name, own in texts.items()]
            flags.show("\n\n".join([f"> {prompt.text}", *replies, ""]))
    flags.show(str(report))


def _report_steps(args: argparse.Namespace) -> None:
    """Times fixed cases of steps on random weights, and prints what each costs."""
    names = ["prompts", "limit", "batch_size", "show_text", "speculative_config", *SHORTHANDS]
    names += flags.sampling_values(args)
    if unused := [flag_of(name) for name in names if getattr(args, name) not in (None, False)]:
        raise ValueError(f"with dummy weights the cases are fixed, so remove {', '.join(unused)}")
    logging.getLogger("sdjax").setLevel(logging.WARNING)
    steps.start_jax_for(flags.engine_options(args))
    machine = measure_machine()
    flags.show(str(machine))
    for cost in bench.step_costs(steps.cases_for(args.model), machine, **flags.engine_options(args)):
        flags.show(str(cost))
