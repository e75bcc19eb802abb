"""What the engine costs beside the model's arithmetic."""

import argparse
import gc
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from sdjax import LLM, RequestOutputKind, SamplingParams
from sdjax.bench.machine import measure_machine
from sdjax.bench.shapes import SHAPES


def warmup(args: argparse.Namespace) -> None:
    """Programs and seconds at the default settings. Run it twice with one SDJAX_CACHE_DIR: cold, then cached."""
    started = time.perf_counter()
    llm = LLM(args.model, speculative_config=args.speculative_config)
    loaded = time.perf_counter()
    programs = llm.warmup(use_tqdm=False)
    print(f"loaded in {loaded - started:.1f} s; {programs} programs in {time.perf_counter() - loaded:.1f} s")


def bandwidth(args: argparse.Namespace) -> None:
    """The rate at which plain decoding reads weights, and the best rate of the machine, in turns."""
    llm, shares = LLM(args.model, max_model_len=2048, max_num_seqs=1), []
    _generate(llm, [100], 2)
    for _ in range(5):
        limit, clock = measure_machine().bytes_per_second, _generate(llm, [100], 33).metrics
        rate = 32 * llm.llm_engine.info.step_bytes / (clock.last_token_time - clock.first_token_time)
        shares.append(rate / limit)
        print(f"{rate / 1e9:.1f} of {limit / 1e9:.1f} GB/s")
    print(f"median: {statistics.median(shares):.0%}")


def pool(args: argparse.Namespace) -> None:
    """Time per token with a small KV pool and a large one, in turns."""
    options = {"speculative_config": args.speculative_config, "max_model_len": 1024}
    engines = {pages: LLM(args.model, num_gpu_blocks_override=pages, **options) for pages in (64, 16384)}
    times: dict[int, list[float]] = {pages: [] for pages in engines}
    for _ in range(8):
        for pages, llm in engines.items():
            clock = _generate(llm, list(range(100, 132)), 65).metrics
            times[pages].append((clock.last_token_time - clock.first_token_time) / 64)
    for pages, seconds in times.items():
        print(f"pool of {16 * pages} tokens: {1e3 * statistics.median(seconds):.2f} ms a token")


def prefix(args: argparse.Namespace) -> None:
    """Time to first token of a 1,000-token prefix and 10 tokens more, when the prefix is new and when it is known."""
    llm, rng = LLM(args.model, speculative_config=args.speculative_config, max_model_len=2048), np.random.default_rng(0)
    times: dict[str, list[float]] = {"new": [], "known": []}
    for _ in range(4):
        shared = rng.integers(100, 10_000, 1000).tolist()
        for seconds in times.values():
            clock = _generate(llm, shared + rng.integers(100, 10_000, 10).tolist(), 2).metrics
            seconds.append(clock.first_token_time - clock.arrival_time)
    new, known = (statistics.median(seconds[1:]) for seconds in times.values())  # the first turn compiles
    print(f"new: {new:.3f} s, known: {known:.3f} s, {new / known:.1f} times sooner")


def host(args: argparse.Namespace) -> None:
    """Host time in an async decode step. The model has 24 narrow layers: as many arrays, and no arithmetic."""
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 1024}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES["Qwen2.5-0.5B"] | narrow))
        for name, config in (("plain", None), ("draft, k=3", {"model": folder, "num_speculative_tokens": 3})):
            for requests in (32, 320):
                sizes = {"max_num_seqs": requests, "max_num_batched_tokens": 2048, "max_model_len": 512}
                options = {"load_format": "dummy", "tokenizer": args.model, "async_scheduling": True}
                with LLM(folder, speculative_config=config, **sizes, **options) as llm:
                    alone, beside = (1e3 * seconds for seconds in _host_seconds(llm, requests))
                print(f"{name}, {requests} requests: {alone:.2f} ms of sdjax's own work, {beside:.2f} ms with launches")


def _host_seconds(llm: LLM, requests: int) -> tuple[float, float]:
    """A step with the programs' last results played back, and a real one less the time spent waiting for them."""
    engine = llm.llm_engine
    params = SamplingParams(max_tokens=500, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY)
    for token in range(requests):
        engine.add_request(str(token), {"prompt_token_ids": [token] * 4}, params)
    compiler = engine._core.runner.compiler
    call, last, waits = compiler.call, {}, []

    def real(program: Any, *args: Any, **keywords: Any) -> Any:
        last[program.__name__] = call(program, *args, **keywords)
        started = time.perf_counter()
        jax.block_until_ready(last[program.__name__])
        waits.append(time.perf_counter() - started)
        return last[program.__name__]

    def mean_step(launch: Any) -> float:
        with mock.patch.object(compiler, "call", launch):
            for _ in range(6):
                engine.step()
                engine.finish_compiling()
            waits.clear()
            gc.collect()  # of what compiling left behind
            started = time.perf_counter()
            for _ in range(48):
                engine.step()
            return (time.perf_counter() - started - sum(waits)) / 48

    beside = mean_step(real)
    return mean_step(lambda program, *args, **keywords: last[program.__name__]), beside


def _generate(llm: LLM, tokens: list[int], count: int) -> Any:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    llm.llm_engine.finish_compiling()  # or that would slow the next run
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for measure in (warmup, bandwidth, pool, prefix, host):
        command = commands.add_parser(measure.__name__, help=measure.__doc__)
        command.add_argument("model", help="for `host`, only its tokenizer is used")
        if measure not in (bandwidth, host):
            command.add_argument("--speculative-config", type=lambda text: text if text == "auto" else json.loads(text))
        command.set_defaults(measure=measure)
    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()
