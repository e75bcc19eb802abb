"""Times sdjax and its peers in one run: the same token ids, taking turns on each prompt or batch.

Every contender is in memory at once. README.md here has the commands behind the published figures.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import json
import os
import shlex
import statistics
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the GPU too

from llama_cpp_peer import llama_server

from sdjax import LLM, SamplingParams, bench, plot
from sdjax.bench.machine import measure_machine
from sdjax.bench.speed import tokenize
from sdjax.ops.cpu.native import thread_count


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", metavar="FILE", nargs="+", default=[None], help="a pass for each")
    parser.add_argument("--limit", type=int, metavar="N", help="prompts of a file, though at least one batch")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1], help="a pass for each")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0.0], help="a pass for each")
    parser.add_argument(
        "--engine", nargs=2, action="append", default=[], metavar=("NAME", "JSON"), help="an LLM with these keywords"
    )
    parser.add_argument("--twice", action="store_true", help="time the baseline twice, to show the noise")
    parser.add_argument("--turns", type=int, default=1, help="repeat each pass with new seeds, and take the median")
    parser.add_argument("--plot", metavar="FILE", help="draw speed-up against batch size")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--max-model-len", type=int, default=2048)
    parser.add_argument("--draft", help="the draft model, for sdjax and transformers")
    parser.add_argument("-k", type=int, nargs="*", default=[], help="an sdjax engine for each of these draft depths")
    parser.add_argument("--no-bonus", type=int, metavar="K", help="and one of this depth without bonus tokens")
    parser.add_argument("--speculative-config", type=json.loads, action="append", default=[], help="and one with this")
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument(
        "--llama",
        nargs=4,
        action="append",
        default=[],
        metavar=("NAME", "SERVER", "GGUF", "FLAGS"),
        help="time a native build of llama.cpp's server, or of a fork's",
    )
    args = parser.parse_args()
    if (args.k or args.no_bonus) and not args.draft:
        parser.error("-k and --no-bonus need --draft")
    if (args.llama or args.transformers) and (args.batch_size, args.temperature) != ([1], [0]):
        parser.error("the peers run greedily at batch size 1")
    return args


def engine_options(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    configs = {f"sdjax, draft k={k}": {"model": args.draft, "num_speculative_tokens": k} for k in args.k}
    if k := args.no_bonus:
        config = {"model": args.draft, "num_speculative_tokens": k, "disable_bonus_tokens": True}
        configs[f"sdjax, draft k={k}, no bonus"] = config
    configs |= {f"sdjax, {config.get('method') or config['model']}": config for config in args.speculative_config}
    named = {name: json.loads(keywords) for name, keywords in args.engine}
    return named | {name: {"speculative_config": config} for name, config in configs.items()} or {"sdjax": {}}


def own_contenders(engines: dict[str, LLM], params: SamplingParams, twice: bool) -> dict[str, bench.Contender]:
    """The baseline is the first engine, without its drafter if it has one. Each starts with empty stores."""
    (name, first), *_ = engines.items()
    name = "sdjax" if first.llm_engine.info.proposers else name
    plain = bench.time_llm(first, dataclasses.replace(params, speculate=False))
    others = {other: bench.time_llm(llm, params) for other, llm in engines.items() if other != name}
    return {name: plain} | ({f"{name}, again": plain} if twice else {}) | others


def main() -> None:
    args, peers, speedups = parse_arguments(), {}, collections.defaultdict(dict)
    if args.transformers:  # first, since finding its fastest dtype takes memory
        import transformers_peer

        peers = transformers_peer.contenders(args.model, args.draft, args.max_tokens)
    machine = measure_machine()
    with contextlib.ExitStack() as stack:
        common = {"model": args.model, "max_model_len": args.max_model_len, "max_num_seqs": max(args.batch_size)}
        engines = {name: stack.enter_context(LLM(**common | options)) for name, options in engine_options(args).items()}
        first, *_ = engines.values()
        if max(args.batch_size) > 1:  # cheaper than repeating each batch that meets a new program
            for llm in engines.values():
                llm.warmup()
        for name, server, gguf, own in args.llama:
            flags = shlex.split(f"--threads {thread_count()} --ctx-size {args.max_model_len} --cache-ram 0 {own}")
            peers[name] = stack.enter_context(llama_server(server, gguf, flags, args.max_tokens))
        for file, temperature, size in itertools.product(args.prompts, args.temperature, args.batch_size):
            prompts = tokenize(first, bench.read_prompts(file, args.limit and -(-args.limit // size) * size))
            ratios = collections.defaultdict(list)
            for turn in range(args.turns):
                params = SamplingParams(temperature=temperature, max_tokens=args.max_tokens, seed=turn)
                report = bench.compare(own_contenders(engines, params, args.twice) | peers, prompts, size)
                report.step_bytes, report.machine = first.llm_engine.info.step_bytes, machine
                title = f"{file or 'Own prompts'}, temperature {temperature:g}, batch size {size}"
                print(f"\n{title}\n\n{report}", flush=True)
                base, *others = (report.summary(name).tokens_per_second for name in report.timings)
                for name, speed in zip(list(report.timings)[1:], others, strict=True):
                    ratios[name].append(speed / base)
            for name, own in ratios.items():
                speedups[f"{name}, temperature {temperature:g}"][size] = statistics.median(own)
                print(f"{name}: median speed-up {statistics.median(own):.3f}, from {min(own):.2f} to {max(own):.2f}")
    if args.plot:
        plot.speedups(speedups, "Batch size").savefig(args.plot)


if __name__ == "__main__":
    main()
