"""Train a drafter for a model, on the model's own outputs. Run it again to resume."""

import argparse
import dataclasses
import sys
import typing

from sdjax.cli import flags
from sdjax.train import TrainOptions, train

_FIELDS = dataclasses.fields(TrainOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the target: a hub id or a folder")
    parser.add_argument("output", help="the folder for the drafter and its checkpoint")
    for field in _FIELDS:
        kind = next((kind for kind in (int, float) if kind in (typing.get_args(field.type) or (field.type,))), str)
        default = "" if field.default is None else f" ({field.default})"
        flag, text = "--" + field.name.replace("_", "-"), field.metadata["help"] + default
        parser.add_argument(flag, type=kind, metavar=kind.__name__.upper(), help=text)


def run(args: argparse.Namespace) -> None:
    options = {field.name: getattr(args, field.name) for field in _FIELDS}
    flags.show(str(train(args.model, args.output, use_tqdm=sys.stderr.isatty(), **options)))
