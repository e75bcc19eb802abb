"""The `sdjax` command."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sdjax import __version__
from sdjax._utils import command
from sdjax.cli import bench, bench_serve, chat, doctor, estimate, generate, run_batch, serve, train
from sdjax.compat.command_line import FlexibleArgumentParser

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "run-batch": run_batch,
    "serve": serve,
    "bench": bench,
    "bench serve": bench_serve,
    "train": train,
    "estimate": estimate,
    "doctor": doctor,
}


def run() -> NoReturn:
    """Runs the command as a process of its own."""
    # Otherwise transformers says at every start that it has found no torch, which sdjax does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        command.raise_on_ctrl_c()
        status = main()
        command.exit_on_ctrl_c()
    except KeyboardInterrupt:
        status = command.INTERRUPTED
    if status == command.INTERRUPTED:
        command.exit_interrupted()
    try:
        sys.stdout.flush()
    except OSError:  # That has been reported, and Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = status or 2
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns its exit status. Bad input is one line, and status 2."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:2] == ["bench", "serve"]:
        argv[:2] = ["bench serve"]
    parser = FlexibleArgumentParser(prog="sdjax", description="Speculative decoding for language models, in JAX.")
    parser.add_argument("--version", action="version", version=f"sdjax {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    name = parser.parse_args(argv[:1]).command if not argv or argv[0] not in _COMMANDS else argv[0]
    args = subparsers.choices[name].parse_intermixed_args(argv[1:])  # so that flags may stand between prompts
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sdjax").setLevel(logging.INFO)
    try:
        return _COMMANDS[name].run(args) or 0
    except (ValueError, OSError) as error:  # The latter is a full disk or a closed pipe, as a rule.
        print(f"sdjax {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return command.INTERRUPTED
