"""Times sdjax and its peers in one run: greedy, batch 1, the same token ids, taking turns on each prompt.

Every contender is in memory at once. docs/performance.md has the commands behind the published figures.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the GPU too

from llama_cpp_peer import llama_server

from sdjax import LLM, SamplingParams, bench
from sdjax.bench.machine import measure_machine
from sdjax.bench.speed import step_bytes, tokenize
from sdjax.ops.native import thread_count


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", metavar="FILE")
    parser.add_argument("--limit", type=int, metavar="N")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--max-model-len", type=int, default=2048)
    parser.add_argument("--draft", help="the draft model, for sdjax and transformers")
    parser.add_argument("-k", type=int, nargs="*", default=[], help="an sdjax engine for each of these draft depths")
    parser.add_argument("--no-bonus", type=int, metavar="K", help="and one of this depth without bonus tokens")
    parser.add_argument("--speculative-config", type=json.loads, action="append", default=[], help="and one with this")
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--llama-server", metavar="PATH", help="a native build of llama.cpp's server")
    parser.add_argument(
        "--llama", nargs=3, action="append", default=[], metavar=("NAME", "GGUF", "FLAGS"), help="a server to time"
    )
    args = parser.parse_args()
    if (args.k or args.no_bonus) and not args.draft:
        parser.error("-k and --no-bonus need --draft")
    if bool(args.llama) != bool(args.llama_server):
        parser.error("--llama and --llama-server go together")
    return args


def main() -> None:
    args = parse_arguments()
    configs = {f"sdjax, draft k={k}": {"model": args.draft, "num_speculative_tokens": k} for k in args.k}
    if k := args.no_bonus:
        config = {"model": args.draft, "num_speculative_tokens": k, "disable_bonus_tokens": True}
        configs[f"sdjax, draft k={k}, no bonus"] = config
    configs |= {f"sdjax, {config.get('method') or config['model']}": config for config in args.speculative_config}
    prompts = bench.read_prompts(args.prompts, args.limit)
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)

    peers = {}
    if args.transformers:  # first, since finding its fastest dtype takes memory
        import transformers_peer

        peers = transformers_peer.contenders(args.model, args.draft, args.max_tokens)
    with contextlib.ExitStack() as stack:
        sizes = {"max_model_len": args.max_model_len, "max_num_seqs": 1}
        engines = {
            name: stack.enter_context(LLM(args.model, speculative_config=config, **sizes))
            for name, config in (configs or {"": None}).items()
        }
        first, *_ = engines.values()  # with drafting off it runs the plain step, which saves a copy of the weights
        contenders = {"sdjax": bench.time_llm(first, dataclasses.replace(params, speculate=False))}
        contenders |= {name: bench.time_llm(engines[name], params) for name in configs}
        for name, gguf, own in args.llama:
            flags = shlex.split(f"--threads {thread_count()} --ctx-size {args.max_model_len} --cache-ram 0 {own}")
            contenders[name] = stack.enter_context(llama_server(args.llama_server, gguf, flags, args.max_tokens))
        contenders |= peers
        report = bench.compare(contenders, tokenize(first, prompts))
        report.step_bytes = step_bytes(first)
    report.machine = measure_machine()
    print(report)


if __name__ == "__main__":
    main()
