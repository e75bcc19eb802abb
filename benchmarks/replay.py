"""Times replays against the live engine, and at ten times the recording's size.

    python benchmarks/replay.py --recording answers.safetensors --prompts question.jsonl

If the recording is missing it is made, and the lookup is also run live. That run's time and counts are saved beside it.
"""

import argparse
import dataclasses
import functools
import json
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabulate import tabulate

from sdjax import LLM, SamplingParams, bench, spec

LOOKUP = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4}


class LastPair(spec.HostProposer):
    """Drafts what followed the last two tokens where they stood before."""

    def propose(self, tokens: list[int]) -> list[int]:
        for end in range(len(tokens) - 1, 1, -1):
            if tokens[end - 1] == tokens[-1] and tokens[end - 2] == tokens[-2]:
                return tokens[end : end + 4]
        return []


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def record_and_run(args: argparse.Namespace, live_file: Path) -> None:
    """Makes the recording, and then times the same requests with the lookup, once their programs are compiled."""
    prompts = bench.read_prompts(args.prompts, args.limit)
    conversations = [[{"role": "user", "content": prompt.text}] for prompt in prompts]
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    with LLM(args.model, speculative_config=LOOKUP, max_model_len=args.max_model_len) as llm:
        recording = bench.record(llm, conversations, params, args.recording)
        llm.llm_engine.finish_compiling()
        llm.reset_prefix_cache()
        llm.spec_stats(reset=True)
        token_ids = [{"prompt_token_ids": answer.prompt.tolist()} for answer in recording.answers]
        seconds, _ = timed(lambda: llm.generate(token_ids, params))
        live_file.write_text(json.dumps({"seconds": seconds, "stats": dataclasses.asdict(llm.spec_stats())}))


def peak_megabytes(path: Path, config: dict[str, Any]) -> float:
    """Returns the most that Python and NumPy hold while the recording is loaded and replayed."""
    tracemalloc.start()
    bench.replay(path, config)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recording", type=Path, required=True)
    parser.add_argument("--prompts", help="a prompt file; by default the six that ship with sdjax")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--limit", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--max-model-len", type=int, default=4096)
    args = parser.parse_args()
    live_file = args.recording.with_suffix(".live.json")
    if not (args.recording.exists() and live_file.exists()):
        record_and_run(args, live_file)
    live = json.loads(live_file.read_text())

    loading, recording = timed(lambda: bench.Recording.load(args.recording))
    print(f"{recording} loads in {loading:.2f} s. The lookup takes {live['seconds']:.1f} s live.")
    larger = args.recording.with_suffix(".larger.safetensors")
    dataclasses.replace(recording, answers=10 * list(recording.answers)).save(larger)
    rows = []
    for name, config in {"HostProposer": {"proposer": LastPair()}, "lookup": LOOKUP}.items():
        for path, answers in ((args.recording, len(recording.answers)), (larger, 10 * len(recording.answers))):
            loaded = bench.Recording.load(path)
            first, stats = timed(functools.partial(bench.replay, loaded, config))
            again, _ = timed(functools.partial(bench.replay, loaded, config))
            rows.append([name, answers, stats.tokens_per_step, first, again, peak_megabytes(path, config)])
    larger.unlink()
    print(tabulate(rows, ["drafter", "answers", "tokens a step", "first s", "again s", "peak MB"], floatfmt=".3f"))

    _, _, _, first, again, _ = rows[2]
    print(
        f"Replay is {live['seconds'] / first:.0f} times faster at first, and then {live['seconds'] / again:.0f} times."
    )
    print(f"Its counts equal the live engine's: {dataclasses.asdict(bench.replay(recording, LOOKUP)) == live['stats']}")


if __name__ == "__main__":
    main()
