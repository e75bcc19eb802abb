"""The server against the library and `llama-server`, with speculation and chunked prefill on and off."""

import argparse
import itertools
import json
import subprocess
import sys
import time

import llama_cpp_peer

from sdjax import LLM, SamplingParams, bench
from sdjax.bench.table import format_table
from sdjax.ops.cpu.native import thread_count
from sdjax.serve import Server

_CONTEXT = 2048
_LATENCIES = ("time_to_first_token", "time_per_output_token", "inter_token_latency")


def served(url: str, args: argparse.Namespace) -> list[str]:
    """The clients run in a process of their own."""
    flags = {"base-url": url, "prompts": args.prompts, "num-prompts": args.limit, "max-tokens": args.max_tokens}
    command = [sys.executable, "-m", "sdjax", "bench", "serve", "--json", f"--max-concurrency={args.concurrency}"]
    report = json.loads(subprocess.check_output(command + [f"--{name}={value}" for name, value in flags.items()]))
    assert not report["failed"], report
    latencies = [" / ".join(f"{1000 * seconds:.0f}" for seconds in report[name]) for name in _LATENCIES]
    return [f"{report['output_tokens'] / report['seconds']:.1f}", *latencies]


def in_library(llm: LLM, args: argparse.Namespace) -> str:
    chats = [[{"role": "user", "content": one.text}] for one in bench.read_prompts(args.prompts, args.limit)]
    started = time.perf_counter()
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=args.max_tokens), use_tqdm=False)
    return f"{sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", metavar="FILE", required=True)
    parser.add_argument("--limit", type=int, default=32, metavar="N")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--llama", nargs=2, metavar=("PROGRAM", "GGUF"))
    args, rows = parser.parse_args(), []
    for speculation, chunked in itertools.product((None, "auto"), (True, False)):
        options = {"speculative_config": speculation, "enable_chunked_prefill": chunked}
        with LLM(args.model, max_model_len=_CONTEXT, max_num_seqs=args.concurrency, **options) as llm:
            with Server(llm, port=0) as server:
                figures = served(server.url, args)
            llm.reset_prefix_cache()
            llm.reset_draft_history()
            name = f"sdjax, {speculation or 'plain'}, {'chunked' if chunked else 'not chunked'}"
            rows.append([name, in_library(llm, args), *figures])
            print(*rows[-1], sep="; ", file=sys.stderr)
    if args.llama:
        flags = f"--threads {thread_count()} --parallel {args.concurrency} --ctx-size {_CONTEXT * args.concurrency}"
        with llama_cpp_peer.running(*args.llama, flags.split()) as url:
            rows.append(["llama-server", "", *served(url, args)])
    print(format_table(["engine", "library tokens/s", "served tokens/s", *(f"{n}, ms" for n in _LATENCIES)], rows))


if __name__ == "__main__":
    main()
