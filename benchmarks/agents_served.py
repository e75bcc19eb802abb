"""Counts the tokens that a step yields for agents' turns, sent one at a time to a server under "auto".

It uses only what every release has. The turns in agent_turns.jsonl are model-written.
"""

import argparse
import collections
import json
import urllib.request
from pathlib import Path
from typing import Any

from sdjax import LLM
from sdjax.serve import Server


def send(url: str, turn: dict[str, Any], **fields: Any) -> None:
    body = {name: turn.get(name) for name in ("messages", "tools", "tool_choice")} | fields
    if "schema" in turn:
        body["structured_outputs"] = {"json": turn["schema"]}
    urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()).read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--limit", type=int, metavar="N", help="the first nine have three of each task")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--cache-salt", help="with one, the drafter learns from earlier turns")
    args = parser.parse_args()
    lines = Path(__file__).with_name("agent_turns.jsonl").read_text().splitlines()
    fields = {
        "temperature": 0,
        "reasoning_effort": "none",
        "max_tokens": args.max_tokens,
        "cache_salt": args.cache_salt,
    }

    llm = LLM(args.model, speculative_config="auto", max_model_len=2048, max_num_seqs=1, max_num_batched_tokens=64)
    tokens: collections.Counter[str] = collections.Counter()
    steps: collections.Counter[str] = collections.Counter()
    with Server(llm, port=0) as server:
        for turn in map(json.loads, lines[: args.limit]):
            send(server.url, turn, **fields)
            stats = llm.spec_stats(reset=True)
            for task in (turn["task"], "all"):
                tokens[task] += round(stats.tokens_per_step * stats.num_steps)
                steps[task] += stats.num_steps
    for task in tokens:
        print(f"{task:8} {tokens[task]:5} tokens, {tokens[task] / steps[task]:.2f} a step")


if __name__ == "__main__":
    main()
