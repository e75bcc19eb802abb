"""Times agents' turns, greedy and at batch 1: plain, with "auto", and with "auto" and each edit's prediction.

The turns in agent_turns.jsonl are model-written. An edit's prediction is its file before the change.
"""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from sdjax import LLM, SamplingParams, bench
from sdjax.bench.timing import Timing


def contender(llm: LLM, max_tokens: int, drafts: bool = True, predicts: bool = False) -> bench.Contender:
    """A run during which a program was compiled is repeated. A drafter would remember it, so that is warmed up."""
    engine = llm.llm_engine
    if drafts:
        llm.warmup(use_tqdm=False)

    def run(turns: list[Any]) -> Timing:
        (turn,) = turns
        params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            structured_outputs={"json": turn["schema"]} if "schema" in turn else None,
            prediction=turn.get("prediction") if predicts else None,
        )
        keywords = {"tools": turn.get("tools"), "tool_choice": turn.get("tool_choice"), "reasoning_effort": "none"}
        with contextlib.nullcontext() if drafts else engine.without_drafter():
            llm.reset_prefix_cache()
            llm.spec_stats(reset=True)
            programs = engine.load().programs
            (result,) = llm.chat(turn["messages"], params, use_tqdm=False, **keywords)
            has_compiled = engine.finish_compiling() > programs
        if has_compiled:
            return run(turns)
        (output,), times = result.outputs, result.metrics
        seconds = times.first_token_time - times.arrival_time, times.last_token_time - times.first_token_time
        return Timing(
            len(result.prompt_token_ids), *seconds, [output.token_ids], llm.spec_stats().num_steps, [output.text]
        )

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--limit", type=int, metavar="N", help="the first nine have three of each task")
    parser.add_argument("--predictions", action="store_true", help="time only the edits, and also with predictions")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--show-text", action="store_true")
    args = parser.parse_args()
    lines = Path(__file__).with_name("agent_turns.jsonl").read_text().splitlines()
    turns = [turn for turn in map(json.loads, lines) if "prediction" in turn or not args.predictions][: args.limit]

    sizes = {"max_model_len": 2048, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    llm = LLM(args.model, speculative_config="auto", **sizes)
    contenders = {"plain": contender(llm, args.max_tokens, drafts=False), "auto": contender(llm, args.max_tokens)}
    if args.predictions:  # It has an engine of its own, since "auto" remembers what it wrote.
        other = LLM(args.model, speculative_config="auto", **sizes)
        contenders["prediction"] = contender(other, args.max_tokens, predicts=True)
    tasks = [f"edit {number}" if args.predictions else turn["task"] for number, turn in enumerate(turns, 1)]
    report = bench.compare(contenders, list(zip(tasks, turns, strict=True)))
    print(report)
    for timing in report.timings["auto"] if args.show_text else ():
        print(*timing.texts)


if __name__ == "__main__":
    main()
