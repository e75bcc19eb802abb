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
    add("--api-key", metavar="KEY", help="the server's key; by default SDJAX_API_KEY")
    add("--model", help="the model to ask for; by default the first that the server lists")
    add("--endpoint", choices=serving.ROUTES, default="chat", help="the route to call (default: %(default)s)")
    add("--prompts", metavar="FILE", help="as for `sdjax bench`; they are repeated if there are too few")
    add("--num-prompts", type=int, metavar="N", help="how many requests to send; by default each prompt once")
    add("--request-rate", type=float, default=math.inf, metavar="R", help="mean arrivals a second (default: inf)")
    add("--max-concurrency", type=int, default=256, metavar="N", help="requests at once (default: %(default)s)")
    add("--max-tokens", type=int, default=96, metavar="N", help="the most tokens in a reply (default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="the sampling temperature (default: %(default)s)")
    add("--ignore-eos", action="store_true", help="generate past EOS, on servers that have that field")
    add("--seed", type=int, default=0, help="the seed of the arrival times, which are a Poisson process")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    fields = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    fields |= {"ignore_eos": True} if args.ignore_eos else {}
    client = serving.ApiClient(args.base_url, args.api_key or os.environ.get("SDJAX_API_KEY"), args.endpoint)
    prompts = [prompt.text for prompt in bench.read_prompts(args.prompts)]
    count = len(prompts) if args.num_prompts is None else args.num_prompts
    traffic = serving.Traffic(count, args.request_rate, args.max_concurrency, args.seed)
    report = serving.measure(client, prompts, traffic, fields | {"model": args.model or client.first_model()})
    flags.show(json.dumps(dataclasses.asdict(report)) if args.json else str(report))
