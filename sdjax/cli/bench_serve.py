"""Send requests at a given rate to any OpenAI-compatible server, and report throughput and latencies."""

import argparse
import dataclasses
import json
import math
import os

from sdjax import bench
from sdjax.bench import serving
from sdjax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="with or without /v1 (default: %(default)s)")
    add("--api-key", metavar="KEY", help="by default SDJAX_API_KEY")
    add("--model", help="by default the first that the server lists")
    add("--endpoint", choices=serving.ROUTES, default="chat")
    add("--prompts", metavar="FILE", help="as for `sdjax bench`; they are repeated if there are too few")
    add("--num-prompts", type=int, metavar="N", help="by default, each prompt once")
    add(
        "--request-rate",
        type=float,
        default=math.inf,
        metavar="R",
        help="a second, as a Poisson process (default: inf)",
    )
    add("--max-concurrency", type=int, default=256, metavar="N", help="(default: %(default)s)")
    add("--max-tokens", type=int, default=96, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0)
    add("--ignore-eos", action="store_true", help="for servers that have that field")
    add("--seed", type=int, default=0, help="of the arrival times")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    fields = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    fields |= {"ignore_eos": True} if args.ignore_eos else {}
    client = serving.Client(args.base_url, args.api_key or os.environ.get("SDJAX_API_KEY"), args.endpoint)
    prompts = [prompt.text for prompt in bench.read_prompts(args.prompts)]
    count = len(prompts) if args.num_prompts is None else args.num_prompts
    load = serving.Load(count, args.request_rate, args.max_concurrency, args.seed)
    report = serving.measure(client, prompts, load, fields | {"model": args.model or client.first_model()})
    flags.show(json.dumps(dataclasses.asdict(report)) if args.json else str(report))
