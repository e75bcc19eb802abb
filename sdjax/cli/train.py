"""Train a drafter for a model, on the model's own outputs. Run it again to resume."""

import argparse
import dataclasses
import sys

from sdjax.cli import flags
from sdjax.train import TrainOptions, train

_FIELDS = dataclasses.fields(TrainOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the target: a hub id or a folder")
    parser.add_argument("output", help="the folder for the drafter and its checkpoint")
    flags.add_group(parser, "training", _FIELDS)


def run(args: argparse.Namespace) -> None:
    options = {field.name: getattr(args, field.name) for field in _FIELDS}
    flags.show(str(train(args.model, args.output, use_tqdm=sys.stderr.isatty(), **options)))
