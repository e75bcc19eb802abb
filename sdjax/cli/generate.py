"""Complete prompts, or with --chat reply to them."""

import argparse
import dataclasses
import sys

from sdjax.cli import flags
from sdjax.llm import LLM

_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("prompts", nargs="*", metavar="prompt", help="by default, standard input is the one prompt")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's turn")
    flags.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    values = flags.sampling_values(args, max_tokens=_MAX_TOKENS)
    if not args.prompts and sys.stdin.isatty():
        raise ValueError("give a prompt as an argument or on standard input")
    prompts = args.prompts or [sys.stdin.read()]
    with LLM(args.model, **flags.engine_options(args)) as llm:
        params, use_tqdm = dataclasses.replace(llm.get_default_sampling_params(), **values), sys.stderr.isatty()
        if args.chat:
            results = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params, use_tqdm)
        else:
            results = llm.generate(prompts, params, use_tqdm)
        flags.show("\n\n".join(output.text for result in results for output in result.outputs))
        if args.speculative_config:
            print(llm.spec_stats(), file=sys.stderr)
